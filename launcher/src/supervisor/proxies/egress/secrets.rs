//! Puts the values of secrets in place of their placeholders, in the headers of a request.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hyper::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use slipway_net::{Destination, Site};

use crate::config::{Secret, Table, Variable, isolation};

struct Entry {
    placeholder: String,
    value: String,
    hosts: Vec<Destination>,
}

pub struct Secrets(Vec<Entry>);

/// Decodes the `user:password` of Basic authentication, in which git and registry clients send
/// tokens.
fn basic_credentials(header: &str) -> Option<String> {
    let (scheme, encoded) = header.split_once(' ')?;
    let decoded =
        STANDARD.decode(encoded.trim()).ok().filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    String::from_utf8(decoded).ok()
}

impl Secrets {
    pub fn new(secrets: &Table<Variable, Secret>, values: Vec<(&Variable, String)>) -> Self {
        let entry = |(name, value)| Entry {
            placeholder: isolation::placeholder(name),
            value,
            hosts: secrets.0[name].hosts.0.iter().map(|host| host.0.clone()).collect(),
        };
        Self(values.into_iter().map(entry).collect())
    }

    fn of(&self, name: &str, port: u16) -> impl Iterator<Item = &Entry> {
        let site = Site::Name(name.into());
        self.0.iter().filter(move |secret| secret.hosts.iter().any(|host| host.covers(&site, port)))
    }

    pub fn are_for(&self, name: &str, port: u16) -> bool {
        self.of(name, port).next().is_some()
    }

    /// Fills in the secrets for this server. Returns each text that contains a secret, to be masked
    /// in the response.
    pub fn fill_in(&self, headers: &mut HeaderMap, name: &str, port: u16) -> Vec<String> {
        let mut sent = Vec::new();
        for (key, header) in headers.iter_mut() {
            let Ok(given) = header.to_str() else { continue };
            let credentials = basic_credentials(given).filter(|_| key == AUTHORIZATION);
            let mut text = credentials.clone().unwrap_or(given.into());
            let count = sent.len();
            for Entry { placeholder, value, .. } in self.of(name, port) {
                if text.contains(placeholder) {
                    text = text.replace(placeholder, value);
                    sent.push(value.clone());
                }
            }
            if sent.len() == count {
                continue;
            }
            if credentials.is_some() {
                sent.push(STANDARD.encode(&text));
                text = format!("Basic {}", STANDARD.encode(text));
            }
            if let Ok(mut filled) = HeaderValue::try_from(text) {
                filled.set_sensitive(true);
                *header = filled;
            }
        }
        sent.sort();
        sent.dedup();
        sent
    }
}
