//! What differs between hosts, outside the backends.

use std::fs;
use std::mem::offset_of;

use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::stat::{Mode, umask};

pub const IS_MAC: bool = cfg!(target_os = "macos");
/// `sun_path`, less its final zero: 107 on Linux, and 103 on macOS.
pub const MAX_SOCKET_PATH: usize =
    size_of::<libc::sockaddr_un>() - offset_of!(libc::sockaddr_un, sun_path) - 1;

/// Call this at the start of every process, before it has threads.
pub fn prepare_process() {
    // Slipway must be able to use its own files.
    umask(umask(Mode::empty()) - Mode::S_IRWXU);
    // Each forwarded connection takes descriptors, and the usual soft limit is 1,024 or less. macOS
    // reports an infinite hard limit but may refuse it, so lower limits are tried too.
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        for limit in [hard, 1 << 17, 24_576, 10_240] {
            if limit > soft && setrlimit(Resource::RLIMIT_NOFILE, limit, hard).is_ok() {
                break;
            }
        }
    }
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    use_no_name_service_modules();
}

/// Grows the descriptor table of a process that will serve connections. Call this before it has
/// threads: Linux stalls all threads for tens of milliseconds each time that the table doubles.
pub fn grow_descriptor_table() {
    const DESCRIPTORS: u64 = 16_384;
    if let Ok((soft, _)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let last = soft.min(DESCRIPTORS).saturating_sub(1) as i32;
        let _ = fcntl(std::io::stdin(), FcntlArg::F_DUPFD_CLOEXEC(last)).map(nix::unistd::close);
    }
}

/// Disables NSS modules. A static glibc would load the host's modules, which are built for another
/// glibc version, and crash.
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
fn use_no_name_service_modules() {
    unsafe extern "C" {
        fn __nss_configure_lookup(
            name: *const libc::c_char,
            sources: *const libc::c_char,
        ) -> libc::c_int;
    }
    for (database, built_in) in
        [(c"hosts", c"files dns"), (c"passwd", c"files"), (c"services", c"files")]
    {
        // SAFETY: this is its declaration in `nss.h`, and it only reads the two strings.
        unsafe { __nss_configure_lookup(database.as_ptr(), built_in.as_ptr()) };
    }
}

/// Trims the heap of a long-lived process, because glibc keeps freed memory until it is asked to
/// release it.
pub async fn keep_returning_freed_memory() {
    #[cfg(target_env = "gnu")]
    loop {
        tokio::time::sleep(std::time::Duration::from_secs(30)).await;
        // SAFETY: this gives back only memory that is free, under the allocator's own locks.
        unsafe { libc::malloc_trim(0) };
    }
}

pub fn memory_bytes() -> u64 {
    // SAFETY: `sysconf` touches no memory.
    let (pages, page) =
        unsafe { (libc::sysconf(libc::_SC_PHYS_PAGES), libc::sysconf(libc::_SC_PAGESIZE)) };
    (pages.max(0) as u64 * page.max(0) as u64) >> 20 << 20
}

/// The rules of the host's time zone, in the TZif format. A host without any is on UTC.
pub fn time_zone() -> Option<Vec<u8>> {
    fs::read("/etc/localtime").ok()
}

/// Whether this host is itself a guest of QEMU's emulator.
pub fn is_emulated() -> bool {
    #[cfg(target_arch = "x86_64")]
    return std::arch::x86_64::__cpuid(0x4000_0000).ebx.to_le_bytes() == *b"TCGT";
    // ARM reserves implementer code 0 for software.
    #[cfg(target_arch = "aarch64")]
    fs::read_to_string("/proc/cpuinfo").is_ok_and(|text| text.contains("CPU implementer\t: 0x00"))
}

/// The number of processes that Linux's OOM killer has killed, host-wide or in a cgroup.
pub fn oom_kills() -> Option<u64> {
    let counters = fs::read_to_string("/proc/vmstat").ok()?;
    counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

/// Sets close-on-exec on inherited descriptors, so that a process that waits for one to close does
/// not wait for our children too.
pub fn keep_descriptors_from_children() {
    let listing = fs::read_dir(if IS_MAC { "/dev/fd" } else { "/proc/self/fd" });
    let names = listing.into_iter().flatten().flatten().map(|entry| entry.file_name());
    for descriptor in
        names.filter_map(|name| name.to_str()?.parse().ok()).filter(|number| *number > 2)
    {
        // SAFETY: this touches no memory, and all that we open ourselves has the flag already.
        unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) };
    }
}

/// Returns advice for a failure to bind a privileged port.
pub fn privileged_port_hint(port: u16) -> String {
    if IS_MAC {
        "publish it on 127.0.0.1 or 0.0.0.0".into()
    } else {
        format!("run `sudo sysctl net.ipv4.ip_unprivileged_port_start={port}`")
    }
}
