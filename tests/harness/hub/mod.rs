//! A mock for Docker's hub: Debian's registry under a host name, with TLS and a token service.
//! It has kind's node image, kind's load balancer, and BusyBox.

mod kind_node;
mod storage;
mod tokens;

use std::fs::{self, File};
use std::net::TcpStream;
use std::process::Child;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use slipway_images::debian::Lock;

pub use self::kind_node::BALANCER_TAG;
pub use self::tokens::Access;
use self::tokens::Tokens;
use crate::{Kit, Run, Sandbox, free_port, tls};

/// The one name that its name server knows. So no guest of these tests finds the real hub.
pub const HOST: &str = "registry.test";
/// The host's loopback, as a guest sees it.
pub const ADDRESS: &str = "192.168.211.1";

pub struct Hub {
    /// With its port.
    pub name: String,
    /// In the form of Slipway's own choice: with a tag and a digest.
    pub node_image: String,
    pub tokens: Tokens,
    name_server: String,
    registry: Child,
}

impl Hub {
    /// Builds the images unless the cache has them.
    pub fn open(kit: &Kit, home: &Sandbox) -> Result<Self> {
        let (root, node_image) = kind_node::publish(kit)?;
        kit.add_kubectl()?;
        kit.add_program(&Lock::built_in()?, "docker-registry", "docker-registry")?;
        tls::certify(home, &format!("DNS:{HOST}"));
        let tokens = Tokens::serve(home)?;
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
        let hub = Self {
            name: format!("{HOST}:{port}"),
            node_image,
            tokens,
            name_server: crate::name_server::serve(&[(HOST, ADDRESS)])?.0.to_string(),
            registry: serve.stdout(log.try_clone()?).stderr(log).spawn()?,
        };
        home.eventually("the registry listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        Ok(hub)
    }

    /// What leads a machine here in place of Docker's hub.
    pub fn settings(&self) -> Value {
        json!({
            "dns": [self.name_server],
            "ca_certificates": tls::AUTHORITY,
            "registry_mirrors": { "docker.io": format!("https://{}", self.name) },
        })
    }

    /// Writes those settings, and a lock file in which the default node image has this one's digest.
    pub fn configure(&self, home: &Sandbox) -> Result<()> {
        home.configure("", self.settings());
        home.words("slipway lock --kubernetes").text();
        let lock = fs::read_to_string(home.path("slipway.lock"))?;
        let published = lock.split('"').find(|text| text.starts_with("docker.io/kindest/node:"));
        let lock = lock.replace(published.context("no node image is locked")?, &self.node_image);
        Ok(fs::write(home.path("slipway.lock"), lock)?)
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        let _ = self.registry.kill().and_then(|()| self.registry.wait());
    }
}
