//! A user service that runs `up` at login. Installing it only writes files, and needs no root.

use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::config::environment::PROXY_VARIABLES;
use crate::model::error::{ErrorCode, Failure};
use crate::model::scalar::choice;
use crate::model::text;
use crate::platform::{files, paths};
use crate::store::Machine;

choice!(/// What starts the user's services at login.
ServiceManager, "a service manager", { Systemd = "systemd", OpenRc = "openrc", Launchd = "launchd" });

/// Tells our files from the user's.
const MARK: &str = "Written by `slipway autostart`.";
/// The environment variables that `up` reads, and that a service would not inherit.
const VARIABLES: [&str; 9] = [
    "DOCKER_CONFIG",
    "KUBECONFIG",
    "PATH",
    "SLIPWAY_CACHE",
    "SLIPWAY_HOME",
    "SSL_CERT_FILE",
    "XDG_CACHE_HOME",
    "XDG_CONFIG_HOME",
    "XDG_DATA_HOME",
];

/// The service runs in `/`, so that it picks up no project's `slipway.yaml`.
struct Service {
    name: String,
    program: String,
    profile: String,
    variables: Vec<(String, String)>,
}

impl Service {
    fn systemd(&self) -> String {
        let Self { profile, program, .. } = self;
        // systemd refuses a program with quotes in its path, but not such an argument.
        let run = format!(
            "/usr/bin/env {} --profile {profile}",
            text::systemd_word(program).replace('$', "$$")
        );
        let variables: String = (self.variables.iter())
            .map(|(name, value)| {
                format!("Environment={}\n", text::systemd_word(&format!("{name}={value}")))
            })
            .collect();
        format!(
            "# {MARK}\n[Unit]\nDescription=Slipway machine {profile}\n\n[Service]\nType=exec\n\
             RemainAfterExit=yes\nWorkingDirectory=/\n{variables}ExecStart={run} up\n\
             ExecStop={run} down\nTimeoutStopSec=10min\n\n[Install]\nWantedBy=default.target\n"
        )
    }

    fn openrc(&self) -> String {
        let run = format!("cd / && {} --profile {}", text::shell_word(&self.program), self.profile);
        let variables: String = (self.variables.iter())
            .map(|(name, value)| format!("\texport {name}={}\n", text::shell_word(value)))
            .collect();
        format!(
            "#!/sbin/openrc-run\n# {MARK}\ndescription='Slipway machine {}'\n\n\
             slipway() (\n{variables}\t{run} \"$1\"\n)\n\n\
             start() {{\n\tslipway up\n}}\n\nstop() {{\n\tslipway down\n}}\n",
            self.profile
        )
    }

    /// launchd throttles a job's CPU and disk unless it is interactive, and keeps no output by itself.
    fn launchd(&self, log: &Path) -> String {
        let string = |text: &str| {
            let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
            format!("<string>{text}</string>")
        };
        let arguments = [&self.program, "--profile", &self.profile, "up"].map(string).concat();
        let variables: String = (self.variables.iter())
            .map(|(name, value)| format!("    <key>{name}</key>{}\n", string(value)))
            .collect();
        format!(
            "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<!-- {MARK} -->\n<plist version=\"1.0\"><dict>\n  \
             <key>Label</key>{}\n  <key>ProgramArguments</key><array>{arguments}</array>\n  \
             <key>EnvironmentVariables</key><dict>\n{variables}  </dict>\n  \
             <key>WorkingDirectory</key><string>/</string>\n  <key>RunAtLoad</key><true/>\n  \
             <key>ProcessType</key><string>Interactive</string>\n  <key>StandardErrorPath</key>{}\n  \
             <key>AbandonProcessGroup</key><true/>\n</dict></plist>\n",
            string(&format!("dev.{}", self.name)),
            string(&log.to_string_lossy()),
        )
    }
}

impl ServiceManager {
    fn of_this_host() -> Result<Self> {
        let signs = [
            ("/run/systemd/system", Self::Systemd),
            ("/run/openrc", Self::OpenRc),
            ("/sbin/launchd", Self::Launchd),
        ];
        let found = signs.into_iter().find(|(sign, _)| Path::new(sign).exists());
        found.map(|(_, manager)| manager).with_context(|| {
            Failure::new(
                ErrorCode::Unsupported,
                "neither systemd, OpenRC nor launchd runs this host",
                "name one with --with, or run `slipway up` from your session's start-up file",
            )
        })
    }

    /// The service's file, and the link that enables it if it needs one.
    fn places(self, name: &str) -> Result<(PathBuf, Option<PathBuf>)> {
        let home = paths::home()?;
        let config = paths::config_home()?;
        let linked = |file: String, link: String| (config.join(file), Some(config.join(link)));
        Ok(match self {
            Self::Systemd => linked(
                format!("systemd/user/{name}.service"),
                format!("systemd/user/default.target.wants/{name}.service"),
            ),
            Self::OpenRc => {
                linked(format!("rc/init.d/{name}"), format!("rc/runlevels/default/{name}"))
            }
            Self::Launchd => (home.join(format!("Library/LaunchAgents/dev.{name}.plist")), None),
        })
    }
}

fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other.with_context(|| format!("cannot remove {}", path.display())),
    }
}

pub fn set(
    machine: &Machine,
    is_enabled: bool,
    manager: Option<ServiceManager>,
    program: &Path,
) -> Result<PathBuf> {
    let manager = manager.map_or_else(ServiceManager::of_this_host, Ok)?;
    let name = machine.name();
    let (file, link) = manager.places(&name)?;
    ensure!(
        files::read(&file)?.is_none_or(|old| String::from_utf8_lossy(&old).contains(MARK)),
        Failure::new(
            ErrorCode::AlreadyExists,
            format!("Slipway did not write {}", file.display()),
            "move it away first"
        )
    );
    if let Some(link) = &link {
        remove(link)?;
    }
    if !is_enabled {
        remove(&file)?;
        return Ok(file);
    }
    let proxies = PROXY_VARIABLES.iter().flat_map(|name| [name.to_string(), name.to_lowercase()]);
    let names = VARIABLES.map(String::from).into_iter().chain(proxies);
    let service = Service {
        name,
        program: program.to_string_lossy().into(),
        profile: machine.profile.0.clone(),
        variables: names
            .filter_map(|name| std::env::var(&name).ok().map(|set| (name, set)))
            .collect(),
    };
    let (contents, mode) = match manager {
        ServiceManager::Systemd => (service.systemd(), 0o600),
        ServiceManager::OpenRc => (service.openrc(), 0o700),
        ServiceManager::Launchd => {
            let log = paths::home()?.join(format!("Library/Logs/{}.log", service.name));
            (service.launchd(&log), 0o600)
        }
    };
    files::replace(&file, contents.as_bytes())?;
    fs::set_permissions(&file, Permissions::from_mode(mode))?;
    if let Some(link) = link {
        files::create_private_directory(&link.with_file_name(""))?;
        symlink(&file, &link).with_context(|| format!("cannot create {}", link.display()))?;
    }
    Ok(file)
}
