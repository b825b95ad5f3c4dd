//! All that differs between a profile's machine and a sandbox once it has been configured.

use crate::model::ports::Exposure;
use crate::platform::atomic_dir::Durability;

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    /// The machine is removed when its command ends or its lifetime expires.
    pub is_temporary: bool,
    /// The machine may begin as a copy of another's disk and memory, with that one's identity,
    /// image, provisioning, clusters and ports.
    pub may_be_a_fork: bool,
    /// The user's Docker configuration and kubeconfig get the machine's contexts.
    pub has_users_contexts: bool,
    /// Starting the machine makes its contexts the current ones.
    pub switches_contexts: bool,
    /// Slipway's own pulls use the user's registry logins.
    pub gets_registry_logins: bool,
    /// The guest's loopback may lead to the host's.
    pub may_reach_hosts_loopback: bool,
    /// The host's programs can connect to a socket that the guest makes in a share. A sandbox could
    /// otherwise answer in place of one of the user's servers.
    pub serves_sockets_to_host: bool,
    /// A container may mount a socket of the host from outside the directories that were granted.
    pub may_mount_any_socket: bool,
    pub widest_exposure: Exposure,
    pub durability: Durability,
}

impl Policy {
    pub const MACHINE: Self = Self {
        is_temporary: false,
        may_be_a_fork: false,
        has_users_contexts: true,
        switches_contexts: true,
        gets_registry_logins: true,
        may_reach_hosts_loopback: true,
        serves_sockets_to_host: true,
        may_mount_any_socket: true,
        widest_exposure: Exposure::Open,
        durability: Durability::Synced,
    };

    pub const SANDBOX: Self = Self {
        is_temporary: true,
        may_be_a_fork: true,
        has_users_contexts: false,
        switches_contexts: false,
        gets_registry_logins: false,
        may_reach_hosts_loopback: false,
        serves_sockets_to_host: false,
        may_mount_any_socket: false,
        widest_exposure: Exposure::Loopback,
        durability: Durability::Cached,
    };
}
