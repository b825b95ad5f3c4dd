//! What the source of a bind mount means when it is in no share. As on Linux, a path is the host's
//! unless it belongs to the kernel or the engine.

use std::path::Path;

/// These paths include everything below them. `/var/run` and `/lib` are symbolic links into `/run`
/// and `/usr/lib`.
const OF_THE_GUEST: [&str; 35] = [
    "/dev",
    "/proc",
    "/sys",
    "/usr/lib/modules",
    "/etc/machine-id",
    "/etc/resolv.conf",
    "/etc/slipway/certificates.pem",
    "/etc/slipway/node-limits.conf",
    "/home/slipway/.local/share/containers",
    "/var/lib/buildkit",
    "/var/lib/containerd",
    "/var/lib/containers",
    "/var/lib/docker",
    "/var/lib/nerdctl",
    "/var/log/containers",
    "/var/log/journal",
    "/var/log/pods",
    "/run/buildkit",
    "/run/containerd",
    "/run/containers",
    "/run/dbus",
    "/run/docker",
    "/run/docker.sock",
    "/run/host-services",
    "/run/libpod",
    "/run/log/journal",
    "/run/netns",
    "/run/podman",
    "/run/systemd",
    "/run/udev",
    "/run/user/1000/containers",
    "/run/user/1000/libpod",
    "/run/user/1000/netns",
    "/run/user/1000/podman",
    "/run/xtables.lock",
];
/// Public files of the host, of which a container gets a read-only copy. Directories end in a
/// slash.
pub const COPIED: [&str; 15] = [
    "/etc/ca-certificates/",
    "/etc/group",
    "/etc/hostname",
    "/etc/hosts",
    "/etc/localtime",
    "/etc/os-release",
    "/etc/passwd",
    "/etc/pki/ca-trust/",
    "/etc/pki/tls/certs/",
    "/etc/ssl/cert.pem",
    "/etc/ssl/certs/",
    "/etc/timezone",
    "/usr/local/share/ca-certificates/",
    "/usr/share/ca-certificates/",
    "/usr/share/zoneinfo/",
];
/// A client sends a path from [`COPIED`] as a message. The host replies with a
/// `Result<(), String>`, and then a tar archive that holds the file as [`COPY_NAME`].
pub const COPY_SOCKET: &str = "/run/slipway/copy.sock";
pub const COPY_NAME: &str = "copy";
/// Holds the copies of clusters' read-only `extraMounts`, each under its path on the host.
pub const NODE_COPIES: &str = "/srv/host/.copies";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Meaning {
    OfTheGuest,
    Copied,
    Unshared,
}

impl Meaning {
    /// `path` is absolute and has no `..`.
    pub fn of(path: &Path, is_read_only: bool) -> Self {
        let linked = [("/var/run", "/run"), ("/lib", "/usr/lib")].into_iter();
        let mut linked =
            linked.filter_map(|(link, to)| Some(Path::new(to).join(path.strip_prefix(link).ok()?)));
        let real = linked.next().unwrap_or_else(|| path.into());
        // Monitoring containers mount these two, for the engine's sockets and for disk usage.
        let is_monitored = real == Path::new("/run") || real == Path::new("/") && is_read_only;
        if is_monitored || OF_THE_GUEST.iter().any(|prefix| real.starts_with(prefix)) {
            Self::OfTheGuest
        } else if COPIED.iter().any(|prefix| path.starts_with(prefix)) {
            Self::Copied
        } else {
            Self::Unshared
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_kernels_and_the_engines_paths_are_the_guests() {
        for (meaning, paths) in [
            (
                Meaning::OfTheGuest,
                "/sys/fs/cgroup /lib/modules /var/run /var/run/docker.sock /var/lib/docker/volumes",
            ),
            (Meaning::Copied, "/etc/passwd /etc/localtime /etc/ssl/certs /usr/share/zoneinfo/UTC"),
            (
                Meaning::Unshared,
                "/ /etc /etc/shadow /etc/ssl /var/log /usr /tmp /var/run/postgresql /run/media",
            ),
        ] {
            for path in paths.split(' ') {
                assert_eq!(Meaning::of(path.as_ref(), false), meaning, "{path}");
            }
        }
        assert_eq!(Meaning::of("/".as_ref(), true), Meaning::OfTheGuest);
    }
}
