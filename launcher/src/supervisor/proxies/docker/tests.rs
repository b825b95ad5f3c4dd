//! The whole proxy, between a client's bytes and a mock of the agent and the engine.

use std::collections::{BTreeMap, BTreeSet};
use std::net::TcpListener;

use slipway_guest::protocol::{self, Hello, Reply, Request, Usage};
use tokio::io::{AsyncBufReadExt, BufReader};

use super::requests::MAX_DESCRIPTION_BYTES;
use super::*;
use crate::agent::read_message;
use crate::config::Settings;
use crate::config::shares::Shares;
use crate::model::backend::Backend;
use crate::platform::yaml;
use crate::store::Policy;

#[derive(Default)]
struct Guest {
    /// The mock's response for each path, without its version and query. Other paths get `[]`.
    answers: BTreeMap<String, Value>,
    /// Each request's first line with its body, and the agent's own requests.
    heard: Vec<(String, Value)>,
}

type SharedGuest = Arc<std::sync::Mutex<Guest>>;

async fn be_the_guest(mut host: UnixStream, guest: SharedGuest) -> io::Result<()> {
    let hear = |what: &str, body: Value| guest.lock().unwrap().heard.push((what.into(), body));
    let reply = match read_message::<Hello>(&mut host).await?.request {
        Request::Exec(command) => {
            hear("exec", json!(command.argv));
            Reply::Exited(command.argv.concat().contains("missing").into())
        }
        Request::ReleaseReserve => {
            hear("release", Value::Null);
            Reply::Usage(Usage::default())
        }
        Request::HostSockets(paths) => {
            hear("sockets", json!(paths));
            Reply::Done
        }
        Request::RouteRanges(routes) => {
            hear("ranges", json!(routes));
            Reply::Done
        }
        Request::HasBound(_) => Reply::IsSo(false),
        Request::Clock(_) => return Ok(()),
        Request::AwaitSocketClient(_) => return std::future::pending().await,
        _ => Reply::Connected,
    };
    host.write_all(&protocol::encode(&reply)?).await?;
    let mut host = BufReader::new(host);
    while let head = RequestHead::read(&mut host).await?
        && let Some(line) = String::from_utf8_lossy(&head.bytes).lines().next()
    {
        let body = head.body.read(&mut host, 1 << 30).await?.unwrap_or_default();
        hear(line.trim_end_matches(" HTTP/1.1"), serde_json::from_slice(&body).unwrap_or_default());
        if line.contains("/attach") {
            host.write_all(b"HTTP/1.1 101 UPGRADED\r\n\r\n").await?;
            let (mut input, mut output) = tokio::io::split(host);
            return tokio::io::copy(&mut input, &mut output).await.map(drop);
        }
        let path = line.split([' ', '?']).nth(1).unwrap();
        let answer = guest
            .lock()
            .unwrap()
            .answers
            .iter()
            .find(|answer| path.ends_with(answer.0))
            .map(|answer| answer.1.clone());
        host.write_all(&response(200, &answer.unwrap_or(json!([])))).await?;
    }
    Ok(())
}

struct Rig {
    root: tempfile::TempDir,
    guest: SharedGuest,
    proxy: Arc<DockerProxy>,
    client: BufReader<UnixStream>,
}

impl Rig {
    /// The directory `home` is shared, and `tmp` is a temporary share.
    async fn new(settings: &str, is_sandbox: bool) -> Self {
        let root = tempfile::tempdir().unwrap();
        let [home, tmp] =
            ["home", "tmp"].map(|name| root.path().canonicalize().unwrap().join(name));
        [&home, &tmp].iter().for_each(|path| std::fs::create_dir(path).unwrap());
        let settings: Settings = yaml::parse(settings.as_bytes(), 999).unwrap().unwrap_or_default();
        let mut record = Record::new(Backend::Kvm, settings.spec());
        record.settings = settings;
        record.shares = Shares::resolve(Some(&home), &[]).unwrap();
        record.temporary_shares = Shares::temporary(&[tmp], Some(&home), &[]);
        let policy = if is_sandbox { Policy::SANDBOX } else { Policy::MACHINE };
        let machine = Machine { policy, ..Machine::sandbox_at(root.path().into()) };
        let agent = UnixListener::bind(machine.agent_socket()).unwrap();
        let guest = SharedGuest::default();
        let shared = Arc::clone(&guest);
        tokio::spawn(async move {
            while let Ok((host, _)) = agent.accept().await {
                tokio::spawn(be_the_guest(host, Arc::clone(&shared)));
            }
        });
        let sleep = Sleep::new(None);
        let ports = Ports::new(
            EngineApi::of(&machine, &record),
            None,
            None,
            record.spec.ports,
            policy,
            sleep.clone(),
        );
        let proxy = DockerProxy::new(
            &machine,
            &record,
            ports.into(),
            Some(root.path().join("keys")),
            sleep,
        );
        let socket = root.path().join("docker.sock");
        tokio::spawn(Arc::clone(&proxy).serve(UnixListener::bind(&socket).unwrap()));
        Self {
            client: BufReader::new(UnixStream::connect(socket).await.unwrap()),
            root,
            guest,
            proxy,
        }
    }

    fn path(&self, name: &str) -> String {
        self.root.path().canonicalize().unwrap().join(name).display().to_string()
    }

    fn answer(&self, path: &str, value: Value) {
        self.guest.lock().unwrap().answers.insert(path.into(), value);
    }

    /// The body of the latest such request, which is then forgotten.
    fn heard(&self, start: &str) -> Option<Value> {
        let heard = &mut self.guest.lock().unwrap().heard;
        heard.extract_if(.., |request| request.0.starts_with(start)).last().map(|request| request.1)
    }

    /// The answer's body, or the cause of a refusal.
    async fn ask(&mut self, request: &str, body: Value) -> Result<Value, String> {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let whole = format!("{request} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        self.client.write_all(whole.as_bytes()).await.unwrap();
        self.read_answer().await
    }

    async fn read_answer(&mut self) -> Result<Value, String> {
        let head =
            String::from_utf8(RequestHead::read(&mut self.client).await.unwrap().bytes).unwrap();
        let length = head.split_once("Content-Length: ").expect(&head).1.trim().parse().unwrap();
        let mut body = vec![0; length];
        self.client.read_exact(&mut body).await.unwrap();
        let body: Value = serde_json::from_slice(&body).unwrap();
        if head.contains(" 200 ") { Ok(body) } else { Err(body["cause"].as_str().unwrap().into()) }
    }

    /// The description as the engine receives it.
    async fn create(&mut self, what: &str, description: Value) -> Result<Value, String> {
        let request = format!("POST {what}/create");
        self.ask(&request, description).await?;
        Ok(self.heard(&request).unwrap())
    }

    async fn bind(&mut self, bind: &str) -> Result<Value, String> {
        let created =
            self.create("/containers", json!({ "hostconfig": { "binds": [bind] } })).await?;
        Ok(created["hostconfig"]["binds"][0].clone())
    }
}

fn bindings(first: u16, count: u16) -> Value {
    let binding = |step: u16| {
        (
            format!("{}/tcp", 1 + step),
            json!([{ "HostIp": "127.0.0.1", "HostPort": (first + step).to_string() }]),
        )
    };
    (0..count).map(binding).collect()
}

fn free_ports(count: u16) -> u16 {
    let is_free = |first: &u16| {
        (*first..first + count).all(|port| TcpListener::bind(("127.0.0.1", port)).is_ok())
    };
    (10_000..20_000).step_by(count.into()).find(is_free).unwrap()
}

#[tokio::test]
async fn each_bind_gets_the_guests_path_or_a_refusal() {
    let mut rig = Rig::new("", false).await;
    for kept in [
        &format!("{}/:/a", rig.path("home")),
        "volume:/a",
        "/var/run/docker.sock:/a",
        "/sys:/a",
        "/:/a:z,ro",
        "/etc/passwd:/a",
    ] {
        assert_eq!(rig.bind(kept).await, Ok(kept.into()));
    }
    assert_eq!(rig.heard("exec").unwrap().as_array().unwrap().last().unwrap(), "false");
    let temporary = rig.path("tmp/file");
    assert_eq!(
        rig.bind(&format!("{temporary}:/a:ro")).await,
        Ok(format!("/host_mnt{temporary}:/a:ro").into())
    );
    assert_eq!(
        rig.bind(&format!("{}:/a", rig.path("docker.sock"))).await,
        Ok("/run/docker.sock:/a".into())
    );
    for (source, words) in [
        ("/", "a monitor"),
        ("/var/log", "--mount /var/log"),
        ("/sys/missing", "the machine's own"),
        ("/etc/ssl/certs/missing", "bind source path does not exist"),
        ("/run/host-services/ssh-auth.sock", "--ssh-agent"),
    ] {
        assert!(rig.bind(&format!("{source}:/a")).await.unwrap_err().contains(words), "{source}");
    }
    assert_eq!(rig.heard("POST"), None);
}

#[tokio::test]
async fn mounts_and_volumes_follow_the_same_rule() {
    let mut rig = Rig::new("forward_agent: true", false).await;
    assert_eq!(
        rig.bind(&format!("{}:/a", rig.path("keys"))).await,
        Ok("/run/host-services/ssh-auth.sock:/a".into())
    );
    for (mount, is_admitted) in [
        (json!({ "Type": "bind", "Source": "/", "ReadOnly": true }), true),
        (json!({ "Type": "bind", "Source": "/", "ReadOnly": false }), false),
        (json!({ "type": "bind", "source": "/", "options": ["ro"] }), true),
        (json!({ "type": "bind", "source": "/", "options": ["rbind"] }), false),
        (json!({ "Type": "volume", "Source": "/" }), true),
    ] {
        for description in
            [json!({ "HostConfig": { "Mounts": [mount] } }), json!({ "mounts": [mount] })]
        {
            assert_eq!(
                rig.create("/containers", description).await.is_ok(),
                is_admitted,
                "{mount}"
            );
        }
    }
    for (options, is_admitted) in [("ro,rbind", false), ("ro", true)] {
        let volume = json!({ "DriverOpts": { "o": options, "device": "/var" } });
        assert_eq!(rig.create("/volumes", volume).await.is_ok(), is_admitted);
    }
}

#[tokio::test]
async fn a_description_may_come_after_a_continue_but_not_be_endless() {
    let mut rig = Rig::new("", false).await;
    let head = |length| {
        format!(
            "POST /volumes/create HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: {length}\r\n\r\n"
        )
    };
    for length in [MAX_DESCRIPTION_BYTES as usize, MAX_DESCRIPTION_BYTES as usize + 1] {
        rig.client.write_all(head(length).as_bytes()).await.unwrap();
        assert!(
            RequestHead::read(&mut rig.client).await.unwrap().bytes.starts_with(b"HTTP/1.1 100 ")
        );
        rig.client.write_all(&vec![b'x'; length]).await.unwrap();
        let is_refused = rig.read_answer().await.is_err_and(|cause| cause.contains("over 16 MiB"));
        assert_eq!(is_refused, length > 16 << 20);
    }
}

#[tokio::test]
async fn after_a_hijack_nothing_is_read_as_a_request() {
    let mut rig = Rig::new("", false).await;
    rig.ask("POST /exec/a/start", json!({ "Detach": true })).await.unwrap();
    rig.bind("/var:/a").await.unwrap_err();
    rig.client.write_all(b"POST /containers/a/attach HTTP/1.1\r\n\r\ntyped").await.unwrap();
    assert!(RequestHead::read(&mut rig.client).await.unwrap().bytes.starts_with(b"HTTP/1.1 101 "));
    let mut echo = [0; 5];
    rig.client.read_exact(&mut echo).await.unwrap();
    rig.client.shutdown().await.unwrap();
    assert_eq!((&echo, rig.client.fill_buf().await.unwrap()), (b"typed", &b""[..]));
}

#[tokio::test]
async fn only_a_removal_gets_some_of_the_reserve() {
    let mut rig = Rig::new("", false).await;
    for (request, releases) in [
        ("DELETE /volumes/a", true),
        ("POST /v1.45/build/prune?all=1", true),
        ("GET /volumes", false),
    ] {
        rig.ask(request, Value::Null).await.unwrap();
        assert_eq!(rig.heard("release").is_some(), releases, "{request}");
    }
}

#[tokio::test]
async fn a_save_asks_for_the_one_platform_that_an_image_has() {
    for (settings, is_narrowed) in [("", true), ("engine: podman", false)] {
        let mut rig = Rig::new(settings, false).await;
        let manifest = |is_there| json!({ "Kind": "image", "Available": is_there, "ImageData": { "Platform": "own" } });
        rig.answer("/images/a/json", json!({ "Manifests": [manifest(true), manifest(false)] }));
        rig.ask("GET /v1.45/images/get?names=a", Value::Null).await.unwrap();
        assert_eq!(
            rig.heard("GET /v1.48/images/get?names=a&platform=%22own%22").is_some(),
            is_narrowed
        );
    }
}

#[tokio::test]
async fn a_container_starts_only_if_the_host_has_its_port_and_then_has_it() {
    let mut rig = Rig::new("", false).await;
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    for is_removed in [false, true] {
        rig.answer("/a/json", json!({ "HostConfig": { "PortBindings": bindings(port, 1), "AutoRemove": is_removed } }));
        assert!(
            rig.ask("POST /containers/a/start", json!({}))
                .await
                .unwrap_err()
                .contains("another program")
        );
        assert_eq!(
            (rig.heard("DELETE /containers/a").is_some(), rig.heard("POST")),
            (is_removed, None)
        );
    }
    drop(taken);
    let published =
        json!([{ "IP": "127.0.0.1", "PrivatePort": 1, "PublicPort": port, "Type": "tcp" }]);
    rig.answer(
        "/containers/json",
        json!([{ "Id": "a", "Names": [], "Image": "", "State": "running", "Ports": published }]),
    );
    rig.ask("POST /containers/a/restart", Value::Null).await.unwrap();
    assert_eq!(rig.proxy.ports.status()[0].address.port(), port);

    rig.heard("GET");
    for (host, has_ports) in
        [(json!({ "PortBindings": {} }), false), (json!({ "PublishAllPorts": true }), true)]
    {
        rig.answer("/a/json", json!({ "HostConfig": host }));
        rig.ask("POST /containers/a/start", Value::Null).await.unwrap();
        assert_eq!(rig.heard("GET /containers/json").is_some(), has_ports);
    }
}

#[tokio::test]
async fn the_host_picks_the_ports_that_podman_would_fix() {
    for (settings, publishes_all, count) in
        [("engine: podman", true, 3), ("engine: podman", false, 1), ("", true, 1)]
    {
        let mut rig = Rig::new(settings, false).await;
        rig.answer("/images/a/json", json!({ "Config": { "ExposedPorts": { "2/udp": {} } } }));
        let host = json!({ "PublishAllPorts": publishes_all, "PortBindings": bindings(7, 1) });
        let description = json!({ "Image": "a", "ExposedPorts": { "1/tcp": {}, "3/tcp": {} }, "HostConfig": host });
        let created = rig.create("/containers", description).await.unwrap();
        let all = created["HostConfig"]["PortBindings"].as_object().unwrap();
        assert_eq!((all.len(), &all["1/tcp"][0]["HostPort"]), (count, &json!("7")));
        assert!(all.values().all(|list| list[0]["HostPort"] != ""));

        let created =
            rig.create("/libpod/containers", json!({ "portmappings": [{ "host_port": 0 }] })).await;
        assert_eq!(created.unwrap()["portmappings"][0]["host_port"] == 0, settings.is_empty());
    }
}

#[tokio::test]
async fn a_port_that_the_engine_has_picked_moves_if_the_host_has_it_in_use() {
    let mut rig = Rig::new("", false).await;
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    let live =
        json!({ "Ports": { "1/tcp": [{ "HostIp": "127.0.0.1", "HostPort": port.to_string() }] } });
    rig.answer(
        "/a/json",
        json!({ "Id": "a", "HostConfig": { "PublishAllPorts": true }, "NetworkSettings": live }),
    );
    let published =
        json!([{ "IP": "127.0.0.1", "PrivatePort": 1, "PublicPort": port, "Type": "tcp" }]);
    rig.answer(
        "/containers/json",
        json!([{ "Id": "a", "Names": [], "Image": "", "State": "running", "Ports": published }]),
    );
    rig.ask("POST /containers/a/start", Value::Null).await.unwrap();
    let status = rig.proxy.ports.status().remove(0);
    assert!(status.error.is_none() && status.address.port() != port);
    let details = rig.ask("GET /containers/a/json", Value::Null).await.unwrap();
    assert_eq!(
        details["NetworkSettings"]["Ports"]["1/tcp"][0]["HostPort"],
        status.address.port().to_string()
    );

    rig.answer("/containers/json", json!([]));
    rig.ask("POST /containers/a/stop", Value::Null).await.unwrap();
    assert!(TcpListener::bind(status.address).is_ok());
}

#[tokio::test]
async fn a_socket_is_carried_unless_the_user_withholds_it_or_a_sandbox_asks() {
    for (settings, is_sandbox, refusal) in [
        ("", false, None),
        ("forward_agent: false", false, Some("--ssh-agent")),
        ("", true, Some("a sandbox gets a socket")),
        ("mounts: ['/']", true, None),
        ("mounts: ['/:off']", false, Some("not shared")),
    ] {
        let mut rig = Rig::new(settings, is_sandbox).await;
        let path = rig.path("keys");
        let _server = UnixListener::bind(&path).unwrap();
        let outcome = rig.bind(&format!("{path}:/a")).await;
        match refusal {
            None => assert_eq!(outcome, Ok(format!("/run/host-services/sockets{path}:/a").into())),
            Some(words) => {
                assert!(outcome.is_err_and(|cause| cause.contains(words)
                    && cause.contains("bind source path does not exist")))
            }
        }
        assert_eq!(rig.heard("sockets"), refusal.is_none().then(|| json!([path])), "{settings}");
    }
}

#[tokio::test]
async fn waylands_socket_is_refused_in_dockers_words() {
    let mut rig = Rig::new("", false).await;
    let path = rig.path("wayland-0");
    let _server = UnixListener::bind(&path).unwrap();
    let refusal = rig.bind(&format!("{path}:/a")).await.unwrap_err();
    assert!(refusal.contains(&format!("bind source path does not exist: {path}")), "{refusal}");
}

#[tokio::test]
async fn podman_gets_no_port_twice() {
    let mut rig = Rig::new("engine: podman", false).await;
    for _ in 0..10 {
        let wanted = json!({ "portmappings": vec![json!({ "host_port": 0 }); 100] });
        let created = rig.create("/libpod/containers", wanted).await.unwrap();
        let mappings = created["portmappings"].as_array().unwrap().iter();
        let ports: BTreeSet<_> = mappings.map(|mapping| mapping["host_port"].as_u64()).collect();
        assert_eq!(ports.len(), 100);
    }
}

#[tokio::test]
async fn a_link_in_a_share_leads_to_no_other_socket() {
    let mut rig = Rig::new("", false).await;
    let [link, other] = ["home/link", "other"].map(|name| rig.path(name));
    let _server = UnixListener::bind(&other).unwrap();
    std::os::unix::fs::symlink(&other, &link).unwrap();
    assert!(rig.bind(&format!("{link}:/a")).await.unwrap_err().contains(&format!("name {other}")));
    // The guest may also put the link there once a socket of that name has been granted.
    let connects =
        |path: &str| crate::platform::sockets::connect_without_links(path.as_ref()).is_ok();
    assert!(connects(&other) && !connects(&link));
}

#[tokio::test]
async fn only_a_subnet_within_the_machines_own_is_refused() {
    let mut rig = Rig::new("", false).await;
    for (subnet, is_admitted) in
        [("192.168.0.0/16", true), ("192.168.211.128/25", false), ("fd00::/64", true)]
    {
        for network in [
            json!({ "IPAM": { "Config": [{ "Subnet": subnet }] } }),
            json!({ "subnets": [{ "subnet": subnet }] }),
        ] {
            assert_eq!(rig.create("/networks", network).await.is_ok(), is_admitted, "{subnet}");
        }
    }
}

#[tokio::test]
async fn a_size_that_the_engine_would_ignore_is_refused() {
    let mut rig = Rig::new("", false).await;
    let limited = |options: Value| json!({ "HostConfig": { "StorageOpt": options } });
    assert!(rig.create("/containers", limited(json!({}))).await.is_ok());
    let refusal = rig.create("/containers", limited(json!({ "size": "1G" }))).await.unwrap_err();
    assert!(refusal.contains("remove the option"), "{refusal}");
}

#[tokio::test]
async fn a_range_is_left_to_the_engine_where_that_would_publish_it_otherwise() {
    let bound = json!({ "Driver": "bridge", "Options": { "com.docker.network.bridge.host_binding_ipv4": "127.0.0.1" } });
    for (settings, version, further, is_taken) in [
        ("", "/v1.43", json!({ "NetworkMode": "plain", "Annotations": { "a": "b" } }), true),
        ("", "", json!({ "NetworkMode": "default" }), true),
        ("", "/v1.42", json!({}), false),
        ("", "", json!({ "NetworkMode": "bound" }), false),
        ("", "", json!({ "NetworkMode": "host" }), false),
        ("", "", json!({ "PublishAllPorts": true }), false),
        ("", "", json!({ "Annotations": 5 }), false),
        ("docker: {ip: 127.0.0.1}", "", json!({}), false),
        ("engine: podman", "", json!({}), false),
    ] {
        let mut rig = Rig::new(settings, false).await;
        rig.answer("/networks/plain", json!({ "Driver": "bridge" }));
        rig.answer("/networks/bound", bound.clone());
        let mut host = further.clone();
        host["PortBindings"] = bindings(1000, 16);
        let created = rig
            .create(&format!("{version}/containers"), json!({ "HostConfig": host }))
            .await
            .unwrap();
        assert_eq!(
            created["HostConfig"]["PortBindings"] == json!({}),
            is_taken,
            "{settings} {version} {further}"
        );
    }
}

#[tokio::test]
async fn a_range_is_forwarded_shown_and_kept_from_others() {
    let mut rig = Rig::new("", false).await;
    let first = free_ports(20);
    let given = bindings(first, 20);
    let host = rig
        .create("/containers", json!({ "HostConfig": { "PortBindings": given } }))
        .await
        .unwrap()["HostConfig"]
        .take();
    let networks = json!({ "Networks": { "inner": { "IPAddress": "10.0.0.2", "Gateway": "" } , "outer": { "IPAddress": "10.0.1.2" } } });
    let summary = json!({ "Id": "a", "Names": ["/a"], "Image": "", "State": "running", "HostConfig": host, "NetworkSettings": networks });
    rig.answer("/a/json", json!({ "Id": "a", "HostConfig": host }));
    rig.answer("/containers/json", json!([summary]));
    for _ in 0..2 {
        rig.ask("POST /containers/a/start", Value::Null).await.unwrap();
        assert_eq!(rig.proxy.ports.status().len(), 20);
    }
    for version in ["", "/v1.45"] {
        let details =
            rig.ask(&format!("GET {version}/containers/a/json"), Value::Null).await.unwrap();
        assert_eq!(details["HostConfig"]["PortBindings"], given);
        let list =
            rig.ask(&format!("GET {version}/containers/json?all=1"), Value::Null).await.unwrap();
        assert_eq!(list[0]["Ports"][19]["PublicPort"], first + 19);
    }
    for (ip, conflicts) in [("127.0.0.1", true), ("", true), ("127.0.0.2", false), ("::", false)] {
        let binding = json!({ "9/tcp": [{ "HostIp": ip, "HostPort": first.to_string() }] });
        rig.answer("/b/json", json!({ "Id": "b", "HostConfig": { "PortBindings": binding } }));
        let outcome = rig.ask("POST /containers/b/start", Value::Null).await;
        assert_eq!(
            outcome.is_err_and(|cause| cause.contains("to the container a")),
            conflicts,
            "{ip}"
        );
    }
    rig.client
        .write_all(b"GET /containers/json HTTP/1.1\r\nConnection: Close\r\n\r\n")
        .await
        .unwrap();
    rig.read_answer().await.unwrap();
    assert_eq!(rig.client.fill_buf().await.unwrap(), b"");
}

#[tokio::test]
async fn a_client_is_told_why_the_engine_cannot_be_reached() {
    let mut rig = Rig::new("", false).await;
    std::fs::remove_file(rig.proxy.machine.agent_socket()).unwrap();
    rig.client = BufReader::new(UnixStream::connect(rig.path("docker.sock")).await.unwrap());
    assert!(rig.ask("GET /_ping", Value::Null).await.unwrap_err().contains("not running"));
}

#[tokio::test]
async fn the_end_of_a_clients_requests_is_passed_on() {
    let mut rig = Rig::new("", false).await;
    rig.client.shutdown().await.unwrap();
    assert_eq!(rig.client.fill_buf().await.unwrap(), b"");
}
