// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Measures how soon a user has a first result: from the bundle's archive, and in a fresh guest.
//!
//! The *bundle* is the ready-built copy of Ferry that `make bundle` packs, and the *demo* is
//! `samples/demo.sh`.

use crate::samples::{RUNS, Recorder};
use anyhow::{Context, Result, ensure};
use std::{
    fs::File,
    path::Path,
    process::{Command, Stdio},
    time::Instant,
};

const ARCHIVE: &str = concat!("build/ferry-", env!("CARGO_PKG_VERSION"), "-x86_64.tar.zst");
/// The source that the command `cc` compiles.
const SAMPLE_PROGRAM: &str = "samples/srd_transfer.c";
/// The script that times a guest's first command. It is passed as text, since the guest mounts no
/// directory of the host's.
const TIME_COMMAND: &str = include_str!("../guest/time-command.sh");

/// A command that is timed as the first in a fresh guest.
struct FirstCommand {
    /// The name under which the command's times are recorded.
    figure: &'static str,
    argv: &'static [&'static str],
}

const FIRST_COMMANDS: [FirstCommand; 3] = [
    FirstCommand {
        figure: "python",
        argv: &["python3", "-c", "import pyverbs.device"],
    },
    FirstCommand {
        figure: "cc",
        argv: &[
            "cc",
            "-O2",
            "-o",
            "sample",
            "sample.c",
            "-lefa",
            "-libverbs",
        ],
    },
    FirstCommand {
        figure: "mpirun",
        argv: &["mpirun", "-n", "2", "hostname"],
    },
];

/// One of the two builds of `ferry` that are compared.
struct Build<'a> {
    name: &'static str,
    program: &'a Path,
}

impl Build<'_> {
    /// Returns a `ferry run` of one guest, for the caller to add the guest's command to.
    fn one_guest(&self) -> Command {
        let mut command = Command::new(self.program);
        // The timeout is in seconds, and only guards against a hang.
        command.args(["run", "--timeout", "300", "--"]);
        command
    }

    /// Returns the seconds of a whole run whose guest does nothing.
    fn time_boot(&self) -> Result<f64> {
        let start = Instant::now();
        stdout_of(self.one_guest().arg("true"))?;
        Ok(start.elapsed().as_secs_f64())
    }

    /// Returns the seconds that `argv` takes as the first command of a fresh guest.
    fn time_first_command(&self, argv: &[&str]) -> Result<f64> {
        let mut run = self.one_guest();
        // "time-command" is the script's `$0`. The script saves its standard input as `sample.c`
        // before it starts the clock. Only `cc` reads that file, but every command gets it.
        run.args(["bash", "-c", TIME_COMMAND, "time-command"]);
        run.args(argv).stdin(File::open(SAMPLE_PROGRAM)?);
        let printed = stdout_of(&mut run)?;
        let seconds = printed.trim().parse();
        seconds.with_context(|| format!("'{printed}' is not a number"))
    }
}

/// Runs a command that must succeed, and returns its standard output.
fn stdout_of(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot run {command:?}"))?;
    ensure!(
        output.status.success(),
        "{command:?} ended with {}",
        output.status
    );
    Ok(String::from_utf8(output.stdout)?)
}

/// Measures the seconds from unpacking the bundle's archive to the end of the demo, with an empty
/// `FERRY_CACHE` and without KVM.
pub(crate) fn archive_to_demo(recorder: &mut Recorder<'_>) -> Result<()> {
    stdout_of(Command::new("make").arg("bundle"))?;
    for _ in 0..RUNS {
        let dir = tempfile::tempdir_in("build")?;
        let start = Instant::now();

        let mut tar = Command::new("tar");
        tar.args(["--extract", "--file", ARCHIVE, "--strip-components=1"]);
        tar.arg("--directory").arg(dir.path());
        stdout_of(&mut tar)?;

        let mut demo = Command::new(dir.path().join("bin/ferry"));
        demo.env("FERRY_CACHE", dir.path().join("cache"));
        demo.args(["run", "--accel", "tcg", "--guests", "2", "--timeout", "300"]);
        // `--share` mounts the host's directory `samples` in the guests.
        demo.args(["--share", "samples", "--", "sh", "demo.sh"]);
        let printed = stdout_of(&mut demo)?;
        // `t_typical` is a column heading of perftest's latency results.
        ensure!(printed.contains("t_typical"), "the demo printed no latency");

        recorder.record("demo", start.elapsed().as_secs_f64());
    }
    Ok(())
}

/// Measures a guest's boot and its first commands, with this build of `ferry` and with `baseline`.
/// The two builds alternate, sample by sample.
pub(crate) fn fresh_guest(baseline: &Path, recorder: &mut Recorder<'_>) -> Result<()> {
    let mut builds = [
        Build {
            name: "ours",
            program: Path::new("build/ferry"),
        },
        Build {
            name: "baseline",
            program: baseline,
        },
    ];
    // A build's first run is not counted. The build may have to fetch or compile the guests' files,
    // and its files are not yet in the page cache.
    for build in &builds {
        build.time_boot()?;
    }

    for _ in 0..RUNS {
        for build in &builds {
            recorder.record(&format!("{}/boot", build.name), build.time_boot()?);
        }
        for command in &FIRST_COMMANDS {
            for build in &builds {
                let seconds = build.time_first_command(command.argv)?;
                recorder.record(&format!("{}/{}", build.name, command.figure), seconds);
            }
        }
        // Neither build always goes first.
        builds.reverse();
    }
    Ok(())
}
