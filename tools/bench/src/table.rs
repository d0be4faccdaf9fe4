// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Formats the results as a simple table of reStructuredText, as the manual shows them.
//!
//! Each row compares a *figure* of Ferry's, a measured quantity such as a latency, with a
//! reference. The verdict "level" means that the samples vary too much to tell whether the target
//! is met.

use crate::{
    figure::{Figure, Target, Verdict, rounded},
    row::Row,
};

const HEADINGS: [&str; 5] = ["Work", "Ferry", "Against", "Ratio", "Target"];

/// The text of each column in one line.
type Cells = [String; HEADINGS.len()];

/// Formats the distance from the median to the farther quartile as ` ±N%`, unless that is zero.
fn spread(figure: Figure) -> String {
    let distance = f64::max(figure.high - figure.median, figure.median - figure.low);
    let fraction = distance / figure.median;
    if fraction > 0.0 {
        format!(" ±{:.0}%", (100.0 * fraction).ceil())
    } else {
        String::new()
    }
}

fn target_cell(row: &Row) -> String {
    let target = match row.target {
        Target::AtMost(limit) => format!("≤ {limit}"),
        Target::Below(limit) => format!("< {limit}"),
        Target::AtLeast(limit) => format!("≥ {limit}"),
        Target::None => "none".into(),
    };
    let verdict = match row.verdict {
        Some(Verdict::Met) => ", met",
        Some(Verdict::Level) => ", level",
        Some(Verdict::Missed) => ", missed",
        None => "",
    };
    target + verdict
}

fn cells(row: &Row) -> Cells {
    // A rate reads as "5/s", and not as "5 1/s".
    let unit = match row.unit {
        "1/s" => "/s".into(),
        unit => format!(" {unit}"),
    };
    let ours = format!("{}{unit}{}", rounded(row.ours.median), spread(row.ours));
    let theirs = format!(
        "{} {}{}",
        row.against,
        rounded(row.theirs.median),
        spread(row.theirs)
    );
    let ratio = format!(
        "{} ({}–{})",
        rounded(row.ratio.median),
        rounded(row.ratio.low),
        rounded(row.ratio.high)
    );
    [row.work.clone(), ours, theirs, ratio, target_cell(row)]
}

/// Joins `cells` into a line in which each is padded to the width of its column.
fn format_line(cells: &Cells, widths: &[usize]) -> String {
    let padded: Vec<String> = cells
        .iter()
        .zip(widths)
        .map(|(cell, &width)| format!("{cell:width$}"))
        .collect();
    format!("{}\n", padded.join(" ").trim_end())
}

/// Returns the text of the table of `rows`.
pub(crate) fn render(rows: &[Row]) -> String {
    let headings = HEADINGS.map(String::from);
    let body: Vec<Cells> = rows.iter().map(cells).collect();
    let mut widths = HEADINGS.map(str::len);
    for cells in &body {
        for (width, cell) in widths.iter_mut().zip(cells) {
            *width = usize::max(*width, cell.chars().count());
        }
    }
    let rule = widths.map(|width| "=".repeat(width));

    let mut lines = vec![&rule, &headings, &rule];
    lines.extend(&body);
    lines.push(&rule);
    lines
        .into_iter()
        .map(|cells| format_line(cells, &widths))
        .collect()
}
