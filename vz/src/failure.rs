//! An `NSError` as plain data, and its hint.

use std::fmt;

const AGAIN: &str = "run the command again, and if that fails too, restart the Mac";
const FREE_SPACE: &str = "free some space, or set SLIPWAY_HOME to a directory on a larger disk";
const ALLOW: &str =
    "give your terminal access to that folder in System Settings, under Privacy & Security";

#[derive(Clone, Debug)]
pub struct Failure {
    pub domain: String,
    pub code: isize,
    pub text: String,
    pub underlying: Vec<Failure>,
}

impl Failure {
    /// The hint of the deepest cause that has one. The codes are those of `VZError.h` and
    /// `errno.h`.
    fn hint(&self) -> Option<&'static str> {
        let hint = match (self.domain.as_str(), self.code) {
            _ if self.text.contains("entitlement") => Some(
                "delete the `vz-helper` folders in Slipway's cache, so that it signs a new one",
            ),
            ("VZErrorDomain", 2) => Some(
                "check `cpus`, `memory` and `mounts`, and that no other program has the machine's \
                 disks open",
            ),
            ("VZErrorDomain", 5) => Some("restore data.img, or start afresh with `slipway delete`"),
            ("VZErrorDomain", 6) => Some("stop another virtual machine"),
            ("VZErrorDomain", 8) | ("NSPOSIXErrorDomain", 28 | 69) => Some(FREE_SPACE),
            ("VZErrorDomain", 10) => {
                Some("update macOS, or use a Mac that supports virtualization")
            }
            ("VZErrorDomain", 11) => Some("unlock the screen, and check the disk's free space"),
            ("VZErrorDomain", 12) => Some(
                "a saved machine can be restored only on the Mac that saved it, with the screen \
                 unlocked, and a macOS update may invalidate it; boot the machine instead",
            ),
            ("NSPOSIXErrorDomain", 1 | 13) => Some(ALLOW),
            ("NSPOSIXErrorDomain", 2) => {
                Some("run `slipway up`, which rebuilds missing cache files")
            }
            ("NSPOSIXErrorDomain", 12) => Some("lower `memory`, or quit other programs"),
            _ => None,
        };
        self.underlying.iter().find_map(Self::hint).or(hint)
    }

    fn causes(&self) -> String {
        let summary =
            format!("{} ({} {})", self.text.trim_end_matches('.'), self.domain, self.code);
        self.underlying.iter().fold(summary, |text, cause| format!("{text}: {}", cause.causes()))
    }
}

/// Formats as one line, because a VMM's last line of output is reported as the cause of its exit.
impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}; {}", self.causes().replace('\n', " "), self.hint().unwrap_or(AGAIN))
    }
}

impl std::error::Error for Failure {}

#[cfg(test)]
mod tests {
    use super::*;

    fn failure(domain: &str, code: isize, text: &str) -> Failure {
        Failure { domain: domain.into(), code, text: text.into(), underlying: Vec::new() }
    }

    #[test]
    fn the_deepest_cause_chooses_the_hint_and_every_error_has_one() {
        let mut invalid = failure("VZErrorDomain", 2, "Invalid\nconfiguration.");
        assert!(invalid.to_string().contains("check `cpus`"));
        invalid.underlying.push(failure("NSPOSIXErrorDomain", 1, "Not permitted"));
        assert_eq!(
            invalid.to_string(),
            format!(
                "Invalid configuration (VZErrorDomain 2): Not permitted (NSPOSIXErrorDomain 1); {ALLOW}"
            )
        );
        assert!(failure("VZErrorDomain", 2, "lacks the entitlement").to_string().contains("signs"));
        assert!(failure("Elsewhere", 8, "Odd").to_string().ends_with(AGAIN));
    }
}
