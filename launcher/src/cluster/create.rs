//! Makes a cluster, or says which node failed at what, and why.

use std::fmt::Write;

use anyhow::{Result, bail, ensure};
use slipway_images::node::NodeImage;
use slipway_images::{Cache, Progress};

use super::{Clusters, NodeSource, Plan};
use crate::backend::Builder;
use crate::config::values::Name;
use crate::machine::ClusterRecord;
use crate::{files, text};

/// Words in a log, and what they mean.
const KNOWN_CAUSES: [(&str, &str); 6] = [
    ("no space left on device", "the machine's disk is full; raise `disk`, or remove images"),
    ("out of memory", "the machine ran out of memory; raise `memory`"),
    ("port is already allocated", "another container has one of its ports"),
    (
        "too many open files",
        "a limit on open files or inotify was reached; see `slipway doctor --guest`",
    ),
    (
        "is not healthy after",
        "kubeadm's time limit ran out; on a slow host, raise its timeouts in the kind \
         configuration",
    ),
    (
        "context deadline exceeded",
        "kubeadm's time limit ran out; on a slow host, raise its timeouts in the kind \
         configuration",
    ),
];

impl Clusters<'_> {
    pub(super) async fn create(&mut self, plan: &Plan, cache: &Cache) -> Result<()> {
        let (name, engine) = (&plan.name, self.api.engine);
        let image = self.provide_image(&plan.source, cache).await?;
        let mut command = engine.kind(&[
            "create",
            "cluster",
            "--retain",
            "--config=-",
            "--name",
            &name.0,
            "--image",
            &image,
        ]);
        command.stdin = plan.config.for_kind()?;

        let mut record = ClusterRecord {
            is_complete: false,
            has_default_network: plan.config.has_default_network(),
        };
        self.remember(name, Some(record.clone()))?;
        let mut step = String::from("Checking the configuration");
        let on_line = |line: &str| {
            if let Some(title) = line.trim().strip_prefix("• ") {
                step =
                    title.trim_end_matches(|c: char| !c.is_ascii_alphanumeric() && c != ')').into();
                self.ui.step(&step);
            }
        };
        let output = self.api.agent.exec(command, on_line).await?;
        if output.code != 0 {
            let report = self.diagnose(name, &output.stderr).await?;
            self.delete(name).await?;
            bail!(
                "kind could not create the cluster {name}, at the step \"{step}\". Nothing of it \
                 is left.\n{report}"
            );
        }
        record.is_complete = true;
        self.remember(name, Some(record))
    }

    /// Returns the image's name, once the engine has it.
    async fn provide_image(&self, source: &NodeSource, cache: &Cache) -> Result<String> {
        match source {
            NodeSource::Named(name) => {
                if !self.api.has_image(name).await? {
                    self.ui.step(&format!("Pulling {}", name.split('@').next().unwrap_or(name)));
                    let engine = self.api.engine;
                    let output = self
                        .api
                        .agent
                        .exec(engine.command(&[engine.program(), "pull", name]), |line| {
                            self.ui.detail(line)
                        })
                        .await?;
                    ensure!(
                        output.code == 0,
                        "cannot pull the node image:\n{}\nCheck the network, or use `--node-image \
                         assembled`, which needs no registry.",
                        text::last_lines(&output.stderr, 3)
                    );
                }
                Ok(name.clone())
            }
            NodeSource::Assembled(binaries) => {
                let image =
                    NodeImage::ensure(binaries, &Builder(self.record.backend), cache, self.ui)?;
                if !self.api.has_image(&image.tag).await? {
                    self.ui.step("Loading the node image");
                    self.api
                        .load_image(&image.archive, |sent, size| {
                            self.ui.detail(&format!("{} of {} MiB", sent >> 20, size >> 20))
                        })
                        .await?;
                }
                Ok(image.tag)
            }
        }
    }

    /// Saves every node's logs, and returns what they and `kind_output` say of the cause.
    pub(super) async fn diagnose(&self, name: &Name, kind_output: &str) -> Result<String> {
        self.ui.step("Collecting the nodes' logs");
        let (engine, mut report) = (self.api.engine, String::new());
        let mut logs = format!("=== kind\n{kind_output}");
        for node in self.nodes_of(name).await? {
            let journal = "journalctl --no-pager -n 400; tail -n 40 /var/log/containers/*";
            let argv = match node.state.as_str() {
                "running" => vec![engine.program(), "exec", node.name(), "sh", "-c", journal],
                _ => vec![engine.program(), "logs", "--tail=100", node.name()],
            };
            let output = self.api.agent.exec(engine.command(&argv), |_| {}).await?;
            let log = output.stdout + &output.stderr;
            if node.state != "running" {
                writeln!(
                    report,
                    "The node {} has stopped:\n{}",
                    node.name(),
                    text::last_lines(&log, 4)
                )?;
            }
            write!(logs, "=== {}\n{log}", node.name())?;
        }
        let is_error = |line: &&str| line.to_lowercase().starts_with("error");
        for line in kind_output.lines().filter(is_error).take(3) {
            writeln!(report, "  {line}")?;
        }
        let lowercase = logs.to_lowercase();
        if let Some((_, cause)) = KNOWN_CAUSES.iter().find(|(words, _)| lowercase.contains(words)) {
            writeln!(report, "The likely cause: {cause}.")?;
        }
        let path = self.machine.directory.join(format!("cluster-{name}.log"));
        files::replace(&path, text::printable(&logs).as_bytes())?;
        Ok(format!("{report}The logs are in {}", path.display()))
    }
}
