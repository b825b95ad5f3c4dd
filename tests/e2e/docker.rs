use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::MetadataExt;
use std::process::Stdio;

use slipway_images::archive::TarWriter;
use slipway_tests::Run;

use crate::Rig;
use crate::terminal::Terminal;

/// Bytes with no short period, so that a lost or repeated block shows.
pub fn noise(length: usize) -> Vec<u8> {
    let words = (0..length as u64 / 8).map(|index| index.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    words.flat_map(u64::to_le_bytes).collect()
}

pub fn the_stock_client_imports_and_runs_an_image(rig: &Rig) {
    let home = rig.up();
    assert_eq!(home.words("docker context show").text(), "slipway");
    assert_eq!(fs::metadata(home.socket("docker.sock")).unwrap().mode() & 0o777, 0o600);
    assert_eq!(home.words("docker run --rm busybox echo hello").text(), "hello");

    let info = "eval \"$(slipway env)\"; DOCKER_CONFIG=none docker info --format '{{.Driver}} \
                {{.CgroupDriver}} {{.CgroupVersion}}'";
    assert_eq!(home.shell(info).text(), "overlayfs systemd 2");
    assert!(home.words("slipway logs --engine").text().contains("API listen"));
}

pub fn attach_exec_and_logs_stream(rig: &Rig) {
    let home = rig.up();
    home.words("docker run -di --network none --name echo busybox cat").text();

    // The answer comes only after the input has ended.
    let counted = home
        .command(&["docker", "exec", "-i", "echo", "sh", "-c", "busybox wc -c; exit 7"])
        .feed(&noise(1 << 20));
    assert_eq!((counted.code, counted.stdout.trim()), (Some(7), "1048576"));

    let mut shell = Terminal::run(home.words("docker exec -it echo sh"));
    shell.type_in("busybox tty; exit $((40 + 2))\n");
    shell.expect("/dev/pts/");
    assert_eq!(shell.exit_code(), Some(42));

    let spawn =
        |line: &str| home.words(line).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut followers = [spawn("docker attach echo"), spawn("docker logs -f echo")];
    followers[0].stdin.as_ref().unwrap().write_all(b"live\n").unwrap();
    for follower in &mut followers {
        let line = BufReader::new(follower.stdout.as_mut().unwrap()).lines().next();
        assert_eq!(line.unwrap().unwrap(), "live");
    }
    home.words("docker rm -f echo").text();
    for mut follower in followers {
        follower.wait().unwrap();
    }
}

pub fn a_large_image_is_saved_and_loaded(rig: &Rig) {
    let home = rig.up();
    let contents = noise(48 << 20);
    let mut layer = TarWriter::create(&home.path("layer.tar")).unwrap();
    layer.file("noise", 0o644, &contents).unwrap();
    layer.finish().unwrap();
    let id = home.words("docker import layer.tar large").text();
    home.words("docker save -o saved.tar large").text();
    // containerd's store keeps the layer compressed.
    let layer = "tar -xf saved.tar blobs; tar -xzOf \"$(find blobs -size +9999)\" noise >noise";
    home.shell(layer).text();
    assert!(fs::read(home.path("noise")).unwrap() == contents);

    home.words("docker rmi large").text();
    home.words("docker load -i saved.tar").text();
    assert_eq!(home.words("docker images -q --no-trunc large").text(), id);
}
