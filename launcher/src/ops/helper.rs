//! Entry points of the background processes. A hidden first argument selects the helper's role.

use std::fs::File;
use std::io::BufReader;
use std::os::fd::{FromRawFd, RawFd};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};

use crate::agent::Agent;
use crate::driver::Launch;
use crate::integrations::ssh;
use crate::model::error::BadInput;
use crate::ops::clients::nerdctl;
use crate::platform::{host, paths};
use crate::store::Machine;
use crate::supervisor::control;
use crate::{driver, supervisor};

/// Runs this process as a helper, if it was started as one. A program that is its own helper must
/// call this first, before it starts threads, and continue if it returns `None`.
pub fn run_helper() -> Option<Result<ExitCode>> {
    host::prepare_process();
    let role = std::env::args_os().nth(1)?.into_string().ok()?;
    if [driver::VMM_ARGUMENT, driver::DEVICES_ARGUMENT, supervisor::ARGUMENT]
        .contains(&role.as_str())
    {
        host::grow_descriptor_table();
    }
    // The VMM does not need a Tokio runtime, so none is created for it.
    if [driver::VMM_ARGUMENT, driver::DEVICES_ARGUMENT].contains(&role.as_str()) {
        return Some(Ok(driver::run_guests_process(&role)));
    }
    if [supervisor::ARGUMENT, nerdctl::ARGUMENT, ssh::PROXY_ARGUMENT].contains(&role.as_str()) {
        return Some(block_on(serve(&role)));
    }
    None
}

/// Runs operations on a single-threaded runtime.
pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    // A read of standard input cannot be cancelled, and must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

/// Reads the inherited file whose descriptor is `number`, and closes it.
fn read_launch(machine: &Machine, number: &str) -> Result<Launch> {
    let Ok(descriptor) = number.parse::<RawFd>() else {
        // An earlier release passes the launch itself, and may have set the saved memory aside.
        let launch: serde_json::Value = serde_json::from_str(number)?;
        if launch["saved"].is_string() {
            machine.suspend_again()?;
        }
        bail!("Slipway has been upgraded; start `slipway dashboard` or `slipway api` again");
    };
    // SAFETY: the parent process has left this descriptor open for us, and nothing else here owns
    // it.
    let file = unsafe { File::from_raw_fd(descriptor) };
    Ok(serde_json::from_reader(BufReader::new(file))?)
}

async fn serve(role: &str) -> Result<ExitCode> {
    let mut arguments = std::env::args_os().skip(2);
    let path = PathBuf::from(arguments.next().context("a helper needs a path")?);
    let not_text = |word: std::ffi::OsString| {
        BadInput(format!("the argument {} is not UTF-8", word.display()))
    };
    let rest: Vec<String> =
        arguments.map(|word| word.into_string().map_err(not_text)).collect::<Result<_, _>>()?;
    match role {
        supervisor::ARGUMENT => {
            let machine = Machine::open(path)?;
            let launch = read_launch(&machine, &rest.concat())?;
            supervisor::run(&machine, launch).await?
        }
        ssh::PROXY_ARGUMENT => {
            let _awake =
                control::keep_awake(&Machine::open(paths::resolved(&path.with_file_name("")))?)
                    .await;
            ssh::proxy(&Agent { socket: path }).await?
        }
        // The first argument is `--`.
        _ => {
            return nerdctl::run(&Machine::open(path)?, rest.into_iter().skip(1).collect())
                .await
                .map(ExitCode::from);
        }
    }
    Ok(ExitCode::SUCCESS)
}
