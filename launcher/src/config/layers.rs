//! Merges the flags, a settings file, the profile and a machine's remembered settings. A project's
//! values are kept separate. Only the user's own entry for a path undoes an `:off` or `:ro`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use slipway_share::Access;

use super::effects::Effects;
use super::kubernetes::Section;
use super::values::{Name, Switch};
use super::{Mount, MountRules, Settings, Several};
use crate::model::error::bad_input;
use crate::model::text;
use crate::platform::paths::{Paths, resolved};

pub const PROJECT_FILE: &str = "slipway.yaml";

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    /// Given with `-f`.
    Named,
    /// Found in the working directory, and therefore untrusted.
    Project,
}

pub struct SettingsFile {
    pub path: PathBuf,
    pub origin: Origin,
    pub settings: Settings,
}

/// A project's file, as it was read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Project {
    pub file: PathBuf,
    pub settings: Settings,
}

impl SettingsFile {
    /// Reads the given file, or else the working directory's `slipway.yaml`.
    pub fn find(given: Option<&Path>) -> Result<Option<Self>> {
        let (path, origin) = match given {
            Some(path) => (path.into(), Origin::Named),
            None => (std::path::absolute(PROJECT_FILE)?, Origin::Project),
        };
        if origin == Origin::Project && !path.exists() {
            return Ok(None);
        }
        Ok(Some(Self { settings: Settings::read(&path)?, path, origin }))
    }

    pub fn of_profile(profile: &Name, paths: &Paths) -> PathBuf {
        paths.config.join(format!("{profile}.yaml"))
    }
}

pub struct Layers {
    pub flags: Settings,
    pub file: Option<SettingsFile>,
    /// The profile's file, if there is one.
    pub profile_file: Option<PathBuf>,
    /// The profile's restrictions always apply. Its grants do not apply to a sandbox.
    pub profile: Settings,
    /// A sandbox inherits only the remembered mounts that remove access.
    pub remembered: Settings,
    pub home: Option<PathBuf>,
    pub working_directory: PathBuf,
    /// Shared unless an entry says otherwise. A sandbox has none.
    pub temporary_directories: Vec<PathBuf>,
    pub is_sandbox: bool,
    /// Whether a lock file is written or enforced. A project's lock file is shared between users,
    /// so it covers nothing from the profile.
    pub is_locked: bool,
}

pub struct Resolved {
    pub settings: Settings,
    /// The settings without the project's values.
    pub to_remember: Settings,
    pub project: Option<Project>,
    /// The project's entries that share something outside it.
    pub outside_mounts: Vec<Mount>,
}

impl Layers {
    /// The directory that is shared unless an entry says otherwise.
    pub fn usual_share(&self) -> Option<&Path> {
        let home = self.home.as_deref();
        if !self.is_sandbox {
            return home;
        }
        let holds_home =
            home.is_some_and(|home| resolved(home).starts_with(&self.working_directory));
        (!holds_home).then_some(&self.working_directory)
    }

    fn file_from(&self, origin: Origin) -> Option<&SettingsFile> {
        self.file.as_ref().filter(|file| file.origin == origin)
    }

    /// Whether a file given with `-f` replaces the profile's settings, except its restrictions.
    pub fn replaces_the_profile(&self) -> bool {
        self.file_from(Origin::Named).is_some()
    }

    /// Returns the profile's values that apply. `keep_closed` always applies those of its `mounts`
    /// that narrow a share.
    pub(super) fn profile_values(&self) -> Settings {
        let mut profile = self.profile.clone();
        if self.is_locked && self.file.is_some() {
            profile.load = None;
            profile.kubernetes = None;
            profile.clusters = None;
            profile.kernel = None;
        }
        // `allow_preparing` extends the profile's own `allow`, and would widen any other list.
        let mut upper = self.file.iter().map(|file| &file.settings).chain([&self.flags]);
        if upper.any(|settings| settings.allow.is_some()) {
            profile.allow_preparing = None;
        }
        let Effects { neutral, restrictions, .. } = profile.clone().by_effect();
        match (self.replaces_the_profile(), self.is_sandbox) {
            (true, _) => Settings { mounts: None, ..restrictions },
            (false, true) => Settings { mounts: None, ..restrictions.over(neutral) },
            (false, false) => profile,
        }
    }

    /// The profile's keys that a sandbox ignores because they grant access.
    pub fn withheld_keys(&self) -> Vec<String> {
        if !self.is_sandbox || self.replaces_the_profile() {
            return Vec::new();
        }
        let grants = self.profile.clone().by_effect().grants;
        Settings { names: None, ports: None, ..grants }.keys_that_are_set()
    }

    /// The kind files that only the profile names.
    pub fn kind_files_of_the_profile(&self) -> Vec<&PathBuf> {
        let upper = self.file.iter().map(|file| &file.settings).chain([&self.flags]);
        let clusters = upper.flat_map(Settings::cluster_sections);
        let named: Vec<&PathBuf> = clusters.flat_map(|cluster| &cluster.kind_config).collect();
        let files = self.profile.cluster_sections().flat_map(|cluster| &cluster.kind_config);
        files.filter(|file| !named.contains(file)).collect()
    }

    fn access(&self, rules: &MountRules, path: &Path) -> Access {
        let usual = self.usual_share().map(|path| Mount::new(path, Access::Writable));
        let all = MountRules::of(usual.iter().chain(rules.iter()));
        all.nearest(path).map_or(Access::Hidden, |rule| rule.access)
    }

    /// Adds the entries of `earlier` that only remove access, for paths with no entry in `rules`.
    fn keep_closed(&self, mut rules: MountRules, earlier: &MountRules) -> MountRules {
        for mount in earlier.iter() {
            let is_temporary =
                |directory: &PathBuf| resolved(&mount.path).starts_with(resolved(directory));
            let narrows = mount.access == Access::Hidden
                || mount.access < self.access(&rules, &mount.path)
                || mount.access == Access::ReadOnly
                    && mount.path.exists()
                    && self.temporary_directories.iter().any(is_temporary);
            if narrows && rules.get(&mount.path).is_none() {
                rules.add(mount.clone());
            }
        }
        rules
    }

    /// Whether `mount` makes the home directory read-only. Such an entry was written to narrow a
    /// machine's share, and must not add a share to a sandbox.
    fn only_narrows_the_home(&self, mount: &Mount) -> bool {
        let holds_home = |home: &Path| resolved(home).starts_with(resolved(&mount.path));
        self.is_sandbox
            && mount.access == Access::ReadOnly
            && self.home.as_deref().is_some_and(holds_home)
    }

    fn mounts_of<'a>(&'a self, settings: &'a Settings) -> impl Iterator<Item = &'a Mount> {
        settings.mount_list().iter().filter(|mount| !self.only_narrows_the_home(mount))
    }

    /// Adds a project's entries to the user's, and returns those that share something outside it.
    fn add_project(
        &self,
        file: &SettingsFile,
        rules: &mut MountRules,
        users: &MountRules,
    ) -> Result<Vec<Mount>> {
        let before = rules.clone();
        let flagged = MountRules::of(self.flags.mount_list());
        let project = resolved(file.path.parent().unwrap_or(&file.path));
        let holds_home =
            self.home.as_deref().is_some_and(|home| resolved(home).starts_with(&project));
        let mut outside = Vec::new();
        for mount in
            self.mounts_of(&file.settings).filter(|mount| flagged.get(&mount.path).is_none())
        {
            let widens = mount.access > self.access(&before, &mount.path);
            match users.nearest(&mount.path).filter(|rule| widens && rule.access < mount.access) {
                Some(_) if users.get(&mount.path).is_some() => continue,
                Some(closed) => bad_input!(
                    "{} shares {}, but you have set {closed}; confirm the share with `--mount {}`, \
                     optionally followed by :ro or :off",
                    file.path.display(),
                    mount.path.display(),
                    text::shell_word(&mount.path.to_string_lossy())
                ),
                None => rules.add(mount.clone()),
            }
            let is_inside = resolved(&mount.path).starts_with(&project) && !(holds_home && widens);
            if !is_inside && (widens || mount.access == Access::Writable) {
                outside.push(mount.clone());
            }
        }
        Ok(outside)
    }

    pub fn resolve(&self) -> Result<Resolved> {
        let project = self.file_from(Origin::Project);
        let named =
            self.file_from(Origin::Named).map(|file| file.settings.clone()).unwrap_or_default();
        let remembered =
            if self.is_sandbox { Settings::default() } else { self.remembered.clone() };

        let closing = self.profile.mount_list().iter().chain(named.mount_list());
        let earlier = MountRules::of(self.remembered.mount_list().iter().chain(closing));
        let of_files = named.extending(self.profile_values());
        let mut chosen = match of_files.mounts {
            Some(_) => MountRules::of(self.mounts_of(&of_files)),
            None => MountRules::of(remembered.mount_list().iter().map(|mount| {
                earlier
                    .get(&mount.path)
                    .filter(|later| later.access < mount.access)
                    .unwrap_or(mount)
            })),
        };
        self.flags.mount_list().iter().for_each(|mount| chosen.add(mount.clone()));
        let users = MountRules::of(earlier.iter().chain(chosen.iter()));
        let explicit = chosen.clone();
        let chosen = self.keep_closed(chosen, &earlier);
        let mut all = chosen.clone();
        let outside_mounts =
            project.map(|file| self.add_project(file, &mut all, &users)).transpose()?;
        // Inherited entries are checked again, because an `:ro` below a directory that the project
        // hides would add a share.
        let is_inherited = |mount: &Mount| {
            explicit.get(&mount.path).is_none() && chosen.get(&mount.path) == Some(mount)
        };
        let all = MountRules::of(all.iter().filter(|mount| !is_inherited(mount)));
        let all = self.keep_closed(all, &earlier);

        let listed =
            |rules: MountRules| Some(Several(rules.into_list())).filter(|list| !list.0.is_empty());
        let lower = of_files.over(remembered);
        let projects_values = project.map(|file| file.settings.clone()).unwrap_or_default();
        let settings = Settings {
            mounts: listed(all),
            ..self.flags.flags_over(projects_values.extending(lower.clone()))
        };
        // The project's `disk` is remembered too, because a disk cannot shrink.
        let mut to_remember = Settings {
            mounts: listed(chosen),
            disk: settings.disk.clone(),
            ..self.flags.flags_over(lower)
        };
        // `--ingress=false` leaves `enabled` unset, and that would be read back as true.
        if let Some(Section(kubernetes)) = &mut to_remember.kubernetes {
            kubernetes.enabled.get_or_insert(Switch(false));
        }
        Ok(Resolved {
            to_remember,
            settings,
            project: project
                .map(|file| Project { file: file.path.clone(), settings: file.settings.clone() }),
            outside_mounts: outside_mounts.unwrap_or_default(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Kubernetes;

    fn with_mounts(entries: &str) -> Settings {
        let list: Vec<Mount> =
            entries.split_whitespace().map(|entry| entry.parse().unwrap()).collect();
        Settings { mounts: (!list.is_empty()).then_some(Several(list)), ..Settings::default() }
    }

    #[derive(Clone, Copy, PartialEq)]
    enum Source {
        Named,
        Project,
        Profile,
    }

    /// The home is `/h`, and the project `/h/p`.
    fn layers(
        is_sandbox: bool,
        remembered: &str,
        (source, mounts): (Source, &str),
        flags: &str,
    ) -> Layers {
        let origin = if source == Source::Named { Origin::Named } else { Origin::Project };
        let file = SettingsFile {
            path: "/h/p/slipway.yaml".into(),
            origin,
            settings: with_mounts(mounts),
        };
        let is_profile = source == Source::Profile;
        Layers {
            flags: with_mounts(flags),
            file: (!is_profile).then_some(file),
            profile_file: None,
            profile: with_mounts(if is_profile { mounts } else { "" }),
            remembered: with_mounts(remembered),
            home: Some("/h".into()),
            working_directory: "/h/p".into(),
            temporary_directories: vec!["/tmp".into()],
            is_sandbox,
            is_locked: false,
        }
    }

    /// Returns the mounts that are shared, remembered, and in need of consent.
    fn resolve(is_sandbox: bool, remembered: &str, file: (Source, &str), flags: &str) -> String {
        let layers = layers(is_sandbox, remembered, file, flags);
        let show = |list: &[Mount]| list.iter().map(Mount::to_string).collect::<Vec<_>>().join(" ");
        layers.resolve().map_or_else(
            |error| error.to_string(),
            |outcome| {
                [
                    outcome.settings.mount_list(),
                    outcome.to_remember.mount_list(),
                    &outcome.outside_mounts,
                ]
                .map(show)
                .join("|")
            },
        )
    }

    #[test]
    fn a_flag_that_turns_the_ingress_off_is_not_remembered_as_a_wish_for_a_cluster() {
        let mut layers = layers(false, "", (Source::Profile, ""), "");
        let no_ingress = Kubernetes { ingress: Some(Switch(false)), ..Kubernetes::default() };
        layers.flags.kubernetes = Some(Section(no_ingress));
        let stored = serde_json::to_string(&layers.resolve().unwrap().to_remember).unwrap();
        let remembered: Settings = serde_json::from_str(&stored).unwrap();
        assert!(!remembered.kubernetes.unwrap().0.is_enabled());
    }

    #[test]
    fn a_variable_from_a_flag_keeps_the_other_variables() {
        let parse = |text: &str| serde_json::from_str::<Settings>(text).unwrap();
        let mut layers = layers(false, "", (Source::Profile, ""), "");
        layers.profile = parse(r#"{"env": {"A": "1", "B": "1"}}"#);
        layers.flags = parse(r#"{"env": {"B": "2"}}"#);
        let expected = parse(r#"{"env": {"A": "1", "B": "2"}}"#);
        assert_eq!(layers.resolve().unwrap().settings.env, expected.env);
    }

    #[test]
    fn only_the_users_own_word_for_a_path_opens_it_again() {
        use Source::*;
        for (remembered, file, flags, expected) in [
            ("/h/.ssh:off", (Project, "/h/p"), "", "/h/.ssh:off /h/p:rw|/h/.ssh:off|"),
            (
                "/h/.ssh:off",
                (Project, "/h/.ssh /data"),
                "",
                "/data:rw /h/.ssh:off|/h/.ssh:off|/data:rw",
            ),
            (
                "/h/.ssh:off /h/a:ro /old:ro",
                (Named, "/data"),
                "",
                "/data:rw /h/.ssh:off /h/a:ro|/data:rw /h/.ssh:off /h/a:ro|",
            ),
            ("/tmp:ro /tmp/gone/too:ro", (Named, "/h/a"), "", "/h/a:rw /tmp:ro|/h/a:rw /tmp:ro|"),
            ("/h/.ssh:off", (Profile, ""), "/h/.ssh", "/h/.ssh:rw|/h/.ssh:rw|"),
            ("/h:ro", (Project, "/h/p"), "/h/p", "/h:ro /h/p:rw|/h:ro /h/p:rw|"),
            ("/h/a:ro", (Project, "/h/a/b:ro"), "", "/h/a:ro /h/a/b:ro|/h/a:ro|"),
            ("", (Project, "/h/p/a:ro /h/p/a/b"), "", "/h/p/a:ro /h/p/a/b:rw||"),
            ("", (Project, "/h:ro /h/p"), "", "/h:ro /h/p:rw||"),
        ] {
            assert_eq!(resolve(false, remembered, file, flags), expected);
        }
        assert!(resolve(false, "/h:ro", (Project, "/h/p"), "").contains("you have set /h:ro"));
    }

    #[test]
    fn under_a_named_file_the_profile_closes_what_is_remembered_and_opens_nothing() {
        for (remembered, of_profile, shared) in
            [("/h/a", "/h/a:off", "/h/a:off"), ("/h/a:ro", "/h/a", "/h/a:ro")]
        {
            let layers = Layers {
                profile: with_mounts(of_profile),
                ..layers(false, remembered, (Source::Named, ""), "")
            };
            assert_eq!(layers.resolve().unwrap().settings, with_mounts(shared));
        }
    }

    #[test]
    fn a_project_that_is_the_home_directory_needs_consent_to_share_that_with_a_sandbox() {
        let outside = |home: &str| {
            let layers = Layers {
                home: Some(home.into()),
                ..layers(true, "", (Source::Project, "/h/p/a"), "")
            };
            layers.resolve().unwrap().outside_mounts.len()
        };
        assert_eq!([outside("/h/p"), outside("/h")], [1, 0]);
    }

    #[test]
    fn a_projects_lock_covers_no_image_of_the_profile() {
        let has_images = |is_locked| {
            let profile = crate::platform::yaml::parse(b"load: [redis]", 99).unwrap().unwrap();
            let layers =
                Layers { profile, is_locked, ..layers(true, "", (Source::Project, ""), "") };
            layers.resolve().unwrap().settings.load.is_some()
        };
        assert_eq!([false, true].map(has_images), [true, false]);
    }

    #[test]
    fn what_narrows_a_machine_adds_nothing_to_a_sandbox() {
        use Source::*;
        for (remembered, file, shared) in [
            ("/data", (Profile, "/h:ro /h/photos:ro /h/p/docs:ro /opt:ro"), "/h/p/docs:ro"),
            ("", (Profile, "/h:rw,any-owner /h/p/key:off"), "/h/p/key:off"),
            ("", (Named, "/h:ro /h/photos:ro"), "/h/photos:ro"),
            ("/h/.ssh:off /h/a:ro", (Project, "/h"), "/h:rw /h/.ssh:off /h/a:ro"),
            ("/h:off", (Project, "/h/p"), "/h:off /h/p:rw"),
        ] {
            assert_eq!(resolve(true, remembered, file, "").split('|').next(), Some(shared));
        }
    }
}
