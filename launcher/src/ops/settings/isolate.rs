//! Turns the resolved settings of a machine into those of a sandbox.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use slipway_guest::boot::{CERTIFICATE_BUNDLE, CERTIFICATE_VARIABLES};
use slipway_net::EgressPolicy;
use slipway_share::Access;

use crate::config::isolation::{self, Isolation};
use crate::config::proxy_logins::ProxyLogins;
use crate::config::shares::{self, Shared};
use crate::config::values::{IdleSleep, Line, Names, Variable};
use crate::config::{
    Allowed, Layers, MountRules, PROJECT_FILE, Settings, Several, environment, git,
};
use crate::model::error::bad_input;
use crate::ops::settings::resolve::ResolvedConfig;
use crate::platform::paths;
use crate::store::binds::Binds;
use crate::store::pins;

/// Where the command line writes a [recorded](crate::RunOptions::record_egress) list, unless it is
/// given a file.
pub const RECORDED_LIST: &str = "slipway-egress.yaml";

impl ResolvedConfig {
    pub(in crate::ops) fn isolated(mut self, layers: &Layers) -> Result<Self> {
        let spec = &mut self.spec;
        spec.has_private_loopback = true;
        spec.full_sync = false;
        spec.names = Names::Off;
        spec.idle_sleep = IdleSleep(None);
        self.refuse_copies_for_the_profile(layers)?;
        self.note_further_egress(layers.flags.clone().over(layers.profile.clone()));
        let proxies = users_proxy_variables(layers);
        let proxy_logins = self.pass_on_proxies(&proxies);
        let of_user = |name: &str| proxies.get(name).cloned();
        let mut restrictions = isolation::restrictions(&self.settings, &self.to_remember, of_user);
        restrictions.has_proxy_login = !proxy_logins.is_empty();
        self.isolation = Isolation {
            egress: EgressPolicy::Restricted(restrictions.into()),
            secrets: self.settings.secrets.clone().unwrap_or_default(),
            proxy_logins,
            protected: self.executed_by_the_host(&layers.working_directory)?,
            directory: layers.working_directory.clone(),
            is_directory_copied: false,
        };
        self.ask_before_opening_what_is_protected();
        self.give_placeholders();
        self.spec.caches = self.caches()?;
        Ok(self)
    }

    /// A copy of an unshared path is a grant, like a mount.
    fn refuse_copies_for_the_profile(&self, layers: &Layers) -> Result<()> {
        let binds = Binds::new(&self.shares, MountRules::of(&self.spec.mounts));
        for file in layers.kind_files_of_the_profile() {
            let plans = self.clusters.iter().filter(|plan| plan.kind_file.as_ref() == Some(file));
            if let Some(path) = plans.flat_map(|plan| plan.copied_mounts(&binds)).next() {
                bad_input!(
                    "{} mounts {}, and a sandbox gets no mount from your profile; to grant it, name that \
                     file with --kind-config",
                    file.display(),
                    path.display()
                );
            }
        }
        Ok(())
    }

    /// Passes `proxies` to the guest without their credentials, unless `env` already sets them.
    fn pass_on_proxies(&mut self, proxies: &BTreeMap<&str, String>) -> ProxyLogins {
        let mut logins = ProxyLogins::default();
        for (name, url) in proxies {
            let variables = &mut self.spec.env.0;
            if !variables
                .keys()
                .any(|variable| [*name, &name.to_lowercase()].contains(&&*variable.0))
            {
                variables.insert(Variable((*name).into()), Line(logins.withhold(name, url)));
            }
        }
        logins
    }

    /// A project adds to the user's `allow` only with an approval.
    fn note_further_egress(&mut self, users: Settings) {
        if let Some(of_run) = &users.allow {
            let entries = |list: &Option<Several<Allowed>>| {
                list.clone().into_iter().flat_map(|several| several.0)
            };
            let of_preparing: Vec<_> =
                entries(&users.allow_preparing).chain(of_run.0.clone()).collect();
            let for_run = entries(&self.settings.allow).filter(|entry| !of_run.0.contains(entry));
            let for_preparing = entries(&self.settings.allow_preparing)
                .filter(|entry| !of_preparing.contains(entry));
            self.further_egress = for_run.chain(for_preparing).collect();
        }
    }

    /// Lists the files that git executes, and Slipway's files, through which the guest could choose
    /// the rules of the next run. Slipway's are protected even if they do not exist.
    fn executed_by_the_host(&self, directory: &Path) -> Result<Vec<PathBuf>> {
        let writable = self.shares.0.iter().filter(|shared| shared.access == Access::Writable);
        let of_git = writable.flat_map(|shared| git::executed_files(&shared.path));
        let settings_files = self.file.iter().cloned().chain([directory.join(PROJECT_FILE)]);
        let mut ours = vec![directory.join(RECORDED_LIST)];
        for file in settings_files {
            ours.push(paths::cleaned(&pins::path_for(Some(&file))?)?);
            ours.push(paths::cleaned(&file)?);
        }
        // Both a symbolic link and its target are protected.
        let named = |file: &PathBuf| {
            paths::resolved(&file.with_file_name("")).join(file.file_name().unwrap_or_default())
        };
        let all = of_git.chain(ours.iter().flat_map(|file| [named(file), paths::resolved(file)]));
        Ok(all.filter(|path| self.shares.access(path) != Access::Hidden).collect())
    }

    fn ask_before_opening_what_is_protected(&mut self) {
        let users = MountRules::of(self.to_remember.mount_list());
        let opens = |shared: &&Shared| {
            shared.access == Access::Writable
                && users.get(&shared.path).is_none()
                && self.isolation.protected.iter().any(|file| shared.path.starts_with(file))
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
        let mut all: Vec<PathBuf> = all.map(|cache| PathBuf::from(&cache.0)).collect();
        all.sort();
        all.dedup();
        let holds_a_share =
            |path: &Path| self.shares.0.iter().any(|shared| shared.path.starts_with(path));
        for path in &all {
            if shares::covers_the_guests_own(path) || holds_a_share(path) {
                bad_input!(
                    "the cache {} would cover a share or the guest's own files; use a dedicated \
                     directory",
                    path.display()
                );
            }
        }
        Ok(all)
    }

    /// Returns the configuration of the sandbox that pulls the settings' images and runs their
    /// scripts.
    pub(in crate::ops) fn for_preparing(&self) -> Self {
        let mut resolved = self.clone();
        let further = isolation::entries(self.settings.allow_preparing.as_ref());
        resolved.isolation.restrict(|restrictions| {
            if let Some(allowed) = &mut restrictions.allowed {
                allowed.extend(further);
            }
        });
        resolved
    }

    /// Gives the guest a private copy of the working directory. Only the user's `mounts` entries
    /// inside it still write to the host.
    pub(in crate::ops) fn copy_the_directory(&mut self) -> Result<()> {
        let directory = &self.isolation.directory;
        let users = MountRules::of(self.to_remember.mount_list());
        self.shares.0.retain(|shared| {
            let is_inside = shared.path.starts_with(directory) && shared.path != *directory;
            !is_inside || shared.access != Access::Writable || users.get(&shared.path).is_some()
        });
        let mut all = self.shares.0.iter_mut();
        match all.find(|shared| shared.path == *directory && shared.access != Access::Hidden) {
            Some(shared) => shared.access = Access::ReadOnly,
            None => return Err(not_shared(directory)),
        }
        self.isolation.is_directory_copied = true;
        Ok(())
    }
}

/// The proxy variables of the profile's `env`, or else of the host, by their upper-case names.
fn users_proxy_variables(layers: &Layers) -> BTreeMap<&'static str, String> {
    let profile = layers.profile.env.as_ref().filter(|_| !layers.replaces_the_profile());
    let of_profile = |name: &String| Some(profile?.0.get(&Variable(name.clone()))?.0.clone());
    let of_host = |name: &String| std::env::var(name).ok().filter(|value| !value.is_empty());
    let find = |upper: &'static str| {
        let names = [upper.to_owned(), upper.to_lowercase()];
        let value = names.iter().find_map(of_profile).or_else(|| names.iter().find_map(of_host))?;
        Some((upper, environment::on_one_line(&value)))
    };
    environment::PROXY_VARIABLES.into_iter().filter_map(find).collect()
}

pub(in crate::ops) fn not_shared(directory: &Path) -> anyhow::Error {
    let directory = directory.display();
    let text =
        format!("{directory} is not shared with a sandbox; run this in your project's directory");
    crate::model::error::BadInput(text).into()
}
