use std::fs;

use slipway_tests::Run;

use crate::Rig;
use crate::docker::noise;
use crate::terminal::Terminal;

pub fn commands_keep_their_words_input_and_exit_code(rig: &Rig) {
    let home = rig.up();
    let words = home
        .command(&["slipway", "ssh", "--", "printf", "[%s]", "a b", "$HOME", "it's", "", "x\ny"])
        .text();
    let directory = |from: &std::path::Path| home.words("slipway ssh pwd").current_dir(from).text();
    let shared = home.path("").canonicalize().unwrap();
    assert_eq!(
        [directory(&shared), directory("/usr".as_ref())],
        [shared.to_str().unwrap(), "/home/slipway"]
    );
    assert_eq!(words, "[a b][$HOME][it's][][x\ny]");
    let outcome = home
        .command(&["slipway", "ssh", "sh", "-c", "wc -c; id -un >&2; exit 9"])
        .feed(&noise(3 << 20));
    assert_eq!(
        (outcome.code, outcome.stdout.trim(), outcome.stderr.trim()),
        (Some(9), "3145728", "slipway")
    );
    assert_eq!(
        home.command(&["slipway", "ssh", "exec", "sh", "-c", "kill -9 $$"]).outcome().code,
        Some(137)
    );
}

pub fn the_terminal_resizes(rig: &Rig) {
    let mut shell = Terminal::run(rig.up().words("slipway ssh"));
    shell.expect("$ ");
    shell.type_in(
        "stty size; while [ \"$(stty size)\" = '24 80' ]; do sleep 1; done; stty size; exit 5\n",
    );
    shell.expect("24 80\r\n");
    shell.resize(50, 132);
    shell.expect("50 132");
    assert_eq!(shell.exit_code(), Some(5));
}

pub fn openssh_connects_and_both_clients_pin_the_host_key(rig: &Rig) {
    let home = rig.up();
    fs::write(home.path("ssh_config"), home.words("slipway ssh-config").text()).unwrap();
    assert_eq!(home.words("ssh -F ssh_config slipway hostname").text(), "slipway");

    // Both now expect the user's key in the host key's place.
    let [identity, host_key, known_hosts] =
        ["id_ed25519", "host_ed25519", "known_hosts"].map(|name| home.machine_file(name));
    let genuine = [&host_key, &known_hosts].map(|path| (path, fs::read(path).unwrap()));
    fs::copy(&identity, &host_key).unwrap();
    fs::write(
        &known_hosts,
        format!("slipway {}\n", home.words("ssh-keygen -y -f").arg(&identity).text()),
    )
    .unwrap();
    let outcomes = [
        home.words("slipway ssh -- true").outcome(),
        home.words("ssh -F ssh_config slipway true").outcome(),
    ];
    genuine.iter().for_each(|(path, contents)| fs::write(path, contents).unwrap());
    assert!(outcomes[0].stderr.contains("host key is not this machine's"), "{outcomes:?}");
    assert!(outcomes[1].stderr.contains("Host key verification failed"), "{outcomes:?}");
}
