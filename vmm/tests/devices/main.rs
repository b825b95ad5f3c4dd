//! Each device, driven through its PCI registers and real virtqueues, with no vCPU.

mod block;
mod driver;
mod hostile;
mod small_devices;
mod vsock;
