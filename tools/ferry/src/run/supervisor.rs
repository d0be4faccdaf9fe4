// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The state machine that decides what a run does next.
//!
//! The supervisor has no I/O, clock or thread. It is given each [`Event`] with the current time,
//! and answers with [`Action`]s. So nothing can block it, and tests can drive it through any
//! history.
//!
//! ```text
//! Booting ─► Preparing ─► Running or Serving ─► Syncing ─► Inspecting ─► Draining ─► Done
//!                ▲                                                          │
//!                └────────────────────────── Cleaning ◄─────────────────────┘ next round
//!
//! on a failure, a signal or a timeout:  any phase ─► Diagnosing ─► Flushing ─► Done
//! ```
//!
//! Each name is a phase. `ferry run` goes through `Running`, and `ferry up` through `Serving`.
//! Three shortcuts are not drawn: a DMA fault leads from `Inspecting` straight to `Flushing`, a
//! signal in `Diagnosing` or `Flushing` leads to `Done`, and so does `ferry down` before `Serving`.
//!
//! This file has the state and the dispatch of events. [`boot`] has `Booting`, [`round`] has
//! `Preparing` to `Cleaning`, and [`abort`] has `Diagnosing` and `Flushing`. A guest is named by
//! its index in the run.
//!
//! A *round* is one execution of the user's command in all guests; `--repeat` asks for several. The
//! *agent* is Ferry's process in each guest, which sets the guest up and runs commands in it. The
//! *device server* is the host process that emulates the RDMA NICs of all guests. A *share* is a
//! directory of the host that `--share` mounts in the guests. A *finding* is a mistake in a
//! program's use of RDMA that `ferry run --check` has detected.

mod abort;
mod barrier;
mod boot;
mod event;
mod round;
#[cfg(test)]
mod tests;

pub(super) use event::{Action, Event, GuestEvent, Plan, ProcessEnd};

use super::outcome::{Abort, Incident, Outcome, WENT_DOWN};
use barrier::Barrier;
use ferry_protocol::{FAILED, check};
use std::{collections::HashMap, mem, time::Duration};

/// How long a guest or the device server may take to answer a request between commands.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
/// An *incident* is a problem that a guest's kernel or its device reports. A guest can cause any
/// number of them, so beyond this number none is recorded, and a driver's messages are not printed
/// either.
const MAX_INCIDENTS: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    /// The guests boot, and their agents set them up.
    Booting,
    /// The device server gets the seed and the faults of the next round.
    Preparing,
    /// The commands of `ferry run` are running.
    Running,
    /// The guests that `ferry up` has left running take commands from clients such as `ferry on`.
    Serving,
    /// The guests write their shares back, and the rest of their kernel logs arrives.
    Syncing,
    /// The device server reports its counters and findings.
    Inspecting,
    /// The rest of the round's output is written.
    Draining,
    /// The guests kill what the round has left running.
    Cleaning,
    /// The run has been aborted, and collects what may explain that.
    Diagnosing,
    /// The rest of an aborted run's output is written.
    Flushing,
    Done,
}

/// What the supervisor knows about one guest.
#[derive(Clone, Default)]
struct GuestState {
    /// How many times the guest has been started. It is 0 while the guest waits for others to
    /// finish booting.
    boot_attempts: usize,
    has_agent_started: bool,
    is_down: bool,
    /// Whether the current phase is waiting for this guest's answer.
    is_awaited: bool,
    /// The first line of the kernel's first warning or oops.
    kernel_report: Option<String>,
    /// Whether the guest has run out of memory in the current round.
    ran_out_of_memory: bool,
}

/// The state of a run.
pub(super) struct Supervisor {
    /// The run's settings, from the command line.
    plan: Plan,
    phase: Phase,
    /// When the current phase times out. The run's own timeout applies as well.
    phase_deadline: Option<Duration>,
    /// The time of the event that is being handled.
    now: Duration,
    guests: Vec<GuestState>,
    /// The processes that are waiting in `ferry-barrier` for all guests to call that command.
    barrier: Barrier,
    /// Whether an [`Action::InspectDevice`] is still unanswered.
    awaits_inspection: bool,
    outcome: Outcome,
    /// The position of each finding in `outcome.findings`.
    finding_indices: HashMap<check::Identity, usize>,
    /// The actions that the event which is being handled has caused so far.
    actions: Vec<Action>,
}

impl Supervisor {
    /// Creates a supervisor, and returns it with its first actions. All times count from the run's
    /// start.
    pub(super) fn start(plan: Plan, now: Duration) -> (Self, Vec<Action>) {
        let guest_count = plan.names.len();
        let outcome = Outcome {
            names: plan.names.clone(),
            seed: plan.seed,
            seed_matters: plan.has_emulated_device,
            ..Default::default()
        };
        let mut supervisor = Self {
            plan,
            phase: Phase::Booting,
            phase_deadline: None,
            now,
            guests: vec![GuestState::default(); guest_count],
            barrier: Barrier::new(guest_count),
            awaits_inspection: false,
            outcome,
            finding_indices: HashMap::new(),
            actions: Vec::new(),
        };
        supervisor.boot_all();
        let actions = mem::take(&mut supervisor.actions);
        (supervisor, actions)
    }

    /// Returns the time at which the supervisor needs an [`Event::Tick`], if nothing else happens.
    pub(super) fn deadline(&self) -> Option<Duration> {
        // After an abort, only the deadlines of `Diagnosing` and `Flushing` count.
        let run_deadline = self.plan.timeout.filter(|_| self.outcome.abort.is_none());
        let deadlines = [self.phase_deadline, run_deadline];
        deadlines.into_iter().flatten().min()
    }

    /// Returns whether this is a healthy cluster of `ferry up` that is taking commands.
    pub(super) fn is_serving(&self) -> bool {
        self.phase == Phase::Serving
    }

    pub(super) fn has_failed(&self) -> bool {
        self.outcome.status() != 0
    }

    pub(super) fn is_done(&self) -> bool {
        self.phase == Phase::Done
    }

    pub(super) fn into_outcome(self) -> Outcome {
        Outcome {
            duration: self.now,
            ..self.outcome
        }
    }

    /// Handles one event, and returns the actions to carry out. An event that does not fit the
    /// current phase is ignored.
    pub(super) fn handle(&mut self, event: Event, now: Duration) -> Vec<Action> {
        self.now = now;
        match (event, self.phase) {
            (_, Phase::Done) => {}
            (Event::Guest(guest, event), _) => self.handle_guest_event(guest, event),
            (Event::DevicePrepared, Phase::Preparing) => self.start_round(),
            (Event::Inspected(inspection), _) if self.awaits_inspection => {
                self.handle_inspection(inspection);
            }
            (Event::OutputDrained, Phase::Draining) => self.continue_after_round(),
            (Event::OutputDrained, Phase::Flushing) => self.finish(),
            (Event::Failed(reason), _) => self.abort(Abort::new(FAILED, reason)),
            (Event::Signal(signal), _) => self.handle_signal(signal),
            // The idle timeout runs only while there is no client.
            (Event::ClientCount(0), Phase::Serving) => {
                self.enter(Phase::Serving, self.plan.idle_timeout);
            }
            (Event::ClientCount(_), Phase::Serving) => self.enter(Phase::Serving, None),
            (Event::ShutdownRequested, Phase::Serving) => self.sync_guests(),
            (Event::ShutdownRequested, Phase::Booting | Phase::Preparing) => self.finish(),
            _ => {}
        }
        // The deadline is checked after every event, so that a flood of events cannot postpone it.
        if !self.is_done() && self.deadline().is_some_and(|deadline| deadline <= now) {
            self.handle_deadline();
        }
        mem::take(&mut self.actions)
    }

    /// Switches to `phase`, which may last at most `timeout`.
    fn enter(&mut self, phase: Phase, timeout: Option<Duration>) {
        self.phase = phase;
        self.phase_deadline = timeout.map(|timeout| self.now + timeout);
    }

    fn finish(&mut self) {
        self.enter(Phase::Done, None);
    }

    /// Enters a phase that sends `request` to each guest that is up, and waits for all their
    /// answers.
    fn ask_all_guests(&mut self, phase: Phase, timeout: Duration, request: fn(usize) -> Action) {
        self.enter(phase, Some(timeout));
        for (index, guest) in self.guests.iter_mut().enumerate() {
            guest.is_awaited = !guest.is_down;
            if guest.is_awaited {
                self.actions.push(request(index));
            }
        }
        self.advance_if_complete();
    }

    fn awaited_guests(&self) -> Vec<usize> {
        (0..self.guests.len())
            .filter(|&guest| self.guests[guest].is_awaited)
            .collect()
    }

    /// Stops waiting for a guest, because it has answered or is down.
    fn mark_answered(&mut self, guest: usize) {
        self.guests[guest].is_awaited = false;
        self.advance_if_complete();
    }

    /// Moves on to the next phase if the current one has all of its answers.
    fn advance_if_complete(&mut self) {
        if self.guests.iter().any(|guest| guest.is_awaited) {
            return;
        }
        match self.phase {
            Phase::Booting | Phase::Cleaning => self.prepare_round(),
            Phase::Running => self.sync_guests(),
            Phase::Syncing => self.inspect_device(),
            // Nothing marks the end of a kernel's warning or oops, so after one the phase lasts
            // until its deadline.
            Phase::Diagnosing if !self.awaits_inspection && !self.has_kernel_report() => {
                self.flush();
            }
            _ => {}
        }
    }

    fn has_kernel_report(&self) -> bool {
        let mut guests = self.guests.iter();
        guests.any(|guest| guest.kernel_report.is_some())
    }

    fn name(&self, guest: usize) -> String {
        self.plan.names[guest].clone()
    }

    fn print(&mut self, text: String) {
        self.actions.push(Action::Print(text));
    }

    fn has_room_for_incident(&self) -> bool {
        self.outcome.incidents.len() < MAX_INCIDENTS
    }

    fn record_incident(&mut self, kind: &'static str, guest_name: &str, message: &str) {
        if self.has_room_for_incident() {
            self.outcome.incidents.push(Incident {
                kind,
                guest: guest_name.into(),
                seed: self.outcome.latest_seed(),
                message: message.into(),
            });
        }
    }

    fn handle_guest_event(&mut self, guest: usize, event: GuestEvent) {
        let state = &self.guests[guest];
        match (event, self.phase) {
            (GuestEvent::AgentStarted, Phase::Booting) => self.configure(guest),
            (GuestEvent::Ready, Phase::Booting) if state.has_agent_started => {
                self.boot_next();
                self.mark_answered(guest);
            }
            (GuestEvent::Ready, Phase::Cleaning) => self.mark_answered(guest),
            (GuestEvent::Synced, Phase::Syncing) => self.mark_answered(guest),
            (GuestEvent::Failed(reason), _) => self.fail_guest(guest, &reason),
            (GuestEvent::CommandExited(status), _) => self.handle_command_exit(guest, status),
            (GuestEvent::BarrierEnter(waiter), _) => {
                self.barrier.enter(guest, waiter, &mut self.actions);
            }
            (GuestEvent::BarrierLeave(waiter), _) => self.barrier.leave(guest, waiter),
            (GuestEvent::Processes(processes), Phase::Diagnosing) if state.is_awaited => {
                self.handle_process_list(guest, &processes);
            }
            (GuestEvent::KernelReport(line), _) => self.handle_kernel_report(guest, line),
            (GuestEvent::DriverMessage(message), _) if self.has_room_for_incident() => {
                let name = self.name(guest);
                self.record_incident("driver", &name, &message);
                self.print(format!("{name}'s driver reports: {message}"));
            }
            (GuestEvent::OutOfMemory(description), _) if !state.ran_out_of_memory => {
                let name = self.name(guest);
                self.guests[guest].ran_out_of_memory = true;
                self.record_incident("out-of-memory", &name, &description);
                self.print(format!(
                    "{name} ran out of memory ({description}); --memory gives it more"
                ));
            }
            (GuestEvent::KvmFailed(line), Phase::Booting) if self.plan.can_fall_back_to_tcg => {
                self.fall_back_to_tcg(&line);
            }
            (GuestEvent::KvmFailed(line), _) => {
                let reason = format!("KVM has stopped it ({line}); --accel tcg runs without KVM");
                self.fail_guest(guest, &reason);
            }
            (GuestEvent::Down(end), _) => self.handle_guest_down(guest, end),
            _ => {}
        }
    }

    fn handle_kernel_report(&mut self, guest: usize, line: String) {
        self.guests[guest].kernel_report = Some(line);
        // A warning or an oops from before the agent's start does not fail the run yet. If the
        // guest then dies, the guest is booted again. If its agent starts, `configure` fails the
        // run.
        if self.guests[guest].has_agent_started {
            self.fail_guest_kernel(guest);
        }
    }

    /// Handles the end of a guest's QEMU. `ProcessEnd::Clean` means that the guest has powered off
    /// or rebooted.
    fn handle_guest_down(&mut self, guest: usize, end: ProcessEnd) {
        let name = self.name(guest);
        self.guests[guest].is_down = true;
        match (end, self.phase) {
            (_, Phase::Diagnosing | Phase::Flushing) => self.mark_answered(guest),
            _ if !self.guests[guest].has_agent_started => self.handle_failed_boot(guest, end),
            (ProcessEnd::Status(status), _) => {
                self.fail_guest(guest, &format!("QEMU ended with status {status}"));
            }
            (ProcessEnd::Signal(signal), _) => {
                self.fail_guest(guest, &format!("signal {signal} ended QEMU"));
            }
            (ProcessEnd::Clean, Phase::Booting) => {
                self.fail_guest(guest, "it went down while the guests were booting");
            }
            (ProcessEnd::Clean, Phase::Preparing | Phase::Cleaning) => {
                self.fail_guest(guest, "it went down before the command began");
            }
            // A command may power its guest off on purpose, so the other guests carry on.
            (ProcessEnd::Clean, Phase::Running) if self.guests[guest].is_awaited => {
                self.print(format!("{name} went down before the command ended"));
                self.handle_command_exit(guest, WENT_DOWN);
            }
            (ProcessEnd::Clean, _) => {
                let reason = format!("{name} is down");
                self.barrier.exclude(guest, reason, &mut self.actions);
                self.mark_answered(guest);
            }
        }
    }
}
