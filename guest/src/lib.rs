//! What the host and the guest agent share: the wire protocol, the boot description, and the
//! guest contract.

pub mod binds;
pub mod boot;
pub mod clusters;
pub mod contract;
pub mod debug;
#[cfg(feature = "proxy")]
pub mod engine_proxy;
pub mod ext4;
pub mod file_relay;
pub mod framing;
pub mod images;
pub mod protocol;
pub mod replay;
