//! The name proxy holds ports 80 and 443 only until a container of any machine needs one of them.

use std::path::PathBuf;
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;

use crate::platform::paths::Paths;
use crate::store::Machine;

pub const PORTS: [u16; 2] = [80, 443];
/// The supervisor that holds the ports listens here. When a client connects, it releases them and
/// then disconnects.
pub const SOCKET: &str = "web.sock";
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

/// Makes every name proxy release its web ports if `wanted` includes one. Call it before binding
/// `wanted`.
pub async fn vacate(wanted: Vec<u16>) {
    let is_wanted = wanted.iter().any(|port| PORTS.contains(port));
    let Some(Ok(paths)) = is_wanted.then(|| Paths::find(PathBuf::new())) else { return };
    for machine in
        Machine::all(&paths).iter().filter(|machine| machine.directory.join(SOCKET).exists())
    {
        if let Ok(mut holder) = UnixStream::connect(machine.socket(SOCKET)).await {
            let _ = tokio::time::timeout(ANSWER_TIMEOUT, holder.read_u8()).await;
        }
    }
}
