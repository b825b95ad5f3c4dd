//! The servers that stand between the guest and the host, other than forwarded ports.

pub mod docker;
pub mod egress;
pub mod guest_sockets;
mod host_sockets;
pub mod names;
pub mod public_files;
mod tls;
