// SPDX-License-Identifier: GPL-2.0

//! `ferry run`: boots the guests, runs the command in them, and judges the result.

mod console;
mod device;
mod initramfs;
mod kernel_arguments;
mod output;
mod qemu;
mod terminal;

use crate::{
    FAILED,
    cli::RunOptions,
    ethernet,
    run_dir::RunDir,
    wire::{self, FromGuest, ToGuest},
    workbench::{GuestKernel, Workbench, gdb},
};
use anyhow::Result;
use device::DeviceProcess;
use ferry_device::Model;
use qemu::{Guest, Machine};
use signal_hook::{consts::*, iterator::Signals};
use std::{
    ffi::OsString,
    io::IsTerminal,
    sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender},
    thread,
    time::{Duration, Instant},
};

/// As `timeout` has it.
const TIMED_OUT: u8 = 124;
/// For a command whose guest powered off or rebooted under it.
const WENT_DOWN: u8 = 255;
const REPORTED: &str = "its kernel reported a fault";
const BOOT_TIMEOUT: Duration = Duration::from_secs(600);
/// How often a guest is booted in all, if it keeps dying before its init has run.
const BOOTS: usize = 3;
/// How long a kernel gets to finish a report, or to write the end of its log.
const REPORT_TIME: Duration = Duration::from_secs(2);
const FINISH_TIMEOUT: Duration = Duration::from_secs(60);
/// Events that may wait. Beyond that a guest that prints waits for the reader of the output.
const BACKLOG: usize = 64;

enum Event {
    Message(usize, FromGuest),
    /// A guest's kernel has begun a warning, an oops or a sanitizer's report.
    Report(usize),
    /// A guest's kernel log has reached its last line.
    LogEnd(usize),
    /// A guest's driver has stopped or restarted its device, in these words.
    Device(usize, String),
    /// A guest's QEMU has ended.
    Down(usize),
    Signal(i32),
}

/// Why a run ends early.
enum Abort {
    /// With the guest whose kernel log explains it.
    Guest(usize, String),
    Timeout(&'static str),
    Signal(i32),
    Host(anyhow::Error),
}

struct Run<'a> {
    options: &'a RunOptions,
    machine: Machine<'a>,
    events: Receiver<Event>,
    sender: SyncSender<Event>,
    guests: Vec<Guest>,
    /// For each guest whose init has not spoken yet, how often it has been booted.
    boots: Vec<Option<usize>>,
    device: Option<DeviceProcess>,
    output: output::Output,
    deadline: Option<Instant>,
    /// The first status other than 0.
    status: u8,
}

impl Run<'_> {
    /// Handles events until `done` has picked one for each guest that `waiting` holds.
    fn wait(
        &mut self,
        mut waiting: Vec<usize>,
        limit: Option<(Duration, &'static str)>,
        mut done: impl FnMut(&mut Self, Event) -> Result<Option<usize>, Abort>,
    ) -> Result<(), Abort> {
        let whole_run = self.deadline.map(|deadline| (deadline, "the run reached its --timeout"));
        let deadline = limit
            .map(|(time, why)| (Instant::now() + time, why))
            .into_iter()
            .chain(whole_run)
            .min();
        while !waiting.is_empty() {
            let left = deadline
                .map_or(Duration::MAX, |(at, _)| at.saturating_duration_since(Instant::now()));
            let event = if left.is_zero() {
                Err(RecvTimeoutError::Timeout)
            } else {
                self.events.recv_timeout(left)
            };
            match event.map_err(|_| Abort::Timeout(deadline.map_or("", |(_, why)| why)))? {
                Event::Signal(SIGWINCH) => {
                    if let Some(terminal) = terminal::describe() {
                        self.guests[0].tell(ToGuest::Resize(terminal));
                    }
                }
                Event::Signal(signal) => return Err(Abort::Signal(signal)),
                Event::Device(rank, news) => {
                    say!("{}'s driver says: {news}", self.guests[rank].name)
                }
                // What comes of it is known once the guest has spoken, or died.
                Event::Report(rank) if self.boots[rank].is_some() => {}
                Event::Down(rank) if self.boots[rank].is_some() => self.boot_again(rank)?,
                Event::Report(rank) => {
                    thread::sleep(REPORT_TIME);
                    return Err(Abort::Guest(rank, REPORTED.into()));
                }
                Event::Message(rank, FromGuest::Failed(why)) => {
                    return Err(Abort::Guest(rank, why));
                }
                Event::Message(rank, FromGuest::Output(stream, bytes)) => {
                    self.output.add(rank, stream, &bytes)?
                }
                event => {
                    if let Event::Down(rank) = event {
                        self.guests[rank].note_down()?;
                    }
                    let finished = done(self, event)?;
                    waiting.retain(|&rank| Some(rank) != finished);
                }
            }
        }
        Ok(())
    }

    fn boot_again(&mut self, rank: usize) -> Result<(), Abort> {
        let boots = self.boots[rank].unwrap_or(BOOTS);
        let Some(cause) = self.guests[rank].cause_of_death() else {
            return Err(Abort::Guest(rank, "QEMU could not run it".into()));
        };
        if boots == BOOTS {
            return Err(Abort::Guest(rank, format!("it died {BOOTS} times before its init ran")));
        }
        say!("{} died before its init ran ({cause}); booting it again", self.guests[rank].name);
        self.boots[rank] = Some(boots + 1);
        self.guests[rank] = self.machine.start(rank, &self.sender).map_err(Abort::Host)?;
        Ok(())
    }

    fn boot(&mut self) -> Result<(), Abort> {
        let limit = Some((BOOT_TIMEOUT, "the guests did not boot"));
        self.wait((0..self.guests.len()).collect(), limit, |run, event| match event {
            Event::Message(rank, FromGuest::Hello) => {
                run.boots[rank] = None;
                if run.guests[rank].has_reported() {
                    return Err(Abort::Guest(rank, REPORTED.into()));
                }
                run.guests[rank].tell(run.machine.boot_message(rank));
                Ok(None)
            }
            Event::Message(rank, FromGuest::Ready) => Ok(Some(rank)),
            Event::Down(rank) => {
                Err(Abort::Guest(rank, "it went down while the guests were booting".into()))
            }
            _ => Ok(None),
        })
    }

    fn execute(&mut self) -> Result<(), Abort> {
        self.device
            .iter()
            .try_for_each(DeviceProcess::inject_immediate_faults)
            .map_err(Abort::Host)?;
        let shell = self.options.command.is_empty();
        let (command, ranks) = match shell {
            true => (["sh", "-c", wire::SHELL].map(OsString::from).into(), 1),
            false => (self.options.command.clone(), self.guests.len()),
        };
        let terminal = terminal::describe().filter(|_| shell);
        let _raw = terminal.as_ref().map(|_| terminal::Raw::enter());
        // Reading a terminal would stop a run that is in the background.
        let has_input = terminal.is_some() || !std::io::stdin().is_terminal();
        self.output = output::Output::new(ranks);
        for (rank, guest) in self.guests.iter().enumerate().take(ranks) {
            guest.tell(ToGuest::Start { command: command.clone(), terminal: terminal.clone() });
            if rank == 0 && has_input {
                let channel = guest.channel();
                thread::spawn(move || {
                    wire::forward_input(|input| channel.send(input).map_err(std::io::Error::other))
                });
            } else {
                guest.tell(ToGuest::Input(Vec::new()));
            }
        }

        let mut running: Vec<usize> = (0..ranks).collect();
        self.wait(running.clone(), None, |run, event| {
            let (rank, status) = match event {
                Event::Message(rank, FromGuest::Exit(status)) => (rank, status),
                Event::Down(rank) if running.contains(&rank) => {
                    say!("{} went down before the command ended", run.guests[rank].name);
                    (rank, WENT_DOWN)
                }
                _ => return Ok(None),
            };
            running.retain(|&other| other != rank);
            run.status = if run.status == 0 { status } else { run.status };
            Ok(Some(rank))
        })
    }

    /// Makes sure that nothing which a kernel or the device has to report goes unseen.
    fn finish(&mut self) -> Result<(), Abort> {
        let up: Vec<usize> =
            (0..self.guests.len()).filter(|&rank| self.guests[rank].is_up()).collect();
        up.iter().for_each(|&rank| self.guests[rank].tell(ToGuest::Finish));
        self.wait(
            up,
            Some((FINISH_TIMEOUT, "a guest stopped answering")),
            |_, event| match event {
                Event::LogEnd(rank) | Event::Down(rank) => Ok(Some(rank)),
                _ => Ok(None),
            },
        )?;
        self.device.iter_mut().try_for_each(DeviceProcess::check).map_err(Abort::Host)
    }

    fn explain(&self, abort: Abort) -> u8 {
        match abort {
            Abort::Signal(signal) => return 128 + signal as u8,
            Abort::Host(why) => say!("{why:#}"),
            Abort::Guest(rank, why) => {
                self.guests[rank].show_log();
                say!("{} failed: {why}", self.guests[rank].name);
            }
            Abort::Timeout(why) => {
                self.guests.iter().for_each(Guest::show_log);
                say!("{why}");
                return TIMED_OUT;
            }
        }
        FAILED
    }
}

pub(crate) fn run(options: &RunOptions) -> Result<u8> {
    let bench = Workbench::find()?;
    if options.cpu.as_deref() == Some("help") {
        bench.enter(&[], qemu::PROGRAM).args(["-cpu", "help"]).status()?;
        return Ok(0);
    }
    let guests = options.cluster.count();
    // Beside an emulated device there can only be rxe, which comes with the kernel.
    let emulated = options.cluster.devices.iter().position(|device| device.is_emulated());
    let driver = options.module(emulated.unwrap_or(0));
    let kernel = GuestKernel::prepare(&bench, &options.kernel.kernel, driver)?;
    let modules = kernel.modules(driver)?;
    let files = bench.guest_files(&options.root, options.cluster.model() == Some(Model::Roce))?;

    let (sender, events) = mpsc::sync_channel(BACKLOG);
    let (mut signals, relay) = (Signals::new([SIGINT, SIGTERM, SIGHUP, SIGWINCH])?, sender.clone());
    thread::spawn(move || {
        signals.forever().try_for_each(|signal| relay.send(Event::Signal(signal)))
    });
    let dir = RunDir::new()?;
    gdb::offer(dir.path(), &kernel, &modules)?;
    let seed = options.model.seed.unwrap_or_else(|| fastrand::u32(..).into());
    let device = (options.cluster.model())
        .map(|_| DeviceProcess::start(options, seed, dir.path()))
        .transpose()?;
    let mtu = device.as_ref().and_then(|device| device.mtu);
    let mtu = mtu.map_or_else(|| ethernet::start(&options.cluster, dir.path()), Ok)?;
    let machine = Machine::new(options, &bench, &kernel, (&files, &modules), dir.path(), mtu)?;
    let mut run = Run {
        options,
        events,
        deadline: options
            .timeout
            .map(|seconds| Instant::now() + Duration::from_secs(seconds as u64)),
        guests: (0..guests).map(|rank| machine.start(rank, &sender)).collect::<Result<_>>()?,
        boots: vec![Some(1); guests],
        machine,
        sender,
        device,
        output: output::Output::new(guests),
        status: 0,
    };

    let result = run.boot().and_then(|()| run.execute()).and_then(|()| run.finish());
    let result = result.and(run.output.finish());
    let interrupted = matches!(result, Err(Abort::Signal(_)));
    let status = result.map_or_else(|abort| run.explain(abort), |()| run.status);
    if status != 0 && !interrupted && run.device.is_some() {
        say!("the run failed with status {status}; its --seed was {seed}");
    }
    Ok(status)
}
