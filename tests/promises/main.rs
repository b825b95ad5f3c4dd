//! What Slipway promises when it is killed, when the disk is full, and in its manual. These tests
//! have namespaces of their own.

#[cfg(target_os = "linux")]
mod linux;

fn main() -> std::process::ExitCode {
    #[cfg(target_os = "linux")]
    return linux::main();
    #[cfg(not(target_os = "linux"))]
    {
        let trial = libtest_mimic::Trial::test("these need Linux", || Err("not Linux".into()));
        libtest_mimic::run(
            &libtest_mimic::Arguments::from_args(),
            vec![trial.with_ignored_flag(true)],
        )
        .exit_code()
    }
}
