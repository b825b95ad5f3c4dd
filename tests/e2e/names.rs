//! Containers by name, and at any port.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use slipway_tests::{Run, Sandbox};

use crate::Rig;

/// A command that runs until the test is done with it.
pub struct Background(pub Child);

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Starts a server in the background, and returns it with the address that it prints.
pub fn listening(command: &mut std::process::Command) -> (Background, String) {
    let mut child = Background(command.stdout(Stdio::piped()).spawn().unwrap());
    let address = BufReader::new(child.0.stdout.take().unwrap()).lines().next();
    (child, address.expect("an address").unwrap())
}

pub fn curl(home: &Sandbox, arguments: &str) -> Command {
    home.words(&format!("curl --silent --show-error --max-time 300 {arguments}"))
}

/// The proxy's fixed port, which works no matter who holds ports 80 and 443.
pub fn steady_port(home: &Sandbox) -> u64 {
    home.words("slipway status --json").json()["names"]["port"].as_u64().unwrap()
}

/// Starts a container that serves its name over HTTP at `address`.
fn start_server(home: &Sandbox, name: &str, address: &str) {
    let serve = format!(
        "cd /tmp; echo {name} >index.html; busybox httpd -p {address}; echo up; exec sleep 1d"
    );
    home.words(&format!("docker run -d --stop-timeout 0 --name {name} busybox sh -c"))
        .arg(serve)
        .text();
    home.eventually("the server listens", || {
        home.words(&format!("docker logs {name}")).text() == "up"
    });
}

fn check_names(home: &Sandbox) {
    start_server(home, "web", "8123");
    let port = steady_port(home);
    let at = |scheme: &str, name: &str| format!("{scheme}://{name}.slipway.localhost:{port}");
    assert_eq!(curl(home, &at("http", "web")).text(), "web");
    let inside = "docker exec web busybox wget -qO- http://web.slipway.localhost";
    assert_eq!(home.words(inside).text(), "web");

    curl(home, &at("https", "web")).fails(60, &["certificate"]);
    home.shell("slipway trust --print >authority.pem").text();
    let secure =
        format!("--cacert authority.pem --write-out %{{http_version}} {}", at("https", "web"));
    assert_eq!(curl(home, &secure).text(), "web\n2");

    let page = curl(home, &format!("--write-out %{{http_code}} {}", at("http", "other"))).text();
    assert!(page.contains(&at("http", "web")) && page.ends_with("404"), "{page}");
    let rebound = curl(home, &format!("--header Host:example.com {}", at("http", "web"))).text();
    assert_eq!(
        rebound,
        "Slipway: a name must end in .localhost, or be the exact host of an Ingress or an HTTPRoute"
    );
    home.words("docker rm -f web").text();
}

pub fn a_container_answers_by_its_name_on_the_host_and_in_containers(rig: &Rig) {
    let home = rig.up();
    check_names(home);
    let key = home.machine_file("../.authority/1/key.pem").canonicalize().unwrap();
    if !crate::IS_MAC {
        home.in_guest("cat \"$0\"").arg(key).fails(1, &["key.pem"]);
    }
}

/// Responds to one HTTP request with its `X-Forwarded-For` header.
const REPORTER: &str = r#"while read -r name value && [ -n "$value" ]; do
    case $name in [Xx]-[Ff]orwarded-[Ff]or:) client=$value ;; esac
done
printf 'HTTP/1.0 200 OK\r\n\r\n%s\n' "$client"
"#;

fn start_reporter(home: &Sandbox, name: &str, flags: &str) {
    let serve = r#"printf %s "$0" >/tmp/server; exec busybox nc -ll -p 80 -e sh /tmp/server"#;
    home.words(&format!("docker run -d --stop-timeout 0 --name {name} {flags} busybox sh -c"))
        .args([serve, REPORTER])
        .text();
    home.eventually("the server listens", || {
        home.words(&format!("docker exec {name} cat /proc/net/tcp /proc/net/tcp6"))
            .text()
            .contains(":0050 ")
    });
}

fn check_isolation(home: &Sandbox) {
    home.shell("docker network create names-front; docker network create --internal names-back")
        .text();
    start_reporter(home, "outsider", "--label dev.slipway.allow-origins=https://app.example");
    start_reporter(home, "api", "--network names-front");
    start_reporter(home, "vault", "--network names-back");
    start_reporter(home, "admin", "--network names-back --label dev.slipway.allow-internal=true");
    let port = steady_port(home);

    let fetch_in = |client: &str, arguments: &str| {
        home.words(&format!("docker exec {client} busybox wget -qO- {arguments}"))
    };
    let by_gateway = format!("--header Host:api.slipway.localhost http://192.168.211.1:{port}");
    for arguments in [
        "http://vault.slipway.localhost",
        "http://admin.slipway.localhost",
        "http://api.slipway.localhost",
        by_gateway.as_str(),
    ] {
        fetch_in("outsider", arguments).fails(1, &["403"]);
    }
    home.words("docker network connect names-front vault").text();
    let inspection = home.words("docker inspect vault").json();
    let address = &inspection[0]["NetworkSettings"]["Networks"]["names-front"]["IPAddress"];
    let claiming = "--header X-Forwarded-For:127.0.0.1 http://api.slipway.localhost";
    assert_eq!(fetch_in("vault", claiming).text(), address.as_str().unwrap());
    home.words("docker network disconnect names-front vault").text();

    let url = |name: &str| format!("http://{name}.slipway.localhost:{port}");
    assert!(curl(home, &url("vault")).text().contains("dev.slipway.allow-internal=true"));
    assert_eq!(curl(home, &url("admin")).text(), "127.0.0.1");

    let post_from = |origin: &str, name: &str| {
        let headers = format!("-H Origin:{origin} -H Sec-Fetch-Site:cross-site");
        curl(home, &format!("-X POST {headers} {}", url(name))).text()
    };
    for (origin, name) in [("https://app.example", "api"), ("https://other.example", "outsider")] {
        assert!(post_from(origin, name).contains("a page of another site"), "{origin} {name}");
    }
    assert_eq!(post_from("https://app.example", "outsider"), "127.0.0.1");
    assert_eq!(post_from("http://localhost:3000", "api"), "127.0.0.1");
    home.shell("docker rm -f outsider api vault admin; docker network rm names-front names-back")
        .text();
}

pub fn a_name_opens_no_other_network_and_serves_no_other_site(rig: &Rig) {
    check_isolation(rig.up());
}

/// Needs a host on which port 80 is not privileged.
pub fn port_80_is_the_proxys_until_a_container_wants_it(rig: &Rig) {
    let home = rig.up();
    let url = || home.words("slipway status --json").json()["names"]["url"].take();
    let fetch = |name: &str, port: u64| {
        let header = format!("--header Host:{name}.slipway.localhost");
        home.words(&format!("busybox wget -qO- {header} http://127.0.0.1:{port}")).text()
    };
    start_server(home, "web", "80");
    assert_eq!((url(), fetch("web", 80)), ("http://slipway.localhost".into(), "web".into()));
    home.words("docker run -d --name holder --stop-timeout 0 -p 80:80 busybox sh -c")
        .arg("cd /tmp; echo holder >index.html; busybox httpd; echo up; exec sleep 1d")
        .text();
    home.eventually("it listens", || home.words("docker logs holder").text() == "up");
    let port = steady_port(home);
    assert_eq!([fetch("web", 80), fetch("web", port)], ["holder", "web"]);
    assert_eq!(url(), format!("http://slipway.localhost:{port}"));
    home.words("docker rm -f web holder").text();
}

pub fn forward_and_proxy_reach_any_port(rig: &Rig) {
    let home = rig.up();
    start_server(home, "db", "5432");
    start_server(home, "shy", "127.0.0.1:9229");
    let by_name = curl(home, &format!("http://shy.slipway.localhost:{}", steady_port(home))).text();
    assert!(by_name.contains("no port that listens at 0.0.0.0"), "{by_name}");
    let (_forward, address) = listening(&mut home.words("slipway forward shy:9229"));
    assert_eq!(curl(home, &format!("http://{address}")).text(), "shy");
    home.words("slipway forward absent:1")
        .fails(1, &["no running container, pod or Service is absent"]);

    let (_proxy, proxy) = listening(&mut home.words("slipway proxy"));
    let ip =
        home.words("docker inspect -f {{.NetworkSettings.Networks.bridge.IPAddress}} db").text();
    for way in ["--socks5-hostname", "--proxy", "--proxytunnel --proxy"] {
        for host in ["db", &ip] {
            assert_eq!(curl(home, &format!("{way} {proxy} http://{host}:5432")).text(), "db");
        }
    }
    let taken = proxy.rsplit(':').next().unwrap();
    home.words(&format!("slipway proxy --port {taken}")).fails(1, &["another program"]);
    home.words("docker rm -f db shy").text();
    check_a_compose_service_is_found_and_its_port_is_shown(home);
}

fn check_a_compose_service_is_found_and_its_port_is_shown(home: &Sandbox) {
    let port = slipway_tests::free_port();
    let labels = "-l com.docker.compose.project=shop -l com.docker.compose.service=db";
    home.words(&format!("docker run -d --name shop-db-1 {labels} -p {port}:5432 busybox sh -c"))
        .arg("cd /tmp; echo shop >index.html; exec busybox httpd -f -p 5432")
        .text();
    let (_forward, address) = listening(&mut home.words("slipway forward db:5432"));
    home.eventually("the service answers", || {
        curl(home, &format!("http://{address}")).outcome().stdout.trim() == "shop"
    });
    let listed = home.words("slipway ps").text();
    assert!(listed.contains(&format!("{port}->5432/tcp")), "{listed}");
    let status = home.words("slipway status").text();
    assert!(status.contains(&format!(":{port}/tcp (shop-db-1)")), "{status}");
    home.words("docker rm -f shop-db-1").text();
}

pub fn rootless_podman_has_names_a_shell_volumes_and_images_for_nodes(rig: &Rig) {
    rig.kit.add_images(&["--engine", "podman-rootless"]).unwrap();
    let home = &Sandbox::new(&rig.kit);
    home.words(&format!("slipway up --backend {} --engine podman-rootless", rig.backend)).text();
    home.words("docker import").arg(rig.kit.busybox_image()).arg("busybox").text();
    check_names(home);
    check_isolation(home);
    crate::debug::check_shells(home);
    crate::volumes::check_copies(home);
    check_image_is_served_to_nodes(home);
}

/// Requests an image from a container, with the headers that a node sends.
fn check_image_is_served_to_nodes(home: &Sandbox) {
    home.words("docker tag busybox localhost/app:dev").text();
    let token = home.in_guest("cat /etc/slipway/images.json").json()["token"].take();
    let fetch = |token: &str, object: &str, filter: &str| {
        let headers = format!("--header Cookie:{token} --header x-slipway-engine:1");
        let url = format!("http://192.168.211.3:1009/v2/library/app/{object}?ns=docker.io");
        let mut command = home.words("docker run --rm busybox sh -o pipefail -c");
        command.arg(format!("busybox wget -qO- {headers} '{url}' | busybox {filter}"));
        command
    };
    fetch("guessed", "manifests/dev", "cat").fails(1, &["404"]);
    let token = token.as_str().unwrap();
    let layer = fetch(token, "manifests/dev", "cat").json()["layers"][0]["digest"].take();
    let layer = layer.as_str().unwrap();
    assert_eq!(fetch(token, &format!("blobs/{layer}"), "sha256sum").text()[..64], layer[7..]);
}

/// Serves one request: the WebSocket, or a page that opens it and reports the message back.
const SERVER: &str = r#"read -r _ path _
while read -r name value && [ -n "$value" ]; do
    [ "$name" != Sec-WebSocket-Key: ] || key=$(echo "$value" | busybox tr -d '\r')
done
if [ -n "$key" ]; then
    sum=$(printf %s258EAFA5-E914-47DA-95CA-C5AB0DC85B11 "$key" | busybox sha1sum | busybox cut -c -40)
    printf 'HTTP/1.1 101 Switching\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: %s\r\n\r\n' \
        "$(echo "$sum" | busybox xxd -r -p | busybox base64)"
    busybox head -c 1 >/dev/null
    printf '\201\004pong'
    exec cat >/dev/null
fi
echo "$path" >>/tmp/paths
printf 'HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n'
echo '<script>const socket = new WebSocket(`wss://${location.host}`); socket.onopen = () => socket.send("ping");
    socket.onmessage = message => fetch(`/heard/${message.data}/${isSecureContext}`)</script>'
"#;
const PROJECT: &str = "name: shop\nservices: {web: {image: busybox, stop_signal: SIGKILL, volumes: ['./server:/server'], \
    command: 'busybox nc -ll -p 3000 -e sh /server'}}";

pub fn a_browser_opens_a_compose_service_with_https_and_a_websocket(rig: &Rig) {
    let home = rig.up();
    home.add_docker_plugin("docker-compose");
    fs::write(home.path("server"), SERVER).unwrap();
    fs::write(home.path("shop.yaml"), PROJECT).unwrap();
    home.shell("docker compose -f shop.yaml up -d; slipway trust").text();
    let url = format!("https://web.shop.slipway.localhost:{}", steady_port(home));
    home.eventually("the server listens", || {
        curl(home, &format!("-k {url}")).text().contains("<script>")
    });
    let browser = |flag: &str| {
        let quiet = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync";
        let mut command = home
            .words(&format!("chromium --headless {quiet} --user-data-dir=browser {flag} {url}"));
        command.args(nix::unistd::geteuid().is_root().then_some("--no-sandbox"));
        command
    };
    let open =
        Background(browser("--remote-debugging-port=0").stderr(Stdio::null()).spawn().unwrap());
    home.eventually("the page has heard the server", || {
        home.words("docker exec shop-web-1 cat /tmp/paths").text().contains("/heard/pong/true")
    });
    drop(open);
    home.words("slipway trust --remove").text();
    assert!(browser("--dump-dom").outcome().stderr.contains("ERR_CERT_AUTHORITY_INVALID"));
    home.words("docker compose -f shop.yaml down").text();
}
