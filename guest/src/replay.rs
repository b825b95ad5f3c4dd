//! How the host's edits of a share become events in the guest.
//!
//! virtio-fs cannot tell a guest of a change. So the agent repeats each one, and the guest's kernel
//! raises the events and mends its caches as for any other. The file server knows a repetition by
//! its group ID, answers as if the change were still to come, and alters nothing.

use std::ffi::OsString;
use std::io::{self, BufRead};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

/// What a request repeats. The value is the group ID that it is made with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Intent {
    Create = 0xffff_fff0,
    /// Also a rename.
    RemoveFile,
    RemoveDirectory,
    Touch,
}

impl Intent {
    pub fn of_group(gid: u32) -> Option<Self> {
        [Self::Create, Self::RemoveFile, Self::RemoveDirectory, Self::Touch]
            .into_iter()
            .find(|intent| *intent as u32 == gid)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Created,
    Removed,
    Renamed,
    Written,
    /// A writer has closed it.
    Closed,
    Attributes,
    /// There were too many changes to keep.
    Lost,
}

const KINDS: [Kind; 7] = [
    Kind::Created,
    Kind::Removed,
    Kind::Renamed,
    Kind::Written,
    Kind::Closed,
    Kind::Attributes,
    Kind::Lost,
];

/// Paths are below the share's root.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Change {
    pub kind: Kind,
    pub is_directory: bool,
    pub path: PathBuf,
    /// Empty but for a rename.
    pub new_path: PathBuf,
}

impl Change {
    pub fn lost() -> Self {
        Self { kind: Kind::Lost, is_directory: true, path: "".into(), new_path: "".into() }
    }

    /// Two bytes, and each path followed by a zero. A name need not be UTF-8, which JSON would want.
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
            let (change, mut bytes) = (Change { kind, path, ..Change::lost() }, Vec::new());
            change.encode(&mut bytes);
            assert_eq!(Change::read(&mut &bytes[..]).unwrap(), change);
            assert!(Change::read(&mut &bytes[..bytes.len() - 1]).is_err());
        }
    }
}
