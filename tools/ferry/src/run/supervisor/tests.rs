// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The supervisor, given events by a script or at random.

mod random;

use super::{Action::*, News::*, *};
use ferry_protocol::{control::Inspection, wire::Process};

const SECOND: Duration = Duration::from_secs(1);

struct Rig {
    supervisor: Supervisor,
    now: Duration,
    /// All so far.
    actions: Vec<Action>,
}

fn plan(guests: usize) -> Plan {
    let names = (0..guests).map(|index| format!("guest{index}")).collect();
    Plan {
        names,
        has_command: vec![true; guests],
        seed: 40,
        rounds: 1,
        ..Default::default()
    }
}

impl Rig {
    fn new(plan: Plan) -> Self {
        let (supervisor, actions) = Supervisor::start(plan, Duration::ZERO);
        Self {
            supervisor,
            now: Duration::ZERO,
            actions,
        }
    }

    fn running(plan: Plan) -> Self {
        let mut rig = Self::new(plan);
        rig.all(Hello);
        rig.all(Ready);
        rig.give(Event::Prepared);
        rig
    }

    fn give(&mut self, event: Event) -> Vec<Action> {
        let actions = self.supervisor.handle(event, self.now);
        self.actions.extend(actions.clone());
        actions
    }

    fn hear(&mut self, guest: usize, news: News) -> Vec<Action> {
        self.give(Event::Guest(guest, news))
    }

    fn all(&mut self, news: News) {
        (0..self.supervisor.guests.len()).for_each(|guest| drop(self.hear(guest, news.clone())));
    }

    fn wait(&mut self) -> Vec<Action> {
        self.now = self.supervisor.deadline().expect("it would wait for ever");
        self.give(Event::Tick)
    }

    fn end_round(&mut self) {
        self.all(LogEnd);
        self.give(Event::Inspected(Inspection::default()));
        self.give(Event::Drained);
    }

    /// No one answers any more.
    fn finish(mut self) -> Outcome {
        while !self.supervisor.is_done() {
            self.wait();
        }
        self.supervisor.into_outcome()
    }

    fn has_said(&self, words: &str) -> bool {
        self.actions
            .iter()
            .any(|action| matches!(action, Say(line) if line.contains(words)))
    }
}

#[test]
fn a_failure_is_named_when_it_happens_and_at_the_timeout() {
    let mut rig = Rig::running(Plan {
        timeout: Some(20 * SECOND),
        ..plan(2)
    });
    rig.hear(1, Exit(7));
    assert!(rig.has_said("guest1's command failed with status 7; others are still running"));
    assert_eq!(rig.wait(), [Inspect, ListProcesses(0), ListProcesses(1)]);
    rig.hear(
        0,
        Processes(vec![Process {
            command: "server".into(),
            is_blocked: false,
        }]),
    );
    rig.hear(1, Processes(Vec::new()));
    rig.give(Event::Inspected(Inspection {
        explanation: vec!["why".into()],
        ..Default::default()
    }));
    let outcome = rig.finish();
    let words = [
        "why",
        "guest0 still runs: server",
        "guest1's command failed with status 7",
        TIMEOUT_REACHED,
        "the run failed with status 124; its --seed was 40",
    ];
    assert_eq!(outcome.last_words(true), words);
    assert!(outcome.abort.unwrap().suspects.is_empty());
}

#[test]
fn a_silent_or_blocked_guest_has_its_log_shown() {
    let mut rig = Rig::running(Plan {
        timeout: Some(SECOND),
        ..plan(3)
    });
    rig.wait();
    rig.hear(0, Processes(Vec::new()));
    rig.hear(
        1,
        Processes(vec![Process {
            command: "rmmod".into(),
            is_blocked: true,
        }]),
    );
    assert_eq!(rig.finish().abort.unwrap().suspects, [1, 2]);
}

#[test]
fn fail_fast_gives_the_first_status_without_waiting() {
    let mut rig = Rig::running(Plan {
        fail_fast: true,
        rounds: 5,
        ..plan(2)
    });
    assert!(rig.hear(1, Exit(7)).ends_with(&[Settle(0), Settle(1)]));
    rig.end_round();
    assert!(rig.supervisor.is_done());
    let outcome = rig.finish();
    assert_eq!(
        (outcome.status(), &outcome.rounds[0].statuses[..]),
        (7, &[None, Some(7)][..])
    );
}

#[test]
fn each_round_has_the_next_seed_and_failed_ones_are_named() {
    let mut rig = Rig::running(Plan {
        rounds: 4,
        ..plan(1)
    });
    for (round, status) in [0, 3, 0, 4].into_iter().enumerate() {
        assert_eq!(rig.actions.last(), Some(&Start(round, 40 + round as u64)));
        rig.hear(0, Exit(status));
        rig.end_round();
        if round < 3 {
            assert_eq!(rig.actions.last(), Some(&Clean(0)));
            assert_eq!(rig.hear(0, Ready), [Prepare(Some(41 + round as u64))]);
            rig.give(Event::Prepared);
        }
    }
    let words = [
        "2 of 4 rounds failed; their seeds: 41 43",
        "the run failed with status 3; its --seed was 41",
    ];
    assert_eq!(rig.finish().last_words(true), words);
}

#[test]
fn lack_of_memory_keeps_the_commands_status() {
    let mut rig = Rig::running(plan(1));
    rig.hear(0, OutOfMemory("killed process 9 (tail)".into()));
    rig.hear(0, Exit(137));
    rig.end_round();
    assert!(rig.has_said("--memory"));
    let outcome = rig.finish();
    assert_eq!(
        (outcome.status(), outcome.findings[0].kind),
        (137, "out-of-memory")
    );
}

#[test]
fn a_report_after_the_exit_fails_the_run_and_gets_time_to_end() {
    let mut rig = Rig::running(plan(1));
    rig.hear(0, Exit(0));
    rig.hear(0, Report("WARNING: here".into()));
    rig.hear(0, LogEnd);
    assert_eq!(rig.give(Event::Inspected(Inspection::default())), []);
    assert_eq!(rig.wait(), [Drain]);
    rig.give(Event::Drained);
    let abort = rig.finish().abort.unwrap();
    assert_eq!((abort.status, abort.suspects), (FAILED, vec![0]));
}

#[test]
fn a_dma_fault_fails_a_command_that_succeeded() {
    let mut rig = Rig::running(plan(1));
    rig.hear(0, Exit(0));
    rig.hear(0, LogEnd);
    let dma_faults = vec![("guest0.nic1".into(), "read too far".into())];
    rig.give(Event::Inspected(Inspection {
        dma_faults,
        ..Default::default()
    }));
    rig.give(Event::Drained);
    let outcome = rig.finish();
    assert_eq!(
        (outcome.status(), outcome.findings[0].guest.as_str()),
        (FAILED, "guest0")
    );
}

#[test]
fn kvm_is_left_once_if_no_guest_starts() {
    let kvm = || {
        Rig::new(Plan {
            may_leave_kvm: true,
            ..plan(2)
        })
    };
    let (mut refused, mut silent, mut working) = (kvm(), kvm(), kvm());
    for actions in [refused.hear(1, Down(End::Status(1))), silent.wait()] {
        assert!(
            matches!(actions[..], [Say(_), LeaveKvm, Boot(0), Boot(1)]),
            "{actions:?}"
        );
    }
    refused.hear(1, Down(End::Status(1)));
    assert_eq!(refused.supervisor.outcome.status(), FAILED);
    working.hear(0, Hello);
    working.wait();
    assert!(!working.actions.contains(&LeaveKvm) && working.now >= 600 * SECOND);
}

#[test]
fn guests_boot_in_turns_and_only_those_begun_are_suspects() {
    let start = || {
        Rig::new(Plan {
            boots_at_once: Some(2),
            timeout: Some(SECOND),
            ..plan(4)
        })
    };
    let (mut rig, mut stuck) = (start(), start());
    assert_eq!(rig.actions, [Boot(0), Boot(1)]);
    for (guest, next) in [
        (1, &[Boot(2)][..]),
        (2, &[Boot(3)]),
        (3, &[]),
        (0, &[Prepare(None)]),
    ] {
        rig.hear(guest, Hello);
        assert_eq!(rig.hear(guest, Ready), next);
    }
    stuck.hear(0, Hello);
    stuck.hear(0, Ready);
    assert_eq!(stuck.finish().abort.unwrap().suspects, [1, 2]);
}

#[test]
fn a_guest_that_dies_early_is_booted_three_times() {
    let mut rig = Rig::new(plan(1));
    for _ in 0..3 {
        rig.hear(0, Report("Kernel panic".into()));
        rig.hear(0, Down(End::Clean));
    }
    assert_eq!(
        rig.actions
            .iter()
            .filter(|&action| *action == Boot(0))
            .count(),
        3
    );
    assert!(rig.has_said("(Kernel panic); booting it again"));
    assert_eq!(rig.supervisor.outcome.status(), FAILED);
}

#[test]
fn the_barrier_waits_for_all_and_not_in_vain() {
    let mut rig = Rig::running(plan(2));
    assert_eq!(rig.hear(0, Arrived(1)), []);
    rig.hear(0, Left(1));
    assert_eq!(rig.hear(1, Arrived(1)), []);
    assert_eq!(
        rig.hear(0, Arrived(2)),
        [Release(0, 2, Ok(())), Release(1, 1, Ok(()))]
    );
    assert_eq!(rig.hear(0, Arrived(3)), []);
    let refused = |id| [Release(0, id, Err("guest1's command has ended".into()))];
    assert_eq!(rig.hear(1, Exit(0)), refused(3));
    assert_eq!(rig.hear(0, Arrived(4)), refused(4));
}

#[test]
fn a_cluster_ends_when_it_has_been_idle() {
    let mut rig = Rig::running(Plan {
        idle: Some(60 * SECOND),
        rounds: 0,
        ..plan(1)
    });
    rig.give(Event::Clients(1));
    assert_eq!(rig.supervisor.deadline(), None);
    rig.now = 100 * SECOND;
    rig.give(Event::Clients(0));
    assert_eq!((rig.wait(), rig.now), (vec![Settle(0)], 160 * SECOND));
    rig.end_round();
    assert_eq!(rig.finish().status(), 0);
}
