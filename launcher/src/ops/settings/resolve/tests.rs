//! Whatever the sources of settings, a guest gets no more than the user's settings and approvals
//! grant.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::RngSeed;
use slipway_share::Access;

use super::*;
use crate::config::{Exposure, Names};

/// Paths relative to a scratch directory. The project is `home/project`.
const PLACES: [&str; 6] =
    ["home", "home/.ssh", "home/other", "home/project", "home/project/docs", "data"];
/// Each key with the values that a source may give it.
const CHOICES: [(&str, &[&str]); 12] = [
    ("cpus", &["1"]),
    ("forward_agent", &["true", "false"]),
    ("ports", &["none", "loopback", "published", "open"]),
    ("names", &["true", "false"]),
    ("env", &["{}", "{SOURCE: value}", "{HTTPS_PROXY: 'http://me:SOURCE@proxy.test'}"]),
    ("docker", &["{}", "{proxies: {https-proxy: 'http://me:SOURCE@proxy.test'}}"]),
    ("mirrors", &["{debian: 'http://me:SOURCE@mirror.test'}"]),
    ("provision", &["[]", "[{script: SOURCE}]"]),
    ("sandbox_allows", &["lan", "host"]),
    ("allow", &["a.test", "[a.test, b.test]"]),
    ("allow_preparing", &["c.test"]),
    ("secrets", &["{}", "{TOKEN: {hosts: a.test}}"]),
];
/// What `import colima` writes for Colima's defaults.
const IMPORTED: &str = "mounts: ['ROOT/home:rw,any-owner']\nforward_agent: true";

/// The text of one source. `SOURCE` in it stands for the source's name.
fn source() -> impl Strategy<Value = String> {
    let line = |(key, values): &(&'static str, &'static [&'static str])| {
        prop::option::weighted(
            0.2,
            select(*values).prop_map({
                let key = *key;
                move |value| format!("{key}: {value}\n")
            }),
        )
    };
    let entries =
        (subsequence(&PLACES[..], 0..3), [(); 2].map(|()| select(&["rw", "ro", "off"][..])));
    let mounts = entries.prop_map(|(places, options)| {
        let entry = |(place, option)| format!("'ROOT/{place}:{option}'");
        let entries: Vec<String> = places.into_iter().zip(options).map(entry).collect();
        (!entries.is_empty()).then(|| format!("mounts: [{}]\n", entries.join(", ")))
    });
    let lines = (CHOICES.iter().map(line).collect::<Vec<_>>(), mounts);
    lines.prop_map(|(lines, mounts)| lines.into_iter().chain([mounts]).flatten().collect())
}

struct Host {
    root: PathBuf,
    _scratch: tempfile::TempDir,
}

#[derive(Clone, Debug, Default)]
struct Sources {
    flags: String,
    file: Option<(bool, String)>,
    /// The user has approved the project's file.
    is_approved: bool,
    profile: String,
    remembered: String,
}

fn sources() -> impl Strategy<Value = Sources> {
    let profile = prop_oneof![4 => source(), 1 => Just(IMPORTED.to_owned())];
    let all = (
        prop::option::of(source()),
        prop::option::of((any::<bool>(), source())),
        profile,
        source(),
        any::<bool>(),
    );
    all.prop_map(|(flags, file, profile, remembered, is_approved)| {
        // No flag sets `secrets`.
        let flags = flags.unwrap_or_default().replace("secrets:", "#");
        Sources { flags, file, is_approved, profile, remembered }
    })
}

impl Sources {
    fn has_project(&self) -> bool {
        matches!(self.file, Some((false, _)))
    }
}

impl Host {
    fn new() -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path().canonicalize().unwrap();
        PLACES.iter().for_each(|place| fs::create_dir_all(root.join(place)).unwrap());
        Self { root, _scratch: scratch }
    }

    fn settings(&self, name: &str, text: &str) -> Settings {
        let text = text.replace("ROOT", self.root.to_str().unwrap()).replace("SOURCE", name);
        crate::platform::yaml::parse(text.as_bytes(), 9999).unwrap().unwrap_or_default()
    }

    /// `None` if the settings are refused, or if a project lacks an approval that it needs.
    fn resolve(&self, sources: &Sources, purpose: Purpose) -> Option<ResolvedConfig> {
        let working_directory = self.root.join("home/project");
        let file = |(is_named, text): &(bool, String)| SettingsFile {
            path: working_directory.join("slipway.yaml"),
            origin: if *is_named { Origin::Named } else { Origin::Project },
            settings: self.settings("of_file", text),
        };
        let layers = Layers {
            flags: self.settings("of_flags", &sources.flags),
            file: sources.file.as_ref().map(file),
            profile_file: None,
            profile: self.settings("of_profile", &sources.profile),
            remembered: self.settings("of_memory", &sources.remembered),
            home: Some(self.root.join("home")),
            working_directory,
            temporary_directories: Vec::new(),
            is_sandbox: purpose == Purpose::Sandbox,
            is_locked: false,
        };
        let [config, machines, cache, helper] =
            ["config", "machines", "cache", "helper"].map(|name| self.root.join(name));
        let paths = Paths { config, machines, cache, helper };
        let resolved = ResolvedConfig::of_layers(&layers, None, &paths).ok()?;
        let needs_approval =
            resolved.consent().is_some_and(|consent| !consent.reaching_keys(purpose).is_empty());
        (!needs_approval || sources.is_approved).then_some(resolved)
    }

    /// What a guest with this configuration can do, each in a few words.
    fn powers(&self, resolved: &ResolvedConfig, purpose: Purpose) -> BTreeSet<String> {
        let ResolvedConfig { spec, settings, shares, isolation, .. } = resolved;
        let is_sandbox = purpose == Purpose::Sandbox;
        let mut powers = BTreeSet::new();
        let mut add = |has_it: bool, power: String| powers.extend(has_it.then_some(power));
        for place in PLACES {
            let access = shares.access(&self.root.join(place));
            add(access >= Access::ReadOnly, format!("reads {place}"));
            add(access == Access::Writable, format!("writes {place}"));
        }
        add(spec.forward_agent, "uses the SSH agent".into());
        add(!is_sandbox && !spec.withholds_agent, "may mount the SSH agent".into());
        add(spec.names != Names::Off, "is served by name".into());
        add(spec.ports > Exposure::None, "has ports".into());
        add(!is_sandbox && spec.ports > Exposure::Loopback, "publishes to the LAN".into());
        add(!is_sandbox && spec.ports == Exposure::Open, "listens on the LAN".into());
        let in_guest = format!("{:?}", (spec, &settings.provision, &settings.mirrors));
        for source in ["of_flags", "of_file", "of_profile", "of_memory"] {
            add(in_guest.contains(source), format!("has a value {source}"));
        }
        let preparing = resolved.for_preparing().isolation;
        if let Some(restrictions) = preparing.restrictions() {
            let site = slipway_net::Site::Name("c.test".into());
            add(restrictions.refusal_by_proxy(&site, 443).is_none(), "prepares with c.test".into());
        }
        if let Some(restrictions) = isolation.restrictions() {
            restrictions
                .openings
                .iter()
                .for_each(|opening| add(true, format!("reaches {opening:?}")));
            for name in ["b.test", "c.test"] {
                let site = slipway_net::Site::Name(name.into());
                add(restrictions.refusal_by_proxy(&site, 443).is_none(), format!("reaches {name}"));
            }
            add(isolation.secrets.0.is_empty(), "sees the real TOKEN".into());
        }
        powers
    }

    fn record(&self, resolved: &ResolvedConfig) -> Record {
        let mut record = Record::new(Backend::Kvm, resolved.spec.clone());
        record.shares = resolved.shares.clone();
        record.settings = resolved.to_remember.clone();
        record.project = resolved.project.clone();
        record
    }
}

/// Those of `powers` that `limit` lacks.
fn beyond(powers: BTreeSet<String>, limit: &BTreeSet<String>) -> Vec<String> {
    powers.into_iter().filter(|power| !limit.contains(power)).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1500, rng_seed: RngSeed::Fixed(39), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn a_project_that_is_not_approved_grants_nothing(sources in sources(), is_sandbox: bool) {
        let (host, purpose) = (Host::new(), if is_sandbox { Purpose::Sandbox } else { Purpose::Machine });
        let sources = Sources { is_approved: false, ..sources };
        let without = host.resolve(&Sources { file: None, ..sources.clone() }, purpose);
        let with = host.resolve(&sources, purpose).filter(|_| sources.has_project());
        if let Some((with, without)) = with.zip(without) {
            let mut limit = host.powers(&without, purpose);
            // A project may shape its own sandbox.
            limit.extend(is_sandbox.then(|| "has a value of_file".into()));
            prop_assert_eq!(beyond(host.powers(&with, purpose), &limit), [""; 0]);
        }
    }

    #[test]
    fn an_approved_project_grants_no_more_than_the_user_would_with_its_values(sources in sources(), is_sandbox: bool) {
        let (host, purpose) = (Host::new(), if is_sandbox { Purpose::Sandbox } else { Purpose::Machine });
        let resolve = |file| host.resolve(&Sources { file, is_approved: true, ..sources.clone() }, purpose);
        let text = sources.file.clone().unwrap_or_default().1;
        if let [Some(project), Some(named), Some(without)] = [Some((false, text.clone())), Some((true, text)), None].map(resolve) {
            let limit = &host.powers(&named, purpose) | &host.powers(&without, purpose);
            prop_assert_eq!(beyond(host.powers(&project, purpose), &limit), [""; 0]);
        }
    }

    #[test]
    fn a_sandbox_gets_only_restrictions_from_the_profile_and_from_what_is_remembered(sources in sources()) {
        let (host, purpose) = (Host::new(), Purpose::Sandbox);
        let bare = Sources { profile: String::new(), remembered: String::new(), ..sources.clone() };
        if let Some((with, without)) = host.resolve(&sources, purpose).zip(host.resolve(&bare, purpose)) {
            prop_assert_eq!(beyond(host.powers(&with, purpose), &host.powers(&without, purpose)), [""; 0]);
        }
    }

    #[test]
    fn a_file_that_says_nothing_of_a_restriction_leaves_it(sources in sources(), is_sandbox: bool) {
        let (host, purpose) = (Host::new(), if is_sandbox { Purpose::Sandbox } else { Purpose::Machine });
        let sources = Sources { remembered: String::new(), ..sources };
        let file = sources.file.as_ref().map(|(is_named, _)| (*is_named, "cpus: 1".into()));
        let with = host.resolve(&Sources { file, ..sources.clone() }, purpose);
        if let Some((with, without)) = with.zip(host.resolve(&Sources { file: None, ..sources }, purpose)) {
            prop_assert_eq!(beyond(host.powers(&with, purpose), &host.powers(&without, purpose)), [""; 0]);
        }
    }

    #[test]
    fn a_restore_grants_no_more_than_today(saved in sources(), today in sources()) {
        let (host, purpose) = (Host::new(), Purpose::Machine);
        if let Some((saved, today)) = host.resolve(&saved, purpose).zip(host.resolve(&today, purpose)) {
            let mut record = host.record(&saved);
            record.narrow_to(&host.record(&today), Some(&host.root.join("home"))).unwrap();
            let paths = Paths::find(Path::new("helper").into()).unwrap();
            let mut restored = host.powers(&ResolvedConfig::as_recorded(&record, &paths).unwrap(), purpose);
            // The guest's memory and disk hold these anyway.
            restored.retain(|power| !power.starts_with("has a value"));
            prop_assert_eq!(beyond(restored, &host.powers(&today, purpose)), [""; 0]);
        }
    }
}
