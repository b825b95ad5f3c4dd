//! The host's files, sockets and processes, with nothing that is particular to a machine.

pub mod activity;
pub mod atomic_dir;
pub mod copies;
pub mod files;
pub mod footprint;
pub mod host;
pub mod logging;
pub mod paths;
pub mod process_memory;
pub mod reporter;
pub mod socket_links;
pub mod sockets;
pub mod yaml;

#[allow(deprecated, reason = "ring has no post-quantum key exchange, and this stays on the host")]
pub fn tls_provider() -> std::sync::Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}
