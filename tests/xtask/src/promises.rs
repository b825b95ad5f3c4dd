//! `check-promises`: each promise in the manual must name tests that exist.

use std::fs;

use anyhow::{Context, Result, ensure};

use crate::listing;
use crate::process::{Run, cargo};

/// Every table in these pages has a promise in each row, and its tests in the last column.
const PAGES: [&str; 2] = ["SECURITY.md", "docs/guarantees.md"];

pub fn check() -> Result<()> {
    let list =
        cargo("test").args(["--tests", "--quiet", "--", "--list", "--format", "terse"]).text()?;
    let tests = listing::test_names(&list);
    let mut complaints: Vec<String> = Vec::new();
    for page in PAGES {
        let text = fs::read_to_string(page).with_context(|| format!("cannot read {page}"))?;
        let rows = promise_rows(&text);
        ensure!(!rows.is_empty(), "{page} has no table of promises");
        for row in rows {
            complaints.extend(check_row(row, &tests));
        }
    }
    ensure!(complaints.is_empty(), "some promises lack tests:\n{}", complaints.join("\n"));
    Ok(())
}

fn promise_rows(page: &str) -> Vec<&str> {
    page.lines().filter(|line| line.starts_with("| ") && !line.starts_with("| Promise")).collect()
}

fn named_tests(row: &str) -> Vec<&str> {
    let last_cell = row.rsplit(" | ").next().unwrap_or_default();
    last_cell.split([' ', '`', ',', '|']).filter(|name| !name.is_empty()).collect()
}

/// Returns a complaint for each fault. A row may leave out the modules before a test's name.
fn check_row(row: &str, tests: &[&str]) -> Vec<String> {
    let names = named_tests(row);
    if names.is_empty() {
        return vec![format!("No test is named for: {row}")];
    }
    let mut complaints: Vec<String> = Vec::new();
    for name in names {
        let suffix = format!("::{name}");
        if !tests.iter().any(|test| *test == name || test.ends_with(&suffix)) {
            complaints.push(format!("There is no test {name}, for: {row}"));
        }
    }
    complaints
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROW: &str = "| No `link` leads out. | `first`, `files::second` |";

    #[test]
    fn a_row_names_its_tests_in_the_last_cell() {
        let page = format!("# Title\n\n| Promise | Tests |\n|---|---|\n{ROW}\n\nText | more\n");
        assert_eq!(promise_rows(&page), [ROW]);
        assert_eq!(named_tests(ROW), ["first", "files::second"]);
    }

    #[test]
    fn a_name_must_match_whole_path_segments() {
        assert!(check_row(ROW, &["first", "qemu::files::second"]).is_empty());
        let complaints = check_row(ROW, &["not_the_first", "files::second"]);
        assert_eq!(complaints, [format!("There is no test first, for: {ROW}")]);
    }

    #[test]
    fn a_promise_without_a_test_is_refused() {
        let row = "| Nothing is lost. | |";
        assert_eq!(check_row(row, &["first"]), [format!("No test is named for: {row}")]);
    }
}
