//! Says which node of a cluster failed, and why.

use std::fmt::Write;

use anyhow::Result;
use slipway_images::Progress;

use super::Clusters;
use crate::config::values::Name;
use crate::model::text;
use crate::platform::files;

const TOO_SLOW: &str = "kubeadm timed out; under emulation, raise `clock_slowdown`; otherwise raise kubeadm's timeouts in the kind configuration";

/// Log fragments and the causes that they indicate. The first match wins.
const KNOWN_CAUSES: [(&str, &str); 11] = [
    ("no space left on device", "the machine's disk is full; raise `disk`, or remove images"),
    ("out of memory", "the machine ran out of memory; raise `memory`"),
    ("port is already allocated", "another container is using one of the cluster's ports"),
    (
        "too many open files",
        "a limit on open files or inotify was reached; see `slipway doctor --guest`",
    ),
    ("\"delegate=yes\"", "cgroup controllers are not delegated; see `slipway doctor --guest`"),
    ("not found in type v1alpha4", "the kind configuration has a key that kind does not know"),
    (
        "unknown flag",
        "a component was given a flag that it does not know; check the kubeadm patches",
    ),
    ("error unmarshaling", "kubeadm cannot read its configuration; check the kubeadm patches"),
    (
        "could not find a log line",
        "the node's systemd did not start; check that its image is a node image",
    ),
    ("is not healthy after", TOO_SLOW),
    ("context deadline exceeded", TOO_SLOW),
];

const NODE_LOGS: &str = "journalctl --no-pager -n 400; tail -n 40 /var/log/containers/*";

struct NodeLog {
    name: String,
    is_running: bool,
    text: String,
}

/// `complaint` is kind's output, or our own words.
fn report(complaint: &str, nodes: &[NodeLog]) -> String {
    let is_error = |line: &&str| {
        line.to_lowercase().starts_with("error") || line.contains("not found in type")
    };
    let mut errors: Vec<&str> = complaint.lines().filter(is_error).take(4).collect();
    let words: Vec<&str> = errors.first().unwrap_or(&complaint).split([' ', '"', ':']).collect();
    let culprits: Vec<&NodeLog> = nodes
        .iter()
        .filter(|node| !node.is_running || words.contains(&node.name.as_str()))
        .collect();
    errors.dedup();

    let mut report: String =
        errors.iter().map(|line| format!("  {:.400}\n", line.trim())).collect();
    for node in &culprits {
        let is_trouble = |line: &&str| {
            !node.is_running || ["rror", "ailed"].iter().any(|part| line.contains(part))
        };
        let trouble: Vec<String> =
            node.text.lines().filter(is_trouble).map(|line| format!("{line:.300}")).collect();
        let state = if node.is_running { "failed" } else { "has stopped" };
        let _ = writeln!(
            report,
            "The node {} {state}. From its log:\n{}",
            node.name,
            text::last_lines(&trouble.join("\n"), 4)
        );
    }
    // Healthy nodes log alarming words too, so their logs count only when no node stands out.
    let suspects = if culprits.is_empty() { nodes.iter().collect() } else { culprits };
    let evidence =
        suspects.iter().fold(complaint.to_owned(), |all, node| all + &node.text).to_lowercase();
    if let Some((_, cause)) = KNOWN_CAUSES.iter().find(|(words, _)| evidence.contains(words)) {
        let _ = writeln!(report, "The likely cause: {cause}.");
    }
    report
}

impl Clusters<'_> {
    /// Saves every node's logs, and returns what they and `complaint` say of the cause.
    pub(super) async fn diagnose(&self, name: &Name, complaint: &str) -> Result<String> {
        self.reporter.step("Collecting the nodes' logs");
        let mut nodes = Vec::new();
        let mut logs = format!("{complaint}\n");
        for node in self.nodes_of(name).await? {
            let arguments = match node.is_running && node.is_node() {
                true => vec!["exec", &node.name, "sh", "-c", NODE_LOGS],
                false => vec!["logs", "--tail=100", &node.name],
            };
            let output =
                self.api.agent.exec(self.api.engine.client_command(&arguments), |_| {}).await?;
            let text = output.stdout + &output.stderr;
            write!(logs, "=== {}\n{text}", node.name)?;
            nodes.push(NodeLog { name: node.name, is_running: node.is_running, text });
        }
        let path = self.machine.directory.join(format!("cluster-{name}.log"));
        files::replace(&path, text::printable(&logs).as_bytes())?;
        Ok(format!("{}The logs are in {}", report(complaint, &nodes), path.display()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_node_that_kind_names_is_the_one_whose_log_counts() {
        let node = |name: &str, text: &str| NodeLog {
            name: name.into(),
            is_running: true,
            text: text.into(),
        };
        let nodes = [
            node("c-worker", "a pod ran out of memory"),
            node("c-worker2", "started\nkubelet: failed to watch: too many open files\nretrying"),
        ];
        let kind = " ✗ Joining\nERROR: failed to join: command \"podman exec --privileged c-worker2 kubeadm join\" failed";
        let report = report(kind, &nodes);
        assert!(
            report.contains("The node c-worker2 failed. From its log:\n  kubelet: failed to watch"),
            "{report}"
        );
        assert!(report.contains("inotify") && !report.contains("c-worker failed"), "{report}");
    }
}
