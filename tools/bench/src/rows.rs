// SPDX-License-Identifier: GPL-2.0

//! The comparisons, and their targets.

use crate::{MODES, samples::Samples};
use serde::Serialize;
use std::fmt::Write;

/// What a ratio of our figure to the other should be.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Target {
    AtMost(f64),
    Below(f64),
    AtLeast(f64),
    /// It is only reported.
    None,
}

#[derive(Serialize)]
pub(crate) struct Row {
    pub(crate) work: String,
    unit: &'static str,
    ours: f64,
    against: String,
    theirs: f64,
    pub(crate) ratio: f64,
    pub(crate) target: Target,
    pub(crate) met: Option<bool>,
}

/// A figure, and what to call it.
type Figure = Option<(f64, String)>;

struct Rows<'a> {
    samples: &'a Samples,
    rows: Vec<Row>,
}

impl Rows<'_> {
    fn figure(&self, name: &str, label: &str) -> Figure {
        Some((self.samples.median(name)?, label.into()))
    }

    /// The best of several, each named by `pattern` with its word in place of `*`.
    fn best(&self, pattern: &str, words: [&str; 2], target: Target) -> Figure {
        let figures =
            words.into_iter().filter_map(|word| self.figure(&pattern.replace('*', word), word));
        match target {
            Target::AtLeast(_) => figures.max_by(|one, other| one.0.total_cmp(&other.0)),
            _ => figures.min_by(|one, other| one.0.total_cmp(&other.0)),
        }
    }

    /// Adds a row, unless one of its figures has not been measured.
    fn add(
        &mut self,
        work: &str,
        unit: &'static str,
        ours: Figure,
        theirs: Figure,
        target: Target,
    ) {
        let Some(((ours, mode), (theirs, against))) = ours.zip(theirs) else { return };
        let ratio = ours / theirs;
        let met = match target {
            Target::AtMost(limit) => Some(ratio <= limit),
            Target::Below(limit) => Some(ratio < limit),
            Target::AtLeast(limit) => Some(ratio >= limit),
            Target::None => None,
        };
        let work = if mode.is_empty() { work.into() } else { format!("{work} ({mode})") };
        self.rows.push(Row { work, unit, ours, against, theirs, ratio, target, met });
    }

    fn pair(
        &mut self,
        work: &str,
        unit: &'static str,
        [ours, theirs, label]: [&str; 3],
        target: Target,
    ) {
        self.add(work, unit, self.figure(ours, ""), self.figure(theirs, label), target);
    }

    fn control(&mut self) {
        let mut compare = |work: &str, unit, figure: &str, limit| {
            let [ours, theirs] =
                ["ferry", "efa"].map(|driver| format!("control/{driver}/{figure}"));
            self.pair(work, unit, [&ours, &theirs, "C efa"], Target::AtMost(limit));
        };
        let kinds = [
            ("pd", "PD"),
            ("cq", "CQ"),
            ("qp", "QP"),
            ("ah", "AH"),
            ("context", "context"),
            ("mr4k", "4 KiB MR"),
            ("mr2m", "2 MiB MR"),
            ("mr1g", "1 GiB MR"),
        ];
        for (threads, words) in [(1, ""), (8, ", 8 threads")] {
            for (figure, kind) in kinds {
                let limit = if (figure, threads) == ("mr1g", 1) { 0.8 } else { 1.0 };
                compare(
                    &format!("Make and destroy: {kind}{words}"),
                    "µs",
                    &format!("{figure}/{threads}"),
                    limit,
                );
            }
        }
        compare("Kernel memory for a QP", "B", "qp_bytes", 1.0);
        compare("Kernel memory for an MR", "B", "mr_bytes", 1.0);
    }

    fn transfers(&mut self, device: &str, transport: &str) {
        for (work, unit, figure, target) in [
            ("64 B send latency", "µs", "latency", Target::AtMost(1.0 / 3.0)),
            ("64 B send latency, p99", "µs", "p99", Target::None),
            ("64 B write rate", "1/s", "rate", Target::AtLeast(20.0)),
            ("1 MiB write bandwidth", "MiB/s", "write", Target::AtLeast(0.5)),
            ("1 MiB read bandwidth", "MiB/s", "read", Target::AtLeast(0.5)),
        ] {
            let theirs = match unit {
                "MiB/s" => self.figure("transfer/memcpy/bandwidth", "memcpy"),
                _ => self.best(&format!("transfer/*/{figure}"), ["rxe", "siw"], target),
            };
            let ours = self.best(&format!("transfer/{device}/*/{figure}"), MODES, target);
            self.add(&format!("{transport} {work}"), unit, ours, theirs, target);
        }
    }

    fn scale(&mut self, device: &str) {
        for (work, unit, figure) in [
            ("a QP among 4000", "µs", "qp"),
            ("an MR among 20,000", "µs", "mr"),
            ("a MiB of a 250 MiB MR", "µs", "size"),
        ] {
            let [many, few] =
                ["many", "few"].map(|count| format!("scale/{device}/{figure}/{count}"));
            self.pair(
                &format!("{device}: {work}"),
                unit,
                [&many, &few, "a tenth"],
                Target::AtMost(1.3),
            );
        }
        let [many, few] = ["many", "none"].map(|count| format!("crowd/{device}/{count}"));
        let work = format!("{device}: 64 B write rate beside 2000 idle QPs");
        self.pair(&work, "1/s", [&many, &few, "alone"], Target::AtLeast(1.0 / 1.3));
        for (what, unit, figure, limit) in
            [("CPU", "%", "cpu", 2.0), ("memory", "MiB", "memory", 50.0)]
        {
            let worst =
                self.best(&format!("idle/{device}/*/{figure}"), MODES, Target::AtLeast(0.0));
            self.add(
                &format!("{device}: idle {what}"),
                unit,
                worst,
                Some((limit, "limit".into())),
                Target::Below(1.0),
            );
        }
    }
}

pub(crate) fn all(samples: &Samples) -> Vec<Row> {
    let mut rows = Rows { samples, rows: Vec::new() };
    rows.control();
    rows.transfers("efa", "SRD");
    rows.transfers("roce", "RC");
    for verb in ["write", "read"] {
        let [ours, theirs] = ["roce", "rxe"].map(|device| format!("packets/{device}/{verb}"));
        let work = format!("RC 1 MiB {verb} bandwidth over packets");
        rows.pair(&work, "MiB/s", [&ours, &theirs, "rxe"], Target::AtLeast(10.0));
    }
    rows.pair(
        "NVMe-oF 4 KiB reads at depth 32",
        "1/s",
        ["nvme/roce/reads", "nvme/rxe/reads", "rxe"],
        Target::AtLeast(2.0),
    );
    for verb in ["post", "poll"] {
        let [direct, plain] = ["direct", "plain"].map(|way| format!("provider/{verb}/{way}"));
        rows.pair(
            &format!("Instructions for a ferrydv {verb}"),
            "",
            [&direct, &plain, "ibv"],
            Target::Below(1.0),
        );
    }
    rows.pair(
        "256 MiB, first touch by implicit ODP",
        "ms",
        ["provider/odp", "provider/pinned", "pinned"],
        Target::AtMost(3.0),
    );
    rows.scale("efa");
    rows.scale("roce");
    rows.rows
}

/// Three digits, or all that stand before the point.
pub(crate) fn rounded(value: f64) -> String {
    format!("{value:.*}", [100.0, 10.0].iter().filter(|&&step| value.abs() < step).count())
}

/// A table in reStructuredText.
pub(crate) fn table(rows: &[Row]) -> String {
    let heading = ["Work", "Ferry", "Against", "Ratio", "Target"].map(String::from);
    let cells = rows.iter().map(|row| {
        let target = match row.target {
            Target::AtMost(limit) => format!("≤ {}", rounded(limit)),
            Target::Below(limit) => format!("< {}", rounded(limit)),
            Target::AtLeast(limit) => format!("≥ {}", rounded(limit)),
            Target::None => "none".into(),
        };
        [
            row.work.clone(),
            format!("{} {}", rounded(row.ours), row.unit).replace(" 1/s", "/s"),
            format!("{} {}", row.against, rounded(row.theirs)),
            rounded(row.ratio),
            if row.met == Some(false) { target + ", missed" } else { target },
        ]
    });
    let mut lines: Vec<[String; 5]> = [heading].into_iter().chain(cells).collect();
    let width =
        |column: usize| lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; 5] = std::array::from_fn(width);
    for place in [lines.len(), 1, 0] {
        lines.insert(place, widths.map(|width| "=".repeat(width)));
    }
    lines.iter().fold(String::new(), |mut text, line| {
        let padded: Vec<String> =
            line.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        let _ = writeln!(text, "{}", padded.join(" ").trim_end());
        text
    })
}
