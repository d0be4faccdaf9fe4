// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! How soon a user has a result: from the bundle's archive, and in a fresh guest.

use crate::samples::{Add, RUNS};
use anyhow::{Context, Result, ensure};
use std::{
    fs::File,
    path::Path,
    process::{Command, Stdio},
    time::Instant,
};

const ARCHIVE: &str = concat!("build/ferry-", env!("CARGO_PKG_VERSION"), "-x86_64.tar.zst");
const SAMPLE: &str = "samples/srd_transfer.c";

/// Each figure's name, and the command that is the first in its guest.
const FIRST_COMMANDS: [(&str, &str); 3] = [
    ("python", "python3 -c 'import pyverbs.device'"),
    ("cc", "cc -O2 -o sample sample.c -lefa -libverbs"),
    ("mpirun", "mpirun -n 2 hostname"),
];

/// The output of a command that must succeed.
fn output(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot run {command:?}"))?;
    ensure!(
        output.status.success(),
        "{command:?} ended with {}",
        output.status
    );
    Ok(String::from_utf8(output.stdout)?)
}

/// The seconds from the archive to the end of the demo, with an empty cache and without KVM.
pub(crate) fn from_the_archive(add: Add<'_>) -> Result<()> {
    output(Command::new("make").arg("bundle"))?;
    for _ in 0..RUNS {
        let dir = tempfile::tempdir_in("build")?;
        let start = Instant::now();

        let mut tar = Command::new("tar");
        tar.args([
            "--extract",
            "--file",
            ARCHIVE,
            "--strip-components",
            "1",
            "--directory",
        ]);
        output(tar.arg(dir.path()))?;

        let mut demo = Command::new(dir.path().join("bin/ferry"));
        demo.env("FERRY_CACHE", dir.path().join("cache"));
        demo.args(["run", "--accel", "tcg", "--guests", "2", "--timeout", "300"]);
        let printed = output(demo.args(["--share", "samples", "--", "sh", "demo.sh"]))?;
        ensure!(printed.contains("t_typical"), "the demo printed no latency");

        add("demo", start.elapsed().as_secs_f64());
    }
    Ok(())
}

fn one_guest(ferry: &Path) -> Command {
    let mut command = Command::new(ferry);
    command.args(["run", "--timeout", "300", "--"]);
    command
}

/// The seconds of a whole run that does nothing.
fn boot(ferry: &Path) -> Result<f64> {
    let start = Instant::now();
    output(one_guest(ferry).arg("true"))?;
    Ok(start.elapsed().as_secs_f64())
}

/// The seconds of a fresh guest's first command. The sample comes by standard input, so that the
/// figure has nothing of a share's speed in it.
fn first_command(ferry: &Path, command: &str) -> Result<f64> {
    let script = format!(
        "cd /tmp; cat >sample.c; TIMEFORMAT=%R; {{ time {command} >/dev/null 2>&3; }} 3>&2 2>&1"
    );
    let printed = output(
        one_guest(ferry)
            .args(["bash", "-ec", &script])
            .stdin(File::open(SAMPLE)?),
    )?;
    printed
        .trim()
        .parse()
        .with_context(|| format!("'{printed}' is no figure"))
}

/// This build and `baseline` take turns, sample by sample.
pub(crate) fn against(baseline: &Path, add: Add<'_>) -> Result<()> {
    let mut builds = [("ours", Path::new("build/ferry")), ("baseline", baseline)];
    // A build's first run may have to set up, and finds its files outside the page cache.
    for (_, ferry) in builds {
        boot(ferry)?;
    }
    for _ in 0..RUNS {
        for (build, ferry) in builds {
            add(&format!("{build}/boot"), boot(ferry)?);
        }
        for (figure, command) in FIRST_COMMANDS {
            for (build, ferry) in builds {
                add(&format!("{build}/{figure}"), first_command(ferry, command)?);
            }
        }
        // Neither build always goes first.
        builds.reverse();
    }
    Ok(())
}
