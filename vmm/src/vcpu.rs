//! The vCPU threads. They handle register accesses only; devices do their work elsewhere.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use kvm_ioctls::VcpuFd;
use vmm_sys_util::signal::{Killable, SIGRTMIN, register_signal_handler};

use crate::Exit;
use crate::arch::Platform;
use crate::error::{During, Error, Result};

/// Exists only to make `KVM_RUN` return.
extern "C" fn on_kick(_: libc::c_int, _: *mut libc::siginfo_t, _: *mut libc::c_void) {}

#[derive(Default)]
struct Threads {
    stopping: Arc<AtomicBool>,
    handles: Vec<JoinHandle<()>>,
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.stopping.store(true, Ordering::SeqCst);
        for handle in self.handles.drain(..) {
            // A signal that lands just before `KVM_RUN` is lost, so keep sending.
            while !handle.is_finished() {
                let _ = handle.kill(SIGRTMIN());
                thread::sleep(Duration::from_millis(1));
            }
            let _ = handle.join();
        }
    }
}

/// Runs every vCPU until one of them ends the machine.
pub fn run_all(vcpus: Vec<VcpuFd>, platform: Arc<Platform>) -> Result<Exit> {
    register_signal_handler(SIGRTMIN(), on_kick).during("set up the vCPU signal")?;
    let (sender, outcomes) = mpsc::channel();
    let mut threads = Threads::default();
    for (index, mut vcpu) in vcpus.into_iter().enumerate() {
        let (sender, platform, stopping) =
            (sender.clone(), Arc::clone(&platform), Arc::clone(&threads.stopping));
        let body = move || {
            while !stopping.load(Ordering::SeqCst) {
                if let Some(outcome) = run_once(&mut vcpu, &platform).transpose() {
                    let _ = sender.send(outcome);
                    return;
                }
            }
        };
        threads.handles.push(
            thread::Builder::new()
                .name(format!("vcpu{index}"))
                .spawn(body)
                .during("start a vCPU")?,
        );
    }
    drop(sender);
    outcomes.recv().during("follow the vCPUs")?
}

fn run_once(vcpu: &mut VcpuFd, platform: &Platform) -> Result<Option<Exit>> {
    match vcpu.run() {
        Ok(exit) => platform.serve(exit),
        Err(error) if matches!(error.errno(), libc::EINTR | libc::EAGAIN) => Ok(None),
        Err(error) => Err(Error::new("run the guest", error)),
    }
}
