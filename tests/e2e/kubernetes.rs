use std::fs;
use std::time::Instant;

use slipway_tests::{Kit, Run, Sandbox, cluster};

use crate::Rig;

const USERS_KUBECONFIG: &str =
    "apiVersion: v1\nkind: Config\ncurrent-context: work\ncontexts: [{name: work, context: {}}]\n";

/// Shows its progress, since under emulation it takes many minutes.
fn up(home: &Sandbox, line: &str) {
    let start = Instant::now();
    assert!(home.words(line).status().unwrap().success());
    println!("`{line}` took {:.0?}", start.elapsed());
    let nodes = home.words("kubectl get nodes").text();
    println!("{nodes}");
    assert!(nodes.contains("slipway-control-plane   Ready"));
}

pub fn a_cluster_runs_pods_and_survives_a_restore_and_a_restart(rig: &Rig) {
    let home = &rig.home;
    fs::create_dir_all(home.path(".kube")).unwrap();
    fs::write(home.path(".kube/config"), USERS_KUBECONFIG).unwrap();
    // A guest of the emulated host is emulated twice, and its clock is not slowed.
    let kind = Kit::given().map_or(cluster::kind_config(""), |_| {
        include_str!("../fixtures/slow-host.kind.yaml").into()
    });
    fs::write(home.path("kind.yaml"), kind).unwrap();
    let settings = format!(
        "backend: {}\nmemory: 5GiB\nkubernetes: {{node_image: assembled, kind_config: \
         kind.yaml}}\n",
        rig.backend
    );
    home.configure("", settings);

    // The tests before may have left it running.
    home.words("slipway down").text();
    up(home, "slipway up --kubernetes");
    assert_eq!(rig.with_test_image().words("docker run --rm busybox echo hello").text(), "hello");

    let look_up = "until busybox nslookup kubernetes.default.svc.cluster.local && busybox \
                   nslookup -type=a host.docker.internal.; do busybox sleep 5; done";
    home.words("kubectl run dns --restart=Never --image=slipway.local/busybox:node -- -c")
        .arg(look_up)
        .text();
    home.eventually("the pod succeeds", || {
        home.words("kubectl get pod dns -o jsonpath={.status.phase}").outcome().stdout
            == "Succeeded"
    });
    assert!(home.words("kubectl logs dns").text().contains("10.96.0.1"));

    home.shell("slipway snapshot save; kubectl create configmap later").text();
    up(home, "slipway snapshot restore");
    home.words("kubectl get configmap later").fails(1, &["NotFound"]);
    cluster::prove_working(home, 1, None);
    home.words("kubectl delete pod web-0").text();

    home.words("slipway down").text();
    home.words("kubectl config current-context").fails(1, &["not set"]);
    assert_eq!(home.words("kubectl config get-contexts -o name").text(), "work");
    up(home, "slipway up");
    assert_eq!(home.words("kubectl get pods -o name").text(), "pod/dns");
    assert_eq!(
        home.shell("slipway kubeconfig >own; kubectl --kubeconfig own config get-contexts -o name")
            .text(),
        "slipway"
    );

    home.words("slipway delete --force").text();
    home.words("kubectl config current-context").fails(1, &["not set"]);
}
