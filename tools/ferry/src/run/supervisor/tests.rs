// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Drives the supervisor through scripted histories, with no guest and no real clock.
//!
//! The *supervisor* is the state machine that decides what a run does next. A *round* is one
//! execution of the user's command in all guests; `--repeat` asks for several. `plan(guest_count)`
//! gives a run's settings, and `send_from(guest_index, event)` delivers a guest's event and returns
//! the supervisor's actions. The number in an action such as `Boot(0)` is a guest's index too. The
//! commands' exit statuses are arbitrary unless a comment says otherwise.

mod random;

use super::{Action::*, GuestEvent::*, *};
use ferry_protocol::{control::Inspection, wire::Process};

const SECOND: Duration = Duration::from_secs(1);

/// Returns the plan of a run with one round and the arbitrary seed 40, in which every guest has a
/// command.
fn plan(guest_count: usize) -> Plan {
    Plan {
        names: (0..guest_count)
            .map(|index| format!("guest{index}"))
            .collect(),
        has_command: vec![true; guest_count],
        seed: 40,
        rounds: 1,
        has_emulated_device: true,
        ..Default::default()
    }
}

/// A supervisor with a simulated clock.
struct Simulation {
    supervisor: Supervisor,
    now: Duration,
    /// Every action so far.
    actions: Vec<Action>,
}

impl Simulation {
    /// Returns a run whose guests are booting.
    fn new(plan: Plan) -> Self {
        let (supervisor, actions) = Supervisor::start(plan, Duration::ZERO);
        Self {
            supervisor,
            now: Duration::ZERO,
            actions,
        }
    }

    /// Returns a run whose first round has started.
    fn running(plan: Plan) -> Self {
        let mut run = Self::new(plan);
        run.send_from_all(AgentStarted);
        run.send_from_all(Ready);
        run.send(Event::DevicePrepared);
        run
    }

    /// Delivers an event, and returns the actions that it causes.
    fn send(&mut self, event: Event) -> Vec<Action> {
        let actions = self.supervisor.handle(event, self.now);
        self.actions.extend(actions.clone());
        actions
    }

    fn send_from(&mut self, guest: usize, event: GuestEvent) -> Vec<Action> {
        self.send(Event::Guest(guest, event))
    }

    fn send_from_all(&mut self, event: GuestEvent) {
        for guest in 0..self.supervisor.guests.len() {
            self.send_from(guest, event.clone());
        }
    }

    /// Advances the clock to the supervisor's deadline, and returns the actions that this causes.
    fn reach_deadline(&mut self) -> Vec<Action> {
        self.now = self.supervisor.deadline().expect("it would wait for ever");
        self.send(Event::Tick)
    }

    /// Gives the usual answers that follow the exit of a round's commands.
    fn end_round(&mut self) {
        self.send_from_all(Synced);
        self.send(Event::Inspected(Inspection::default()));
        self.send(Event::OutputDrained);
    }

    /// Lets time pass, with no further answer from anyone, until the run is done.
    fn finish(mut self) -> Outcome {
        while !self.supervisor.is_done() {
            self.reach_deadline();
        }
        self.supervisor.into_outcome()
    }

    fn has_printed(&self, text: &str) -> bool {
        self.actions
            .iter()
            .any(|action| matches!(action, Print(line) if line.contains(text)))
    }
}

#[test]
fn a_failed_command_is_reported_at_once_and_again_at_the_timeout() {
    let mut run = Simulation::running(Plan {
        timeout: Some(20 * SECOND),
        ..plan(2)
    });
    run.send_from(1, CommandExited(7));
    assert!(run.has_printed("guest1's command failed with status 7; others are still running"));

    assert_eq!(
        run.reach_deadline(),
        [InspectDevice, ListProcesses(0), ListProcesses(1)]
    );
    let server = Process {
        command: "server".into(),
        is_blocked: false,
    };
    run.send_from(0, Processes(vec![server]));
    run.send_from(1, Processes(Vec::new()));
    run.send(Event::Inspected(Inspection {
        explanation: vec!["the device's explanation".into()],
        ..Default::default()
    }));

    let outcome = run.finish();
    // 124 is the status after a timeout, and 40 is the seed from `plan`.
    let expected = [
        "the device's explanation",
        "guest0 still runs: server",
        "guest1's command failed with status 7",
        "the run reached its --timeout",
        "the run failed with status 124; its --seed was 40",
    ];
    assert_eq!(outcome.summary(), expected);
    assert!(outcome.abort.unwrap().guests_to_log.is_empty());
}

#[test]
fn a_silent_or_blocked_guest_has_its_log_shown() {
    let mut run = Simulation::running(Plan {
        timeout: Some(SECOND),
        ..plan(3)
    });
    run.reach_deadline();
    let blocked = Process {
        command: "rmmod".into(),
        is_blocked: true,
    };
    run.send_from(0, Processes(Vec::new()));
    run.send_from(1, Processes(vec![blocked]));
    // Guest 2 does not answer.
    assert_eq!(run.finish().guests_to_log(), [1, 2]);
}

#[test]
fn fail_fast_gives_the_first_status_without_waiting() {
    let mut run = Simulation::running(Plan {
        fail_fast: true,
        rounds: 5,
        ..plan(2)
    });
    let actions = run.send_from(1, CommandExited(7));
    assert!(actions.ends_with(&[Sync(0), Sync(1)]));
    run.end_round();
    assert!(run.supervisor.is_done());

    let outcome = run.finish();
    assert_eq!(outcome.status(), 7);
    assert_eq!(outcome.rounds[0].statuses, [None, Some(7)]);
}

#[test]
fn each_round_has_the_next_seed_and_the_failed_seeds_are_listed() {
    let statuses = [0, 3, 0, 4];
    let mut run = Simulation::running(Plan {
        rounds: statuses.len(),
        ..plan(1)
    });
    for (round, status) in statuses.into_iter().enumerate() {
        // The first round has the seed from `plan`.
        let seed = 40 + round as u64;
        let previous_failed = round > 0 && statuses[round - 1] != 0;
        let start = StartRound {
            round,
            seed,
            previous_failed,
        };
        assert_eq!(run.actions.last(), Some(&start));
        run.send_from(0, CommandExited(status));
        run.end_round();
        if round + 1 < statuses.len() {
            assert_eq!(run.actions.last(), Some(&KillProcesses(0)));
            let new_seed = Some(seed + 1);
            assert_eq!(run.send_from(0, Ready), [PrepareDevice { new_seed }]);
            run.send(Event::DevicePrepared);
        }
    }
    let expected = [
        "2 of 4 rounds failed; their seeds: 41 43",
        "the run failed with status 3; its --seed was 41",
    ];
    assert_eq!(run.finish().summary(), expected);
}

#[test]
fn a_round_with_only_a_finding_counts_as_failed_for_the_report() {
    let mut run = Simulation::running(Plan {
        rounds: 2,
        ..plan(1)
    });
    run.send_from(0, CommandExited(0));
    run.send_from(0, Synced);
    run.send(Event::Inspected(Inspection {
        findings: vec![Default::default()],
        ..Default::default()
    }));
    run.send(Event::OutputDrained);
    run.send_from(0, Ready);

    let second_round = StartRound {
        round: 1,
        seed: 41,
        previous_failed: true,
    };
    assert_eq!(run.send(Event::DevicePrepared), [second_round]);
}

#[test]
fn running_out_of_memory_keeps_the_commands_status() {
    let mut run = Simulation::running(plan(1));
    run.send_from(0, OutOfMemory("killed process 9 (tail)".into()));
    // 137 is the status of a command that SIGKILL has ended.
    run.send_from(0, CommandExited(137));
    run.end_round();
    assert!(run.has_printed("--memory"));

    let outcome = run.finish();
    assert_eq!(outcome.status(), 137);
    assert_eq!(outcome.incidents[0].kind, "out-of-memory");
}

#[test]
fn a_kernel_report_after_the_command_fails_the_run_and_gets_time_to_finish() {
    let mut run = Simulation::running(plan(1));
    run.send_from(0, CommandExited(0));
    run.send_from(0, KernelReport("WARNING: here".into()));
    run.send_from(0, Synced);
    // The guest and the device server have answered, but the run still waits for the rest of the
    // kernel's warning.
    assert_eq!(run.send(Event::Inspected(Inspection::default())), []);
    assert_eq!(run.reach_deadline(), [DrainOutput]);
    run.send(Event::OutputDrained);

    let abort = run.finish().abort.unwrap();
    assert_eq!(abort.status, FAILED);
    assert_eq!(abort.guests_to_log, [0]);
}

#[test]
fn a_dma_fault_fails_a_run_whose_command_succeeded() {
    let mut run = Simulation::running(plan(1));
    run.send_from(0, CommandExited(0));
    run.send_from(0, Synced);
    run.send(Event::Inspected(Inspection {
        dma_faults: vec![("guest0.nic1".into(), "read too far".into())],
        ..Default::default()
    }));
    run.send(Event::OutputDrained);

    let outcome = run.finish();
    assert_eq!(outcome.status(), FAILED);
    assert_eq!(outcome.incidents[0].guest, "guest0");
}

fn booting_under_kvm() -> Simulation {
    Simulation::new(Plan {
        can_fall_back_to_tcg: true,
        ..plan(2)
    })
}

/// Asserts that the supervisor tells the user, and boots both guests again on emulated CPUs (TCG).
fn assert_falls_back(actions: &[Action]) {
    assert!(
        matches!(actions, [Print(_), FallBackToTcg, Boot(0), Boot(1)]),
        "{actions:?}"
    );
}

#[test]
fn a_qemu_that_fails_under_kvm_causes_one_fall_back() {
    let mut run = booting_under_kvm();
    assert_falls_back(&run.send_from(1, Down(ProcessEnd::Status(1))));
    // The same failure without KVM ends the run.
    run.send_from(1, Down(ProcessEnd::Status(1)));
    assert_eq!(run.supervisor.outcome.status(), FAILED);
}

#[test]
fn a_failure_of_kvm_causes_a_fall_back_only_until_an_agent_has_started() {
    let failure = || KvmFailed("KVM internal error. Suberror: 3".into());
    assert_falls_back(&booting_under_kvm().send_from(1, failure()));

    let mut run = booting_under_kvm();
    run.send_from(0, AgentStarted);
    run.send_from(1, failure());
    assert!(!run.actions.contains(&FallBackToTcg));
    assert_eq!(run.supervisor.outcome.status(), FAILED);
}

#[test]
fn guests_that_stay_silent_under_kvm_cause_a_fall_back() {
    assert_falls_back(&booting_under_kvm().reach_deadline());
}

#[test]
fn kvm_is_kept_once_any_agent_has_started() {
    let mut run = booting_under_kvm();
    run.send_from(0, AgentStarted);
    run.reach_deadline();
    assert!(!run.actions.contains(&FallBackToTcg));
    // The deadline was `BOOT_TIMEOUT` in `boot.rs`, 600 seconds, rather than the short one for KVM.
    assert!(run.now >= 600 * SECOND);
}

/// Returns a run of four guests, of which only two may boot at the same time.
fn booting_two_at_a_time() -> Simulation {
    Simulation::new(Plan {
        max_parallel_boots: Some(2),
        timeout: Some(SECOND),
        ..plan(4)
    })
}

#[test]
fn each_guest_that_becomes_ready_lets_the_next_one_boot() {
    let mut run = booting_two_at_a_time();
    assert_eq!(run.actions, [Boot(0), Boot(1)]);
    // Each entry is the guest that becomes ready, and the actions that this causes.
    for (guest, expected) in [
        (1, vec![Boot(2)]),
        (2, vec![Boot(3)]),
        (3, vec![]),
        (0, vec![PrepareDevice { new_seed: None }]),
    ] {
        run.send_from(guest, AgentStarted);
        assert_eq!(run.send_from(guest, Ready), expected);
    }
}

#[test]
fn a_boot_that_times_out_shows_only_the_logs_of_the_guests_that_were_booting() {
    let mut run = booting_two_at_a_time();
    run.send_from(0, AgentStarted);
    run.send_from(0, Ready);
    // Guest 0 is ready, and guest 3 has not been started.
    assert_eq!(run.finish().guests_to_log(), [1, 2]);
}

#[test]
fn a_guest_that_dies_early_is_booted_three_times() {
    let mut run = Simulation::new(plan(1));
    // 3 is `MAX_BOOT_ATTEMPTS` in `boot.rs`.
    for _ in 0..3 {
        run.send_from(0, KernelReport("Kernel panic".into()));
        run.send_from(0, Down(ProcessEnd::Clean));
    }
    let boots = run.actions.iter().filter(|&action| *action == Boot(0));
    assert_eq!(boots.count(), 3);
    assert!(run.has_printed("(Kernel panic); booting it again"));
    assert_eq!(run.supervisor.outcome.status(), FAILED);
}

#[test]
fn the_barrier_waits_for_all_guests_and_fails_once_one_cannot_come() {
    // The number in `BarrierEnter` and `BarrierLeave` is the id of a waiter, one `ferry-barrier`
    // process, within its guest.
    let release = |guest, waiter, result| ReleaseWaiter {
        guest,
        waiter,
        result,
    };
    let mut run = Simulation::running(plan(2));

    // A waiter that has left does not count.
    assert_eq!(run.send_from(0, BarrierEnter(1)), []);
    run.send_from(0, BarrierLeave(1));
    assert_eq!(run.send_from(1, BarrierEnter(1)), []);
    assert_eq!(
        run.send_from(0, BarrierEnter(2)),
        [release(0, 2, Ok(())), release(1, 1, Ok(()))]
    );

    // Once guest 1's command has exited, both a present waiter and a later one fail.
    let failure = |waiter| release(0, waiter, Err("guest1's command has ended".into()));
    assert_eq!(run.send_from(0, BarrierEnter(3)), []);
    assert_eq!(run.send_from(1, CommandExited(0)), [failure(3)]);
    assert_eq!(run.send_from(0, BarrierEnter(4)), [failure(4)]);
}

#[test]
fn a_cluster_shuts_down_when_it_has_been_idle() {
    // This is the plan of `ferry up`, which has no rounds. The times are arbitrary.
    let mut run = Simulation::running(Plan {
        idle_timeout: Some(60 * SECOND),
        rounds: 0,
        ..plan(1)
    });
    run.send(Event::ClientCount(1));
    assert_eq!(run.supervisor.deadline(), None);

    run.now = 100 * SECOND;
    run.send(Event::ClientCount(0));
    assert_eq!(run.reach_deadline(), [Sync(0)]);
    // The idle timeout counts from the moment when the last client left.
    assert_eq!(run.now, 160 * SECOND);
    run.end_round();
    assert_eq!(run.finish().status(), 0);
}
