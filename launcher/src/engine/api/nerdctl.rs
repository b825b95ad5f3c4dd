//! containerd knows nothing of names and ports, so those are asked of nerdctl.

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tokio::sync::Notify;

use super::{Container, EngineApi, published_address};
use crate::model::text;

/// A container may be removed between the two commands. The others are then still printed.
const INSPECT_ALL: &str = "type -P nerdctl >/dev/null || exit 0
    ids=$(nerdctl ps --all --quiet)
    [[ -z $ids ]] || nerdctl container inspect $ids || true";

pub async fn containers(api: &EngineApi) -> Result<Vec<Container>> {
    parse(&api.agent.run(api.engine.script(INSPECT_ALL, &[])).await?)
}

fn parse(inspection: &str) -> Result<Vec<Container>> {
    if inspection.trim().is_empty() {
        return Ok(Vec::new());
    }
    let list: Vec<Value> =
        serde_json::from_str(inspection).context("nerdctl's list of containers is malformed")?;
    Ok(list.iter().map(container).collect())
}

fn container(inspection: &Value) -> Container {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let network = &inspection["NetworkSettings"];
    let port = |key: &str, binding: &Value| {
        let (container_port, protocol) = key.split_once('/')?;
        let host_port = binding["HostPort"].as_str()?.parse().ok()?;
        let address = published_address(binding["HostIp"].as_str(), host_port);
        Some((address, container_port.parse().ok()?, protocol.parse().ok()?))
    };
    let ports = network["Ports"].as_object().into_iter().flatten().flat_map(|(key, bindings)| {
        bindings.as_array().into_iter().flatten().filter_map(move |binding| port(key, binding))
    });
    let labels = inspection["Config"]["Labels"].as_object().into_iter().flatten();
    Container {
        id: text(&inspection["Id"]),
        state: text(&inspection["State"]["Status"]),
        health: inspection["State"]["Health"]["Status"].as_str().map(String::from),
        name: text(&inspection["Name"]).trim_start_matches('/').into(),
        image: text(&inspection["Image"]),
        is_running: inspection["State"]["Status"] == "running",
        labels: labels.map(|(key, value)| (key.clone(), text(value))).collect(),
        ports: ports.collect(),
        ipv6: text(&network["GlobalIPv6Address"]).parse().ok(),
        addresses: super::addresses_in(network),
        ..Container::default()
    }
}

pub async fn follow(api: &EngineApi, changed: &Notify) -> Result<()> {
    // In a filter, a value that starts with a slash must be quoted.
    const EVENTS: &str =
        r#"echo >&2; exec ctr events 'topic=="/tasks/start"' 'topic=="/tasks/exit"' >&2"#;
    let output = api.agent.exec(api.engine.script(EVENTS, &[]), |_| changed.notify_one()).await?;
    ensure!(output.code == 0, "`ctr events` has failed: {}", text::last_lines(&output.stderr, 3));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine;
    use crate::model::engine::EngineKind;

    #[test]
    fn an_inspection_gives_the_name_labels_and_ports() {
        let inspection = r#"[{"Name": "web", "Image": "docker.io/library/web:1", "State": {"Status": "running"},
            "Config": {"Labels": {"tier": "front"}}, "NetworkSettings": {"GlobalIPv6Address": "", "Ports": {
                "53/udp": [{"HostIp": "127.0.0.1", "HostPort": "5353"}], "81/tcp": null}}},
            {"Name": "gone", "State": {"Status": "exited"}, "NetworkSettings": null}]"#;
        let [web, gone] = &parse(inspection).unwrap()[..] else { panic!("not two containers") };
        assert_eq!(
            (web.name.as_str(), web.label("tier"), gone.is_running),
            ("web", Some("front"), false)
        );
        let ports: Vec<String> = web
            .published(engine::of(EngineKind::Containerd))
            .map(|port| format!("{}/{}", port.on_host, port.protocol))
            .collect();
        assert_eq!(ports, ["127.0.0.1:5353/udp"]);
        assert!(parse("\n").unwrap().is_empty() && parse("{").is_err());
    }
}
