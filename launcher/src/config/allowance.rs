//! The entries of `sandbox_allows`, `allow` and `secrets`.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use slipway_net::{Destination, Opening, Site};

use super::table::Several;
use crate::model::scalar::{not_a_choice, stored_as_text};

const HTTPS_PORT: u16 = 443;

/// An additional destination that a sandbox may reach: `host`, `host:PORT`, `lan`, `link-local`, or
/// a name or a network, which may be private.
#[derive(Clone, Debug, PartialEq)]
pub struct Allowance(pub Opening);

impl FromStr for Allowance {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let word = text.to_ascii_lowercase();
        let opening = match (
            word.as_str(),
            word.strip_prefix("host:").map(|port| port.trim().parse()),
        ) {
            ("host", _) => Opening::Host,
            ("lan", _) => Opening::Lan,
            ("link-local", _) => Opening::LinkLocal,
            (_, Some(Ok(port @ 1..))) => Opening::HostPort(port),
            // A single word is more likely a typo than a host name.
            _ if !word.contains('.') && !word.contains("::") => {
                let expected = "something that a sandbox can be allowed, nor a name or a network";
                return Err(not_a_choice(
                    text,
                    expected,
                    &["host", "host:PORT", "lan", "link-local"],
                ));
            }
            _ => match text.parse::<Destination>()? {
                destination if destination.is_special() => {
                    return Err(format!(
                        "`{text}` is not on a LAN; write `host:PORT` for the host's loopback, or \
                         `link-local`"
                    ));
                }
                destination => Opening::To(destination),
            },
        };
        Ok(Self(opening))
    }
}

impl fmt::Display for Allowance {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match &self.0 {
            Opening::Host => formatter.write_str("host"),
            Opening::HostPort(port) => write!(formatter, "host:{port}"),
            Opening::Lan => formatter.write_str("lan"),
            Opening::LinkLocal => formatter.write_str("link-local"),
            Opening::To(destination) => destination.fmt(formatter),
        }
    }
}

/// A public name or network, written like `crates.io`, `*.npmjs.org:443` or `203.0.113.0/24`.
#[derive(Clone, Debug, PartialEq)]
pub struct Allowed(pub Destination);

impl FromStr for Allowed {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let destination: Destination = text.parse()?;
        let is_keyword = !matches!(text.parse(), Err(_) | Ok(Allowance(Opening::To(_))));
        if destination.is_private() || is_keyword {
            return Err(format!("`{text}` is not public; put it in `sandbox_allows` instead"));
        }
        Ok(Self(destination))
    }
}

impl fmt::Display for Allowed {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// A server that may get a secret, written like `api.github.com` or `*.example.com:8443`.
#[derive(Clone, Debug, PartialEq)]
pub struct SecretHost(pub Destination);

impl FromStr for SecretHost {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Destination { site, port } = text.parse()?;
        match &site {
            Site::Name(_) => {}
            Site::Subdomains(domain) if domain.contains('.') => {}
            _ => {
                return Err(format!(
                    "`{text}` is not a server's name; write it like api.github.com"
                ));
            }
        }
        Ok(Self(Destination::at(site, port.unwrap_or(HTTPS_PORT))))
    }
}

impl fmt::Display for SecretHost {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

stored_as_text!(
    Allowance: "host, host:PORT, lan, link-local, a name or a network",
    Allowed: "a name or a network, perhaps with a port",
    SecretHost: "a server's name, perhaps with a port",
);

/// An entry of `secrets`. Its value is that of the host's variable of the same name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(
    deny_unknown_fields,
    expecting = "`{hosts: [NAME]}`; the value comes from the host's variable"
)]
pub struct Secret {
    /// The servers that get the real value. The port is 443 unless one is given.
    pub hosts: Several<SecretHost>,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read<T: FromStr<Err = String> + fmt::Display>(texts: &str) -> Vec<String> {
        let read =
            |text: &str| text.parse::<T>().map_or_else(|cause| cause, |entry| entry.to_string());
        texts.split(' ').map(read).collect()
    }

    #[test]
    fn each_list_takes_only_what_it_can_mean() {
        let openings = "lan host:22 10.0.0.0/8 git.corp:22 fd00::/8";
        assert_eq!(read::<Allowance>(openings).join(" "), openings);
        assert!(read::<Allowance>("linklocal")[0].contains("did you mean `link-local`"));
        assert!(
            read::<Allowance>("127.0.0.1:80 169.254.7.7")
                .iter()
                .all(|error| error.contains("host:PORT"))
        );

        assert_eq!(read::<Allowed>("0.0.0.0/0 ::/0 *:443").join(" "), "0.0.0.0/0 ::/0 *:443");
        let private = read::<Allowed>("10.0.0.0/8 127.0.0.1 [fd00::1]:80 LAN host:22");
        assert!(private.iter().all(|error| error.contains("sandbox_allows")), "{private:?}");

        assert_eq!(read::<SecretHost>("A.test *.a.test:8443"), ["a.test:443", "*.a.test:8443"]);
        assert!(
            read::<SecretHost>("* *.com 192.0.2.1")
                .iter()
                .all(|error| error.contains("server's name"))
        );
    }
}
