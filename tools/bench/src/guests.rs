// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Runs a part of `tools/bench/guest/bench.sh` in guests, and reads the samples that it prints.
//!
//! A *part* is one function of that script. Each sample belongs to a *figure*, a measured quantity
//! such as a latency.

use crate::samples::{RUNS, Recorder};
use anyhow::{Context, Result, ensure};
use std::process::{Command, Stdio};

const SCRIPT: &str = "tools/bench/guest/bench.sh";

/// Returns a `ferry run` with `options`, whose guests run the script's function `part_PART`.
pub(crate) fn command(options: &str, part: &str) -> Command {
    let mut command = Command::new("build/ferry");
    // `--share .` mounts the checkout in the guests. The timeout is in seconds.
    command.args(["run", "--timeout", "900", "--share", "."]);
    command.args(options.split_whitespace());
    command.args(["--", "bash", SCRIPT, part, &RUNS.to_string()]);
    command.stdin(Stdio::null()).stderr(Stdio::inherit());
    command
}

/// Records one line of the script's output, which has the form `FIGURE SAMPLE`.
pub(crate) fn record_line(line: &str, recorder: &mut Recorder<'_>) -> Result<()> {
    let malformed = || format!("'{line}' is not a figure's name and a number");
    let (figure, sample) = line.split_once(' ').with_context(malformed)?;
    recorder.record(figure, sample.parse().with_context(malformed)?);
    Ok(())
}

/// Runs [`command`] to its end, and records all that it prints.
pub(crate) fn run(options: &str, part: &str, recorder: &mut Recorder<'_>) -> Result<()> {
    let output = command(options, part).output()?;
    ensure!(
        output.status.success(),
        "the guests ended with {}",
        output.status
    );
    for line in String::from_utf8_lossy(&output.stdout).lines() {
        record_line(line, recorder)?;
    }
    Ok(())
}
