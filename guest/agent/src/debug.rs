//! `slipway debug`: the guest's own programs in a container's namespaces, with its files read-only.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::signal::{SigSet, Signal};
use rustix::fs::CWD;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags, fsconfig_create,
    fsconfig_set_flag, fsconfig_set_string, fsmount, fsopen, move_mount, open_tree,
};
use slipway_guest::debug::{FILES, Stopped, Subject};

/// The guest and every node have this directory.
const SCRATCH: &str = "/mnt";

fn namespace(pid: u32, kind: &str) -> Result<File> {
    File::open(format!("/proc/{pid}/ns/{kind}")).context("the container has stopped")
}

fn attach(source: &str, target: &str, kind: &str, flags: MsFlags) -> nix::Result<()> {
    mount(Some(source), target, Some(kind), flags, None::<&str>)
}

fn keep_mounts_to_ourselves() -> nix::Result<()> {
    unshare(CloneFlags::CLONE_NEWNS)?;
    attach("", "/", "", MsFlags::MS_REC | MsFlags::MS_PRIVATE)
}

fn place(tree: &OwnedFd, target: &str) -> io::Result<()> {
    Ok(move_mount(tree, "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

fn assemble(stopped: &Stopped) -> Result<()> {
    keep_mounts_to_ourselves()?;
    // Layers are added one at a time, since a long list exceeds the limit on `mount`'s options.
    let overlay = fsopen("overlay", FsOpenFlags::FSOPEN_CLOEXEC)?;
    for layer in &stopped.layers {
        fsconfig_set_string(&overlay, "lowerdir+", layer).with_context(|| layer.clone())?;
    }
    if stopped.is_rootless {
        fsconfig_set_flag(&overlay, "userxattr")?;
    }
    fsconfig_create(&overlay)?;
    place(&fsmount(&overlay, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?, SCRATCH)?;
    // The kubelet removes the volumes of a pod that has ended.
    let present = stopped.mounts.iter().filter(|(source, _)| fs::exists(source).unwrap_or(true));
    for (source, target) in present {
        let flags = MsFlags::MS_BIND | MsFlags::MS_REC;
        // A container that has never started has no mount points.
        if let Err(cause) = attach(source, &format!("{SCRATCH}{target}"), "", flags) {
            eprintln!("warning: cannot mount {source:?} at {target:?}: {}", cause.desc());
        }
    }
    Ok(())
}

fn make_read_only(tree: &OwnedFd) -> io::Result<()> {
    let attributes = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_RDONLY,
        attr_clr: 0,
        propagation: libc::MS_PRIVATE as _,
        userns_fd: 0,
    };
    // SAFETY: the call only reads the empty path and the attributes, whose size it is given.
    let outcome = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            tree.as_raw_fd(),
            c"".as_ptr(),
            libc::AT_EMPTY_PATH | libc::AT_RECURSIVE,
            &raw const attributes,
            size_of_val(&attributes),
        )
    };
    if outcome == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// A mount can be cloned only from within its namespace, so this enters that namespace and returns.
fn copy_of_files(subject: &Subject) -> Result<OwnedFd> {
    let enter = |mounts: File| Ok::<_, anyhow::Error>(setns(mounts, CloneFlags::CLONE_NEWNS)?);
    let original = namespace(std::process::id(), "mnt")?;
    let root = match subject {
        Subject::Running(pid) => {
            enter(namespace(*pid, "mnt")?)?;
            "/"
        }
        Subject::Stopped(stopped) => {
            if let Some(pid) = stopped.node {
                enter(namespace(pid, "mnt")?)?;
            }
            assemble(stopped)?;
            SCRATCH
        }
    };
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE;
    let tree = open_tree(CWD, root, flags)?;
    make_read_only(&tree)?;
    enter(original)?;
    Ok(tree)
}

/// Runs `command`, or with none a shell, and returns its exit code.
pub fn run(subject: &OsStr, command: &[OsString]) -> Result<ExitCode> {
    let subject: Subject = serde_json::from_slice(subject.as_encoded_bytes())?;
    let files = copy_of_files(&subject).context("cannot mount the container's files")?;
    keep_mounts_to_ourselves()?;
    fs::create_dir_all(FILES)?;
    place(&files, FILES)?;
    let (process, kinds) = match &subject {
        Subject::Running(pid) => (Some(*pid), &["net", "uts", "ipc", "pid"][..]),
        Subject::Stopped(stopped) => (stopped.pod, &["net", "uts"][..]),
    };
    if let Some(pid) = process {
        for file in ["/etc/hosts", "/etc/resolv.conf"] {
            let _ = attach(&format!("{FILES}{file}"), file, "", MsFlags::MS_BIND);
        }
        for kind in kinds {
            setns(namespace(pid, kind)?, CloneFlags::empty())?;
        }
    }

    let shell = ["bash".into(), "--login".into()];
    let command = if command.is_empty() { &shell } else { command };
    let mut child = Command::new(&command[0]);
    child.args(&command[1..]).current_dir(FILES).env("HOME", crate::tool::ROOTS_HOME);
    // Only a child process is in the container's PID namespace, and so can mount its `/proc`.
    let mount_views = || {
        attach("proc", "/proc", "proc", MsFlags::empty())?;
        // Linux refuses this in the guest's own network namespace, whose sysfs is already mounted.
        let _ = attach("sysfs", "/sys", "sysfs", MsFlags::empty());
        Ok(())
    };
    // SAFETY: this process has one thread, so its child may do all that it could.
    unsafe { child.pre_exec(mount_views) };
    let mut child = child.spawn().with_context(|| format!("cannot run {:?}", command[0]))?;
    // The terminal sends these to the child too, which decides what they mean.
    SigSet::from_iter([Signal::SIGINT, Signal::SIGQUIT]).thread_block()?;
    let status = child.wait()?;
    Ok(ExitCode::from(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8))
}
