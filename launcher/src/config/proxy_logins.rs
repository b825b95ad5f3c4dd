//! Keeps the passwords of the user's proxies out of a sandbox. The guest gets a placeholder, which
//! the egress proxy replaces.

use std::collections::BTreeMap;
use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

/// Maps each placeholder `Proxy-Authorization` header that a guest may send to the real header.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ProxyLogins(BTreeMap<String, String>);

impl fmt::Debug for ProxyLogins {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_list().entries(self.0.keys()).finish()
    }
}

fn basic(login: impl AsRef<[u8]>) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(login))
}

impl ProxyLogins {
    /// Returns `url`, the value of `variable`, with a placeholder for its login.
    pub fn withhold(&mut self, variable: &str, url: &str) -> String {
        let (scheme, rest) = url.split_at(url.find("://").map_or(0, |at| at + "://".len()));
        let Some((login, server)) = rest.rsplit_once('@') else { return url.into() };
        let placeholder = format!("slipway:{variable}");
        let mut login: Vec<u8> = percent_decode_str(login.trim()).collect();
        if !login.contains(&b':') {
            login.push(b':');
        }
        self.0.insert(basic(&placeholder), basic(login));
        format!("{scheme}{placeholder}@{server}")
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns each login in unpadded base64. A response must not reveal these to the guest.
    pub fn encoded(&self) -> Vec<String> {
        let bare =
            |header: &String| header.trim_start_matches("Basic ").trim_end_matches('=').into();
        self.0.values().map(bare).collect()
    }

    pub fn real_header(&self, placeholder: &str) -> Option<&str> {
        self.0.get(placeholder).map(String::as_str)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_is_replaced_and_can_be_put_back() {
        for (url, in_guest, login) in [
            ("http://me:p%40ss@proxy:3128", "http://slipway:A@proxy:3128", Some("me:p@ss")),
            ("me:p@ss@proxy/", "slipway:A@proxy/", Some("me:p@ss")),
            ("http://token@proxy", "http://slipway:A@proxy", Some("token:")),
            ("http://proxy", "http://proxy", None),
        ] {
            let mut logins = ProxyLogins::default();
            assert_eq!(logins.withhold("A", url), in_guest);
            assert_eq!(logins.real_header(&basic("slipway:A")), login.map(basic).as_deref());
        }
    }
}
