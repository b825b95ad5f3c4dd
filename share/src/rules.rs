//! The parts of a share that have another access than the rest.

use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStrExt;

use crate::{Access, Config};

/// Where in the rules a file is.
#[derive(Clone, Copy)]
pub struct Place {
    pub access: Access,
    /// Set on the way to an exception, and at one. Such a file must keep its name.
    pub rule: Option<usize>,
}

#[derive(Default)]
struct Rule {
    access: Option<Access>,
    children: Vec<(CString, usize)>,
}

pub struct Rules(Vec<Rule>);

impl Rules {
    /// Also returns the root's place.
    pub fn new(config: &Config) -> std::io::Result<(Self, Place)> {
        let mut rules = vec![Rule::default()];
        for (path, access) in &config.exceptions {
            let mut at = 0;
            for name in path {
                let name = CString::new(name.as_bytes())?;
                let known = rules[at].children.iter().find(|(own, _)| *own == name);
                at = known.map(|(_, rule)| *rule).unwrap_or_else(|| {
                    let new = rules.len();
                    rules[at].children.push((name, new));
                    rules.push(Rule::default());
                    new
                });
            }
            rules[at].access = Some(*access);
        }
        Ok((Self(rules), Place { access: config.access, rule: Some(0) }))
    }

    /// The place of `name` in a directory. `is_alias` tells whether another name there is the same
    /// file, as it can be on a file system that ignores case.
    pub fn descend(&self, parent: Place, name: &CStr, is_alias: impl Fn(&CStr) -> bool) -> Place {
        let children = || parent.rule.into_iter().flat_map(|rule| &self.0[rule].children);
        let found = children().find(|(own, _)| **own == *name);
        let rule = found.or_else(|| children().find(|(own, _)| is_alias(own))).map(|found| found.1);
        Place { access: rule.and_then(|rule| self.0[rule].access).unwrap_or(parent.access), rule }
    }
}
