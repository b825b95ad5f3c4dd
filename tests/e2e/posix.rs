//! pjdfstest, a public suite for POSIX file systems, on a share.

use std::fs;
use std::process::Command;

use slipway_tests::{Kit, Run};

use crate::Rig;

const VERSION: &str = "0.2.2";
const SETTINGS: &str = r#"
[features]
posix_fallocate = {}
rename_ctime = {}
utime_now = {}
utimensat = {}
[settings]
naptime = 0.02
allow_remount = false
expected_failures = []
[dummy_auth]
entries = [["nobody", "nogroup"], ["daemon", "daemon"]]
"#;

pub fn every_case_of_pjdfstest_passes(rig: &Rig) {
    let suite = Kit::cached(&format!("pjdfstest-{VERSION}"), |directory| {
        let install =
            ["install", "--locked", "--debug", "pjdfstest", "--version", VERSION, "--root"];
        Command::new("cargo").args(install).arg(directory).text();
        Ok(())
    });
    let home = rig.up();
    fs::copy(suite.unwrap().join("bin/pjdfstest"), home.path("pjdfstest")).unwrap();
    fs::write(home.path("suite.toml"), SETTINGS).unwrap();
    // The home's own path leaves no room in a socket's address.
    let run = "chmod 755 .; mkdir suite /run/suite; mount --bind suite /run/suite
        trap 'umount /run/suite; rmdir /run/suite' EXIT
        ./pjdfstest -c suite.toml -p /run/suite -s /var/tmp";
    let report = home.in_shared_home(run).outcome().stdout;
    let failed = report.lines().filter_map(|line| line.strip_suffix("FAILED")).map(str::trim);
    let summary = report.lines().find(|line| line.starts_with("Summary")).expect(&report);
    println!("{summary}");
    assert_eq!(Vec::from_iter(failed), [""; 0], "{report}");
    assert!(summary.contains(" 384 passed"), "{report}");
}
