// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Carries out what the supervisor decides, and tells it what happens. Nothing here waits for a
//! guest, for the device or for a reader.

use super::{
    commands::Commands,
    device::DeviceProcess,
    guest::Guest,
    input::{Input, Queue, Source},
    outcome::Outcome,
    printer::{Order, Printer},
    qemu::Machine,
    report::Captures,
    sessions::Sessions,
    supervisor::{Action, Event, News, Plan, Supervisor},
};
use anyhow::Result;
use ferry_protocol::{
    terminal,
    wire::{ToGuest, ToJob},
};
use ferry_server::recording;
use rustix::process::Signal;
use std::{collections::VecDeque, thread};

/// What the guests are for.
pub(super) enum Work {
    Commands(Commands),
    Sessions(Sessions),
}

impl Work {
    pub(super) fn into_captures(self) -> Captures {
        match self {
            Self::Commands(commands) => commands.captures,
            Self::Sessions(_) => Captures::default(),
        }
    }
}

pub(super) struct Cluster<'a> {
    pub(super) machine: Machine<'a>,
    /// Before the device, which they must not outlive.
    pub(super) guests: Vec<Guest>,
    pub(super) device: Option<DeviceProcess>,
    pub(super) printer: Printer,
    pub(super) queue: &'a mut Queue,
    pub(super) work: &'a mut Work,
}

impl Cluster<'_> {
    /// Returns the outcome, and why the trace or the capture is incomplete if one is.
    pub(super) fn supervise(&mut self, plan: Plan) -> (Outcome, Option<String>) {
        let (mut supervisor, mut actions) = Supervisor::start(plan, self.queue.now());
        let mut events = VecDeque::new();
        let mut recording_failure = None;
        while !supervisor.is_done() {
            for action in actions {
                let answer = self.act(action, &supervisor);
                events.extend(answer.unwrap_or_else(|why| Some(Event::Failed(format!("{why:#}")))));
                // A guest that could not be started has no place for the next to follow.
                if matches!(events.back(), Some(Event::Failed(_))) {
                    break;
                }
            }
            let event = events.pop_front().or_else(|| {
                let input = self.queue.next(supervisor.deadline())?;
                self.take(input, &supervisor)
            });
            let event = event.unwrap_or(Event::Tick);
            if let Event::Inspected(found) = &event {
                recording_failure = found.recording_failure.clone().or(recording_failure);
            }
            actions = supervisor.handle(event, self.queue.now());
        }
        // All at once, since each takes a while to go.
        self.guests
            .iter()
            .for_each(|guest| guest.group.signal(Signal::KILL));
        // Without an emulated device, this process writes the capture.
        (
            supervisor.into_outcome(),
            recording_failure.or_else(recording::failure),
        )
    }

    fn boot(&mut self, guest: usize) -> Result<()> {
        let boot = self
            .guests
            .get(guest)
            .map_or(0, |last| last.source.boot + 1);
        // Its NICs serve one QEMU at a time.
        self.guests
            .get(guest)
            .into_iter()
            .for_each(|last| last.group.signal(Signal::KILL));
        let new = Guest::start(&self.machine, Source { guest, boot }, &self.queue.inputs)?;
        match self.guests.get_mut(guest) {
            Some(last) => *last = new,
            None => self.guests.push(new),
        }
        Ok(())
    }

    /// Returns the answer, if that is known at once.
    fn act(&mut self, action: Action, supervisor: &Supervisor) -> Result<Option<Event>> {
        let (guests, inputs) = (&self.guests, self.queue.inputs.clone());
        match (action, &mut *self.work) {
            (Action::Boot(guest), _) => self.boot(guest)?,
            (Action::LeaveKvm, _) => self.machine = self.machine.without_kvm()?,
            (Action::Configure(guest), _) => guests[guest].tell(self.machine.boot_message(guest)),
            (Action::Prepare(seed), _) => match &self.device {
                Some(device) => device.prepare(seed, inputs),
                None => return Ok(Some(Event::Prepared)),
            },
            (Action::Inspect, _) => match &self.device {
                Some(device) => device.inspect(inputs),
                None => return Ok(Some(Event::Inspected(Default::default()))),
            },
            (Action::Start(round, seed), Work::Commands(commands)) => {
                commands.start((round, seed), guests, &self.printer)
            }
            (Action::Serve, Work::Sessions(sessions)) => sessions.open(),
            (Action::Start(..) | Action::Serve, _) => {}
            (Action::Release(guest, id, result), _) => {
                guests[guest].tell(ToGuest::Release(id, result))
            }
            (Action::Settle(guest), _) => guests[guest].tell(ToGuest::Settle),
            (Action::Clean(guest), _) => guests[guest].tell(ToGuest::Clean),
            (Action::ListProcesses(guest), _) => guests[guest].tell(ToGuest::ListProcesses),
            (Action::Drain, work) => {
                if let Work::Commands(commands) = work {
                    commands.close();
                }
                let is_queued = self.printer.give(Order::Drain(supervisor.has_last_words()));
                return Ok((!is_queued).then_some(Event::Drained));
            }
            (Action::Say(words), Work::Sessions(sessions)) if sessions.is_open() => {
                sessions.say(&words)
            }
            (Action::Say(words), _) => drop(self.printer.give(Order::Say(words))),
        }
        Ok(None)
    }

    /// Handles an input, and returns what the supervisor has to know of it.
    fn take(&mut self, input: Input, supervisor: &Supervisor) -> Option<Event> {
        let guests = &self.guests;
        match (input, &mut *self.work) {
            (Input::Event(event), _) => return Some(event),
            // From a QEMU that another has replaced.
            (Input::News(source, _) | Input::Job(source, ..), _)
                if guests
                    .get(source.guest)
                    .is_none_or(|guest| guest.source != source) => {}
            (Input::News(Source { guest, .. }, news), work) => {
                let is_taken = match (&news, work) {
                    (News::LogEnd, Work::Sessions(it)) => it.settle(guest, supervisor.is_serving()),
                    (News::Down(end), Work::Sessions(it)) if supervisor.is_serving() => {
                        it.lose(guest, *end);
                        false
                    }
                    _ => false,
                };
                return (!is_taken).then_some(Event::Guest(guest, news));
            }
            (Input::Job(source, id, message), Work::Commands(commands)) => {
                return commands.hear(source.guest, id, message, &self.printer);
            }
            (Input::Job(source, id, message), Work::Sessions(sessions)) => {
                sessions.hear(&guests[source.guest], id, message)
            }
            (Input::Written(guest), Work::Commands(commands)) => {
                commands.tell(&guests[guest], ToJob::Written)
            }
            (Input::Client(id, visit), Work::Sessions(sessions)) => {
                return sessions.visit(id, visit, guests);
            }
            (Input::Resize, Work::Commands(commands)) => {
                commands.tell(guests.first()?, ToJob::Resize(terminal::describe()?))
            }
            (Input::Suspend, _) => self.suspend(),
            _ => {}
        }
        None
    }

    /// Ctrl-Z. QEMU stops its guest's clocks, so that no kernel takes the pause for a stall.
    fn suspend(&mut self) {
        let execute = |command| {
            thread::scope(|scope| {
                for guest in &self.guests {
                    scope.spawn(move || guest.execute(command));
                }
            })
        };
        let groups = self
            .guests
            .iter()
            .flat_map(|guest| guest.share_servers.iter().chain([&guest.group]));
        let groups = groups.chain(self.device.as_ref().map(|device| &device.group));
        execute("stop");
        groups.clone().for_each(|group| group.signal(Signal::STOP));
        match self.work {
            Work::Commands(commands) => commands.without_terminal(|| self.queue.suspend()),
            Work::Sessions(_) => self.queue.suspend(),
        }
        groups.for_each(|group| group.signal(Signal::CONT));
        execute("cont");
    }
}
