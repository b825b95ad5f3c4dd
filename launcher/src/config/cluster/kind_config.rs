//! A kind configuration. Slipway fills in only the values that kind would choose for the guest
//! instead of the host.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use serde_json::{Value, json};
use socket2::Socket;

use super::containerd_patches;
use super::topology::Topology;
use crate::config::values::{ImageName, Name};
use crate::model::error::{BadInput, bad_input};
use crate::model::json::elements;
use crate::model::ports::Protocol;
use crate::platform::sockets::bind;
use crate::platform::yaml;

const CONTAINERD_PATCHES: &str = "containerdConfigPatches";
const CONTAINERD_JSON_PATCHES: &str = "containerdConfigPatchesJSON6902";
const KUBEADM_PATCHES: &str = "kubeadmConfigPatches";

#[derive(Clone, Debug)]
pub struct KindConfig(Value);

/// Expands YAML's `<<` merge keys, which kind would not recognise in JSON.
fn apply_merge_keys(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(apply_merge_keys),
        Value::Object(map) => {
            map.values_mut().for_each(apply_merge_keys);
            let sources = match map.shift_remove("<<") {
                Some(Value::Array(sources)) => sources,
                source => source.into_iter().collect(),
            };
            for (key, value) in sources.iter().filter_map(Value::as_object).flatten() {
                map.entry(key).or_insert_with(|| value.clone());
            }
        }
        _ => {}
    }
}

/// kind reads YAML 1.1, in which `y`, `yes` and `on` are true.
fn is_true(value: &Value) -> bool {
    let word = value.as_str().unwrap_or_default().to_lowercase();
    *value == true || ["y", "yes", "on"].contains(&word.as_str())
}

fn items_mut<'a>(
    section: &'a mut Value,
    key: &str,
) -> impl Iterator<Item = &'a mut Value> + use<'a> {
    section.get_mut(key).and_then(Value::as_array_mut).into_iter().flatten()
}

impl KindConfig {
    pub fn read(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else {
            return Self::new(json!({ "kind": "Cluster", "apiVersion": "kind.x-k8s.io/v1alpha4" }));
        };
        let value = yaml::read_file(path)?.unwrap_or_default();
        Self::new(value)
            .map_err(|problem| BadInput(format!("{}: {problem}", path.display())).into())
    }

    /// Validates the parts that Slipway reads. kind validates the rest.
    fn new(mut value: Value) -> Result<Self> {
        apply_merge_keys(&mut value);
        let is_list_of_maps = |list: &Value| {
            list.is_null()
                || list.as_array().is_some_and(|items| items.iter().all(Value::is_object))
        };
        if value["kind"] != "Cluster" || !value["apiVersion"].is_string() {
            bad_input!(
                "this is not a kind configuration, which has `kind: Cluster` and `apiVersion: \
                 kind.x-k8s.io/v1alpha4`"
            );
        }
        if !(value["networking"].is_null() || value["networking"].is_object()) {
            bad_input!("`networking` must be a section of keys");
        }
        if !is_list_of_maps(&value["nodes"]) {
            bad_input!("`nodes` must be a list of entries such as `- role: worker`");
        }
        if elements(&value["nodes"]).is_empty() {
            value["nodes"] = json!([{ "role": "control-plane" }]);
        }
        for node in elements(&value["nodes"]) {
            for key in ["extraPortMappings", "extraMounts"] {
                if !is_list_of_maps(&node[key]) {
                    bad_input!("`{key}` must be a list of sections, each starting with `- `");
                }
            }
            node["image"].as_str().map(str::parse::<ImageName>).transpose().map_err(BadInput)?;
        }
        value["name"].as_str().map(str::parse::<Name>).transpose().map_err(BadInput)?;
        for key in [CONTAINERD_PATCHES, KUBEADM_PATCHES] {
            if !(value[key].is_null() || value[key].is_array()) {
                bad_input!("`{key}` must be a list of patches, each starting with `- |`");
            }
        }
        // Invalid mirrors are reported now, rather than after the machine has started.
        Self(value.clone()).take_mirrors()?;
        Ok(Self(value))
    }

    pub fn has_containerd_patches(&self) -> bool {
        [CONTAINERD_PATCHES, CONTAINERD_JSON_PATCHES]
            .iter()
            .any(|key| !elements(&self.0[key]).is_empty())
    }

    /// Returns each registry's `hosts.toml`, which the nodes then need.
    pub fn take_mirrors(&mut self) -> Result<BTreeMap<String, String>> {
        // JSON patches are not interpreted here, and containerd refuses `mirrors` together with
        // `config_path`.
        if self.0[CONTAINERD_JSON_PATCHES].to_string().contains("mirrors") {
            return Ok(BTreeMap::new());
        }
        let mut patches = elements(&self.0[CONTAINERD_PATCHES]).to_vec();
        let hosts = containerd_patches::take_mirrors(&mut patches)
            .map_err(|problem| BadInput(format!("in `{CONTAINERD_PATCHES}`: {problem}")))?;
        self.0[CONTAINERD_PATCHES] = patches.into();
        Ok(hosts)
    }

    /// Raises kubeadm's and the kubelet's timeouts, for an emulated guest whose clock is not slowed
    /// enough. The file's own patches still take precedence.
    pub fn raise_time_limits(&mut self) {
        let long = "30m";
        let of = |version: &str| format!("kubeadm.k8s.io/{version}");
        let timeouts = json!({
            "controlPlaneComponentHealthCheck": long, "discovery": long, "etcdAPICall": long,
            "kubeletHealthCheck": long, "kubernetesAPICall": long, "tlsBootstrap": long,
        });
        let ours = [
            json!({"apiVersion": of("v1beta3"), "kind": "ClusterConfiguration", "apiServer": {"timeoutForControlPlane": long}}),
            json!({"apiVersion": of("v1beta3"), "kind": "JoinConfiguration", "discovery": {"timeout": long}}),
            json!({"apiVersion": of("v1beta4"), "kind": "InitConfiguration", "timeouts": timeouts}),
            json!({"apiVersion": of("v1beta4"), "kind": "JoinConfiguration", "timeouts": timeouts}),
            json!({"kind": "KubeletConfiguration", "runtimeRequestTimeout": long}),
        ];
        let ours = ours.map(|patch| Value::from(patch.to_string()));
        self.0[KUBEADM_PATCHES] = [&ours, elements(&self.0[KUBEADM_PATCHES])].concat().into();
    }

    pub fn name(&self) -> Option<Name> {
        self.0["name"].as_str()?.parse().ok()
    }

    pub fn topology(&self) -> Topology {
        Topology::of(elements(&self.0["nodes"]).iter().map(|node| node["role"].as_str()))
    }

    /// For each node, the image that the configuration names.
    pub fn images(&self) -> impl Iterator<Item = Option<&str>> {
        elements(&self.0["nodes"]).iter().map(|node| node["image"].as_str())
    }

    pub fn forget_images(&mut self) {
        for node in items_mut(&mut self.0, "nodes").filter_map(Value::as_object_mut) {
            node.shift_remove("image");
        }
    }

    pub fn fill_images(&mut self, image: &str) {
        for node in items_mut(&mut self.0, "nodes").filter(|node| node["image"].is_null()) {
            node["image"] = image.into();
        }
    }

    /// The source of each of the nodes' mounts, and whether that is read-only.
    pub fn mounts(&self) -> impl Iterator<Item = (&Path, bool)> {
        self.extra_mounts().filter_map(|mount| {
            Some((Path::new(mount["hostPath"].as_str()?), is_true(&mount["readOnly"])))
        })
    }

    /// The source of each mount that holds `directory` of a node.
    pub fn sources_of(&self, directory: &Path) -> impl Iterator<Item = &Path> {
        self.extra_mounts().filter_map(move |mount| {
            let holds_it = directory.starts_with(mount["containerPath"].as_str()?);
            holds_it.then_some(Path::new(mount["hostPath"].as_str()?))
        })
    }

    fn extra_mounts(&self) -> impl Iterator<Item = &Value> {
        elements(&self.0["nodes"]).iter().flat_map(|node| elements(&node["extraMounts"]))
    }

    /// Replaces the source of each mount with the result of `map`.
    pub fn map_mounts(
        &mut self,
        mut map: impl FnMut(&Path, bool) -> Result<PathBuf>,
    ) -> Result<()> {
        for mount in items_mut(&mut self.0, "nodes").flat_map(|node| items_mut(node, "extraMounts"))
        {
            if let Some(path) = mount["hostPath"].as_str() {
                let mapped = map(Path::new(path), is_true(&mount["readOnly"]))?;
                mount["hostPath"] = mapped.to_string_lossy().into();
            }
        }
        Ok(())
    }

    /// Whether the configuration chooses programs that the nodes run. Nodes are privileged
    /// containers.
    pub fn chooses_programs(&self) -> bool {
        let sections =
            elements(&self.0["nodes"]).iter().chain([&self.0]).filter_map(Value::as_object);
        sections
            .flat_map(|section| section.keys())
            .any(|key| key == "image" || key.contains("Patches"))
    }

    pub fn has_default_network(&self) -> bool {
        !is_true(&self.0["networking"]["disableDefaultCNI"])
    }

    /// Checks that each fixed port is free on the host, and picks the other ports. A port that kind
    /// picked would be free in the guest, but perhaps not on the host.
    pub fn settle_ports(&mut self) -> Result<()> {
        let (loopback, everywhere): (IpAddr, IpAddr) =
            match self.0["networking"]["ipFamily"].as_str() {
                Some("ipv6") => (Ipv6Addr::LOCALHOST.into(), Ipv6Addr::UNSPECIFIED.into()),
                _ => (Ipv4Addr::LOCALHOST.into(), Ipv4Addr::UNSPECIFIED.into()),
            };
        let address = |given: &Value, usual| {
            given.as_str().and_then(|text| text.parse().ok()).unwrap_or(usual)
        };
        let networking = &mut self.0["networking"];
        let ip = address(&networking["apiServerAddress"], loopback);
        let mut held = vec![hold(ip, networking, "apiServerPort", Protocol::Tcp)?];
        for mapping in
            items_mut(&mut self.0, "nodes").flat_map(|node| items_mut(node, "extraPortMappings"))
        {
            let protocol = mapping["protocol"].as_str().unwrap_or("tcp").parse();
            let protocol = protocol
                .map_err(|problem| BadInput(format!("in `extraPortMappings`: {problem}")))?;
            held.push(hold(
                address(&mapping["listenAddress"], everywhere),
                mapping,
                "hostPort",
                protocol,
            )?);
        }
        Ok(())
    }

    /// The host ports that `extraPortMappings` name.
    pub fn host_ports(&self) -> Vec<u16> {
        let nodes = elements(&self.0["nodes"]).iter();
        let mappings = nodes.flat_map(|node| elements(&node["extraPortMappings"]));
        mappings.filter_map(|mapping| mapping["hostPort"].as_u64()?.try_into().ok()).collect()
    }

    pub fn text(&self) -> String {
        self.0.to_string()
    }
}

/// Binds the port at `key` in `section`. If there is none, picks one and stores it there.
fn hold(ip: IpAddr, section: &mut Value, key: &str, protocol: Protocol) -> Result<Socket> {
    let bind = |port: u16| {
        let address = SocketAddr::new(ip, port);
        bind(address, protocol).map_err(|cause| {
            anyhow!(
                cause.into_failure(&format!("the host cannot listen at {address}, for `{key}`"))
            )
        })
    };
    let given = &section[key];
    if !given.is_null() && *given != 0 && *given != -1 {
        let port = given.as_u64().and_then(|port| u16::try_from(port).ok());
        let port = port
            .ok_or_else(|| BadInput(format!("`{key}` is {given}; write a number up to 65535")))?;
        return bind(port);
    }
    // The port is below the ephemeral range, so that it is likely to be free after a restart too.
    let first = 20_000 + (getrandom::u32()? % 10_000) as u16;
    let socket =
        (first + 1..first + 1000).fold(bind(first), |found, port| found.or_else(|_| bind(port)))?;
    section[key] =
        socket.local_addr()?.as_socket().context("the socket has no port")?.port().into();
    Ok(socket)
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, UdpSocket};

    use super::*;

    fn config(body: &str) -> Result<KindConfig> {
        let text = format!("kind: Cluster\napiVersion: v\n{body}");
        KindConfig::new(yaml::parse(text.as_bytes(), 1000).unwrap().unwrap())
    }

    fn complaint(body: &str) -> String {
        config(body).and_then(|mut config| config.settle_ports()).unwrap_err().to_string()
    }

    #[test]
    fn only_ports_and_missing_images_are_added() {
        let body = "future: {key: 'no'}\nnodes: [{image: own, extraPortMappings: [{containerPort: 1}]}, {role: worker}]";
        let mut sent = config(body).unwrap();
        sent.settle_ports().unwrap();
        sent.fill_images("usual");
        let mut expected = config(body).unwrap().0;
        let picked = [
            &sent.0["networking"]["apiServerPort"],
            &sent.0["nodes"][0]["extraPortMappings"][0]["hostPort"],
        ];
        assert!(
            picked[0] != picked[1]
                && picked.iter().all(|port| (20_000..31_000).contains(&port.as_u64().unwrap()))
        );
        expected["networking"]["apiServerPort"] = picked[0].clone();
        expected["nodes"][0]["extraPortMappings"][0]["hostPort"] = picked[1].clone();
        expected["nodes"][1]["image"] = "usual".into();
        assert_eq!(sent.0, expected);
    }

    #[test]
    fn merge_keys_are_applied() {
        let merged =
            config("nodes: [&one {role: control-plane, image: own}, {<<: *one, role: worker}]")
                .unwrap();
        assert_eq!(merged.0["nodes"][1], json!({"role": "worker", "image": "own"}));
    }

    #[test]
    fn what_the_host_cannot_give_is_named() {
        let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
        let udp = UdpSocket::bind("127.0.0.1:0").unwrap();
        let tcp_port = tcp.local_addr().unwrap().port();
        let udp_port = udp.local_addr().unwrap().port();
        let mapping = |keys: &str| format!("nodes: [{{extraPortMappings: [{{{keys}}}]}}]");
        for (body, words) in [
            (
                format!("networking: {{apiServerPort: {tcp_port}}}"),
                "for `apiServerPort`: another program",
            ),
            (
                mapping(&format!("hostPort: {udp_port}, protocol: UDP")),
                "for `hostPort`: another program",
            ),
            (mapping("listenAddress: 203.0.113.77"), "no such address"),
            (mapping("hostPort: 70000"), "up to 65535"),
            (mapping("protocol: SCTP"), "The choices are tcp, udp"),
            ("nodes: [{extraMounts: {hostPath: x}}]".into(), "`extraMounts` must be a list"),
            (
                "containerdConfigPatches: ['[x']".into(),
                "in `containerdConfigPatches`: TOML parse error",
            ),
            ("name: a.b".into(), "not a valid name"),
        ] {
            assert!(complaint(&body).contains(words), "{body}: {}", complaint(&body));
        }
    }

    #[test]
    fn too_little_memory_is_named() {
        let topology = config("nodes: [{}, {}, {}, {role: worker}]").unwrap().topology();
        assert!(topology.check_fits(2 << 30).unwrap_err().to_string().contains("--memory 3GiB"));
        assert!(topology.check_fits(3 << 30).is_ok());
    }

    #[test]
    fn the_networks_keys_are_read_as_kind_reads_them() {
        let has_network = |body| config(body).unwrap().has_default_network();
        assert_eq!(["", "networking: {disableDefaultCNI: Yes}"].map(has_network), [true, false]);
        config("networking: {apiServerPort: -1}").unwrap().settle_ports().unwrap();

        // A host may have no IPv6, and then the error names the address too.
        let taken = TcpListener::bind("[::1]:0")
            .and_then(|listener| Ok((listener.local_addr()?.port(), listener)));
        let port = taken.as_ref().map_or(6443, |(port, _)| *port);
        assert!(
            complaint(&format!("networking: {{ipFamily: ipv6, apiServerPort: {port}}}"))
                .contains("[::1]:")
        );
    }

    #[test]
    fn the_files_own_patches_follow_those_that_raise_time_limits() {
        let mut config = config("kubeadmConfigPatches: [own]").unwrap();
        config.raise_time_limits();
        let patches = elements(&config.0[KUBEADM_PATCHES]);
        assert!(patches[0].to_string().contains("30m") && patches[patches.len() - 1] == "own");
    }
}
