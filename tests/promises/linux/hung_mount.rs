//! A shared directory with a mount in it whose server never answers, like a hung NFS server.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Stdio;

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use slipway_tests::Run;

use super::world::{Guest, World};

pub fn can_be_made() -> bool {
    File::options().read(true).write(true).open("/dev/fuse").is_ok()
}

/// Each call on this mount blocks until the mount is dropped or the caller is killed.
struct HungMount {
    path: PathBuf,
    _server: File,
}

impl HungMount {
    fn at(path: PathBuf) -> Self {
        let server = File::options().read(true).write(true).open("/dev/fuse").unwrap();
        let options = format!("fd={},rootmode=40000,user_id=0,group_id=0", server.as_raw_fd());
        mount(Some("hung"), &path, Some("fuse"), MsFlags::empty(), Some(&options[..])).unwrap();
        Self { path, _server: server }
    }
}

impl Drop for HungMount {
    fn drop(&mut self) {
        let _ = umount2(&self.path, MntFlags::MNT_DETACH);
    }
}

pub fn status_and_down_answer_beside_a_hung_mount(world: &World) {
    // Create the directory before the boot, or its event would make the guest access it at once.
    fs::create_dir(world.home.path("hung")).unwrap();
    fs::create_dir(world.home.path("beside")).unwrap();
    world.command("slipway up").text();
    let hung = HungMount::at(world.home.path("hung"));
    let body = serde_json::json!({ "HostConfig": { "Binds": [format!("{}/in:/in", hung.path.display())] } });
    let body = body.to_string();
    let mut client = UnixStream::connect(world.home.socket("docker.sock")).unwrap();
    write!(
        client,
        "POST /containers/create HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )
    .unwrap();
    let state = || world.command("slipway status --json").json()["state"].clone();
    assert_eq!(state(), "running");
    client.shutdown(std::net::Shutdown::Write).unwrap();
    let refusal = std::io::read_to_string(client).unwrap();
    assert!(refusal.contains("hung/in has not answered"), "{refusal}");

    // Now one of the share's threads waits too, and the others serve every other file.
    let look = || world.command("slipway ssh -- ls hung").stderr(Stdio::null()).spawn().unwrap();
    let looking = (world.guest == Guest::Real).then(look);
    if looking.is_some() {
        world.home.eventually("the file server waits", || {
            let threads = world
                .home
                .processes()
                .into_iter()
                .flat_map(|process| fs::read_dir(process.join("task")));
            threads.flatten().flatten().any(|thread| {
                let read =
                    |name: &str| fs::read_to_string(thread.path().join(name)).unwrap_or_default();
                read("comm").trim() == "fs" && read("stat").contains(") D ")
            })
        });
        assert_eq!(state(), "running");
        // The guest's kernel keeps the mount's parent locked against changes during the lookup.
        let others = "echo served >beside/file; ls | grep -c hung; cat beside/file";
        let answer = world.command("timeout 120 slipway ssh -- sudo sh -ec").arg(others).text();
        assert_eq!(answer, "1\nserved");
    }
    world.command("slipway down --force").text();
    assert_eq!(state(), "stopped");
    if let Some(mut ssh) = looking {
        ssh.wait().unwrap();
    }
    world.check_nothing_is_left();
}
