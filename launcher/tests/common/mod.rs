use std::path::Path;
use std::process::Command;

/// Returns the exit code, and all that was printed.
pub fn slipway(home: &Path, arguments: &str) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_slipway"));
    let output = command
        .args(arguments.split(' '))
        .current_dir(home)
        .env_clear()
        .env("HOME", home)
        .output()
        .unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}
