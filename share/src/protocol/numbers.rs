//! Translates between Linux's numbers, which the guest uses, and the host's. Those here are the
//! same on x86-64 and ARM.

use rustix::fs::{FileType, OFlags, RenameFlags, XattrFlags};
use rustix::io::{Errno, Result};

use crate::host::NO_ATTRIBUTE;
use crate::host::locks::Mode;

pub const SET_USER_ID: u32 = 0o4000;
pub const SET_GROUP_ID: u32 = 0o2000;
pub const TYPE_BITS: u32 = 0o170_000;
pub const SEEK_DATA: u32 = 3;
pub const SEEK_HOLE: u32 = 4;
/// The modes of `F_RDLCK`, `F_WRLCK` and `F_UNLCK`.
const LOCK_MODES: [Mode; 3] = [Mode::Shared, Mode::Exclusive, Mode::Unlocked];

/// The flags of the guest's `open`.
#[derive(Clone, Copy)]
pub struct OpenFlags(pub u32);

impl OpenFlags {
    const ACCESS: u32 = 0o3;
    const WRITE_ONLY: u32 = 0o1;
    const EXCLUSIVE: u32 = 0o200;
    const TRUNCATE: u32 = 0o1000;
    const APPEND: u32 = 0o2000;
    const SYNC_DATA: u32 = 0o10_000;
    const SYNC_METADATA: u32 = 0o4_000_000;

    pub fn reads(self) -> bool {
        self.0 & Self::ACCESS != Self::WRITE_ONLY
    }

    pub fn writes(self) -> bool {
        self.0 & Self::ACCESS != 0
    }

    pub fn truncates(self) -> bool {
        self.0 & Self::TRUNCATE != 0
    }

    pub fn appends(self) -> bool {
        self.0 & Self::APPEND != 0
    }

    pub fn syncs_data(self) -> bool {
        self.0 & Self::SYNC_DATA != 0
    }

    pub fn syncs_metadata(self) -> bool {
        self.0 & Self::SYNC_METADATA != 0
    }

    pub fn is_exclusive(self) -> bool {
        self.0 & Self::EXCLUSIVE != 0
    }

    /// The flags with which the same file is opened again.
    pub fn only_access(self) -> Self {
        Self(self.0 & Self::ACCESS)
    }

    /// `O_APPEND` and `O_SYNC` are left out, because they come with each write.
    pub fn for_the_host(self) -> OFlags {
        let mut flags = match (self.reads(), self.writes()) {
            (true, true) => OFlags::RDWR,
            (true, false) => OFlags::RDONLY,
            (false, _) => OFlags::WRONLY,
        };
        flags.set(OFlags::TRUNC, self.truncates());
        flags
    }
}

/// The type bits of a mode are the same on every Unix.
pub fn kind_of(mode: u32) -> FileType {
    FileType::from_raw_mode((mode & TYPE_BITS) as _)
}

pub fn type_bits(kind: FileType) -> u32 {
    if kind == FileType::Unknown { 0 } else { kind.as_raw_mode() as _ }
}

pub fn join_device((major, minor): (u32, u32)) -> u32 {
    minor & 0xff | (major & 0xfff) << 8 | (minor & !0xff) << 12
}

pub fn split_device(number: u32) -> (u32, u32) {
    (number >> 8 & 0xfff, number & 0xff | number >> 12 & !0xff)
}

/// Also returns whether `RENAME_WHITEOUT` is set, which the host is never asked for.
pub fn rename_flags(flags: u32) -> Result<(RenameFlags, bool)> {
    match flags {
        0 | 4 => Ok((RenameFlags::empty(), flags == 4)),
        1 | 5 => Ok((RenameFlags::NOREPLACE, flags == 5)),
        2 => Ok((RenameFlags::EXCHANGE, false)),
        _ => Err(Errno::INVAL),
    }
}

pub fn attribute_flags(flags: u32) -> XattrFlags {
    let mut translated = XattrFlags::empty();
    translated.set(XattrFlags::CREATE, flags & 1 != 0);
    translated.set(XattrFlags::REPLACE, flags & 2 != 0);
    translated
}

pub fn lock_mode(lock_type: u32) -> Result<Mode> {
    LOCK_MODES.get(lock_type as usize).copied().ok_or(Errno::INVAL)
}

pub fn lock_type(mode: Mode) -> u32 {
    LOCK_MODES.iter().take_while(|earlier| **earlier != mode).count() as u32
}

/// The errors of file calls that macOS numbers differently. It shares the others below 35.
const RENUMBERED: [(Errno, i32); 19] = [
    (Errno::AGAIN, 11),
    (Errno::DEADLK, 35),
    (Errno::NAMETOOLONG, 36),
    (Errno::NOLCK, 37),
    (Errno::NOSYS, 38),
    (Errno::NOTEMPTY, 39),
    (Errno::LOOP, 40),
    (NO_ATTRIBUTE, 61),
    (Errno::OVERFLOW, 75),
    (Errno::ILSEQ, 84),
    (Errno::NOTSUP, 95),
    (Errno::OPNOTSUPP, 95),
    (Errno::ADDRINUSE, 98),
    (Errno::NOTCONN, 107),
    (Errno::TIMEDOUT, 110),
    (Errno::HOSTDOWN, 112),
    (Errno::HOSTUNREACH, 113),
    (Errno::STALE, 116),
    (Errno::DQUOT, 122),
];

pub fn error_number(error: Errno) -> i32 {
    match RENUMBERED.iter().find(|(known, _)| *known == error) {
        Some((_, number)) => *number,
        None if cfg!(target_os = "linux") || error.raw_os_error() < 35 => error.raw_os_error(),
        None => Errno::IO.raw_os_error(),
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn the_numbers_are_those_of_linux() {
        for (error, number) in RENUMBERED {
            assert_eq!(error.raw_os_error(), number);
        }
        for flags in [OFlags::RDONLY, OFlags::WRONLY | OFlags::TRUNC, OFlags::RDWR] {
            assert_eq!(OpenFlags(flags.bits()).for_the_host(), flags);
        }
        assert!(OpenFlags(OFlags::APPEND.bits()).appends());
        let [data, all] = [libc::O_DSYNC, libc::O_SYNC].map(|flags| OpenFlags(flags as u32));
        assert!(data.syncs_data() && !data.syncs_metadata() && all.syncs_metadata());
        assert!(OpenFlags(OFlags::EXCL.bits()).is_exclusive());
        for flags in [RenameFlags::NOREPLACE, RenameFlags::EXCHANGE] {
            assert_eq!(rename_flags(flags.bits()), Ok((flags, false)));
        }
        assert_eq!(rename_flags(RenameFlags::WHITEOUT.bits()), Ok((RenameFlags::empty(), true)));
        for flags in [XattrFlags::CREATE, XattrFlags::REPLACE] {
            assert_eq!(attribute_flags(flags.bits()), flags);
        }
        let types = [libc::F_RDLCK, libc::F_WRLCK, libc::F_UNLCK].map(|number| number as u32);
        assert_eq!(LOCK_MODES.map(lock_type), types);
        assert_eq!([SEEK_DATA as i32, SEEK_HOLE as i32], [libc::SEEK_DATA, libc::SEEK_HOLE]);
        let device = (259, 70_000);
        assert_eq!(u64::from(join_device(device)), rustix::fs::makedev(device.0, device.1));
        assert_eq!(split_device(join_device(device)), device);
    }
}
