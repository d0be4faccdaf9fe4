// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Runs the programs of a build, and turns their failures into errors that a user can act on.

use anyhow::{Context, Result, bail};
use std::{
    fs::{self, File},
    io::{self, IsTerminal, Write},
    path::Path,
    process::{Child, Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

/// How many lines from the end of a failed step's log go into the error.
const LOG_TAIL_LINES: usize = 120;
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// On a terminal each progress report overwrites the last. In a CI log each one is a new line.
const REPORT_INTERVAL_ON_TERMINAL: Duration = Duration::from_secs(1);
const REPORT_INTERVAL_IN_LOG: Duration = Duration::from_secs(20);
/// The terminal's escape sequence that erases from the cursor to the end of the line.
const ERASE_LINE: &str = "\x1b[K";
const MB: u64 = 1_000_000;

/// Runs a command that ends quickly, and returns its standard output.
///
/// If the command fails, the error is the first line of its standard error that is not a warning.
pub(crate) fn capture(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }
    let stderr = String::from_utf8_lossy(&output.stderr);
    match stderr.lines().find(|line| !is_warning(line)) {
        Some(cause) => bail!("{cause}"),
        None => bail!("{}", output.status),
    }
}

/// Whether `line` is one of apt's warnings, or tar's warning about absolute paths.
fn is_warning(line: &str) -> bool {
    line.starts_with("W: ") || line.contains("Removing leading")
}

/// How the progress of a long step is measured.
#[derive(Clone, Copy)]
pub(crate) enum Progress<'a> {
    /// Only the elapsed time is known.
    Time,
    /// The step writes about this many lines of output in all.
    Lines(usize),
    /// The step downloads `total_bytes` into `dir`.
    Download { dir: &'a Path, total_bytes: u64 },
}

impl Progress<'_> {
    /// Describes how far the step that writes `log` has come.
    fn describe(self, log: &Path) -> String {
        match self {
            Self::Time => "still working".into(),
            Self::Lines(total) => {
                let done = read_log(log).lines().count();
                format!("{done} of about {total} steps")
            }
            Self::Download { dir, total_bytes } => {
                format!("{} of {} MB", bytes_in(dir) / MB, total_bytes / MB)
            }
        }
    }
}

fn read_log(log: &Path) -> String {
    let bytes = fs::read(log).unwrap_or_default();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Returns the total size of the files directly in `dir`.
fn bytes_in(dir: &Path) -> u64 {
    let Ok(entries) = fs::read_dir(dir) else {
        return 0;
    };
    entries
        .flatten()
        .filter_map(|entry| entry.metadata().ok())
        .map(|metadata| metadata.len())
        .sum()
}

/// Waits for `child` to exit, and meanwhile reports its progress on standard error.
fn wait_with_progress(child: &mut Child, log: &Path, progress: Progress<'_>) -> Result<ExitStatus> {
    let is_terminal = io::stderr().is_terminal();
    let report_interval = if is_terminal {
        REPORT_INTERVAL_ON_TERMINAL
    } else {
        REPORT_INTERVAL_IN_LOG
    };
    let line_end = if is_terminal { '\r' } else { '\n' };

    let start = Instant::now();
    let mut last_report = start;
    loop {
        if let Some(status) = child.try_wait()? {
            if is_terminal {
                let _ = write!(io::stderr(), "{ERASE_LINE}");
            }
            return Ok(status);
        }
        thread::sleep(POLL_INTERVAL);
        if last_report.elapsed() >= report_interval {
            last_report = Instant::now();
            let seconds = start.elapsed().as_secs();
            let elapsed = format!("{}:{:02}", seconds / 60, seconds % 60);
            let done = progress.describe(log);
            let _ = write!(io::stderr(), "ferry: {elapsed}, {done}{line_end}");
        }
    }
}

/// Runs a long step of a build, with its output in the file `log`.
///
/// The user sees `description` and the step's progress. If the step fails, the error has the end of
/// the log.
pub(crate) fn run_step(
    description: &str,
    command: &mut Command,
    log: &Path,
    progress: Progress<'_>,
) -> Result<()> {
    print_notice!("{description}");
    let log_file = File::create(log).with_context(|| format!("cannot write {}", log.display()))?;
    let mut child = command
        .stdin(Stdio::null())
        .stdout(log_file.try_clone()?)
        .stderr(log_file)
        .spawn()?;
    let status = wait_with_progress(&mut child, log, progress)?;
    if status.success() {
        return Ok(());
    }

    let output = read_log(log);
    let lines: Vec<&str> = output.lines().collect();
    let tail = lines[lines.len().saturating_sub(LOG_TAIL_LINES)..].join("\n");
    bail!(
        "{description} failed; the end of {} is:\n{tail}",
        log.display()
    )
}
