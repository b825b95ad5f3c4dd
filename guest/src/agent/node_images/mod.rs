//! Runs in each node, as the kubelet's image service. Unless a pod's policy is `Always`, the kubelet
//! asks whether the node has its image, and runs what is there. Before containerd answers that, the
//! node pulls the engine's image of that name, if it was built, loaded or tagged here.

mod cri;
mod http2;
mod relay;

use std::convert::Infallible;
use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, bail};
use slipway_guest::boot::ADDRESS_FOR_NODES;
use slipway_guest::images::{ENGINE_HEADER, PORT, TOKEN_HEADER};

use crate::images::Reference;

const RUNTIME_SOCKET: &str = "/run/containerd/containerd.sock";
const HOSTS_DIRECTORY: &str = "/etc/containerd/certs.d";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// The token for the guest's registry, if containerd asks that for the engine's images of `registry`.
fn token_for(hosts_directory: &Path, registry: &str) -> Option<String> {
    let mut places = [registry, "_default"].into_iter().map(|name| hosts_directory.join(name));
    let hosts = fs::read_to_string(places.find(|place| place.exists())?.join("hosts.toml")).ok()?;
    let headers = hosts.lines().find(|line| line.contains(ENGINE_HEADER))?;
    let (_, rest) = headers.split_once(&format!("{TOKEN_HEADER} = \""))?;
    Some(rest.split_once('"')?.0.into())
}

/// Asked with no next registry, the guest finds only the images that come first.
fn comes_from_the_engine(image: &Reference, token: &str) -> Result<bool> {
    let Reference { registry, repository, tag } = image;
    let mut guest = TcpStream::connect_timeout(&(ADDRESS_FOR_NODES, PORT).into(), CONNECT_TIMEOUT)?;
    let request = format!(
        "HEAD /v2/{repository}/manifests/{tag}?ns={registry} HTTP/1.1\r\n\
         Host: {ADDRESS_FOR_NODES}:{PORT}\r\nConnection: close\r\n\
         {TOKEN_HEADER}: {token}\r\n{ENGINE_HEADER}: 1\r\n\r\n"
    );
    guest.write_all(request.as_bytes())?;
    let mut status = String::new();
    BufReader::new(guest).read_line(&mut status)?;
    match status.split(' ').nth(1) {
        Some("200") => Ok(true),
        Some("404") => Ok(false),
        _ => bail!("it has answered {status:?}; see `journalctl -u slipway-images` in the guest"),
    }
}

fn refresh(name: &str) -> Result<()> {
    let Some(image) = Reference::parse(name) else { return Ok(()) };
    let Some(token) = token_for(Path::new(HOSTS_DIRECTORY), &image.registry) else { return Ok(()) };
    match comes_from_the_engine(&image, &token) {
        Ok(true) => {
            let runtime = UnixStream::connect(RUNTIME_SOCKET).context("cannot reach containerd")?;
            cri::pull(&runtime, &image.to_string())?;
            eprintln!("{image} is up to date with the engine");
        }
        Ok(false) => {}
        // The control plane must start even if the guest's registry is out of reach.
        Err(error) => eprintln!("cannot ask the guest for {image}: {error:#}"),
    }
    Ok(())
}

/// Standard input is the listening socket, from the node's systemd.
pub fn run() -> Result<Infallible> {
    let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    listener.set_nonblocking(false)?;
    loop {
        let kubelet = listener.accept()?.0;
        match UnixStream::connect(RUNTIME_SOCKET) {
            Ok(runtime) => {
                thread::Builder::new().spawn(move || relay::join(kubelet, runtime, refresh))?;
            }
            Err(error) => eprintln!("cannot connect to {RUNTIME_SOCKET}: {error}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_guest_is_asked_only_where_containerd_would_ask_it() {
        let directory = tempfile::tempdir().unwrap();
        assert_eq!(token_for(directory.path(), "docker.io"), None);
        for (registry, hosts) in [
            ("_default", "header = { Cookie = \"secret\", x-slipway-engine = \"1\" }"),
            ("cached.test", "header = { Cookie = \"secret\", x-slipway-cache = \"1\" }"),
            ("localhost:5001", "[host.\"http://192.168.211.3:5001\"]"),
        ] {
            fs::create_dir(directory.path().join(registry)).unwrap();
            fs::write(directory.path().join(registry).join("hosts.toml"), hosts).unwrap();
        }
        assert_eq!(token_for(directory.path(), "docker.io").unwrap(), "secret");
        assert_eq!(token_for(directory.path(), "cached.test"), None);
        assert_eq!(token_for(directory.path(), "localhost:5001"), None);
    }
}
