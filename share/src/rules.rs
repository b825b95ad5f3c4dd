//! The paths in a share whose access differs from the rest.

use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::{Access, Config};

/// A file's position in the tree of rules, and the settings that apply there.
#[derive(Clone, Copy)]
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

pub struct Rules(Vec<Rule>);

impl Rules {
    /// Also returns the root's place.
    pub fn new(config: &Config) -> std::io::Result<(Self, Place)> {
        let mut rules = Self(vec![Rule::default()]);
        for (path, access) in &config.exceptions {
            rules.at(path)?.access = Some(*access);
        }
        for (path, is_anyones) in &config.any_owner {
            rules.at(path)?.is_anyones = Some(*is_anyones);
        }
        let is_anyones = rules.0[0].is_anyones == Some(true);
        Ok((rules, Place { access: config.access, is_anyones, rule: Some(0) }))
    }

    fn at(&mut self, path: &Path) -> std::io::Result<&mut Rule> {
        let rules = &mut self.0;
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

    /// The place of `name` in a directory. `is_alias` tells whether another name there is the same
    /// file, as it can be on a file system that ignores case.
    pub fn descend(&self, parent: Place, name: &CStr, is_alias: impl Fn(&CStr) -> bool) -> Place {
        let children = || parent.rule.into_iter().flat_map(|rule| &self.0[rule].children);
        let found = children().find(|(child, _)| **child == *name);
        let rule =
            found.or_else(|| children().find(|(child, _)| is_alias(child))).map(|found| found.1);
        let settings = rule.map(|rule| &self.0[rule]);
        Place {
            access: settings.and_then(|rule| rule.access).unwrap_or(parent.access),
            is_anyones: settings.and_then(|rule| rule.is_anyones).unwrap_or(parent.is_anyones),
            rule,
        }
    }
}
