//! Each device, driven through its PCI registers and real virtqueues, with no vCPU.
#![cfg(target_os = "linux")]

mod block;
mod driver;
mod fs;
mod fuzzing;
mod hostile;
mod layers;
mod small_devices;
mod vsock;
