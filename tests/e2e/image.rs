use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use slipway_tests::{Run, Sandbox};

use crate::Rig;

/// The cache starts with the downloads only, since the emulated host reaches no mirror. The result
/// must be the kit's own image, byte for byte.
pub fn the_first_up_builds_the_guest_after_an_interruption(rig: &Rig) {
    let home = Sandbox::new(&rig.kit);
    std::fs::create_dir(home.path("cache")).unwrap();
    std::os::unix::fs::symlink(rig.kit.cache().join("downloads"), home.path("cache/downloads"))
        .unwrap();
    let up = || -> Command {
        let mut command = home.words(&format!("slipway up --backend {}", rig.backend));
        command.env("SLIPWAY_CACHE", home.path("cache"));
        command
    };

    let mut interrupted = up().stderr(Stdio::piped()).spawn().unwrap();
    let mut progress =
        BufReader::new(interrupted.stderr.take().unwrap()).lines().map_while(Result::ok);
    assert!(
        progress.any(|line| line
            == "[1/2] Building the guest's image for docker: Installing the base system")
    );
    interrupted.kill().and_then(|()| interrupted.wait()).unwrap();

    assert!(up().status().unwrap().success());
    home.words("slipway doctor --guest").text();
    assert_eq!(std::fs::read_dir(home.path("cache/staging")).unwrap().count(), 0);

    let image = std::fs::read_dir(home.path("cache/images")).unwrap().next().unwrap().unwrap();
    let earlier = rig.kit.cache().join("images").join(image.file_name());
    for file in ["system.erofs", "vmlinux", "modules.cpio"] {
        home.words("cmp").arg(image.path().join(file)).arg(earlier.join(file)).text();
    }
}
