// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Draws the results as SVG, on a logarithmic scale. Each ratio is a bar, with a line for its range
//! and a triangle at its target.
//!
//! A ratio is one of Ferry's figures, such as a latency, divided by the same figure of a reference.
//! A ratio is *level* with its target if its range includes the target.

use crate::{
    figure::{Target, Verdict, rounded},
    row::Row,
};

// The sizes and positions in this group of constants are in pixels.
const WIDTH: usize = 930;
const ROW_HEIGHT: usize = 18;
/// The top of the first row. The caption and the scale are above it.
const ROWS_TOP: usize = 50;
const LABELS_LEFT: usize = 10;
const RATIOS_RIGHT: usize = 370;
const X_OF_RATIO_ONE: f64 = 580.0;
/// The width of a factor of ten.
const DECADE_WIDTH: f64 = 100.0;

const MIN_RATIO: f64 = 0.01;
const MAX_RATIO: f64 = 1000.0;
const GRID_RATIOS: [f64; 6] = [MIN_RATIO, 0.1, 1.0, 10.0, 100.0, MAX_RATIO];

const ORANGE: &str = "#e69f00";
const GREY: &str = "#aaa";
const BLUE: &str = "#56a0d3";
const CAPTION: &str = "Ferry's figure divided by the other. A triangle is the target, and points to \
    its good side; orange bars miss it, and grey ones are level with it.";

/// Returns the horizontal position of `ratio`. A ratio beyond the scale is drawn at its end.
fn x_of(ratio: f64) -> f64 {
    X_OF_RATIO_ONE + DECADE_WIDTH * ratio.clamp(MIN_RATIO, MAX_RATIO).log10()
}

/// Returns the elements of a labelled vertical line at `ratio`, which reaches down to `bottom`.
fn grid_line(ratio: f64, bottom: usize) -> [String; 2] {
    let x = x_of(ratio);
    // The label stands 6 pixels above the first row.
    let baseline = ROWS_TOP - 6;
    [
        format!("<path d='M{x} {ROWS_TOP}V{bottom}' stroke='#ccc'/>"),
        format!("<text x='{x}' y='{baseline}' text-anchor='middle'>{ratio}</text>"),
    ]
}

/// Returns a triangle at `target` that points to its good side, centred on the height `middle`.
fn target_marker(target: Target, middle: usize) -> Option<String> {
    // The triangle is 10 pixels high, and its tip is 6 pixels to the left or the right.
    let (limit, tip_offset) = match target {
        Target::AtMost(limit) | Target::Below(limit) => (limit, -6),
        Target::AtLeast(limit) => (limit, 6),
        Target::None => return None,
    };
    let x = x_of(limit);
    let top = middle - 5;
    Some(format!("<path d='M{x:.1} {top}v10l{tip_offset} -5z'/>"))
}

/// Returns the elements of `row`, whose upper edge is at `top`.
fn row_elements(row: &Row, top: usize) -> Vec<String> {
    let middle = top + ROW_HEIGHT / 2;
    // This centres the 12-pixel text on the row.
    let baseline = middle + 4;
    let label = format!("{}; {}", row.work, row.against);
    let ratio = rounded(row.ratio.median);
    let x_low = x_of(row.ratio.low);
    let x_median = x_of(row.ratio.median);
    let x_high = x_of(row.ratio.high);
    let colour = match row.verdict {
        Some(Verdict::Missed) => ORANGE,
        Some(Verdict::Level) => GREY,
        Some(Verdict::Met) | None => BLUE,
    };

    let bar = format!("M{X_OF_RATIO_ONE} {middle}H{x_median:.1}");
    let mut elements = vec![
        format!("<text x='{LABELS_LEFT}' y='{baseline}'>{label}</text>"),
        format!("<text x='{RATIOS_RIGHT}' y='{baseline}' text-anchor='end'>{ratio}</text>"),
        format!("<path d='{bar}' stroke='{colour}' stroke-width='12'/>"),
        format!("<path d='M{x_low:.1} {middle}H{x_high:.1}' stroke='black'/>"),
    ];
    elements.extend(target_marker(row.target, middle));
    elements
}

/// Returns the text of an SVG file that shows `rows`.
pub(crate) fn render(rows: &[Row]) -> String {
    let rows_bottom = ROWS_TOP + ROW_HEIGHT * rows.len();
    let height = rows_bottom + ROW_HEIGHT;
    let mut elements = vec![
        // The file is copied into the manual, where every file has this line.
        "<!-- SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause -->".into(),
        format!(
            "<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{height}' \
             font-family='sans-serif' font-size='12'>"
        ),
        "<rect width='100%' height='100%' fill='white'/>".into(),
        format!("<text x='{LABELS_LEFT}' y='{ROW_HEIGHT}'>{CAPTION}</text>"),
    ];
    for ratio in GRID_RATIOS {
        elements.extend(grid_line(ratio, rows_bottom));
    }
    for (index, row) in rows.iter().enumerate() {
        elements.extend(row_elements(row, ROWS_TOP + ROW_HEIGHT * index));
    }
    elements.push("</svg>\n".into());
    elements.join("\n")
}
