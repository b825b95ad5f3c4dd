//! Serves devices to another VMM, so that QEMU's guests get the same disk, network, streams and
//! files.

mod backend;

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, Weak};

use vhost::vhost_user::{BackendReqHandler, Error};

use self::backend::Backend;
pub use self::backend::SavedDevice;
use super::{Device, warn};
use crate::lock;
use crate::memory::paging::PagedOut;

/// A message's flags.
const VERSION_1: u32 = 1;
const REPLY: u32 = 4;
const NEEDS_REPLY: u32 = 8;

/// The devices of one guest.
#[derive(Clone, Default)]
pub struct Backends(Arc<Mutex<Vec<Weak<Mutex<Backend>>>>>);

/// One device, which lives until its front end disconnects.
pub struct Server(Arc<Mutex<Backend>>);

impl Server {
    /// Serves the front end at the other end of `socket`, until that goes away.
    pub fn serve(self, socket: UnixStream) -> io::Result<()> {
        answer_requests(self.0, socket)
    }
}

impl Backends {
    pub fn add(&self, device: Box<dyn Device>) -> Server {
        let backend = Arc::new(Mutex::new(Backend::new(device)));
        lock(&self.0).push(Arc::downgrade(&backend));
        Server(backend)
    }

    fn all(&self) -> Vec<Arc<Mutex<Backend>>> {
        lock(&self.0).iter().filter_map(Weak::upgrade).collect()
    }

    /// Pauses the devices and syncs their files. They stay paused even if this fails, and keep
    /// their connections whatever the front end does meanwhile.
    pub fn quiesce(&self) -> io::Result<()> {
        let all = self.all();
        all.iter().for_each(|backend| lock(backend).pause());
        all.iter().try_for_each(|backend| lock(&lock(backend).device).sync())
    }

    /// Quiesces the devices, and returns their states in the order in which they were added.
    pub fn save(&self) -> io::Result<Vec<SavedDevice>> {
        self.quiesce().map(|()| self.all().iter().map(|backend| lock(backend).save()).collect())
    }

    /// Gives quiesced devices [other files](crate::disk::open_files) for the disk that is written.
    pub fn replace_disk(&self, mut files: Vec<File>) -> io::Result<()> {
        let all = self.all();
        all.iter().try_for_each(|backend| lock(&lock(backend).device).replace_disk(&mut files))
    }

    /// Call before any device is served. The devices stay paused.
    pub fn restore(&self, saved: Vec<SavedDevice>) -> io::Result<()> {
        let all = self.all();
        if all.len() != saved.len() {
            return Err(io::Error::other("it was saved with different devices"));
        }
        all.iter().zip(saved).try_for_each(|(backend, saved)| lock(backend).restore(saved))
    }

    pub fn resume(&self) -> io::Result<()> {
        self.all().iter().try_for_each(|backend| lock(backend).resume().map_err(io::Error::other))
    }

    /// Keeps the guest's RAM in `swap` while `wait` runs, if there is room and the guest is not
    /// wanted first. The front end must stay paused meanwhile, and must never resume if this fails.
    pub fn page_out_during(
        &self,
        swap: File,
        is_wanted: impl Fn() -> bool,
        wait: impl FnOnce(),
    ) -> io::Result<()> {
        let all = self.all();
        let mut all: Vec<_> = all.iter().map(|backend| lock(backend)).collect();
        all.iter_mut().for_each(|backend| backend.pause());
        let ram = all.iter().find_map(|backend| backend.ram());
        let paged = ram.map_or(Ok(None), |ram| PagedOut::new(ram.try_clone()?, swap, is_wanted));
        let paged = paged
            .inspect_err(|cause| warn(&format!("cannot page out the guest's memory: {cause}")));
        wait();
        if let Ok(Some(paged)) = paged {
            paged.page_in()?;
        }
        all.iter_mut().try_for_each(|backend| backend.resume().map_err(io::Error::other))
    }
}

fn answer_requests(backend: Arc<Mutex<Backend>>, socket: UnixStream) -> io::Result<()> {
    let mut handler = BackendReqHandler::from_stream(socket.try_clone()?, backend);
    loop {
        let [request, flags] = peek_header(&socket);
        match handler.handle_request() {
            Ok(()) => {}
            // QEMU enables a network card's rings before it has set any feature. The library then
            // drops the request, without the acknowledgement that QEMU may be waiting for.
            Err(Error::InactiveFeature(_)) if flags & NEEDS_REPLY == 0 => {}
            Err(Error::InactiveFeature(_)) => {
                (&socket).write_all(
                    [request, VERSION_1 | REPLY, 8, 0, 0].map(u32::to_ne_bytes).as_flattened(),
                )?;
            }
            Err(Error::Disconnected | Error::PartialMessage | Error::SocketBroken(_)) => {
                return Ok(());
            }
            Err(error) => return Err(io::Error::other(error)),
        }
    }
}

/// The next message's request and flags, left in the socket. Zeros if there is none.
fn peek_header(socket: &UnixStream) -> [u32; 2] {
    let mut header = [0_u32; 2];
    // SAFETY: the kernel writes at most the size of `header`, in which any bits are valid.
    unsafe {
        libc::recv(
            socket.as_raw_fd(),
            header.as_mut_ptr().cast(),
            size_of_val(&header),
            libc::MSG_PEEK,
        )
    };
    header
}
