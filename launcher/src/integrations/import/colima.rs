//! Turns a `colima.yaml` into a profile's settings.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde_json::{Map, Value, json};

use crate::config::Settings;
use crate::config::cluster::node_image::NodeSource;
use crate::config::shares::Shares;
use crate::model::error::{ErrorCode, Failure, bad_input};
use crate::platform::paths::{self, Paths};
use crate::platform::{files, yaml};
use crate::store::Machine;

/// Lower-case keys, each with a value that needs no warning: Colima's default in one of its
/// releases, or a value at which Colima behaves like Slipway.
const UNREMARKABLE: [(&str, &str); 28] = [
    ("arch", "host"),
    ("arch", std::env::consts::ARCH),
    ("autoactivate", "true"),
    ("binfmt", "true"),
    ("cputype", "host"),
    ("forcediskimage", "false"),
    ("hostname", "colima"),
    ("kubernetes.ingress", "false"),
    ("kubernetes.k3sargs", r#"["--disable=traefik"]"#),
    ("kubernetes.port", "0"),
    ("layer", "false"),
    ("modelrunner", "docker"),
    ("mountinotify", "false"),
    ("mountinotify", "true"),
    ("mounttype", "sshfs"),
    ("mounttype", "virtiofs"),
    ("nestedvirtualization", "false"),
    ("network.address", "false"),
    ("network.gatewayaddress", "192.168.5.2"),
    ("network.hostaddresses", "false"),
    ("network.interface", "en0"),
    ("network.mode", "shared"),
    ("network.preferredroute", "false"),
    ("rootdisk", "20"),
    ("sshconfig", "true"),
    ("sshport", "0"),
    ("vmtype", "qemu"),
    ("vmtype", "vz"),
];
/// Colima's guest is Ubuntu, and was Alpine. Our Debian guest lacks these programs.
const PACKAGE_MANAGERS: [&str; 3] = ["add-apt-repository", "snap", "apk"];

fn reason_for(key: &str) -> &'static str {
    match key {
        "arch" => "the machine has the host's architecture, and emulates others for containers",
        "kubernetes.k3sargs" | "kubernetes.port" => {
            "the cluster is kind's; see `kubernetes.kind_config`"
        }
        "mounttype" => "shares are virtio-fs, and always deliver file change events",
        "sshconfig" => "Slipway leaves ~/.ssh alone; `slipway ssh-config` prints the entry",
        "vmtype" => "Slipway picks its own; see `backend`",
        _ => "Slipway has no such setting",
    }
}

fn scalar(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.trim().into(),
        other => other.to_string(),
    }
}

/// Looks up `key`, ignoring case.
fn member<'a>(section: &'a Value, key: &str) -> &'a Value {
    let found =
        section.as_object().into_iter().flatten().find(|(name, _)| name.eq_ignore_ascii_case(key));
    found.map_or(&Value::Null, |(_, value)| value)
}

fn is_true(value: &Value) -> bool {
    ["true", "yes", "on"].contains(&scalar(value).to_lowercase().as_str())
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

fn package_manager_in(script: &str) -> Option<&str> {
    let lines = script.lines().filter(|line| !line.trim_start().starts_with('#'));
    let words = lines.flat_map(|line| {
        line.split(|character: char| character.is_whitespace() || ";&|(".contains(character))
    });
    words
        .map(|word| word.trim_start_matches("/usr/bin/"))
        .find(|word| PACKAGE_MANAGERS.contains(word))
}

/// Why Slipway would refuse these settings.
fn objection(settings: &Value) -> Option<String> {
    let check = || -> Result<()> {
        let parsed = yaml::parse(yaml::to_string(settings).as_bytes(), yaml::MAX_BYTES);
        let mut settings: Settings = parsed.map_err(yaml::Problem::into_error)?.unwrap_or_default();
        settings.anchor_paths(&std::env::current_dir()?)?;
        settings
            .kubernetes
            .iter()
            .try_for_each(|cluster| NodeSource::choose(&cluster.0).map(drop))?;
        Shares::resolve(None, &settings.spec().mounts).map(drop)
    };
    check().err().map(|error| error.to_string())
}

#[derive(Default)]
pub struct Translation {
    pub settings: Value,
    /// Each of Colima's keys that was not carried, and why.
    left: Vec<(String, String)>,
}

impl Translation {
    /// Adds `value` at `path`: as a key of a section, or with an empty second name to a list.
    fn carry(&mut self, from: &str, path: &[&str], value: Value) {
        let insert = |settings: &mut Value, value| match path {
            [list, ""] => match &mut settings[list] {
                Value::Array(items) => items.push(value),
                none => *none = json!([value]),
            },
            _ => *path.iter().fold(settings, |section, key| &mut section[key]) = value,
        };
        let mut alone = Value::Null;
        insert(&mut alone, value.clone());
        match objection(&alone) {
            Some(cause) => self.leave(from, &cause),
            None => insert(&mut self.settings, value),
        }
    }

    fn leave(&mut self, key: &str, reason: &str) {
        self.left.push((key.into(), reason.into()));
    }

    fn section(&mut self, prefix: &str, keys: &Map<String, Value>) {
        for (key, value) in keys {
            let is_empty = [json!(null), json!(""), json!([]), json!({})].contains(value);
            if !is_empty {
                self.key(&format!("{prefix}{key}"), value);
            }
        }
    }

    fn key(&mut self, key: &str, value: &Value) {
        match (key.to_lowercase().as_str(), value) {
            ("network" | "kubernetes", Value::Object(keys)) => {
                self.section(&format!("{key}."), keys)
            }
            ("cpu", _) => self.carry(key, &["cpus"], value.clone()),
            (setting @ ("memory" | "disk"), _) => self.carry(key, &[setting], value.clone()),
            ("runtime", _) => self.carry(key, &["engine"], value.clone()),
            ("rosetta", _) => self.carry(key, &["rosetta"], is_true(value).into()),
            ("forwardagent", _) => self.carry(key, &["forward_agent"], is_true(value).into()),
            ("kubernetes.enabled", _) => {
                self.carry(key, &["kubernetes", "enabled"], is_true(value).into())
            }
            ("kubernetes.version", _) => {
                // kind has one patch release of each, and it is seldom the one that k3s has.
                let minor: Vec<String> =
                    scalar(value).split('.').take(2).map(String::from).collect();
                self.carry(key, &["kubernetes", "version"], minor.join(".").into());
            }
            ("network.dns", _) => {
                items(value).iter().for_each(|server| self.carry(key, &["dns", ""], server.clone()))
            }
            ("network.dnshosts", Value::Object(names)) => {
                let is_usual = |name: &str, to: &Value| {
                    name == "host.docker.internal" && to == "host.lima.internal"
                };
                for (name, to) in names.iter().filter(|(name, to)| !is_usual(name, to)) {
                    self.carry(&format!("{key}.{name}"), &["dns_hosts", name], to.clone());
                }
            }
            (section @ ("docker" | "env"), Value::Object(keys)) => {
                for (name, value) in keys {
                    let is_plain = section == "docker" || value.is_string();
                    let value = if is_plain { value.clone() } else { scalar(value).into() };
                    self.carry(&format!("{key}.{name}"), &[section, name], value);
                }
            }
            ("provision", _) => items(value).iter().for_each(|script| self.script(key, script)),
            ("mounts", _) => items(value).iter().for_each(|mount| self.mount(key, mount)),
            ("portforwarder", _) if scalar(value).eq_ignore_ascii_case("none") => {
                self.carry(key, &["ports"], "none".into())
            }
            ("portforwarder", _) => {}
            (other, _) if UNREMARKABLE.contains(&(other, &scalar(value).to_lowercase())) => {}
            (other, _) => self.leave(key, reason_for(other)),
        }
    }

    fn script(&mut self, key: &str, entry: &Value) {
        let mode = match member(entry, "mode").as_str().unwrap_or("system").to_lowercase().as_str()
        {
            "user" => "user",
            "system" | "after-boot" | "ready" => "system",
            other => return self.leave(key, &format!("Slipway has no mode `{other}`")),
        };
        let Some(script) = member(entry, "script").as_str() else {
            return self.leave(key, "an entry has no `script`");
        };
        match package_manager_in(script) {
            Some(program) => self.leave(
                key,
                &format!("a script calls {program}, which a Debian guest lacks; use apt-get there"),
            ),
            None => self.carry(key, &["provision", ""], json!({ "mode": mode, "script": script })),
        }
    }

    fn mount(&mut self, key: &str, entry: &Value) {
        let location = member(entry, "location");
        // YAML reads a bare ~ as nothing.
        let path = if location.is_null() && entry.get("location").is_some() {
            Some("~")
        } else {
            location.as_str()
        };
        let Some(path) = path else { return self.leave(key, "an entry has no `location`") };
        if let Some(place) =
            member(entry, "mountPoint").as_str().filter(|place| !["", path].contains(place))
        {
            self.leave(
                &format!("{key}.mountPoint"),
                &format!("{path} is shared at its own path, not at {place}"),
            );
        }
        let access = if is_true(member(entry, "writable")) { "rw" } else { "ro" };
        self.carry(key, &["mounts", ""], format!("{path}:{access},any-owner").into());
    }
}

fn usual_file(machine: &Machine) -> Result<PathBuf> {
    let home = paths::home()?;
    let config = paths::config_home()?;
    let places = [
        paths::from_environment("COLIMA_HOME")?,
        Some(home.join(".colima")),
        Some(config.join("colima")),
    ];
    let files: Vec<PathBuf> = places
        .into_iter()
        .flatten()
        .map(|place| place.join(&machine.profile.0).join("colima.yaml"))
        .collect();
    match files.iter().find(|file| file.exists()) {
        Some(file) => Ok(file.clone()),
        None => bad_input!("there is no {}; give the path of your colima.yaml", files[0].display()),
    }
}

pub fn translate(file: &Path) -> Result<Translation> {
    let Some(Value::Object(keys)) = yaml::read_file(file)? else {
        bad_input!("{} is not a colima.yaml, which has keys such as `cpu: 2`", file.display());
    };
    let mut translation = Translation { settings: json!({}), ..Translation::default() };
    // Colima shares the home directory only for an empty list. With `null`, or no key, it shares nothing.
    let shares_home = *member(&keys.clone().into(), "mounts") == json!([]);
    let home = if shares_home { "~:rw,any-owner" } else { "~:off" };
    translation.carry("mounts", &["mounts", ""], home.into());
    translation.section("", &keys);
    if let Some(cluster) = translation.settings.get_mut("kubernetes") {
        cluster["enabled"] = (cluster["enabled"] == true).into();
        // k3s installs metrics-server unless it is told not to.
        let arguments = member(member(&keys.clone().into(), "kubernetes"), "k3sArgs").to_string();
        cluster["metrics"] = (!arguments.contains("metrics-server")).into();
    }
    // Every colima.yaml names a version, even if the user has never enabled Kubernetes.
    if translation.settings["kubernetes"]["enabled"] != true {
        translation.left.retain(|(key, _)| !key.eq_ignore_ascii_case("kubernetes.version"));
    }
    Ok(translation)
}

/// What has become of a `colima.yaml`.
pub struct ColimaImport {
    /// The profile's settings file.
    pub written: PathBuf,
    /// The machine will have none of the host's directories.
    pub shares_nothing: bool,
    /// Each of Colima's keys that was not carried, and why.
    pub left: Vec<(String, String)>,
}

pub fn import(
    machine: &Machine,
    paths: &Paths,
    file: Option<PathBuf>,
    force: bool,
) -> Result<ColimaImport> {
    let file = file.map_or_else(|| usual_file(machine), Ok)?;
    let Translation { settings, left } = translate(&file)?;
    let target = paths.config.join(format!("{}.yaml", machine.profile));
    let contents = yaml::to_string(&settings);
    ensure!(
        force || files::read(&target)?.is_none_or(|old| old == contents.as_bytes()),
        Failure::new(
            ErrorCode::AlreadyExists,
            format!("{} exists", target.display()),
            "choose another --profile, or replace it with --force"
        )
    );
    files::replace(&target, contents.as_bytes())?;
    Ok(ColimaImport {
        written: target,
        shares_nothing: settings["mounts"] == json!(["~:off"]),
        left,
    })
}
