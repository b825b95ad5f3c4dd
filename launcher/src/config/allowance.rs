//! An entry of `sandbox_allows`.

use std::fmt;
use std::str::FromStr;

use slipway_net::Opening;

use crate::model::scalar::{not_a_choice, stored_as_text};

const EXPECTED: &str = "something that a sandbox can be allowed";

/// Something that a sandbox may also reach, written `host`, `host:PORT` or `link-local`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Allowance(pub Opening);

impl FromStr for Allowance {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let word = text.to_ascii_lowercase();
        match (word.as_str(), word.strip_prefix("host:").map(|port| port.trim().parse())) {
            ("host", _) => Ok(Self(Opening::Host)),
            ("link-local", _) => Ok(Self(Opening::LinkLocal)),
            (_, Some(Ok(port @ 1..))) => Ok(Self(Opening::HostPort(port))),
            _ => Err(not_a_choice(text, EXPECTED, &["host", "host:PORT", "link-local"])),
        }
    }
}

impl fmt::Display for Allowance {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.0 {
            Opening::Host => formatter.write_str("host"),
            Opening::HostPort(port) => write!(formatter, "host:{port}"),
            Opening::LinkLocal => formatter.write_str("link-local"),
        }
    }
}

stored_as_text!(Allowance: "host, host:PORT or link-local");
