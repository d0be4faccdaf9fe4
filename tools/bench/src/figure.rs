// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A *figure*, which is a measured quantity such as a latency, with the spread of its samples. Also
//! the verdict on a ratio of two figures.

use serde::Serialize;

/// The median and the quartiles of some samples.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(crate) struct Figure {
    /// The lower quartile.
    pub(crate) low: f64,
    pub(crate) median: f64,
    /// The upper quartile.
    pub(crate) high: f64,
}

impl Figure {
    /// Summarizes `samples`, or returns `None` if there are none.
    pub(crate) fn of(samples: &[f64]) -> Option<Self> {
        let mut sorted = samples.to_vec();
        sorted.sort_by(f64::total_cmp);
        let last = sorted.len().checked_sub(1)?;
        let quarter = sorted.len() / 4;
        Some(Self {
            low: sorted[quarter],
            // With an odd number of samples, both indexes are that of the middle one.
            median: (sorted[last / 2] + sorted[last.div_ceil(2)]) / 2.0,
            high: sorted[last - quarter],
        })
    }

    /// Returns a figure with no spread, such as a fixed limit.
    pub(crate) fn exactly(value: f64) -> Self {
        Self {
            low: value,
            median: value,
            high: value,
        }
    }

    /// Returns the ratio of two figures. Its range covers every ratio of values in their two
    /// ranges.
    pub(crate) fn divided_by(self, divisor: Self) -> Self {
        Self {
            low: self.low / divisor.high,
            median: self.median / divisor.median,
            high: self.high / divisor.low,
        }
    }
}

/// The goal for the ratio of Ferry's figure to a reference.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Target {
    AtMost(f64),
    Below(f64),
    AtLeast(f64),
    /// The ratio is only reported.
    None,
}

/// Whether a ratio meets its [`Target`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Verdict {
    Met,
    /// The ratio's range includes the target, so the samples cannot decide.
    Level,
    Missed,
}

impl Target {
    /// Returns the verdict on `ratio`, or `None` if there is no target.
    pub(crate) fn judge(self, ratio: Figure) -> Option<Verdict> {
        let (limit, is_median_good) = match self {
            Self::AtMost(limit) | Self::Below(limit) => (limit, ratio.median < limit),
            Self::AtLeast(limit) => (limit, ratio.median >= limit),
            Self::None => return None,
        };
        if (ratio.low..=ratio.high).contains(&limit) {
            Some(Verdict::Level)
        } else if is_median_good {
            Some(Verdict::Met)
        } else {
            Some(Verdict::Missed)
        }
    }
}

/// Formats `value` with about three significant digits, and never rounds its integer part away.
pub(crate) fn rounded(value: f64) -> String {
    let decimals = match value.abs() {
        ..0.1 => 3,
        ..10.0 => 2,
        ..100.0 => 1,
        _ => 0,
    };
    format!("{value:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the figure with this lower quartile, median and upper quartile.
    fn figure(low: f64, median: f64, high: f64) -> Figure {
        Figure { low, median, high }
    }

    #[test]
    fn a_figure_leaves_out_a_quarter_of_the_samples_at_each_end() {
        let of_five = Figure::of(&[9.0, 1.0, 4.0, 2.0, 3.0]);
        assert_eq!(of_five, Some(figure(2.0, 3.0, 4.0)));
        assert_eq!(Figure::of(&[2.0, 1.0]), Some(figure(1.0, 1.5, 2.0)));
        assert!(Figure::of(&[]).is_none());
    }

    #[test]
    fn a_good_median_is_only_level_while_the_range_includes_the_target() {
        // The ratio's range is from 6 / 12 to 8 / 8, and its median is 7 / 10.
        let ratio = figure(6.0, 7.0, 8.0).divided_by(figure(8.0, 10.0, 12.0));
        assert_eq!(ratio, figure(0.5, 0.7, 1.0));
        for (target, verdict) in [
            (Target::AtMost(1.1), Verdict::Met),
            (Target::AtMost(1.0), Verdict::Level),
            (Target::AtMost(0.4), Verdict::Missed),
            (Target::AtLeast(0.4), Verdict::Met),
            (Target::AtLeast(0.6), Verdict::Level),
            (Target::AtLeast(1.1), Verdict::Missed),
        ] {
            assert_eq!(target.judge(ratio), Some(verdict));
        }
    }
}
