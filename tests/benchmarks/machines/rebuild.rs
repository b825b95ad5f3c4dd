//! From an edit to the new pod: with the engine's images, and with `kind load docker-image`.

use std::fs;
use std::time::Instant;

use anyhow::Result;
use serde_json::{Value, json};
use slipway_images::debian::Lock;
use slipway_tests::hub::Hub;
use slipway_tests::{Kit, Run, Sandbox, cluster};

use crate::ROUNDS;
use crate::report::{Row, Sample, Target};

const IMAGE_BYTES: usize = 300_000_000;
const DOCKERFILE: &str =
    "FROM base\nCOPY version /\nCMD [\"sh\", \"-c\", \"cat /version; echo; exec sleep 1d\"]";

fn deployment(name: &str, pull_policy: &str) -> Value {
    let container =
        json!({ "name": name, "image": format!("{name}:dev"), "imagePullPolicy": pull_policy });
    let template = json!({
        "metadata": { "labels": { "app": name } },
        "spec": { "terminationGracePeriodSeconds": 0, "containers": [container] },
    });
    json!({
        "apiVersion": "apps/v1", "kind": "Deployment", "metadata": { "name": name },
        "spec": { "selector": { "matchLabels": { "app": name } }, "template": template },
    })
}

/// BusyBox, and one file of noise.
fn import_base(kit: &Kit, home: &Sandbox) -> Result<()> {
    let mut noise = vec![0; IMAGE_BYTES];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    fs::write(home.path("noise"), noise)?;
    home.shell("cp \"$0\" base.tar; tar -r -f base.tar noise; docker import base.tar base")
        .arg(kit.busybox_image())
        .text();
    Ok(())
}

pub fn beside_kind_load(kit: &Kit) -> Result<Vec<Row>> {
    let home = Sandbox::new(kit);
    let hub = Hub::open(kit, &home)?;
    hub.configure(&home)?;
    kit.add_program(&Lock::built_in()?, "kind", "kind")?;
    home.add_docker_plugin("docker-buildx");
    home.words("slipway up --kubernetes").text();
    import_base(kit, &home)?;
    fs::create_dir(home.path("app"))?;
    fs::write(home.path("app/Dockerfile"), DOCKERFILE)?;
    cluster::apply(&home, &[deployment("served", "Always"), deployment("loaded", "Never")]);

    let edit = |name: &str, round: usize, delivery: &str| {
        let version = format!("{name}-{round}");
        fs::write(home.path("app/version"), &version).expect("the edit");
        let start = Instant::now();
        home.words(&format!("docker build -t {name}:dev app")).text();
        let built = start.elapsed().as_secs_f64();
        let rollout = format!(
            "kubectl rollout restart deployment {name}; kubectl rollout status deployment {name}"
        );
        home.shell(&format!("{delivery}\n{rollout}")).text();
        let seconds = start.elapsed().as_secs_f64();
        home.eventually("only the new pod is left", || {
            home.words(&format!("kubectl logs -l app={name}")).outcome().stdout.trim() == version
        });
        eprintln!("Round {round}, {name}: {seconds:.1} s, of which the build {built:.1} s");
        seconds
    };
    let round = |round| {
        [
            edit("served", round, ""),
            edit("loaded", round, "kind load docker-image --name slipway loaded:dev"),
        ]
    };
    // The first round brings the large layer to the node.
    let rounds: Vec<[f64; 2]> = (0..=ROUNDS).map(round).collect();
    let ours = Sample::column("the engine's image", &rounds[1..], 0);
    let loaded = Sample::column("kind load", &rounds[1..], 1);
    Ok(vec![Row::new("From a rebuild to the new pod", "s", ours, loaded, Target::AtMost(0.3))])
}
