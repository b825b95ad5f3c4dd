//! Other projects' file system tests, on a share and on the guest's ext4. Nothing of them is kept in
//! this project.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use slipway_images::Silent;
use slipway_images::archive::TarWriter;
use slipway_images::debian::Lock;
use slipway_tests::{Kit, Run, Sandbox};

use crate::Rig;
use crate::conformance::chosen;
use crate::outside::key_of;

const FSX_VERSION: &str = "0.3.2";
/// Each operation that fsx has for Linux.
const FSX_SETTINGS: &str = "[weights]
close_open = 1
read = 10
write = 10
mapread = 10
mapwrite = 10
invalidate = 1
truncate = 10
fsync = 1
fdatasync = 1
posix_fallocate = 1
sendfile = 1
posix_fadvise = 1
copy_file_range = 1
";
const LOCK: &str = include_str!("../fixtures/file-suites.amd64.lock");
const STRESSORS: &str = "access acl chdir chmod chown copy-file dentry dir dirdeep dirmany dnotify fallocate \
    fcntl filename flock fpunch fsize fstat getdent hdd inotify iomix link lockf lockofd mknod msync open \
    readahead rename seek symlink sync-file touch utime xattr";
const GIT_SOURCE: (&str, &str) = (
    "pool/main/g/git/git_2.47.3.orig.tar.xz",
    "9c2eb1250781b3e5bfef098572d07fdf132d67e6c065e4307332ade9819a1501",
);
/// The scripts that depend most on the file system. All of them would take a day under emulation.
const GIT_SCRIPTS: &str = "t0001 t0010 t0050 t0055 t1301 t2007 t2021 t3700 t5604 t7001 t7300";
const BUILD_GIT: &str = r#"mkdir git; tar -x -f "$0" -C git --strip-components 1
    make -s -C git -j "$(nproc)" CFLAGS=-O1 LDFLAGS=-s NO_CURL=1 NO_EXPAT=1 NO_GETTEXT=1 NO_OPENSSL=1 NO_PERL=1 NO_TCLTK=1
    tar -c -f suite.tar --exclude '*.[oa]' --exclude git/po --exclude git/Documentation/RelNotes git; rm -r git"#;

/// Runs `script` in an empty directory on the guest's disk and on a share, with `suite` unpacked in
/// `$suite`. It prints `ok NAME` for each case that passes, and anything else for one that fails.
fn compare(rig: &Rig, suite: Result<PathBuf>, script: &str) {
    let home = &Sandbox::plainly_named(&rig.kit);
    fs::copy(suite.unwrap().join("suite.tar"), home.path("suite.tar")).unwrap();
    home.words(&format!("slipway up --backend {}", rig.backend)).text();
    home.in_shared_home("chmod 755 .; mkdir /srv/suite; tar -x -f suite.tar -C /srv/suite").text();
    let [on_disk, on_share] = ["/srv/run", "run"].map(|directory| {
        let run = format!("set +e; suite=/srv/suite; mkdir {directory}; cd {directory}; {script}");
        home.in_shared_home(&run).outcome().stdout
    });
    let passed = |log: &str| -> BTreeSet<String> {
        log.lines().filter_map(|line| line.strip_prefix("ok ")).map(String::from).collect()
    };
    let (expected, found) = (passed(&on_disk), passed(&on_share));
    println!("{} cases pass on ext4, and {} on a share", expected.len(), found.len());
    assert!(!expected.is_empty(), "{on_disk}");
    let others: Vec<&str> = on_share.lines().filter(|line| !line.starts_with("ok ")).collect();
    assert_eq!(Vec::from_iter(expected.difference(&found)), [""; 0], "{}", others.join("\n"));
}

pub fn fsx_finds_no_wrong_byte(rig: &Rig) {
    let suite = Kit::cached(&format!("fsx-{FSX_VERSION}"), |directory| {
        let install = ["install", "--locked", "--debug", "fsx", "--version", FSX_VERSION, "--root"];
        Command::new("cargo").args(install).arg(directory).text();
        let mut archive = TarWriter::create(&directory.join("suite.tar"))?;
        archive.copy("fsx", 0o755, &directory.join("bin/fsx"))?;
        Ok(archive.finish()?)
    });
    let script = format!(
        r#"echo '{FSX_SETTINGS}' >fsx.toml
        for seed in 1 2 3; do $suite/fsx -f fsx.toml -N 3000 -S $seed file 2>&1 && echo "ok seed $seed"; done"#
    );
    compare(rig, suite, &script);
}

pub fn stress_ngs_file_stressors_pass_where_they_do_on_ext4(rig: &Rig) {
    let suite = Kit::cached(&format!("stress-ng-{:x}", key_of(LOCK)), |directory| {
        let mut archive = TarWriter::create(&directory.join("suite.tar"))?;
        for (_, package) in
            Lock::parse(LOCK)?.fetch(&["stress-ng"], &slipway_tests::packages()?.1, &Silent)?
        {
            archive.package(&package)?;
        }
        Ok(archive.finish()?)
    });
    let script = format!(
        r#"export LD_LIBRARY_PATH=$suite/usr/lib/x86_64-linux-gnu:$suite/usr/lib
        for name in {}; do
            $suite/usr/bin/stress-ng --$name 2 --verify --timeout 2 --temp-path . >log 2>&1 && ! grep -q 'skipped: [1-9]' log &&
                echo "ok $name" || head -n 12 log
        done"#,
        chosen(STRESSORS)
    );
    compare(rig, suite, &script);
}

pub fn gits_tests_pass_where_they_do_on_ext4(rig: &Rig) {
    let suite = Kit::cached(&format!("git-{:x}", key_of((GIT_SOURCE, BUILD_GIT))), |directory| {
        let source = slipway_tests::debian_source(GIT_SOURCE.0, GIT_SOURCE.1)?;
        Command::new("sh").args(["-ec", BUILD_GIT]).arg(source).current_dir(directory).text();
        Ok(())
    });
    let script = format!(
        r#"root=$PWD; cd $suite/git/t
        for script in $(printf '%s*.sh ' {}); do
            sh $script --with-dashes --no-chain-lint --root="$root" 2>&1 | sed "/# skip/d; s/^ok /ok $script /"
        done"#,
        chosen(GIT_SCRIPTS)
    );
    compare(rig, suite, &script);
}
