//! The vCPU threads. They handle register accesses only; devices do their work elsewhere.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use kvm_ioctls::VcpuFd;
use vmm_sys_util::signal::{SIGRTMIN, register_signal_handler};

use crate::Exit;
use crate::arch::Platform;
use crate::error::{During, Error, Result};

/// Called on a vCPU's thread when the guest stops.
pub type Observer = Arc<dyn Fn(Result<Exit>) + Send + Sync>;

/// Exists only to make `KVM_RUN` return.
extern "C" fn on_kick(_: libc::c_int, _: *mut libc::siginfo_t, _: *mut libc::c_void) {}

#[derive(Default)]
pub struct Threads {
    stopping: Arc<AtomicBool>,
    /// Each thread with its kernel thread ID, which is zero until it has started.
    handles: Vec<(JoinHandle<VcpuFd>, Arc<AtomicI32>)>,
}

impl Threads {
    pub fn start(
        vcpus: Vec<VcpuFd>,
        platform: &Arc<Platform>,
        observer: &Observer,
    ) -> Result<Self> {
        register_signal_handler(SIGRTMIN(), on_kick).during("set up the vCPU signal")?;
        let mut threads = Self::default();
        for (index, mut vcpu) in vcpus.into_iter().enumerate() {
            let observer = Arc::clone(observer);
            let platform = Arc::clone(platform);
            let stopping = Arc::clone(&threads.stopping);
            let number = Arc::new(AtomicI32::new(0));
            let thread_id = Arc::clone(&number);
            let body = move || {
                // SAFETY: `gettid` touches no memory.
                thread_id
                    .store(unsafe { libc::syscall(libc::SYS_gettid) } as i32, Ordering::SeqCst);
                if let Some(outcome) = run(&mut vcpu, &platform, &stopping).transpose() {
                    observer(outcome);
                }
                vcpu
            };
            let thread = thread::Builder::new().name(format!("vcpu{index}")).spawn(body);
            threads.handles.push((thread.during("start a vCPU")?, number));
        }
        Ok(threads)
    }

    /// Returns the vCPUs, each between two instructions.
    pub fn stop(&mut self) -> Vec<VcpuFd> {
        self.stopping.store(true, Ordering::SeqCst);
        // A signal that lands just before `KVM_RUN` is lost, so keep sending.
        while let Some((_, number)) = self.handles.iter().find(|(handle, _)| !handle.is_finished())
        {
            let process = std::process::id();
            let thread = number.load(Ordering::SeqCst);
            // SAFETY: this touches no memory, and reaches only our own threads, which all survive
            // it. musl's `pthread_kill` uses `tkill`, which seccomp could not hold to this process.
            unsafe { libc::syscall(libc::SYS_tgkill, process, thread, SIGRTMIN()) };
            thread::sleep(Duration::from_micros(200));
        }
        self.handles.drain(..).flat_map(|(handle, _)| handle.join()).collect()
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Runs the vCPU until the guest stops. Returns `None` if `stopping` was set first.
fn run(vcpu: &mut VcpuFd, platform: &Platform, stopping: &AtomicBool) -> Result<Option<Exit>> {
    loop {
        // KVM completes a device access only in the next run. `immediate_exit` keeps that run from
        // entering the guest.
        let is_last = stopping.load(Ordering::SeqCst);
        vcpu.set_kvm_immediate_exit(is_last.into());
        match vcpu.run() {
            Ok(exit) => {
                if let Some(exit) = platform.serve(exit)? {
                    return Ok(Some(exit));
                }
            }
            Err(error) if !matches!(error.errno(), libc::EINTR | libc::EAGAIN) => {
                return Err(Error::new("run the guest", error));
            }
            Err(_) if is_last => return Ok(None),
            Err(_) => {}
        }
    }
}
