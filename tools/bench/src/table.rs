// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The rows as a table in reStructuredText.

use crate::{
    figure::{Figure, Target, Verdict, rounded},
    rows::Row,
};
use std::fmt::Write;

/// How far the farther quartile is from the median.
fn spread(Figure { low, median, high }: Figure) -> String {
    match (high - median).max(median - low) / median {
        share if share > 0.0 => format!(" ±{:.0}%", (100.0 * share).ceil()),
        _ => String::new(),
    }
}

fn cells(row: &Row) -> [String; 5] {
    let (ours, theirs, ratio) = (row.ours, row.theirs, row.ratio);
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
    [
        row.work.clone(),
        format!("{} {}{}", rounded(ours.median), row.unit, spread(ours)).replace(" 1/s", "/s"),
        format!(
            "{} {}{}",
            row.against,
            rounded(theirs.median),
            spread(theirs)
        ),
        format!(
            "{} ({}–{})",
            rounded(ratio.median),
            rounded(ratio.low),
            rounded(ratio.high)
        ),
        target + verdict,
    ]
}

pub(crate) fn text(rows: &[Row]) -> String {
    let heading = ["Work", "Ferry", "Against", "Ratio", "Target"].map(String::from);
    let mut lines: Vec<[String; 5]> = [heading]
        .into_iter()
        .chain(rows.iter().map(cells))
        .collect();
    let width = |column: usize| {
        lines
            .iter()
            .map(|line| line[column].chars().count())
            .max()
            .unwrap_or(0)
    };
    let widths: [usize; 5] = std::array::from_fn(width);
    for place in [lines.len(), 1, 0] {
        lines.insert(place, widths.map(|width| "=".repeat(width)));
    }
    lines.iter().fold(String::new(), |mut text, line| {
        let padded: Vec<String> = line
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}"))
            .collect();
        let _ = writeln!(text, "{}", padded.join(" ").trim_end());
        text
    })
}
