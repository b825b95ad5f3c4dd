//! Makes containers trust the CA with which the host terminates TLS to inject secrets.

use serde_json::{Value, json};
use slipway_guest::boot::{CERTIFICATE_BUNDLE, CERTIFICATE_VARIABLES};

/// `/dev` is no part of an image, so a build's layer gets no trace of it.
const IN_A_CONTAINER: &str = "/dev/slipway-certificates.crt";

/// `process` is the OCI runtime specification's object. Variables that it already sets are kept.
pub fn add_variables(process: &mut Value) {
    let Some(variables) = process.get_mut("env").and_then(Value::as_array_mut) else { return };
    for name in CERTIFICATE_VARIABLES {
        let sets = |entry: &Value| {
            entry.as_str().and_then(|assignment| assignment.split('=').next()) == Some(name)
        };
        if !variables.iter().any(sets) {
            variables.push(format!("{name}={IN_A_CONTAINER}").into());
        }
    }
}

pub fn add_to(config: &mut Value) {
    if let Some(mounts) = config["mounts"].as_array_mut() {
        mounts.push(json!({
            "destination": IN_A_CONTAINER, "source": CERTIFICATE_BUNDLE,
            "type": "bind", "options": ["bind", "ro"],
        }));
        add_variables(&mut config["process"]);
    }
}
