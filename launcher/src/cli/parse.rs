//! Parses the command line, with hints for common mistakes.

use std::ffi::OsString;

use clap::FromArgMatches;
use slipway::config::Version;

use super::arguments::Cli;
use super::{colima, help};

fn parse_exactly(words: &[OsString]) -> Result<Cli, clap::Error> {
    let matches = help::command().try_get_matches_from(words)?;
    let mut cli = Cli::from_arg_matches(&matches)?;
    if let Some(profile) = colima::profile_argument(&matches)? {
        cli.profile = profile;
    }
    Ok(cli)
}

/// Turns `--kubernetes 1.34` into `--kubernetes=1.34`. clap requires the `=`, because the value is
/// optional and the next word may be a profile or the command of `run`.
fn with_joined_version(words: &[OsString]) -> Option<Vec<OsString>> {
    let is_version =
        |word: &OsString| word.to_str().is_some_and(|text| text.parse::<Version>().is_ok());
    let index = words
        .windows(2)
        .take_while(|pair| pair[0] != "--")
        .position(|pair| (pair[0] == "--kubernetes" || pair[0] == "-k") && is_version(&pair[1]))?;
    let mut joined = words.to_vec();
    let version = joined.remove(index + 1);
    joined[index].push("=");
    joined[index].push(version);
    Some(joined)
}

/// `words` begins with the program's name.
pub fn parse(words: &[OsString]) -> Result<Cli, clap::Error> {
    let mut outcome = parse_exactly(words);
    // A line that parses is never rewritten, since its words may belong to the user's command.
    if outcome.is_err()
        && let Some(joined) = with_joined_version(words)
    {
        outcome = parse_exactly(&joined);
    }
    let starts_a_machine =
        words.iter().any(|word| word == "up" || word == "start" || word == "restart");
    match outcome {
        Err(error) if starts_a_machine => Err(colima::explain(&error).unwrap_or(error)),
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::arguments::Command;

    fn parsed(line: &str) -> Cli {
        let words: Vec<OsString> = line.split(' ').map(OsString::from).collect();
        parse(&words).unwrap_or_else(|error| panic!("{line}: {error}"))
    }

    fn settings_of(line: &str) -> Value {
        let Command::Up(flags) = parsed(line).command else { panic!("{line} is not `up`") };
        serde_json::to_value(flags.overrides().unwrap().settings).unwrap()
    }

    #[test]
    fn a_version_may_follow_its_flag_after_a_space() {
        let expected = settings_of("slipway up --kubernetes=1.34");
        assert_eq!(expected["kubernetes"]["version"], "v1.34");
        assert_eq!(settings_of("slipway up --kubernetes 1.34"), expected);
        assert_eq!(settings_of("slipway start work -k v1.34"), expected);
    }

    #[test]
    fn the_words_of_a_users_command_are_left_alone() {
        let Command::Ssh { command } = parsed("slipway shell tool -k 1.34").command else {
            panic!("`shell` is not `ssh`")
        };
        assert_eq!(command, ["tool", "-k", "1.34"]);
    }

    #[test]
    fn a_profile_may_follow_the_command() {
        for line in ["slipway start work", "slipway start -k work", "slipway -p work stop work"] {
            assert_eq!(parsed(line).profile.0, "work");
        }
    }

    #[test]
    fn colimas_flags_become_settings() {
        let settings = settings_of(
            "slipway start --dns 1.1.1.1,8.8.8.8 --env A=1,B=2 --env C=x,y --vm-type vz \
             --vz-rosetta=false --mount-type virtiofs --arch host --activate",
        );
        assert_eq!(settings["dns"], json!(["1.1.1.1:53", "8.8.8.8:53"]));
        assert_eq!(settings["env"], json!({"A": "1", "B": "2", "C": "x,y"}));
        assert_eq!(settings["backend"], "vz");
        assert_eq!(settings["rosetta"], "false");
        assert_eq!(
            settings_of("slipway start --kubernetes-version v1.34.1+k3s1"),
            settings_of("slipway up --kubernetes=1.34")
        );
    }
}
