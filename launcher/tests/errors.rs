//! Errors as programs read them.

use std::process::Command;

use serde_json::Value;

/// Returns the exit code, and the error on standard output.
fn error_of(arguments: &str, variables: &[(&str, &str)]) -> (i32, Value) {
    let home = tempfile::tempdir().unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_slipway"))
        .args(arguments.split(' '))
        .current_dir(&home)
        .env_clear()
        .env("HOME", home.path())
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    let error = serde_json::from_slice::<Value>(&output.stdout).unwrap()["error"].take();
    let message = error["message"].as_str().unwrap();
    assert_eq!(String::from_utf8(output.stderr).unwrap(), format!("error: {message}\n"));
    (output.status.code().unwrap(), error)
}

#[test]
fn a_command_that_prints_json_fails_in_json() {
    for command in ["cluster list --json", "doctor --guest --json"] {
        let (code, error) = error_of(command, &[]);
        assert_eq!((code, error["code"].as_str()), (1, Some("no_machine")), "{error}");
        assert!(error["hint"].as_str().unwrap().contains("slipway up"), "{error}");
    }
    let (code, error) = error_of("config show --json --disk 1MiB", &[]);
    assert_eq!((code, error["code"].as_str()), (2, Some("bad_input")), "{error}");
}

#[test]
fn a_bad_filter_is_named_with_an_example() {
    let (code, error) = error_of("status --json", &[("SLIPWAY_LOG", "slipway=loud")]);
    let message = error["message"].as_str().unwrap();
    assert!(code == 2 && message.contains("SLIPWAY_LOG") && message.contains("`debug`"), "{error}");
}
