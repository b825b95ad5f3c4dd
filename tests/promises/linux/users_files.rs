//! The kubeconfig and the Docker configuration that the user had before Slipway came.

use std::fs;

use serde_json::{Value, json};
use slipway_tests::Sandbox;

const KUBECONFIG: &str = ".kube/config";
const DOCKER_CONFIG: &str = ".docker/config.json";

fn kubeconfig() -> Value {
    // The file is long, so that writing it takes a while and spans several blocks.
    let users: Vec<Value> =
        (0..200).map(|index| json!({ "name": format!("user-{index}"), "user": { "token": "x".repeat(200) } })).collect();
    json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "work",
        "clusters": [{ "name": "work", "cluster": { "server": "https://work.test" } }],
        "contexts": [{ "name": "work", "context": { "cluster": "work" } }],
        "users": users,
    })
}

fn docker_config() -> Value {
    json!({ "auths": { "registry.test": { "auth": "c2VjcmV0" } } })
}

pub fn write(home: &Sandbox) {
    for (name, contents) in [(KUBECONFIG, kubeconfig()), (DOCKER_CONFIG, docker_config())] {
        fs::create_dir_all(home.path(name).with_file_name("")).unwrap();
        fs::write(home.path(name), contents.to_string()).unwrap();
    }
}

pub fn read(home: &Sandbox) -> [Value; 2] {
    [KUBECONFIG, DOCKER_CONFIG]
        .map(|name| serde_yaml::from_slice(&fs::read(home.path(name)).unwrap()).unwrap())
}

/// Checks that the user's entries are intact, whether or not Slipway's are there.
pub fn check_whole(home: &Sandbox) {
    let [mut kube, docker] = read(home);
    for list in ["clusters", "contexts", "users"] {
        kube[list]
            .as_array_mut()
            .unwrap()
            .retain(|entry| entry["name"] != "slipway" && entry["name"] != "kind-slipway");
    }
    if kube["current-context"] == "slipway" || kube["current-context"] == "" {
        kube["current-context"] = "work".into();
    }
    assert!(kube == kubeconfig(), "the kubeconfig has lost something");
    assert_eq!(docker["auths"], docker_config()["auths"]);
}

pub fn check_point_to_slipway(home: &Sandbox, has_a_cluster: bool) {
    let [kube, docker] = read(home);
    assert_eq!(kube["current-context"], if has_a_cluster { "slipway" } else { "work" });
    assert_eq!(docker["currentContext"], "slipway");
}

/// Checks that the files are unchanged, with no lock or copy of a credential beside them.
pub fn check_as_before(home: &Sandbox) {
    let [mut kube, docker] = read(home);
    if kube["current-context"] == "" {
        kube["current-context"] = "work".into();
    }
    assert!(
        [kube, docker] == [kubeconfig(), docker_config()],
        "the user's files still have Slipway's entries"
    );
    for directory in [".kube", ".docker", ".docker/contexts/meta"] {
        for entry in fs::read_dir(home.path(directory)).into_iter().flatten().flatten() {
            let name = entry.file_name();
            assert!(
                name == "config" || name == "config.json" || name == "contexts",
                "{:?} is left",
                entry.path()
            );
        }
    }
}
