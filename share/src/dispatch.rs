//! Decodes each FUSE request, and has the tree carry it out.

use std::ffi::CStr;

use fuse_abi::linux::fuse_opcode::*;
use fuse_abi::linux::*;
use rustix::fs::{AtFlags, FileType};
use rustix::io::{Errno, Result};
use slipway_guest::replay::{Intent, Query};
use zerocopy::FromZeros;

use crate::host::locks::{LAST_BYTE, Mode};
use crate::protocol::numbers::{self, OpenFlags, kind_of};
use crate::protocol::{self, Body, Entry, MAX_DATA_BYTES, bytes_of};
use crate::transfers::Durability;
use crate::tree::files::Opened;
use crate::tree::locks::{Lock, LockRequest};
use crate::tree::names::NewFile;
use crate::tree::{Caller, Tree};
use crate::{Operation, Share, Transfer};

const WANTED_FLAGS: u32 = FUSE_ASYNC_READ
    | FUSE_ASYNC_DIO
    | FUSE_ATOMIC_O_TRUNC
    | FUSE_AUTO_INVAL_DATA
    | FUSE_BIG_WRITES
    | FUSE_MAX_PAGES
    | FUSE_DO_READDIRPLUS
    | FUSE_PARALLEL_DIROPS
    | FUSE_POSIX_LOCKS
    | FUSE_FLOCK_LOCKS
    | FUSE_HANDLE_KILLPRIV_V2
    | FUSE_POSIX_ACL
    | FUSE_DONT_MASK
    | FUSE_SETXATTR_EXT
    | FUSE_INIT_EXT;
/// Without this, a file that is open for appending could not be mapped.
const WANTED_HIGH_FLAGS: u32 = (FUSE_DIRECT_IO_ALLOW_MMAP >> 32) as u32;
const PAGE_BYTES: usize = 4096;
/// The limit on the guest's read-ahead and asynchronous requests in flight.
const MAX_BACKGROUND: u16 = 128;

pub enum Outcome<'a> {
    /// The whole reply. It is empty for a request that has none.
    Reply(Vec<u8>),
    /// The request waits for a lock. Dispatch it again when [`Share::lock_news`] changes, and at
    /// each [`LOCK_RETRY_INTERVAL`](crate::LOCK_RETRY_INTERVAL).
    Deferred,
    Transfer(Transfer<'a>),
}

impl Share {
    /// Carries out one request. It blocks for as long as the host's file system does, but holds up
    /// no other request meanwhile.
    pub fn dispatch(&self, request: &[u8]) -> Outcome<'_> {
        let mut body = Body(request);
        let Ok(header) = body.take::<fuse_in_header>() else { return Outcome::Reply(Vec::new()) };
        let outcome = self.route(header, body);
        self.note_request();
        outcome
            .unwrap_or_else(|error| Outcome::Reply(protocol::reply(header.unique, Err(error), 0)))
    }

    fn route(&self, header: fuse_in_header, mut body: Body) -> Result<Outcome<'_>> {
        let opcode = fuse_opcode::try_from(header.opcode).map_err(|_| Errno::NOSYS)?;
        let tree = || self.tree(Caller::of(&header));
        let answer = match opcode {
            FUSE_READ | FUSE_WRITE | FUSE_FSYNC | FUSE_FSYNCDIR => {
                return self.transfer(opcode, header, body).map(Outcome::Transfer);
            }
            FUSE_FORGET | FUSE_BATCH_FORGET | FUSE_INTERRUPT => {
                let _ = forget(&mut tree(), opcode, header.nodeid, body);
                return Ok(Outcome::Reply(Vec::new()));
            }
            FUSE_SETLK | FUSE_SETLKW => {
                let asked: fuse_lk_in = body.take()?;
                let is_flock = asked.lk_flags & FUSE_LK_FLOCK != 0;
                let request = LockRequest {
                    lock: lock_of(&asked)?,
                    is_flock,
                    may_wait: opcode == FUSE_SETLKW,
                };
                if tree().lock_file(request)?.is_pending() {
                    return Ok(Outcome::Deferred);
                }
                Vec::new()
            }
            _ => answer(&mut tree(), opcode, header.nodeid, body)?,
        };
        Ok(Outcome::Reply(protocol::reply(header.unique, Ok(answer), 0)))
    }

    fn transfer(
        &self,
        opcode: fuse_opcode,
        header: fuse_in_header,
        mut body: Body,
    ) -> Result<Transfer<'_>> {
        let checked =
            |offset: u64, size: u32| match size as usize <= MAX_DATA_BYTES && offset <= LAST_BYTE {
                true => Ok((offset, size as usize)),
                false => Err(Errno::INVAL),
            };
        let (handle, operation, durability, drops_privileges) = match opcode {
            FUSE_READ => {
                let asked: fuse_read_in = body.take()?;
                let (offset, length) = checked(asked.offset, asked.size)?;
                (asked.fh, Operation::Read { offset, length }, Durability::None, false)
            }
            FUSE_WRITE => {
                let asked: fuse_write_in = body.take()?;
                let (offset, length) = checked(asked.offset, asked.size)?;
                let flags = OpenFlags(asked.flags);
                // Another writer may have moved the file's end. A mapped page keeps its place.
                let appends = flags.appends() && asked.write_flags & FUSE_WRITE_CACHE == 0;
                let operation = Operation::Write { offset: (!appends).then_some(offset), length };
                let drops_privileges = asked.write_flags & FUSE_WRITE_KILL_SUIDGID != 0;
                (asked.fh, operation, Durability::of_write(flags), drops_privileges)
            }
            _ => {
                let asked: fuse_fsync_in = body.take()?;
                let only_data = asked.fsync_flags & FUSE_FSYNC_FDATASYNC != 0;
                let durability = if only_data { Durability::Data } else { Durability::All };
                (asked.fh, Operation::Sync, durability, false)
            }
        };
        Ok(Transfer { operation, share: self, header, handle, drops_privileges, durability })
    }
}

/// Handles the requests that have no reply. Interrupts are ignored, because the agent reports them.
fn forget(tree: &mut Tree, opcode: fuse_opcode, id: u64, mut body: Body) -> Result<()> {
    if opcode == FUSE_FORGET {
        tree.forget(id, body.take::<fuse_forget_in>()?.nlookup);
    } else if opcode == FUSE_BATCH_FORGET {
        for _ in 0..body.take::<fuse_batch_forget_in>()?.count {
            let fuse_forget_one { nodeid, nlookup } = body.take()?;
            tree.forget(nodeid, nlookup);
        }
    }
    Ok(())
}

/// Returns the body of the reply.
fn answer(tree: &mut Tree, opcode: fuse_opcode, id: u64, mut body: Body) -> Result<Vec<u8>> {
    let intent = Intent::of_group(tree.caller.ids.1);
    let nothing = |()| Vec::new();
    match opcode {
        FUSE_INIT => start(tree, body),
        FUSE_DESTROY => {
            tree.unmount();
            Ok(Vec::new())
        }
        FUSE_STATFS => Ok(bytes_of(&tree.free_space(id)?)),

        FUSE_LOOKUP => Ok(match intent {
            Some(intent) => tree.look_back(intent, id, body.name()?)?.for_lookup(),
            None => tree.look_up_for_caller(id, body.name()?)?.for_lookup(),
        }),
        FUSE_GETATTR => Ok(tree.perhaps_for_an_open(|tree| tree.describe(id))?.for_getattr()),
        FUSE_STATX => Ok(tree.describe(id)?.for_statx()),
        FUSE_SETATTR => {
            let wanted: fuse_setattr_in = body.take()?;
            if intent.is_none() {
                tree.for_the_guest(|tree| tree.set_attributes(id, &wanted))?;
            }
            Ok(tree.describe(id)?.for_getattr())
        }
        FUSE_READLINK => tree.read_link(id),

        FUSE_SYMLINK => {
            let name = body.name()?;
            make(tree, (id, name), NewFile::link(body.name()?))
        }
        FUSE_MKNOD => {
            let fuse_mknod_in { mode, rdev, umask, .. } = body.take()?;
            make(
                tree,
                (id, body.name()?),
                NewFile { device: rdev, ..NewFile::new(kind_of(mode), mode, umask) },
            )
        }
        FUSE_MKDIR => {
            let fuse_mkdir_in { mode, umask } = body.take()?;
            make(tree, (id, body.name()?), NewFile::new(FileType::Directory, mode, umask))
        }
        FUSE_LINK => {
            let fuse_link_in { oldnodeid } = body.take()?;
            let name = body.name()?;
            Ok(tree.for_the_guest(|tree| tree.link(oldnodeid, id, name))?.for_lookup())
        }
        FUSE_UNLINK | FUSE_RMDIR => {
            let name = body.name()?;
            let flags = if opcode == FUSE_RMDIR { AtFlags::REMOVEDIR } else { AtFlags::empty() };
            let removed = tree.for_the_guest(|tree| match intent {
                Some(_) => tree.repeat_removal(id, name),
                None => tree.remove(id, name, flags),
            });
            removed.map(nothing)
        }
        FUSE_RENAME | FUSE_RENAME2 => {
            let (new_parent, flags) = match opcode {
                FUSE_RENAME => (body.take::<fuse_rename_in>()?.newdir, 0),
                _ => body.take().map(|asked: fuse_rename2_in| (asked.newdir, asked.flags))?,
            };
            let (from, to) = ((id, body.name()?), (new_parent, body.name()?));
            let renamed = tree.for_the_guest(|tree| match intent {
                Some(_) => tree.repeat_rename(from, to),
                None => tree.rename(from, to, flags),
            });
            renamed.map(nothing)
        }

        FUSE_OPEN if intent.is_some() => {
            Ok(open_reply(Opened { handle: 0, options: FOPEN_NOFLUSH }))
        }
        FUSE_OPEN => {
            let fuse_open_in { flags, open_flags } = body.take()?;
            let disarms = open_flags & FUSE_OPEN_KILL_SUIDGID != 0;
            tree.open_for_caller(|tree| tree.open_file(id, OpenFlags(flags), disarms))
                .map(open_reply)
        }
        FUSE_CREATE | FUSE_TMPFILE => {
            let asked: fuse_create_in = body.take()?;
            let name = body.name()?;
            let (entry, opened) = tree.open_for_caller(|tree| match opcode {
                FUSE_CREATE => tree.create_file((id, name), &asked),
                _ => tree.create_unnamed_file(id, &asked),
            })?;
            Ok([entry.for_lookup(), open_reply(opened)].concat())
        }
        FUSE_OPENDIR => {
            tree.open_for_caller(|tree| tree.open_directory(id, intent.is_some())).map(open_reply)
        }
        FUSE_READDIR | FUSE_READDIRPLUS => {
            let asked: fuse_read_in = body.take()?;
            let room = (asked.size as usize).min(MAX_DATA_BYTES);
            tree.list(asked.fh, asked.offset, room, opcode == FUSE_READDIRPLUS)
        }
        FUSE_FLUSH => {
            // Closing any descriptor of a file ends the process's `fcntl` locks on it.
            let owner = body.take::<fuse_flush_in>()?.lock_owner;
            tree.unlock_where(id, |lock| lock.owner == owner);
            Ok(Vec::new())
        }
        FUSE_RELEASE | FUSE_RELEASEDIR => {
            tree.release(body.take::<fuse_release_in>()?.fh);
            Ok(Vec::new())
        }
        FUSE_FALLOCATE => {
            let asked: fuse_fallocate_in = body.take()?;
            tree.for_the_guest(|tree| tree.allocate(&asked)).map(nothing)
        }
        FUSE_COPY_FILE_RANGE => {
            let asked: fuse_copy_file_range_in = body.take()?;
            let size = tree.for_the_guest(|tree| tree.copy(&asked))? as u32;
            Ok(bytes_of(&fuse_write_out { size, padding: 0 }))
        }
        FUSE_LSEEK => Ok(bytes_of(&fuse_lseek_out { offset: tree.seek(&body.take()?)? })),
        FUSE_GETLK => {
            let found = tree.test_lock(&lock_of(&body.take()?)?)?;
            let Lock { first, last, mode, pid, .. } = found.unwrap_or(Lock::whole(Mode::Unlocked));
            let lk =
                fuse_file_lock { start: first, end: last, type_: numbers::lock_type(mode), pid };
            Ok(bytes_of(&fuse_lk_out { lk }))
        }

        FUSE_GETXATTR => {
            let room = body.take::<fuse_getxattr_in>()?.size;
            let name = body.name()?;
            let value = match intent.and_then(|_| Query::of_name(name.to_str().ok()?)) {
                Some(query) => tree.answer(query),
                None => tree.perhaps_for_an_open(|tree| tree.extended_attribute(id, name))?,
            };
            fitted(value, room)
        }
        FUSE_LISTXATTR => {
            fitted(tree.extended_attribute_names(id)?, body.take::<fuse_getxattr_in>()?.size)
        }
        FUSE_SETXATTR => {
            let [size, flags]: [u32; 2] = body.take()?;
            let [acl_flags, _]: [u32; 2] =
                if tree.has_long_setxattr { body.take()? } else { [0; 2] };
            let name = body.name()?;
            let value = body.0.get(..size as usize).ok_or(Errno::INVAL)?;
            let clears_group_id = acl_flags & FUSE_SETXATTR_ACL_KILL_SGID != 0;
            let value = Some((value, numbers::attribute_flags(flags)));
            tree.for_the_guest(|tree| tree.set_extended_attribute(id, name, value, clears_group_id))
                .map(nothing)
        }
        FUSE_REMOVEXATTR => {
            let name = body.name()?;
            tree.for_the_guest(|tree| tree.set_extended_attribute(id, name, None, false))
                .map(nothing)
        }
        _ => Err(Errno::NOSYS),
    }
}

fn start(tree: &mut Tree, mut body: Body) -> Result<Vec<u8>> {
    // Before version 7.36, the request ends after `flags`.
    let [major, _minor, max_readahead, offered]: [u32; 4] = body.take()?;
    let offered_high: u32 = body.take().unwrap_or(0);
    if major != FUSE_KERNEL_VERSION {
        return Err(Errno::INVAL);
    }
    tree.unmount();
    tree.skip_ids_of_earlier_boots();
    // Without these flags, the guest's kernel keeps the locks itself.
    let unwanted = if tree.is_overlay() { FUSE_POSIX_LOCKS | FUSE_FLOCK_LOCKS } else { 0 };
    tree.has_long_setxattr = offered & FUSE_SETXATTR_EXT != 0;
    Ok(bytes_of(&fuse_init_out {
        major,
        minor: FUSE_KERNEL_MINOR_VERSION,
        max_readahead,
        flags: offered & WANTED_FLAGS & !unwanted,
        flags2: offered_high & WANTED_HIGH_FLAGS,
        max_background: MAX_BACKGROUND,
        congestion_threshold: MAX_BACKGROUND / 4 * 3,
        max_write: MAX_DATA_BYTES as u32,
        time_gran: 1,
        max_pages: (MAX_DATA_BYTES / PAGE_BYTES) as u16,
        ..FromZeros::new_zeroed()
    }))
}

fn make(tree: &mut Tree, (parent, name): (u64, &CStr), new: NewFile) -> Result<Vec<u8>> {
    let entry: Entry = tree.for_the_guest(|tree| match Intent::of_group(tree.caller.ids.1) {
        Some(Intent::Invalidate) => Err(Errno::PERM),
        Some(_) => tree.repeat_creation(parent, name, new.kind),
        None => tree.make((parent, name), new),
    })?;
    Ok(entry.for_lookup())
}

fn open_reply(opened: Opened) -> Vec<u8> {
    bytes_of(&fuse_open_out { fh: opened.handle, open_flags: opened.options, backing_id: 0 })
}

/// An attribute's bytes if they fit in `room`, or their length if `room` is 0.
fn fitted(bytes: Vec<u8>, room: u32) -> Result<Vec<u8>> {
    match room as usize {
        0 => Ok(bytes_of(&fuse_getxattr_out { size: bytes.len() as u32, padding: 0 })),
        room if room < bytes.len() => Err(Errno::RANGE),
        _ => Ok(bytes),
    }
}

fn lock_of(asked: &fuse_lk_in) -> Result<Lock> {
    let fuse_file_lock { start: first, end: last, type_, pid } = asked.lk;
    let lock = Lock {
        first,
        last,
        mode: numbers::lock_mode(type_)?,
        owner: asked.owner,
        pid,
        handle: asked.fh,
    };
    if lock.is_valid() { Ok(lock) } else { Err(Errno::INVAL) }
}
