//! Turns a recipe's lists of packages into a lock file.
//!
//! The newest version of each package is chosen. Version constraints are left to dpkg, which checks
//! them in the builder.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::index::{Index, Stanza, compare_versions, field};
use super::lock::{FORMAT, Lock, Package};
use crate::Mirrors;

const SECURITY: &str = "-security";

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recipe {
    /// A stable release. Its updates and security updates are taken too.
    suite: String,
    /// The parts of the archive that are read besides `main`.
    #[serde(default)]
    components: Vec<String>,
    /// Packages that come from another suite, by name, for as long as that has the newest.
    #[serde(default)]
    from: BTreeMap<String, String>,
    /// Dependencies that are not followed.
    #[serde(default)]
    without: BTreeSet<String>,
    #[serde(rename = "set")]
    sets: Vec<Set>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Set {
    name: String,
    /// Adds all that Debian marks as essential.
    #[serde(default)]
    essential: bool,
    /// Restricts the set to this architecture.
    only: Option<String>,
    packages: Vec<String>,
}

impl Recipe {
    fn stable_suites(&self) -> [String; 3] {
        ["", "-updates", SECURITY].map(|suffix| format!("{}{suffix}", self.suite))
    }
}

/// Resolves the recipe at `recipe` against today's archive, and writes the lock file beside it.
pub fn update_lock(
    recipe: &Path,
    architecture: &str,
    mirrors: &Mirrors,
    keyring: &Path,
) -> Result<()> {
    let text = fs::read_to_string(recipe).with_context(|| format!("{}", recipe.display()))?;
    let mut parsed: Recipe = toml::from_str(&text.replace("{architecture}", architecture))?;
    parsed.sets.retain(|set| set.only.as_ref().is_none_or(|only| only == architecture));
    if parsed.sets.is_empty() {
        return Ok(());
    }
    parsed.components.push("main".into());
    let mut indexes = BTreeMap::new();
    let mut suites = BTreeMap::new();
    for name in parsed.from.values().chain(&parsed.stable_suites()).collect::<BTreeSet<_>>() {
        let mirror =
            if name.ends_with(SECURITY) { &mirrors.debian_security } else { &mirrors.debian };
        let (index, suite) = Index::fetch(mirror, name, &parsed.components, architecture, keyring)?;
        indexes.insert(name.clone(), index);
        suites.insert(name.clone(), suite);
    }
    let packages = Resolver { recipe: &parsed, indexes: &indexes }.resolve()?;
    let lock = Lock { format: FORMAT, architecture: architecture.into(), suites, packages };
    let text = format!("# Written by slipway-lock. Do not edit.\n{}", toml::to_string(&lock)?);
    Ok(fs::write(recipe.with_extension(format!("{architecture}.lock")), text)?)
}

struct Resolver<'a> {
    recipe: &'a Recipe,
    indexes: &'a BTreeMap<String, Index>,
}

/// `libc6:any (>= 2.38)` is `libc6`.
fn bare_name(relation: &str) -> &str {
    relation.trim().split([' ', ':', '(']).next().unwrap_or_default()
}

fn provides(stanza: &Stanza, name: &str) -> bool {
    field(stanza, "Package") == name
        || field(stanza, "Provides").split(',').any(|provided| bare_name(provided) == name)
}

impl<'a> Resolver<'a> {
    /// The package's newest version, and the first suite that has that.
    fn newest(&self, name: &str) -> Option<(&'a String, &'a Stanza)> {
        let suites = self.recipe.stable_suites().into_iter();
        let suites = suites.chain(self.recipe.from.get(name).cloned()).rev();
        let versions = suites.filter_map(|suite| {
            let (suite, index) = self.indexes.get_key_value(&suite)?;
            Some((suite, index.packages.get(name)?))
        });
        versions.max_by(|one, other| compare_versions(one.1, other.1))
    }

    fn find(&self, name: &str) -> Option<&'a Stanza> {
        self.newest(name).map(|(_, stanza)| stanza)
    }

    fn all(&self) -> impl Iterator<Item = &'a Stanza> {
        self.indexes[&self.recipe.suite].packages.keys().filter_map(|name| self.find(name))
    }

    fn resolve(&self) -> Result<Vec<Package>> {
        let mut locked: Vec<Package> = Vec::new();
        for set in &self.recipe.sets {
            let essential = self.all().filter(|s| set.essential && field(s, "Essential") == "yes");
            let named = set.packages.iter().map(|name| {
                self.find(name).with_context(|| format!("Debian has no package named {name}"))
            });
            let roots: Vec<&Stanza> = essential.map(Ok).chain(named).collect::<Result<_>>()?;
            let mut seen = Vec::new();
            let mut ordered = Vec::new();
            for root in &roots {
                self.visit(root, &roots, &mut seen, &mut ordered)?;
            }
            for stanza in ordered {
                let name = field(stanza, "Package");
                match locked.iter_mut().find(|package| package.name == name) {
                    Some(package) => package.sets.push(set.name.clone()),
                    None => locked.push(Package {
                        name: name.into(),
                        suite: self.newest(name).context("a package is in no suite")?.0.clone(),
                        path: field(stanza, "Filename").into(),
                        sha256: field(stanza, "SHA256").into(),
                        size: field(stanza, "Size").parse()?,
                        sets: vec![set.name.clone()],
                    }),
                }
            }
        }
        Ok(locked)
    }

    /// Appends `stanza` to `ordered`, after its dependencies.
    fn visit(
        &self,
        stanza: &'a Stanza,
        roots: &[&'a Stanza],
        seen: &mut Vec<&'a Stanza>,
        ordered: &mut Vec<&'a Stanza>,
    ) -> Result<()> {
        if seen.iter().any(|other| std::ptr::eq(*other, stanza)) {
            return Ok(());
        }
        seen.push(stanza);
        let relations = ["Pre-Depends", "Depends"].map(|name| field(stanza, name).split(','));
        for relation in relations.into_iter().flatten().filter(|r| !r.trim().is_empty()) {
            let choices: Vec<&str> = relation.split('|').map(bare_name).collect();
            if choices.iter().any(|name| self.recipe.without.contains(*name)) {
                continue;
            }
            let fits =
                |candidate: &&'a Stanza| choices.iter().any(|name| provides(candidate, name));
            let chosen = (roots.iter().chain(seen.iter()).copied().find(fits))
                .or_else(|| self.find(choices[0]))
                .or_else(|| self.all().find(|candidate| provides(candidate, choices[0])))
                .or_else(|| self.all().find(fits))
                .with_context(|| {
                    format!(
                        "{} needs {}, which Debian lacks",
                        field(stanza, "Package"),
                        relation.trim()
                    )
                })?;
            self.visit(chosen, roots, seen, ordered)?;
        }
        ordered.push(stanza);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(recipe: &str) -> Result<Vec<(String, Vec<String>)>> {
        let index = [
            "Package: shell\nEssential: yes\nPre-Depends: libc:any (>= 2)\nDepends: awk",
            "Package: libc\nDepends: libgcc",
            "Package: libgcc\nDepends: libc",
            "Package: gawk\nProvides: awk",
            "Package: mawk\nProvides: awk (= 1), other",
            "Package: engine\nDepends: runc | crun, tools",
            "Package: runc",
            "Package: crun",
        ]
        .map(|stanza| format!("{stanza}\nSize: 1"))
        .join("\n\n");
        let indexes = BTreeMap::from([("s".to_owned(), Index::parse(&index))]);
        let recipe = toml::from_str(&format!("suite = 's'\n{recipe}"))?;
        let packages = Resolver { recipe: &recipe, indexes: &indexes }.resolve()?;
        Ok(packages.into_iter().map(|p| (p.name, p.sets)).collect())
    }

    #[test]
    fn dependencies_come_first_and_named_packages_settle_alternatives() {
        let packages = resolve(
            "without = ['tools']
             set = [{ name = 'base', essential = true, packages = ['mawk'] },
                    { name = 'engine', packages = ['engine', 'crun', 'libgcc'] }]",
        )
        .unwrap();
        let names: Vec<&str> = packages.iter().map(|(name, _)| name.as_str()).collect();
        assert_eq!(names, ["libgcc", "libc", "mawk", "shell", "crun", "engine"]);
        assert_eq!(packages[1].1, ["base", "engine"]);
    }

    #[test]
    fn the_newest_version_is_taken_whichever_suite_has_it() {
        let index = |packages: &[(&str, &str)]| {
            let stanza = |(name, version): &(&str, &str)| {
                format!(
                    "Package: {name}\nVersion: {version}\nFilename: {name}_{version}\nSize: 1\n\n"
                )
            };
            Index::parse(&packages.iter().map(stanza).collect::<String>())
        };
        let indexes = BTreeMap::from([
            ("s".into(), index(&[("a", "1.9-1"), ("b", "2-1+deb13u2"), ("c", "1"), ("d", "1")])),
            ("s-updates".into(), index(&[("c", "1"), ("d", "2")])),
            ("s-security".into(), index(&[("a", "1.10-1"), ("a", "1.9-2"), ("b", "2-1+deb13u1")])),
            ("sid".into(), index(&[("a", "3"), ("d", "2~rc1"), ("e", "1")])),
        ]);
        let recipe = "suite = 's'\nfrom = { d = 'sid', e = 'sid' }
            set = [{ name = 'x', packages = ['a', 'b', 'c', 'd', 'e'] }]";
        let recipe = toml::from_str(recipe).unwrap();
        let locked = Resolver { recipe: &recipe, indexes: &indexes }.resolve().unwrap();
        assert_eq!(
            locked
                .iter()
                .map(|package| format!("{} {}", package.suite, package.path))
                .collect::<Vec<_>>(),
            ["s-security a_1.10-1", "s b_2-1+deb13u2", "s c_1", "s-updates d_2", "sid e_1"]
        );
    }

    #[test]
    fn a_missing_dependency_is_named() {
        let error = resolve("set = [{ name = 'x', packages = ['engine'] }]").unwrap_err();
        assert!(error.to_string().contains("engine needs tools"), "{error}");
    }
}
