//! The program that runs in the container of `doctor --selftest`. The image contains only the
//! agent.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::net::{TcpListener, ToSocketAddrs};

use anyhow::{Result, bail};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};

/// Sends `greeting` to each client.
fn serve(port: u16, greeting: &str) -> Result<()> {
    for client in TcpListener::bind(("0.0.0.0", port))?.incoming() {
        let _ = client?.write_all(greeting.as_bytes());
    }
    Ok(())
}

/// Copies `source` once inotify reports a write to it. Prints a line when the watch is in place.
fn copy_on_change(source: &str, target: &str) -> Result<()> {
    let inotify = Inotify::init(InitFlags::empty())?;
    inotify.add_watch(source, AddWatchFlags::IN_MODIFY)?;
    eprintln!("watching");
    loop {
        inotify.read_events()?;
        if fs::copy(source, target)? > 0 {
            return Ok(());
        }
    }
}

pub fn run(arguments: &[&str]) -> Result<()> {
    match *arguments {
        ["serve", port, greeting] => serve(port.parse()?, greeting)?,
        ["copy-on-change", source, target] => copy_on_change(source, target)?,
        ["try-lock", path] => match File::open(path)?.try_lock() {
            Ok(()) => println!("free"),
            Err(TryLockError::WouldBlock) => println!("held"),
            Err(TryLockError::Error(cause)) => bail!(cause),
        },
        ["resolve", name] => {
            (name, 0).to_socket_addrs()?.for_each(|address| println!("{}", address.ip()))
        }
        _ => bail!("there is no such test"),
    }
    Ok(())
}
