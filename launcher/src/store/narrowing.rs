//! A restore brings back a snapshot's settings, but never access that the user has since revoked.

use std::path::Path;

use anyhow::Result;
use slipway_share::Access;

use super::Record;
use crate::config::shares::{Shared, Shares};
use crate::config::{Exposure, MachineSpec, Mount, MountRules, Names, Settings, Several, Switch};
use crate::platform::paths::resolved;

impl MachineSpec {
    /// Applies the restrictions in `settings` that the host enforces regardless of the guest's
    /// state.
    fn restrict_to(&mut self, settings: &Settings) {
        if settings.forward_agent == Some(Switch(false)) {
            self.forward_agent = false;
            self.withholds_agent = true;
        }
        if settings.names == Some(Names::Off) {
            self.names = Names::Off;
        }
        self.ports = self.ports.min(settings.ports.unwrap_or(self.ports));
    }

    /// Restricts the SSH agent, names and ports to what `limit` allows.
    fn narrow_to(&mut self, limit: &Self) {
        self.forward_agent &= limit.forward_agent;
        self.withholds_agent |= limit.withholds_agent;
        if limit.names == Names::Off {
            self.names = Names::Off;
        }
        self.ports = self.ports.min(limit.ports);
    }
}

impl Record {
    /// Applies the restrictions that the user has added to `profile` since this machine last
    /// started. A remembered restriction is skipped: it is already in force, or an approved project
    /// has lifted it.
    pub fn take_new_restrictions(&mut self, profile: Settings, home: Option<&Path>) -> Result<()> {
        let known = self.settings.clone();
        let narrows = |mount: &&Mount| {
            let path = resolved(&mount.path);
            let access = self.shares.access(&path).max(self.temporary_shares.access(&path));
            mount.access < access && !known.mount_list().contains(mount)
        };
        let closed: Vec<Mount> = profile.mount_list().iter().filter(narrows).cloned().collect();
        let rules = MountRules::of(self.spec.mounts.iter().chain(&closed));
        let remembered = MountRules::of(known.mount_list().iter().chain(&closed));

        let Settings { forward_agent, ports, names, .. } = profile.by_effect().restrictions;
        let new = Settings {
            forward_agent: forward_agent.filter(|off| Some(off) != known.forward_agent.as_ref()),
            ports: ports.filter(|limit| *limit < known.ports.unwrap_or(Exposure::usual())),
            names: names.filter(|_| names != known.names),
            ..Settings::default()
        };
        self.spec.restrict_to(&new);
        self.settings = new.over(known);
        if closed.is_empty() { Ok(()) } else { self.set_mounts(rules, remembered, home) }
    }

    fn set_mounts(
        &mut self,
        rules: MountRules,
        remembered: MountRules,
        home: Option<&Path>,
    ) -> Result<()> {
        let mounts = rules.into_list();
        if mounts != self.spec.mounts {
            self.shares = Shares::resolve(home, &mounts)?;
            self.temporary_shares =
                Shares::temporary(&self.temporary_shares.directories(), home, &mounts);
            self.spec.mounts = mounts;
            self.settings.mounts = Some(Several(remembered.into_list()));
        }
        Ok(())
    }

    /// A project's values apply only while the machine runs, so the running spec and the remembered
    /// settings are narrowed separately.
    fn narrow_switches_to(&mut self, today: &Self) {
        let of_user = today.settings.spec();
        self.spec.narrow_to(&today.spec);
        if self.project.is_none() || self.project != today.project {
            self.spec.narrow_to(&of_user);
        }
        let before = self.settings.spec();
        let mut after = before.clone();
        after.narrow_to(&of_user);
        if after.forward_agent != before.forward_agent
            || after.withholds_agent != before.withholds_agent
        {
            self.settings.forward_agent = today.settings.forward_agent.clone();
        }
        if after.names != before.names {
            self.settings.names = Some(of_user.names);
        }
        if after.ports != before.ports {
            self.settings.ports = Some(of_user.ports);
        }
    }

    /// Restricts this snapshot's record to what the current record, `today`, allows.
    pub fn narrow_to(&mut self, today: &Self, home: Option<&Path>) -> Result<()> {
        self.narrow_switches_to(today);
        let saved = &self.shares;
        let temporary = &self.temporary_shares;
        let mut rules = MountRules::of(&self.spec.mounts);
        let mut remembered = MountRules::of(self.settings.mount_list());
        // A project's entry is only revoked. It must not be remembered as a setting of the user's.
        let mut set = |rules: &mut MountRules, mount: Mount| {
            let is_in_home =
                home.is_some_and(|home| resolved(&mount.path).starts_with(resolved(home)));
            let is_temporary = temporary.access(&resolved(&mount.path)) == Access::Writable;
            if is_in_home || is_temporary || remembered.nearest(&mount.path).is_some() {
                remembered.add(mount.clone());
            }
            rules.add(mount);
        };
        for Shared { path, alias, any_owner, .. } in saved.0.iter().chain(&today.shares.0) {
            let access = today.shares.access(path);
            if access < saved.access(path).max(temporary.access(path)) {
                set(&mut rules, Mount { path: alias.clone(), access, any_owner: *any_owner });
            }
        }
        // Keep what is shared today inside a directory that the loop above has restricted.
        for shared in &today.shares.0 {
            let access = shared.access.min(saved.access(&shared.path));
            if rules.nearest(&shared.path).is_some_and(|rule| rule.access < access) {
                set(&mut rules, Mount { path: shared.alias.clone(), access, ..shared.entry() });
            }
        }
        // A snapshot from before the home directory moved knows nothing of the new path.
        let home_path = home.map(resolved);
        if home_path.is_some_and(|home| !saved.0.iter().any(|shared| shared.path == home)) {
            for shared in today.shares.0.iter().filter(|shared| shared.access == Access::ReadOnly) {
                let is_in_home = home.is_some_and(|home| shared.path.starts_with(resolved(home)));
                if is_in_home && rules.nearest(&shared.path).is_none() {
                    set(&mut rules, Mount { path: shared.alias.clone(), ..shared.entry() });
                }
            }
        }
        for closed in
            today.settings.mount_list().iter().filter(|mount| mount.access == Access::Hidden)
        {
            rules.add(closed.clone());
            remembered.add(closed.clone());
        }
        self.set_mounts(rules, remembered, home)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::backend::Backend;

    fn parse(text: &str) -> Settings {
        crate::platform::yaml::parse(text.as_bytes(), 999).unwrap().unwrap_or_default()
    }

    /// A machine that has started with the user's settings and a project's.
    fn started(users: &str, projects: &str) -> Record {
        let settings = parse(projects);
        let mut record = Record::new(Backend::Kvm, settings.clone().over(parse(users)).spec());
        record.settings = parse(users);
        record.project = Some(crate::config::Project { file: "slipway.yaml".into(), settings });
        record
    }

    #[test]
    fn a_restore_keeps_what_a_project_has_set_and_does_not_remember_it() {
        for (users, projects) in
            [("forward_agent: false", "forward_agent: true"), ("{}", "{ports: none, names: false}")]
        {
            let mut today = started(users, projects);
            let mut restored = today.clone();
            today.take_new_restrictions(parse(users), None).unwrap();
            restored.narrow_to(&today, None).unwrap();
            assert_eq!(restored.spec, started(users, projects).spec);
            assert_eq!(restored.settings, parse(users));
        }
    }

    #[test]
    fn a_restore_obeys_what_the_profile_has_closed_since_the_last_start() {
        let scratch = tempfile::tempdir().unwrap();
        let home = scratch.path().canonicalize().unwrap();
        let mut today = started("forward_agent: true", "{}");
        today.shares = Shares::resolve(Some(&home), &[]).unwrap();
        let mut restored = today.clone();
        let profile = format!(
            "{{names: false, forward_agent: false, mounts: ['{}/.ssh:off']}}",
            home.display()
        );
        today.take_new_restrictions(parse(&profile), Some(&home)).unwrap();
        restored.narrow_to(&today, Some(&home)).unwrap();
        assert_eq!((restored.spec.names, restored.spec.forward_agent), (Names::Off, false));
        assert_eq!(restored.shares.access(&home.join(".ssh")), Access::Hidden);
        assert_eq!(restored.settings, parse(&profile));
    }

    #[test]
    fn a_restore_does_not_open_a_temporary_directory_again() {
        let root = tempfile::tempdir().unwrap();
        let [home, tmp] =
            ["home", "tmp"].map(|name| root.path().canonicalize().unwrap().join(name));
        [&home, &tmp].iter().for_each(|path| std::fs::create_dir(path).unwrap());
        let record = |mounts: Vec<Mount>| {
            let settings =
                Settings { mounts: Some(Several(mounts.clone())), ..Settings::default() };
            let mut record = Record::new(Backend::Kvm, settings.spec());
            record.shares = Shares::resolve(Some(&home), &mounts).unwrap();
            record.temporary_shares =
                Shares::temporary(std::slice::from_ref(&tmp), Some(&home), &mounts);
            record.settings = settings;
            record
        };
        for (path, access) in
            [(&tmp, Access::ReadOnly), (&tmp, Access::Hidden), (&home, Access::ReadOnly)]
        {
            let mut restored = record(Vec::new());
            restored.narrow_to(&record(vec![Mount::new(path, access)]), Some(&home)).unwrap();
            assert_eq!(restored.temporary_shares, Shares::default());
            assert_eq!(restored.settings.mount_list(), [Mount::new(path, access)]);
        }
    }

    #[test]
    fn a_restore_keeps_a_path_read_only_after_the_home_directory_has_moved() {
        let root = tempfile::tempdir().unwrap();
        let homes = ["old", "new"].map(|name| root.path().canonicalize().unwrap().join(name));
        for below_home in ["photos", "."] {
            let [mut restored, today] = homes.clone().map(|home| {
                std::fs::create_dir_all(home.join("photos")).unwrap();
                let path: std::path::PathBuf = home.join(below_home).components().collect();
                let mounts = Some(Several(vec![Mount::new(&path, Access::ReadOnly)]));
                let settings = Settings { mounts, ..Settings::default() };
                let mut record = Record::new(Backend::Kvm, settings.spec());
                record.shares = Shares::resolve(Some(&home), &record.spec.mounts).unwrap();
                record.settings = settings;
                record
            });
            restored.narrow_to(&today, Some(&homes[1])).unwrap();
            assert_eq!(restored.shares.access(&homes[1].join("photos")), Access::ReadOnly);
        }
    }

    #[test]
    fn a_restore_gives_each_path_the_narrower_access() {
        let root = tempfile::tempdir().unwrap();
        let names = ["home", "home/a", "home/a/inner", "home/b", "data"];
        let paths = names.map(|name| root.path().canonicalize().unwrap().join(name));
        paths.iter().for_each(|path| std::fs::create_dir(path).unwrap());
        let record = |number: usize| {
            let access = |index: usize| {
                [None, Some(Access::Hidden), Some(Access::ReadOnly), Some(Access::Writable)]
                    [number >> (2 * index) & 3]
            };
            let mounts = (0..5).filter_map(|index| Some(Mount::new(&paths[index], access(index)?)));
            let settings =
                Settings { mounts: Some(Several(mounts.collect())), ..Settings::default() };
            let mut record = Record::new(Backend::Kvm, settings.spec());
            record.shares = Shares::resolve(Some(&paths[0]), &record.spec.mounts).ok()?;
            record.settings = settings;
            Some(record)
        };
        let pairs = (0..1024).map(|number| (number, number * 389 % 1021));
        for (saved, today) in pairs.filter_map(|(saved, today)| record(saved).zip(record(today))) {
            let mut restored = saved.clone();
            let case = (&saved.spec.mounts, &today.spec.mounts);
            restored
                .narrow_to(&today, Some(&paths[0]))
                .unwrap_or_else(|error| panic!("{error} {case:?}"));
            let next_start =
                Shares::resolve(Some(&paths[0]), restored.settings.mount_list()).unwrap();
            for path in &paths {
                let narrower = saved.shares.access(path).min(today.shares.access(path));
                assert_eq!(
                    [&restored.shares, &next_start].map(|shares| shares.access(path)),
                    [narrower; 2],
                    "{path:?} {case:?}"
                );
            }
        }
    }
}
