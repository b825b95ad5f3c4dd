//! The value types of settings. Each is validated as it is parsed, so that an error in a file has a
//! line number, and a flag gets the same message.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;

use crate::model::backend::Slowdown;
use crate::model::scalar::{not_a_choice, stored_as_text};
use crate::model::size::Size;
use crate::platform::host;

/// Defines a validated newtype that is displayed and stored as its inner value.
macro_rules! checked {
    ($(#[$meta:meta])* $name:ident($inner:ty), $expected:literal, $parse:expr) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
        #[doc = concat!("Parsed from ", $expected, ".")]
        pub struct $name(pub $inner);

        impl FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                let parse: fn(&str) -> Result<$inner, String> = $parse;
                parse(text).map(Self)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                self.0.fmt(formatter)
            }
        }

        stored_as_text!($name: $expected);
    };
}

/// Parses a size, checks its range, and rounds it up to whole MiB.
fn size_between(text: &str, least: u64, most: u64) -> Result<Size, String> {
    let Size(bytes) = text.parse()?;
    if bytes < least {
        return Err(format!("{text} is too small; the nearest valid size is {}", Size(least)));
    }
    if bytes > most {
        let hint = if text.parse::<f64>().is_ok() {
            format!(" (a bare number is GiB: did you mean {text}MiB?)")
        } else {
            String::new()
        };
        return Err(format!("{text} is too large{hint}; the nearest valid size is {}", Size(most)));
    }
    Ok(Size(bytes.next_multiple_of(1 << 20)))
}

checked!(Memory(Size), "a size such as 4GiB", |text| size_between(
    text,
    512 << 20,
    host::memory_bytes().max(512 << 20)
));
checked!(DiskSize(Size), "a size such as 100GiB", |text| size_between(
    text,
    DiskSize::LEAST_BYTES,
    8 << 40
));

impl DiskSize {
    pub(crate) const LEAST_BYTES: u64 = 1 << 30;
}

checked!(Cpus(u8), "a number of CPUs", |text| match text.parse::<f64>() {
    Ok(count) if count.fract() == 0.0 && (1.0..=64.0).contains(&count) => Ok(count as u8),
    Ok(count) if count.is_finite() => {
        Err(format!(
            "{text} is not a whole number from 1 to 64; the nearest is {}",
            count.ceil().clamp(1.0, 64.0)
        ))
    }
    _ => Err(format!("`{text}` is not a number of CPUs; write a whole number from 1 to 64")),
});

checked!(Seconds(u64), "a time such as 10m", |text| {
    let lower = text.trim().to_ascii_lowercase();
    let (number, unit) = lower.split_at(lower.find(char::is_alphabetic).unwrap_or(lower.len()));
    let units = [("", 1.0), ("s", 1.0), ("m", 60.0), ("min", 60.0), ("h", 3600.0)];
    let factor = units.into_iter().find(|(name, _)| *name == unit).map(|(_, factor)| factor);
    let count = number.trim().parse::<f64>().ok();
    match count.zip(factor).map(|(count, factor)| count * factor) {
        Some(seconds) if seconds > 0.0 && seconds < 1e9 => Ok(seconds.ceil() as u64),
        _ => Err(format!("`{text}` is not a time; write it like 90s, 10m or 1h")),
    }
});

checked!(Switch(bool), "true or false", |text| match text.to_ascii_lowercase().as_str() {
    "true" | "yes" | "on" => Ok(true),
    "false" | "no" | "off" => Ok(false),
    _ => Err(not_a_choice(text, "a switch", &["true", "false"])),
});

checked!(
    /// The name of a profile or a cluster. It becomes part of paths, host names and contexts.
    Name(String), "a name", |text| {
    let name = text.to_ascii_lowercase();
    let is_valid = (1..=32).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
        && name.trim_matches('-') == name;
    let hint = "use up to 32 letters and digits, with hyphens between them";
    if !is_valid {
        return Err(format!("{text:?} is not a valid name; {hint}"));
    }
    Ok(name)
});

checked!(Url(String), "an http or https URL", |text| {
    let url =
        text.split_once("://").map(|(scheme, rest)| format!("{}://{rest}", scheme.to_lowercase()));
    let is_valid = |url: &String| {
        url.parse::<ureq::http::Uri>()
            .is_ok_and(|uri| matches!(uri.scheme_str(), Some("http" | "https")))
    };
    match url.filter(is_valid) {
        Some(url) => Ok(url.trim_end_matches('/').into()),
        None => Err(format!("`{text}` is not an http:// or https:// URL")),
    }
});

checked!(NameServer(SocketAddr), "an IP address", |text| {
    (text.parse().or_else(|_| text.parse::<IpAddr>().map(|ip| SocketAddr::new(ip, 53))))
        .map_err(|_| format!("`{text}` is not an IP address, with or without a port"))
});

checked!(Host(String), "a host's name or an IP address", |text| {
    let name = text.trim_end_matches('.').to_ascii_lowercase();
    let is_label = |label: &str| {
        (1..64).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    let is_valid = name.parse::<IpAddr>().is_ok() || name.split('.').all(is_label);
    if !is_valid {
        return Err(format!(
            "{text:?} is not a host's name or an IP address; write it like db.test"
        ));
    }
    Ok(name)
});

checked!(
    /// A Kubernetes version, with its leading `v`.
    Version(String), "a version such as 1.34", |text| {
    let bare = text.trim_start_matches(['v', 'V']);
    let numbers: Vec<&str> = bare.split(['-', '+']).next().unwrap_or_default().split('.').collect();
    let is_valid = matches!(numbers.len(), 2 | 3)
        && numbers.iter().all(|number| number.parse::<u16>().is_ok())
        && bare.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-+".contains(&byte));
    if !is_valid {
        return Err(format!("`{text}` is not a Kubernetes version; write it like 1.34 or v1.34.3"));
    }
    Ok(format!("v{bare}"))
});

checked!(ImageName(String), "an image's name", |text| {
    let is_valid = text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-/:@".contains(&byte));
    if !is_valid {
        return Err(format!("`{text}` is not the name of a container image"));
    }
    Ok(text.into())
});

checked!(Sha256(String), "a SHA-256 hash", |text| {
    let hash = text.to_ascii_lowercase().replacen("sha256:", "", 1);
    let is_valid = hash.len() == 64 && hash.bytes().all(|byte| byte.is_ascii_hexdigit());
    if !is_valid {
        return Err(format!("`{text}` is not 64 hexadecimal digits"));
    }
    Ok(hash)
});

checked!(
    /// A registry's host and optional port. It is used as a directory name.
    RegistryName(String), "a registry's name", |text| {
    let is_valid = text.len() < 256
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-:".contains(&byte));
    if !is_valid {
        return Err(format!("`{text}` is not a registry's name; write it like docker.io"));
    }
    Ok(text.to_ascii_lowercase())
});

/// The guest's kernel.
#[derive(Clone, Debug, PartialEq)]
pub enum Kernel {
    /// Debian's cloud kernel.
    Debian,
    /// Debian's kernel with all drivers.
    Generic,
    /// The directory of a custom kernel.
    At(PathBuf),
}

impl Kernel {
    pub(crate) fn directory(&self) -> Option<&PathBuf> {
        match self {
            Self::At(directory) => Some(directory),
            Self::Debian | Self::Generic => None,
        }
    }
}

impl FromStr for Kernel {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(match text.to_ascii_lowercase().as_str() {
            "debian" => Self::Debian,
            "generic" => Self::Generic,
            _ => Self::At(text.into()),
        })
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Debian => formatter.write_str("debian"),
            Self::Generic => formatter.write_str("generic"),
            Self::At(directory) => directory.display().fmt(formatter),
        }
    }
}

stored_as_text!(Kernel: "`debian`, `generic`, or a directory's path");

/// The `clock_slowdown` setting. `None` means `auto`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ClockSlowdown(pub Option<Slowdown>);

impl FromStr for ClockSlowdown {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse() {
            _ if text.eq_ignore_ascii_case("auto") => Ok(Self(None)),
            Ok(factor @ 1..=Slowdown::MAX) => Ok(Self(Some(Slowdown(factor)))),
            _ => {
                Err(format!("`{text}` is not auto, or a whole number from 1 to {}", Slowdown::MAX))
            }
        }
    }
}

impl fmt::Display for ClockSlowdown {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.0 {
            Some(Slowdown(factor)) => factor.fmt(formatter),
            None => formatter.write_str("auto"),
        }
    }
}

stored_as_text!(ClockSlowdown: "auto, or a number");

/// The local registry's port, or `None` if the registry is off.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Registry(pub Option<u16>);

impl FromStr for Registry {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match (text.parse(), text.parse()) {
            (Ok(Switch(is_on)), _) => Ok(Self(is_on.then_some(DEFAULT_REGISTRY_PORT))),
            (_, Ok(port @ 1..)) => Ok(Self(Some(port))),
            _ => Err(format!("`{text}` is not true, false, or a port from 1 to 65535")),
        }
    }
}

impl fmt::Display for Registry {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.0 {
            Some(port) => port.fmt(formatter),
            None => formatter.write_str("false"),
        }
    }
}

stored_as_text!(Registry: "true, false, or a port");

/// Whether containers and Services have names, and at which port of the host.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Names {
    /// Names are disabled.
    Off,
    /// Slipway chooses the port.
    #[default]
    On,
    /// Names are served on this port.
    Port(u16),
}

impl FromStr for Names {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse() {
            Ok(Switch(is_on)) => Ok(if is_on { Self::On } else { Self::Off }),
            Err(_) => text.parse().map(|Registry(port)| port.map_or(Self::Off, Self::Port)),
        }
    }
}

impl fmt::Display for Names {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Port(port) => port.fmt(formatter),
            switch => (*switch == Self::On).fmt(formatter),
        }
    }
}

stored_as_text!(Names: "true, false, or a port");

/// The seconds after which an idle machine sleeps, or `None` if it never does.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct IdleSleep(pub Option<u64>);

impl FromStr for IdleSleep {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse() {
            Ok(Switch(false)) => Ok(Self(None)),
            _ => text
                .parse()
                .map(|Seconds(seconds)| Self(Some(seconds)))
                .map_err(|error| error + ", or false"),
        }
    }
}

impl fmt::Display for IdleSleep {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.0 {
            Some(seconds) if seconds % 60 == 0 => write!(formatter, "{}m", seconds / 60),
            Some(seconds) => write!(formatter, "{seconds}s"),
            None => formatter.write_str("false"),
        }
    }
}

stored_as_text!(IdleSleep: "a time such as 5m, or false");

checked!(Variable(String), "a variable's name", |text| {
    let is_valid = text.starts_with(|c: char| !c.is_ascii_digit())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    if !is_valid {
        return Err(format!("{text:?} is not a variable's name; use letters, digits and _"));
    }
    Ok(text.into())
});

/// A variable's value. It goes into files that cannot hold a line break.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct Line(pub String);

impl TryFrom<String> for Line {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let problem = "a value cannot hold a line break or another control character";
        if text.contains(char::is_control) { Err(problem) } else { Ok(Self(text)) }
    }
}

checked!(FilePath(String), "a file's path", |text| Ok(text.into()));

/// macOS runs a service on port 5000, which registries usually use.
const DEFAULT_REGISTRY_PORT: u16 = 5001;
