//! Pauses the containers that can write a volume.

use anyhow::{Result, bail};

use super::EngineApi;
use crate::agent::OutputLines;

const PAUSE: &str = include_str!("pause.sh");
/// When the host hangs up, the agent kills this script's process group. That ends the input of
/// `pause.sh`, which survives in its own session and unpauses the containers.
const SUPERVISE: &str = r#"exec 3< <(exec sleep infinity 2>/dev/null)
    sleeper=$!
    trap 'kill "$sleeper"' EXIT
    setsid --wait bash -c "$1" pause "${@:2}" <&3"#;
/// `pause.sh` holds this lock until it has unpaused the containers.
const LOCK: &str = "/run/slipway-pause.lock";

async fn until_paused(output: &mut OutputLines) -> Result<()> {
    let mut complaint = String::new();
    while let Some(line) = output.next().await? {
        if line == "paused" {
            return Ok(());
        }
        complaint = line;
    }
    bail!("cannot pause the containers that write it; stop them first: {complaint}")
}

async fn until_ended(output: &mut OutputLines) {
    while let Ok(Some(_)) = output.next().await {}
}

impl EngineApi {
    /// The guest unpauses them by itself if this process dies. A container that was paused stays paused.
    pub async fn with_writers_paused(
        &self,
        volume: &str,
        work: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let pause = self.engine.script(SUPERVISE, &[PAUSE, self.engine.client(), volume, LOCK]);
        let mut output = self.agent.spawn(pause).await?;
        until_paused(&mut output).await?;
        let outcome = tokio::select! {
            outcome = work => outcome,
            () = until_ended(&mut output) => {
                bail!("the guest stopped holding the volume's writers paused; try again")
            }
        };
        drop(output);
        let unpaused = self.agent.run(self.engine.command(&["flock", LOCK, "true"])).await;
        outcome.and(unpaused.map(drop))
    }
}
