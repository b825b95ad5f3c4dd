//! Each container's resource usage, read from its cgroup. The engines' statistics take one request
//! per container.

use std::collections::BTreeMap;

use anyhow::Result;

use super::EngineApi;

/// Two rounds of the counters, each after its time in microseconds. Podman's monitors have scopes too.
const READ: &str = r#"cd "$1" 2>/dev/null || exit 0; GLOBIGNORE='*conmon*'; shopt -s nullglob
    round() { echo "${EPOCHREALTIME/[.,]/}"; grep -sHE '^(usage_usec |inactive_file |[0-9]+$)' /dev/null "$@" || :; }
    round *.scope/cpu.stat; sleep 0.25; round *.scope/cpu.stat *.scope/memory.{current,stat}"#;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ContainerUsage {
    /// 100 is one whole CPU.
    pub cpu_percent: Option<u64>,
    /// Excludes the inactive page cache, as `docker stats` does.
    pub memory_bytes: u64,
}

fn parse(text: &str) -> BTreeMap<String, ContainerUsage> {
    let mut all = BTreeMap::<_, ContainerUsage>::new();
    let mut first_cpu_times = BTreeMap::new();
    let mut now = 0_u64;
    let mut elapsed = 0;
    let mut take = |line: &str| {
        let number: u64 = line.rsplit([' ', ':']).next()?.parse().ok()?;
        let Some((scope, file)) = line.split_once(".scope/") else {
            elapsed = number.saturating_sub(now);
            now = number;
            return None;
        };
        let id = scope.rsplit('-').next()?.to_owned();
        let usage = all.entry(id.clone()).or_default();
        match file.split(':').next()? {
            "memory.current" => usage.memory_bytes = number,
            "memory.stat" => usage.memory_bytes = usage.memory_bytes.saturating_sub(number),
            _ => {
                let spent = number.saturating_sub(first_cpu_times.insert(id, number)?);
                usage.cpu_percent = spent.saturating_mul(100).checked_div(elapsed);
            }
        }
        Some(())
    };
    text.lines().for_each(|line| _ = take(line));
    all
}

impl EngineApi {
    /// The usage of each running container, by its ID.
    pub async fn usage_of_containers(&self) -> Result<BTreeMap<String, ContainerUsage>> {
        let slice = self.engine.service().containers_cgroup();
        Ok(parse(&self.agent.run(self.engine.script(READ, &[&slice])).await?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_is_of_the_time_between_the_rounds_and_memory_is_without_idle_cache() {
        let all = parse(
            "5000\ndocker-a.scope/cpu.stat:usage_usec 100\n6000\ndocker-a.scope/cpu.stat:usage_usec 1600\n\
             libpod-b.scope/cpu.stat:usage_usec 9\ndocker-a.scope/memory.current:70\n\
             docker-a.scope/memory.stat:inactive_file 20\nnonsense",
        );
        assert_eq!(all["a"], ContainerUsage { cpu_percent: Some(150), memory_bytes: 50 });
        assert_eq!(all["b"].cpu_percent, None);
    }
}
