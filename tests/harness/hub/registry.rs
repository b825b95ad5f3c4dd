//! Debian's registry under a host name, with TLS and a token service, like Docker Hub.

use std::fs::{self, File};
use std::net::TcpStream;
use std::path::Path;
use std::process::Child;

use anyhow::Result;
use serde_json::{Value, json};
use slipway_images::debian::Lock;

use super::tokens::Tokens;
use crate::{Kit, Sandbox, free_port, tls};

/// The only name that the test's DNS server resolves, so no guest can find the real Docker Hub.
pub const HOST: &str = "registry.test";
/// The host's loopback, as a guest sees it.
pub const ADDRESS: &str = "192.168.211.1";

pub struct Registry {
    /// The registry's `HOST:PORT`.
    pub name: String,
    pub tokens: Tokens,
    name_server: String,
    server: Child,
}

impl Registry {
    /// Serves the images in `root`.
    pub(super) fn serve(
        kit: &Kit,
        home: &Sandbox,
        root: &Path,
        repositories: &[&str],
    ) -> Result<Self> {
        kit.add_program(&Lock::built_in()?, "docker-registry", "docker-registry")?;
        tls::certify(home, &format!("DNS:{HOST}"));
        let tokens = Tokens::serve(home, repositories)?;
        let port = free_port();
        let settings = json!({
            "version": "0.1",
            "storage": {
                "filesystem": { "rootdirectory": root },
                "maintenance": { "readonly": { "enabled": true }, "uploadpurging": { "enabled": false } },
            },
            "http": { "addr": format!("127.0.0.1:{port}"), "tls": { "certificate": tls::CERTIFICATE, "key": tls::KEY } },
            "auth": { "token": tokens.settings() },
        });
        fs::write(home.path("registry.json"), settings.to_string())?;
        let log = File::create(home.path("registry.log"))?;
        let mut serve = home.words("docker-registry serve registry.json");
        let registry = Self {
            name: format!("{HOST}:{port}"),
            tokens,
            name_server: crate::name_server::serve(&[(HOST, ADDRESS)])?.0.to_string(),
            server: serve.stdout(log.try_clone()?).stderr(log).spawn()?,
        };
        home.eventually("the registry listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        Ok(registry)
    }

    /// The settings that make a machine pull from this registry instead of Docker Hub.
    pub fn settings(&self) -> Value {
        json!({
            "dns": [self.name_server],
            "ca_certificates": tls::AUTHORITY,
            "registry_mirrors": { "docker.io": format!("https://{}", self.name) },
        })
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.server.kill().and_then(|()| self.server.wait());
    }
}
