//! FUSE messages, in Linux's layout on every host.

pub mod numbers;

use std::ffi::CStr;
use std::time::Duration;

use fuse_abi::linux::{
    fuse_attr, fuse_attr_out, fuse_entry_out, fuse_in_header, fuse_out_header, fuse_statx,
    fuse_statx_out, fuse_sx_time,
};
use rustix::fs::Timespec;
use rustix::io::{Errno, Result};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

pub use slipway_guest::file_relay::{MAX_DATA_BYTES, MAX_MESSAGE_BYTES};

pub const REPLY_HEADER_BYTES: usize = size_of::<fuse_out_header>();
/// `STATX_BASIC_STATS` and `STATX_BTIME`.
const BASIC_STATS: u32 = 0x7ff;
const BIRTH_TIME: u32 = 0x800;

/// The part of a request that has not been read yet.
pub struct Body<'a>(pub &'a [u8]);

impl<'a> Body<'a> {
    pub fn take<T: FromBytes>(&mut self) -> Result<T> {
        let (value, rest) = T::read_from_prefix(self.0).map_err(|_| Errno::INVAL)?;
        self.0 = rest;
        Ok(value)
    }

    pub fn name(&mut self) -> Result<&'a CStr> {
        let name = CStr::from_bytes_until_nul(self.0).map_err(|_| Errno::INVAL)?;
        self.0 = &self.0[name.count_bytes() + 1..];
        Ok(name)
    }
}

pub fn bytes_of(value: &(impl IntoBytes + Immutable)) -> Vec<u8> {
    value.as_bytes().into()
}

/// A whole reply, but for `data_bytes` of data that the transport puts after it.
pub fn reply(unique: u64, outcome: Result<Vec<u8>>, data_bytes: usize) -> Vec<u8> {
    let (error, body) = match outcome {
        Ok(body) => (0, body),
        Err(error) => (-numbers::error_number(error), Vec::new()),
    };
    let len = (REPLY_HEADER_BYTES + body.len() + data_bytes) as u32;
    [fuse_out_header { len, error, unique }.as_bytes(), &body].concat()
}

/// Answers a request with `EIO`.
pub fn failure_reply(request: &[u8]) -> Vec<u8> {
    let header: Result<fuse_in_header> = Body(request).take();
    header.map_or(Vec::new(), |header| reply(header.unique, Err(Errno::IO), 0))
}

/// What the guest is told about a file, and for how long it may trust that.
#[derive(Clone, Copy)]
pub struct Entry {
    pub id: u64,
    pub attributes: fuse_attr,
    pub born: Option<Timespec>,
    pub name_trust: Duration,
    pub attribute_trust: Duration,
}

impl Entry {
    /// In a listing, this stands for a name that was not looked up.
    pub fn none() -> Self {
        Self {
            id: 0,
            attributes: fuse_attr::new_zeroed(),
            born: None,
            name_trust: Duration::ZERO,
            attribute_trust: Duration::ZERO,
        }
    }

    pub fn for_lookup(&self) -> Vec<u8> {
        bytes_of(&fuse_entry_out {
            nodeid: self.id,
            generation: 0,
            entry_valid: self.name_trust.as_secs(),
            attr_valid: self.attribute_trust.as_secs(),
            entry_valid_nsec: self.name_trust.subsec_nanos(),
            attr_valid_nsec: self.attribute_trust.subsec_nanos(),
            attr: self.attributes,
        })
    }

    pub fn for_getattr(&self) -> Vec<u8> {
        bytes_of(&fuse_attr_out {
            attr_valid: self.attribute_trust.as_secs(),
            attr_valid_nsec: self.attribute_trust.subsec_nanos(),
            dummy: 0,
            attr: self.attributes,
        })
    }

    pub fn for_statx(&self) -> Vec<u8> {
        let shown = &self.attributes;
        let time = |seconds: u64, tv_nsec: u32| fuse_sx_time {
            tv_sec: seconds as i64,
            tv_nsec,
            __reserved: 0,
        };
        let born = self.born.unwrap_or_default();
        let (rdev_major, rdev_minor) = numbers::split_device(shown.rdev);
        let stat = fuse_statx {
            mask: BASIC_STATS | self.born.map_or(0, |_| BIRTH_TIME),
            blksize: shown.blksize,
            nlink: shown.nlink,
            uid: shown.uid,
            gid: shown.gid,
            mode: shown.mode as u16,
            ino: shown.ino,
            size: shown.size,
            blocks: shown.blocks,
            atime: time(shown.atime, shown.atimensec),
            btime: time(born.tv_sec as u64, born.tv_nsec as u32),
            ctime: time(shown.ctime, shown.ctimensec),
            mtime: time(shown.mtime, shown.mtimensec),
            rdev_major,
            rdev_minor,
            ..FromZeros::new_zeroed()
        };
        bytes_of(&fuse_statx_out {
            attr_valid: self.attribute_trust.as_secs(),
            attr_valid_nsec: self.attribute_trust.subsec_nanos(),
            stat,
            ..FromZeros::new_zeroed()
        })
    }
}
