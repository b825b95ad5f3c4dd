//! No crate has an import cycle. The launcher's library also has layers, and imports point only
//! down.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use syn::visit::{self, Visit};

const LAUNCHER: &str = "launcher/src/lib.rs";

/// The root file of each crate, relative to the workspace.
const CRATES: [&str; 13] = [
    "guest/agent/src/main.rs",
    "guest/src/lib.rs",
    "images/src/lib.rs",
    "launcher/src/cli/main.rs",
    LAUNCHER,
    "net/src/lib.rs",
    "share/src/lib.rs",
    "tests/fuzzing/src/lib.rs",
    "tests/harness/lib.rs",
    "tests/probe/src/main.rs",
    "tests/xtask/src/main.rs",
    "vmm/src/lib.rs",
    "vz/src/lib.rs",
];

/// The layers of the launcher's library, from the top down. A module may import from its own layer.
const LAYERS: [&[&str]; 7] = [
    &["fuzzing"],
    &["api"],
    &["ops"],
    &["cluster", "integrations", "supervisor"],
    &["agent", "discovery", "driver", "engine", "http_relay", "kube_api"],
    &["config", "store"],
    &["model", "platform"],
];

type Module = Vec<String>;
/// The text of each module of a crate, except the root.
type Sources = BTreeMap<Module, String>;

/// Collects the paths that one file names, each relative to the crate's root.
struct Paths {
    module: Module,
    found: Vec<Module>,
}

impl Paths {
    fn add(&mut self, names: &[String]) {
        let ups = names.iter().take_while(|name| *name == "super").count();
        match names.first().map(String::as_str) {
            Some("crate") => self.found.push(names[1..].into()),
            Some("super") => {
                self.found.push([&self.module[..self.module.len() - ups], &names[ups..]].concat())
            }
            _ => {}
        }
    }

    fn add_tree(&mut self, tree: &syn::UseTree, prefix: &[String]) {
        let with = |name: &syn::Ident| [prefix, &[name.to_string()]].concat();
        match tree {
            syn::UseTree::Path(path) => self.add_tree(&path.tree, &with(&path.ident)),
            syn::UseTree::Name(name) => self.add(&with(&name.ident)),
            syn::UseTree::Rename(name) => self.add(&with(&name.ident)),
            syn::UseTree::Glob(_) => self.add(prefix),
            syn::UseTree::Group(group) => {
                group.items.iter().for_each(|item| self.add_tree(item, prefix))
            }
        }
    }
}

impl Visit<'_> for Paths {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_tree(&item.tree, &[]);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.add(
            &path.segments.iter().map(|segment| segment.ident.to_string()).collect::<Vec<_>>(),
        );
        visit::visit_path(self, path);
    }

    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        self.module.push(item.ident.to_string());
        visit::visit_item_mod(self, item);
        self.module.pop();
    }
}

fn workspace() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("")
}

/// Reads `file` and follows its `mod` declarations, whose files are in `directory`.
fn read_module(file: &Path, directory: &Path, module: &[String], sources: &mut Sources) {
    let text = fs::read_to_string(file).unwrap_or_else(|error| panic!("{file:?}: {error}"));
    for item in syn::parse_file(&text).unwrap().items {
        if let syn::Item::Mod(declaration) = item
            && declaration.content.is_none()
        {
            let name = declaration.ident.to_string();
            let folder = directory.join(&name);
            let single_file = folder.with_extension("rs");
            let child_file = if single_file.exists() { single_file } else { folder.join("mod.rs") };
            read_module(&child_file, &folder, &[module, &[name]].concat(), sources);
        }
    }
    if !module.is_empty() {
        sources.insert(module.into(), text);
    }
}

fn read_crate(root: &str) -> Sources {
    let file = workspace().join(root);
    let mut sources = Sources::new();
    read_module(&file, file.parent().unwrap(), &[], &mut sources);
    assert!(!sources.is_empty(), "found no modules in {root}");
    sources
}

/// The paths within its crate that a module names.
fn paths_in(module: &[String], source: &str) -> Vec<Module> {
    let mut paths = Paths { module: module.into(), found: Vec::new() };
    paths.visit_file(&syn::parse_file(source).unwrap());
    paths.found.retain(|path| !path.is_empty());
    paths.found
}

fn upward_imports(sources: &Sources) -> BTreeSet<String> {
    let layer = |name: &str| LAYERS.iter().position(|layer| layer.contains(&name)).expect(name);
    let mut faults = BTreeSet::new();
    for (module, source) in sources {
        for path in paths_in(module, source) {
            if layer(&path[0]) < layer(&module[0]) {
                faults.insert(format!("{} imports up from {}", module.join("::"), path[0]));
            }
        }
    }
    faults
}

/// Names each module that is in a cycle. An import counts between sibling modules. So a folder is
/// one module to its siblings, and a file may use its parent's items.
fn cycles(sources: &Sources) -> BTreeSet<String> {
    let mut imports: BTreeMap<Module, BTreeSet<Module>> = BTreeMap::new();
    for (module, source) in sources {
        for path in paths_in(module, source) {
            let fork = module.iter().zip(&path).position(|(from, to)| from != to);
            if let Some(depth) = fork {
                imports.entry(module[..=depth].into()).or_default().insert(path[..=depth].into());
            }
        }
    }
    let mut faults = BTreeSet::new();
    for start in imports.keys() {
        let mut reached = BTreeSet::new();
        let mut pending = vec![start];
        while let Some(module) = pending.pop() {
            pending.extend(
                imports.get(module).into_iter().flatten().filter(|next| reached.insert(*next)),
            );
        }
        if reached.contains(start) {
            faults.insert(format!("{} is in a cycle", start.join("::")));
        }
    }
    faults
}

#[test]
fn no_import_points_up_or_round() {
    let mut faults = upward_imports(&read_crate(LAUNCHER));
    for root in CRATES {
        faults.extend(cycles(&read_crate(root)).iter().map(|fault| format!("{root}: {fault}")));
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn each_member_of_the_workspace_is_checked() {
    let manifest = fs::read_to_string(workspace().join("Cargo.toml")).unwrap();
    let manifest: toml::Table = manifest.parse().unwrap();
    for member in manifest["workspace"]["members"].as_array().unwrap() {
        let member = member.as_str().unwrap();
        let is_listed = CRATES.iter().any(|root| Path::new(root).starts_with(member));
        assert!(is_listed, "add the root file of {member} to CRATES");
    }
}

#[test]
fn an_upward_import_and_a_cycle_are_found() {
    let sources = [
        ("model::size", "fn f() { crate::store::g() }"),
        ("ops::up", "use super::{down, start};"),
        ("ops::down", "mod tests { use super::super::up::f; }"),
        ("ops::start", "use crate::model::size;"),
    ];
    let sources = Sources::from(
        sources.map(|(module, text)| (module.split("::").map(String::from).collect(), text.into())),
    );
    assert_eq!(Vec::from_iter(upward_imports(&sources)), ["model::size imports up from store"]);
    assert_eq!(
        Vec::from_iter(cycles(&sources)),
        ["ops::down is in a cycle", "ops::up is in a cycle"]
    );
}
