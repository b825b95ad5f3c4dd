//! `--help`: the commands in groups, and examples.

use clap::{Command, CommandFactory};

use super::arguments::Cli;

const GROUPS: [(&str, &[&str]); 7] = [
    ("Machines", &["up", "down", "restart", "delete", "status", "list", "snapshot", "autostart"]),
    ("Containers and Kubernetes", &["ps", "cluster", "debug", "volume", "df", "prune"]),
    ("Connecting", &["ssh", "forward", "proxy", "trust", "env", "kubeconfig", "ssh-config"]),
    ("Sandboxes and CI", &["run", "sandbox", "lock"]),
    ("Monitoring and troubleshooting", &["dashboard", "events", "logs", "doctor", "api"]),
    ("Setup", &["config", "allow", "import", "tools", "image"]),
    ("About Slipway", &["version", "completions", "man"]),
];

/// Each example has the command whose help shows it, the arguments, and what they do.
const EXAMPLES: &[(&str, &str, &str)] = &[
    ("slipway", "up", "Start Docker"),
    ("slipway", "up --kubernetes", "Start Docker and a Kubernetes cluster"),
    ("slipway", "run -- make test", "Run tests against a throwaway machine"),
    ("slipway", "down", "Stop the machine, and keep its data"),
    ("up", "up --cpus 4 --memory 8GiB", "Choose the machine's size"),
    ("up", "up --kubernetes=1.34", "Add a Kubernetes cluster"),
    ("up", "up work --engine podman", "Start a second machine, with Podman"),
    ("restart", "restart --mount /data:ro", "Also share /data, read-only"),
    ("run", "run -- make test", "Run on the host, with the sandbox's Docker"),
    ("run", "run --kubernetes -- kubectl get nodes", "Also get a throwaway cluster"),
    ("run", "run --in-guest --workdir copy -- make", "Run in the sandbox, on a copy of your files"),
    ("sandbox", "sandbox create base", "Start a sandbox, and leave it running"),
    ("sandbox", "sandbox fork base one two", "Make two copies of it"),
    ("sandbox", "sandbox exec one -- docker ps", "Run a command in a copy"),
    ("ssh", "ssh -- df -h", "Run one command in the guest"),
    ("debug", "debug web", "Open a shell in a container"),
    ("debug", "debug deploy/api -- ss -ltn", "Run a command in a Deployment's pod"),
    ("forward", "forward db:5432", "Reach a container or a Compose service"),
    ("forward", "forward deploy/api:80 --port 8080", "Reach a Deployment at localhost:8080"),
    ("volume", "volume ls data:/logs", "List a directory in a volume"),
    ("volume", "volume cp ./seed data:/", "Copy a directory into a volume"),
    ("volume", "volume export data data.tar.gz", "Back up a volume"),
    ("cluster", "cluster create dev --kubernetes 1.34", "Add a cluster"),
    ("cluster", "cluster show dev", "Show its nodes and pods"),
    ("snapshot", "snapshot save clean", "Save the machine"),
    ("snapshot", "snapshot restore clean", "Return to that state"),
    ("prune", "prune images", "List the unused images, and ask before removing them"),
    ("config", "config show", "Print the settings, and where each comes from"),
    ("config", "config forget cpus", "Undo an earlier --cpus"),
];

fn with_examples(command: Command) -> Command {
    let examples: Vec<_> =
        EXAMPLES.iter().filter(|(name, ..)| *name == command.get_name()).collect();
    let Some(width) = examples.iter().map(|(_, arguments, _)| arguments.len()).max() else {
        return command;
    };
    let mut lines = vec!["Examples:".to_owned()];
    for (_, arguments, purpose) in examples {
        lines.push(format!("  slipway {arguments:width$}  # {purpose}"));
    }
    command.after_help(lines.join("\n"))
}

/// A sandbox has the flags of `up`, but it shares the working directory instead of the home.
fn with_sandbox_wording(command: Command) -> Command {
    command.mut_arg("mount", |mount| {
        mount.help(
            "Also share this path, or restrict a share with :ro or :off [default: the working \
             directory]",
        )
    })
}

/// clap cannot group subcommands, so this template lists them itself.
fn grouped_template(root: &Command) -> String {
    let header = root.get_styles().get_header();
    let literal = root.get_styles().get_literal();
    let width = root.get_subcommands().map(|command| command.get_name().len()).max().unwrap_or(0);
    let mut lines = vec!["{about-with-newline}\n{usage-heading} {usage}".to_owned()];
    for (title, names) in GROUPS {
        lines.push(format!("\n{header}{title}:{header:#}"));
        for command in names.iter().filter_map(|name| root.find_subcommand(name)) {
            let name = command.get_name();
            let about = command.get_about().map(ToString::to_string).unwrap_or_default();
            let alias = match command.get_visible_aliases().next() {
                Some(alias) => format!(" [alias: {alias}]"),
                None => String::new(),
            };
            lines.push(format!("  {literal}{name:width$}{literal:#}  {about}{alias}"));
        }
    }
    lines.push(format!("\n{header}Options:{header:#}"));
    lines.push("{options}{after-help}".to_owned());
    lines.push("\nRun `slipway COMMAND --help` for a command's flags and examples.".to_owned());
    lines.join("\n")
}

/// The whole command line, for parsing, completions and manual pages.
pub fn command() -> Command {
    let root = Cli::command().mut_subcommands(|command| {
        let command = with_examples(command);
        match command.get_name() {
            "run" => with_sandbox_wording(command),
            "sandbox" => command.mut_subcommand("create", with_sandbox_wording),
            _ => super::colima::with_profile_argument(command),
        }
    });
    let template = grouped_template(&root);
    with_examples(root).help_template(template)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_command_is_in_exactly_one_group() {
        let root = command();
        let mut defined: Vec<&str> = root.get_subcommands().map(Command::get_name).collect();
        let mut grouped: Vec<&str> = GROUPS.iter().flat_map(|group| group.1).copied().collect();
        defined.sort_unstable();
        grouped.sort_unstable();
        assert_eq!(grouped, defined);
    }

    #[test]
    fn each_example_is_valid() {
        for (name, arguments, _) in EXAMPLES {
            assert!(*name == "slipway" || arguments.starts_with(name), "{arguments}");
            // The size of the memory is checked against the host's.
            let line = format!("slipway {}", arguments.replace("8GiB", "512MiB"));
            if let Err(error) = command().try_get_matches_from(line.split(' ')) {
                panic!("{line}: {error}");
            }
        }
    }
}
