//! How the host's edits of a share become events in the guest.
//!
//! virtio-fs cannot notify a guest of a change. So the agent replays each one, and the guest's
//! kernel raises the events and updates its caches as for any other change. The file server
//! recognizes a replayed request by its group ID, replies as if the change were still to come, and
//! alters nothing.
//!
//! Replay can lag far behind. So the agent also asks the server which of the guest's cached names
//! and files are stale, and invalidates those ahead of their events.

use std::ffi::OsString;
use std::io::{self, BufRead};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

/// The kind of change that a request replays. The value is the request's group ID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Intent {
    Create = 0xffff_fff0,
    /// Also a rename.
    RemoveFile,
    RemoveDirectory,
    Touch,
    /// Replays nothing: it drops a stale name, or carries a [`Query`].
    Invalidate,
}

impl Intent {
    pub fn of_group(gid: u32) -> Option<Self> {
        [Self::Create, Self::RemoveFile, Self::RemoveDirectory, Self::Touch, Self::Invalidate]
            .into_iter()
            .find(|intent| *intent as u32 == gid)
    }
}

/// What the agent asks the file server, by reading an attribute of the share's root.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Query {
    /// The next [`Change`]s of a pass over all that is stale. An empty answer ends the pass.
    /// `Removed` is a name to drop, `Attributes` are to be read again, and `Written` also drops
    /// pages.
    Stale,
    /// The same, but a new pass first looks at the files whose changes raise no event.
    StaleOrUnwatched,
    /// A line `THREAD NUMBER` for each thread that waits for a lock.
    Waits,
    /// Ends the wait of this number with `EINTR`, which virtio-fs itself has no way to ask for.
    Interrupt(u64),
}

impl Query {
    /// The size limit of a reply.
    pub const MAX_ANSWER_BYTES: usize = 8192;

    pub fn name(self) -> String {
        match self {
            Self::Stale => "slipway.stale".into(),
            Self::StaleOrUnwatched => "slipway.unwatched".into(),
            Self::Waits => "slipway.waits".into(),
            Self::Interrupt(number) => format!("slipway.interrupt.{number}"),
        }
    }

    pub fn of_name(name: &str) -> Option<Self> {
        let interrupt = Self::Interrupt(name.rsplit('.').next()?.parse().unwrap_or(0));
        [Self::Stale, Self::StaleOrUnwatched, Self::Waits, interrupt]
            .into_iter()
            .find(|query| query.name() == name)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Created,
    Removed,
    Renamed,
    Written,
    /// A writer has closed the file.
    Closed,
    Attributes,
    /// There were too many changes to keep.
    Lost,
    /// No change. Without a path, the server has answers for a [`Query`]. With one, a program is
    /// looking up the files of that directory one by one, and a listing would be faster.
    Prompt,
}

const KINDS: [Kind; 8] = [
    Kind::Created,
    Kind::Removed,
    Kind::Renamed,
    Kind::Written,
    Kind::Closed,
    Kind::Attributes,
    Kind::Lost,
    Kind::Prompt,
];

/// Paths are relative to the share's root.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Change {
    pub kind: Kind,
    pub is_directory: bool,
    pub path: PathBuf,
    /// Empty except for a rename.
    pub new_path: PathBuf,
}

impl Change {
    pub fn lost() -> Self {
        Self { kind: Kind::Lost, is_directory: true, path: "".into(), new_path: "".into() }
    }

    /// Two bytes, then each path with a NUL terminator. JSON would require names to be UTF-8.
    pub fn encode(&self, bytes: &mut Vec<u8>) {
        bytes.extend([self.kind as u8, self.is_directory.into()]);
        for path in [&self.path, &self.new_path] {
            bytes.extend(path.as_os_str().as_bytes());
            bytes.push(0);
        }
    }

    pub fn read(stream: &mut impl BufRead) -> io::Result<Self> {
        let mut head = [0; 2];
        stream.read_exact(&mut head)?;
        let mut path = || -> io::Result<PathBuf> {
            let mut bytes = Vec::new();
            stream.read_until(0, &mut bytes)?;
            bytes.pop_if(|last| *last == 0).ok_or(io::ErrorKind::UnexpectedEof)?;
            Ok(OsString::from_vec(bytes).into())
        };
        Ok(Self {
            kind: *KINDS.get(usize::from(head[0])).ok_or(io::ErrorKind::InvalidData)?,
            is_directory: head[1] != 0,
            path: path()?,
            new_path: path()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_change_is_read_back_and_half_of_one_is_not() {
        for kind in KINDS {
            let path = OsString::from_vec(b"a\n/\xff".to_vec()).into();
            let change = Change { kind, path, ..Change::lost() };
            let mut bytes = Vec::new();
            change.encode(&mut bytes);
            assert_eq!(Change::read(&mut &bytes[..]).unwrap(), change);
            assert!(Change::read(&mut &bytes[..bytes.len() - 1]).is_err());
        }
    }
}
