//! containerd, with nerdctl and BuildKit.

use slipway_guest::boot::EngineService;
use slipway_guest::images::Store;
use slipway_net::GATEWAY;

use super::{Engine, EngineFeatures, GuestFiles, Variables, registry};
use crate::store::{BUILDKIT_SOCKET, CONTAINERD_SOCKET, Machine, Record};

pub struct Containerd;

impl Engine for Containerd {
    fn features(&self) -> EngineFeatures {
        EngineFeatures { publishes_by_nat: true, needs_tools: true, ..EngineFeatures::default() }
    }

    fn client(&self) -> &'static str {
        "nerdctl"
    }

    fn packages(&self) -> &'static str {
        "containerd"
    }

    fn service(&self) -> EngineService {
        EngineService {
            unit: "containerd.service".into(),
            is_rootless: false,
            socket: "/run/containerd/containerd.sock".into(),
            storage: "/var/lib/containerd".into(),
            stop_script: None,
        }
    }

    fn units(&self) -> &'static str {
        "containerd.service buildkit.socket slipway-logs.timer"
    }

    fn image_store(&self, _: &Record) -> Store {
        Store::Containerd { namespace: "default".into() }
    }

    fn sockets(&self) -> Vec<(&'static str, String)> {
        vec![
            (CONTAINERD_SOCKET, self.service().socket),
            (BUILDKIT_SOCKET, "/run/buildkit/buildkitd.sock".into()),
        ]
    }

    fn host_variables(&self, machine: &Machine) -> (Variables, Vec<&'static str>) {
        let set = vec![
            ("CONTAINERD_ADDRESS", machine.socket(CONTAINERD_SOCKET).display().to_string()),
            ("CONTAINER_RUNTIME_ENDPOINT", machine.socket_url(CONTAINERD_SOCKET)),
            ("BUILDKIT_HOST", machine.socket_url(BUILDKIT_SOCKET)),
        ];
        (set, Vec::new())
    }

    fn configuration(&self, record: &Record) -> GuestFiles {
        let hosts = registry::containerd_hosts(&record.spec).into_iter();
        let mut files: Vec<_> = hosts
            .map(|(name, text)| (format!("etc/containerd/certs.d/{name}/hosts.toml"), text))
            .collect();
        files.extend([
            (
                "etc/nerdctl/nerdctl.toml".into(),
                format!("cni_path = \"/usr/lib/cni\"\nhost_gateway_ip = \"{GATEWAY}\"\n"),
            ),
            (
                "etc/crictl.yaml".into(),
                format!("runtime-endpoint: unix://{}\n", self.service().socket),
            ),
        ]);
        files
    }
}
