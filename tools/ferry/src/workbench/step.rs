// SPDX-License-Identifier: GPL-2.0

//! Runs a long step of a build: progress on standard error, and the output only if it fails.

use anyhow::{Context, Result, bail};
use std::{
    fs::{self, File},
    io::{IsTerminal, Write},
    path::Path,
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

const FAILURE_LINES: usize = 120;

/// Runs `command` with its output in `log`. `expected` is about how many lines it will write.
pub(super) fn run(
    what: &str,
    command: &mut Command,
    log: &Path,
    expected: Option<usize>,
) -> Result<()> {
    say!("{what}");
    let file = File::create(log).with_context(|| format!("cannot write {}", log.display()))?;
    let mut child = command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file).spawn()?;
    let terminal = std::io::stderr().is_terminal();
    let interval = Duration::from_secs(if terminal { 1 } else { 30 });
    let (start, mut shown) = (Instant::now(), Instant::now());
    let output = || String::from_utf8_lossy(&fs::read(log).unwrap_or_default()).into_owned();
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        thread::sleep(Duration::from_millis(50));
        if let Some(expected) = expected.filter(|_| shown.elapsed() >= interval) {
            shown = Instant::now();
            let (done, seconds) = (output().lines().count(), start.elapsed().as_secs());
            let end = if terminal { '\r' } else { '\n' };
            let time = format!("{}:{:02}", seconds / 60, seconds % 60);
            let _ =
                write!(std::io::stderr(), "ferry: {time}, {done} of about {expected} steps{end}");
        }
    };
    if terminal {
        let _ = write!(std::io::stderr(), "\x1b[K");
    }
    if !status.success() {
        let output = output();
        let lines: Vec<&str> = output.lines().collect();
        let tail = lines[lines.len().saturating_sub(FAILURE_LINES)..].join("\n");
        bail!("{what} failed; the end of {} is:\n{tail}", log.display());
    }
    Ok(())
}
