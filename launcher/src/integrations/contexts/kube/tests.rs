use std::fs;

use super::*;
use crate::config::cluster::credentials::Credentials;

const USERS_FILE: &str = "\
apiVersion: v1
kind: Config
current-context: work
unknown: {kept: [1, 2]}
clusters:
- name: work
  cluster: {server: 'https://work.example', insecure-skip-tls-verify: yes, disable-compression: Off}
contexts:
- {name: work, context: {cluster: work, user: work}}
users:
- name: work
  user:
    exec: {command: login, args: ['no', '007'], env: null}
";

struct Setting {
    _root: tempfile::TempDir,
    path: PathBuf,
    config: Kubeconfig,
    machines: [Machine; 2],
}

fn setting(contents: impl AsRef<[u8]>) -> Setting {
    let root = tempfile::tempdir().unwrap();
    let path = root.path().join("config");
    fs::write(&path, contents).unwrap();
    let machines =
        ["default", "b"].map(|name| Machine::at(name.parse().unwrap(), root.path().join(name)));
    machines.iter().for_each(|machine| fs::create_dir(&machine.directory).unwrap());
    Setting {
        config: Kubeconfig { files: vec![root.path().join("missing"), path.clone()] },
        path,
        machines,
        _root: root,
    }
}

impl Setting {
    fn add(&self, index: usize) -> Result<()> {
        self.add_and(index, Switch::Always)
    }

    fn remove(&self, index: usize) {
        self.config.remove(&self.machines[index], &|_| true).unwrap();
    }

    fn add_and(&self, index: usize, switch: Switch) -> Result<()> {
        let credentials = Credentials {
            address: "127.0.0.1:6443".parse()?,
            authority: "QQ==".into(),
            certificate: "Qg==".into(),
            key: "Qw==".into(),
        };
        self.config.add(
            &self.machines[index],
            &[Entry::of(&self.machines[index], &Name("slipway".into()), credentials)],
            switch,
        )
    }

    fn contents(&self) -> Value {
        Document::read(&self.path).unwrap().0
    }
}

#[test]
fn the_users_entries_stay_and_none_of_them_becomes_current() {
    for (starts, stops) in
        [(&[0, 1][..], [0, 1]), (&[0, 1], [1, 0]), (&[0, 0, 1, 0], [0, 1]), (&[0, 1, 0], [1, 0])]
    {
        let setting = setting(USERS_FILE);
        let mut before = setting.contents();
        before[CURRENT] = "".into();
        for &index in starts {
            setting.add(index).unwrap();
            assert_eq!(setting.contents()[CURRENT], setting.machines[index].name());
        }
        stops.iter().for_each(|&index| setting.remove(index));
        assert_eq!(setting.contents(), before);
        let text = fs::read_to_string(&setting.path).unwrap();
        assert!(
            text.contains("insecure-skip-tls-verify: true\n    disable-compression: false")
                && text.contains("- \"no\"\n"),
            "{text}"
        );
    }
}

#[test]
fn a_clusters_entry_has_kinds_name_unless_another_cluster_has_it() {
    let setting = setting("");
    let clusters = || {
        let contexts = setting.contents()["contexts"].as_array().unwrap().clone();
        contexts.iter().map(|entry| entry["context"]["cluster"].clone()).collect::<Vec<_>>()
    };
    [0, 1].into_iter().for_each(|index| setting.add(index).unwrap());
    assert_eq!(clusters(), ["kind-slipway", &setting.machines[1].name()]);
    assert!(Credentials::stored(&setting.path, &setting.machines[1].name()).is_some());

    setting.config.remove(&setting.machines[0], &|context| context != "slipway").unwrap();
    assert!(Credentials::stored(&setting.path, "slipway").is_some());
    setting.config.remove(&setting.machines[0], &|context| context == "slipway").unwrap();
    setting.add(1).unwrap();
    assert_eq!(clusters(), ["kind-slipway"]);
    assert_eq!(setting.contents()["clusters"].as_array().unwrap().len(), 1);
}

#[test]
fn a_cluster_of_kinds_in_a_later_file_is_not_shadowed() {
    let mut setting = setting("");
    let later = setting.path.with_file_name("later");
    fs::write(&later, "clusters: [{name: kind-slipway, cluster: {}}]").unwrap();
    setting.config.files.push(later);
    setting.add(0).unwrap();
    assert_eq!(setting.contents()["clusters"][0]["name"], "slipway");
}

#[test]
fn files_as_people_have_them_are_merged() {
    let crlf = format!("\u{feff}{}", USERS_FILE.replace('\n', "\r\n"));
    let utf16: Vec<u8> = crlf.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let json = br#"{"clusters": [{"name": "work"}], "users": null}"#;
    for (contents, foreign) in [
        (&b""[..], 0),
        (b"# nothing\n", 0),
        (b"clusters: null\n", 0),
        (json, 1),
        (crlf.as_bytes(), 1),
        (&utf16, 1),
    ] {
        let setting = setting(contents);
        setting.add(0).unwrap();
        assert_eq!(
            setting.contents()["clusters"][foreign]["cluster"]["server"],
            "https://127.0.0.1:6443"
        );
    }
}

#[test]
fn what_cannot_be_merged_is_left_untouched() {
    for (contents, cause) in [
        ("clusters: [", "config:"),
        ("clusters: 3", "not a kubeconfig"),
        ("users: [{name: slipway, user: {token: secret}}]", "delete-user slipway"),
    ] {
        let setting = setting(contents);
        let error = format!("{:#}", setting.add(0).unwrap_err());
        assert!(error.contains(cause), "{error}");
        assert_eq!(fs::read_to_string(&setting.path).unwrap(), contents);
    }
}

#[test]
fn the_users_namespace_outlasts_a_second_merge_and_a_removal() {
    let setting = setting("");
    setting.add(0).unwrap();
    let mut contents = setting.contents();
    contents["contexts"][0]["context"]["namespace"] = "mine".into();
    fs::write(&setting.path, contents.to_string()).unwrap();
    setting.add(0).unwrap();
    assert_eq!(setting.contents(), contents);
    setting.remove(0);
    setting.add(0).unwrap();
    assert_eq!(setting.contents(), contents);
}

#[test]
fn a_context_that_the_user_has_chosen_is_not_taken_back() {
    let setting = setting(USERS_FILE);
    setting.add_and(0, Switch::IfNew).unwrap();
    let mut contents = setting.contents();
    assert_eq!(std::mem::replace(&mut contents[CURRENT], "work".into()), "slipway");
    fs::write(&setting.path, contents.to_string()).unwrap();
    setting.add_and(0, Switch::IfNew).unwrap();
    setting.add_and(1, Switch::Never).unwrap();
    setting.remove(0);
    assert_eq!(setting.config.current().as_deref(), Some("work"));
}

#[test]
fn the_context_of_a_later_file_does_not_take_over() {
    let mut setting = setting("");
    setting.config.files.push(setting.path.with_file_name("later"));
    fs::write(&setting.config.files[2], USERS_FILE).unwrap();
    setting.add(0).unwrap();
    setting.remove(0);
    assert_eq!(setting.config.current(), None);
}

#[test]
fn an_entry_that_is_right_is_not_written_again_and_only_its_own_name_is_replaced() {
    let setting = setting("");
    setting.add(0).unwrap();
    let mut contents = setting.contents();
    contents["clusters"][0]["cluster"]["proxy-url"] = "http://mine".into();
    fs::write(&setting.path, contents.to_string()).unwrap();
    setting.add(0).unwrap();
    assert_eq!(setting.contents(), contents);

    let credentials = Credentials::stored(&setting.path, "slipway").unwrap();
    let second = Entry::of(&setting.machines[0], &Name("second".into()), credentials);
    setting.config.add(&setting.machines[0], std::slice::from_ref(&second), Switch::Never).unwrap();
    assert_eq!(setting.contents()["clusters"][0], contents["clusters"][0]);
    assert!(setting.config.add(&setting.machines[1], &[second], Switch::Never).is_err());
    assert!(Credentials::stored(&setting.path, "other").is_none());
}

#[test]
fn a_dead_slipways_lock_goes_even_if_nothing_changes() {
    let setting = setting(USERS_FILE);
    let lock = setting.path.with_added_extension("lock");
    fs::write(&lock, "slipway\n").unwrap();
    setting.remove(0);
    assert!(!lock.exists());
}
