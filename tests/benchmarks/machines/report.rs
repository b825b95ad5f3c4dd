//! The figures, and the host that gave them.

use std::collections::BTreeSet;
use std::fmt;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

/// One contestant's figures.
#[derive(Serialize, Deserialize)]
pub struct Sample {
    pub name: String,
    pub median: f64,
    /// The figures in ascending order.
    pub values: Vec<f64>,
}

/// The target for the ratio of our median to the peer's.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
    /// The row only shows a limit, such as the host's own speed.
    None,
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    pub measure: String,
    pub unit: String,
    pub ours: Sample,
    pub peer: Option<(Sample, Target)>,
}

/// One run of one part.
#[derive(Serialize, Deserialize)]
pub struct Measured {
    pub part: String,
    processor: String,
    cores: usize,
    kernel: String,
    is_emulated: bool,
    pub rows: Vec<Row>,
}

/// The latest run of each part.
#[derive(Default, Serialize, Deserialize)]
pub struct Report {
    pub parts: Vec<Measured>,
}

/// Formats a number with three digits, or with its whole integer part if that is longer.
pub fn rounded(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0].iter().take_while(|limit| value < **limit).count();
    format!("{value:.decimals$}")
}

impl Sample {
    pub fn new(name: &str, values: impl IntoIterator<Item = f64>) -> Self {
        let mut values: Vec<f64> =
            values.into_iter().map(|value| (value * 1e3).round() / 1e3).collect();
        values.sort_by(f64::total_cmp);
        Self { name: name.into(), median: values[values.len() / 2], values }
    }

    /// The figure at `index` of each round.
    pub fn column(name: &str, rounds: &[impl AsRef<[f64]>], index: usize) -> Self {
        Self::new(name, rounds.iter().map(|figures| figures.as_ref()[index]))
    }
}

impl fmt::Display for Sample {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} {}", self.name, rounded(self.median))?;
        match self.values[..] {
            [least, .., most] => write!(formatter, " ({}-{})", rounded(least), rounded(most)),
            _ => Ok(()),
        }
    }
}

impl Row {
    pub fn new(measure: &str, unit: &str, ours: Sample, peer: Sample, target: Target) -> Self {
        Self { measure: measure.into(), unit: unit.into(), ours, peer: Some((peer, target)) }
    }

    /// The ratio of our median to the peer's, and its target.
    pub fn ratio(&self) -> Option<(f64, Target)> {
        self.peer.as_ref().map(|(peer, target)| (self.ours.median / peer.median, *target))
    }

    pub fn reaches_its_target(&self) -> bool {
        self.ratio().is_none_or(|(ratio, target)| match target {
            Target::AtMost(limit) => ratio <= limit,
            Target::AtLeast(limit) => ratio >= limit,
            Target::None => true,
        })
    }

    fn verdict(&self) -> String {
        let Some((ratio, target)) = self.ratio() else { return String::new() };
        let ratio = rounded(ratio);
        let (side, limit) = match target {
            Target::None => return format!("ratio {ratio}"),
            Target::AtMost(limit) => ("at most", limit),
            Target::AtLeast(limit) => ("at least", limit),
        };
        let outcome = if self.reaches_its_target() { "" } else { ": MISSED" };
        format!("ratio {ratio}, target {side} {limit}{outcome}")
    }
}

impl fmt::Display for Row {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}, {}: {}", self.measure, self.unit, self.ours)?;
        self.peer.iter().try_for_each(|(peer, _)| write!(formatter, "; {peer}; {}", self.verdict()))
    }
}

impl Measured {
    pub fn here(part: &str, rows: Vec<Row>, is_emulated: bool) -> Self {
        let read = |path: &str| fs::read_to_string(path).unwrap_or_default();
        let processors = read("/proc/cpuinfo");
        let model =
            processors.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
        Self {
            part: part.into(),
            processor: model.map_or(std::env::consts::ARCH, |(_, name)| name.trim()).into(),
            cores: processors.lines().filter(|line| line.starts_with("processor")).count(),
            kernel: read("/proc/sys/kernel/osrelease").trim().split('-').take(1).collect(),
            is_emulated,
            rows,
        }
    }

    fn host(&self) -> String {
        let guests = if self.is_emulated { "Guests emulated" } else { "Guests on KVM" };
        format!("{guests}, on {} cores of an {}.", self.cores, self.processor)
    }
}

impl Report {
    pub fn open(file: &Path) -> Result<Self> {
        if !file.exists() {
            return Ok(Self::default());
        }
        serde_json::from_slice(&fs::read(file)?)
            .with_context(|| format!("cannot read {}; remove it to begin anew", file.display()))
    }

    pub fn replace(&mut self, measured: Measured, order: &[&str]) {
        self.parts.retain(|earlier| earlier.part != measured.part);
        self.parts.push(measured);
        self.parts.sort_by_key(|run| order.iter().position(|name| *name == run.part));
    }

    pub fn caption(&self) -> String {
        let hosts: BTreeSet<String> = self.parts.iter().map(Measured::host).collect();
        Vec::from_iter(hosts).join(" ")
    }

    /// The report as JSON, with one line for each row.
    pub fn to_json(&self) -> Result<String> {
        let json = serde_json::to_string(self)?.replace("{\"part\"", "\n{\"part\"");
        Ok(json.replace("{\"measure\"", "\n{\"measure\"") + "\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_is_judged_by_its_medians() {
        let row = |target| {
            let ours = Sample::new("ours", [90.0, 1.0, 2.0]);
            Row::new("boot", "s", ours, Sample::new("peer", [8.0]), target)
        };
        assert_eq!(
            row(Target::AtMost(0.25)).to_string(),
            "boot, s: ours 2.00 (1.00-90.0); peer 8.00; ratio 0.250, target at most 0.25"
        );
        assert!(!row(Target::AtMost(0.2)).reaches_its_target());
        assert!(row(Target::AtLeast(1.0)).to_string().ends_with("MISSED"));
    }

    #[test]
    fn a_part_that_runs_again_replaces_only_its_own_rows() {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("bench.json");
        for (part, seconds) in [("block", 1.0), ("up", 2.0), ("block", 3.0)] {
            let [ours, peer] = ["Slipway", "QEMU"].map(|name| Sample::new(name, [seconds, 4.0]));
            let rows = vec![Row::new("Start", "s", ours, peer, Target::AtMost(seconds / 2.5))];
            let mut report = Report::open(&file).unwrap();
            report.replace(Measured::here(part, rows, true), &["up", "block"]);
            fs::write(&file, report.to_json().unwrap()).unwrap();
        }
        let table = crate::table::write(&Report::open(&file).unwrap());
        assert_eq!(
            table.lines().skip(2).collect::<Vec<_>>(),
            [
                "| up | Start, s | 4.00 (2.00–4.00) | QEMU: 4.00 (2.00–4.00) | **1.00, missed** | ≤ 0.8 |",
                "| block | Start, s | 4.00 (3.00–4.00) | QEMU: 4.00 (3.00–4.00) | 1.00 | ≤ 1.2 |",
            ]
        );
    }
}
