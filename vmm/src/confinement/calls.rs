use std::collections::BTreeMap;

use seccompiler::SeccompCmpOp::{self, Eq, MaskedEq};
use seccompiler::{
    BackendError, BpfProgram, Error, SeccompAction, SeccompCmpArgLen, SeccompCondition,
    SeccompFilter, SeccompRule,
};

macro_rules! calls {
    ($($name:ident)*) => {
        &[$(libc::$name),*]
    };
}

/// The system calls that are allowed with any arguments. Some are listed only because glibc, musl
/// or a name service uses them in place of another.
const ALLOWED: &[&[libc::c_long]] = &[
    // Threads, time and memory.
    calls!(SYS_futex SYS_sched_yield SYS_sched_getaffinity SYS_set_robust_list SYS_rseq SYS_exit
        SYS_exit_group SYS_rt_sigaction SYS_rt_sigprocmask SYS_rt_sigreturn SYS_sigaltstack
        SYS_restart_syscall SYS_clock_gettime SYS_clock_nanosleep SYS_nanosleep SYS_gettimeofday
        SYS_brk SYS_mmap SYS_mprotect SYS_mremap SYS_munmap SYS_madvise SYS_getrandom SYS_getpid
        SYS_gettid SYS_getuid SYS_geteuid SYS_getgid SYS_getegid SYS_uname),
    // Descriptors.
    calls!(SYS_read SYS_readv SYS_write SYS_writev SYS_close SYS_fcntl SYS_flock SYS_ppoll
        SYS_eventfd2 SYS_epoll_create1 SYS_epoll_ctl SYS_epoll_pwait SYS_timerfd_create
        SYS_timerfd_settime SYS_io_uring_enter),
    // Sockets.
    calls!(SYS_socketpair SYS_accept4 SYS_bind SYS_connect SYS_shutdown SYS_getsockname
        SYS_getpeername SYS_getsockopt SYS_setsockopt SYS_recvfrom SYS_recvmsg SYS_sendto
        SYS_sendmsg SYS_sendmmsg),
    // Files.
    calls!(SYS_openat SYS_lseek SYS_pread64 SYS_preadv SYS_preadv2 SYS_pwrite64 SYS_pwritev
        SYS_pwritev2 SYS_fsync SYS_fdatasync SYS_fallocate SYS_ftruncate SYS_getdents64 SYS_fstat
        SYS_newfstatat SYS_statx SYS_fstatfs SYS_faccessat SYS_readlinkat SYS_mkdirat SYS_mknodat
        SYS_symlinkat SYS_linkat SYS_unlinkat SYS_renameat2 SYS_fchmodat SYS_utimensat SYS_getxattr
        SYS_listxattr SYS_setxattr SYS_removexattr SYS_fchmod SYS_fgetxattr
        SYS_flistxattr SYS_fsetxattr SYS_fremovexattr SYS_copy_file_range SYS_inotify_add_watch SYS_inotify_rm_watch),
    #[cfg(target_arch = "x86_64")]
    calls!(SYS_open SYS_stat SYS_lstat SYS_access SYS_poll SYS_epoll_wait SYS_renameat
        SYS_rename SYS_unlink SYS_readlink SYS_mkdir),
];

/// Allows a call whose argument at `position` matches one of `values` under `comparison`.
fn only(
    position: u8,
    comparison: SeccompCmpOp,
    values: &[u64],
) -> Result<Vec<SeccompRule>, BackendError> {
    let rule = |value: &u64| {
        let width = SeccompCmpArgLen::Dword;
        SeccompRule::new(vec![SeccompCondition::new(position, width, comparison.clone(), *value)?])
    };
    values.iter().map(rule).collect()
}

fn program() -> Result<BpfProgram, BackendError> {
    let thread = libc::CLONE_THREAD as u64;
    let kvm = u64::from(kvm_bindings::KVMIO) << 8;
    let families = [libc::AF_INET, libc::AF_INET6, libc::AF_UNIX].map(|family| family as u64);
    let of_sockets = [libc::FIONBIO, libc::FIONREAD].map(|request| request as u32 as u64);
    let requests = [only(1, MaskedEq(0xff00), &[kvm])?, only(1, Eq, &of_sockets)?].concat();
    let mut rules: BTreeMap<_, _> =
        ALLOWED.concat().into_iter().map(|call| (call, Vec::new())).collect();
    rules.extend([
        (libc::SYS_clone, only(0, MaskedEq(thread), &[thread])?),
        (libc::SYS_ioctl, requests),
        (libc::SYS_prctl, only(0, Eq, &[libc::PR_SET_NAME as u64])?),
        (libc::SYS_socket, only(0, Eq, &families)?),
        (libc::SYS_tgkill, only(0, Eq, &[std::process::id().into()])?),
    ]);
    // Return `ENOSYS` rather than kill: C libraries then fall back to an older call, such as
    // `clone` for `clone3`.
    let refusal = SeccompAction::Errno(libc::ENOSYS as u32);
    SeccompFilter::new(rules, refusal, SeccompAction::Allow, std::env::consts::ARCH.try_into()?)?
        .try_into()
}

pub fn restrict() -> Result<(), Error> {
    match seccompiler::apply_filter(&program()?) {
        Err(Error::Seccomp(cause))
            if matches!(cause.raw_os_error(), Some(libc::ENOSYS | libc::EINVAL)) =>
        {
            Ok(())
        }
        other => other,
    }
}
