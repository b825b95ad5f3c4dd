//! What a local disk does, and the host's file system cannot be asked for directly.

use std::fs;
use std::os::unix::fs::MetadataExt;

use libc::{ENODATA, EROFS, O_RDWR, S_IFCHR};
use rustix::fs::{XattrFlags, getxattr, setxattr};
use slipway_share::Access;

use super::client::*;

const ACCESS_ACL: &str = "system.posix_acl_access";
const DEFAULT_ACL: &str = "system.posix_acl_default";
/// The offset of the mode in the reply to a lookup.
const MODE_IN_ENTRY: usize = 100;

/// An ACL with these permissions for the owner, user 33, the group, the mask and others.
fn acl(permissions: [u32; 5]) -> Vec<u8> {
    let entries = [(1, u32::MAX), (2, 33), (4, u32::MAX), (16, u32::MAX), (32, u32::MAX)];
    let entry = |((tag, id), allowed): ((u32, u32), u32)| words(&[tag | allowed << 16, id]);
    words(&[2]).into_iter().chain(entries.into_iter().zip(permissions).flat_map(entry)).collect()
}

fn set(guest: &mut Client, node: u64, name: &str, value: &[u8]) -> Reply {
    let body = [&words(&[value.len() as u32, 0]), name.as_bytes(), &[0], value].concat();
    guest.ask(SETXATTR, node, &body, &[])
}

fn get(guest: &mut Client, node: u64, name: &str) -> Reply {
    guest.ask(GETXATTR, node, &words(&[4096, 0]), &[name])
}

fn change(guest: &mut Client, node: u64, mode: Option<u32>, user: Option<u32>) {
    let mut asked = [0; 22];
    asked[0] = mode.map_or(0, |_| 1) | user.map_or(0, |_| 2);
    (asked[17], asked[19]) = (mode.unwrap_or(0), user.unwrap_or(0));
    guest.ask(SETATTR, node, &words(&asked), &[]).unwrap();
}

fn mode_on_the_host(guest: &Client, path: &str) -> u32 {
    guest.path("share").join(path).metadata().unwrap().mode() & 0o7777
}

/// Each name with its type, read in replies of at most `room` bytes. `between` runs after each.
fn list(
    guest: &mut Client,
    directory: u64,
    room: u32,
    mut between: impl FnMut(&mut Client, &str),
) -> Vec<(String, u32)> {
    let handle = number(&guest.ask(OPENDIR, directory, &[0; 8], &[]).unwrap(), 0);
    let mut listed = Vec::new();
    let mut cookie = 0;
    loop {
        let asked = [handle, cookie, room.into(), 0, 0].map(u64::to_le_bytes).concat();
        let reply = guest.ask(READDIRPLUS, directory, &asked, &[]).unwrap();
        let mut rest = &reply[..];
        while !rest.is_empty() {
            let (length, kind) =
                (number(rest, 144) as u32 as usize, (number(rest, 144) >> 32) as u32);
            let name = String::from_utf8(rest[152..152 + length].into()).unwrap();
            cookie = number(rest, 136);
            rest = &rest[(152 + length).next_multiple_of(8)..];
            if !name.ends_with('.') {
                between(guest, &name);
                listed.push((name, kind));
            }
        }
        if reply.is_empty() {
            listed.sort();
            return listed;
        }
    }
}

#[test]
fn a_listing_has_each_entry_once_while_they_are_removed() {
    let mut guest = Client::new();
    (0..200).for_each(|name| fs::write(guest.path(&format!("share/free/{name}")), "").unwrap());
    let directory = guest.look_up("free").unwrap();
    let remove =
        |guest: &mut Client, name: &str| drop(guest.ask(UNLINK, directory, &[], &[name]).unwrap());
    assert_eq!(list(&mut guest, directory, 1000, remove).len(), 201);
    let names: Vec<String> =
        list(&mut guest, ROOT, 160, |_, _| {}).into_iter().map(|(name, _)| name).collect();
    assert_eq!(names, ["file", "fixed", "free", "out"]);
}

#[test]
fn statx_gives_the_time_of_birth() {
    let mut guest = Client::new();
    let file = guest.look_up("free/file").unwrap();
    let reply = guest.ask(STATX, file, &[0; 24], &[]).unwrap();
    let born = guest.path("share/free/file").metadata().unwrap().created().ok();
    let born = born.map(|time| time.duration_since(std::time::UNIX_EPOCH).unwrap());
    let has_birth_time = number(&reply, 32) & 0x800 != 0;
    let shown = std::time::Duration::new(number(&reply, 112), number(&reply, 120) as u32);
    assert_eq!(has_birth_time.then_some(shown), born);
}

#[test]
fn an_unnamed_file_is_in_no_listing_until_it_is_linked() {
    let mut guest = Client::new();
    let [directory, fixed] = ["free", "fixed"].map(|name| guest.look_up(name).unwrap());
    let asked = words(&[O_RDWR as u32, libc::S_IFREG | 0o640, 0, 0]);
    assert_eq!(guest.ask(TMPFILE, fixed, &asked, &["/"]), Err(EROFS));
    for name in [Some("kept"), None] {
        let made = guest.ask(TMPFILE, directory, &asked, &["/"]).unwrap();
        let (file, opened) = (number(&made, 0), &made[128..]);
        assert_eq!(number(&made, MODE_IN_ENTRY) >> 32, 0, "the number of links");
        guest.write(file, opened).unwrap();
        assert_eq!(
            list(&mut guest, directory, 4096, |_, _| {}).len(),
            if name.is_some() { 1 } else { 2 }
        );
        if let Some(name) = name {
            let linked = guest.ask(LINK, directory, &file.to_le_bytes(), &[name]).unwrap();
            assert_eq!((number(&linked, 0), number(&linked, MODE_IN_ENTRY) >> 32), (file, 1));
        }
        guest.ask(RELEASE, file, &[&opened[..8], &[0; 16]].concat(), &[]).unwrap();
    }
    assert_eq!(fs::read_dir(guest.path("share/free")).unwrap().count(), 2);
    assert_eq!(fs::read(guest.path("share/free/kept")).unwrap(), b"X\0");
}

#[test]
fn the_guests_acl_follows_its_mode_and_gives_no_rights_on_the_host() {
    let mut guest = Client::new();
    let file = guest.create(ROOT, "new", 0o600).unwrap();
    set(&mut guest, file, ACCESS_ACL, &acl([6, 6, 0, 6, 0])).unwrap();
    assert_eq!((guest.owner(file).0, mode_on_the_host(&guest, "new")), (0o660, 0o600));
    assert!(getxattr(guest.path("share/new"), ACCESS_ACL, &mut [0; 64][..]).is_err());
    change(&mut guest, file, Some(0o754), None);
    assert_eq!(mode_on_the_host(&guest, "new"), 0o704);

    guest.restart();
    let file = guest.look_up("new").unwrap();
    assert_eq!(get(&mut guest, file, ACCESS_ACL), Ok(acl([7, 6, 0, 5, 4])));
    assert_eq!(
        guest.ask(LISTXATTR, file, &words(&[4096, 0]), &[]),
        Ok(format!("{ACCESS_ACL}\0").into())
    );
    guest.ask(REMOVEXATTR, file, &[], &[ACCESS_ACL]).unwrap();
    assert_eq!(get(&mut guest, file, ACCESS_ACL), Err(ENODATA));
}

#[test]
fn a_default_acl_replaces_the_umask_and_is_inherited() {
    let mut guest = Client::new();
    let directory = guest.look_up("free").unwrap();
    let make = |guest: &mut Client, name: &str| {
        number(&guest.ask(MKDIR, directory, &words(&[0o777, 0o077]), &[name]).unwrap(), 0)
    };
    let plain = make(&mut guest, "plain");
    set(&mut guest, directory, DEFAULT_ACL, &acl([7, 7, 5, 7, 0])).unwrap();
    let inner = make(&mut guest, "inner");
    let file = guest.create(inner, "file", 0o666).unwrap();
    assert_eq!([plain, inner, file].map(|node| guest.owner(node).0), [0o700, 0o770, 0o660]);
    assert_eq!(get(&mut guest, file, ACCESS_ACL), Ok(acl([6, 7, 5, 6, 0])));
    assert_eq!(mode_on_the_host(&guest, "free/inner/file"), 0o640);
}

#[test]
fn the_hosts_acls_are_shown_and_inherited_where_it_has_them() {
    let mut guest = Client::new();
    let list = acl([7, 7, 0, 7, 0]);
    for name in [ACCESS_ACL, DEFAULT_ACL] {
        if setxattr(guest.path("share/free"), name, &list, XattrFlags::empty()).is_err() {
            return println!("SKIPPED: the temporary directory has no ACLs.");
        }
    }
    let directory = guest.look_up("free").unwrap();
    // A Mac has no such ACLs.
    if is_portable() {
        return assert_eq!(get(&mut guest, directory, ACCESS_ACL), Err(ENODATA));
    }
    assert_eq!(get(&mut guest, directory, ACCESS_ACL), Ok(list.clone()));
    let inner =
        number(&guest.ask(MKDIR, directory, &words(&[0o777, 0o077]), &["inner"]).unwrap(), 0);
    assert_eq!(get(&mut guest, inner, ACCESS_ACL), Ok(list));
}

#[test]
fn overlayfs_gets_its_whiteouts_and_trusted_attributes() {
    let mut guest = Client::new();
    let directory = guest.look_up("free").unwrap();
    let with_whiteout = [&directory.to_le_bytes()[..], &words(&[4, 0])].concat();
    guest.ask(RENAME2, directory, &with_whiteout, &["file", "moved"]).unwrap();
    set(&mut guest, directory, "trusted.overlay.opaque", b"y").unwrap();

    guest.restart();
    let directory = guest.look_up("free").unwrap();
    let kinds = [("file".into(), libc::DT_CHR.into()), ("moved".into(), libc::DT_REG.into())];
    assert_eq!(list(&mut guest, directory, 4096, |_, _| {}), kinds);
    let whiteout = guest.ask(LOOKUP, directory, &[], &["file"]).unwrap();
    assert_eq!(
        (number(&whiteout, MODE_IN_ENTRY) as u32, number(&whiteout, 116) as u32),
        (S_IFCHR, 0)
    );
    assert_eq!(get(&mut guest, directory, "trusted.overlay.opaque"), Ok(b"y".into()));
    assert!(getxattr(guest.path("share/free"), "trusted.overlay.opaque", &mut [0; 8][..]).is_err());
    guest.user = 7;
    assert_eq!(guest.ask(LISTXATTR, directory, &words(&[4096, 0]), &[]), Ok(Vec::new()));
}

#[test]
fn the_owners_of_links_and_pipes_outlast_a_restart_but_not_their_files() {
    let mut guest = Client::new();
    guest.user = 7;
    for name in ["link", "replaced"] {
        guest.ask(SYMLINK, ROOT, &[], &[name, "target"]).unwrap();
    }
    let pipe =
        guest.ask(MKNOD, ROOT, &words(&[libc::S_IFIFO | 0o600, 0, 0, 0]), &["pipe"]).unwrap();
    change(&mut guest, number(&pipe, 0), None, Some(8));
    guest.rename((ROOT, "link"), (ROOT, "renamed")).unwrap();

    guest.restart();
    // The new link must be born at a later tick of the kernel's clock. It may get the same number.
    std::thread::sleep(std::time::Duration::from_millis(20));
    fs::remove_file(guest.path("share/replaced")).unwrap();
    std::os::unix::fs::symlink("target", guest.path("share/replaced")).unwrap();
    guest.restart();
    let owners = ["renamed", "pipe", "replaced"]
        .map(|name| guest.look_up(name).map(|node| guest.owner(node).1));
    assert_eq!(owners, [Ok(7), Ok(8), Ok(1234)]);
}

#[test]
fn on_a_mac_a_protected_name_cannot_be_created_in_another_spelling() {
    let mut guest = Client::new();
    guest.restore(Some(("free/caf\u{e9}.yaml", Access::ReadOnly)), |_| {});
    let directory = guest.look_up("free").unwrap();
    for name in ["CAF\u{c9}.YAML", "cafe\u{301}.yaml", "caf\u{e9}\u{200c}.yaml"] {
        assert_eq!(
            guest.create(directory, name, 0o644).err(),
            is_portable().then_some(EROFS),
            "{name}"
        );
    }
    assert!(guest.create(directory, "cafe.yaml", 0o644).is_ok());
}
