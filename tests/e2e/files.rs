//! The shared home directory.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::process::Stdio;
use std::sync::mpsc;
use std::time::{Duration, UNIX_EPOCH};

use slipway_tests::Run;

use crate::Rig;
use crate::docker::noise;

pub fn a_share_behaves_like_a_disk(rig: &Rig) {
    let home = rig.up();
    let bytes = noise(3 << 20);
    fs::write(home.path("large"), &bytes).unwrap();
    let script = "mkdir disk; cd disk; ../probe files; cp ../large copy
        mkdir closed; touch closed/file; chown -R 999:998 closed; chmod 4500 closed/file; chmod 0 closed
        echo more >>closed/file; sync; echo 2 >/proc/sys/vm/drop_caches
        stat -c '%u:%g %a %s' closed/file copy; stat -c '%u %a' closed; chmod 700 closed";
    assert_eq!(home.in_shared_home(script).text(), "999:998 4500 5\n0:0 644 3145728\n999 0");
    assert!(fs::read(home.path("disk/copy")).unwrap() == bytes);
    assert_eq!(fs::read(home.path("disk/mapped")).unwrap(), b"mapped");
    let file = fs::metadata(home.path("disk/closed/file")).unwrap();
    let user = nix::unistd::getuid();
    assert_eq!((file.uid(), file.mode() & 0o7777), (user.as_raw(), 0o500));
    let read_ahead = "cat /sys/class/bdi/$(stat -c %Hd:%Ld .)/read_ahead_kb";
    assert_eq!(home.in_shared_home(read_ahead).text(), "1024");
    home.in_shared_home("touch .local/share/slipway/machines/default/machine.json")
        .fails(1, &["No such file"]);
}

pub fn a_share_has_birth_times_unnamed_files_and_acls(rig: &Rig) {
    let home = rig.up();
    let born = home.in_shared_home("mkdir local; cd local; ../probe link-unnamed linked").text();
    let on_host = fs::metadata(home.path("local/linked")).unwrap().created().unwrap();
    assert_eq!(born, on_host.duration_since(UNIX_EPOCH).unwrap().as_secs().to_string());
    assert_eq!(home.shell("ls -A local; cat local/linked").text(), "linked\nunnamed");

    let readers = |name: &str| {
        let read = format!(
            "for user in 33 34; do setpriv --reuid $user --regid $user --clear-groups cat {name} >/dev/null 2>&1 && echo $user; done; :"
        );
        home.in_shared_home(&format!("cd local; {read}")).text()
    };
    let set = "cd local; umask 077; echo a >direct; ../probe let-in access direct 33
        mkdir inner; ../probe let-in access inner 33; ../probe let-in default inner 33; echo b >inner/new";
    home.in_shared_home(set).text();
    assert_eq!(["direct", "inner/new"].map(readers), ["33"; 2]);
    assert_eq!(fs::metadata(home.path("local/direct")).unwrap().mode() & 0o077, 0);
    if !home.relays_shares && cfg!(target_os = "linux") {
        home.shell("cd local; echo c >hosts; ../probe let-in access hosts 34").text();
        assert_eq!(readers("hosts"), "34");
    }
}

pub fn an_overlay_volume_keeps_its_changes_on_a_share(rig: &Rig) {
    let home = rig.up();
    // An overlay's options cannot express the home's path.
    let scratch = tempfile::tempdir_in("/tmp").unwrap();
    let root = scratch.path().display();
    let make = format!(
        "cd {root}; mkdir -p lower/directory upper work; echo a >lower/edited; touch lower/removed lower/directory/old
        docker volume create -o type=overlay -o device=overlay -o o=lowerdir={root}/lower,upperdir={root}/upper,workdir={root}/work layered"
    );
    home.shell(&make).text();
    let run = |script: &str| {
        home.words("docker run --rm --network none -v layered:/m -w /m busybox sh -ec")
            .arg(script)
            .text()
    };
    run("echo more >>edited; busybox rm -r removed directory; busybox mkdir directory");
    assert_eq!(
        run("echo $(busybox ls . directory) $(cat edited)"),
        ".: directory edited directory: a more"
    );
    assert_eq!(fs::read(scratch.path().join("upper/edited")).unwrap(), b"a\nmore\n");
    home.shell(&format!("docker volume rm layered; chmod -R u+rwx {root}")).text();
}

pub fn a_source_may_be_behind_any_links_but_not_a_pipe(rig: &Rig) {
    let home = rig.up();
    let outside = slipway_tests::unshared_directory();
    home.shell("mkdir linked; echo found >linked/file; mkfifo linked/pipe").text();
    symlink(home.path("linked"), outside.path().join("back")).unwrap();
    symlink(outside.path().join("back"), home.path("out-and-back")).unwrap();
    let read = |source: &str| {
        home.shell(&format!(
            "docker run --rm --network none -v \"$PWD/{source}:/m\" busybox cat /m"
        ))
    };
    assert_eq!(read("out-and-back/file").text(), "found");
    read("linked/pipe").fails(125, &["is a named pipe", "Unix socket"]);
}

pub fn the_hosts_edits_raise_events_and_show_at_once(rig: &Rig) {
    let home = rig.up();
    let path = |name: &str| home.path("watched").join(name);
    fs::create_dir(path("")).unwrap();
    let mut watcher = home.in_shared_home("cd watched; exec ../probe watch");
    let mut watcher = watcher.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap();
    let (sender, events) = mpsc::channel();
    let output = BufReader::new(watcher.stdout.take().unwrap());
    std::thread::spawn(move || {
        // If an earlier test's events are still queued, the directory's creation is replayed after
        // the watch has begun.
        let is_wanted =
            |(index, line): &(usize, String)| (*index, line.as_str()) != (1, "IN_ATTRIB ");
        let lines = output.lines().map_while(Result::ok).enumerate();
        lines.filter(is_wanted).try_for_each(|(_, line)| sender.send(line))
    });
    let expect = |wanted: &[&str]| {
        for event in wanted {
            assert_eq!(events.recv_timeout(Duration::from_secs(300)).as_deref(), Ok(*event));
        }
    };
    expect(&["watching"]);

    fs::write(path("a"), "one").unwrap();
    expect(&["IN_CREATE a", "IN_MODIFY a", "IN_CLOSE_WRITE a"]);
    fs::set_permissions(path("a"), Permissions::from_mode(0o600)).unwrap();
    expect(&["IN_ATTRIB a"]);
    fs::rename(path("a"), path("b")).unwrap();
    expect(&["IN_MOVED_FROM a", "IN_MOVED_TO b"]);
    symlink("b", path("link")).unwrap();
    fs::create_dir(path("d")).unwrap();
    expect(&["IN_CREATE link", "IN_CREATE d"]);
    fs::rename(path("d"), path("e")).unwrap();
    expect(&["IN_MOVED_FROM d", "IN_MOVED_TO e"]);

    // The guest's own changes are reported once, so the next events are the host's.
    assert_eq!(home.in_shared_home("cd watched; mkdir own; cat link").text(), "one");
    fs::write(home.path("saved"), "longer").unwrap();
    fs::rename(home.path("saved"), path("b")).unwrap();
    fs::remove_dir(path("e")).unwrap();
    expect(&["IN_CREATE own"]);
    // A Mac's watcher reports `saved` only when it is gone, so the rename looks like a new file.
    match home.relays_shares {
        true => expect(&["IN_CREATE b", "IN_MODIFY b", "IN_CLOSE_WRITE b", "IN_DELETE e"]),
        false => expect(&["IN_MOVED_TO b", "IN_DELETE e"]),
    }
    assert_eq!(
        home.in_shared_home("cd watched; stat -c %s b; cat b; ls").text(),
        "6\nlongerb\nlink\nown"
    );
    fs::remove_file(path("b")).unwrap();
    expect(&["IN_DELETE b"]);
    assert_eq!(fs::read_dir(path("")).unwrap().count(), 2);
    home.in_guest("pkill -x probe").text();
    watcher.wait().unwrap();
}

pub fn a_burst_raises_the_events_that_are_watched(rig: &Rig) {
    const FILES: usize = 300;
    let home = rig.up();
    home.in_shared_home("mkdir -p burst/seen burst/unseen; echo old >burst/unseen/0").text();
    let mut watcher = home.in_shared_home("cd burst/seen; exec ../../probe watch");
    let mut watcher = watcher.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap();
    let mut events = BufReader::new(watcher.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(events.next().unwrap(), "watching");
    for (number, directory) in (0..FILES).flat_map(|number| [(number, "unseen"), (number, "seen")])
    {
        fs::write(home.path(&format!("burst/{directory}/{number}")), "new").unwrap();
    }
    let closed =
        events.filter_map(|line| line.strip_prefix("IN_CLOSE_WRITE ")?.parse::<usize>().ok());
    assert!(closed.take(FILES).eq(0..FILES));
    assert_eq!(
        home.in_shared_home("cd burst/unseen; stat -c %s 0; ls | wc -l").text(),
        format!("3\n{FILES}")
    );
    home.in_guest("pkill -x probe").text();
    watcher.wait().unwrap();
}
