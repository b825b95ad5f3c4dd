use std::fmt;

/// A CPU architecture. A guest always has its host's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Architecture {
    Amd64,
    Arm64,
}

impl Architecture {
    pub const ALL: [Self; 2] = [Self::Amd64, Self::Arm64];
    pub const HOST: Self = if cfg!(target_arch = "aarch64") { Self::Arm64 } else { Self::Amd64 };

    /// The name that Linux, GCC and QEMU use.
    pub fn processor(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    /// QEMU's names of the other architectures that Docker's official images support.
    pub(crate) fn foreign(self) -> &'static [&'static str] {
        match self {
            Self::Amd64 => &["aarch64", "arm", "ppc64le", "riscv64", "s390x"],
            // Apple's processors run no 32-bit code.
            Self::Arm64 => &["x86_64", "i386", "arm", "ppc64le", "riscv64", "s390x"],
        }
    }
}

/// The name that Debian and Docker use.
impl fmt::Display for Architecture {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        })
    }
}
