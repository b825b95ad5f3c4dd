//! The name proxy holds ports 80 and 443 only until a container of any machine needs one of them.

use std::path::PathBuf;
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;

use crate::platform::paths::Paths;
use crate::store::Machine;
use crate::supervisor::blocking;

pub const PORTS: [u16; 2] = [80, 443];
/// The supervisor that holds the ports listens here. When a client connects, it releases them and
/// then disconnects.
pub const SOCKET: &str = "web.sock";
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

fn holders_sockets() -> Vec<PathBuf> {
    let Ok(paths) = Paths::find(PathBuf::new()) else { return Vec::new() };
    let machines = Machine::all(&paths);
    let holders = machines.iter().filter(|machine| machine.directory.join(SOCKET).exists());
    holders.map(|machine| machine.socket(SOCKET)).collect()
}

/// Makes every name proxy release its web ports if `wanted` includes one. Call it before binding
/// `wanted`.
pub async fn vacate(wanted: Vec<u16>) {
    if !wanted.iter().any(|port| PORTS.contains(port)) {
        return;
    }
    for socket in blocking::look_up(holders_sockets).await.unwrap_or_default() {
        if let Ok(mut holder) = UnixStream::connect(socket).await {
            let _ = tokio::time::timeout(ANSWER_TIMEOUT, holder.read_u8()).await;
        }
    }
}
