// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry run`, and the process of `ferry up`: makes what the guests need, has them supervised, and
//! says what has come of it.

mod cluster;
mod commands;
mod console;
mod device;
mod disks;
mod group;
mod guest;
mod initramfs;
mod input;
mod join_key;
mod kernel_arguments;
mod outcome;
mod output;
mod printer;
mod qemu;
mod report;
mod sessions;
mod share;
mod supervisor;

use crate::{
    cli::{Accel, GuestOptions, RunOptions, UpOptions},
    cpu, limits,
};
use anyhow::{Result, ensure};
use cluster::{Cluster, Work};
use commands::Commands;
use device::DeviceProcess;
use ferry_device::Model;
use ferry_protocol::{FAILED, run_dir::RunDir, stdio::Stream};
use ferry_server::ethernet;
use ferry_setup::{GuestFiles, GuestRoot, HostTools, Setup, boot::BootKernel, gdb};
use input::{EarlyExit, Queue};
use outcome::{Abort, Outcome};
use printer::Printer;
use qemu::{Machine, Parts};
use report::{Reports, Results};
use sessions::Sessions;
use std::time::Duration;
use supervisor::Plan;

/// For the reader of Ferry's last words, after a signal or the timeout.
const LAST_WORDS_TIME: Duration = Duration::from_secs(1);

impl From<anyhow::Error> for Abort {
    fn from(why: anyhow::Error) -> Self {
        Self::new(FAILED, format!("{why:#}"))
    }
}

fn build(options: &GuestOptions) -> Result<Parts> {
    let join_key = join_key::choose(&options.cluster)?;
    let setup = Setup::locate()?;
    let has_roce = options.cluster.model() == Some(Model::Roce);
    let files = GuestFiles::prepare(&setup, &options.root.choice(), has_roce)?;
    // Beside an emulated device there can only be rxe, which comes with the kernel.
    let emulated = options
        .cluster
        .devices
        .iter()
        .position(|device| device.is_emulated());
    let driver = options.module(emulated.unwrap_or(0));
    let kernel = BootKernel::prepare(&setup, &options.kernel.kernel, driver)?;
    if !kernel.config.is_on("VIRTIO_FS") {
        let is_image = matches!(files.root, GuestRoot::Image(_));
        ensure!(
            is_image,
            "a directory as --root needs a kernel with CONFIG_VIRTIO_FS"
        );
        ensure!(
            options.shares.is_empty(),
            "--share needs a kernel with CONFIG_VIRTIO_FS"
        );
    }
    Ok(Parts {
        tools: setup.host_tools()?,
        kernel,
        files,
        join_key,
        _setup: setup,
    })
}

pub(crate) fn list_cpus() -> Result<u8> {
    Setup::locate()?
        .host_tools()?
        .command(HostTools::QEMU)
        .args(["-cpu", "help"])
        .status()?;
    Ok(0)
}

fn plan(options: &GuestOptions) -> Plan {
    Plan {
        names: options
            .cluster
            .numbers()
            .map(|number| format!("guest{number}"))
            .collect(),
        seed: options
            .model
            .seed
            .unwrap_or_else(|| fastrand::u32(..).into()),
        may_leave_kvm: options.accel == Accel::Auto && cpu::has_kvm(),
        // With more, a guest's CPUs spend their turns waiting for each other.
        boots_at_once: Some(ferry_server::cores()),
        ..Default::default()
    }
}

/// Returns the outcome and the last words, once the guests and the device are gone.
fn supervise(
    (options, parts): (&'static GuestOptions, &Parts),
    (plan, has_prefix): (&Plan, bool),
    queue: &mut Queue,
    work: &mut Work,
) -> Result<(Outcome, String), Abort> {
    // Each share of each guest takes three descriptors.
    limits::allow_most_files().map_err(anyhow::Error::from)?;
    let dir = RunDir::new()?;
    gdb::offer(dir.path(), &parts.kernel)?;
    let start = |_| DeviceProcess::start(options, plan.seed, dir.path());
    let device = options.cluster.model().map(start).transpose()?;
    let readiness = device.as_ref().map(DeviceProcess::readiness).transpose()?;
    if let Work::Sessions(sessions) = work {
        sessions.offer_device(dir.path())?;
    }
    let path = dir.path().to_owned();
    // A trace or a capture may be a pipe that no one has opened yet.
    let mtu = queue.wait_for(plan.timeout, move || {
        let mtu = readiness.map_or(Ok(None), |wait| wait())?;
        mtu.map_or_else(|| ethernet::start(&options.cluster.ethernet(), &path), Ok)
    })??;
    let kvm = plan.may_leave_kvm || options.accel == Accel::Kvm;
    let machine = Machine::new(options, parts, dir.path(), mtu, kvm)?;
    let prefix = |name| {
        if has_prefix {
            format!("{name}: ")
        } else {
            String::new()
        }
    };
    let writers = plan.has_command.iter().filter(|&&it| it).count();
    let printer = Printer::start(
        plan.names.iter().map(prefix).collect(),
        writers,
        queue.inputs.clone(),
    );
    let mut cluster = Cluster {
        machine,
        guests: Vec::new(),
        device,
        printer,
        queue,
        work,
    };
    let (mut outcome, recording_failure) = cluster.supervise(plan.clone());

    let mut words = String::new();
    match recording_failure {
        Some(why) if outcome.status() == 0 => outcome.abort = Some(Abort::new(FAILED, why)),
        Some(why) => words += &lines(vec![why]),
        None => {}
    }
    for &guest in outcome
        .abort
        .iter()
        .filter(|it| !it.is_signal)
        .flat_map(|it| &it.suspects)
    {
        let log = cluster
            .guests
            .get(guest)
            .map(|it| it.log.text())
            .unwrap_or_default();
        words += &format!(
            "ferry: the kernel log of {} ends:\n{log}",
            plan.names[guest]
        );
    }
    words += &lines(outcome.last_words(cluster.device.is_some()));
    Ok((outcome, words))
}

fn lines(words: Vec<String>) -> String {
    words
        .iter()
        .flat_map(|line| ["ferry: ", line, "\n"])
        .collect()
}

/// What has come of a run in which no guest was started.
fn never_started(plan: &Plan, abort: Abort) -> (Outcome, String) {
    let outcome = Outcome {
        seed: plan.seed,
        abort: Some(abort),
        ..Default::default()
    };
    let words = lines(outcome.last_words(false));
    (outcome, words)
}

pub(crate) fn run(options: &'static RunOptions) -> Result<u8> {
    let (early_exit, guests) = (EarlyExit::new()?, &options.guests);
    let reports = Reports::create(&options.reports)?;
    let plan = Plan {
        has_command: (0..guests.cluster.count())
            .map(|it| options.command(it).is_some())
            .collect(),
        rounds: options.repeat,
        fail_fast: options.fail_fast,
        suppressions: options.suppressions.clone(),
        timeout: options.timeout,
        ..plan(guests)
    };
    let parts = build(guests);
    let (mut queue, mut work) = (
        early_exit.into_queue()?,
        Work::Commands(Commands::new(options)),
    );
    let result = parts.map_err(Abort::from).and_then(|parts| {
        supervise(
            (guests, &parts),
            (&plan, options.prefix),
            &mut queue,
            &mut work,
        )
    });
    let (outcome, words) = result.unwrap_or_else(|abort| never_started(&plan, abort));

    let is_signal = outcome.abort.as_ref().is_some_and(|abort| abort.is_signal);
    let deadline = if is_signal {
        Some(Duration::ZERO)
    } else {
        plan.timeout
    };
    let deadline = deadline.map(|deadline| deadline.max(queue.now() + LAST_WORDS_TIME));
    let (status, captures) = (outcome.status(), work.into_captures());
    let results = Results {
        outcome,
        captures,
        has_command: plan.has_command,
    };
    // The reports come first, since no one may be reading the words.
    let unwritten = reports.write(&results).err().map(|why| format!("{why:#}"));
    let status = if unwritten.is_some() && status == 0 {
        FAILED
    } else {
        status
    };
    let words = words + &lines(Vec::from_iter(unwritten));
    let _ = queue.wait_for(deadline, move || Stream::Err.write(words.as_bytes()));
    Ok(status)
}

pub(crate) fn serve(options: &'static UpOptions) -> Result<u8> {
    let (early_exit, guests) = (EarlyExit::new()?, &options.guests);
    rustix::process::setsid()?;
    let (is_open, parts) = (Sessions::watch_parent(), build(guests)?);
    let (plan, mut queue) = (
        Plan {
            idle: Some(options.idle),
            ..plan(guests)
        },
        early_exit.into_queue()?,
    );
    let mut work = Work::Sessions(Sessions::listen(
        options,
        plan.seed,
        is_open,
        &queue.inputs,
    )?);
    let result = supervise((guests, &parts), (&plan, false), &mut queue, &mut work);
    let (outcome, words) = result.unwrap_or_else(|abort| never_started(&plan, abort));
    let _ = Stream::Err.write(words.as_bytes());
    if let Work::Sessions(sessions) = work {
        sessions.close(&words, outcome.status(), &queue);
    }
    Ok(outcome.status())
}
