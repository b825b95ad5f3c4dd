//! Wraps every engine's OCI runtime, so that no client can bypass the bind mount rules or the
//! container limits, and no process starts before the guest has seen the host's changes.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Value, json};
use slipway_guest::binds::{COPY_NAME, COPY_SOCKET, Meaning};
use slipway_guest::boot::{BootConfig, CONTAINERS_SLICE, temporary_in_guest};
use slipway_guest::protocol;

use crate::{container_trust, engine_socket, host_route, invalidation, tool};

/// What the engines mount by themselves, besides their storage: their init programs, and the work
/// directories of Podman's builds. The last entry holds the mounts of cluster nodes.
const ADDED_BY_ENGINES: [&str; 9] = [
    "/usr/bin/catatonit",
    "/usr/bin/docker-init",
    "/usr/bin/tini",
    "/usr/libexec/podman/",
    "/usr/local/bin/tini",
    "/usr/sbin/docker-init",
    "/var/tmp/buildah",
    "/var/tmp/libpod_builder",
    "/srv/host/",
];
const COPY_TIMEOUT: Duration = Duration::from_secs(120);

fn option(arguments: &[OsString], name: &str) -> Option<PathBuf> {
    let joined =
        arguments.iter().find_map(|word| word.to_str()?.strip_prefix(name)?.strip_prefix('='));
    let next = arguments.iter().skip_while(|word| *word != name).nth(1);
    joined.map(PathBuf::from).or(next.map(PathBuf::from))
}

pub fn wrap(name: &OsStr) -> ExitCode {
    let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    let error = match prepare(&arguments).and_then(|()| run(name, &arguments)) {
        Ok(code) => return code,
        Err(error) => error,
    };
    let message = format!("Slipway: {error:#}");
    // containerd reads the cause from the log file, and conmon from standard error.
    if let Some(Ok(mut log)) =
        option(&arguments, "--log").map(|log| File::options().append(true).create(true).open(log))
    {
        let _ = writeln!(log, "{}", json!({ "level": "error", "msg": message }));
    }
    eprintln!("{message}");
    ExitCode::FAILURE
}

fn run(name: &OsStr, arguments: &[OsString]) -> Result<ExitCode> {
    let mut places = tool::SEARCH_PATH.split(':').map(|directory| Path::new(directory).join(name));
    let runtime = places
        .find(|path| path.exists())
        .with_context(|| format!("the guest has no {}", name.display()))?;
    if let [options @ .., verb, id] = arguments
        && verb == "start"
    {
        // If this fails the container still works, but cannot reach the host.
        let _ = keep_host_in_reach(&runtime, options, id);
    }
    let mut runtime = Command::new(runtime);
    runtime.args(arguments);
    match arguments {
        [.., verb, id, signal] if verb == "kill" && signal == "9" => {
            let status = runtime.status()?;
            if status.success() {
                let _ = kill_all_of(id);
            }
            Ok(ExitCode::from(status.code().map_or(1, |code| code as u8)))
        }
        _ => Err(runtime.exec().into()),
    }
}

/// Runs after the engine has attached the container's networks, and before its program starts.
fn keep_host_in_reach(runtime: &Path, options: &[OsString], container: &OsStr) -> Result<()> {
    let boot = crate::boot_config()?;
    if !host_route::is_needed(&boot) {
        return Ok(());
    }
    let state = Command::new(runtime).args(options).arg("state").arg(container).output()?;
    let state: Value = serde_json::from_slice(&state.stdout)?;
    let pid = state["pid"].as_u64().context("the container has no process")?.try_into()?;
    // `add` changes its thread's network namespace, and this thread must stay in the guest's.
    let added = std::thread::spawn(move || host_route::add(pid, &boot)).join();
    added.unwrap_or_else(|_| bail!("cannot add the route"))
}

/// The runtime signals only a container's PID 1, whose exit kills the other processes. Among
/// thousands of busy processes, it may not be scheduled before the engine times out.
fn kill_all_of(container: &OsStr) -> Result<()> {
    let scope = format!("{}.scope", container.display());
    for entry in fs::read_dir(crate::boot_config()?.engine.containers_cgroup())?.flatten() {
        if entry
            .file_name()
            .to_string_lossy()
            .split_once('-')
            .is_some_and(|(_, rest)| rest == scope)
        {
            fs::write(entry.path().join("cgroup.kill"), "1")?;
        }
    }
    Ok(())
}

fn prepare(arguments: &[OsString]) -> Result<()> {
    let starts_a_process =
        |word: &&OsString| ["create", "run", "restore", "exec"].iter().any(|verb| word == verb);
    let Some(verb) = arguments.iter().find(starts_a_process) else { return Ok(()) };
    // Waits for the agent to catch up with the host. An agent that is restarting does so by itself.
    let _ = UnixStream::connect(invalidation::SOCKET).and_then(|mut agent| agent.read(&mut [0]));
    let bundle = option(arguments, "--bundle").or_else(|| option(arguments, "-b"));
    match bundle.filter(|_| verb != "exec") {
        Some(bundle) => {
            let bundle = std::path::absolute(bundle)?;
            edit(&bundle.join("config.json"), |config| settle(config, &bundle))
        }
        None => match option(arguments, "--process") {
            Some(file) if crate::boot_config()?.has_secrets => edit(&file, |process| {
                container_trust::add_variables(process);
                Ok(())
            }),
            _ => Ok(()),
        },
    }
}

fn edit(file: &Path, change: impl FnOnce(&mut Value) -> Result<()>) -> Result<()> {
    let given: Value = serde_json::from_slice(&fs::read(file)?)?;
    let mut changed = given.clone();
    change(&mut changed)?;
    if changed != given {
        fs::write(file, changed.to_string())?;
    }
    Ok(())
}

fn settle(config: &mut Value, bundle: &Path) -> Result<()> {
    let boot = crate::boot_config()?;
    settle_binds(config, bundle, &boot)?;
    if boot.has_secrets {
        container_trust::add_to(config);
    }
    // Docker, BuildKit and nerdctl would put a container in the slice of the services that must
    // outlive it.
    if let Some(Value::String(group)) = config.pointer_mut("/linux/cgroupsPath")
        && let Some(rest) = group.strip_prefix("system.slice:")
    {
        *group = format!("{CONTAINERS_SLICE}:{rest}");
    }
    Ok(())
}

fn is_shared(path: &Path, boot: &BootConfig) -> bool {
    boot.mounts
        .iter()
        .map(|mount| &mount.target)
        .chain(&boot.caches)
        .any(|directory| path.starts_with(directory))
}

fn settle_binds(config: &mut Value, bundle: &Path, boot: &BootConfig) -> Result<()> {
    for (index, mount) in config["mounts"].as_array_mut().into_iter().flatten().enumerate() {
        let options = mount["options"].as_array().cloned().unwrap_or_default();
        let has =
            |names: [&str; 2]| options.iter().any(|option| names.iter().any(|name| option == name));
        let is_bind = mount["type"] == "bind" || has(["bind", "rbind"]);
        let Some(source) = mount["source"].as_str().filter(|_| is_bind) else { continue };
        let mut source = bundle.join(source);
        if let Some(socket) = engine_socket::in_place_of(&source, boot)? {
            mount["source"] = socket.into();
            continue;
        }
        // The host's proxy rewrites temporary paths too, but a client in the guest bypasses it.
        if let temporary = temporary_in_guest(&source)
            && !is_shared(&source, boot)
            && is_shared(&temporary, boot)
        {
            if !temporary.exists() {
                let cannot = || format!("{} is not shared with the machine", source.display());
                fs::create_dir_all(&temporary).with_context(cannot)?;
            }
            mount["source"] = json!(temporary);
            source = temporary;
        }
        if is_copied(&source, has(["ro", "rro"]), boot)? {
            mount["source"] = json!(fetch_copy(&source, &bundle.join(format!("slipway-{index}")))?);
            let others = options.iter().filter(|option| *option != "rw").cloned();
            mount["options"] = others.chain(["ro".into()]).collect();
        }
    }
    Ok(())
}

/// Fails if the source is neither shared by the host nor one of the guest's permitted paths.
fn is_copied(source: &Path, is_read_only: bool, boot: &BootConfig) -> Result<bool> {
    if !is_shared(source, boot) && Meaning::of(source, is_read_only) == Meaning::Copied {
        return Ok(true);
    }
    let real = source.canonicalize().unwrap_or_else(|_| source.into());
    let real = origin_of_volume(&real).unwrap_or(real);
    let text = real.to_string_lossy();
    if is_shared(&real, boot)
        || Meaning::of(&real, is_read_only) == Meaning::OfTheGuest
        || ADDED_BY_ENGINES.iter().any(|prefix| text.starts_with(prefix))
    {
        return Ok(false);
    }
    bail!(
        "{text} is not shared with the machine; give it to `{}`, or use a volume",
        boot.sharing_command
    )
}

/// The guest directory behind a volume, if the engine has bind-mounted one there.
fn origin_of_volume(path: &Path) -> Option<PathBuf> {
    if !path.ends_with("_data") {
        return None;
    }
    let mounts = fs::read_to_string("/proc/self/mountinfo").ok()?;
    let fields = |line| -> Vec<&str> { str::split(line, ' ').collect() };
    let mount = mounts
        .lines()
        .map(fields)
        .rfind(|columns| columns.get(4).is_some_and(|at| path == Path::new(at)))?;
    // Both file systems have each directory at the path at which the guest sees it.
    let is_the_guests =
        matches!(mount[..], [.., "-", "ext4", "/dev/vdb", _] | [.., "-", "overlay", "root", _]);
    is_the_guests.then(|| mount[3].into())
}

fn fetch_copy(source: &Path, directory: &Path) -> Result<PathBuf> {
    let silent =
        || format!("the host has not sent {}; start the container again", source.display());
    let host = UnixStream::connect(COPY_SOCKET).with_context(silent)?;
    host.set_read_timeout(Some(COPY_TIMEOUT))?;
    protocol::write(&host, &source)?;
    protocol::read::<Result<(), String>>(&host)
        .with_context(silent)?
        .map_err(|cause| anyhow!(cause))?;
    let _ = fs::remove_dir_all(directory);
    fs::create_dir(directory)?;
    let mut tar = Command::new("/usr/bin/tar");
    tar.args(["-xp", "--no-same-owner", "-C"]).arg(directory).stdin(OwnedFd::from(host));
    ensure!(tar.output()?.status.success(), silent());
    Ok(directory.join(COPY_NAME))
}
