//! A Compose project of real servers, through all that can happen to a machine in a day.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Stdio;

use anyhow::Result;
use nix::sys::signal::Signal;
use slipway_images::archive::TarWriter;
use slipway_images::debian::Lock;
use slipway_images::{Architecture, Silent};
use slipway_tests::{Kit, Run, Sandbox, cluster, free_port};

use crate::Rig;
use crate::lifecycle::{boot_id, signal_the_vmm, state};

const IMAGE: &str = "stack.tar";
const PLUGIN: &str = "docker-compose";

const PROJECT: &str = r#"
x-service: &service {image: debian, restart: unless-stopped, init: true}
services:
  db:
    <<: *service
    environment: {PGDATA: /data, PGUSER: postgres, PATH: "/usr/lib/postgresql/17/bin:/usr/bin"}
    volumes: ["${DATA}:/data"]
    stop_signal: SIGINT
    command:
      - sh
      - -ec
      - |
        chown postgres /data; chmod 700 /data; as='setpriv --reuid postgres --regid postgres --clear-groups'
        if ! test -e /data/PG_VERSION; then
          $$as initdb --no-locale --data-checksums --auth trust; echo 'host all all all trust' >>/data/pg_hba.conf
        fi
        exec $$as postgres -c listen_addresses=* -c jit=off -k /tmp
    healthcheck: {test: [CMD, pg_isready, -h, localhost], interval: 5s, timeout: 1m, retries: 1000}
  cache:
    <<: *service
    volumes: [cache:/data]
    command: redis-server --dir /data --appendonly yes --appendfsync always --protected-mode no
  app:
    <<: *service
    image: app
    build: .
    depends_on: {db: {condition: service_healthy}, cache: {condition: service_started}}
    volumes: [./src:/src]
    command: python3 -B -m flask --app /src/app.py run --reload --host 0.0.0.0
    develop: {watch: [{action: rebuild, path: version}]}
  proxy:
    <<: *service
    ports: ["127.0.0.1:${PORT}:80"]
    volumes: [./nginx.conf:/nginx.conf:ro]
    command: nginx -c /nginx.conf -e stderr
volumes: {cache: {}, rows: {}}
"#;
const NGINX: &str = "daemon off; user root; events {}
    http { access_log off; resolver 127.0.0.11 valid=1s ipv6=off; server { location / { set $app app:5000; proxy_pass http://$app; } } }";
/// `/add` stores a row and counts it.
const APPLICATION: &str = r#"import flask, psycopg2, redis
app = flask.Flask(__name__)

@app.get("/")
@app.get("/<action>")
def page(action=None):
    cache = redis.Redis("cache")
    with psycopg2.connect(host="db", user="postgres") as database, database.cursor() as rows:
        rows.execute("create table if not exists visits ()")
        if action == "add":
            rows.execute("insert into visits default values")
            cache.incr("visits")
        rows.execute("select count(*) from visits")
        return f"hello {open('/version').read()} {rows.fetchone()[0]} {int(cache.get('visits') or 0)}"
"#;
/// pgbench adds each amount to an account, a branch and the history in one transaction.
const IS_BALANCED: &str = "select (select sum(abalance) from pgbench_accounts) = sum(delta) \
    and (select sum(bbalance) from pgbench_branches) = sum(delta) from pgbench_history";

/// The emulated host can fetch nothing, so the image and the plugin are added to the kit first.
pub fn add_to(kit: &Kit) -> Result<()> {
    let (clients, cache) = slipway_tests::packages()?;
    if !crate::IS_MAC {
        let path = format!("usr/libexec/docker/cli-plugins/{PLUGIN}");
        slipway_tests::extract(&clients, PLUGIN, &path, &kit.program(PLUGIN))?;
    }
    let lock = Lock::parse(match Architecture::HOST {
        Architecture::Amd64 => include_str!("../fixtures/stack.amd64.lock"),
        Architecture::Arm64 => include_str!("../fixtures/stack.arm64.lock"),
    })?;
    let mut image = TarWriter::create(&kit.directory.join(IMAGE))?;
    for (_, package) in lock.fetch(&["stack"], &cache, &Silent)? {
        image.package(&package)?;
    }
    ["bin", "lib", "lib64"]
        .iter()
        .try_for_each(|name| image.symlink(name, &format!("usr/{name}")))?;
    ["run", "var/lib/nginx"].iter().try_for_each(|name| image.directory(name, 0o755))?;
    image.directory("tmp", 0o1777)?;
    image.file("etc/passwd", 0o644, b"root:x:0:0::/:/bin/sh\npostgres:x:999:999::/:/bin/sh\n")?;
    image.file("etc/group", 0o644, b"root:x:0:\npostgres:x:999:\n")?;
    Ok(image.finish()?)
}

struct Project {
    home: Sandbox,
    port: u16,
}

impl Project {
    fn start(rig: &Rig) -> Self {
        let home = Sandbox::new(&rig.kit);
        home.shell("mkdir -p .docker/cli-plugins project/src").text();
        symlink(
            home.shell(&format!("command -v {PLUGIN}")).text(),
            home.path(".docker/cli-plugins").join(PLUGIN),
        )
        .unwrap();
        let project = Self { home, port: free_port() };
        for (name, text) in [
            ("compose.yaml", PROJECT),
            ("nginx.conf", NGINX),
            ("src/app.py", APPLICATION),
            ("Dockerfile", "FROM debian\nCOPY version /"),
            (".dockerignore", "data"),
            ("version", "one"),
        ] {
            project.write(name, text);
        }
        project.home.words(&format!("slipway up --backend {} --memory 2", rig.backend)).text();
        project.home.words("docker import").arg(rig.kit.directory.join(IMAGE)).arg("debian").text();
        project
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.home.path("project").join(name), text).unwrap();
    }

    fn compose(&self, arguments: &str) -> std::process::Command {
        let mut command = self.home.words(&format!("docker compose {arguments}"));
        command.current_dir(self.home.path("project"));
        command
    }

    fn up_with_data_in(&self, place: &str) {
        self.write(".env", &format!("DATA={place}\nPORT={}", self.port));
        self.compose("build").text();
        self.compose("up --wait").text();
    }

    fn page(&self, path: &str) -> String {
        cluster::fetch(&self.home, &format!("http://127.0.0.1:{}/{path}", self.port))
    }

    fn shows(&self, text: &str) {
        self.home.eventually(text, || self.page("") == text);
        println!("the page shows: {text}");
    }

    fn query(&self, sql: &str) -> String {
        self.compose("exec db psql -h localhost -Atc").arg(sql).text()
    }

    fn kill_the_vmm_during_pgbench(&self) {
        let home = &self.home;
        self.compose("exec db pgbench -h localhost -i").text();
        let mut pgbench = self.compose("exec db pgbench -h localhost -n -c 2 -T 3600");
        let mut pgbench = pgbench.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let transactions =
            || self.query("select count(*) from pgbench_history").parse::<u32>().unwrap();
        home.eventually("pgbench is at work", || transactions() > 50);
        let committed = transactions();
        signal_the_vmm(home, Signal::SIGKILL);
        pgbench.wait().unwrap();
        home.eventually("the machine stops", || state(home) == "stopped");
        home.words("slipway up").text();
        home.eventually("the database is back", || !self.page("").is_empty());
        assert!(transactions() >= committed);
        assert_eq!(self.query(IS_BALANCED), "t");
    }
}

pub fn a_compose_stack_comes_back_whole(rig: &Rig) {
    let project = Project::start(rig);
    let home = &project.home;
    project.up_with_data_in("./data");
    project.shows("hello one 0 0");
    assert_eq!(project.page("add"), "hello one 1 1");
    project.write("src/app.py", &APPLICATION.replace("hello", "edited"));
    project.shows("edited one 1 1");

    let mut watch = project
        .compose("watch --no-up")
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    home.eventually("the image is built again", || {
        // Write the file on each attempt, since the client may not be watching yet.
        project.write("version", "two");
        (0..60).any(|_| {
            std::thread::sleep(std::time::Duration::from_secs(2));
            project.page("") == "edited two 1 1"
        })
    });
    watch.kill().and_then(|()| watch.wait()).unwrap();

    for (place, rows) in [("./data", 1), ("rows", 0)] {
        let page = format!("edited two {rows} 1");
        project.up_with_data_in(place);
        project.shows(&page);
        if crate::saves_memory(rig.backend) {
            let boot = boot_id(home);
            home.shell("slipway down --suspend; slipway up").text();
            assert_eq!(boot_id(home), boot);
            project.shows(&page);
        }
        home.shell("slipway down; slipway up").text();
        project.shows(&page);
        project.kill_the_vmm_during_pgbench();
        project.shows(&page);
    }
    assert!(home.path("project/data/PG_VERSION").exists());
}
