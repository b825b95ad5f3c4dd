//! The interface through which a virtqueue interrupts the guest, whatever its transport.

/// Tells the driver that a queue has used buffers.
pub trait Interrupt: Send + Sync {
    fn raise(&self);
}
