//! What a VMM's process is told on its standard input, in the framing of the agent's protocol.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::mpsc::{self, Receiver, Sender};

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};
use slipway_guest::protocol;

#[derive(Serialize, Deserialize)]
pub enum VmCommand {
    /// Pauses the guest, and writes all but its disks into this directory.
    Save(PathBuf),
    /// Is answered once the guest has been loaded.
    Ping,
    /// For a Mac that cannot save, and for QEMU's devices.
    Pause,
    Resume,
    /// The end of the input means this too.
    CutPower,
}

/// The process that was to answer has ended.
#[derive(Debug, thiserror::Error)]
#[error("the machine has stopped")]
pub struct Stopped;

enum Event {
    Told(VmCommand),
    Ended(Result<ExitCode>),
}

/// Returns when the order has been carried out.
pub fn give(line: &UnixStream, command: &VmCommand) -> Result<()> {
    let answer = protocol::write(line, command).and_then(|()| protocol::read(line));
    let answer: Result<(), String> = answer.context(Stopped)?;
    answer.map_err(|cause| anyhow!(cause))
}

/// The VMM's side.
pub struct Inbox(Sender<Event>, Receiver<Event>);

impl Inbox {
    pub fn new() -> Self {
        let (sender, events) = mpsc::channel();
        Self(sender, events)
    }

    /// To be called when the guest has ended.
    pub fn observer(&self) -> impl Fn(Result<ExitCode>) + Send + Sync + use<> {
        let sender = self.0.clone();
        move |outcome| drop(sender.send(Event::Ended(outcome)))
    }

    /// Has `obey` carry out each command, until the guest has ended or its power is cut.
    pub fn serve(self, mut obey: impl FnMut(VmCommand) -> Result<()>) -> Result<ExitCode> {
        let Self(sender, events) = self;
        let line = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
        let input = line.try_clone()?;
        std::thread::spawn(move || {
            while let Ok(command) = protocol::read(&input) {
                let _ = sender.send(Event::Told(command));
            }
            sender.send(Event::Told(VmCommand::CutPower))
        });
        loop {
            match events.recv()? {
                Event::Ended(outcome) => return outcome,
                Event::Told(VmCommand::CutPower) => {
                    return obey(VmCommand::CutPower).map(|()| ExitCode::SUCCESS);
                }
                Event::Told(command) => {
                    protocol::write(&line, &obey(command).map_err(|error| format!("{error:#}")))?
                }
            }
        }
    }
}
