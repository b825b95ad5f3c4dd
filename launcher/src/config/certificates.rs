//! Additional CA certificates, such as that of a corporate proxy.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::Result;
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::model::error::BadInput;
use crate::platform::host::IS_MAC;
use crate::platform::yaml;

const MAX_FILE_BYTES: u64 = 4 << 20;
/// Where administrators add CA certificates on Debian and Alpine, Fedora, Arch, and SUSE.
const OF_THE_HOST: [&str; 4] = [
    "/usr/local/share/ca-certificates",
    "/etc/pki/ca-trust/source/anchors",
    "/etc/ca-certificates/trust-source/anchors",
    "/etc/pki/trust/anchors",
];

/// Reads only the certificates, so that a private key in the same file stays on the host.
fn read(path: &Path) -> Result<Vec<Vec<u8>>, String> {
    let mut bytes = Vec::new();
    (File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)))
        .map_err(|error| error.to_string())?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err("it is larger than the limit of 4 MiB".into());
    }
    let text = yaml::decode(&bytes).unwrap_or_default();
    let lines: String = text.lines().flat_map(|line| [line.trim(), "\n"]).collect();
    let mut found: Vec<CertificateDer> = CertificateDer::pem_slice_iter(lines.as_bytes())
        .collect::<Result<_, _>>()
        .map_err(|error| format!("it is damaged: {error}"))?;
    if found.is_empty() {
        found.push(bytes.into());
    }
    let check =
        |der: CertificateDer| RootCertStore::empty().add(der.clone()).map(|()| der.to_vec());
    (found.into_iter().map(check).collect::<Result<_, _>>()).map_err(|_| {
        "it holds no certificate in PEM or DER; export it in one of those formats".into()
    })
}

/// Returns the certificates that `ca_certificates` names, in DER.
pub fn named(paths: &[PathBuf]) -> Result<Vec<Vec<u8>>> {
    let problem = |path: &Path, cause| format!("{}, of `ca_certificates`: {cause}", path.display());
    let files = paths.iter().map(|path| read(path).map_err(|cause| BadInput(problem(path, cause))));
    Ok(files.collect::<Result<Vec<_>, _>>()?.concat())
}

fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Returns every CA certificate that macOS trusts, because it does not say which ones were added.
fn of_the_keychains() -> Vec<Vec<u8>> {
    if !IS_MAC {
        return Vec::new();
    }
    rustls_native_certs::load_native_certs().certs.into_iter().map(|der| der.to_vec()).collect()
}

/// Returns the certificates in `paths` and those that were added to the host, in PEM.
pub fn for_the_guest(paths: &[PathBuf]) -> Result<String> {
    let added = OF_THE_HOST.iter().flat_map(|directory| entries(directory.as_ref()));
    let added = added.flat_map(|path| entries(&path).chain([path]));
    let added = added.chain(std::env::var_os("SSL_CERT_FILE").map(PathBuf::from));
    let added = added.flat_map(|path| read(&path)).flatten().chain(of_the_keychains());
    let mut text = String::new();
    // The host's certificates are sorted, because their order varies and the text is part of a
    // sandbox's key.
    for der in named(paths)?.into_iter().chain(BTreeSet::from_iter(added)) {
        text += &pem_rfc7468::encode_string("CERTIFICATE", pem_rfc7468::LineEnding::LF, &der)?;
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_guest_gets_a_files_certificate_without_its_key() {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("both.pem");
        let make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=own -keyout /dev/stdout";
        let both =
            std::process::Command::new("openssl").args(make.split(' ')).output().unwrap().stdout;
        let both = String::from_utf8(both).unwrap();
        let certificate = &both[both.find("-----BEGIN CERTIFICATE").unwrap()..];
        let given = |size: u64| {
            fs::write(&file, both.clone() + &"\n".repeat(size as usize - both.len())).unwrap();
            for_the_guest(std::slice::from_ref(&file))
        };
        let text = given(MAX_FILE_BYTES).unwrap();
        assert!(
            text.starts_with(certificate) && both.contains("KEY") && !text.contains("PRIVATE KEY")
        );
        assert!(given(MAX_FILE_BYTES + 1).unwrap_err().to_string().contains("limit of 4 MiB"));
    }
}
