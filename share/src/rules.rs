//! The paths in a share whose access differs from the rest.

use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::{Access, Config};

/// A file's position in the tree of rules, and the settings that apply there.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Place {
    pub access: Access,
    /// The user's files appear to be owned by whoever accesses them.
    pub is_anyones: bool,
    /// Set for an exception and for each of its ancestors. Such a file must not be renamed.
    pub rule: Option<usize>,
}

#[derive(Default)]
struct Rule {
    access: Option<Access>,
    is_anyones: Option<bool>,
    children: Vec<(CString, usize)>,
}

pub struct Rules {
    rules: Vec<Rule>,
    /// The file system may ignore case and Unicode form.
    folds_names: bool,
}

/// Whether a file system of macOS may take two names for the same. HFS+ also ignores some
/// zero-width characters.
pub fn is_same_when_folded(one: &CStr, other: &CStr) -> bool {
    let is_ignored = |character: char| matches!(character, '\u{200c}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{206a}'..='\u{206f}' | '\u{feff}');
    let [one, other] = [one, other].map(|name| name.to_string_lossy().replace(is_ignored, ""));
    caseless::canonical_caseless_match_str(&one, &other)
}

/// False if no file system would take the two names for the same, so that the host need not be
/// asked. FAT also ignores trailing dots, and has short names with a tilde.
fn may_name_one_file(one: &CStr, other: &CStr) -> bool {
    let letters = |name: &CStr| -> Option<Vec<u8>> {
        let bytes = name.to_bytes();
        let is_plain = bytes.is_ascii() && !bytes.contains(&b'~');
        is_plain.then(|| {
            bytes
                .iter()
                .filter(|byte| byte.is_ascii_alphanumeric())
                .map(u8::to_ascii_lowercase)
                .collect()
        })
    };
    letters(one).zip(letters(other)).is_none_or(|(one, other)| one == other)
}

impl Rules {
    /// Also returns the root's place.
    pub fn new(config: &Config) -> std::io::Result<(Self, Place)> {
        let mut rules = Self { rules: vec![Rule::default()], folds_names: config.is_portable() };
        for (path, access) in &config.exceptions {
            rules.at(path)?.access = Some(*access);
        }
        for (path, is_anyones) in &config.any_owner {
            rules.at(path)?.is_anyones = Some(*is_anyones);
        }
        let is_anyones = rules.rules[0].is_anyones == Some(true);
        Ok((rules, Place { access: config.access, is_anyones, rule: Some(0) }))
    }

    fn at(&mut self, path: &Path) -> std::io::Result<&mut Rule> {
        let rules = &mut self.rules;
        let mut at = 0;
        for name in path {
            let name = CString::new(name.as_bytes())?;
            let known = rules[at].children.iter().find(|(child, _)| *child == name);
            at = known.map(|(_, rule)| *rule).unwrap_or_else(|| {
                let new = rules.len();
                rules[at].children.push((name, new));
                rules.push(Rule::default());
                new
            });
        }
        Ok(&mut rules[at])
    }

    /// Whether any name in the directory has a rule.
    pub fn apply_in(&self, directory: Place) -> bool {
        directory.rule.is_some_and(|rule| !self.rules[rule].children.is_empty())
    }

    /// The place of `name` in a directory. `is_alias` tells whether another name there is the same
    /// file, as it can be on a file system that ignores case.
    pub fn descend(&self, parent: Place, name: &CStr, is_alias: impl Fn(&CStr) -> bool) -> Place {
        let children = || parent.rule.into_iter().flat_map(|rule| &self.rules[rule].children);
        let place_of = |rule: usize| Place {
            access: self.rules[rule].access.unwrap_or(parent.access),
            is_anyones: self.rules[rule].is_anyones.unwrap_or(parent.is_anyones),
            rule: Some(rule),
        };
        // A protected path that does not exist yet has no alias, and could be created under another
        // spelling. Such a guess may only restrict, since the names could be different files.
        let may_be_alias = |child: &CStr, rule: usize| {
            self.folds_names
                && !self.widens(rule, parent.access)
                && is_same_when_folded(child, name)
        };
        children()
            .find(|(child, _)| **child == *name)
            .or_else(|| children().find(|(child, rule)| may_be_alias(child, *rule)))
            .or_else(|| {
                children().find(|(child, _)| may_name_one_file(child, name) && is_alias(child))
            })
            .map_or(Place { rule: None, ..parent }, |(_, rule)| place_of(*rule))
    }

    /// Whether a rule, or one below it, allows more than `access`.
    fn widens(&self, rule: usize, access: Access) -> bool {
        let Rule { access: allowed, children, .. } = &self.rules[rule];
        *allowed > Some(access) || children.iter().any(|(_, child)| self.widens(*child, access))
    }
}
