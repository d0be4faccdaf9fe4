// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What is measured on the host.

use crate::samples::{Add, RUNS, ferry, take};
use anyhow::{Context, Result, ensure};
use std::{
    fs,
    hint::black_box,
    io::{BufRead, BufReader},
    process::Stdio,
    thread,
    time::{Duration, Instant},
};

pub(crate) const MANY_GUESTS: usize = 16;
const MIB: usize = 1 << 20;
/// The MiBs of each side's buffers in the transfers beyond the cache. The guests' script has it too.
const FAR: usize = 128;

pub(crate) fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// One thread copies a MiB at a time, as perftest has the device do.
pub(crate) fn memcpy(add: Add<'_>) -> Result<()> {
    const COPIES: usize = 6400;
    for (name, buffers) in [("bandwidth", 1), ("bandwidth/far", FAR)] {
        let (from, mut to) = (vec![1u8; buffers * MIB], vec![2u8; buffers * MIB]);
        for _ in 0..RUNS {
            let start = Instant::now();
            for at in (0..buffers).map(|buffer| buffer * MIB).cycle().take(COPIES) {
                black_box(&mut to[at..][..MIB]).copy_from_slice(black_box(&from[at..][..MIB]));
            }
            add(name, COPIES as f64 / start.elapsed().as_secs_f64());
        }
    }
    Ok(())
}

/// The seconds of a whole run that does nothing.
fn empty_run(guests: usize) -> Result<f64> {
    let (start, status) = (
        Instant::now(),
        ferry(&format!("--guests {guests}"), "nothing").status()?,
    );
    ensure!(status.success(), "the guests ended with {status}");
    Ok(start.elapsed().as_secs_f64())
}

/// Many guests at once, against their starting in turn on each core.
pub(crate) fn start(add: Add<'_>) -> Result<()> {
    for _ in 0..3 {
        add("fair", empty_run(1)? * MANY_GUESTS.div_ceil(cores()) as f64);
        add("many", empty_run(MANY_GUESTS)?);
    }
    Ok(())
}

/// The `/proc` directories of a process's descendants, each after its parent.
fn descendants(process: &str) -> Result<Vec<String>> {
    let mut all = Vec::new();
    for thread in fs::read_dir(format!("{process}/task"))? {
        for child in fs::read_to_string(thread?.path().join("children"))?.split_whitespace() {
            all.push(format!("/proc/{child}"));
            all.extend(descendants(&format!("/proc/{child}"))?);
        }
    }
    Ok(all)
}

fn cpu_time(process: &str) -> Result<Duration> {
    let mut total = Duration::ZERO;
    for thread in fs::read_dir(format!("{process}/task"))? {
        let figures = fs::read_to_string(thread?.path().join("schedstat"))?;
        total += Duration::from_nanos(figures.split(' ').next().unwrap_or_default().parse()?);
    }
    Ok(total)
}

/// Adds up some fields of a file in `/proc`, in MiB.
fn memory(file: &str, fields: &[&str]) -> Result<f64> {
    let text = fs::read_to_string(file)?;
    let lines = text
        .lines()
        .filter(|line| fields.iter().any(|field| line.starts_with(field)));
    let kib = lines.filter_map(|line| line.split_whitespace().nth(1)?.parse::<f64>().ok());
    Ok(kib.sum::<f64>() / 1024.0)
}

/// Takes the figures of `part` until it is ready. Then its guests hold QPs that could send.
pub(crate) fn idle(options: &str, part: &str, add: Add<'_>) -> Result<()> {
    const PERIOD: Duration = Duration::from_secs(1);
    let mut run = ferry(options, part)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let mut lines = BufReader::new(run.stdout.take().context("the run has no output")?).lines();
    loop {
        match lines.next().context("the guests ended early")??.as_str() {
            "ready" => break,
            line => take(line, add)?,
        }
    }
    let processes = descendants(&format!("/proc/{}", run.id()))?;
    let device = processes.first().context("the run has no device")?;
    let is_qemu = |it: &&String| {
        fs::read_to_string(format!("{it}/comm")).is_ok_and(|name| name.starts_with("qemu"))
    };
    let guests = processes.iter().filter(is_qemu).count() as f64;
    for _ in 0..RUNS {
        let before = cpu_time(device)?;
        thread::sleep(PERIOD);
        add(
            "cpu",
            100.0 * (cpu_time(device)? - before).div_duration_f64(PERIOD),
        );
        // Guest memory and shared BARs count as `RssShmem`.
        add(
            "memory",
            memory(&format!("{device}/status"), &["RssAnon", "RssFile"])?,
        );
        let shares = processes
            .iter()
            .map(|it| memory(&format!("{it}/smaps_rollup"), &["Pss:"]));
        add("guest_memory", shares.sum::<Result<f64>>()? / guests);
    }
    // That closes its input, which ends the program.
    Ok(run.wait().map(drop)?)
}
