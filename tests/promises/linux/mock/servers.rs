//! An engine that runs clusters, each with one node that is Ready.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::{ServerConnection, StreamOwned};
use serde_json::{Value, json};
use slipway_tests::tls;

use super::{DEAD_NODE_FILE, FIRST_CLUSTER, Mock, hold_open};

pub const BOOT_ID: &str = "this-boot";

/// Responds with `document`, unless the request watches for changes. Returns whether it does.
pub fn serve(stream: impl Read + Write, document: &Value) -> Result<bool> {
    serve_by_path(stream, |_| document.clone())
}

fn serve_by_path(
    mut stream: impl Read + Write,
    document_at: impl Fn(&str) -> Value,
) -> Result<bool> {
    let mut request = BufReader::new(&mut stream);
    let lines = request.by_ref().lines().map_while(Result::ok);
    let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    // Closing with a body unread would reset the connection.
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    std::io::copy(&mut request.take(length.unwrap_or(0)), &mut std::io::sink())?;
    let head = head.concat();
    let follows = head.contains("/events") || head.contains("watch=1");
    let rest = match document_at(head.split(' ').nth(1).unwrap_or_default()).to_string() {
        _ if follows => "\r\n".into(),
        body => format!("Content-Length: {}\r\n\r\n{body}", body.len()),
    };
    stream.write_all(format!("HTTP/1.1 200 OK\r\nConnection: close\r\n{rest}").as_bytes())?;
    stream.flush()?;
    Ok(follows)
}

impl Mock {
    pub fn last_words_of_node(&self) -> Option<String> {
        fs::read_to_string(self.directory.join(DEAD_NODE_FILE)).ok()
    }

    pub fn be_the_engine(&self, host: &UnixStream) -> Result<()> {
        let node = |cluster: &str| {
            let is_dead = cluster == FIRST_CLUSTER && self.last_words_of_node().is_some();
            json!({
                "Id": cluster,
                "Names": [format!("/{cluster}-control-plane")],
                "Image": "node",
                "State": if is_dead { "exited" } else { "running" },
                "Labels": { "io.x-k8s.kind.cluster": cluster, "io.x-k8s.kind.role": "control-plane" },
                "Ports": [{ "IP": "127.0.0.1", "PrivatePort": 6443, "PublicPort": self.port, "Type": "tcp" }],
            })
        };
        let containers: Value =
            self.clusters.lock().expect("no panic").iter().map(|name| node(name)).collect();
        let document_at = |path: &str| match path.ends_with("-control-plane/json") {
            true => json!({
                "State": { "Running": true, "Pid": 1 },
                "Mounts": [{ "Type": "volume", "Source": "/volume", "Destination": "/var" }],
            }),
            false => containers.clone(),
        };
        if serve_by_path(host, document_at)? { hold_open(host) } else { Ok(()) }
    }

    pub fn be_the_api_server(&self, host: &UnixStream) -> Result<()> {
        let status = json!({ "nodeInfo": { "bootID": BOOT_ID }, "conditions": [{ "type": "Ready", "status": "True" }] });
        let stream = StreamOwned::new(ServerConnection::new(tls::server(&self.directory)?)?, host);
        let document_at = |path: &str| match path {
            "/api/v1/nodes" => json!({ "items": [{ "status": status }] }),
            _ => json!({ "items": [] }),
        };
        if serve_by_path(stream, document_at)? { hold_open(host) } else { Ok(()) }
    }

    pub fn kubeconfig(&self) -> Result<String> {
        let data = |name: &str| {
            fs::read(self.directory.join(name)).map(|bytes| BASE64_STANDARD.encode(bytes))
        };
        let server = format!("https://127.0.0.1:{}", self.port);
        let kubeconfig = json!({
            "clusters": [{ "cluster": { "server": server, "certificate-authority-data": data(tls::AUTHORITY)? } }],
            "users": [{ "user": { "client-certificate-data": data(tls::CERTIFICATE)?, "client-key-data": data(tls::KEY)? } }],
        });
        Ok(kubeconfig.to_string())
    }
}
