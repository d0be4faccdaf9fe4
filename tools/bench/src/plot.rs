// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A bar for each ratio, on a logarithmic scale, with a line for its range and a mark at its target.

use crate::{
    figure::{Target, Verdict, rounded},
    rows::Row,
};
use std::fmt::Write;

const LINE: usize = 18;
const TOP: usize = 50;
/// Where a ratio of 1 is, and how wide a factor of 10.
const ONE: f64 = 580.0;
const DECADE: f64 = 100.0;

fn place(ratio: f64) -> f64 {
    ONE + DECADE * ratio.clamp(0.01, 1000.0).log10()
}

pub(crate) fn svg(rows: &[Row]) -> String {
    let bottom = TOP + LINE * rows.len();
    let mut text = format!(
        "<!-- SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause -->\n\
         <svg xmlns='http://www.w3.org/2000/svg' width='930' height='{}' font-family='sans-serif' font-size='12'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='10' y='18'>Ferry's figure divided by the other. A triangle is the target, and points to its good side; \
         orange bars miss it, and grey ones are level with it.</text>\n",
        bottom + LINE
    );
    for ratio in [0.01, 0.1, 1.0, 10.0, 100.0, 1000.0] {
        let x = place(ratio);
        let _ = writeln!(text, "<path d='M{x} {TOP}V{bottom}' stroke='#ccc'/>");
        let _ = writeln!(
            text,
            "<text x='{x}' y='{}' text-anchor='middle'>{ratio}</text>",
            TOP - 6
        );
    }
    for (row, y) in rows.iter().zip((TOP..).step_by(LINE)) {
        let [low, x, high] = [row.ratio.low, row.ratio.median, row.ratio.high].map(place);
        let work = format!("{}; {}", row.work, row.against);
        let colour = match row.verdict {
            Some(Verdict::Missed) => "#e69f00",
            Some(Verdict::Level) => "#aaa",
            _ => "#56a0d3",
        };
        let _ = writeln!(text, "<text x='10' y='{}'>{work}</text>", y + 13);
        let _ = writeln!(
            text,
            "<text x='370' y='{}' text-anchor='end'>{}</text>",
            y + 13,
            rounded(row.ratio.median)
        );
        let _ = writeln!(
            text,
            "<path d='M{ONE} {}H{x:.1}' stroke='{colour}' stroke-width='12'/>",
            y + 9
        );
        let _ = writeln!(
            text,
            "<path d='M{low:.1} {}H{high:.1}' stroke='black'/>",
            y + 9
        );
        let (limit, point) = match row.target {
            Target::AtMost(limit) | Target::Below(limit) => (limit, -6),
            Target::AtLeast(limit) => (limit, 6),
            Target::None => continue,
        };
        let _ = writeln!(
            text,
            "<path d='M{:.1} {}v10l{point} -5z'/>",
            place(limit),
            y + 4
        );
    }
    text + "</svg>\n"
}
