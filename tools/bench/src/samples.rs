// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Collects measurements by name.

use crate::figure::Figure;
use anyhow::{Context, Result, ensure};
use std::{
    collections::BTreeMap,
    process::{Command, Stdio},
};

/// How often each figure is measured.
pub(crate) const RUNS: usize = 5;

/// Takes a figure's name and one of its values.
pub(crate) type Add<'a> = &'a mut dyn FnMut(&str, f64);

pub(crate) struct Samples {
    words: Vec<String>,
    /// By the measurement's name, a slash and the figure's.
    pub(crate) values: BTreeMap<String, Vec<f64>>,
    pub(crate) failed: Vec<String>,
}

/// `ferry run` with `options`, running a part of the guests' script.
pub(crate) fn ferry(options: &str, part: &str) -> Command {
    let mut command = Command::new("build/ferry");
    command.args(["run", "--timeout", "900", "--share", "."]);
    command.args(options.split_whitespace());
    command.args([
        "--",
        "bash",
        "tools/bench/guest/bench.sh",
        part,
        &RUNS.to_string(),
    ]);
    command.stdin(Stdio::null()).stderr(Stdio::inherit());
    command
}

impl Samples {
    pub(crate) fn new(words: Vec<String>) -> Self {
        Self {
            words,
            values: BTreeMap::new(),
            failed: Vec::new(),
        }
    }

    pub(crate) fn on_host(&mut self, name: &str, measure: impl FnOnce(Add<'_>) -> Result<()>) {
        if !self.words.is_empty() && !self.words.iter().any(|word| name.contains(word)) {
            return;
        }
        eprintln!("bench: {name}");
        let result = measure(&mut |figure, value| {
            self.values
                .entry(format!("{name}/{figure}"))
                .or_default()
                .push(value)
        });
        // The other measurements are too long to lose.
        if let Err(why) = result {
            eprintln!("bench: cannot measure {name}: {why:#}");
            self.failed.push(name.into());
        }
    }

    pub(crate) fn in_guests(&mut self, name: &str, options: &str, part: &str) {
        self.on_host(name, |add| {
            let output = ferry(options, part).output()?;
            ensure!(
                output.status.success(),
                "the guests ended with {}",
                output.status
            );
            String::from_utf8_lossy(&output.stdout)
                .lines()
                .try_for_each(|line| take(line, add))
        });
    }

    pub(crate) fn figure(&self, name: &str) -> Option<Figure> {
        Figure::of(self.values.get(name)?)
    }
}

/// The script prints lines of a figure's name and a value.
pub(crate) fn take(line: &str, add: Add<'_>) -> Result<()> {
    let parsed = line
        .split_once(' ')
        .and_then(|(name, value)| Some((name, value.parse().ok()?)));
    parsed
        .map(|(name, value)| add(name, value))
        .with_context(|| format!("'{line}' is no figure"))
}
