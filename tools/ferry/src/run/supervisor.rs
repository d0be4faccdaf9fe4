// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Decides what a run does next. It has no I/O, clock or thread: it is given events and the time,
//! and answers with actions, so that nothing can keep it from a signal or from the timeout.
//!
//! After the boot each round goes from `Preparing` to `Draining`. Any phase can end in
//! `Diagnosing`, which like all that follows a signal or the timeout has a limit.

mod barrier;
mod boot;
mod ending;
mod event;
mod round;
#[cfg(test)]
mod tests;

pub(super) use event::{Action, End, Event, News, Plan};

use super::outcome::{Abort, Finding, Outcome};
use barrier::Barrier;
use ferry_protocol::{FAILED, check};
use std::{collections::HashMap, time::Duration};

/// As `timeout` has it.
pub(super) const TIMED_OUT: u8 = 124;
/// For a command whose guest powered off or rebooted under it.
pub(super) const WENT_DOWN: u8 = 255;
pub(super) const TIMEOUT_REACHED: &str = "the run reached its --timeout";
/// For a guest or the device to do what it is asked between commands.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
/// More findings than these are neither kept nor said, since a guest can make any number. Those of
/// `--check` do not count, and have no limit.
const MOST_FINDINGS: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Booting,
    Preparing,
    Running,
    /// In place of `Running`, for a cluster that stays.
    Serving,
    /// Whatever the kernels have to report is on its way.
    Settling,
    Inspecting,
    Draining,
    /// Between two rounds.
    Cleaning,
    Diagnosing,
    /// `Draining`, after that.
    Flushing,
    Done,
}

#[derive(Clone, Default)]
struct Guest {
    /// How often it has been booted, until its init has spoken.
    boots: Option<usize>,
    is_down: bool,
    /// The phase waits for its answer.
    is_awaited: bool,
    /// The first line of its kernel's report.
    report: Option<String>,
    /// In this round.
    ran_out_of_memory: bool,
}

pub(super) struct Supervisor {
    plan: Plan,
    phase: Phase,
    /// When the phase ends at the latest, beside the run's timeout.
    limit: Option<Duration>,
    now: Duration,
    guests: Vec<Guest>,
    barrier: Barrier,
    awaits_device: bool,
    outcome: Outcome,
    /// Where each finding of `--check` is in the outcome.
    mistake_indices: HashMap<check::Identity, usize>,
    actions: Vec<Action>,
}

impl Supervisor {
    /// Times count from the run's start.
    pub(super) fn start(plan: Plan, now: Duration) -> (Self, Vec<Action>) {
        let mut new = Self {
            phase: Phase::Booting,
            limit: None,
            now,
            guests: vec![Guest::default(); plan.names.len()],
            barrier: Barrier::new(plan.names.len()),
            awaits_device: false,
            outcome: Outcome {
                names: plan.names.clone(),
                seed: plan.seed,
                ..Default::default()
            },
            mistake_indices: HashMap::new(),
            actions: Vec::new(),
            plan,
        };
        new.boot_all();
        let actions = std::mem::take(&mut new.actions);
        (new, actions)
    }

    /// When it wants a [`Event::Tick`].
    pub(super) fn deadline(&self) -> Option<Duration> {
        let timeout = self.plan.timeout.filter(|_| self.outcome.abort.is_none());
        self.limit.into_iter().chain(timeout).min()
    }

    pub(super) fn is_serving(&self) -> bool {
        self.phase == Phase::Serving
    }

    pub(super) fn has_last_words(&self) -> bool {
        self.outcome.status() != 0
    }

    pub(super) fn is_done(&self) -> bool {
        self.phase == Phase::Done
    }

    pub(super) fn into_outcome(self) -> Outcome {
        Outcome {
            time: self.now,
            ..self.outcome
        }
    }

    pub(super) fn handle(&mut self, event: Event, now: Duration) -> Vec<Action> {
        self.now = now;
        match (event, self.phase) {
            (_, Phase::Done) => {}
            (Event::Guest(guest, news), _) => self.hear(guest, news),
            (Event::Prepared, Phase::Preparing) => self.start_round(),
            (Event::Inspected(found), _) if self.awaits_device => self.take_inspection(found),
            (Event::Drained, Phase::Draining) => self.follow_round(),
            (Event::Drained, Phase::Flushing) => self.enter(Phase::Done, None),
            (Event::Failed(why), _) => self.abort(Abort::new(FAILED, why)),
            (Event::Signal(signal), _) => self.interrupt(signal),
            (Event::Clients(count), Phase::Serving) => {
                self.enter(Phase::Serving, self.plan.idle.filter(|_| count == 0))
            }
            (Event::Stop, Phase::Serving) => self.settle(),
            (Event::Stop, Phase::Booting | Phase::Preparing) => self.enter(Phase::Done, None),
            _ => {}
        }
        // After every event, so that a flood of them cannot put it off.
        if !self.is_done() && self.deadline().is_some_and(|deadline| deadline <= now) {
            self.expire();
        }
        std::mem::take(&mut self.actions)
    }

    fn enter(&mut self, phase: Phase, limit: Option<Duration>) {
        (self.phase, self.limit) = (phase, limit.map(|time| self.now + time));
    }

    /// Enters a phase that waits for an answer from each guest that is up.
    fn ask_all(&mut self, phase: Phase, limit: Duration, question: fn(usize) -> Action) {
        self.enter(phase, Some(limit));
        for (index, guest) in self.guests.iter_mut().enumerate() {
            guest.is_awaited = !guest.is_down;
            self.actions
                .extend(guest.is_awaited.then(|| question(index)));
        }
        self.advance();
    }

    fn awaited(&self) -> Vec<usize> {
        (0..self.guests.len())
            .filter(|&guest| self.guests[guest].is_awaited)
            .collect()
    }

    fn answered(&mut self, guest: usize) {
        self.guests[guest].is_awaited = false;
        self.advance();
    }

    /// Goes on if the phase has all its answers.
    fn advance(&mut self) {
        match self.phase {
            _ if self.guests.iter().any(|guest| guest.is_awaited) => {}
            Phase::Booting | Phase::Cleaning => self.prepare_round(),
            Phase::Running => self.settle(),
            Phase::Settling => self.inspect(),
            Phase::Diagnosing if !self.awaits_device && !self.has_report() => self.flush(),
            _ => {}
        }
    }

    fn has_report(&self) -> bool {
        self.guests.iter().any(|guest| guest.report.is_some())
    }

    fn say(&mut self, words: String) {
        self.actions.push(Action::Say(words));
    }

    /// Says whether there was room for it.
    fn find(&mut self, kind: &'static str, guest: &str, message: &str) -> bool {
        let seed = self
            .outcome
            .rounds
            .last()
            .map_or(self.plan.seed, |round| round.seed);
        let has_room = self.outcome.findings.len() < MOST_FINDINGS;
        let finding = Finding {
            kind,
            guest: guest.into(),
            seed,
            message: message.into(),
        };
        self.outcome.findings.extend(has_room.then_some(finding));
        has_room
    }

    fn hear(&mut self, guest: usize, news: News) {
        let (name, is_awaited) = (
            self.plan.names[guest].clone(),
            self.guests[guest].is_awaited,
        );
        match (news, self.phase) {
            (News::Hello, Phase::Booting) => self.greet(guest),
            (News::Ready, _) if self.guests[guest].boots.is_some() => {}
            (News::Ready, Phase::Booting) => {
                self.boot_next();
                self.answered(guest)
            }
            (News::Ready, Phase::Cleaning) | (News::LogEnd, Phase::Settling) => {
                self.answered(guest)
            }
            (News::Failed(why), _) => self.blame(guest, &why),
            (News::Exit(status), _) => self.end_command(guest, status),
            (News::Arrived(id), _) => self.barrier.arrive(guest, id, &mut self.actions),
            (News::Left(id), _) => self.barrier.leave(guest, id),
            (News::Processes(list), Phase::Diagnosing) if is_awaited => {
                self.take_processes(guest, &list)
            }
            (News::Report(line), _) => {
                self.guests[guest].report = Some(line);
                // Before its init has run, what comes of it is known once it has spoken, or died.
                if self.guests[guest].boots.is_none() {
                    self.blame_kernel(guest);
                }
            }
            (News::Driver(words), _) if self.find("driver", &name, &words) => {
                self.say(format!("{name}'s driver says: {words}"))
            }
            (News::OutOfMemory(words), _) if !self.guests[guest].ran_out_of_memory => {
                self.guests[guest].ran_out_of_memory = true;
                self.find("out-of-memory", &name, &words);
                self.say(format!(
                    "{name} ran out of memory ({words}); --memory gives it more"
                ));
            }
            (News::Down(end), _) => self.lose(guest, end),
            _ => {}
        }
    }

    fn lose(&mut self, guest: usize, end: End) {
        let name = self.plan.names[guest].clone();
        self.guests[guest].is_down = true;
        match (end, self.phase) {
            (_, Phase::Diagnosing | Phase::Flushing) => self.answered(guest),
            _ if self.guests[guest].boots.is_some() => self.boot_again(guest, end),
            (End::Status(status), _) => {
                self.blame(guest, &format!("QEMU ended with status {status}"))
            }
            (End::Signal(signal), _) => self.blame(guest, &format!("signal {signal} ended QEMU")),
            (_, Phase::Booting) => self.blame(guest, "it went down while the guests were booting"),
            (_, Phase::Preparing | Phase::Cleaning) => {
                self.blame(guest, "it went down before the command began")
            }
            (_, Phase::Running) if self.guests[guest].is_awaited => {
                self.say(format!("{name} went down before the command ended"));
                self.end_command(guest, WENT_DOWN);
            }
            _ => {
                self.barrier
                    .lose(guest, format!("{name} is down"), &mut self.actions);
                self.answered(guest);
            }
        }
    }
}
