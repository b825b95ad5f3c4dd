//! The report as SVG: for each row that has a target, a bar of how many times better ours is.

use crate::report::{Report, Row, Target, rounded};

const WIDTH: usize = 860;
const LABELS_END: f64 = 400.0;
/// Where ours and the peer's are equal.
const LEVEL_AT: f64 = 510.0;
const PIXELS_OF_A_DOUBLING: f64 = 60.0;
/// The ends of the scale.
const FACTORS: [f64; 2] = [0.33, 32.0];
const TOP: usize = 70;
const ROW_HEIGHT: usize = 20;

fn text(x: f64, y: usize, anchor: &str, words: &str) -> String {
    let words = words.replace('&', "&amp;").replace('<', "&lt;");
    format!("<text x='{x:.0}' y='{y}' text-anchor='{anchor}'>{words}</text>\n")
}

fn place(factor: f64) -> f64 {
    LEVEL_AT + factor.clamp(FACTORS[0], FACTORS[1]).log2() * PIXELS_OF_A_DOUBLING
}

/// How many times better ours is, and how many times it should be.
fn factors(row: &Row) -> Option<[f64; 2]> {
    let (ratio, target) = row.ratio()?;
    match target {
        Target::AtLeast(limit) => Some([ratio, limit]),
        Target::AtMost(limit) => Some([ratio, limit].map(f64::recip)),
        Target::None => None,
    }
}

fn bar(row: &Row, y: usize) -> Option<String> {
    let [factor, target] = factors(row)?;
    let end = place(factor);
    let goal = place(target);
    let colour = if row.reaches_its_target() { "#4a9fd8" } else { "#e8a33d" };
    let label = format!("{} ({})", row.measure, row.peer.as_ref()?.0.name);
    let parts = [
        text(LABELS_END, y + 11, "end", &label),
        format!("<path d='M{LEVEL_AT} {y}H{end:.1}v14H{LEVEL_AT}' fill='{colour}'/>"),
        format!("<path d='M{goal:.1} {y}v14' stroke='#222' stroke-width='2'/>"),
        text(end.max(goal).max(LEVEL_AT) + 6.0, y + 11, "start", &format!("{}×", rounded(factor))),
    ];
    Some(parts.concat())
}

pub fn draw(report: &Report) -> String {
    let key = "How many times better Slipway's median is than that of the peer in brackets. \
               A black mark is the target, and an orange bar misses it.";
    let mut body = text(10.0, 20, "start", key) + &text(10.0, 38, "start", &report.caption());
    let mut y = TOP;
    for row in report.parts.iter().flat_map(|part| &part.rows) {
        if let Some(bar) = bar(row, y) {
            body += &bar;
            y += ROW_HEIGHT;
        }
    }
    body += &text(LEVEL_AT, TOP - 8, "middle", "equal");
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{}' font-family='sans-serif' \
         font-size='11' fill='#222'>\n<rect width='100%' height='100%' fill='white'/>\n{body}\
         <path d='M{LEVEL_AT} {}V{y}' stroke='#888'/></svg>\n",
        y + 8,
        TOP - 4
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::Sample;

    #[test]
    fn a_shorter_time_and_a_higher_rate_are_both_better() {
        let of = |target| {
            let [ours, peer] = [2.0, 8.0].map(|value| Sample::new("", [value]));
            factors(&Row::new("", "", ours, peer, target))
        };
        assert_eq!(of(Target::AtMost(0.5)), Some([4.0, 2.0]));
        assert_eq!(of(Target::AtLeast(1.2)), Some([0.25, 1.2]));
        assert_eq!(of(Target::None), None);
    }
}
