//! A suite's package index, traced to Debian's signature.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::lock::Suite;
use crate::{digest, fetch};

/// One paragraph of a control file, with continuation lines joined.
pub(super) type Stanza = BTreeMap<String, String>;

pub(super) struct Index {
    pub packages: BTreeMap<String, Stanza>,
}

pub(super) fn field<'a>(stanza: &'a Stanza, name: &str) -> &'a str {
    stanza.get(name).map_or("", String::as_str)
}

fn parse_stanza(text: &str) -> Stanza {
    let mut stanza = Stanza::new();
    let mut current = "";
    for line in text.lines() {
        if line.starts_with([' ', '\t']) {
            stanza.entry(current.into()).or_default().push_str(&format!("\n{}", line.trim()));
        } else if let Some((name, value)) = line.split_once(':') {
            current = name;
            stanza.insert(name.into(), value.trim().into());
        }
    }
    stanza
}

pub(super) fn compare_versions(one: &Stanza, other: &Stanza) -> Ordering {
    deb_version::compare_versions(field(one, "Version"), field(other, "Version"))
}

impl Index {
    /// If a package is listed in several versions, the newest is kept.
    pub fn parse(text: &str) -> Self {
        let mut packages = BTreeMap::new();
        for stanza in text.split("\n\n").map(parse_stanza) {
            let name = field(&stanza, "Package").to_owned();
            if packages.get(&name).is_none_or(|known| compare_versions(&stanza, known).is_gt()) {
                packages.insert(name, stanza);
            }
        }
        Self { packages }
    }

    pub fn fetch(
        mirror: &str,
        suite: &str,
        components: &[String],
        architecture: &str,
        keyring: &Path,
    ) -> Result<(Self, Suite)> {
        let signed = get(&format!("{mirror}/dists/{suite}/InRelease"))?;
        let release = parse_stanza(&verified_text(&signed, keyring)?);
        ensure!(field(&release, "Codename") == suite, "the mirror gave another suite for {suite}");

        let mut text = String::new();
        for component in components {
            let path = format!("{component}/binary-{architecture}/Packages.xz");
            let packed = get(&format!("{mirror}/dists/{suite}/{path}"))?;
            let actual = digest::of_bytes(&packed);
            let is_listed = field(&release, "SHA256").lines().any(|line| {
                matches!(line.split_whitespace().collect::<Vec<_>>()[..],
                    [hash, _, name] if hash == actual && name == path)
            });
            ensure!(is_listed, "{suite}'s {path} does not match its signed InRelease");
            liblzma::read::XzDecoder::new(packed.as_slice()).read_to_string(&mut text)?;
        }

        let date = field(&release, "Date");
        let snapshot =
            end_of_day(date).with_context(|| format!("cannot read the date {date:?}"))?;
        Ok((Self::parse(&text), Suite { in_release_sha256: digest::of_bytes(&signed), snapshot }))
    }
}

fn get(url: &str) -> Result<Vec<u8>> {
    let response =
        fetch::http_client(&[]).get(url).call().with_context(|| format!("cannot get {url}"));
    Ok(response?.body_mut().with_config().limit(1 << 27).read_to_vec()?)
}

/// The signed part of `signed`, if a key of `keyring` has signed it.
fn verified_text(signed: &[u8], keyring: &Path) -> Result<String> {
    let mut file = tempfile::NamedTempFile::new()?;
    file.write_all(signed)?;
    let output = Command::new("gpgv")
        .args(["--status-fd", "2", "--output", "-", "--keyring"])
        .args([keyring, file.path()])
        .output()
        .context("cannot run gpgv, which checks Debian's signature; install it")?;
    // gpgv fails if any one signature is by an unknown key, and Debian signs with several.
    let status = String::from_utf8_lossy(&output.stderr);
    let has =
        |word: &str| status.lines().any(|line| line.starts_with(&format!("[GNUPG:] {word} ")));
    ensure!(has("GOODSIG") && !has("BADSIG"), "InRelease has no good signature:\n{status}");
    Ok(String::from_utf8(output.stdout)?)
}

/// Turns `Sat, 21 Nov 2026 09:15:44 UTC` into the snapshot archive's `20261121T235959Z`.
fn end_of_day(date: &str) -> Option<String> {
    let [_, day, month, year, ..] = date.split_whitespace().collect::<Vec<_>>()[..] else {
        return None;
    };
    let month = "JanFebMarAprMayJunJulAugSepOctNovDec".find(month)? / 3 + 1;
    Some(format!("{year}{month:02}{day:0>2}T235959Z"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn release_dates_become_snapshot_names() {
        assert_eq!(super::end_of_day("Sat, 7 Nov 2026 09:15:44 UTC").unwrap(), "20261107T235959Z");
        assert_eq!(super::end_of_day("yesterday"), None);
    }
}
