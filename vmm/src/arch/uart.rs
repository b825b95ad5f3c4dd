//! The 16550A behind the console.

use std::io;
use std::sync::Mutex;

use kvm_ioctls::VmFd;
use vm_superio::serial::{NoEvents, SerialState};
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

/// The registers, in the order of `SerialState`. The guest is sent no input.
pub type UartState = [u8; 9];

fn registers(state: &mut SerialState) -> [&mut u8; 9] {
    [
        &mut state.baud_divisor_low,
        &mut state.baud_divisor_high,
        &mut state.interrupt_enable,
        &mut state.interrupt_identification,
        &mut state.line_control,
        &mut state.line_status,
        &mut state.modem_control,
        &mut state.modem_status,
        &mut state.scratch,
    ]
}

pub struct Uart(Mutex<Serial<Line, NoEvents, Console>>);

impl Uart {
    pub fn new(
        vm: &VmFd,
        interrupt: u32,
        console: Console,
        saved: Option<UartState>,
    ) -> Result<Self> {
        let line = EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC).during("create the UART")?;
        vm.register_irqfd(&line, interrupt).during("wire the UART")?;
        let mut state = SerialState::default();
        for (register, value) in registers(&mut state).into_iter().zip(saved.into_iter().flatten())
        {
            *register = value;
        }
        let serial = Serial::from_state(&state, Line(line), NoEvents, console);
        Ok(Self(Mutex::new(serial.during("create the UART")?)))
    }

    pub fn save(&self) -> UartState {
        registers(&mut lock(&self.0).state()).map(|register| *register)
    }

    pub fn read(&self, register: u8) -> u8 {
        lock(&self.0).read(register)
    }

    pub fn write(&self, register: u8, byte: u8) {
        // The console cannot fail, and a lost interrupt only delays output.
        let _ = lock(&self.0).write(register, byte);
    }
}
