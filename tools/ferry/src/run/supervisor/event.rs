// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The supervisor's inputs and outputs. Each `usize` that names a guest is its index in the run.
//!
//! The *supervisor* is the state machine that decides what a run does next. The *agent* is Ferry's
//! process in each guest, which sets the guest up and runs commands in it. A *round* is one
//! execution of the user's command in all guests; `--repeat` asks for several. A *share* is a
//! directory of the host that `--share` mounts in the guests.

use crate::suppressions::Suppressions;
use ferry_protocol::{control::Inspection, wire::Process};
use std::time::Duration;

/// What a run is to do.
#[derive(Clone, Default)]
pub(crate) struct Plan {
    /// The guests' names.
    pub(crate) names: Vec<String>,
    /// For each guest, whether it has a command. The list is empty for `ferry up`.
    pub(crate) has_command: Vec<bool>,
    /// Whether each line of output begins with its guest's name.
    pub(crate) prefixes_output: bool,
    /// The emulated device's random seed in the first round. Each later round adds 1.
    pub(crate) seed: u64,
    /// How many times the command runs. It is 0 for `ferry up`.
    pub(crate) rounds: usize,
    /// Whether the first command that fails ends the run.
    pub(crate) fail_fast: bool,
    /// The files of `--suppress`, which list the mistakes that `--check` is not to report.
    pub(crate) suppressions: Vec<Suppressions>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) has_emulated_device: bool,
    /// Whether the guests start under KVM, but may get emulated CPUs (QEMU's TCG) if KVM fails.
    pub(crate) can_fall_back_to_tcg: bool,
    /// How many guests may boot at the same time. `None` is no limit.
    pub(crate) max_parallel_boots: Option<usize>,
    /// Set for `ferry up`, which serves clients until it has had none for this long.
    pub(crate) idle_timeout: Option<Duration>,
}

/// How a child process has ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ProcessEnd {
    /// It exited with status 0. For a QEMU, that means that its guest has powered off or rebooted.
    Clean,
    /// It exited with this other status.
    Status(i32),
    /// This signal killed it.
    Signal(i32),
}

impl ProcessEnd {
    /// Describes an abnormal end as "status N" or "signal N".
    pub(crate) fn failure(self) -> Option<String> {
        match self {
            Self::Clean => None,
            Self::Status(status) => Some(format!("status {status}")),
            Self::Signal(signal) => Some(format!("signal {signal}")),
        }
    }
}

/// Something that has happened in or to one guest.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum GuestEvent {
    /// The kernel has booted, and the agent waits for its settings.
    AgentStarted,
    /// The agent has set the guest up, or has killed the processes of the last round.
    Ready,
    /// The guest cannot go on, for this reason.
    Failed(String),
    /// The command of `ferry run` has exited with this status.
    CommandExited(u8),
    /// The `ferry-barrier` process with this id has begun to wait for all guests to call that
    /// command.
    BarrierEnter(u64),
    /// The `ferry-barrier` process with this id has exited before its release.
    BarrierLeave(u64),
    /// These processes were still running when the run timed out.
    Processes(Vec<Process>),
    /// The kernel has begun a warning, an oops or a sanitizer's report with this line.
    KernelReport(String),
    /// The shares have been written back, and all earlier kernel messages have arrived.
    Synced,
    /// The RDMA driver has logged that its device has stopped, or has been reset.
    DriverMessage(String),
    /// The kernel has killed a process or failed an allocation, as described.
    OutOfMemory(String),
    /// KVM cannot run the guest any further, and QEMU has printed this line. QEMU does not end.
    KvmFailed(String),
    /// QEMU has ended. No other event follows from its console or its agent.
    Down(ProcessEnd),
}

/// An input of the supervisor.
#[derive(Clone, Debug)]
pub(crate) enum Event {
    Guest(usize, GuestEvent),
    /// The answer to [`Action::PrepareDevice`].
    DevicePrepared,
    /// The answer to [`Action::InspectDevice`].
    Inspected(Inspection),
    /// The answer to [`Action::DrainOutput`].
    OutputDrained,
    /// Something on the host has failed, for this reason.
    Failed(String),
    /// A signal that ends the run has arrived.
    Signal(i32),
    /// The cluster of `ferry up` has this many clients.
    ClientCount(usize),
    /// `ferry down` has connected.
    ShutdownRequested,
    /// Nothing has happened, but time has passed.
    Tick,
}

/// An output of the supervisor. Carrying one out must never block; its answer comes as an event.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Action {
    /// Start a guest's QEMU, in place of any earlier one. The answer is
    /// [`GuestEvent::AgentStarted`].
    Boot(usize),
    /// Use emulated CPUs for all later boots.
    FallBackToTcg,
    /// Send a guest's agent its settings. The answer is [`GuestEvent::Ready`].
    Configure(usize),
    /// Inject the faults of the next round. The answer is [`Event::DevicePrepared`].
    PrepareDevice {
        /// The round's seed, or `None` for the first round, whose seed the device server already
        /// has.
        new_seed: Option<u64>,
    },
    /// Start the commands. Each guest's answer is [`GuestEvent::CommandExited`].
    StartRound {
        round: usize,
        seed: u64,
        /// Whether the round before has failed, so that `--report` needs its output.
        previous_failed: bool,
    },
    /// Begin to run the commands of `ferry on`.
    AcceptClients,
    /// End the wait of a `ferry-barrier` process. An error says why the barrier cannot complete.
    ReleaseWaiter {
        guest: usize,
        waiter: u64,
        result: Result<(), String>,
    },
    /// Have a guest write its shares back and flush its kernel log. The answer is
    /// [`GuestEvent::Synced`].
    Sync(usize),
    /// Kill the user's processes in a guest. The answer is [`GuestEvent::Ready`].
    KillProcesses(usize),
    /// Ask a guest what it is still running. The answer is [`GuestEvent::Processes`].
    ListProcesses(usize),
    /// Ask the emulated device for its counters, its errors and what `--check` has found. The
    /// answer is [`Event::Inspected`].
    InspectDevice,
    /// Write all output that has arrived. The answer is [`Event::OutputDrained`].
    DrainOutput,
    /// Print lines of Ferry's own.
    Print(String),
}
