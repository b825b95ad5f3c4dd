//! An entry of an allow-list: names or addresses, perhaps with one port.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

const MAX_NAME_BYTES: usize = 253;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Site {
    Any,
    /// A name in lower case, without a trailing dot.
    Name(String),
    /// Subdomains of this name at any depth, but not the name itself.
    Subdomains(String),
    Network(IpNet),
}

/// Written like `crates.io`, `*.npmjs.org:443`, `203.0.113.0/24` or `[2001:db8::1]:22`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Destination {
    pub site: Site,
    pub port: Option<u16>,
}

/// Whether `label` can be one part of a host's name.
pub(crate) fn is_plain_label(label: &[u8]) -> bool {
    (1..64).contains(&label.len())
        && label.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(byte))
}

impl Site {
    /// Parses one host name or address, as written in a URL or an HTTP request.
    pub fn of_host(text: &str) -> Option<Self> {
        let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
        if let Ok(address) = bare.parse::<IpAddr>() {
            return Some(address.into());
        }
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        // Resolvers read `10.1` and `0xa000001` as addresses.
        let ends_in_a_word =
            name.rsplit('.').next()?.starts_with(|first: char| !first.is_ascii_digit());
        (ends_in_a_word
            && name.len() <= MAX_NAME_BYTES
            && name.split('.').all(|label| is_plain_label(label.as_bytes())))
        .then_some(Self::Name(name))
    }

    fn parse(text: &str) -> Option<Self> {
        if let Ok(network) = text.parse::<IpNet>() {
            return Some(Self::Network(network.trunc()));
        }
        match text.strip_prefix('*') {
            Some("") => Some(Self::Any),
            Some(rest) => match Self::of_host(rest.strip_prefix('.')?)? {
                Self::Name(name) => Some(Self::Subdomains(name)),
                _ => None,
            },
            None => Self::of_host(text),
        }
    }

    /// Whether this site matches `host`, which must be a single name or address.
    pub fn covers(&self, host: &Self) -> bool {
        match (self, host) {
            (Self::Any, _) => true,
            (Self::Name(listed), Self::Name(name)) => listed == name,
            (Self::Subdomains(domain), Self::Name(name)) => {
                name.strip_suffix(domain).is_some_and(|rest| rest.ends_with('.'))
            }
            (Self::Network(network), Self::Network(address)) => network.contains(address),
            _ => false,
        }
    }
}

impl From<IpAddr> for Site {
    fn from(address: IpAddr) -> Self {
        Self::Network(address.into())
    }
}

impl Destination {
    /// Port 0 stands for a protocol without ports, such as ICMP.
    pub fn at(site: Site, port: u16) -> Self {
        Self { site, port: (port > 0).then_some(port) }
    }

    pub fn covers(&self, host: &Site, port: u16) -> bool {
        self.port.is_none_or(|listed| listed == port) && self.site.covers(host)
    }
}

impl FromStr for Destination {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let with_port = || {
            let (host, port) = text.rsplit_once(':')?;
            let bracketed = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
            let host = bracketed.or(Some(host).filter(|host| !host.contains(':')))?;
            let port = port.trim().parse().ok().filter(|port| *port > 0)?;
            Some(Self { site: Site::parse(host)?, port: Some(port) })
        };
        Site::parse(text).map(|site| Self { site, port: None }).or_else(with_port).ok_or_else(
            || {
                let hint = match text {
                    _ if text.contains("://") => "leave out the scheme and the path",
                    _ if !text.is_ascii() => "write the name in its xn-- form",
                    _ => "write it like crates.io, *.npmjs.org:443 or 203.0.113.0/24",
                };
                format!("{text:?} is not a name or a network, with or without a port; {hint}")
            },
        )
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let site = match &self.site {
            Site::Any => "*".into(),
            Site::Name(name) => name.clone(),
            Site::Subdomains(name) => format!("*.{name}"),
            Site::Network(network) if network.prefix_len() == network.max_prefix_len() => {
                network.addr().to_string()
            }
            Site::Network(network) => network.to_string(),
        };
        match self.port {
            Some(port) if site.contains(':') => write!(formatter, "[{site}]:{port}"),
            Some(port) => write!(formatter, "{site}:{port}"),
            None => formatter.write_str(&site),
        }
    }
}

impl TryFrom<String> for Destination {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Destination> for String {
    fn from(destination: Destination) -> Self {
        destination.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WRITTEN: [(&str, &str); 8] = [
        ("Crates.IO.", "crates.io"),
        ("*.npmjs.org: 443", "*.npmjs.org:443"),
        ("*:22", "*:22"),
        ("203.0.113.9/24", "203.0.113.0/24"),
        ("203.0.113.9:80", "203.0.113.9:80"),
        ("2001:DB8::1:80", "2001:db8::1:80"),
        ("[2001:db8::1]", "2001:db8::1"),
        ("[2001:db8::/32]:80", "[2001:db8::/32]:80"),
    ];

    #[test]
    fn an_entry_is_read_as_people_write_it_or_refused_with_a_hint() {
        for (text, read) in WRITTEN {
            assert_eq!(text.parse::<Destination>().unwrap().to_string(), read);
        }
        for (texts, hint) in [
            ("https://crates.io/", "scheme"),
            ("bücher.example", "xn--"),
            (
                "a.test:0 a.test:65536 *a.test a.*.test *.10.0.0.1 10.1 0xa000001 a..test a/24 ",
                "like",
            ),
        ] {
            for text in texts.split(' ') {
                assert!(text.parse::<Destination>().unwrap_err().contains(hint), "{text}");
            }
        }
    }

    #[test]
    fn a_wildcard_covers_only_what_is_below_its_name() {
        let entry: Destination = "*.a.test:443".parse().unwrap();
        let covers = |(host, port)| entry.covers(&Site::of_host(host).unwrap(), port);
        assert_eq!([("b.a.test", 443), ("C.b.a.test.", 443)].map(covers), [true; 2]);
        let others = [("a.test", 443), ("ba.test", 443), ("b.a.test.c", 443), ("b.a.test", 0)];
        assert_eq!(others.map(covers), [false; 4]);
    }

    #[test]
    fn fuzz_destinations() {
        slipway_fuzzing::run(&WRITTEN.map(|(text, _)| text.into()), |input| {
            if let Ok(read) = String::from_utf8_lossy(input).parse::<Destination>() {
                assert_eq!(read.to_string().parse(), Ok(read));
            }
        });
    }
}
