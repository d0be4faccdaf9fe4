// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Collects the samples of all measurements.
//!
//! A *measurement*, such as `transfer/efa/auto`, is one experiment. It yields several *figures*, or
//! measured quantities, such as `latency`, and takes several *samples* of each.

use crate::figure::Figure;
use anyhow::Result;
use std::collections::BTreeMap;

/// How many samples of each figure a measurement usually takes.
pub(crate) const RUNS: usize = 5;

/// The samples of each figure, by the figure's full name: `MEASUREMENT/FIGURE`.
type Values = BTreeMap<String, Vec<f64>>;

/// Takes the samples of the measurement that is running.
pub(crate) struct Recorder<'a> {
    measurement: &'a str,
    values: &'a mut Values,
}

impl Recorder<'_> {
    /// Adds one sample of `figure`.
    pub(crate) fn record(&mut self, figure: &str, sample: f64) {
        let full_name = format!("{}/{figure}", self.measurement);
        self.values.entry(full_name).or_default().push(sample);
    }
}

/// The results of the measurements that the user has selected.
pub(crate) struct Samples {
    /// A measurement is taken if its name contains one of these, or if there are none.
    filters: Vec<String>,
    pub(crate) values: Values,
    /// The names of the measurements that have failed.
    pub(crate) failed: Vec<String>,
}

impl Samples {
    pub(crate) fn new(filters: Vec<String>) -> Self {
        Self {
            filters,
            values: Values::new(),
            failed: Vec::new(),
        }
    }

    fn is_selected(&self, measurement: &str) -> bool {
        let matches = |filter: &String| measurement.contains(filter);
        self.filters.is_empty() || self.filters.iter().any(matches)
    }

    /// Calls `run` to take `measurement`, if the user has selected it.
    ///
    /// A failure is only noted, because the other measurements take too long to be lost with it.
    pub(crate) fn measure(
        &mut self,
        measurement: &str,
        run: impl FnOnce(&mut Recorder<'_>) -> Result<()>,
    ) {
        if !self.is_selected(measurement) {
            return;
        }
        eprintln!("bench: {measurement}");
        let mut recorder = Recorder {
            measurement,
            values: &mut self.values,
        };
        if let Err(error) = run(&mut recorder) {
            eprintln!("bench: cannot measure {measurement}: {error:#}");
            self.failed.push(measurement.into());
        }
    }

    /// Returns the figure with the full name `MEASUREMENT/FIGURE`, if it has any samples.
    pub(crate) fn figure(&self, full_name: &str) -> Option<Figure> {
        Figure::of(self.values.get(full_name)?)
    }
}
