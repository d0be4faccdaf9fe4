// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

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

/// How to tell how far a step is.
#[derive(Clone, Copy)]
pub(crate) enum Progress<'a> {
    /// Only by the clock.
    Time,
    /// It writes about so many lines.
    Lines(usize),
    /// It puts so many bytes into the directory.
    Bytes(&'a Path, u64),
}

fn read(log: &Path) -> String {
    String::from_utf8_lossy(&fs::read(log).unwrap_or_default()).into_owned()
}

impl Progress<'_> {
    fn describe(self, log: &Path) -> String {
        match self {
            Self::Time => "still at it".into(),
            Self::Lines(all) => format!("{} of about {all} steps", read(log).lines().count()),
            Self::Bytes(dir, all) => {
                let files = fs::read_dir(dir).into_iter().flatten().flatten();
                let done: u64 = files
                    .filter_map(|file| Some(file.metadata().ok()?.len()))
                    .sum();
                format!("{} of {} MB", done / 1_000_000, all / 1_000_000)
            }
        }
    }
}

/// Runs `command` with its output in `log`.
pub(crate) fn run(
    what: &str,
    command: &mut Command,
    log: &Path,
    progress: Progress<'_>,
) -> Result<()> {
    print_notice!("{what}");
    let file = File::create(log).with_context(|| format!("cannot write {}", log.display()))?;
    let mut child = command
        .stdin(Stdio::null())
        .stdout(file.try_clone()?)
        .stderr(file)
        .spawn()?;
    let terminal = std::io::stderr().is_terminal();
    let interval = Duration::from_secs(if terminal { 1 } else { 20 });
    let (start, mut shown) = (Instant::now(), Instant::now());
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        thread::sleep(Duration::from_millis(50));
        if shown.elapsed() >= interval {
            shown = Instant::now();
            let (done, seconds) = (progress.describe(log), start.elapsed().as_secs());
            let end = if terminal { '\r' } else { '\n' };
            let time = format!("{}:{:02}", seconds / 60, seconds % 60);
            let _ = write!(std::io::stderr(), "ferry: {time}, {done}{end}");
        }
    };
    if terminal {
        let _ = write!(std::io::stderr(), "\x1b[K");
    }
    if !status.success() {
        let output = read(log);
        let lines: Vec<&str> = output.lines().collect();
        let tail = lines[lines.len().saturating_sub(FAILURE_LINES)..].join("\n");
        bail!("{what} failed; the end of {} is:\n{tail}", log.display());
    }
    Ok(())
}
