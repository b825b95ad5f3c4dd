//! Two certificate authorities (CAs). The user's CA is name-constrained to Slipway's domain. The
//! other signs certificates for the servers that get secrets, and only sandboxes trust it.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use rcgen::{
    BasicConstraints, CertificateParams, CidrSubnet, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, GeneralSubtree, IsCa, Issuer, KeyPair, KeyUsagePurpose,
    NameConstraints,
};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use slipway_net::DOMAIN;

use crate::config::isolation::Isolation;
use crate::config::{MachineSpec, certificates};
use crate::model::error::Failure;
use crate::platform::files;
use crate::platform::paths::Paths;

/// The directory is named after the format version.
const FORMAT: &str = "1";
const DAY: Duration = Duration::from_secs(86_400);
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Authority {
    /// The CA's common name, which is unique to this user and host.
    pub name: String,
    pub certificate_file: PathBuf,
    issuer: Issuer<'static, KeyPair>,
}

fn parameters(subject: (DnType, &str), days: u32) -> CertificateParams {
    let now =
        rcgen::date_time_ymd(1970, 1, 1) + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let mut parameters = CertificateParams::default();
    // A guest's clock may be behind.
    parameters.not_before = now - DAY;
    parameters.not_after = now + DAY * days;
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(subject.0, subject.1);
    parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    parameters
}

impl Authority {
    pub fn exists_in(directory: &Path) -> bool {
        directory.join(FORMAT).exists()
    }

    /// Opens the user's CA, and creates it on first use.
    pub fn open(directory: &Path) -> Result<Self> {
        // A name type without a constraint would be unrestricted, so all IP addresses are excluded.
        let addresses = [CidrSubnet::V4([0; 4], [0; 4]), CidrSubnet::V6([0; 16], [0; 16])];
        let constraints = NameConstraints {
            permitted_subtrees: vec![GeneralSubtree::DnsName(DOMAIN.into())],
            excluded_subtrees: addresses.map(GeneralSubtree::IpAddress).into(),
        };
        Self::load_or_create(directory, Some(constraints))
    }

    /// Opens or creates the CA for secrets, which is stored inside the user CA's `directory`.
    pub fn open_for_secrets(directory: &Path) -> Result<Self> {
        Self::load_or_create(&directory.join("sandboxes"), None)
    }

    fn load_or_create(directory: &Path, constraints: Option<NameConstraints>) -> Result<Self> {
        let directory = directory.join(FORMAT);
        files::create_private_directory(&directory)?;
        let lock = files::lock_within(&directory.join("lock"), LOCK_TIMEOUT)?;
        let _lock = lock.context("another process has locked the certificate authority")?;
        let [key_file, certificate_file] =
            ["key.pem", "certificate.pem"].map(|name| directory.join(name));
        let stored = files::read(&key_file)?;
        let key = match &stored {
            Some(pem) => KeyPair::from_pem(&String::from_utf8_lossy(pem)).with_context(|| {
                Failure::damaged(&key_file, "delete it, and run `slipway trust`")
            })?,
            None => KeyPair::generate()?,
        };
        let name =
            format!("Slipway {}", &slipway_images::sha256_of_bytes(key.public_key_raw())[..12]);
        let mut ca = parameters((DnType::CommonName, &name), 20 * 365);
        ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        ca.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        ca.name_constraints = constraints;
        if stored.is_none() || !certificate_file.exists() {
            files::replace(&certificate_file, ca.self_signed(&key)?.pem().as_bytes())?;
            files::replace(&key_file, key.serialize_pem().as_bytes())?;
        }
        Ok(Self { name, certificate_file, issuer: Issuer::new(ca, key) })
    }

    /// Issues a certificate for `host`, valid for a year, with a new key.
    pub fn certify(&self, host: &str) -> Result<(CertificateDer<'static>, PrivateKeyDer<'static>)> {
        let key = KeyPair::generate()?;
        let mut leaf = parameters((DnType::OrganizationName, "Slipway"), 365);
        leaf.subject_alt_names = CertificateParams::new([host.into()])?.subject_alt_names;
        leaf.use_authority_key_identifier_extension = true;
        Ok((
            leaf.signed_by(&key, &self.issuer)?.into(),
            PrivateKeyDer::Pkcs8(key.serialize_der().into()),
        ))
    }
}

/// Returns the additional CA certificates that the guest trusts, in PEM.
pub fn trusted_by_the_guest(
    paths: &Paths,
    spec: &MachineSpec,
    isolation: &Isolation,
) -> Result<String> {
    let mut files = spec.ca_certificates.clone();
    if !isolation.secrets.0.is_empty() {
        files.push(Authority::open_for_secrets(&paths.authority())?.certificate_file);
    }
    certificates::for_the_guest(&files)
}

#[cfg(test)]
mod tests {
    use rustls::client::WebPkiServerVerifier;
    use rustls::client::danger::ServerCertVerifier;
    use rustls::pki_types::UnixTime;
    use rustls::pki_types::pem::PemObject;

    use super::*;

    #[test]
    fn the_authority_lasts_and_is_believed_only_within_the_domain() {
        let directory = tempfile::tempdir().unwrap();
        let first = Authority::open(directory.path()).unwrap();
        let mut roots = rustls::RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(first.certificate_file).unwrap()).unwrap();
        let verifier = WebPkiServerVerifier::builder_with_provider(
            roots.into(),
            crate::platform::tls_provider(),
        );
        let verifier = verifier.build().unwrap();
        let later = Authority::open(directory.path()).unwrap();
        let is_believed = |host: &'static str| {
            let leaf = later.certify(host).unwrap().0;
            verifier
                .verify_server_cert(&leaf, &[], &host.try_into().unwrap(), &[], UnixTime::now())
                .is_ok()
        };
        assert_eq!(["slipway.localhost", "a_b.c.slipway.localhost"].map(is_believed), [true; 2]);
        assert_eq!(
            ["example.com", "notslipway.localhost", "127.0.0.1", "::1"].map(is_believed),
            [false; 4]
        );
    }
}
