//! Turns the resolved settings of a machine into those of a sandbox.

use std::path::{Path, PathBuf};

use anyhow::Result;
use slipway_guest::boot::{CERTIFICATE_BUNDLE, CERTIFICATE_VARIABLES};
use slipway_net::EgressPolicy;
use slipway_share::Access;

use super::resolve::ResolvedConfig;
use crate::config::isolation::{self, Isolation};
use crate::config::shares::{self, Shared};
use crate::config::values::{IdleSleep, Line, Names, Variable};
use crate::config::{Allowed, MountRules, Settings, Several, git};
use crate::model::error::bad_input;
use crate::platform::paths;
use crate::store::pins;

/// Where the command line writes a [recorded](crate::RunOptions::record_egress) list, unless it is given a file.
pub const RECORDED_LIST: &str = "slipway-egress.yaml";

impl ResolvedConfig {
    pub(super) fn isolated(mut self, flags: &Settings, of_profile: Settings) -> Result<Self> {
        let spec = &mut self.spec;
        (spec.host_loopback, spec.full_sync) = (false, false);
        (spec.names, spec.idle_sleep) = (Names::Off, IdleSleep(None));
        self.keep_the_users_list(flags.clone().over(of_profile));
        let of_host = |name: &str| std::env::var(name).ok();
        let restrictions = isolation::restrictions(&self.settings, &self.to_remember, of_host);
        self.isolation = Isolation {
            egress: EgressPolicy::Restricted(restrictions.into()),
            secrets: self.settings.secrets.clone().unwrap_or_default(),
            protected: self.executed_by_the_host()?,
            directory: std::env::current_dir()?,
            is_directory_copied: false,
        };
        self.ask_before_opening_what_is_protected();
        self.give_placeholders();
        self.spec.caches = self.caches()?;
        Ok(self)
    }

    /// Another file neither drops the user's `allow`, nor adds to it unasked.
    fn keep_the_users_list(&mut self, users: Settings) {
        if let Some(of_run) = &users.allow {
            let entries =
                |list: &Option<Several<Allowed>>| list.clone().into_iter().flat_map(|own| own.0);
            let of_preparing: Vec<_> =
                entries(&users.allow_preparing).chain(of_run.0.clone()).collect();
            let for_run = entries(&self.settings.allow).filter(|own| !of_run.0.contains(own));
            let for_preparing =
                entries(&self.settings.allow_preparing).filter(|own| !of_preparing.contains(own));
            self.further_egress = for_run.chain(for_preparing).collect();
        }
        let settings = &mut self.settings;
        settings.allow = settings.allow.take().or(users.allow);
        settings.allow_preparing = settings.allow_preparing.take().or(users.allow_preparing);
    }

    /// git's files, and our own, by which the guest could choose the rules of the next run.
    fn executed_by_the_host(&self) -> Result<Vec<PathBuf>> {
        let writable = self.shares.0.iter().filter(|own| own.access == Access::Writable);
        let of_git = writable.flat_map(|own| git::executed_files(&own.path));
        let ours = self
            .file
            .iter()
            .cloned()
            .chain([pins::path_for(self.file.as_deref())?, RECORDED_LIST.into()]);
        let ours = ours.flat_map(|own| paths::cleaned(&own)).filter(|own| own.exists());
        // Both a link and what it leads to.
        let named = |own: &PathBuf| {
            paths::resolved(&own.with_file_name("")).join(own.file_name().unwrap_or_default())
        };
        let all = of_git.chain(ours.flat_map(|own| [named(&own), paths::resolved(&own)]));
        Ok(all.filter(|own| self.shares.access(own) != Access::Hidden).collect())
    }

    fn ask_before_opening_what_is_protected(&mut self) {
        let users = MountRules::of(self.to_remember.mount_list());
        let opens = |shared: &&Shared| {
            shared.access == Access::Writable
                && users.get(&shared.path).is_none()
                && self.isolation.protected.iter().any(|own| shared.path.starts_with(own))
        };
        self.outside_mounts.extend(self.shares.0.iter().filter(opens).map(Shared::entry));
    }

    fn give_placeholders(&mut self) {
        let variables = &mut self.spec.env.0;
        for name in self.isolation.secrets.0.keys() {
            variables.insert(name.clone(), Line(isolation::placeholder(name)));
            for name in CERTIFICATE_VARIABLES {
                variables.entry(Variable(name.into())).or_insert(Line(CERTIFICATE_BUNDLE.into()));
            }
        }
    }

    fn caches(&self) -> Result<Vec<PathBuf>> {
        let all = self.settings.cache.iter().flat_map(|list| &list.0);
        let mut all: Vec<PathBuf> = all.map(|own| PathBuf::from(&own.0)).collect();
        all.sort();
        all.dedup();
        let holds_a_share =
            |path: &Path| self.shares.0.iter().any(|own| own.path.starts_with(path));
        for path in &all {
            if shares::covers_the_guests_own(path) || holds_a_share(path) {
                bad_input!(
                    "the cache {} would cover a share or the guest's own files; name a directory of its own",
                    path.display()
                );
            }
        }
        Ok(all)
    }

    /// For a sandbox that pulls the images and runs the scripts of the settings.
    pub(super) fn for_preparing(&self) -> Self {
        let mut resolved = self.clone();
        let further = isolation::entries(self.settings.allow_preparing.as_ref());
        resolved.isolation.restrict(|own| {
            if let Some(allowed) = &mut own.allowed {
                allowed.extend(further);
            }
        });
        resolved
    }

    /// Only the user's own entries of `mounts` then let the guest write in the working directory.
    pub(super) fn copy_the_directory(&mut self) -> Result<()> {
        let directory = &self.isolation.directory;
        let users = MountRules::of(self.to_remember.mount_list());
        self.shares.0.retain(|own| {
            let is_inside = own.path.starts_with(directory) && own.path != *directory;
            !is_inside || own.access != Access::Writable || users.get(&own.path).is_some()
        });
        let mut all = self.shares.0.iter_mut();
        match all.find(|own| own.path == *directory && own.access != Access::Hidden) {
            Some(shared) => shared.access = Access::ReadOnly,
            None => return Err(not_shared(directory)),
        }
        self.isolation.is_directory_copied = true;
        Ok(())
    }
}

pub(super) fn not_shared(directory: &Path) -> anyhow::Error {
    let directory = directory.display();
    let text =
        format!("{directory} is not shared with a sandbox; run this in your project's directory");
    crate::model::error::BadInput(text).into()
}
