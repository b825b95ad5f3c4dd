//! Results go to standard output.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::Result;
use slipway::{OutputClosed, text};

use super::terminal;

/// Writes a result, followed by a newline.
pub fn print(result: impl Display) -> Result<()> {
    terminal::finish_spinner();
    match writeln!(io::stdout(), "{}", result.to_string().trim_end_matches('\n')) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(OutputClosed.into()),
        other => Ok(other?),
    }
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(serde_json::to_string_pretty(value)?)
}

/// Prints rows with their columns aligned.
pub fn print_table<const N: usize>(rows: &[[String; N]]) -> Result<()> {
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    rows.iter().try_for_each(|row| {
        let cells: Vec<String> = row
            .iter()
            .enumerate()
            .map(|(column, cell)| format!("{cell:0$}", width(column)))
            .collect();
        print(text::printable(cells.join("  ").trim_end()))
    })
}

/// Prints `items` as JSON, or as a table with these headings.
pub fn print_list<T: serde::Serialize, const N: usize>(
    items: &[T],
    as_json: bool,
    headings: [&str; N],
    row: impl Fn(&T) -> [String; N],
) -> Result<()> {
    if as_json {
        return print_json(&items);
    }
    let headings = headings.map(str::to_uppercase);
    print_table(&[headings].into_iter().chain(items.iter().map(row)).collect::<Vec<_>>())
}
