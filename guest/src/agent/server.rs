//! Accepts the host's requests, each on a thread of its own.

use std::convert::Infallible;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use slipway_guest::boot::{BootConfig, UID, USER};
use slipway_guest::contract::{self, Host};
use slipway_guest::protocol::{self, Hello, Reply, Request};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::{exec, health, relay, tool};

pub fn run(config: BootConfig) -> Result<Infallible> {
    let config = Arc::new(config);
    let listener = Socket::new(Domain::VSOCK, Type::STREAM, None).context("no vsock")?;
    listener.bind(&SockAddr::vsock(libc::VMADDR_CID_ANY, protocol::VSOCK_PORT))?;
    listener.listen(4096)?;
    println!("slipway-agent: listening");
    loop {
        let served = listener.accept().and_then(|(stream, peer)| {
            // Containers can reach this port through the loopback transport; only the host may ask.
            if peer.as_vsock_address().is_none_or(|(cid, _)| cid != libc::VMADDR_CID_HOST) {
                return Ok(());
            }
            let config = Arc::clone(&config);
            let work = move || {
                if let Err(error) = serve(&stream, &config) {
                    let _ = protocol::write(&stream, &Reply::Error(format!("{error:#}")));
                }
            };
            thread::Builder::new().stack_size(relay::STACK_BYTES).spawn(work).map(drop)
        });
        if let Err(error) = served {
            eprintln!("slipway-agent: cannot accept a request: {error}");
            thread::sleep(Duration::from_millis(100));
        }
    }
}

fn serve(stream: &Socket, config: &BootConfig) -> Result<()> {
    let hello: Hello<serde_json::Value> = protocol::read(stream)?;
    ensure!(
        hello.version == protocol::VERSION,
        "this machine's agent speaks protocol {}, not {}; run `slipway restart`",
        protocol::VERSION,
        hello.version
    );
    let request = serde_json::from_value(hello.request)
        .context("this machine's agent is too old for that request; run `slipway restart`")?;
    let reply = match request {
        Request::Health => Reply::Health(health::measure(&config.engine)),
        Request::Contract => {
            tool::output(&["systemctl", "is-system-running", "--wait"])?;
            tool::output(&["systemctl", "start", &format!("user@{UID}.service")])?;
            Reply::Contract(contract::check(&Host {
                root: "/".into(),
                user: USER.into(),
                uid: UID,
                home: format!("/home/{USER}").into(),
                search_path: tool::SEARCH_PATH.split(':').map(Into::into).collect(),
                storage: config.engine.storage.clone().into(),
            }))
        }
        Request::Connect(target) => return relay::connect(stream, &target),
        Request::Exec(command) => Reply::Exited(exec::run(stream, &command)?),
        Request::Shutdown => {
            protocol::write(stream, &Reply::ShuttingDown)?;
            if let Some(script) = &config.engine.stop_script {
                let _ = tool::output(&["sh", "-c", script]);
            }
            // SAFETY: `kill` touches no memory. This signal asks systemd to power off.
            ensure!(unsafe { libc::kill(1, libc::SIGRTMIN() + 4) } == 0, "cannot signal systemd");
            return Ok(());
        }
    };
    Ok(protocol::write(stream, &reply)?)
}
