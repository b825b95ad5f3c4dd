//! The stored form of an owner: `UID:GID:BITS`, then perhaps `:acl=GROUP` and `:device=TYPE,NUMBER`.
//! `BITS`, `GROUP` and `TYPE` are octal. Stored files depend on this form.

use std::fmt;

use super::{Device, Ids};
use crate::protocol::numbers::{TYPE_BITS, kind_of};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Record {
    /// `None`, written as two empty fields, means the host's owner.
    pub ids: Option<Ids>,
    /// The bits of the mode that the host's file lacks.
    pub bits: u32,
    pub acl_group: Option<u32>,
    pub device: Option<Device>,
}

impl Record {
    pub fn parse(text: &str) -> Option<Self> {
        let octal = |field: &str| u32::from_str_radix(field, 8).ok();
        let mut fields = text.split(':');
        let ids = match (fields.next()?, fields.next()?) {
            ("", "") => None,
            (uid, gid) => Some((uid.parse().ok()?, gid.parse().ok()?)),
        };
        let mut record = Self { ids, bits: octal(fields.next()?)? & 0o7777, ..Self::default() };
        for field in fields {
            match field.split_once('=')? {
                ("acl", group) => record.acl_group = Some(octal(group)? & 0o7),
                ("device", device) => {
                    let (kind, number) = device.split_once(',')?;
                    record.device = Some(Device::new(octal(kind)?, number.parse().ok()?)?);
                }
                _ => {}
            }
        }
        Some(record)
    }
}

impl Device {
    /// `None` unless `mode` is that of a device node.
    pub fn new(mode: u32, number: u32) -> Option<Self> {
        let kind = kind_of(mode);
        let is_device = kind.is_char_device() || kind.is_block_device();
        is_device.then_some(Self { kind: mode & TYPE_BITS, number })
    }
}

impl fmt::Display for Record {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.ids {
            Some((uid, gid)) => write!(formatter, "{uid}:{gid}:{:o}", self.bits)?,
            None => write!(formatter, "::{:o}", self.bits)?,
        }
        if let Some(group) = self.acl_group {
            write!(formatter, ":acl={group:o}")?;
        }
        if let Some(Device { kind, number }) = self.device {
            write!(formatter, ":device={kind:o},{number}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_stored_form_is_read_back() {
        let first = Record { ids: Some((999, 998)), bits: 0o4000, ..Record::default() };
        assert_eq!(Record::parse("999:998:4000"), Some(first));
        for text in ["999:998:4000", "::60:acl=4", "0:6:660:device=60000,2049"] {
            assert_eq!(Record::parse(text).unwrap().to_string(), text);
        }
        for text in ["", "1:2", "1::0", "1:2:9", "1:2:0:device=40000,0"] {
            assert_eq!(Record::parse(text), None, "{text}");
        }
    }
}
