//! A machine's SSH keys. The host generates the guest's host key too, so that key is pinned from
//! the first connection.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use russh::keys::PrivateKey;
use russh::keys::ssh_key::LineEnding;
use russh::keys::ssh_key::private::Ed25519Keypair;
use sha2::{Digest, Sha256};

use super::Machine;
use crate::model::error::Failure;
use crate::platform::files;

pub struct Keys {
    pub user: PrivateKey,
    pub host: PrivateKey,
}

fn load_or_create(path: &Path) -> Result<PrivateKey> {
    if let Some(text) = files::read(path)? {
        return PrivateKey::from_openssh(text)
            .with_context(|| Failure::damaged(path, "delete it, and restart the machine"));
    }
    let mut seed = [0; 32];
    getrandom::fill(&mut seed).context("the host has no source of randomness")?;
    let key = PrivateKey::from(Ed25519Keypair::from_seed(&seed));
    files::replace(path, key.to_openssh(LineEnding::LF)?.as_bytes())?;
    Ok(key)
}

impl Keys {
    /// The files of the user key and the host key.
    pub const FILES: [&str; 2] = ["id_ed25519", "host_ed25519"];

    pub fn identity_file(machine: &Machine) -> PathBuf {
        machine.directory.join(Self::FILES[0])
    }

    pub fn host_key_file(machine: &Machine) -> PathBuf {
        machine.directory.join(Self::FILES[1])
    }

    pub fn known_hosts_file(machine: &Machine) -> PathBuf {
        machine.directory.join("known_hosts")
    }

    pub fn of(machine: &Machine) -> Result<Self> {
        let host = load_or_create(&Self::host_key_file(machine))?;
        Ok(Self { user: load_or_create(&Self::identity_file(machine))?, host })
    }

    /// A digest that is unique to this machine or fork.
    pub fn digest(&self) -> Result<[u8; 32]> {
        Ok(Sha256::digest(self.host.public_key().to_openssh()?).into())
    }

    pub fn machine_id(&self) -> Result<String> {
        Ok(hex::encode(&self.digest()?[..16]))
    }

    /// The token with which nodes fetch images from the guest. A fork's nodes keep the token of
    /// their snapshot.
    pub fn image_token(&self) -> Result<String> {
        let secret = self.user.key_data().ed25519().context("the SSH key is not Ed25519")?;
        Ok(slipway_images::sha256_of_bytes(&[b"images", &secret.private.as_ref()[..]].concat()))
    }

    /// Pins the host key for OpenSSH.
    pub fn write_known_hosts(&self, machine: &Machine) -> Result<()> {
        let line = format!("{} {}\n", machine.name(), self.host.public_key().to_openssh()?);
        files::replace(&Self::known_hosts_file(machine), line.as_bytes())
    }
}
