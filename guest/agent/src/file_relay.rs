//! Mounts each share on `/dev/fuse`, and relays its requests to the host. See
//! [`slipway_guest::file_relay`].
//!
//! The relay is a process of its own outside any service, because a mount dies with it.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::mount::MsFlags;
use slipway_guest::boot::{AGENT_PATH, SHARES};
use slipway_guest::file_relay::{self, MAX_MESSAGE_BYTES, NO_HOST, VSOCK_PORT};
use slipway_guest::protocol;
use socket2::Socket;

use crate::mounting::attach;
use crate::{server, tool};

pub const ARGUMENT: &str = "file-relay";
const READY: &str = "ready";
/// The host tries to connect several times a second.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// `FUSE_FORGET`, `FUSE_INTERRUPT` and `FUSE_BATCH_FORGET`.
const WITHOUT_REPLY: [u32; 3] = [2, 36, 42];

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts the relay, and returns when it has mounted the shares.
pub fn start(tags: &[&str]) -> Result<()> {
    // vsock's drivers are otherwise loaded beside this, with the other modules.
    tool::run(&["modprobe", "--all", "fuse", "vmw_vsock_virtio_transport"])?;
    start_process(ARGUMENT, tags)
}

/// Starts the agent in a role that serves mounts, and waits for its [`report`].
pub fn start_process(role: &str, arguments: &[&str]) -> Result<()> {
    let mut relay = Command::new(format!("/{AGENT_PATH}"));
    // At shutdown, systemd spares a program whose name starts with `@` until it has unmounted all.
    relay.arg0(format!("@slipway-{role}")).arg(role).args(arguments).stdout(Stdio::piped());
    let output = relay.spawn()?.stdout.context("the relay has no output")?;
    let report = BufReader::new(output).lines().next().transpose()?;
    let report = report.context("the relay of the shared files has crashed")?;
    ensure!(report == READY, report);
    Ok(())
}

/// Tells [`start_process`] whether the mounts are ready.
pub fn report<T>(outcome: Result<T>) -> Result<T> {
    match &outcome {
        Ok(_) => println!("{READY}"),
        Err(error) => println!("{error:#}"),
    }
    outcome
}

/// The kernel may need this process to write pages out.
pub fn be_spared_when_memory_is_short() -> std::io::Result<()> {
    fs::write("/proc/self/oom_score_adj", "-1000")
}

#[derive(Default)]
struct Progress {
    host: Option<Arc<Socket>>,
    unanswered: BTreeMap<u64, Arc<[u8]>>,
    /// These go to the host with the next request.
    acknowledgements: Vec<u8>,
}

pub struct Mount {
    device: File,
    progress: Mutex<Progress>,
    /// Held while writing to the host, which may block.
    sending: Mutex<()>,
}

impl Mount {
    pub fn attach(tag: &str) -> Result<Arc<Self>> {
        let device = File::options().read(true).write(true).open("/dev/fuse")?;
        let options = format!(
            "fd={},rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions",
            device.as_raw_fd()
        );
        attach(tag, &format!("{SHARES}/{tag}"), "fuse.slipway", MsFlags::MS_NODEV, &options)?;
        let mount =
            Arc::new(Self { device, progress: Mutex::default(), sending: Mutex::default() });
        let sender = Arc::clone(&mount);
        let tag = tag.to_owned();
        thread::Builder::new().spawn(move || {
            sender.send_requests();
            eprintln!("slipway-agent: {tag} has been unmounted, as by `umount -f`; `slipway restart` mounts it again");
        })?;
        Ok(mount)
    }

    /// Returns when the share has been unmounted.
    fn send_requests(&self) {
        let mut buffer = vec![0; MAX_MESSAGE_BYTES];
        loop {
            let request = match (&self.device).read(&mut buffer) {
                Ok(length) => &buffer[..length],
                Err(error)
                    if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::NotFound) =>
                {
                    continue;
                }
                Err(_) => return,
            };
            let _turn = lock(&self.sending);
            let mut progress = lock(&self.progress);
            if !WITHOUT_REPLY.contains(&file_relay::opcode(request)) {
                progress.unanswered.insert(file_relay::id(request), request.into());
            }
            let Some(host) = progress.host.clone() else { continue };
            let mut messages = std::mem::take(&mut progress.acknowledgements);
            drop(progress);
            messages.extend(request);
            // If the stream has broken, the request is repeated on the next.
            let _ = (&*host).write_all(&messages);
        }
    }

    fn receive_replies(&self, host: &Socket) {
        let mut replies = BufReader::with_capacity(64 << 10, host);
        let mut reply = Vec::new();
        while file_relay::read(&mut replies, &mut reply).is_ok() {
            let id = file_relay::id(&reply);
            let mut progress = lock(&self.progress);
            progress.unanswered.remove(&id);
            file_relay::acknowledge(id, &mut progress.acknowledgements);
            drop(progress);
            // The kernel refuses a second reply to a request that was repeated.
            let _ = (&self.device).write(&reply);
        }
        let _ = host.shutdown(Shutdown::Both);
    }

    /// Replaces the stream to the host.
    pub fn connect(self: &Arc<Self>, host: Socket) -> Result<()> {
        // This also ends a write that waits for the old stream.
        if let Some(old) = lock(&self.progress).host.take() {
            let _ = old.shutdown(Shutdown::Both);
        }
        let host = Arc::new(host);
        let (mount, replies) = (Arc::clone(self), Arc::clone(&host));
        thread::Builder::new().spawn(move || mount.receive_replies(&replies))?;
        let _turn = lock(&self.sending);
        let mut progress = lock(&self.progress);
        progress.host = Some(Arc::clone(&host));
        let requests: Vec<Arc<[u8]>> = progress.unanswered.values().cloned().collect();
        drop(progress);
        Ok(requests.iter().try_for_each(|request| (&*host).write_all(request))?)
    }
}

/// The next stream from the host, with the tag of its share.
fn accept(listener: &Socket) -> std::io::Result<(String, Socket)> {
    loop {
        let host = server::accept_the_host(listener)?;
        // A stream inherits the listener's timeout.
        host.set_read_timeout(None)?;
        if let Ok(tag) = protocol::read(&host) {
            return Ok((tag, host));
        }
    }
}

fn mount_all(tags: &[String]) -> Result<(Socket, BTreeMap<String, Arc<Mount>>)> {
    be_spared_when_memory_is_short()?;
    let listener = server::listen(VSOCK_PORT)?;
    listener.set_read_timeout(Some(CONNECT_TIMEOUT))?;
    let mut mounts: BTreeMap<String, Arc<Mount>> = BTreeMap::new();
    while !tags.iter().all(|tag| mounts.contains_key(tag)) {
        let (tag, host) = accept(&listener).context(NO_HOST)?;
        if !mounts.contains_key(&tag) {
            mounts.insert(tag.clone(), Mount::attach(&tag)?);
        }
        // The host connects again if this stream has failed.
        let _ = mounts[&tag].connect(host);
    }
    listener.set_read_timeout(None)?;
    Ok((listener, mounts))
}

pub fn run(tags: &[String]) -> Result<Infallible> {
    let (listener, mounts) = report(mount_all(tags))?;
    loop {
        match accept(&listener) {
            Ok((tag, host)) => drop(mounts.get(&tag).map(|mount| mount.connect(host))),
            Err(_) => thread::sleep(Duration::from_millis(100)),
        }
    }
}
