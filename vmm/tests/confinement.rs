//! What code that had taken over the VMM could do. Each test confines a thread of its own.
#![cfg(target_os = "linux")]

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::net::{TcpListener, TcpStream, ToSocketAddrs};
use std::path::Path;
use std::process::Command;

use serde_json::json;

fn confined(root: &Path, work: impl FnOnce() + Send) {
    for name in ["shared/inner", "shown", "saving", "private"] {
        fs::create_dir_all(root.join(name)).unwrap();
        fs::write(root.join(name).join("file"), name).unwrap();
    }
    let share = |name: &str, access: &str| json!({ "tag": name, "root": root.join(name), "access": access, "exceptions": [], "owner": [0, 0], "any_owner": [], "is_temporary": false, "changes_socket": "" });
    let config = serde_json::from_value(json!({
        "cpus": 1, "memory_bytes": 0, "kernel": "", "initramfs": "", "command_line": "", "disks": [],
        "shares": [share("shared", "writable"), share("shown", "read_only")], "save_directory": root.join("saving"),
    }));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            slipway_vmm::confine(&config.unwrap()).unwrap();
            std::thread::scope(|scope| scope.spawn(work).join().unwrap());
        });
    });
}

#[test]
fn it_starts_no_program_and_touches_no_other_process() {
    let root = tempfile::tempdir().unwrap();
    let parent = std::os::unix::process::parent_id().into();
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    confined(root.path(), || {
        assert!(Command::new("true").status().is_err());
        let refused: [(_, [libc::c_long; 3]); 10] = [
            (libc::SYS_io_uring_setup, [0; 3]),
            (libc::SYS_io_uring_register, [-1, 0, 0]),
            (libc::SYS_execve, [0; 3]),
            (libc::SYS_kill, [parent, 0, 0]),
            (libc::SYS_tgkill, [parent, parent, 0]),
            (libc::SYS_ptrace, [libc::PTRACE_CONT as _, parent, 0]),
            (libc::SYS_process_vm_readv, [parent, 0, 0]),
            (libc::SYS_unshare, [0; 3]),
            (libc::SYS_socket, [libc::AF_NETLINK.into(), libc::SOCK_RAW.into(), 0]),
            (libc::SYS_ioctl, [-1, libc::TIOCSTI as _, 0]),
        ];
        for (call, [a, b, c]) in refused {
            // SAFETY: with these arguments none would change anything, were it let through.
            assert_eq!(unsafe { libc::syscall(call, a, b, c, 0, 0, 0) }, -1);
            assert_eq!(io::Error::last_os_error().raw_os_error(), Some(libc::ENOSYS), "{call}");
        }
        let mut addresses =
            ("localhost", server.local_addr().unwrap().port()).to_socket_addrs().unwrap();
        assert!(addresses.any(|address| TcpStream::connect(address).is_ok()));
    });
}

#[test]
fn it_opens_only_its_own_files() {
    // SAFETY: with this flag the call only returns Landlock's version.
    let version = unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0, 0, 1) };
    assert!(version >= 2, "this test needs Landlock, from Linux 5.19 or later");
    let root = tempfile::tempdir().unwrap();
    let path = |name: &str| root.path().join(name);
    confined(root.path(), || {
        fs::rename(path("shared/inner/file"), path("shared/moved")).unwrap();
        let shown = fs::read(path("shown/file")).unwrap();
        File::create_new(path("saving/memory")).unwrap().write_all(&shown).unwrap();
        for outcome in [
            File::open(path("private/file")).map(drop),
            File::open(path("shared/../private")).map(drop),
            File::create(path("shown/file")).map(drop),
            File::create(path("new")).map(drop),
            File::open("/proc/self/mem").map(drop),
            File::open("/proc/cpuinfo").map(drop),
        ] {
            assert_eq!(outcome.unwrap_err().kind(), ErrorKind::PermissionDenied);
        }
    });
}
