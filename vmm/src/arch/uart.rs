//! The 16550A behind the console.

use std::io;
use std::sync::Mutex;

use kvm_ioctls::VmFd;
use vm_superio::serial::NoEvents;
use vm_superio::{Serial, Trigger};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use crate::console::Console;
use crate::error::{During, Result};
use crate::lock;

struct Line(EventFd);

impl Trigger for Line {
    type E = io::Error;

    fn trigger(&self) -> io::Result<()> {
        self.0.write(1)
    }
}

pub struct Uart(Mutex<Serial<Line, NoEvents, Console>>);

impl Uart {
    pub fn new(vm: &VmFd, interrupt: u32, console: Console) -> Result<Self> {
        let line = EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC).during("create the UART")?;
        vm.register_irqfd(&line, interrupt).during("wire the UART")?;
        Ok(Self(Mutex::new(Serial::new(Line(line), console))))
    }

    pub fn read(&self, register: u8) -> u8 {
        lock(&self.0).read(register)
    }

    pub fn write(&self, register: u8, byte: u8) {
        // The console cannot fail, and a lost interrupt only delays output.
        let _ = lock(&self.0).write(register, byte);
    }
}
