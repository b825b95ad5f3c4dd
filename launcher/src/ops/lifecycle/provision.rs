//! The settings' scripts, each run once per boot.

use anyhow::{Result, bail};
use slipway_guest::boot::USER;
use slipway_images::Progress;

use crate::agent::Input;
use crate::config::{Runner, Script};
use crate::engine::EngineApi;
use crate::model::error::{ErrorCode, Failure};
use crate::model::text;
use crate::store::Policy;

/// Takes the script's number and its user, and the script as its input. The output goes to a file,
/// or a program that the script leaves running would keep `up` waiting.
const RUN_ONCE: &str = r#"mkdir -p /run/slipway/provision; script=/run/slipway/provision/$1
    cat >"$script"
    ! cmp -s "$script" "$script.done" || exit 0
    [[ ! -e /.slipway/data/packages/outdated ]] || systemctl start slipway-packages || :
    chown "$2" "$script"; chmod 700 "$script"; cd /
    [[ $2 == root ]] || export HOME=/home/$2
    setpriv --reuid="$2" --regid="$2" --init-groups "$script" >"$script.log" 2>&1 </dev/null ||
        { status=$?; tail -n 20 "$script.log" >&2; exit $status; }
    cp "$script" "$script.done""#;

pub async fn run(
    api: &EngineApi,
    scripts: &[Script],
    policy: Policy,
    progress: &dyn Progress,
) -> Result<()> {
    for (number, Script { mode, script }) in (1..).zip(scripts) {
        progress.step(&format!("Provisioning, script {number} of {}", scripts.len()));
        let user = if *mode == Some(Runner::User) { USER } else { "root" };
        let interpreter = if script.starts_with("#!") { "" } else { "#!/bin/bash -e\n" };
        let command = api.engine.script(RUN_ONCE, &[&number.to_string(), user]);
        let script = [interpreter, script].concat();
        let output = api.agent.exec_with(command, Input::text(&script), |_| {}).await?;
        if output.code != 0 {
            let mut cause = format!("script {number} of `provision` exited with {}.", output.code);
            if !policy.is_temporary {
                cause += " The machine is left running, and the next `up` tries again.";
            }
            cause += &format!(" Its last lines:\n{}", text::last_lines(&output.stderr, 20));
            bail!(Failure::new(ErrorCode::ProvisionFailed, cause, ""));
        }
    }
    Ok(())
}
