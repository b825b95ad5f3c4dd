//! Runs the cases of `tests/conformance` through Slipway, and compares with what plain Linux has printed.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use slipway_tests::stock::{Flavor, Stock};
use slipway_tests::{Run, Sandbox, offline};

use crate::Rig;

/// Where Slipway steps in. `tests/run` has only these.
const QUICK: &str = "ports proxy";
const ALL: &str = "ports proxy flags compose";
/// Names groups or single cases, such as `ports flags/cpus`, in place of a test's own.
const CHOICE_VARIABLE: &str = "SLIPWAY_TEST_CASES";
const LAN: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 7);

/// What each case has printed, by `GROUP/CASE`.
type Outputs = BTreeMap<String, String>;

fn suite() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("conformance")
}

fn reference_file(engine: &str) -> PathBuf {
    suite().join(format!("reference/{engine}.txt"))
}

pub fn chosen(usual: &str) -> String {
    std::env::var(CHOICE_VARIABLE).unwrap_or(usual.into())
}

fn parse(text: &str) -> Outputs {
    let cases = text.split("### ").skip(1).filter_map(|case| case.split_once('\n'));
    cases.map(|(name, output)| (name.into(), output.into())).collect()
}

/// What Slipway prints for the cases that the manual names as different.
fn differences_file(engine: &str) -> PathBuf {
    suite().join(format!("reference/{engine}-differences.txt"))
}

fn write_outputs(file: &Path, outputs: &Outputs) {
    let text: String =
        outputs.iter().map(|(name, output)| format!("### {name}\n{output}")).collect();
    fs::write(file, text).unwrap();
}

fn recorded(engine: &str) -> Outputs {
    parse(&fs::read_to_string(reference_file(engine)).unwrap_or_default())
}

fn manuals_page() -> String {
    fs::read_to_string(suite().join("../../docs/differences.md")).unwrap()
}

/// The cases that the manual's page names for `engine`. One that is marked `Podman:` or `Docker:` differs only there.
pub fn documented(engine: &str) -> BTreeSet<String> {
    let page = manuals_page();
    let cells = page.lines().filter_map(|row| row.strip_suffix(" |")?.rsplit(" | ").next());
    let mut names = BTreeSet::new();
    for part in cells.flat_map(|cell| cell.split("; ")) {
        let only = part.split_once(": ").map(|(only, _)| only.to_lowercase());
        if only.is_none_or(|only| only == engine) {
            names.extend(part.split('`').skip(1).step_by(2).map(String::from));
        }
    }
    names
}

fn compare(rig: &Rig, engine: &str, cases: &str) {
    rig.kit.add_images(&["--engine", engine]).unwrap();
    offline::add_address("lo:7", LAN).unwrap();
    let home = Sandbox::plainly_named(&rig.kit);
    home.add_docker_plugin("docker-compose");
    home.words(&format!("slipway up --backend {} --engine {engine}", rig.backend)).text();
    let mut run = home.command(&[suite().join("run.sh").to_str().unwrap()]);
    let cases = chosen(cases);
    let observed = parse(&run.args(cases.split(' ')).env("LAN", LAN.to_string()).outcome().stdout);

    let (reference, documented) = (recorded(engine), documented(engine));
    let is_chosen = |name: &&String| {
        cases.split(' ').any(|choice| *name == choice || name.starts_with(&format!("{choice}/")))
    };
    let unobserved =
        reference.keys().filter(is_chosen).filter(|name| !observed.contains_key(*name));
    let mut complaints: Vec<String> =
        unobserved.map(|name| format!("{name} has not run")).collect();
    for (name, output) in &observed {
        let expected =
            reference.get(name).unwrap_or_else(|| panic!("{name} has no recorded output"));
        match (output == expected, documented.contains(name)) {
            (true, true) => complaints
                .push(format!("{name} no longer differs; take it out of docs/differences.md")),
            (false, false) => {
                complaints.push(format!("{name} differs.\nLinux:\n{expected}Slipway:\n{output}"))
            }
            (true, false) | (false, true) => {}
        }
    }
    let file = differences_file(engine);
    let accepted = parse(&fs::read_to_string(&file).unwrap_or_default());
    let mut differences = accepted.clone();
    differences.extend(observed.clone());
    differences.retain(|name, _| documented.contains(name));
    if differences != accepted {
        write_outputs(&file, &differences);
        complaints.push(format!(
            "a documented difference has changed; see `git diff {}`",
            file.display()
        ));
    }
    let equal = observed.iter().filter(|(name, output)| reference[*name] == **output).count();
    println!("{equal} of {} cases are equal on {engine}", observed.len());
    assert!(!observed.is_empty() && complaints.is_empty(), "{}", complaints.join("\n"));
}

pub fn the_quick_cases_give_what_linux_gives(rig: &Rig) {
    compare(rig, "docker", QUICK);
}

pub fn docker_gives_what_linux_gives(rig: &Rig) {
    compare(rig, "docker", ALL);
}

pub fn podman_gives_what_linux_gives(rig: &Rig) {
    compare(rig, "podman", ALL);
}

/// Writes the outputs anew. It fails if they have changed, so that the change is looked at.
fn record(rig: &Rig, engine: &str) {
    let scratch = tempfile::tempdir().unwrap();
    let payload = scratch.path().join("payload.tar");
    let mut archive = tar::Builder::new(fs::File::create(&payload).unwrap());
    archive.append_dir_all("suite", suite()).unwrap();
    for program in ["busybox", "slipway-probe"] {
        archive.append_path_with_name(rig.kit.program(program), format!("bin/{program}")).unwrap();
    }
    archive.into_inner().unwrap();
    let socket = if engine == "docker" { "/run/docker.sock" } else { "/run/podman/podman.sock" };
    Stock::prepare(scratch.path(), Flavor::Reference).unwrap();
    let guest = Stock::start_reference(scratch.path(), engine, &payload).unwrap();
    let script = format!(
        "tar -x -f /dev/vdb -C /usr/local; systemctl start {engine}.socket
        HOME=/root LAN=10.0.2.15 DOCKER_HOST=unix://{socket} /usr/local/suite/run.sh {}",
        chosen(ALL)
    );
    let observed = parse(&guest.run(&script).unwrap());
    assert!(!observed.is_empty());

    let before = recorded(engine);
    let mut all = if chosen(ALL) == ALL { Outputs::new() } else { before.clone() };
    all.extend(observed);
    write_outputs(&reference_file(engine), &all);
    assert!(
        all == before,
        "the outputs have changed; see `git diff {}`",
        reference_file(engine).display()
    );
}

pub fn plain_docker_gives_what_is_recorded(rig: &Rig) {
    record(rig, "docker");
}

pub fn plain_podman_gives_what_is_recorded(rig: &Rig) {
    record(rig, "podman");
}

/// The flags are those of the client's help, and the keys those of the schema inside Compose.
pub fn the_cases_cover_each_flag_and_key(rig: &Rig) {
    let home = Sandbox::new(&rig.kit);
    let cases = |group: &str| {
        let files = ["helpers.sh".into(), format!("cases/{group}.sh")];
        files.map(|file| fs::read_to_string(suite().join(file)).unwrap()).concat()
    };
    let help = home.words("docker run --help").text();
    let options = help.lines().filter(|line| line.trim_start().starts_with('-'));
    let flags =
        options.filter_map(|line| line.split_whitespace().find(|word| word.starts_with("--")));
    let used: BTreeSet<String> = cases("flags").split_whitespace().map(String::from).collect();
    let mut missing: Vec<String> =
        flags.filter(|flag| !used.contains(*flag)).map(String::from).collect();

    home.add_docker_plugin("docker-compose");
    let program = fs::read(home.path(".docker/cli-plugins/docker-compose")).unwrap();
    let title = memchr::memmem::find(&program, br#""title": "Compose Specification""#).unwrap();
    let start = memchr::memrchr(b'{', &program[..title]).unwrap();
    let mut documents =
        serde_json::Deserializer::from_slice(&program[start..]).into_iter::<serde_json::Value>();
    let schema = documents.next().unwrap().unwrap();
    let compose = cases("compose");
    for section in [&schema, &schema["definitions"]["service"]] {
        let keys = section["properties"].as_object().unwrap().keys();
        missing.extend(keys.filter(|key| !compose.contains(&format!("{key}:"))).cloned());
    }
    assert_eq!(missing, [""; 0]);

    for engine in ["docker", "podman"] {
        let known: BTreeSet<String> = recorded(engine).into_keys().collect();
        let mut differing = documented(engine);
        // Those are other projects' tests.
        differing.retain(|name| !name.contains("/Test"));
        assert!(known.len() >= 200 && differing.is_subset(&known), "{engine}");
        let counts = format!("| {} | {} |", known.len(), known.len() - differing.len());
        assert!(manuals_page().contains(&counts), "{engine}: {counts}");
    }
}
