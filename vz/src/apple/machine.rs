//! A running machine. Every call to it is made on its dispatch queue.

use std::fs;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use block2::{DynBlock, RcBlock};
use dispatch2::{DispatchQueue, DispatchQueueAttr, DispatchRetained};
use objc2::rc::{Retained, autoreleasepool};
use objc2::runtime::{NSObject, NSObjectProtocol, ProtocolObject};
use objc2::{AnyThread, DefinedClass, Message, define_class, msg_send};
use objc2_foundation::{NSData, NSError};
use objc2_virtualization::{
    VZGenericMachineIdentifier, VZNetworkDevice, VZVirtioSocketConnection, VZVirtioSocketDevice,
    VZVirtualMachine, VZVirtualMachineConfiguration, VZVirtualMachineDelegate,
};
use slipway_share::relay;

use super::{configuration, failure, inspect, url};
use crate::{Description, services};

/// The files of a saved machine.
const IDENTIFIER: &str = "vz-identifier";
const STATE: &str = "vz-state";
/// The framework may never answer for a port at which nothing listens yet.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// The guest's boot waits for the relay's connection, so an attempt that was too early ends sooner.
const RELAY_TIMEOUT: Duration = Duration::from_millis(250);

type Observer = Box<dyn Fn(Result<()>) + Send + Sync>;

define_class!(
    // SAFETY: `NSObject` asks nothing of a subclass, and this one has no `Drop`.
    #[unsafe(super(NSObject))]
    #[name = "SlipwayMachineDelegate"]
    #[ivars = Observer]
    struct Delegate;

    // SAFETY: `NSObject` has all its methods.
    unsafe impl NSObjectProtocol for Delegate {}

    // SAFETY: each method has the signature that the protocol gives it.
    unsafe impl VZVirtualMachineDelegate for Delegate {
        #[unsafe(method(guestDidStopVirtualMachine:))]
        fn guest_did_stop(&self, _: &VZVirtualMachine) {
            self.ivars()(Ok(()));
        }

        #[unsafe(method(virtualMachine:didStopWithError:))]
        fn did_fail(&self, _: &VZVirtualMachine, error: &NSError) {
            self.ivars()(Err(failure(error)).context("macOS has stopped the machine"));
        }

        #[unsafe(method(virtualMachine:networkDevice:attachmentWasDisconnectedWithError:))]
        fn did_disconnect(&self, _: &VZVirtualMachine, _: &VZNetworkDevice, error: &NSError) {
            self.ivars()(Err(failure(error)).context("the machine has lost its network"));
        }
    }
);

/// An object that is used, and dropped, only on the machine's queue.
struct OnQueue<T>(T);
// SAFETY: the queue is serial, so its work never overlaps, whichever threads do it.
unsafe impl<T> Send for OnQueue<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for OnQueue<T> {}

impl<T> OnQueue<T> {
    /// A closure that named the field would capture it without this wrapper.
    fn get(&self) -> &T {
        &self.0
    }
}

struct Objects {
    machine: Retained<VZVirtualMachine>,
    configuration: Retained<VZVirtualMachineConfiguration>,
    /// The machine holds only a weak reference to its delegate.
    _delegate: Retained<Delegate>,
}

/// A machine is never dropped, so none of its objects is released off its queue.
pub struct Machine {
    queue: DispatchRetained<DispatchQueue>,
    objects: OnQueue<Objects>,
    identifier: Vec<u8>,
    shares: relay::Servers,
}

fn on<T: Send>(queue: &DispatchQueue, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let mut outcome = None;
    queue.exec_sync(|| outcome = Some(autoreleasepool(|_| work())));
    outcome.context("the machine's queue did not run")?
}

/// The argument of a completion handler.
///
/// # Safety
/// `error` must be null or point to an error.
unsafe fn outcome(error: *mut NSError) -> Result<()> {
    // SAFETY: the caller promises it.
    unsafe { error.as_ref() }.map_or(Ok(()), |error| Err(failure(error).into()))
}

impl Machine {
    /// Boots the machine, or loads the directory `saved` and stays paused. `ended` is called when
    /// the guest stops.
    pub fn start(
        description: &Description,
        saved: Option<&Path>,
        ended: impl Fn(Result<()>) + Send + Sync + 'static,
    ) -> Result<&'static Self> {
        let identifier = saved.map(|directory| fs::read(directory.join(IDENTIFIER))).transpose()?;
        let shares = relay::Servers::open(&description.relayed_shares, saved)?;
        let queue = DispatchQueue::new("slipway.machine", DispatchQueueAttr::SERIAL);
        let (objects, identifier) =
            on(&queue, || create(description, identifier, &queue, Box::new(ended)))?;
        let this: &Self = Box::leak(Box::new(Self { queue, objects, identifier, shares }));
        match saved {
            Some(directory) => this.restore(directory),
            // SAFETY: this is on the queue.
            None => this.call(|machine, done| unsafe { machine.startWithCompletionHandler(done) }),
        }
        .context("macOS does not start the machine")?;
        description.shares.iter().try_for_each(services::changes)?;
        if let Some(vsock) = &description.vsock {
            services::vsock(vsock, |port| this.connect(port, CONNECT_TIMEOUT))?;
            services::shares(&this.shares, |port| this.connect(port, RELAY_TIMEOUT))?;
        }
        Ok(this)
    }

    /// Begins an operation on the queue, and waits off it for the completion handler.
    fn call(
        &self,
        begin: impl FnOnce(&VZVirtualMachine, &DynBlock<dyn Fn(*mut NSError)>) + Send,
    ) -> Result<()> {
        let (sender, completion) = mpsc::channel();
        on(&self.queue, || {
            // SAFETY: the framework passes null or an error.
            let done = RcBlock::new(move |error| drop(sender.send(unsafe { outcome(error) })));
            begin(&self.objects.get().machine, &done);
            Ok(())
        })?;
        completion.recv().context("macOS has dropped the request")?
    }

    /// Call before any method that exists only in macOS 14 on Apple silicon.
    fn check_saving(&self) -> Result<()> {
        if let Some(blocker) = inspect().why_cannot_save() {
            bail!(blocker);
        }
        on(&self.queue, || {
            // SAFETY: this Mac has the method.
            let verdict =
                unsafe { self.objects.get().configuration.validateSaveRestoreSupportWithError() };
            Ok(verdict.map_err(failure)?)
        })
    }

    pub fn pause(&self) -> Result<()> {
        // SAFETY: this is on the queue.
        self.call(|machine, done| unsafe { machine.pauseWithCompletionHandler(done) })
    }

    /// Pauses the machine, and writes everything but its disks into `directory`.
    pub fn save(&self, directory: &Path) -> Result<()> {
        self.check_saving()?;
        fs::write(directory.join(IDENTIFIER), &self.identifier)?;
        self.pause()?;
        self.shares.save(directory).context("cannot save the shares")?;
        // SAFETY: this is on the queue, and this Mac has the method.
        self.call(|machine, done| unsafe {
            machine.saveMachineStateToURL_completionHandler(&url(&directory.join(STATE)), done);
        })
    }

    fn restore(&self, directory: &Path) -> Result<()> {
        self.check_saving()?;
        // SAFETY: this is on the queue, and this Mac has the method.
        self.call(|machine, done| unsafe {
            machine
                .restoreMachineStateFromURL_completionHandler(&url(&directory.join(STATE)), done);
        })
    }

    pub fn resume(&self) -> Result<()> {
        self.shares.resume();
        // SAFETY: this is on the queue.
        self.call(|machine, done| unsafe {
            match machine.canResume() {
                true => machine.resumeWithCompletionHandler(done),
                // The machine is still running, because a save failed before pausing it.
                false => done.call((std::ptr::null_mut(),)),
            }
        })
    }

    /// Stops the machine without a shutdown. Returns when its disks are free for another machine.
    pub fn cut_power(&self) -> Result<()> {
        // SAFETY: this is on the queue.
        self.call(|machine, done| unsafe { machine.stopWithCompletionHandler(done) })
    }

    fn connect(&'static self, port: u32, timeout: Duration) -> Result<Connection> {
        let (sender, completion) = mpsc::channel();
        let done = move |connection: *mut VZVirtioSocketConnection, error: *mut NSError| {
            // SAFETY: the framework calls this on the queue, with a connection or an error.
            let opened =
                unsafe { outcome(error).and_then(|()| Connection::keep(self, connection)) };
            let _ = sender.send(opened);
        };
        on(&self.queue, || {
            // SAFETY: this is on the queue.
            let device = unsafe { self.objects.get().machine.socketDevices() }.firstObject();
            let device = device.and_then(|device| device.downcast::<VZVirtioSocketDevice>().ok());
            let device = device.context("the machine has no vsock")?;
            // SAFETY: as above.
            unsafe { device.connectToPort_completionHandler(port, &RcBlock::new(done)) };
            Ok(())
        })?;
        completion.recv_timeout(timeout).context("the guest does not answer")?
    }
}

/// Also returns the machine's identifier, which a restored one must have again.
fn create(
    description: &Description,
    identifier: Option<Vec<u8>>,
    queue: &DispatchQueue,
    ended: Observer,
) -> Result<(OnQueue<Objects>, Vec<u8>)> {
    type Identifier = VZGenericMachineIdentifier;
    // SAFETY: the queue is serial, the configuration is valid, and `init` is `NSObject`'s own.
    unsafe {
        let identifier = match identifier.map(|bytes| NSData::with_bytes(&bytes)) {
            Some(data) => Identifier::initWithDataRepresentation(Identifier::alloc(), &data)
                .context("the saved machine is damaged; boot it instead")?,
            None => Identifier::new(),
        };
        let configuration = configuration::build(description, &identifier)?;
        let machine = VZVirtualMachine::initWithConfiguration_queue(
            VZVirtualMachine::alloc(),
            &configuration,
            queue,
        );
        let delegate: Retained<Delegate> =
            msg_send![super(Delegate::alloc().set_ivars(ended)), init];
        machine.setDelegate(Some(ProtocolObject::from_ref(&*delegate)));
        let objects = Objects { machine, configuration, _delegate: delegate };
        Ok((OnQueue(objects), identifier.dataRepresentation().to_vec()))
    }
}

/// A vsock stream, which is open for as long as its object lives.
struct Connection {
    machine: &'static Machine,
    object: Option<OnQueue<Retained<VZVirtioSocketConnection>>>,
    descriptor: RawFd,
}

impl Connection {
    /// # Safety
    /// This must be on the queue, and `object` null or a connection.
    unsafe fn keep(
        machine: &'static Machine,
        object: *mut VZVirtioSocketConnection,
    ) -> Result<Self> {
        // SAFETY: the caller promises both.
        let open = unsafe { object.as_ref().map(|object| (object, object.fileDescriptor())) };
        let (object, descriptor) =
            open.filter(|open| open.1 >= 0).context("the guest has hung up")?;
        Ok(Self { machine, object: Some(OnQueue(object.retain())), descriptor })
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the object owns the descriptor, and is kept until this value is dropped.
        unsafe { BorrowedFd::borrow_raw(self.descriptor) }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if let Some(object) = self.object.take() {
            // SAFETY: this is on the queue.
            self.machine.queue.exec_async(move || unsafe { object.get().close() });
        }
    }
}
