//! `fuzz`: runs each test whose name starts with `fuzz_` under libFuzzer.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::listing;
use crate::process::{Exit, Run, cargo, command, target_directory};

const LIBFUZZER_FLAGS: [&str; 4] =
    ["-timeout=60", "-rss_limit_mb=1024", "-print_final_stats=1", "-len_control=20"];

#[derive(Debug)]
struct Fuzzer {
    program: String,
    /// The test's full name.
    test: String,
    /// What follows `fuzz_` in the test's name.
    name: String,
}

pub fn run(seconds: u64, names: &[String]) -> Result<()> {
    let mut fuzzers: Vec<Fuzzer> = Vec::new();
    for program in build()? {
        let list = command(&program).arg("--list").text()?;
        fuzzers.extend(fuzzers_in(&program, &list));
    }
    let fuzzers = select(fuzzers, names)?;

    // Temporary files are kept in memory, since many inputs make a device sync its disk.
    let scratch = tempfile::tempdir_in("/dev/shm")?;
    let mut all_passed = true;
    for fuzzer in &fuzzers {
        all_passed &= fuzz(fuzzer, seconds, scratch.path())?;
    }
    if all_passed { Ok(()) } else { Err(Exit(1).into()) }
}

fn find_libfuzzer() -> Result<PathBuf> {
    let mut archives = Vec::new();
    for entry in fs::read_dir("/usr/lib")? {
        let entry = entry?;
        let archive = entry.path().join("lib/libFuzzer.a");
        if entry.file_name().to_string_lossy().starts_with("llvm-") && archive.exists() {
            archives.push(archive);
        }
    }
    let newest = archives.into_iter().max();
    newest.context("install libFuzzer, such as Debian's libfuzzer-14-dev, and run this again")
}

/// Builds the test programs with coverage instrumentation, and returns their paths.
fn build() -> Result<Vec<String>> {
    let messages = cargo("test")
        .args(["--no-run", "--lib", "--bin", "slipway"])
        .args(["--test", "devices", "--test", "guest", "--test", "portable", "--test", "stack"])
        .args(["--message-format", "json-render-diagnostics"])
        .env("RUSTC_WORKSPACE_WRAPPER", env::current_dir()?.join("tests/fuzzing/rustc"))
        .env("SLIPWAY_LIBFUZZER", find_libfuzzer()?)
        .text()?;
    Ok(test_programs(&messages))
}

/// Picks the test programs from cargo's JSON messages, which also name ordinary programs.
fn test_programs(messages: &str) -> Vec<String> {
    let mut programs = Vec::new();
    for line in messages.lines() {
        let message: Value = serde_json::from_str(line).unwrap_or_default();
        if message["profile"]["test"].as_bool() == Some(true)
            && let Some(program) = message["executable"].as_str()
        {
            programs.push(program.to_owned());
        }
    }
    programs
}

fn fuzzers_in(program: &str, list: &str) -> Vec<Fuzzer> {
    let mut fuzzers: Vec<Fuzzer> = Vec::new();
    for test in listing::test_names(list) {
        let function = test.rsplit("::").next().unwrap_or(test);
        if let Some(name) = function.strip_prefix("fuzz_") {
            fuzzers.push(Fuzzer { program: program.into(), test: test.into(), name: name.into() });
        }
    }
    fuzzers
}

/// Keeps the fuzzers that `names` asks for, or all if it is empty.
fn select(mut fuzzers: Vec<Fuzzer>, names: &[String]) -> Result<Vec<Fuzzer>> {
    ensure!(!fuzzers.is_empty(), "no test matches `fuzz_`");
    let known: Vec<&str> = fuzzers.iter().map(|fuzzer| fuzzer.name.as_str()).collect();
    for name in names {
        ensure!(
            known.contains(&name.as_str()),
            "no test matches `{name}`. The names are: {}",
            known.join(", ")
        );
    }
    if !names.is_empty() {
        fuzzers.retain(|fuzzer| names.contains(&fuzzer.name));
    }
    Ok(fuzzers)
}

/// Runs one fuzzer, prints its result, and returns whether it has passed.
fn fuzz(fuzzer: &Fuzzer, seconds: u64, scratch: &Path) -> Result<bool> {
    let name = &fuzzer.name;
    let corpus = target_directory()?.join("fuzz").join(name);
    fs::create_dir_all(&corpus)?;
    let log_path = corpus.with_extension("log");
    let log = File::create(&log_path)?;

    let corpus = corpus.display();
    let arguments = format!("{corpus}\n-artifact_prefix={corpus}-\n{}", LIBFUZZER_FLAGS.join("\n"));
    let has_passed = command(&fuzzer.program)
        .args(["--exact", fuzzer.test.as_str(), "--nocapture"])
        .env("SLIPWAY_FUZZ_ARGUMENTS", arguments)
        .env("SLIPWAY_FUZZ_SECONDS", seconds.to_string())
        .env("TMPDIR", scratch)
        .stdout(log.try_clone()?)
        .stderr(log)
        .succeeds();
    if has_passed {
        let output = fs::read(&log_path)?;
        let output = String::from_utf8_lossy(&output);
        let inputs =
            output.lines().find_map(|line| line.strip_prefix("stat::number_of_executed_units:"));
        println!("{name}: {} inputs, no failure", inputs.unwrap_or_default().trim());
    } else {
        println!("{name}: FAILED; see {}", log_path.display());
    }
    Ok(has_passed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_test_programs_are_taken_from_cargos_messages() {
        let messages = [
            r#"{"target":{"test":true},"profile":{"test":false},"executable":"/t/slipway"}"#,
            r#"{"target":{"test":true},"profile":{"test":false},"executable":null}"#,
            r#"{"target":{"test":true},"profile":{"test":true},"executable":"/a b/stack-1"}"#,
            r#"{"reason":"build-finished","success":true}"#,
            "not JSON",
        ];
        assert_eq!(test_programs(&messages.join("\n")), ["/a b/stack-1"]);
    }

    #[test]
    fn each_name_must_select_a_fuzzer() {
        let all = || fuzzers_in("program", "dns::fuzz_dns: test\nplain: test\nfuzz_fuse: test\n");
        assert_eq!(select(all(), &[]).unwrap().len(), 2);

        let selected = select(all(), &["dns".to_owned()]).unwrap();
        assert_eq!(selected.len(), 1);
        assert_eq!(selected[0].test, "dns::fuzz_dns");

        let error = select(all(), &["dns".to_owned(), "fus".to_owned()]).unwrap_err();
        assert_eq!(error.to_string(), "no test matches `fus`. The names are: dns, fuse");
        assert!(select(Vec::new(), &[]).is_err());
    }
}
