// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Measures the CPU time and the memory that a run takes on the host while its guests are idle.
//!
//! A *run* is one `ferry run`: a QEMU for each guest, and one process that emulates the RDMA
//! devices. A *figure* is a quantity that is measured, such as a latency.

use crate::{
    guests,
    samples::{RUNS, Recorder},
};
use anyhow::{Context, Result, bail};
use procfs::process::Process;
use std::{
    io::{BufRead, BufReader},
    process::{ChildStdout, Stdio},
    thread,
    time::Duration,
};

/// How long the device's CPU time is observed for one sample.
const SAMPLE_PERIOD: Duration = Duration::from_secs(1);
const KIB_PER_MIB: f64 = 1024.0;
const BYTES_PER_MIB: f64 = 1024.0 * 1024.0;

/// Returns all descendants of `process`, each after its parent.
fn descendants(process: &Process) -> Result<Vec<Process>> {
    let mut found = Vec::new();
    for task in process.tasks()? {
        for pid in task?.children()? {
            let child = Process::new(pid.try_into()?)?;
            let grandchildren = descendants(&child)?;
            found.push(child);
            found.extend(grandchildren);
        }
    }
    Ok(found)
}

fn is_qemu(process: &Process) -> bool {
    let stat = process.stat();
    stat.is_ok_and(|stat| stat.comm.starts_with("qemu"))
}

/// Returns the time that all threads of `process` have spent on a CPU.
fn cpu_time(process: &Process) -> Result<Duration> {
    let mut total = Duration::ZERO;
    for task in process.tasks()? {
        total += Duration::from_nanos(task?.schedstat()?.sum_exec_runtime);
    }
    Ok(total)
}

/// Returns the resident memory of `process` in MiB, without shared memory. So the guests' memory
/// and the BARs, which the device's process maps, do not count.
fn private_memory_mib(process: &Process) -> Result<f64> {
    let status = process.status()?;
    let kib = status.rssanon.unwrap_or(0) + status.rssfile.unwrap_or(0);
    Ok(kib as f64 / KIB_PER_MIB)
}

/// Returns the memory of all `processes` in MiB. It adds their proportional set sizes, so a page
/// that several of them share counts once.
fn total_memory_mib(processes: &[Process]) -> Result<f64> {
    let mut bytes = 0;
    for process in processes {
        for map in process.smaps_rollup()?.memory_map_rollup {
            bytes += map.extension.map.get("Pss").unwrap_or(&0);
        }
    }
    Ok(bytes as f64 / BYTES_PER_MIB)
}

/// Records the samples that the guests print, up to the line `ready`.
fn record_until_ready(
    output: &mut BufReader<ChildStdout>,
    recorder: &mut Recorder<'_>,
) -> Result<()> {
    for line in output.lines() {
        let line = line?;
        if line == "ready" {
            return Ok(());
        }
        guests::record_line(&line, recorder)?;
    }
    bail!("the guests ended early")
}

/// Runs the function `part_PART` of `tools/bench/guest/bench.sh`, which prints `ready` and then
/// keeps QPs in RTS until its input ends. Meanwhile these figures are recorded:
///
/// - `cpu`: the device process's share of one core, in percent.
/// - `memory`: the device process's own memory, in MiB.
/// - `guest_memory`: the memory of all of the run's child processes per guest, in MiB.
pub(crate) fn measure(options: &str, part: &str, recorder: &mut Recorder<'_>) -> Result<()> {
    let mut run = guests::command(options, part)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let mut output = BufReader::new(run.stdout.take().context("the run has no output")?);
    record_until_ready(&mut output, recorder)?;

    let processes = descendants(&Process::new(run.id().try_into()?)?)?;
    // `ferry run` starts the device's process before any other, so that process comes first in the
    // list.
    let device = processes.first().context("the run has no device")?;
    let guest_count = processes.iter().filter(|process| is_qemu(process)).count();
    for _ in 0..RUNS {
        let cpu_before = cpu_time(device)?;
        thread::sleep(SAMPLE_PERIOD);
        let cpu_used = cpu_time(device)? - cpu_before;
        recorder.record("cpu", 100.0 * cpu_used.div_duration_f64(SAMPLE_PERIOD));
        recorder.record("memory", private_memory_mib(device)?);
        let per_guest = total_memory_mib(&processes)? / guest_count as f64;
        recorder.record("guest_memory", per_guest);
    }

    // Waiting closes the run's standard input, which ends the guests' program.
    run.wait()?;
    Ok(())
}
