//! The report as the Markdown table of docs/figures.md.

use crate::report::{Report, Row, Sample, Target, rounded};

const HEAD: &str =
    "| Part | Measure | Ours | Beside | Ratio | Target |\n|---|---|---|---|---|---|\n";

fn figures(sample: &Sample) -> String {
    let name = if sample.name == "Slipway" { String::new() } else { format!("{}: ", sample.name) };
    let range = match sample.values[..] {
        [least, .., most] => format!(" ({}–{})", rounded(least), rounded(most)),
        _ => String::new(),
    };
    format!("{name}{}{range}", rounded(sample.median))
}

fn comparison(row: &Row) -> [String; 3] {
    let (Some((peer, _)), Some((ratio, target))) = (&row.peer, row.ratio()) else {
        return Default::default();
    };
    let ratio = format!("{ratio:.2}");
    let target = match target {
        Target::AtMost(limit) => format!("≤ {limit}"),
        Target::AtLeast(limit) => format!("≥ {limit}"),
        Target::None => String::new(),
    };
    let ratio = if row.reaches_its_target() { ratio } else { format!("**{ratio}, missed**") };
    [figures(peer), ratio, target]
}

pub fn write(report: &Report) -> String {
    let mut table = String::from(HEAD);
    for measured in &report.parts {
        for row in &measured.rows {
            let (ours, comparison) = (figures(&row.ours), comparison(row).join(" | "));
            let (part, measure, unit) = (&measured.part, &row.measure, &row.unit);
            table += &format!("| {part} | {measure}, {unit} | {ours} | {comparison} |\n");
        }
    }
    table
}
