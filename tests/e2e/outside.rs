//! Other projects' test suites, on plain Linux and through Slipway. Nothing of them is kept in this project.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use serde_json::json;
use slipway_images::Silent;
use slipway_images::archive::TarWriter;
use slipway_images::debian::Lock;
use slipway_tests::hub::{self, Registry, stand_ins};
use slipway_tests::stock::{self, Flavor, Stock};
use slipway_tests::{Kit, Run, Sandbox, tls};

use crate::Rig;
use crate::conformance::{chosen, documented};

const BUILD: &str = include_str!("../outside/build.sh");
const RUN: &str = include_str!("../outside/run.sh");
const LOCK: &str = include_str!("../fixtures/suites.amd64.lock");
/// The suites' sources, in the versions of the tests' clients, each with its hash.
const SOURCES: [(&str, &str); 2] = [
    (
        "pool/main/d/docker-compose/docker-compose_2.26.1.orig.tar.xz",
        "9b2f3ec4ccced49125d8ae46e09d45d435623a4c58ba609b3ec160baeb400242",
    ),
    (
        "pool/main/d/docker.io/docker.io_26.1.5+dfsg1.orig.tar.xz",
        "e06baad2dbca2a79d3569ee358a4442cf9e550a355872484631860941bee73c9",
    ),
];
/// Many tests have time limits that an emulated guest meets only now and then.
const ATTEMPTS: usize = 3;

/// `PASS`, `FAIL` or `SKIP`, by `PACKAGE/TEST` or `PACKAGE/TEST/SUBTEST`.
type Verdicts = BTreeMap<String, String>;

pub fn key_of(inputs: impl std::hash::Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(inputs)
}

fn programs() -> Result<PathBuf> {
    Kit::cached(&format!("outside-{:x}", key_of((BUILD, LOCK, SOURCES))), |target| {
        let (clients, cache) = slipway_tests::packages()?;
        let scratch = tempfile::tempdir_in(target)?;
        let packages = scratch.path().join("packages.tar");
        let mut archive = TarWriter::create(&packages)?;
        for (_, package) in Lock::parse(LOCK)?.fetch(&["go"], &cache, &Silent)? {
            archive.package(&package)?;
        }
        archive.finish()?;
        let mut build = Command::new("sh");
        build.args(["-c", BUILD, "build"]).arg(packages);
        for (path, sha256) in SOURCES {
            build.arg(slipway_tests::debian_source(path, sha256)?);
        }
        build.arg(target).text();
        let plugin = "usr/libexec/docker/cli-plugins/docker-compose";
        slipway_tests::extract(&clients, "docker-compose", plugin, &target.join("docker-compose"))
    })
}

/// A test that ends without a verdict has failed.
fn parse(log: &str) -> Verdicts {
    let mut verdicts = Verdicts::new();
    let mut package = "";
    for line in log.lines() {
        if let Some(test) = line.strip_prefix("### ").filter(|test| test.contains("/Test")) {
            package = test.split('/').next().unwrap();
            verdicts.insert(test.into(), "FAIL".into());
        } else if let Some((_, report)) = line.split_once("--- ")
            && let [verdict @ ("PASS:" | "FAIL:" | "SKIP:"), name, ..] =
                report.split(' ').collect::<Vec<_>>()[..]
        {
            verdicts.insert(format!("{package}/{name}"), verdict.trim_end_matches(':').into());
        }
    }
    verdicts
}

/// Returns the log, which is kept until the suite, its images or the reference's packages change.
fn on_linux(home: &Sandbox, registry: &Registry, suite: &str, tests: &str) -> Result<PathBuf> {
    let programs = programs()?;
    let images = include_str!("../harness/hub/stand_ins.rs");
    let key = key_of((&programs, RUN, images, tests, Flavor::Reference.key()?));
    let kept = Kit::cached(&format!("outside-{suite}-on-linux-{key:x}"), |directory| {
        let scratch = tempfile::tempdir()?;
        let payload = scratch.path().join("payload.tar");
        let mut archive = tar::Builder::new(File::create(&payload)?);
        archive.append_dir_all(suite, programs.join(suite))?;
        archive.append_path_with_name(programs.join("docker-compose"), "docker-compose")?;
        for name in ["run.sh", tls::AUTHORITY] {
            archive.append_path_with_name(home.path(name), name)?;
        }
        archive.into_inner()?;
        Stock::prepare(scratch.path(), Flavor::Reference)?;
        let guest = Stock::start_reference(scratch.path(), "docker", &payload)?;
        // As on a machine. The store decides what `save` writes, and which platforms a build can have.
        let settings = json!({
            "registry-mirrors": [format!("https://{}", registry.name)],
            "features": { "containerd-snapshotter": true },
        });
        let log = guest.run(&format!(
            r#"export HOME=/root; cd; tar -x -f /dev/vdb
            echo {host} {name} >>/etc/hosts; install -D -t /etc/ssl/certs {authority}
            mkdir -p /etc/docker; echo '{settings}' >/etc/docker/daemon.json
            systemctl restart docker; bash run.sh {suite} {tests}"#,
            host = stock::HOST,
            name = hub::HOST,
            authority = tls::AUTHORITY,
        ))?;
        anyhow::ensure!(parse(&log).values().any(|verdict| verdict == "PASS"), "{log}");
        Ok(fs::write(directory.join("log"), log)?)
    })?;
    Ok(kept.join("log"))
}

/// Adds to the file `log`, and returns all of that.
fn through_slipway(home: &Sandbox, suite: &str, tests: &str, log: &Path) -> Verdicts {
    let output = File::options().append(true).create(true).open(log).unwrap();
    let mut run = home.words(format!("bash run.sh {suite} {tests}").trim());
    run.stdout(output).status().unwrap();
    parse(&String::from_utf8_lossy(&fs::read(log).unwrap()))
}

/// The tests of which some part passes only on Linux.
fn differing(linux: &Verdicts, slipway: &Verdicts) -> BTreeSet<String> {
    let passed = linux.iter().filter(|(_, verdict)| *verdict == "PASS");
    let missed = passed.filter(|(name, verdict)| slipway.get(*name) != Some(verdict));
    missed.map(|(name, _)| name.split('/').take(2).collect::<Vec<_>>().join("/")).collect()
}

fn counts(verdicts: &Verdicts) -> String {
    let count = |wanted: &str| verdicts.values().filter(|verdict| *verdict == wanted).count();
    format!("{} passed, {} failed, {} skipped", count("PASS"), count("FAIL"), count("SKIP"))
}

/// A running machine that pulls the stand-ins in place of the hub's images.
pub fn up_with_stand_ins(rig: &Rig) -> (Sandbox, Registry) {
    let home = Sandbox::plainly_named(&rig.kit);
    let registry = stand_ins::serve(&rig.kit, &home).unwrap();
    home.configure("", registry.settings());
    home.words(&format!("slipway up --backend {}", rig.backend)).text();
    (home, registry)
}

fn compare(rig: &Rig, suite: &str) {
    let programs = programs().unwrap();
    // Compose's tests publish port 80, and only root is sure to have that.
    fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0").unwrap();
    let (home, registry) = up_with_stand_ins(rig);
    let parts = [suite, "docker-compose"].map(|name| programs.join(name));
    home.words("cp -R -t .").args(parts).text();
    fs::write(home.path("run.sh"), RUN).unwrap();

    let tests = chosen("");
    let linux_log = on_linux(&home, &registry, suite, &tests).unwrap();
    let linux = parse(&fs::read_to_string(&linux_log).unwrap());
    let log = Kit::lasting_cache().unwrap().with_file_name(format!("{suite}-through-slipway.log"));
    File::create(&log).unwrap();
    let mut slipway = through_slipway(&home, suite, &tests, &log);
    let mut known = documented("docker");
    known.retain(|name| linux.contains_key(name));
    for _ in 1..ATTEMPTS {
        let again: Vec<String> = differing(&linux, &slipway).difference(&known).cloned().collect();
        if !again.is_empty() {
            println!("once more: {again:?}");
            slipway = through_slipway(&home, suite, &again.join(" "), &log);
        }
    }
    println!("On Linux: {} ({})", counts(&linux), linux_log.display());
    println!("Through Slipway: {} ({})", counts(&slipway), log.display());
    assert_eq!(differing(&linux, &slipway), known, "docs/differences.md names the second");
}

pub fn composes_suite_passes_where_it_does_on_linux(rig: &Rig) {
    compare(rig, "compose");
}

pub fn mobys_suite_passes_where_it_does_on_linux(rig: &Rig) {
    compare(rig, "moby");
}
