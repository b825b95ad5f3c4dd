use std::path::{Path, PathBuf};

use landlock::{
    ABI, Access as _, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreatedAttr,
    RulesetError, Scope, make_bitflags, path_beneath_rules,
};
use slipway_share::Access;

use crate::VmConfig;

/// The newest Landlock ABI whose rights are handled. An older kernel enforces those that it knows.
const VERSION: ABI = ABI::V9;
/// The C library loads its name services, and they read their settings, at any later lookup. No
/// path in `/proc` can be listed: a rule applies to an inode, and procfs recreates its inodes after
/// eviction.
const READ: [&str; 7] =
    ["/etc", "/lib", "/lib64", "/usr", "/nix/store", "/gnu/store", "/sys/devices/system/cpu"];
const NAME_SERVICES: [&str; 6] = [
    "/run/avahi-daemon",
    "/run/NetworkManager",
    "/run/nscd",
    "/run/resolvconf",
    "/run/systemd/resolve",
    "/var/lib/sss/pipes",
];

/// The directory that holds the link's target. A VPN may replace the file later, and the new file
/// must be readable too.
fn directory_behind(link: &str) -> Option<PathBuf> {
    let directory = Path::new(link).canonicalize().ok()?.with_file_name("");
    Some(if directory.components().count() > 2 { directory } else { link.into() })
}

pub fn restrict(config: &VmConfig) -> Result<(), RulesetError> {
    let read = make_bitflags!(AccessFs::{ReadFile | ReadDir});
    let never = make_bitflags!(AccessFs::{Execute | MakeChar | MakeBlock | IoctlDev | ResolveUnix});
    let save = make_bitflags!(AccessFs::{MakeReg | ReadFile | WriteFile | Truncate});
    let shares = config.shares.iter().flat_map(|share| {
        let exceptions = share.exceptions.iter().map(|(_, access)| access);
        let is_written =
            exceptions.chain([&share.access]).any(|access| *access == Access::Writable);
        let rights = if is_written { AccessFs::from_all(VERSION) & !never } else { read };
        path_beneath_rules([&share.root], rights)
    });
    let proxy = config.network.iter().flat_map(|network| &network.egress_proxy);
    let names = config.network.iter().flat_map(|network| network.name_proxy_sockets.values());
    let receivers = config.shares.iter().flat_map(|share| &share.socket_receiver);
    let linked = ["/etc/hosts", "/etc/resolv.conf"].into_iter().filter_map(directory_behind);
    Ruleset::default()
        // Before Linux 5.19, Landlock would refuse each move to another directory of a share.
        .set_compatibility(CompatLevel::SoftRequirement)
        .handle_access(AccessFs::Refer)?
        .set_compatibility(CompatLevel::BestEffort)
        .handle_access(AccessFs::from_all(VERSION))?
        .scope(Scope::from_all(VERSION))?
        .create()?
        .add_rules(path_beneath_rules(READ, read))?
        .add_rules(path_beneath_rules(linked, read))?
        .add_rules(path_beneath_rules(NAME_SERVICES, read | AccessFs::ResolveUnix))?
        .add_rules(path_beneath_rules(&config.save_directory, save))?
        .add_rules(path_beneath_rules(proxy.chain(names).chain(receivers), AccessFs::ResolveUnix))?
        .add_rules(shares)?
        .restrict_self()
        .map(drop)
}
