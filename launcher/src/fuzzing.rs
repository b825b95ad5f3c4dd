//! Hostile input for all that the launcher reads: what a guest says, and what users have in files.

use std::fs;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use serde_json::{Value, json};
use slipway_fuzzing::{altered, fields, joined, pieces};
use slipway_guest::framing::{self, Side};
use slipway_guest::protocol::{self, Command};

use crate::agent::Agent;
use crate::config::Settings;
use crate::config::cluster::credentials::Credentials;
use crate::config::cluster::kind_config::KindConfig;
use crate::engine::{self, EngineApi};
use crate::integrations::contexts::kube::{Entry, Kubeconfig};
use crate::integrations::import;
use crate::kube_api::ApiServer;
use crate::model::backend::Backend;
use crate::model::engine::EngineKind;
use crate::model::text;
use crate::platform::yaml;
use crate::store::pins::Pins;
use crate::store::{Machine, Record};

const GUESTS_KUBECONFIG: &str = "\
clusters: [{name: a, cluster: {server: 'https://127.0.0.1:1', certificate-authority-data: QQ==}}]
users: [{name: a, user: {client-certificate-data: Qg==, client-key-data: Qw==, exec: {command: x}}}]
contexts:
- {name: a, context: {cluster: a, user: a, extensions: [{name: slipway, extension: {previous: b}}]}}
current-context: a
";

fn tagged(seeds: impl IntoIterator<Item = (u8, impl Into<Vec<u8>>)>) -> Vec<Vec<u8>> {
    seeds.into_iter().map(|(kind, bytes)| [vec![kind], bytes.into()].concat()).collect()
}

/// A piece that begins like JSON becomes a message, and any other goes as it is.
fn as_stream(input: &[u8]) -> Vec<u8> {
    let frame = |piece: &[u8]| match piece {
        [b'{' | b'"', ..] => [&(piece.len() as u32).to_le_bytes(), piece].concat(),
        _ => piece.into(),
    };
    pieces(input).flat_map(frame).collect()
}

async fn ask(question: u8, agent: Agent) {
    let api = |engine: EngineKind| EngineApi {
        agent: agent.clone(),
        engine: engine::of(engine),
        gets_logins: false,
    };
    match question {
        0 => drop(agent.health().await),
        1 => drop(agent.contract().await),
        2 => drop(agent.follow_listeners(|_| async {}).await),
        3 => {
            let Ok(output) = agent.run(Command::default()).await else { return };
            assert!(!text::last_lines(&output, 3).contains('\x1b'));
            let _ = Credentials::from_guest(&output)
                .and_then(|credentials| ApiServer::new(&credentials));
        }
        _ => {
            let engine = if question == 4 { EngineKind::Podman } else { EngineKind::Containerd };
            for container in api(engine).containers().await.unwrap_or_default() {
                assert!(
                    container.published(engine::of(engine)).all(|port| port.in_guest.port() > 0)
                );
            }
        }
    }
}

/// The first byte picks the question, and the rest is the guest's answer.
#[test]
fn fuzz_agent() {
    let printing = |text: &str| {
        joined(
            &[json!({ "stdout": text }), json!({ "exited": 0 })].map(|message| message.to_string()),
        )
    };
    let health = r#"{"health":{"engine":{"failed":{"log":"x"}},"uptime_seconds":1,"sectors_read":1,
        "memory_available_bytes":1,"disk_available_bytes":1,"cpu_ticks":[1,2]}}"#;
    let containers = r#"HTTP/1.0 200 OK

        [{"Names":["/a"],"Image":"b","State":"running","Labels":{"dev.slipway.listen.::":"::1"},
        "Ports":[{"IP":"::","PrivatePort":1,"PublicPort":2,"Type":"tcp"}],
        "NetworkSettings":{"Networks":{"a":{"GlobalIPv6Address":"fc00::1"}}}}]"#;
    let inspection = r#"[{"Name":"a","State":{"Status":"running"},"Config":{"Labels":{"a":"b"}},
        "NetworkSettings":{"Ports":{"1/udp":[{"HostIp":"::","HostPort":"2"}]}}}]"#;
    let seeds = tagged([
        (0, health.into()),
        (1, r#"{"contract":[]}"#.into()),
        (2, r#"{"listeners":[{"address":"[::]:80","is_udp":false}]}"#.into()),
        (3, printing(GUESTS_KUBECONFIG)),
        (4, joined(&["\"connected\"", containers])),
        (4, joined(&["\"connected\"", "HTTP/1.0 500 \r\n\r\n{\"message\":\"x\"}"])),
        (5, printing(inspection)),
        (6, joined(&[&b"\"frame"[..], &[0; 4], &[0xff; 4]])),
    ]);
    let directory = tempfile::tempdir().unwrap();
    let agent = Agent { socket: directory.path().join("agent") };
    let listener = UnixListener::bind(&agent.socket).unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    slipway_fuzzing::run(&seeds, |input| {
        let ([question], answer) = fields(input);
        let answer = as_stream(answer);
        if question % 7 == 6 {
            return unframe(&answer);
        }
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut host = listener.accept().unwrap().0;
                protocol::read::<Value>(&host).unwrap();
                let _ = host.write_all(&answer).and_then(|()| host.shutdown(Shutdown::Write));
                let _ = host.read_to_end(&mut Vec::new());
            });
            runtime.block_on(ask(question % 7, agent.clone()));
        });
    });
}

fn unframe(stream: &[u8]) {
    let [(mut client, near), (carrier, mut guest)] = [(); 2].map(|()| UnixStream::pair().unwrap());
    guest.write_all(stream).and_then(|()| guest.shutdown(Shutdown::Write)).unwrap();
    framing::join(&near, &carrier, Side::Waits);
    assert!(client.read_to_end(&mut Vec::new()).unwrap() <= stream.len());
}

fn read_settings(file: &Path) {
    if let Ok(settings) = Settings::read(file) {
        // A machine's record must open again, whatever it was given.
        let mut record = Record::new(Backend::Kvm, settings.spec());
        record.settings = settings;
        let machine = machine_beside(file);
        record.save(&machine).unwrap();
        assert_eq!(Record::load(&machine).unwrap().unwrap().spec, record.spec);
    }
}

fn merge_kubeconfig(file: &Path) {
    let before = fs::read(file).unwrap();
    let machine = machine_beside(file);
    let entry = Entry::of(
        &machine,
        &"slipway".parse().unwrap(),
        Credentials::from_guest(GUESTS_KUBECONFIG).unwrap(),
    );
    let config = Kubeconfig { files: vec![file.into()] };
    match config.add(&machine, &[entry], crate::integrations::contexts::Switch::Always) {
        Ok(()) => config.remove(&machine, &|_| true).unwrap(),
        Err(_) => assert!(fs::read(file).unwrap() == before),
    }
}

fn machine_beside(file: &Path) -> Machine {
    Machine::at("default".parse().unwrap(), file.with_file_name(""))
}

/// The first byte says what kind of file the rest is.
#[test]
fn fuzz_configuration() {
    let examples = include_str!("config/default.yaml")
        .lines()
        .filter(|line| !line.starts_with("# ") || line.starts_with("#  "));
    let examples: Vec<&str> = examples.map(|line| line.trim_start_matches('#')).collect();
    let kind = "kind: Cluster\napiVersion: x\nname: a\nnodes:\n- &n {role: worker, image: a}\n\
        - {<<: *n, extraMounts: [{hostPath: /a}]}\nnetworking: {disableDefaultCNI: yes}";
    let colima = "cpu: 2\nmemory: 0.5\ndisk: 60\nruntime: docker\nkubernetes: {enabled: true, version: v1.30.0+k3s1}\n\
        network: {dns: [192.0.2.1]}\nenv: {A: b}\nmounts: [{location: ~/a, writable: true}]\ndocker: {a: [1]}\n\
        provision: [{mode: user, script: x}]";
    let lock = format!(
        "format = 1\nrecipe = 'a'\nimages = {{ a = 'b' }}\nnodes = {{}}\nfiles = {{}}\n[[packages.amd64.package]]\n\
         name = 'a'\nsuite = 'b'\npath = 'pool/a.deb'\nsha256 = '{}'\nsize = 1\nsets = ['c']",
        "0".repeat(64)
    );
    let utf16 = "\u{feff}memory: 1 GiB\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        (1, kind),
        (2, colima),
        (3, GUESTS_KUBECONFIG),
        (4, &lock),
        (5, "\x02\x01\0\0\0\0\x02x"),
        (6, kind),
    ];
    let examples =
        examples.split(|line| line.is_empty()).map(|lines| (0, lines.join("\n").into_bytes()));
    let seeds = tagged(
        texts
            .map(|(kind, text)| (kind, text.into()))
            .into_iter()
            .chain(examples)
            .chain([(0, utf16)]),
    );
    let record = json!(Record::new(Backend::Kvm, Settings::default().spec()));
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("file");
    slipway_fuzzing::run(&seeds, |input| {
        let ([kind], bytes) = fields(input);
        fs::write(&file, bytes).unwrap();
        match kind % 7 {
            0 => read_settings(&file),
            1 => {
                let Ok(mut config) = KindConfig::read(Some(&file)) else { return };
                config.fill_images("image");
                config.map_mounts(|path, _| Ok(path.into())).unwrap();
                let _ = (config.topology(), config.name(), config.has_default_network());
                assert!(serde_json::from_str::<Value>(&config.text()).is_ok());
            }
            2 => drop(import::colima::translate(&file)),
            3 => merge_kubeconfig(&file),
            4 => drop(Pins::read(&file)),
            5 => {
                let machine = machine_beside(&file);
                fs::write(machine.record_file(), altered(&record, bytes).to_string()).unwrap();
                let _ = Record::load(&machine);
            }
            _ => {
                let Ok(Some(value)) = yaml::parse::<Value>(bytes, yaml::MAX_BYTES) else { return };
                let again =
                    yaml::parse::<Value>(yaml::to_string(&value).as_bytes(), usize::MAX >> 1);
                assert_eq!(again.unwrap().unwrap_or_default(), value);
            }
        }
    });
}
