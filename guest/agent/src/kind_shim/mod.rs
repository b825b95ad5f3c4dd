//! Wraps the engine's client when Slipway runs kind, to change how a node is started: with a fixed
//! address, with ports that the host can forward, and with no boot timeout.

mod addresses;
mod kubeadm;
mod node;

use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, ExitStatus, Output, Stdio};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use slipway_guest::boot::{BALANCER_IMAGE_VARIABLE, NODE_SCRIPT_VARIABLE};
use slipway_guest::images::ENGINE_HEADER;

use self::node::Node;
use crate::clusters::{self, KUBEADM_CONFIGURATION};

const KUBECTL_ATTEMPTS: u64 = 20;
/// kubectl's errors when a busy API server has not responded.
const UNANSWERED: [&str; 3] =
    ["TLS handshake timeout", "failed to download openapi", "Unable to connect to the server"];
/// The errors of Docker, nerdctl and Podman for a subnet that is in use.
const TAKEN: [&str; 2] = ["overlap", "already used"];

/// The engine's real client.
struct Client(PathBuf);

fn says_one_of(output: &Output, words: &[&str]) -> bool {
    let complaint = String::from_utf8_lossy(&output.stderr).to_lowercase();
    !output.status.success() && words.iter().any(|word| complaint.contains(&word.to_lowercase()))
}

impl Client {
    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.0);
        command.args(arguments);
        command
    }

    fn output(&self, arguments: &[&str], input: &[u8]) -> io::Result<Output> {
        let mut command = self.command(arguments);
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let stdin = child.stdin.take();
        thread::scope(|scope| {
            // A write error is ignored, since a client that stops reading reports the cause itself.
            scope.spawn(|| stdin.map(|mut stdin| stdin.write_all(input)));
            child.wait_with_output()
        })
    }

    fn kubectl(&self, arguments: &[&str], input: &[u8]) -> io::Result<Output> {
        let mut output = self.output(arguments, input)?;
        for pause in 1..KUBECTL_ATTEMPTS {
            if !says_one_of(&output, &UNANSWERED) {
                break;
            }
            thread::sleep(Duration::from_secs(pause));
            output = self.output(arguments, input)?;
        }
        Ok(output)
    }

    /// Creates kind's network with the first of Slipway's subnets that is free.
    fn create_network(&self, options: &[&str]) -> io::Result<Output> {
        let create = |network| {
            let subnet = addresses::subnet(network);
            self.output(&[&["network", "create", "--subnet", &subnet], options].concat(), b"")
        };
        let [first, others @ ..] = addresses::NETWORKS;
        others.into_iter().try_fold(create(first)?, |output, next| {
            if says_one_of(&output, &TAKEN) { create(next) } else { Ok(output) }
        })
    }

    fn run_node(&self, name: &str, arguments: &[&str]) -> Result<Output> {
        let pins =
            Path::new(&env::var_os("HOME").context("HOME is not set")?).join(addresses::PINS);
        let number =
            addresses::pinned_number(&pins, name).context("cannot pin the node's address")?;
        clusters::forget(name).context("cannot forget an earlier node of this name")?;
        let network = self.output(&["network", "inspect", "kind"], b"")?;
        ensure!(network.status.success(), "{}", String::from_utf8_lossy(&network.stderr));
        let network =
            serde_json::from_slice(&network.stdout).context("cannot read kind's network")?;
        let node = Node::of(arguments, env::var(BALANCER_IMAGE_VARIABLE).ok().as_deref());
        let mut command = self.command(&["run"]);
        let output =
            command.args(addresses::options(&network, number)).args(node.arguments).output()?;
        if output.status.success() && !node.is_balancer {
            self.wait_for_boot(name)?;
            // If the node has died, kind goes on to report that.
            if let Ok(script) = env::var(NODE_SCRIPT_VARIABLE) {
                self.output(&["exec", name, "sh", "-ec", &script], b"")?;
                if script.contains(ENGINE_HEADER) {
                    // After a failure the host tries again once the cluster is up, and reports it.
                    let _ = clusters::install_image_service(&self.0, name);
                }
            }
        }
        Ok(output)
    }

    /// Also returns if the node dies.
    fn wait_for_boot(&self, name: &str) -> io::Result<()> {
        let (log, writer) = io::pipe()?;
        let mut follower = self
            .command(&["logs", "--follow", name])
            .stdout(writer.try_clone()?)
            .stderr(writer)
            .spawn()?;
        let mut lines = BufReader::new(log).split(b'\n').map_while(Result::ok);
        lines.any(|line| node::ends_the_boot(&String::from_utf8_lossy(&line)));
        follower.kill().and_then(|()| follower.wait()).map(drop)
    }
}

pub fn run(name: &OsStr, arguments: &[String]) -> Result<ExitCode> {
    let mut places =
        ["/usr/bin", "/usr/local/bin"].into_iter().map(|place| Path::new(place).join(name));
    let client = Client(
        places
            .find(|path| path.exists())
            .with_context(|| format!("the guest has no {}", name.display()))?,
    );
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    let output = match arguments[..] {
        ["exec", "--privileged", "-i", _, "kubectl", ..] => {
            let mut input = Vec::new();
            io::stdin().read_to_end(&mut input)?;
            client.kubectl(&arguments, &input)?
        }
        ["exec", "--privileged", _, "kubectl", ..] => client.kubectl(&arguments, b"")?,
        ["exec", "--privileged", _, "kubeadm", "init" | "join", ..] => {
            return Ok(exit_code(kubeadm::run(client.command(&arguments))?));
        }
        // kind writes this before it runs kubeadm, so no pod exists yet.
        ["exec", "--privileged", "-i", node, "cp", "/dev/stdin", KUBEADM_CONFIGURATION] => {
            let configuration = io::read_to_string(io::stdin())?;
            clusters::block_ranges(&client.0, node, &configuration)
                .context("cannot block the cluster's Service and pod ranges")?;
            client.output(&arguments, configuration.as_bytes())?
        }
        ["network", "create", ref options @ ..] => client.create_network(options)?,
        ["run", "--name", node, ..] => client.run_node(node, &arguments[1..])?,
        _ => return Err(client.command(&arguments).exec().into()),
    };
    io::stdout().write_all(&output.stdout)?;
    io::stderr().write_all(&output.stderr)?;
    Ok(exit_code(output.status))
}

fn exit_code(status: ExitStatus) -> ExitCode {
    ExitCode::from(status.code().map_or(1, |code| code as u8))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell() -> Client {
        Client("/bin/sh".into())
    }

    #[test]
    fn kubectl_is_given_its_input_again_only_if_the_server_has_not_answered() {
        let directory = tempfile::tempdir().unwrap();
        let mark = directory.path().join("asked");
        let mark = mark.to_str().unwrap();
        let busy_once = r#"test -e "$0" && exec cat; : >"$0"; echo 'net/http: TLS handshake timeout' >&2; exit 1"#;
        let output = shell().kubectl(&["-c", busy_once, mark], b"manifest").unwrap();
        assert_eq!((output.status.code(), &output.stdout[..]), (Some(0), &b"manifest"[..]));

        let refuses = r#"echo once >>"$0"; echo Forbidden >&2; exit 3"#;
        assert_eq!(shell().kubectl(&["-c", refuses, mark], b"").unwrap().status.code(), Some(3));
        assert_eq!(std::fs::read_to_string(mark).unwrap(), "once\n");
    }
}
