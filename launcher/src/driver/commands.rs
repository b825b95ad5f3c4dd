//! The commands that a VMM reads on its standard input, in the framing of the agent's protocol.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::mpsc::{self, Receiver, Sender};

use anyhow::{Context, Result, anyhow};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use serde::{Deserialize, Serialize};
use slipway_guest::protocol;
use slipway_vmm::disk::MAX_LAYERS;

#[derive(Serialize, Deserialize)]
pub enum VmCommand {
    /// Pauses the guest, and writes all but its disks into this directory.
    Save(PathBuf),
    /// Pauses the devices, and makes the disk durable. A save does that too.
    Quiesce,
    /// Replaces the data disk's files while the devices are quiesced. The descriptors are passed
    /// with `SCM_RIGHTS`.
    ReplaceDisk {
        #[serde(skip)]
        files: Vec<File>,
    },
    /// The VMM replies once it has loaded the guest.
    Ping,
    /// Pauses a guest on a Mac that cannot save, or pauses QEMU's devices.
    Pause,
    Resume,
    /// Stops the guest at once. End of file on the input has the same effect.
    CutPower,
}

/// The process that should have replied has exited.
#[derive(Debug, thiserror::Error)]
#[error("the machine has stopped")]
pub struct Stopped;

enum Event {
    Told(VmCommand),
    Ended(Result<ExitCode>),
}

fn write(line: &UnixStream, command: &VmCommand) -> io::Result<()> {
    let VmCommand::ReplaceDisk { files } = command else { return protocol::write(line, command) };
    let descriptors: Vec<RawFd> = files.iter().map(File::as_raw_fd).collect();
    // A message this short is never sent in part.
    let message = protocol::encode(command)?;
    let rights = [ControlMessage::ScmRights(&descriptors)];
    sendmsg::<()>(line.as_raw_fd(), &[IoSlice::new(&message)], &rights, MsgFlags::empty(), None)?;
    Ok(())
}

/// The VMM's standard input, and the files that have come with it.
struct Input {
    stream: UnixStream,
    files: Vec<File>,
}

impl Read for Input {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut parts = [IoSliceMut::new(buffer)];
        let mut control = nix::cmsg_space!([RawFd; 2 * MAX_LAYERS]);
        let message = recvmsg::<()>(
            self.stream.as_raw_fd(),
            &mut parts,
            Some(&mut control),
            MsgFlags::empty(),
        )?;
        for control_message in message.cmsgs()? {
            if let ControlMessageOwned::ScmRights(rights) = control_message {
                // SAFETY: the kernel has just opened these descriptors, and nothing else knows them.
                self.files.extend(rights.into_iter().map(|fd| unsafe { File::from_raw_fd(fd) }));
            }
        }
        Ok(message.bytes)
    }
}

/// Sends `command`, and returns when it has been carried out.
pub fn give(line: &UnixStream, command: &VmCommand) -> Result<()> {
    let answer = write(line, command).and_then(|()| protocol::read(line));
    let answer: Result<(), String> = answer.context(Stopped)?;
    answer.map_err(|cause| anyhow!(cause))
}

/// The VMM's end of the command channel.
pub struct Inbox(Sender<Event>, Receiver<Event>);

impl Inbox {
    pub fn new() -> Self {
        let (sender, events) = mpsc::channel();
        Self(sender, events)
    }

    /// Returns the callback that reports the guest's exit.
    pub fn observer(&self) -> impl Fn(Result<ExitCode>) + Send + Sync + use<> {
        let sender = self.0.clone();
        move |outcome| drop(sender.send(Event::Ended(outcome)))
    }

    /// Has `obey` carry out each command, until the guest has ended or its power is cut.
    pub fn serve(self, mut obey: impl FnMut(VmCommand) -> Result<()>) -> Result<ExitCode> {
        let Self(sender, events) = self;
        let line = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
        let mut input = Input { stream: line.try_clone()?, files: Vec::new() };
        std::thread::spawn(move || {
            while let Ok(mut command) = protocol::read(&mut input) {
                if let VmCommand::ReplaceDisk { files } = &mut command {
                    files.append(&mut input.files);
                }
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
                    let answer = obey(command).map_err(|error| format!("{error:#}"));
                    // If the supervisor has died, end of file follows and stops the guest.
                    let _ = protocol::write(&line, &answer);
                }
            }
        }
    }
}
