//! More open files than the process has descriptors. The limit applies to the whole process, so
//! this test has a binary of its own.
#![cfg(target_os = "linux")]

#[allow(dead_code)]
#[path = "guest/client.rs"]
mod client;

use std::fs::{self, File};

use libc::{ENFILE, ESTALE, O_RDWR};
use rustix::process::{Resource, Rlimit, setrlimit};

use self::client::*;

const COUNT: usize = 20_000;

fn lock_whole(guest: &mut Client, node: u64, opened: &[u8]) -> Reply {
    let range = words(&[1, 0, 0, 0, u32::MAX, u32::MAX >> 1]);
    let as_flock = words(&[libc::F_WRLCK as u32, 0, 1, 0]);
    guest.ask(SETLK, node, &[&opened[..8], &range, &as_flock].concat(), &[])
}

#[test]
fn twenty_thousand_files_stay_open_at_alpines_limit() {
    setrlimit(Resource::Nofile, Rlimit { current: Some(4096), maximum: Some(4096) }).unwrap();
    let mut guest = Client::new();
    let directory = guest.look_up("free").unwrap();
    let root = guest.path("share/free");
    let path = |number: usize| root.join(number.to_string());
    (0..COUNT).for_each(|number| fs::write(path(number), "--").unwrap());
    let mut open = Vec::new();
    for number in 0..COUNT {
        let node = guest.look_up(&format!("free/{number}")).unwrap();
        open.push((node, guest.open(node, O_RDWR).unwrap()));
        match number {
            // The lock is taken, though the reply waits for an agent.
            0 => assert_eq!(lock_whole(&mut guest, node, &open[0].1), Err(WAITS)),
            // The host removes this one while it still has its descriptor.
            1 => fs::remove_file(path(1)).unwrap(),
            _ => {}
        }
    }
    assert!(fs::read_dir("/proc/self/fd").unwrap().count() < 4096 / 3);
    assert!(File::open(path(0)).unwrap().try_lock().is_err());

    guest.ask(UNLINK, directory, &[], &["2"]).unwrap();
    guest.rename((directory, "3"), (directory, "4")).unwrap();
    // The new file must be born at a later tick of the kernel's clock. It may get the same number.
    std::thread::sleep(std::time::Duration::from_millis(20));
    fs::remove_file(path(5)).and_then(|()| fs::write(path(5), "another")).unwrap();
    for (number, (node, opened)) in open.iter().enumerate() {
        assert_eq!(guest.write(*node, opened).err(), (number == 5).then_some(ESTALE), "{number}");
    }
    assert_eq!(fs::read(path(5)).unwrap(), b"another");
    assert!((6..COUNT).chain([0, 4]).all(|number| fs::read(path(number)).unwrap() == b"X\0"));

    guest.restore(None, |_| {});
    assert!(open[6..].iter().all(|(node, opened)| guest.write(*node, opened).is_ok()));

    // An unlinked open file needs a descriptor, so a removal is refused before any contents are
    // lost.
    let mut remove = |number: usize| guest.ask(UNLINK, directory, &[], &[&number.to_string()]);
    let refusal = (6..COUNT).find_map(|number| Some((number, remove(number).err()?)));
    assert_eq!(refusal, Some((6 + 512, ENFILE)));
    assert!(open[6..].iter().all(|(node, opened)| guest.write(*node, opened).is_ok()));
    for (node, opened) in &open {
        guest.ask(RELEASE, *node, &[&opened[..8], &[0; 16]].concat(), &[]).unwrap();
    }
    assert!(fs::read_dir("/proc/self/fd").unwrap().count() < 4096 / 16);
}
