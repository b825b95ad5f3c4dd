//! The proxy between curl and servers of the test's own. A mock of the guest's network joins them.

use std::net::SocketAddr;

use hyper::body::Incoming;
use hyper::{Method, Request, StatusCode};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};

use super::*;
use crate::config::{Secret, Table, Variable, isolation};
use crate::http_relay;

const VALUE: &str = "the-real-token";

async fn listen<F: Future<Output = ()> + Send + 'static>(
    serve: impl Fn(TcpStream) -> F + Send + 'static,
) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        loop {
            let client = listener.accept().await.unwrap().0;
            tokio::spawn(serve(client));
        }
    });
    address
}

struct Rig {
    directory: tempfile::TempDir,
    proxy: Arc<EgressProxy>,
    /// The server accepts plain HTTP and TLS for any name, and also acts as a proxy to itself.
    server: SocketAddr,
    /// The head of each request received, which the server also echoes as its response.
    heard: Arc<Mutex<Vec<String>>>,
}

async fn serve(client: TcpStream, certificates: Arc<Certificates>, heard: Arc<Mutex<Vec<String>>>) {
    let (local_address, mut first) = (client.local_addr().unwrap(), [0]);
    client.peek(&mut first).await.unwrap();
    let mut client: Stream = Box::new(client);
    if first == [tls::HANDSHAKE] {
        let mut hello = Vec::new();
        let name = tls::read_hello(&mut client, &mut hello).await.unwrap();
        let acceptor = certificates.acceptor(&name.unwrap()).await.unwrap();
        let Ok(secured) = acceptor.accept(rewound(hello, client)).await else { return };
        client = Box::new(secured);
    }
    let answer = move |mut request: Request<Incoming>| {
        let headers = request
            .headers()
            .iter()
            .map(|header| format!("{}: {}\n", header.0, header.1.to_str().unwrap()));
        let mut head =
            format!("{} {}\n{}", request.method(), request.uri(), headers.collect::<String>());
        heard.lock().unwrap().push(head.clone());
        if request.method() == Method::CONNECT {
            let client = hyper::upgrade::on(&mut request);
            tokio::spawn(async move {
                http_relay::tunnel(client, TcpStream::connect(local_address).await?).await
            });
            head.clear();
        }
        async { http_relay::page(StatusCode::OK, "text/plain", head) }
    };
    http_relay::serve(client, answer).await;
}

impl Rig {
    async fn new(trusts_the_server: bool) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let [ours, servers] = ["ours", "servers"].map(|name| directory.path().join(name));
        let files = [&ours, &servers]
            .map(|directory| Authority::open_for_secrets(directory).unwrap().certificate_file);
        let bundle = files.each_ref().map(|file| std::fs::read(file).unwrap()).concat();
        std::fs::write(directory.path().join("bundle.pem"), bundle).unwrap();

        let heard = Arc::new(Mutex::default());
        let of_server = (
            Arc::new(Certificates::new(move || Authority::open_for_secrets(&servers))),
            Arc::clone(&heard),
        );
        let server =
            listen(move |client| serve(client, of_server.0.clone(), of_server.1.clone())).await;
        let name = Variable("TOKEN".into());
        let hosts =
            crate::config::Several(vec![format!("api.test:{}", server.port()).parse().unwrap()]);
        let secrets = Table([(name.clone(), Secret { hosts })].into());
        let allowed = Some(["api.test", "open.test"].map(|host| host.parse().unwrap()).into());
        let mut proxy_logins = ProxyLogins::default();
        proxy_logins.withhold("HTTP_PROXY", "http://me:word@proxy.test");
        let proxy = Arc::new(EgressProxy {
            proxy_logins,
            machine: Machine::sandbox_at(directory.path().into()),
            restrictions: Restrictions { allowed, ..Restrictions::default() },
            secrets: Secrets::new(&secrets, vec![(&name, VALUE.into())]),
            certificates: Certificates::new(move || Authority::open_for_secrets(&ours)),
            roots: Roots::new(files[1..].iter().filter(|_| trusts_the_server).cloned().collect()),
            logged: Mutex::default(),
        });
        Self { directory, proxy, server, heard }
    }

    /// What curl prints. In `arguments`, `PORT` is the server's, and `TOKEN` the placeholder.
    async fn curl(&self, is_proxy: bool, arguments: &str) -> String {
        let names = Some(vec!["api.test".into(), "open.test".into()]);
        let (proxy, address) = (Arc::clone(&self.proxy), self.server);
        let network = listen(move |guest| {
            let (proxy, names) = (Arc::clone(&proxy), names.clone());
            async move {
                if is_proxy {
                    return proxy.serve_client_of_proxy(guest, address).await;
                }
                let server = TcpStream::connect(address).await.unwrap();
                let unread = proxy.inspect(guest, server, Upstream::at(address), names).await;
                if let Ok(Some((mut guest, mut server))) = unread {
                    let _ = tokio::io::copy_bidirectional(&mut guest, &mut server).await;
                }
            }
        });
        let route = match is_proxy {
            true => format!("--proxy slipway:HTTP_PROXY@{}", network.await),
            false => format!("--connect-to ::{}", network.await),
        };
        let common = format!("-sS --cacert bundle.pem {route}");
        let arguments = arguments
            .replace("--next", &format!("--next {common}"))
            .replace("PORT", &self.server.port().to_string())
            .replace("TOKEN", &isolation::placeholder(&Variable("TOKEN".into())));
        let mut curl = tokio::process::Command::new("curl");
        curl.env_clear()
            .current_dir(&self.directory)
            .args(common.split(' ').chain(arguments.split(' ')));
        let output = curl.output().await.unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    }

    fn take_heard(&self) -> String {
        std::mem::take(&mut *self.heard.lock().unwrap()).concat()
    }

    fn refused(&self) -> Vec<String> {
        let events = egress_log::read(&self.proxy.machine).into_iter();
        events.map(|event| Destination { port: None, ..event.destination }.to_string()).collect()
    }
}

#[tokio::test]
async fn an_allowed_name_opens_no_other_site_at_its_address() {
    let rig = Rig::new(true).await;
    for scheme in ["http", "https"] {
        assert!(
            rig.curl(false, &format!("{scheme}://open.test:PORT/fine")).await.contains("/fine")
        );
    }
    let second = "http://open.test:PORT/ --next -H Host:second.test http://open.test:PORT/";
    for (arguments, answer) in [
        ("https://sni.test:PORT/", "curl: (35)"),
        ("https://127.0.0.1:PORT/", "curl: (35)"),
        ("http://host.test:PORT/", "`allow: [\"host.test:"),
        (second, "`allow: [\"second.test:"),
        ("--request-target http://target.test/ http://open.test:PORT/", "one host"),
        ("--http2-prior-knowledge http://h2.test:PORT/", "h2.test"),
        ("-H Host:front.test https://api.test:PORT/", "`allow: [\"front.test:"),
    ] {
        let said = rig.curl(false, arguments).await;
        assert!(said.contains(answer), "{arguments}: {said}");
    }
    rig.curl(false, "-H Connection:upgrade -H Upgrade:h2c,other http://open.test:PORT/").await;
    let heard = rig.take_heard();
    assert!(heard.matches(".test").count() == 4 && !heard.contains("h2c"), "{heard}");
    assert_eq!(
        rig.refused().join(" "),
        "sni.test 127.0.0.1 host.test second.test h2.test front.test"
    );
}

#[tokio::test]
async fn a_secret_goes_only_into_headers_for_its_verified_server_and_never_comes_back() {
    let rig = Rig::new(true).await;
    for version in ["--http1.1", "--http2", "--http2 -H Content-Type:application/grpc"] {
        let arguments =
            format!("{version} -u me:TOKEN -H X-Key:key=TOKEN https://api.test:PORT/TOKEN");
        let (answer, heard) = (rig.curl(false, &arguments).await, rig.take_heard());
        let basic = "bWU6dGhlLXJlYWwtdG9rZW4=";
        let expected = ["/slipway-secret-", &format!("Basic {basic}\n"), &format!("key={VALUE}\n")];
        assert!(expected.iter().all(|line| heard.contains(line)), "{heard}");
        let stars = |text: &str| "*".repeat(text.len());
        assert_eq!(answer, heard.replace(basic, &stars(basic)).replace(VALUE, &stars(VALUE)));
    }
    for url in ["http://api.test:PORT/", "https://open.test:PORT/"] {
        rig.curl(false, &format!("-H X-Key:TOKEN {url}")).await;
        assert!(rig.take_heard().contains("x-key: slipway-secret-"), "{url}");
    }

    let rig = Rig::new(false).await;
    let answer = rig.curl(false, "-H X-Key:TOKEN https://api.test:PORT/").await;
    assert!(answer.contains("is not verified") && rig.take_heard().is_empty(), "{answer}");
}

#[tokio::test]
async fn the_users_proxy_is_asked_only_for_what_is_allowed() {
    let rig = Rig::new(true).await;
    rig.curl(true, "http://open.test/plain --next -H X-Key:TOKEN https://api.test:PORT/").await;
    let heard = rig.take_heard();
    assert!(heard.contains("GET http://open.test/plain") && heard.contains(VALUE), "{heard}");
    assert_eq!(heard.matches("proxy-authorization: Basic bWU6d29yZA==").count(), 2);
    assert!(rig.curl(true, "-X TRACE http://open.test/").await.contains("cannot send TRACE"));

    assert!(rig.curl(true, "http://other.test/").await.contains("`allow: [\"other.test:80\"]`"));
    assert!(rig.curl(true, "https://10.0.0.1/").await.contains("403"));
    assert!(rig.curl(true, "--connect-to ::open.test: https://sni.test/").await.contains("(35)"));
    assert!(!rig.take_heard().contains("GET"));
    assert_eq!(rig.refused(), ["other.test", "10.0.0.1", "sni.test"]);
}

#[tokio::test]
async fn another_protocol_passes_whichever_side_begins() {
    let rig = Rig::new(true).await;
    for (greeting, request) in [("220 ready\r\n", ""), ("", "SSH-2.0-test\r\n"), ("", "ruok")] {
        let [(mut client, ours), (mut server, theirs)] = [(); 2].map(|()| tokio::io::duplex(99));
        let (upstream, names) = (Upstream::at(rig.server), Some(Vec::new()));
        tokio::spawn(Arc::clone(&rig.proxy).inspect(ours, theirs, upstream, names));
        server.write_all(greeting.as_bytes()).await.unwrap();
        client.write_all(request.as_bytes()).await.unwrap();
        for (stream, text) in [(&mut client, greeting), (&mut server, request)] {
            let mut heard = vec![0; text.len()];
            stream.read_exact(&mut heard).await.unwrap();
            assert_eq!(heard, text.as_bytes());
        }
    }
}

#[tokio::test]
async fn a_pause_within_a_request_opens_no_other_site() {
    let rig = Rig::new(true).await;
    let [(mut client, ours), (mut server, theirs)] = [(); 2].map(|()| tokio::io::duplex(999));
    let (upstream, names) = (Upstream::at(rig.server), Some(vec!["open.test".into()]));
    tokio::spawn(Arc::clone(&rig.proxy).inspect(ours, theirs, upstream, names));
    client.write_all(b"GET").await.unwrap();
    server.read_exact(&mut [0; 3]).await.unwrap();
    client.write_all(b" / HTTP/1.0\r\nHost: other.test\r\n\r\n").await.unwrap();
    let mut answer = String::new();
    client.read_to_string(&mut answer).await.unwrap();
    assert!(answer.starts_with("HTTP/1.0 403") && rig.take_heard().is_empty(), "{answer}");
    assert_eq!(server.read(&mut [0]).await.unwrap(), 0);
}
