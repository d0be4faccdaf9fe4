// SPDX-License-Identifier: GPL-2.0

//! What is measured on the host.

use crate::samples::{Add, RUNS, ferry};
use anyhow::{Context, Result};
use std::{
    fs,
    hint::black_box,
    io::Read,
    process::Stdio,
    thread,
    time::{Duration, Instant},
};

/// One thread copies one MiB to another, again and again, as perftest has the device do.
pub(crate) fn memcpy(add: Add<'_>) -> Result<()> {
    const COPIES: u32 = 10_000;
    let (from, mut to) = (vec![1u8; 1 << 20], vec![2u8; 1 << 20]);
    for _ in 0..RUNS {
        let start = Instant::now();
        for _ in 0..COPIES {
            black_box(&mut to).copy_from_slice(black_box(&from));
        }
        add("bandwidth", f64::from(COPIES) / start.elapsed().as_secs_f64());
    }
    Ok(())
}

/// The `/proc` directory of the device's process, which `ferry run` starts first.
fn device_of(run: u32) -> Result<String> {
    let children = fs::read_to_string(format!("/proc/{run}/task/{run}/children"))?;
    Ok(format!("/proc/{}", children.split(' ').next().context("the run has no device")?))
}

fn cpu_time(process: &str) -> Result<Duration> {
    let mut total = Duration::ZERO;
    for thread in fs::read_dir(format!("{process}/task"))? {
        let figures = fs::read_to_string(thread?.path().join("schedstat"))?;
        total += Duration::from_nanos(figures.split(' ').next().unwrap_or_default().parse()?);
    }
    Ok(total)
}

/// In MiB. Guest memory and shared BARs count as `RssShmem`, and so are left out.
fn own_memory(process: &str) -> Result<f64> {
    let status = fs::read_to_string(format!("{process}/status"))?;
    let own =
        status.lines().filter(|line| line.starts_with("RssAnon") || line.starts_with("RssFile"));
    Ok(own.filter_map(|line| line.split_whitespace().nth(1)?.parse::<f64>().ok()).sum::<f64>()
        / 1024.0)
}

/// The device's process, while a program in the guest holds QPs that are ready to send.
pub(crate) fn idle(options: &str, add: Add<'_>) -> Result<()> {
    const PERIOD: Duration = Duration::from_secs(1);
    let mut run = ferry(options, "idle").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut ready = run.stdout.take().context("the run has no output")?;
    ready.read_exact(&mut [0])?;
    let device = device_of(run.id())?;
    for _ in 0..RUNS {
        let before = cpu_time(&device)?;
        thread::sleep(PERIOD);
        add("cpu", 100.0 * (cpu_time(&device)? - before).div_duration_f64(PERIOD));
        add("memory", own_memory(&device)?);
    }
    // That closes its input, which ends the program.
    Ok(run.wait().map(drop)?)
}
