//! `slipway __devices`: the confined process that serves our devices to QEMU by vhost-user.

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender, TryRecvError};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, anyhow, bail};
use slipway_guest::file_relay;
use slipway_share::{Transport, relay};
use slipway_vmm::virtio::{self, vhost_user};
use slipway_vmm::{Disk, VmConfig, Vsock, devices};
use socket2::SockRef;

use crate::driver::commands::{Inbox, VmCommand};

/// Among the files of a saved guest.
const STATE: &str = "devices.json";

pub enum Served<'a> {
    Disk(&'a Disk),
    Vsock(&'a Vsock),
    Network(&'a slipway_net::Config),
    /// With its number of request queues.
    Share(&'a slipway_share::Config, u8),
}

/// The devices that we serve, each with its name and socket. A builder has no agent, and gets none.
pub fn served(config: &VmConfig) -> Vec<(String, PathBuf, Served<'_>)> {
    let Some(vsock) = &config.vsock else { return Vec::new() };
    // We serve a machine's writable disks: they may have layers, and must survive a full host disk.
    let disks = config.disks.iter().enumerate().filter(|(_, disk)| !disk.read_only);
    let all = (disks.map(|(index, disk)| (format!("disk{index}"), Served::Disk(disk))))
        .chain([("vsock".into(), Served::Vsock(vsock))])
        .chain(config.network.iter().map(|network| ("net".into(), Served::Network(network))))
        .map(|(name, device)| (name.clone(), vsock.socket.with_file_name(name + ".sock"), device));
    let shares = config.shares.iter();
    all.chain(shares.filter_map(|share| {
        let Transport::Virtio { queues } = share.transport else { return None };
        Some((
            share.tag.clone(),
            share.changes_socket.with_extension("vu"),
            Served::Share(share, queues),
        ))
    }))
    .collect()
}

fn vsock_with_relay(vsock: &Vsock, relayed: &relay::Servers) -> Result<Box<dyn virtio::Device>> {
    let port = Vsock {
        socket: vsock.socket.with_file_name("relay.sock"),
        guest_port: file_relay::VSOCK_PORT,
    };
    let device = virtio::Vsock::listen(vsock)?.with_port(&port)?;
    slipway_vz::services::shares(relayed, move |_| Ok(UnixStream::connect(&port.socket)?))?;
    Ok(Box::new(device))
}

struct Servers {
    backends: vhost_user::Backends,
    /// Only tests have these, to rehearse a Mac's shares.
    relayed: relay::Servers,
    threads: Vec<(Arc<UnixListener>, JoinHandle<()>)>,
    /// A nameless file for the RAM of a guest that is paused.
    swap: File,
    /// The thread that pages the guest out. Dropping the sender asks for the guest back.
    paging: Option<(Sender<()>, JoinHandle<io::Result<()>>)>,
}

impl Servers {
    fn start(config: &VmConfig, saved: Option<&Path>) -> Result<Self> {
        let backends = vhost_user::Backends::default();
        let relayed = relay::Servers::open(&config.shares, saved)?;
        let mut opened = Vec::new();
        for (_, path, device) in served(config) {
            let device = match device {
                Served::Disk(disk) => devices::disk(disk)?,
                Served::Vsock(vsock) if !relayed.is_empty() => vsock_with_relay(vsock, &relayed)?,
                Served::Vsock(vsock) => devices::vsock(vsock)?,
                Served::Network(network) => devices::network(network)?,
                Served::Share(share, _) => devices::share(share)?,
            };
            let _ = fs::remove_file(&path);
            let listener = UnixListener::bind(&path)
                .with_context(|| format!("cannot listen at {}", path.display()));
            opened.push((backends.add(device), Arc::new(listener?)));
        }
        let swap = tempfile::tempfile_in(
            config.save_directory.clone().unwrap_or_else(std::env::temp_dir),
        )?;
        let state = saved.map(|directory| fs::read(directory.join(STATE))).transpose();
        // All files are open by now, and only relayed shares have started threads.
        if relayed.is_empty() {
            slipway_vmm::confine(config)?;
        }
        let restore = |text: Vec<u8>| backends.restore(serde_json::from_slice(&text)?);
        state
            .and_then(|text| text.map_or(Ok(()), restore))
            .context("cannot restore the devices")?;
        let serve = |(server, listener): (vhost_user::Server, Arc<UnixListener>)| {
            let acceptor = Arc::clone(&listener);
            let thread = thread::spawn(move || {
                if let Ok((socket, _)) = acceptor.accept()
                    && let Err(error) = server.serve(socket)
                {
                    let _ = writeln!(io::stderr(), "a vhost-user device has stopped: {error}");
                }
            });
            (listener, thread)
        };
        Ok(Self {
            threads: opened.into_iter().map(serve).collect(),
            backends,
            relayed,
            swap,
            paging: None,
        })
    }

    fn pause(&mut self) -> Result<()> {
        let backends = self.backends.clone();
        let swap = self.swap.try_clone()?;
        let (sender, wanted) = mpsc::channel();
        let is_wanted =
            |wanted: &mpsc::Receiver<()>| wanted.try_recv() == Err(TryRecvError::Disconnected);
        let page = move || {
            backends.page_out_during(swap, || is_wanted(&wanted), || wanted.iter().for_each(drop))
        };
        self.paging = Some((sender, thread::spawn(page)));
        Ok(())
    }

    fn save(&self, directory: &Path) -> Result<()> {
        let state = self.backends.save().context("cannot save the devices")?;
        self.relayed.save(directory).context("cannot save the shares")?;
        Ok(fs::write(directory.join(STATE), serde_json::to_vec(&state)?)?)
    }

    fn resume(&mut self) -> Result<()> {
        self.relayed.resume();
        let Some((sender, thread)) = self.paging.take() else {
            return Ok(self.backends.resume()?);
        };
        drop(sender);
        thread.join().map_err(|_| anyhow!("a device has failed"))??;
        Ok(self.swap.set_len(0)?)
    }

    /// QEMU has ended. Returns once each device has finished its work.
    fn stop(&mut self) -> Result<()> {
        // A paged-out guest has no work in flight, and its RAM is no longer needed.
        for (listener, thread) in self.threads.drain(..).filter(|_| self.paging.is_none()) {
            // This unblocks `accept` if QEMU never connected.
            let _ = SockRef::from(&*listener).shutdown(Shutdown::Both);
            let _ = thread.join();
        }
        Ok(())
    }
}

/// A failure to open a device is the answer to the first command.
pub fn serve(config: &str, saved: Option<&Path>) -> Result<ExitCode> {
    let _ = nix::sys::prctl::set_name(c"slipway-devices");
    let mut servers = Servers::start(&serde_json::from_str(config)?, saved);
    Inbox::new().serve(|command| match (&mut servers, command) {
        (Err(_), VmCommand::CutPower) | (Ok(_), VmCommand::Ping) => Ok(()),
        (Err(cause), _) => bail!("{cause:#}"),
        (Ok(servers), VmCommand::Pause) => servers.pause(),
        (Ok(servers), VmCommand::Quiesce) => Ok(servers.backends.quiesce()?),
        (Ok(servers), VmCommand::ReplaceDisk { files }) => {
            Ok(servers.backends.replace_disk(files)?)
        }
        (Ok(servers), VmCommand::Resume) => servers.resume(),
        (Ok(servers), VmCommand::CutPower) => servers.stop(),
        (Ok(servers), VmCommand::Save(directory)) => servers.save(&directory),
    })
}
