//! Accepts the host's requests, each on a thread of its own.

use std::convert::Infallible;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use slipway_guest::binds::COPY_SOCKET;
use slipway_guest::boot::{BootConfig, SSH_AGENT_SOCKET, SSH_SOCKET, UID, USER};
use slipway_guest::contract::{self, Host};
use slipway_guest::protocol::{self, Hello, Reply, Request, Target};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::clock::Clock;
use crate::host_sockets::HostSockets;
use crate::{
    disk_reserve, entropy, exec, firewall, health, host_loopback, host_route, identity,
    inode_limit, invalidation, listeners, memory_limit, packages, relay, replay, tool,
    touch_events, usage,
};

/// systemd's `SIGRTMIN+4`, by glibc's numbering. musl's `SIGRTMIN` is one higher, which would
/// reboot.
const POWER_OFF: libc::c_int = 38;

struct Agent {
    config: BootConfig,
    clock: Clock,
    ssh_agent: Option<UnixListener>,
    copies: UnixListener,
    host_sockets: HostSockets,
}

/// If the task fails, the agent logs the error and continues.
fn in_the_background(task: impl FnOnce() -> Result<Infallible> + Send + 'static) {
    thread::spawn(move || {
        let Err(error) = task();
        eprintln!("slipway-agent: {error:#}");
    });
}

pub fn run(config: BootConfig) -> Result<Infallible> {
    let ssh_agent = config.forwards_ssh_agent.then(|| relay::listen_for_everyone(SSH_AGENT_SOCKET));
    let _links = config
        .host_loopback
        .is_dialled
        .then(|| host_loopback::redirect(config.host_loopback))
        .transpose()
        .inspect_err(|error| {
            eprintln!("slipway-agent: cannot forward loopback connections to the host: {error}")
        });
    let host_sockets = HostSockets::default();
    if let Err(error) = host_sockets.restore() {
        eprintln!("slipway-agent: {error:#}");
    }
    // A container gets only the devices that exist when it starts. The boot need not wait for
    // these.
    thread::spawn(|| tool::output(&["modprobe", "loop"]));
    let slice = config.engine.containers_cgroup();
    in_the_background(move || memory_limit::follow(slice.as_ref()));
    if let Some(limit) = config.max_cached_files.filter(|_| !config.mounts.is_empty()) {
        in_the_background(move || inode_limit::follow(limit));
    }
    let copies = relay::listen_for_everyone(COPY_SOCKET)?;
    let clock = Clock::new(config.clock_slowdown);
    let shared =
        Arc::new(Agent { config, clock, ssh_agent: ssh_agent.transpose()?, copies, host_sockets });
    if shared.config.clock_slowdown > 1 {
        let agent = Arc::clone(&shared);
        in_the_background(move || agent.clock.keep_catching_up().context("cannot set the date"));
    }
    let runtimes = relay::listen_for_everyone(invalidation::SOCKET)?;
    let agent = Arc::clone(&shared);
    thread::spawn(move || {
        runtimes.incoming().for_each(|_client| invalidation::catch_up(&agent.config))
    });
    let listener = listen(protocol::VSOCK_PORT)?;
    packages::note_good_boot();
    println!("slipway-agent: listening");
    loop {
        let served = accept_the_host(&listener).and_then(|stream| {
            let shared = Arc::clone(&shared);
            let work = move || answer(&stream, &shared);
            thread::Builder::new().stack_size(relay::STACK_BYTES).spawn(work).map(drop)
        });
        if let Err(error) = served {
            eprintln!("slipway-agent: cannot accept a request: {error}");
            thread::sleep(Duration::from_millis(100));
        }
    }
}

pub fn listen(port: u32) -> Result<Socket> {
    let listener = Socket::new(Domain::VSOCK, Type::STREAM, None).context("no vsock")?;
    listener.bind(&SockAddr::vsock(libc::VMADDR_CID_ANY, port))?;
    listener.listen(4096)?;
    Ok(listener)
}

/// Containers can reach a port through the loopback transport, and are turned away.
pub fn accept_the_host(listener: &Socket) -> std::io::Result<Socket> {
    loop {
        let (stream, peer) = listener.accept()?;
        if peer.as_vsock_address().is_some_and(|(cid, _)| cid == libc::VMADDR_CID_HOST) {
            return Ok(stream);
        }
    }
}

fn answer(stream: &Socket, agent: &Agent) {
    if let Err(error) = serve(stream, agent) {
        let _ = protocol::write(stream, &Reply::Error(format!("{error:#}")));
    }
}

fn serve(stream: &Socket, agent: &Agent) -> Result<()> {
    let config = &agent.config;
    let hello: Hello<serde_json::Value> = protocol::read(stream)?;
    ensure!(
        hello.version == protocol::VERSION,
        "this machine's agent speaks protocol {}, not {}; run `slipway restart`",
        protocol::VERSION,
        hello.version
    );
    let request = serde_json::from_value(hello.request)
        .context("this machine's agent is too old for that request; run `slipway restart`")?;
    // Each of these may start a program. The engine's and SSH's sockets are Unix sockets.
    if matches!(request, Request::Exec(_) | Request::Connect(Target::Unix(_))) {
        invalidation::catch_up(config);
    }
    match &request {
        // A user may be logging in to free some space.
        Request::Connect(Target::Unix(path)) if path == SSH_SOCKET => disk_reserve::release(),
        Request::ReleaseReserve => disk_reserve::release(),
        // The host sends this every few seconds, so the agent needs no timer.
        Request::Clock(_) => disk_reserve::restore(),
        _ => {}
    }
    let reply = match request {
        Request::Usage | Request::ReleaseReserve => Reply::Usage(usage::measure(&config.engine)),
        Request::Health => Reply::Health(health::measure(&config.engine)),
        Request::Restarts => Reply::Restarts {
            engine: health::restarts(&config.engine.unit, config.engine.is_rootless)?,
            agent: health::restarts("slipway-agent.service", false)?,
        },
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
        Request::Connect(target) => {
            return relay::connect(stream, &target, config.networks[0].address);
        }
        Request::Exec(command) => Reply::Exited(exec::run(stream, &command, &config.environment)?),
        Request::Replay(tag) if config.has_foreign_file_server => {
            return touch_events::follow(stream, &tag);
        }
        Request::Replay(tag) => return replay::follow(stream, &tag),
        Request::Listeners => return listeners::follow(stream),
        Request::Network(pid) => Reply::Network(listeners::network_of(pid)?),
        Request::OriginalSource(pid, flow) => {
            relay::enter_network_of(pid)?;
            Reply::OriginalSource(crate::conntrack::original_source(flow)?)
        }
        Request::Senders(flow) => Reply::Senders(crate::senders::of(flow)?),
        Request::AwaitSshAgentClient => {
            let listener = agent.ssh_agent.as_ref().context("the SSH agent is not forwarded")?;
            return relay::await_client(stream, listener);
        }
        Request::AwaitCopyClient => return relay::await_client(stream, &agent.copies),
        Request::HostSockets(paths) => agent.host_sockets.set(&paths).map(|()| Reply::Done)?,
        Request::AwaitSocketClient(path) => {
            return relay::await_client(stream, &*agent.host_sockets.listener(&path)?);
        }
        Request::HasBound(path) => Reply::IsSo(relay::is_bound(&path)),
        Request::AdmitClients => {
            firewall::admit_clients(config.host_loopback.address).map(|()| Reply::Done)?
        }
        Request::RouteRanges(routes) => firewall::route_ranges(routes).map(|()| Reply::Done)?,
        Request::LeadsToTheHost(client) => Reply::IsSo(firewall::leads_to_the_host(client, config)),
        Request::KeepHostInReach(pid) => host_route::add(pid, config).map(|()| Reply::Done)?,
        Request::Clock(step) => Reply::Clock(agent.clock.advance(step)?),
        Request::Reseed(seed) => entropy::reseed(&seed).map(|()| Reply::Reseeded)?,
        Request::TakeIdentity(new_identity) => {
            identity::take(&new_identity)?;
            Reply::IdentityTaken
        }
        Request::Framed => return relay::unframe(stream, |inner| answer(inner, agent)),
        Request::Shutdown => {
            protocol::write(stream, &Reply::ShuttingDown)?;
            if let Some(script) = &config.engine.stop_script {
                let _ = tool::output(&["sh", "-c", script]);
            }
            // SAFETY: `kill` touches no memory.
            ensure!(unsafe { libc::kill(1, POWER_OFF) } == 0, "cannot signal systemd");
            return Ok(());
        }
    };
    Ok(protocol::write(stream, &reply)?)
}
