//! A restore brings back a snapshot's settings, but never access that the user has since taken away.

use std::path::Path;

use anyhow::Result;
use slipway_share::Access;

use super::Record;
use crate::config::shares::{Shared, Shares};
use crate::config::{Exposure, Mount, MountRules, Names, Settings, Several, Switch};
use crate::platform::paths::resolved;

impl Record {
    /// Applies those restrictions of `settings` that the host enforces whatever the guest remembers.
    pub fn restrict_to(&mut self, settings: Settings) {
        let Settings { forward_agent, ports, names, .. } = settings.by_effect().restrictions;
        if forward_agent.is_some() {
            (self.spec.forward_agent, self.settings.forward_agent) = (false, forward_agent);
        }
        if names.is_some() {
            (self.spec.names, self.settings.names) = (Names::Off, names);
        }
        ports.into_iter().for_each(|limit| self.limit_ports(limit));
    }

    fn limit_ports(&mut self, limit: Exposure) {
        self.spec.ports = self.spec.ports.min(limit);
        if self.settings.ports.unwrap_or(Exposure::usual()) > limit {
            self.settings.ports = Some(limit);
        }
    }

    /// Lowers this record of a snapshot to what `today` allows.
    pub fn narrow_to(&mut self, today: &Self, home: Option<&Path>) -> Result<()> {
        // An approved project may have opened these for the running machine alone.
        self.restrict_to(today.settings.clone());
        let had_agent = self.spec.forward_agent || self.settings.forward_agent.is_some();
        self.restrict_to(Settings {
            forward_agent: had_agent.then_some(Switch(today.spec.forward_agent)),
            names: Some(today.spec.names),
            ..Settings::default()
        });
        self.limit_ports(today.spec.ports);
        let saved = &self.shares;
        let temporary = &self.temporary_shares;
        let mut rules = MountRules::of(&self.spec.mounts);
        let mut remembered = MountRules::of(self.settings.mount_list());
        // A project's entry is only taken away, and leaves no word of the user's behind.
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
        // What is shared today inside a directory that has just been closed.
        for shared in &today.shares.0 {
            let access = shared.access.min(saved.access(&shared.path));
            if rules.nearest(&shared.path).is_some_and(|rule| rule.access < access) {
                set(&mut rules, Mount { path: shared.alias.clone(), access, ..shared.entry() });
            }
        }
        for closed in today.settings.mount_list().iter().filter(|own| own.access == Access::Hidden)
        {
            rules.add(closed.clone());
            remembered.add(closed.clone());
        }
        let mounts = rules.into_list();
        if mounts != self.spec.mounts {
            self.shares = Shares::resolve(home, &mounts)?;
            self.temporary_shares =
                Shares::temporary(&self.temporary_shares.directories(), home, &mounts);
            (self.spec.mounts, self.settings.mounts) =
                (mounts, Some(Several(remembered.into_list())));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::backend::Backend;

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
                    [&restored.shares, &next_start].map(|own| own.access(path)),
                    [narrower; 2],
                    "{path:?} {case:?}"
                );
            }
        }
    }
}
