//! What a Mac can do.

#[derive(Clone, Copy, Debug)]
pub struct Mac {
    /// The major version of macOS.
    pub version: u32,
    pub is_apple_silicon: bool,
    /// This program is for Intel, and Rosetta is running it.
    pub is_translated: bool,
    pub can_virtualize: bool,
    pub has_rosetta: bool,
    /// The limit on open files for one process.
    pub max_open_files: u64,
    pub max_cpus: usize,
    pub max_memory_bytes: u64,
}

impl Mac {
    /// Why this Mac cannot run a guest, and a hint.
    pub fn blocker(&self) -> Option<(String, &'static str)> {
        if self.version < 13 {
            Some((
                format!("this is macOS {}, and Slipway needs 13 or later", self.version),
                "upgrade it",
            ))
        } else if self.is_translated {
            Some((
                "this Slipway is for Intel Macs".into(),
                "install the one for Apple silicon (aarch64)",
            ))
        } else {
            let cause = "this Mac offers no virtualization, as inside a virtual machine";
            (!self.can_virtualize).then(|| (cause.into(), "run Slipway on the Mac itself"))
        }
    }

    /// Apple's file server holds a descriptor for each file that the guest has cached. Half of the
    /// limit is left for files that the guest looks up before it next counts its cache.
    pub fn max_cached_files(&self) -> u64 {
        self.max_open_files.max(10_240) / 2
    }

    /// Why this Mac cannot save a running guest.
    pub fn why_cannot_save(&self) -> Option<&'static str> {
        let cause = "saving a running machine needs macOS 14 or later on Apple silicon";
        (self.version < 14 || !self.is_apple_silicon).then_some(cause)
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub const AIR: Mac = Mac {
        version: 14,
        is_apple_silicon: true,
        is_translated: false,
        can_virtualize: true,
        has_rosetta: true,
        max_open_files: 61_440,
        max_cpus: 8,
        max_memory_bytes: 16 << 30,
    };

    #[test]
    fn an_unsupported_mac_gets_one_line() {
        assert_eq!(Mac { version: 13, ..AIR }.blocker(), None);
        for (mac, words) in [
            (Mac { version: 12, can_virtualize: false, ..AIR }, "macOS 12"),
            (Mac { is_translated: true, can_virtualize: false, ..AIR }, "for Intel"),
            (Mac { can_virtualize: false, ..AIR }, "no virtualization"),
        ] {
            let (cause, _) = mac.blocker().unwrap();
            assert!(cause.contains(words) && !cause.contains('\n'), "{cause}");
        }
    }

    #[test]
    fn saving_needs_version_14_and_apple_silicon() {
        assert_eq!(AIR.why_cannot_save(), None);
        assert!(Mac { version: 13, ..AIR }.why_cannot_save().is_some());
        assert!(Mac { is_apple_silicon: false, ..AIR }.why_cannot_save().is_some());
    }
}
