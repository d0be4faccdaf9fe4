// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry run`, and the background process of `ferry up`: the *launcher*, which starts the guests
//! and supervises them.
//!
//! A run goes through these steps:
//!
//! 1. It builds or finds the guests' kernel, modules and root file system.
//! 2. It starts the *device server*, which emulates the NICs, and then a QEMU for each guest.
//! 3. [`cluster`] runs the main loop. It passes each event to the [`supervisor`], a state machine
//!    that decides what happens next, and carries out the supervisor's actions.
//! 4. It writes the reports and prints a summary of what went wrong.
//!
//! While the guests run, anything that can block for long has a thread of its own, which reports to
//! the main thread's [`queue`]. So a stuck guest or a slow reader cannot keep a run from noticing a
//! signal or its timeout.

mod captures;
mod cluster;
mod commands;
mod console;
mod device;
mod disks;
mod guest;
mod initramfs;
mod join_key;
mod kernel_arguments;
mod machine;
mod merger;
mod outcome;
mod printer;
mod process_group;
mod qemu;
mod qmp;
mod queue;
mod report;
mod sessions;
mod signals;
mod supervisor;
mod virtiofsd;

use crate::{
    cli::{Accel, GuestOptions, RunOptions, UpOptions},
    cpu::{self, Accelerator},
    limits,
};
use anyhow::Result;
use cluster::{Cluster, Workload};
use commands::Commands;
use device::DeviceProcess;
use ferry_protocol::{FAILED, run_dir::RunDir, stdio::Stream};
use ferry_server::ethernet;
use ferry_setup::{HostTools, Setup, gdb};
use machine::{Artifacts, Machine};
use outcome::{Abort, Outcome};
use printer::Printer;
use queue::Queue;
use report::{Reports, Results};
use sessions::Sessions;
use signals::EarlySignals;
use std::{path::Path, time::Duration};
use supervisor::Plan;

/// After a signal or the timeout, how long a run waits for someone to read its summary.
const SUMMARY_GRACE: Duration = Duration::from_secs(1);

/// A run whose guests and device server are gone.
struct Finished {
    outcome: Outcome,
    /// The text to print to standard error. It is empty after a success.
    summary: String,
}

/// Formats a line of Ferry's own for standard error.
fn notice(text: &str) -> String {
    format!("ferry: {text}\n")
}

impl Finished {
    /// Describes a run that ended before any guest was started.
    fn never_started(plan: &Plan, abort: Abort) -> Self {
        let outcome = Outcome {
            seed: plan.seed,
            abort: Some(abort),
            ..Default::default()
        };
        let summary = outcome.summary().iter().map(|line| notice(line)).collect();
        Self { outcome, summary }
    }
}

/// Prints QEMU's CPU models, for `--cpu help`.
pub(crate) fn list_cpus() -> Result<()> {
    let setup = Setup::locate()?;
    let mut qemu = setup.host_tools()?.command(HostTools::QEMU);
    qemu.args(["-cpu", "help"]).status()?;
    Ok(())
}

/// Returns the settings of the supervisor that `ferry run` and `ferry up` have in common.
fn base_plan(options: &GuestOptions) -> Plan {
    let numbers = options.cluster.guest_numbers();
    Plan {
        names: numbers.map(|number| format!("guest{number}")).collect(),
        seed: options.model.choose_seed(),
        has_emulated_device: options.cluster.model().is_some(),
        can_fall_back_to_tcg: options.accel == Accel::Auto && cpu::has_kvm(),
        // With more guests booting than cores, each guest's CPUs would mostly wait for each other.
        max_parallel_boots: Some(ferry_server::cores()),
        ..Default::default()
    }
}

/// Waits until the device server and the guests' Ethernet switch are ready, and returns the MTU.
/// The switch runs in this process, unless the device server runs it.
fn start_network(
    options: &'static GuestOptions,
    device: Option<&DeviceProcess>,
    dir: &Path,
    timeout: Option<Duration>,
    queue: &mut Queue,
) -> Result<usize, Abort> {
    let readiness = device.map(DeviceProcess::readiness).transpose()?;
    let dir = dir.to_owned();
    // The task can block: `--trace` or `--pcap` may name a FIFO that has no reader yet.
    let mtu = queue.run_interruptibly(timeout, move || {
        if let Some(readiness) = readiness {
            if let Some(mtu) = readiness.wait()? {
                return Ok(mtu);
            }
        }
        ethernet::start(&options.cluster.ethernet(), &dir)
    })?;
    Ok(mtu?)
}

/// Starts the device server and the guests, and supervises them to the end. `artifacts` are the
/// kernel, the root file system and the host's tools, and `workload` supplies the commands. The
/// error is the reason why the run has ended before any guest was started.
fn supervise(
    options: &'static GuestOptions,
    artifacts: &Artifacts,
    plan: &Plan,
    queue: &mut Queue,
    workload: &mut Workload,
) -> Result<Finished, Abort> {
    // Each `--share` directory of each guest takes three file descriptors.
    limits::raise_open_file_limit().map_err(anyhow::Error::from)?;
    let dir = RunDir::new()?;
    // This tells `ferry gdb`, through the run's directory, which kernel the guests have.
    gdb::offer(dir.path(), &artifacts.kernel)?;
    let device = if plan.has_emulated_device {
        Some(DeviceProcess::start(options, plan.seed, dir.path())?)
    } else {
        None
    };
    if let Workload::Sessions(sessions) = workload {
        sessions.link_device_socket(dir.path())?;
    }
    let mtu = start_network(options, device.as_ref(), dir.path(), plan.timeout, queue)?;

    // `can_fall_back_to_tcg` is set for `--accel auto` on a host with KVM, so KVM is tried first.
    let accelerator = if plan.can_fall_back_to_tcg || options.accel == Accel::Kvm {
        Accelerator::Kvm
    } else {
        Accelerator::Tcg
    };
    let mut cluster = Cluster {
        machine: Machine::new(options, artifacts, dir.path(), mtu, accelerator)?,
        guests: Vec::new(),
        device,
        printer: Printer::start(plan, queue.sender()),
        recording_failure: None,
        queue,
        workload,
    };
    let outcome = cluster.supervise(plan.clone());
    Ok(summarize(outcome, &cluster))
}

/// Adds a failure of `--trace` or `--pcap` to the outcome, and composes the summary.
fn summarize(mut outcome: Outcome, cluster: &Cluster<'_>) -> Finished {
    let mut summary = String::new();
    if let Some(message) = &cluster.recording_failure {
        if outcome.status() == 0 {
            outcome.abort = Some(Abort::new(FAILED, message));
        } else {
            summary += &notice(message);
        }
    }
    for &index in outcome.guests_to_log() {
        let name = &outcome.names[index];
        summary += &notice(&format!("the kernel log of {name} ends:"));
        if let Some(guest) = cluster.guests.get(index) {
            summary += &guest.log.text();
        }
    }
    for line in outcome.summary() {
        summary += &notice(&line);
    }
    Finished { outcome, summary }
}

/// Runs `ferry run`, and returns its exit status.
pub(crate) fn run(options: &'static RunOptions) -> Result<u8> {
    let guests = &options.guests;
    let signals = EarlySignals::install()?;
    let reports = Reports::create(&options.reports)?;
    let plan = Plan {
        has_command: (0..guests.cluster.guest_count())
            .map(|index| options.command(index).is_some())
            .collect(),
        prefixes_output: options.prefix,
        rounds: options.repeat,
        fail_fast: options.fail_fast,
        suppressions: options.suppressions.clone(),
        timeout: options.timeout,
        ..base_plan(guests)
    };
    // The run's clock starts with the queue, so the build comes first, and does not count towards
    // the timeout.
    let artifacts = Artifacts::prepare(guests);
    let mut queue = signals.into_queue()?;
    let mut workload = Workload::Commands(Commands::new(options));

    let result = match artifacts {
        Ok(artifacts) => supervise(guests, &artifacts, &plan, &mut queue, &mut workload),
        // A failure to build belongs in the reports too.
        Err(error) => Err(error.into()),
    };
    let Finished {
        outcome,
        mut summary,
    } = result.unwrap_or_else(|abort| Finished::never_started(&plan, abort));

    // Nobody may be reading standard error, so after a signal or with `--timeout`, printing the
    // summary has a deadline.
    let earliest_deadline = queue.now() + SUMMARY_GRACE;
    let summary_deadline = if outcome.was_interrupted() {
        Some(earliest_deadline)
    } else {
        plan.timeout.map(|timeout| timeout.max(earliest_deadline))
    };

    // The reports come first, since printing the summary may block.
    let mut status = outcome.status();
    let results = Results {
        outcome,
        captures: workload.into_captures(),
        has_command: plan.has_command,
    };
    if let Err(error) = reports.write(&results) {
        summary += &notice(&format!("{error:#}"));
        if status == 0 {
            status = FAILED;
        }
    }
    let print_summary = move || Stream::Err.write(summary.as_bytes());
    let _ = queue.run_interruptibly(summary_deadline, print_summary);
    Ok(status)
}

/// Runs `ferry up --serve`, the background process that keeps the guests running for `ferry on`,
/// and returns its exit status.
pub(crate) fn serve(options: &'static UpOptions) -> Result<u8> {
    let guests = &options.guests;
    let signals = EarlySignals::install()?;
    // The cluster must survive the terminal from which `ferry up` was run.
    rustix::process::setsid()?;
    // Until this flag is set, the process ends if the `ferry up` that started it exits.
    let is_ready = sessions::exit_with_parent_until_ready();
    let artifacts = Artifacts::prepare(guests)?;
    let plan = Plan {
        idle_timeout: Some(options.idle),
        ..base_plan(guests)
    };
    let mut queue = signals.into_queue()?;
    let sessions = Sessions::listen(options, plan.seed, is_ready, queue.sender())?;
    let mut workload = Workload::Sessions(sessions);

    let Finished { outcome, summary } =
        supervise(guests, &artifacts, &plan, &mut queue, &mut workload)
            .unwrap_or_else(|abort| Finished::never_started(&plan, abort));
    // `ferry up` is still reading standard error if the guests never became ready, and then shows
    // the user this summary.
    let _ = Stream::Err.write(summary.as_bytes());
    if let Workload::Sessions(sessions) = workload {
        sessions.close(&summary, outcome.status(), &queue);
    }
    Ok(outcome.status())
}
