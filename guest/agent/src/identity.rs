//! The machine ID and SSH host key, which distinguish a fork from its source.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Mutex;

use slipway_guest::protocol::Identity;

const MACHINE_ID: &str = "/etc/machine-id";
const HOST_KEY: &str = "/etc/ssh/ssh_host_ed25519_key";

pub fn take(identity: &Identity) -> io::Result<()> {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    let line = format!("{}\n", identity.machine_id);
    if fs::read_to_string(MACHINE_ID).is_ok_and(|current| current == line) {
        return Ok(());
    }
    let staged = format!("{HOST_KEY}.new");
    let mut key =
        File::options().write(true).create(true).truncate(true).mode(0o600).open(&staged)?;
    key.write_all(identity.host_key.as_bytes())?;
    fs::rename(staged, HOST_KEY)?;
    // The ID is written last, since it marks the change as complete. It is written in place, for
    // the containers that mount it.
    fs::write(MACHINE_ID, line)
}
