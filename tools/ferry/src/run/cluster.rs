// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The main loop of a run, which connects the supervisor to the real world.
//!
//! The loop turns messages from the other threads into the supervisor's events, and carries out the
//! supervisor's actions. It waits for its queue, and not for a guest, for the device server or for
//! a reader of the output. The exceptions are short: on Ctrl-Z it waits for the QEMUs to pause, and
//! when it boots a guest again, for the killed processes to exit.
//!
//! The *supervisor* is the state machine that decides what a run does next. The *device server* is
//! the host process that emulates the RDMA NICs of all guests. A *job* is one command in a guest,
//! with its input, output and exit status. To *sync*, a guest writes its shared directories back
//! and flushes its kernel log.

use super::{
    captures::Captures,
    commands::Commands,
    device::DeviceProcess,
    guest::Guest,
    machine::Machine,
    outcome::Outcome,
    printer::{PrintRequest, Printer},
    process_group::ProcessGroup,
    qmp,
    queue::{BootId, Message, Queue},
    sessions::Sessions,
    supervisor::{Action, Event, GuestEvent, Plan, Supervisor},
};
use anyhow::Result;
use ferry_protocol::{
    terminal,
    wire::{FromJob, ToGuest, ToJob},
};
use ferry_server::recording;
use rustix::process::Signal;
use std::{collections::VecDeque, thread};

/// Where the guests' commands come from.
pub(super) enum Workload {
    /// The command line of `ferry run`.
    Commands(Commands),
    /// The `ferry on` clients of a `ferry up`.
    Sessions(Sessions),
}

impl Workload {
    /// Returns the output that has been kept for `--report`.
    pub(super) fn into_captures(self) -> Captures {
        match self {
            Self::Commands(commands) => commands.captures,
            Self::Sessions(_) => Captures::default(),
        }
    }
}

/// The processes and threads of a run. Dropping it kills the processes.
pub(super) struct Cluster<'a> {
    pub(super) machine: Machine<'a>,
    /// The guests that have been started. They are declared before the device server, so that they
    /// are killed first.
    pub(super) guests: Vec<Guest>,
    /// The device server, or `None` if no guest has an emulated NIC.
    pub(super) device: Option<DeviceProcess>,
    pub(super) printer: Printer,
    /// The error, if the file of `--trace` or `--pcap` could not be written in full.
    pub(super) recording_failure: Option<String>,
    pub(super) queue: &'a mut Queue,
    pub(super) workload: &'a mut Workload,
}

impl Cluster<'_> {
    /// Runs the main loop until the supervisor is done, and then kills the guests.
    pub(super) fn supervise(&mut self, plan: Plan) -> Outcome {
        let (mut supervisor, mut actions) = Supervisor::start(plan, self.queue.now());
        // The events that answer those actions which completed at once. The supervisor gets them
        // before any message in the queue.
        let mut immediate_events = VecDeque::new();
        while !supervisor.is_done() {
            for action in actions {
                match self.perform(action, &supervisor) {
                    Ok(event) => immediate_events.extend(event),
                    // The remaining actions are dropped, since they may refer to a guest that could
                    // not be started.
                    Err(error) => {
                        immediate_events.push_back(Event::Failed(format!("{error:#}")));
                        break;
                    }
                }
            }
            let event = match immediate_events.pop_front() {
                Some(event) => event,
                None => self.wait_for_event(&supervisor),
            };
            if let Event::Inspected(inspection) = &event {
                if inspection.recording_failure.is_some() {
                    self.recording_failure = inspection.recording_failure.clone();
                }
            }
            actions = supervisor.handle(event, self.queue.now());
        }

        // Each QEMU takes a while to exit, so all get the signal before any is waited for.
        for guest in &self.guests {
            guest.qemu.signal(Signal::KILL);
        }
        // Without an emulated device, this process writes the file of `--pcap`.
        if self.recording_failure.is_none() {
            self.recording_failure = recording::failure();
        }
        supervisor.into_outcome()
    }

    /// Waits for one message, or for the supervisor's deadline.
    fn wait_for_event(&mut self, supervisor: &Supervisor) -> Event {
        let Some(message) = self.queue.receive(supervisor.deadline()) else {
            return Event::Tick;
        };
        self.handle_message(message, supervisor)
            .unwrap_or(Event::Tick)
    }

    /// Starts the QEMU of the guest at `index`, in place of any earlier one.
    fn boot(&mut self, index: usize) -> Result<()> {
        let mut attempt = 0;
        if let Some(previous) = self.guests.get(index) {
            attempt = previous.id.attempt + 1;
            // An emulated NIC serves one QEMU at a time, so the old QEMU must go first.
            previous.qemu.signal(Signal::KILL);
        }
        let id = BootId {
            guest: index,
            attempt,
        };
        let guest = Guest::start(&self.machine, id, &self.queue.sender())?;
        match self.guests.get_mut(index) {
            Some(previous) => *previous = guest,
            // The supervisor starts the guests in the order of their indices.
            None => self.guests.push(guest),
        }
        Ok(())
    }

    /// Carries out one action. Returns the event that answers it, if that is known at once.
    fn perform(&mut self, action: Action, supervisor: &Supervisor) -> Result<Option<Event>> {
        match action {
            Action::Boot(guest) => self.boot(guest)?,
            Action::FallBackToTcg => self.machine = self.machine.with_tcg()?,
            Action::Configure(guest) => {
                let boot = self.machine.boot_settings(guest);
                self.guests[guest].send(ToGuest::Boot(boot));
            }
            Action::PrepareDevice { new_seed } => match &self.device {
                Some(device) => device.prepare(new_seed, self.queue.sender()),
                None => return Ok(Some(Event::DevicePrepared)),
            },
            Action::InspectDevice => match &self.device {
                Some(device) => device.inspect(self.queue.sender()),
                None => return Ok(Some(Event::Inspected(Default::default()))),
            },
            Action::StartRound {
                round,
                seed,
                previous_failed,
            } => {
                if let Workload::Commands(commands) = self.workload {
                    if previous_failed {
                        commands.captures.mark_round_failed();
                    }
                    commands.start_round(round, seed, &self.guests, &self.printer);
                }
            }
            Action::AcceptClients => {
                if let Workload::Sessions(sessions) = self.workload {
                    sessions.set_ready();
                }
            }
            Action::ReleaseWaiter {
                guest,
                waiter,
                result,
            } => self.guests[guest].send(ToGuest::BarrierRelease { waiter, result }),
            Action::Sync(guest) => self.guests[guest].send(ToGuest::Sync),
            Action::KillProcesses(guest) => self.guests[guest].send(ToGuest::KillProcesses),
            Action::ListProcesses(guest) => self.guests[guest].send(ToGuest::ListProcesses),
            Action::DrainOutput => return Ok(self.drain_output(supervisor)),
            Action::Print(text) => match self.workload {
                Workload::Sessions(sessions) if sessions.is_ready() => sessions.broadcast(&text),
                _ => self.printer.submit(PrintRequest::Notice(text)),
            },
        }
        Ok(None)
    }

    /// Stops taking the commands' output, and asks the printer, the thread that writes that output,
    /// to report when it has written all. Returns the event at once if the printer cannot be asked.
    fn drain_output(&mut self, supervisor: &Supervisor) -> Option<Event> {
        if let Workload::Commands(commands) = self.workload {
            commands.end_round();
        }
        let summary_follows = supervisor.has_failed();
        match self
            .printer
            .try_submit(PrintRequest::Drain { summary_follows })
        {
            Ok(()) => None,
            // The printer will never answer, so the run must not wait for it.
            Err(_) => Some(Event::OutputDrained),
        }
    }

    /// Returns false for a QEMU that has been replaced by another boot of the same guest.
    fn is_current(&self, id: BootId) -> bool {
        let guest = self.guests.get(id.guest);
        guest.is_some_and(|guest| guest.id == id)
    }

    /// Handles a message from another thread. Returns the event for the supervisor, if there is
    /// one.
    fn handle_message(&mut self, message: Message, supervisor: &Supervisor) -> Option<Event> {
        match message {
            Message::Event(event) => return Some(event),
            Message::Guest(id, _) | Message::Job(id, ..) if !self.is_current(id) => {}
            Message::Guest(id, event) => {
                return self.handle_guest_event(id.guest, event, supervisor);
            }
            Message::Job(id, job, message) => return self.handle_job(id.guest, job, message),
            Message::Client(client, event) => {
                if let Workload::Sessions(sessions) = self.workload {
                    return sessions.handle_client(client, event, &self.guests);
                }
            }
            Message::OutputWritten(guest) => self.send_to_command(guest, ToJob::OutputAck),
            Message::TerminalResized => {
                // Only the guest with index 0 can have an interactive shell.
                if let Some(terminal) = terminal::current() {
                    self.send_to_command(0, ToJob::Resize(terminal));
                }
            }
            Message::Suspend => self.suspend(),
        }
        None
    }

    /// Under `ferry up`, first applies a guest's event to the `ferry on` clients. Returns the event
    /// for the supervisor, unless the event was only the sync that a client's exit status was
    /// waiting for.
    fn handle_guest_event(
        &mut self,
        guest: usize,
        event: GuestEvent,
        supervisor: &Supervisor,
    ) -> Option<Event> {
        if let Workload::Sessions(sessions) = self.workload {
            match event {
                GuestEvent::Synced => {
                    if let Some(exit) = sessions.take_pending_exit(guest) {
                        // The supervisor stops serving if the kernel has reported a fault. The
                        // client then gets the cluster's summary instead of its command's status.
                        if supervisor.is_serving() {
                            sessions.report_exit(exit);
                        }
                        return None;
                    }
                }
                GuestEvent::Down(end) if supervisor.is_serving() => {
                    sessions.handle_guest_down(guest, end);
                }
                _ => {}
            }
        }
        Some(Event::Guest(guest, event))
    }

    /// Passes a job's message from the guest at index `guest` to the workload. Returns the event
    /// for the supervisor, if there is one.
    fn handle_job(&mut self, guest: usize, job: u64, message: FromJob) -> Option<Event> {
        match self.workload {
            Workload::Commands(commands) => {
                let event = commands.handle_job(guest, job, message, &self.printer)?;
                Some(Event::Guest(guest, event))
            }
            Workload::Sessions(sessions) => {
                sessions.handle_job(&self.guests[guest], job, message);
                None
            }
        }
    }

    /// Sends a message to the command of `ferry run` in one guest.
    fn send_to_command(&self, index: usize, message: ToJob) {
        let Workload::Commands(commands) = &*self.workload else {
            return;
        };
        if let Some(guest) = self.guests.get(index) {
            commands.send(guest, message);
        }
    }

    /// Sends a QMP command to all QEMUs at once, and waits for their answers.
    fn execute_in_all(&self, command: &str) {
        thread::scope(|scope| {
            for guest in &self.guests {
                scope.spawn(|| qmp::execute(&guest.qmp_socket, command));
            }
        });
    }

    /// Sends `signal` to every virtiofsd and QEMU, and to the device server.
    fn signal_all_processes(&self, signal: Signal) {
        let mut groups: Vec<&ProcessGroup> = Vec::new();
        for guest in &self.guests {
            groups.extend(&guest.virtiofsds);
            groups.push(&guest.qemu);
        }
        if let Some(device) = &self.device {
            groups.push(&device.group);
        }
        for group in groups {
            group.signal(signal);
        }
    }

    /// Handles Ctrl-Z: stops every process of the run, and returns once this process has been
    /// continued.
    fn suspend(&mut self) {
        // QMP's `stop` halts the guests' clocks too, so that no kernel mistakes the pause for a
        // stall.
        self.execute_in_all("stop");
        self.signal_all_processes(Signal::STOP);
        match self.workload {
            Workload::Commands(commands) => commands.without_raw_mode(|| self.queue.suspend()),
            Workload::Sessions(_) => self.queue.suspend(),
        }
        self.signal_all_processes(Signal::CONT);
        self.execute_in_all("cont");
    }
}
