//! Puts the flags, a file and what a machine remembers together. A project's values are kept apart,
//! and only the user's own word for a path undoes an `:off` or `:ro`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use slipway_share::Access;

use super::values::Name;
use super::{Mount, MountRules, Settings, Several};
use crate::model::error::bad_input;
use crate::model::text;
use crate::platform::paths::{Paths, resolved};

const PROJECT_FILE: &str = "slipway.yaml";

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    /// With `-f`.
    Named,
    /// In the working directory, and so perhaps written by a stranger.
    Project,
    Profile,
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
    /// The file that applies: the one given, else the working directory's, else the profile's.
    pub fn find(
        given: Option<&Path>,
        profile: &Name,
        paths: &Paths,
    ) -> Result<Option<(PathBuf, Origin)>> {
        let usual = [
            (std::path::absolute(PROJECT_FILE)?, Origin::Project),
            (Self::of_profile(profile, paths), Origin::Profile),
        ];
        Ok(given
            .map(|path| (path.into(), Origin::Named))
            .or(usual.into_iter().find(|own| own.0.exists())))
    }

    pub fn of_profile(profile: &Name, paths: &Paths) -> PathBuf {
        paths.config.join(format!("{profile}.yaml"))
    }
}

pub struct Layers {
    pub flags: Settings,
    pub file: Option<SettingsFile>,
    /// The `mounts` of the profile's file. What they close stays closed where another file applies.
    pub profile_mounts: Vec<Mount>,
    /// Of these, a sandbox takes only what is closed.
    pub remembered: Settings,
    pub home: Option<PathBuf>,
    /// Shared unless an entry says otherwise.
    pub usual_share: Option<PathBuf>,
    /// The same. A sandbox has none.
    pub temporary_directories: Vec<PathBuf>,
    pub is_sandbox: bool,
}

pub struct Resolved {
    pub settings: Settings,
    /// Without the project's values.
    pub to_remember: Settings,
    pub project: Option<Project>,
    /// The project's entries that share something outside it.
    pub outside_mounts: Vec<Mount>,
}

impl Layers {
    fn access(&self, rules: &MountRules, path: &Path) -> Access {
        let usual = self.usual_share.iter().map(|path| Mount::new(path, Access::Writable));
        let all = MountRules::of(usual.collect::<Vec<_>>().iter().chain(rules.iter()));
        all.nearest(path).map_or(Access::Hidden, |rule| rule.access)
    }

    /// Adds those of `earlier` that only take access away, for paths of which `rules` say nothing.
    fn keep_closed(&self, mut rules: MountRules, earlier: &MountRules) -> MountRules {
        for mount in earlier.iter() {
            let is_temporary = |own: &PathBuf| resolved(&mount.path).starts_with(resolved(own));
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

    /// Such an entry was written to narrow a machine's share, and must not become one of a sandbox.
    fn only_narrows_the_home(&self, mount: &Mount, origin: Origin) -> bool {
        let path = resolved(&mount.path);
        let home = self.home.as_deref().map(resolved);
        let concerns = |home: PathBuf| {
            home.starts_with(&path) || origin == Origin::Profile && path.starts_with(home)
        };
        self.is_sandbox && mount.access == Access::ReadOnly && home.is_some_and(concerns)
    }

    fn mounts_of<'a>(&'a self, file: &'a SettingsFile) -> impl Iterator<Item = &'a Mount> {
        file.settings
            .mount_list()
            .iter()
            .filter(|mount| !self.only_narrows_the_home(mount, file.origin))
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
        for mount in self.mounts_of(file).filter(|mount| flagged.get(&mount.path).is_none()) {
            let widens = mount.access > self.access(&before, &mount.path);
            match users.nearest(&mount.path).filter(|own| widens && own.access < mount.access) {
                Some(_) if users.get(&mount.path).is_some() => continue,
                Some(closed) => bad_input!(
                    "{} shares {}, but you have set {closed}; give your own word for it with `--mount {}`, \
                     or with :ro or :off after that",
                    file.path.display(),
                    mount.path.display(),
                    text::shell_word(&mount.path.to_string_lossy())
                ),
                None => rules.add(mount.clone()),
            }
            let is_inside = resolved(&mount.path).starts_with(&project) && !(holds_home && widens);
            outside.extend(
                (!is_inside && (widens || mount.access == Access::Writable)).then(|| mount.clone()),
            );
        }
        Ok(outside)
    }

    pub fn resolve(&self) -> Result<Resolved> {
        let project = self.file.as_ref().filter(|file| file.origin == Origin::Project);
        let own_file = self.file.as_ref().filter(|file| file.origin != Origin::Project);
        let own_values = own_file.map(|file| file.settings.clone()).unwrap_or_default();
        let remembered =
            if self.is_sandbox { Settings::default() } else { self.remembered.clone() };

        let closing = self.profile_mounts.iter().chain(own_values.mount_list());
        let earlier = MountRules::of(self.remembered.mount_list().iter().chain(closing));
        let mut own = match own_file.filter(|file| file.settings.mounts.is_some()) {
            Some(file) => MountRules::of(self.mounts_of(file)),
            None => MountRules::of(remembered.mount_list().iter().map(|mount| {
                earlier
                    .get(&mount.path)
                    .filter(|later| later.access < mount.access)
                    .unwrap_or(mount)
            })),
        };
        self.flags.mount_list().iter().for_each(|mount| own.add(mount.clone()));
        let users = MountRules::of(earlier.iter().chain(own.iter()));
        let own = self.keep_closed(own, &earlier);
        let mut all = own.clone();
        let outside_mounts =
            project.map(|file| self.add_project(file, &mut all, &users)).transpose()?;
        let all = self.keep_closed(all, &earlier);

        let listed =
            |rules: MountRules| Some(Several(rules.into_list())).filter(|list| !list.0.is_empty());
        let lower = own_values.over(remembered);
        let projects_values = project.map(|file| file.settings.clone()).unwrap_or_default();
        let settings = Settings {
            mounts: listed(all),
            ..self.flags.clone().over(projects_values.over(lower.clone()))
        };
        Ok(Resolved {
            // A disk cannot shrink again.
            to_remember: Settings {
                mounts: listed(own),
                disk: settings.disk.clone(),
                ..self.flags.clone().over(lower)
            },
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

    fn with_mounts(entries: &str) -> Settings {
        let list: Vec<Mount> =
            entries.split_whitespace().map(|entry| entry.parse().unwrap()).collect();
        Settings { mounts: (!list.is_empty()).then_some(Several(list)), ..Settings::default() }
    }

    /// The home is `/h`, and the project `/h/p`.
    fn layers(
        is_sandbox: bool,
        remembered: &str,
        (origin, file): (Origin, &str),
        flags: &str,
    ) -> Layers {
        Layers {
            flags: with_mounts(flags),
            file: Some(SettingsFile {
                path: "/h/p/slipway.yaml".into(),
                origin,
                settings: with_mounts(file),
            }),
            profile_mounts: Vec::new(),
            remembered: with_mounts(remembered),
            home: Some("/h".into()),
            usual_share: Some(if is_sandbox { "/h/p" } else { "/h" }.into()),
            temporary_directories: vec!["/tmp".into()],
            is_sandbox,
        }
    }

    /// Gives what is shared, what is remembered, and what needs consent.
    fn resolve(is_sandbox: bool, remembered: &str, file: (Origin, &str), flags: &str) -> String {
        let layers = layers(is_sandbox, remembered, file, flags);
        let show = |list: &[Mount]| list.iter().map(Mount::to_string).collect::<Vec<_>>().join(" ");
        layers.resolve().map_or_else(
            |error| error.to_string(),
            |own| {
                [own.settings.mount_list(), own.to_remember.mount_list(), &own.outside_mounts]
                    .map(show)
                    .join("|")
            },
        )
    }

    #[test]
    fn only_the_users_own_word_for_a_path_opens_it_again() {
        use Origin::*;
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
    fn the_profiles_file_closes_what_is_remembered_as_open_and_opens_nothing() {
        for (remembered, of_profile, shared) in
            [("/h/a", "/h/a:off", "/h/a:off"), ("/h/a:ro", "/h/a", "/h/a:ro")]
        {
            let layers = Layers {
                profile_mounts: with_mounts(of_profile).mount_list().into(),
                ..layers(false, remembered, (Origin::Project, ""), "")
            };
            assert_eq!(layers.resolve().unwrap().settings, with_mounts(shared));
        }
    }

    #[test]
    fn a_project_that_is_the_home_directory_needs_consent_to_share_that_with_a_sandbox() {
        let outside = |home: &str| {
            let layers = Layers {
                home: Some(home.into()),
                usual_share: None,
                ..layers(true, "", (Origin::Project, "/h/p/a"), "")
            };
            layers.resolve().unwrap().outside_mounts.len()
        };
        assert_eq!([outside("/h/p"), outside("/h")], [1, 0]);
    }

    #[test]
    fn what_narrows_a_machine_adds_nothing_to_a_sandbox() {
        use Origin::*;
        for (remembered, file, shared) in [
            ("/data", (Profile, "/h:ro /h/photos:ro /h/p/docs:ro /opt:ro"), "/h/p/docs:ro /opt:ro"),
            ("", (Named, "/h:ro /h/photos:ro"), "/h/photos:ro"),
            ("/h/.ssh:off /h/a:ro", (Project, "/h"), "/h:rw /h/.ssh:off /h/a:ro"),
            ("/h:off", (Project, "/h/p"), "/h:off /h/p:rw"),
        ] {
            assert_eq!(resolve(true, remembered, file, "").split('|').next(), Some(shared));
        }
    }
}
