//! The one place that knows the YAML library.

mod emit;
mod limits;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::Result;
use serde::de::DeserializeOwned;

pub use self::emit::to_string;
use crate::model::error::{BadInput, bad_input};
use crate::model::text;

/// The limit for a file that a person writes, before and after its aliases are expanded.
pub const MAX_BYTES: usize = 1 << 20;

/// Reads a file that a person has written. Every error names it, and counts as bad input.
pub fn read_file<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let mut bytes = Vec::new();
    if let Err(error) =
        File::open(path).and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
    {
        bad_input!("cannot read {}: {error}", path.display());
    }
    Ok(parse(&bytes, MAX_BYTES).map_err(|problem| BadInput(problem.in_file(path)))?)
}

#[derive(Debug)]
pub struct Problem {
    /// Line and column, from 1.
    place: Option<(usize, usize)>,
    message: String,
}

impl Problem {
    fn new(message: String) -> Self {
        Self { place: None, message }
    }

    /// Converts a problem in text that did not come from a file.
    pub fn into_error(self) -> anyhow::Error {
        anyhow::Error::msg(self.message)
    }

    pub fn in_file(&self, path: &Path) -> String {
        let place =
            self.place.map(|(line, column)| format!(":{line}:{column}")).unwrap_or_default();
        format!("{}{place}: {}", path.display(), self.message)
    }

    fn from_library(error: &serde_yaml::Error, source: &str) -> Self {
        let place = error.location().map(|at| (at.line(), at.column()));
        let mut message = error.to_string();
        if let Some((line, column)) = place {
            message = message.replacen(&format!(" at line {line} column {column}"), "", 1);
            message = stray_character(source, line).unwrap_or(message);
        }
        Self { place, message: with_nearest_key(message) }
    }
}

/// Looks for a copy-and-paste mistake on the line where parsing failed, or on the line before.
fn stray_character(source: &str, line: usize) -> Option<String> {
    (1..).zip(source.lines()).take(line).skip(line.saturating_sub(2)).find_map(|(number, text)| {
        let problem = if text[..text.len() - text.trim_start().len()].contains('\t') {
            "is indented with a tab, and YAML allows only spaces"
        } else if text.contains(":\u{a0}") || text.starts_with('\u{a0}') {
            "has a no-break space where YAML needs a plain one; type it again"
        } else if text.starts_with("```") {
            "is a Markdown fence; remove it"
        } else {
            return None;
        };
        Some(format!("line {number} {problem}"))
    })
}

/// Rewrites serde's ``unknown field `x`, expected one of `a`, `b` ``.
fn with_nearest_key(message: String) -> String {
    let Some((path, rest)) = message.split_once("unknown field `") else { return message };
    let Some((given, rest)) = rest.rsplit_once("`, expected ") else { return message };
    let keys: Vec<&str> = rest.split('`').skip(1).step_by(2).collect();
    let nearest = text::nearest(given, &keys).unwrap_or_default();
    format!(
        "{path}unknown key `{given}`; did you mean `{nearest}`? The keys here are {}",
        keys.join(", ")
    )
}

/// Decodes UTF-8, or UTF-16 as Windows saves it, with or without a byte order mark.
pub fn decode(bytes: &[u8]) -> Result<String, Problem> {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = bytes.as_chunks();
        String::from_utf16(&pairs.iter().copied().map(unit).collect::<Vec<_>>())
            .ok()
            .filter(|_| odd.is_empty())
    };
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=255, 0, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=255, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8(bytes.to_vec()).ok(),
    };
    let text = text
        .ok_or_else(|| Problem::new("it is not UTF-8 or UTF-16 text; save it as UTF-8".into()))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

/// Returns `None` for an empty document.
pub fn parse<T: DeserializeOwned>(bytes: &[u8], max_bytes: usize) -> Result<Option<T>, Problem> {
    if bytes.len() > max_bytes {
        return Err(Problem::new(format!(
            "it is larger than the limit of {} MiB",
            max_bytes >> 20
        )));
    }
    let source = decode(bytes)?;
    limits::check_nesting(&source).map_err(Problem::new)?;
    let problem = |error: serde_yaml::Error| Problem::from_library(&error, &source);
    limits::check_expansion(&source, max_bytes).map_err(problem)?;
    serde_yaml::from_str(&source).map_err(problem)
}
