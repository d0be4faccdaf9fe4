// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A figure with its spread, and how that stands to a target.

use serde::Serialize;

/// The median of some samples, between their quartiles.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(crate) struct Figure {
    pub(crate) low: f64,
    pub(crate) median: f64,
    pub(crate) high: f64,
}

impl Figure {
    pub(crate) fn of(samples: &[f64]) -> Option<Self> {
        let mut sorted = samples.to_vec();
        sorted.sort_by(f64::total_cmp);
        let (last, quarter) = (sorted.len().checked_sub(1)?, sorted.len() / 4);
        let median = (sorted[last / 2] + sorted[last.div_ceil(2)]) / 2.0;
        Some(Self {
            low: sorted[quarter],
            median,
            high: sorted[last - quarter],
        })
    }

    pub(crate) fn exactly(value: f64) -> Self {
        Self {
            low: value,
            median: value,
            high: value,
        }
    }

    /// Its range holds every ratio of the two ranges.
    pub(crate) fn over(self, other: Self) -> Self {
        Self {
            low: self.low / other.high,
            median: self.median / other.median,
            high: self.high / other.low,
        }
    }
}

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

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Verdict {
    Met,
    /// The ratio's range includes the target.
    Level,
    Missed,
}

impl Target {
    pub(crate) fn judge(self, ratio: Figure) -> Option<Verdict> {
        let (limit, is_low_good) = match self {
            Self::AtMost(limit) | Self::Below(limit) => (limit, true),
            Self::AtLeast(limit) => (limit, false),
            Self::None => return None,
        };
        Some(match (ratio.low..=ratio.high).contains(&limit) {
            true => Verdict::Level,
            false if (ratio.median < limit) == is_low_good => Verdict::Met,
            false => Verdict::Missed,
        })
    }
}

/// Three digits, or all that stand before the point.
pub(crate) fn rounded(value: f64) -> String {
    let digits = [100.0, 10.0, 0.1]
        .iter()
        .filter(|&&step| value.abs() < step)
        .count();
    format!("{value:.digits$}")
}

#[cfg(test)]
mod tests {
    use super::{Target::*, Verdict::*, *};

    #[test]
    fn a_figure_leaves_out_a_quarter_at_each_end() {
        let figure = Figure::of(&[9.0, 1.0, 4.0, 2.0, 3.0]);
        assert_eq!(
            figure,
            Some(Figure {
                low: 2.0,
                median: 3.0,
                high: 4.0
            })
        );
        assert_eq!(
            Figure::of(&[2.0, 1.0]),
            Some(Figure {
                low: 1.0,
                median: 1.5,
                high: 2.0
            })
        );
        assert!(Figure::of(&[]).is_none());
    }

    #[test]
    fn a_good_median_is_only_level_while_the_range_includes_the_target() {
        let ratio = Figure {
            low: 6.0,
            median: 7.0,
            high: 8.0,
        }
        .over(Figure {
            low: 8.0,
            median: 10.0,
            high: 12.0,
        });
        assert_eq!(
            ratio,
            Figure {
                low: 0.5,
                median: 0.7,
                high: 1.0
            }
        );
        let targets = [
            AtMost(1.1),
            AtMost(1.0),
            AtMost(0.4),
            AtLeast(0.4),
            AtLeast(0.6),
            AtLeast(1.1),
        ];
        let verdicts = [Met, Level, Missed, Met, Level, Missed];
        assert_eq!(
            targets.map(|target| target.judge(ratio)),
            verdicts.map(Some)
        );
    }
}
