// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What the supervisor is told, and what it asks for. Guests go by their index in the run.

use crate::suppressions::Suppressions;
use ferry_protocol::{control::Inspection, wire::Process};
use std::time::Duration;

/// What a run is to do.
#[derive(Clone, Default)]
pub(in crate::run) struct Plan {
    pub(in crate::run) names: Vec<String>,
    /// For each guest, whether it has a command.
    pub(in crate::run) has_command: Vec<bool>,
    /// That of the first round.
    pub(in crate::run) seed: u64,
    pub(in crate::run) rounds: usize,
    pub(in crate::run) fail_fast: bool,
    pub(in crate::run) suppressions: Vec<Suppressions>,
    pub(in crate::run) timeout: Option<Duration>,
    /// The guests are under KVM, but need not be.
    pub(in crate::run) may_leave_kvm: bool,
    /// How many guests may boot at a time; `None` for all.
    pub(in crate::run) boots_at_once: Option<usize>,
    /// In place of running a command, the guests stay until they have had no client for so long.
    pub(in crate::run) idle: Option<Duration>,
}

/// How a QEMU has ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::run) enum End {
    /// Its guest has powered off or reset itself.
    Clean,
    Status(i32),
    Signal(i32),
}

/// Of one guest.
#[derive(Clone, Debug, PartialEq)]
pub(in crate::run) enum News {
    /// Its init runs.
    Hello,
    /// It has been set up, or cleaned.
    Ready,
    Failed(String),
    /// Its command has ended.
    Exit(u8),
    Arrived(u64),
    Left(u64),
    Processes(Vec<Process>),
    /// Its kernel has begun a warning, an oops or a sanitizer's report, with this line.
    Report(String),
    /// Its kernel's log has nothing more from before [`Action::Settle`].
    LogEnd,
    /// Its driver has stopped or restarted its device, in these words.
    Driver(String),
    OutOfMemory(String),
    Down(End),
}

#[derive(Clone, Debug)]
pub(in crate::run) enum Event {
    Guest(usize, News),
    Prepared,
    Inspected(Inspection),
    Drained,
    /// Something on the host has failed.
    Failed(String),
    Signal(i32),
    /// How many clients a cluster that stays has now.
    Clients(usize),
    /// One of them has asked it to end.
    Stop,
    /// Time has passed.
    Tick,
}

/// None of these may make the supervisor's caller wait. Those with an answer name it.
#[derive(Clone, Debug, PartialEq)]
pub(in crate::run) enum Action {
    /// Start a guest's QEMU, in place of the last: `Hello`.
    Boot(usize),
    /// For the boots from now on.
    LeaveKvm,
    /// Tell a guest what it is: `Ready`.
    Configure(usize),
    /// Give the device the faults of a round, and its seed unless it is the first: `Prepared`.
    Prepare(Option<u64>),
    /// Start the commands of a round, which has a number and a seed: `Exit`.
    Start(usize, u64),
    /// Take clients.
    Serve,
    Release(usize, u64, Result<(), String>),
    /// `LogEnd`.
    Settle(usize),
    /// `Ready`.
    Clean(usize),
    /// `Processes`.
    ListProcesses(usize),
    /// `Inspected`.
    Inspect,
    /// Write all output that has come: `Drained`.
    Drain,
    Say(String),
}
