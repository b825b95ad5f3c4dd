//! Runs the five scenarios in which kind fails on its host, and prints a table.

use std::io::{BufRead, BufReader};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::process::{ExitCode, Stdio};
use std::time::Instant;

use anyhow::{Result, ensure};
use slipway_tests::hub::Hub;
use slipway_tests::{Kit, Options, Run, Sandbox, cluster, has_hardware_kvm};

/// Names a directory with a kind configuration `NAME.yaml` for each scenario, in place of ours.
const FILES_VARIABLE: &str = "SLIPWAY_TEST_KIND_FILES";

struct Scenario {
    name: &'static str,
    engine: &'static str,
    control_planes: usize,
    workers: usize,
    /// For the first node, in YAML's flow style.
    node_keys: &'static str,
    cluster_keys: &'static str,
    node_port: Option<u16>,
    /// What this scenario needs beyond a working cluster.
    check: fn(&Sandbox),
}

const PLAIN: Scenario = Scenario {
    name: "",
    engine: "podman-rootless",
    control_planes: 1,
    workers: 0,
    node_keys: "",
    cluster_keys: "",
    node_port: None,
    check: |_| {},
};

const SCENARIOS: [Scenario; 6] = [
    Scenario { name: "zfs-rootless", check: has_native_overlay_on_ext4, ..PLAIN },
    Scenario {
        name: "alpine",
        engine: "docker",
        node_keys: "extraPortMappings: [{containerPort: 30080, hostPort: 30070, listenAddress: 0.0.0.0, protocol: TCP}]",
        node_port: Some(30080),
        check: |home| {
            home.eventually("the port answers", || {
                cluster::fetch(home, "http://127.0.0.1:30070") == "web-0"
            })
        },
        ..PLAIN
    },
    Scenario { name: "rootless-workers", workers: 2, ..PLAIN },
    Scenario {
        name: "podman-ha",
        engine: "podman",
        control_planes: 2,
        workers: 2,
        check: comes_back_after_a_restart,
        ..PLAIN
    },
    Scenario { name: "podman-ha-rootless", control_planes: 2, workers: 2, ..PLAIN },
    Scenario {
        name: "six-nodes",
        engine: "podman",
        control_planes: 3,
        workers: 3,
        cluster_keys: "kubeadmConfigPatchesJSON6902:\n- {group: kubeadm.k8s.io, version: v1beta3, kind: ClusterConfiguration, \
            patch: '[{op: add, path: /apiServer/certSANs/-, value: cluster.example.test}]'}\n\
            networking: {apiServerPort: 6443}",
        check: has_its_port_and_name,
        ..PLAIN
    },
];

fn has_native_overlay_on_ext4(home: &Sandbox) {
    let status = home.command(&["docker", "info", "--format", "{{.DriverStatus}}"]).text();
    assert!(
        status.contains("Backing Filesystem extfs") && status.contains("Native Overlay Diff true"),
        "{status}"
    );
}

fn comes_back_after_a_restart(home: &Sandbox) {
    let addresses = || {
        let each = "docker inspect -f {{.NetworkSettings.Networks.kind.IPAddress}}";
        home.shell(&format!("{each} $(docker ps -q | sort)")).text()
    };
    let before = addresses();
    assert!(home.words("slipway restart").status().is_ok_and(|status| status.success()));
    assert_eq!((before.lines().count(), addresses()), (5, before));
    home.eventually("a write, which needs both members of etcd, succeeds", || {
        home.words("kubectl create configmap written").outcome().code == Some(0)
    });
}

fn has_its_port_and_name(home: &Sandbox) {
    home.eventually("the certificate has the name", || {
        let ask = "kubectl --server https://127.0.0.1:6443 --tls-server-name cluster.example.test get --raw /version";
        home.words(ask).outcome().code == Some(0)
    });
}

impl Scenario {
    fn kind_config(&self) -> String {
        let first = format!("{{role: control-plane, {}}}, ", self.node_keys);
        let others = "{role: control-plane}, ".repeat(self.control_planes - 1)
            + &"{role: worker}, ".repeat(self.workers);
        cluster::kind_config(&format!("{}\nnodes: [{first}{others}]", self.cluster_keys))
    }

    /// Returns the flags of `up` that create this scenario's cluster.
    fn ask_for_cluster(&self, home: &Sandbox) -> Result<&'static str> {
        if self.node_keys.is_empty() && self.control_planes + self.workers == 1 {
            return Ok("--kubernetes");
        }
        let name = format!("{}.yaml", self.name.trim_end_matches("-rootless"));
        let text = match std::env::var_os(FILES_VARIABLE) {
            Some(directory) => std::fs::read_to_string(Path::new(&directory).join(name))?,
            None => self.kind_config(),
        };
        std::fs::write(home.path("kind.yaml"), text)?;
        Ok("--kind-config kind.yaml")
    }

    /// Returns its row of the table, and whether it passed.
    fn run(&self, kit: &Kit) -> Result<(String, bool)> {
        kit.add_images(&["--engine", self.engine])?;
        let home = Sandbox::new(kit);
        let nodes = self.control_planes + self.workers;
        let hub = Hub::open(kit, &home)?;
        hub.configure(&home)?;
        let flags = format!("--engine {} {}", self.engine, self.ask_for_cluster(&home)?);
        let start = Instant::now();
        let mut up = home.words(&format!("slipway up {flags}"));
        let mut up = up.stderr(Stdio::piped()).spawn()?;
        let mut failure = String::new();
        for line in BufReader::new(up.stderr.take().expect("a pipe")).lines().map_while(Result::ok)
        {
            eprintln!("{} {:5.0?} {line}", self.name, start.elapsed());
            if let Some(cause) = line.strip_prefix("error: ") {
                failure = cause.into();
            }
        }
        let mut times = ["-".to_owned(), "-".to_owned()];
        let result = if up.wait()?.success() {
            times[0] = format!("{} s", start.elapsed().as_secs());
            let checks = catch_unwind(AssertUnwindSafe(|| {
                cluster::prove_working(&home, nodes, self.node_port);
                cluster::prove_pulling_and_resolving(&home, "busybox");
                home.words("docker import").arg(kit.busybox_image()).arg("imported").text();
                cluster::prove_taking_the_engines_image(&home, "imported");
                (self.check)(&home);
            }));
            if checks.is_ok() {
                times[1] = format!("{} s", start.elapsed().as_secs());
            }
            checks.map_err(|_| "every node was Ready, but a later check failed".to_owned())
        } else {
            let logs = home.path(".local/share/slipway/machines/default/cluster-slipway.log");
            let kept = kit.directory.with_file_name(format!("{}.log", self.name));
            if std::fs::copy(logs, &kept).is_ok() {
                eprintln!("The nodes' logs are kept as {}", kept.display());
            }
            Err(format!("after {} s, {failure}", start.elapsed().as_secs()))
        };
        let verdict = result
            .as_ref()
            .map_or_else(|cause| format!("not passed: {cause}"), |()| "passed".into());
        let row = format!(
            "| {} | {} | {nodes} | {} | {} | {verdict} |",
            self.name, self.engine, times[0], times[1]
        );
        Ok((row, result.is_ok()))
    }
}

fn main() -> Result<ExitCode> {
    let (wanted, known): (Vec<String>, _) =
        (std::env::args().skip(1).collect(), SCENARIOS.map(|scenario| scenario.name));
    ensure!(
        wanted.iter().all(|name| known.contains(&name.as_str())),
        "the scenarios are {}",
        known.join(", ")
    );
    #[cfg(target_os = "linux")]
    // SAFETY: no thread has been started yet.
    if let Err(cause) = unsafe { slipway_tests::offline::leave_the_network() } {
        anyhow::bail!("the scenarios need a network namespace, which this host refuses: {cause}");
    }
    let kit = Kit::prepare(Options { images: &[], for_long_tests: true })?;
    let backend = if has_hardware_kvm() { "kvm" } else { "qemu" };
    println!(
        "On the {backend} backend:\n\n| Scenario | Engine | Nodes | All Ready | All checked | Result |\n|---|---|---|---|---|---|"
    );
    let mut all_passed = true;
    for scenario in SCENARIOS
        .iter()
        .filter(|scenario| wanted.is_empty() || wanted.iter().any(|name| name == scenario.name))
    {
        let (row, passed) = scenario.run(&kit)?;
        println!("{row}");
        all_passed &= passed;
    }
    Ok(if all_passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
