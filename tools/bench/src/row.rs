// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! One row of the results: a figure of Ferry's, the reference that it is compared with, and the
//! verdict.
//!
//! A *figure* is a quantity that is measured, such as a latency. The verdict tells whether the
//! ratio of the two figures meets its target.

use crate::figure::{Figure, Target, Verdict};
use serde::{Serialize, Serializer};

/// The figure that one of Ferry's is divided by.
pub(crate) struct Reference {
    /// The name in the table's column "Against".
    pub(crate) label: String,
    pub(crate) figure: Figure,
}

/// A row of the table. Its fields are also the keys of a row in `results.json`.
#[derive(Serialize)]
pub(crate) struct Row {
    /// A description of what was measured.
    pub(crate) work: String,
    pub(crate) unit: &'static str,
    /// Ferry's figure.
    #[serde(serialize_with = "serialize_median")]
    pub(crate) ours: Figure,
    /// The reference's label.
    pub(crate) against: String,
    /// The reference's figure.
    #[serde(serialize_with = "serialize_median")]
    pub(crate) theirs: Figure,
    /// `ours` divided by `theirs`.
    #[serde(serialize_with = "serialize_median")]
    pub(crate) ratio: Figure,
    pub(crate) target: Target,
    /// `None` if the row has no target.
    pub(crate) verdict: Option<Verdict>,
    /// Whether the verdict is [`Verdict::Met`], for a script that needs only that.
    met: Option<bool>,
    /// `ours`, `theirs` and `ratio` again, with their quartiles.
    ranges: [Figure; 3],
}

fn serialize_median<S: Serializer>(figure: &Figure, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(figure.median)
}

impl Row {
    /// Compares `ours` with `reference`, and judges their ratio by `target`.
    pub(crate) fn new(
        work: &str,
        unit: &'static str,
        ours: Figure,
        reference: Reference,
        target: Target,
    ) -> Self {
        let ratio = ours.divided_by(reference.figure);
        let verdict = target.judge(ratio);
        Self {
            work: work.into(),
            unit,
            ours,
            against: reference.label,
            theirs: reference.figure,
            ratio,
            target,
            verdict,
            met: verdict.map(|verdict| verdict == Verdict::Met),
            ranges: [ours, reference.figure, ratio],
        }
    }
}
