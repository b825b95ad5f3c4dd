//! A temporary home directory, in which a test runs the real programs.

use std::io::Write;
use std::net::TcpListener;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::Kit;

pub struct Sandbox {
    home: tempfile::TempDir,
    links: tempfile::TempDir,
    programs: PathBuf,
    cache: PathBuf,
    pub relays_shares: bool,
}

const RELAY_VARIABLE: &str = "SLIPWAY_TEST_RELAY";

#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// Ways to run a command to completion. On failure they panic with its output.
pub trait Run {
    fn feed(&mut self, input: &[u8]) -> Outcome;

    fn outcome(&mut self) -> Outcome {
        self.feed(b"")
    }

    /// Asserts that the command succeeds, and returns its trimmed stdout.
    #[track_caller]
    fn text(&mut self) -> String {
        let outcome = self.outcome();
        assert_eq!(outcome.code, Some(0), "\n{}{}", outcome.stdout, outcome.stderr);
        outcome.stdout.trim().into()
    }

    #[track_caller]
    fn json(&mut self) -> serde_json::Value {
        serde_json::from_str(&self.text()).expect("the output is JSON")
    }

    /// Asserts that the command exits with `code`, and that its stderr contains each of `words`.
    #[track_caller]
    fn fails(&mut self, code: i32, words: &[&str]) {
        let outcome = self.outcome();
        let has_all = words.iter().all(|word| outcome.stderr.contains(word));
        assert!(
            outcome.code == Some(code) && has_all,
            "wanted {code} and {words:?}, got {:?}:\n{}",
            outcome.code,
            outcome.stderr
        );
    }
}

impl Run for Command {
    fn feed(&mut self, input: &[u8]) -> Outcome {
        let child =
            self.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = child.unwrap_or_else(|error| panic!("cannot run {self:?}: {error}"));
        let mut stdin = child.stdin.take().expect("a pipe");
        let output = std::thread::scope(|scope| {
            scope.spawn(move || stdin.write_all(input));
            child.wait_with_output().expect("the child's output")
        });
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Outcome {
            code: output.status.code(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }
}

/// A loopback port that is currently free.
pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0")
        .and_then(|listener| listener.local_addr())
        .expect("a port")
        .port()
}

/// A directory that is not shared by default, unlike those in `/tmp`.
pub fn unshared_directory() -> tempfile::TempDir {
    tempfile::tempdir_in("/var/tmp").expect("a temporary directory")
}

/// The seed for every random order and delay in the tests.
pub fn seed() -> Option<u64> {
    std::env::var("SLIPWAY_TEST_SEED").ok().map(|text| text.parse().expect("a number"))
}

impl Sandbox {
    pub fn new(kit: &Kit) -> Self {
        // Every path that Slipway writes must survive these characters, and socket paths must
        // survive this length.
        Self::named(kit, "it's $5 at José's café on the long Königsallee,")
    }

    /// A home whose path has no comma, which Docker's `--mount` would reject.
    pub fn plainly_named(kit: &Kit) -> Self {
        Self::named(kit, "home-")
    }

    /// A home that uses `program` as `slipway`. Its path is short enough for any release.
    pub fn with_program(kit: &Kit, program: &Path) -> Self {
        let this = Self::named(kit, "home,");
        symlink(program, this.links.path().join("slipway")).expect("a link");
        this
    }

    fn named(kit: &Kit, prefix: &str) -> Self {
        let home =
            tempfile::Builder::new().prefix(prefix).tempdir().expect("a temporary directory");
        let links = tempfile::tempdir().expect("a temporary directory");
        let relays_shares = std::env::var_os(RELAY_VARIABLE).is_some();
        let this = Self {
            home,
            links,
            programs: kit.directory.join("bin"),
            cache: kit.cache(),
            relays_shares,
        };
        symlink(this.machine_file(""), this.links.path().join("machine")).expect("a link");
        this
    }

    /// The `qemu` backend then serves this home's shares as on a Mac.
    pub fn with_relayed_shares(mut self) -> Self {
        self.relays_shares = true;
        self
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    /// The first word is the program, which sees none of the real user's settings.
    pub fn command(&self, argv: &[&str]) -> Command {
        let (links, programs) = (self.links.path().display(), self.programs.display());
        let search_path =
            format!("{links}:{programs}:{}", std::env::var("PATH").unwrap_or_default());
        let mut command = Command::new(argv[0]);
        command.args(&argv[1..]).current_dir(&self.home).env_clear().env("PATH", search_path);
        command.env("HOME", self.home.path()).env("SLIPWAY_CACHE", &self.cache);
        command.envs(self.relays_shares.then_some((RELAY_VARIABLE, "1")));
        command
    }

    /// A command line whose words hold no spaces.
    pub fn words(&self, line: &str) -> Command {
        self.command(&line.split(' ').collect::<Vec<_>>())
    }

    pub fn shell(&self, script: &str) -> Command {
        self.command(&["sh", "-ec", script])
    }

    /// Runs a script as root in the guest.
    pub fn in_guest(&self, script: &str) -> Command {
        self.command(&["slipway", "ssh", "--", "sudo", "bash", "-ec", script])
    }

    /// Runs a script as root in the guest, in this home directory and with `./probe` there.
    pub fn in_shared_home(&self, script: &str) -> Command {
        if !self.path("probe").exists() {
            std::fs::copy(self.programs.join("slipway-probe"), self.path("probe"))
                .expect("the probe");
        }
        let mut command = self.in_guest(&format!("cd \"$0\"; {script}"));
        command.arg(self.home.path());
        command
    }

    /// Writes the `slipway.yaml` of a directory in this home, and consents to it.
    pub fn configure(&self, directory: &str, settings: impl ToString) {
        let directory = self.path(directory);
        std::fs::write(directory.join("slipway.yaml"), settings.to_string()).expect("the settings");
        self.words("slipway allow").current_dir(directory).text();
    }

    pub fn add_docker_plugin(&self, name: &str) {
        let plugins = self.path(".docker/cli-plugins");
        std::fs::create_dir_all(&plugins).expect("the plugins' directory");
        if cfg!(target_os = "macos") {
            let installed = self.shell(&format!("command -v {name}")).text();
            return symlink(installed, plugins.join(name)).expect("a link");
        }
        let lock = crate::packages().expect("the lock").0;
        let path = format!("usr/libexec/docker/cli-plugins/{name}");
        crate::extract(&lock, name, &path, &plugins.join(name)).expect("the plugin");
    }

    /// The part of this home's path that no program has to quote.
    pub fn mark(&self) -> String {
        self.path("").to_string_lossy().rsplit(',').next().unwrap_or_default().to_owned()
    }

    /// The `/proc` directories of the processes that have this home in their arguments.
    pub fn processes(&self) -> Vec<PathBuf> {
        let mark = self.mark();
        let all = std::fs::read_dir("/proc").expect("/proc");
        let is_ours = |process: &PathBuf| {
            std::fs::read_to_string(process.join("cmdline")).is_ok_and(|line| line.contains(&mark))
        };
        all.flatten().map(|entry| entry.path()).filter(is_ours).collect()
    }

    /// The path of `name` in the default machine's directory.
    pub fn machine_file(&self, name: &str) -> PathBuf {
        let is_mac = cfg!(target_os = "macos");
        let data = if is_mac { "Library/Application Support" } else { ".local/share" };
        self.path(data).join("slipway/machines/default").join(name)
    }

    /// Like `machine_file`, but short enough for a Unix socket address.
    pub fn socket(&self, name: &str) -> PathBuf {
        self.links.path().join("machine").join(name)
    }

    /// Pings the Docker socket directly, which avoids the client's start-up time.
    pub fn ping_docker(&self) -> bool {
        let answer = UnixStream::connect(self.socket("docker.sock")).and_then(|mut stream| {
            stream.write_all(b"GET /_ping HTTP/1.0\r\n\r\n")?;
            std::io::read_to_string(stream)
        });
        answer.is_ok_and(|answer| answer.ends_with("OK"))
    }

    /// Polls until `has_happened` returns true. The timeout only stops a broken run.
    #[track_caller]
    pub fn eventually(&self, what: &str, mut has_happened: impl FnMut() -> bool) {
        let start = Instant::now();
        while !has_happened() {
            assert!(start.elapsed() < Duration::from_secs(900), "never happened: {what}");
            std::thread::sleep(Duration::from_millis(200).max(start.elapsed() / 20));
        }
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        let sandboxes = self.machine_file("").with_file_name(".sandboxes").read_dir();
        for name in sandboxes.into_iter().flatten().flatten().map(|entry| entry.file_name()) {
            self.words("slipway sandbox delete").arg(name).outcome();
        }
        let machines = self.words("slipway list --json").outcome().stdout;
        for machine in serde_json::from_str::<Vec<serde_json::Value>>(&machines).unwrap_or_default()
        {
            self.command(&[
                "slipway",
                "delete",
                "--force",
                "--profile",
                machine["profile"].as_str().unwrap_or_default(),
            ])
            .outcome();
        }
    }
}
