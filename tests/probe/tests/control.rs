use std::process::Command;

#[test]
fn what_is_asked_of_a_share_holds_for_a_real_disk() {
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let mut probe = Command::new(env!("CARGO_BIN_EXE_slipway-probe"));
    assert!(probe.arg("files").current_dir(&directory).status().unwrap().success());
}
