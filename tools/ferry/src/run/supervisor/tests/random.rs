// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Drives the supervisor through random histories. Whatever has happened, and whoever then stops
//! answering, a signal or the timeout must end the run promptly.
//!
//! The *supervisor* is the state machine that decides what a run does next. A `Simulation`, from
//! the parent module, is a supervisor with a simulated clock; its `finish` lets time pass, with no
//! further event, until the run is done.

use super::*;
use crate::run::outcome::TIMED_OUT;
use fastrand::Rng;
use libc::{SIGINT, SIGKILL};

const HISTORY_COUNT: u64 = 2000;
const MAX_EVENTS: usize = 150;

/// Returns an event that a healthy guest could send, though perhaps not in the current phase.
fn random_progress(rng: &mut Rng) -> GuestEvent {
    let events = [
        AgentStarted,
        Ready,
        Synced,
        CommandExited(rng.u8(0..=1)),
        // 0 is the id of the waiting process.
        BarrierEnter(0),
        BarrierLeave(0),
        Processes(Vec::new()),
    ];
    rng.choice(events).unwrap()
}

fn random_failure(rng: &mut Rng) -> GuestEvent {
    let ends = [
        ProcessEnd::Clean,
        ProcessEnd::Status(1),
        ProcessEnd::Signal(SIGKILL),
    ];
    let events = [
        Down(rng.choice(ends).unwrap()),
        KernelReport("BUG:".into()),
        Failed("no".into()),
        KvmFailed("no".into()),
    ];
    rng.choice(events).unwrap()
}

/// Returns a failure only one time in a hundred, so that histories reach every phase.
fn random_event(rng: &mut Rng, guest_count: usize) -> Event {
    let guest = rng.usize(..guest_count);
    match rng.usize(..100) {
        0 => Event::Guest(guest, random_failure(rng)),
        1..10 => Event::DevicePrepared,
        10..20 => Event::Inspected(Inspection::default()),
        20..30 => Event::OutputDrained,
        _ => Event::Guest(guest, random_progress(rng)),
    }
}

/// Returns a run after a random history that has lasted less than 15 seconds: fewer than
/// `MAX_EVENTS` events, less than 100 ms apart.
fn random_run(seed: u64, timeout: Option<Duration>) -> Simulation {
    let mut rng = Rng::with_seed(seed);
    let guest_count = rng.usize(1..4);
    let mut run = Simulation::new(Plan {
        timeout,
        rounds: rng.usize(1..4),
        fail_fast: rng.bool(),
        can_fall_back_to_tcg: rng.bool(),
        ..plan(guest_count)
    });
    for _ in 0..rng.usize(..MAX_EVENTS) {
        run.now += Duration::from_millis(rng.u64(..100));
        run.send(random_event(&mut rng, guest_count));
    }
    run
}

/// Returns runs that are not done, with at least one in each phase of `ferry run`.
fn unfinished_runs(timeout: Option<Duration>) -> Vec<Simulation> {
    let runs: Vec<Simulation> = (0..HISTORY_COUNT)
        .map(|seed| random_run(seed, timeout))
        .filter(|run| !run.supervisor.is_done())
        .collect();
    for phase in [
        Phase::Booting,
        Phase::Preparing,
        Phase::Running,
        Phase::Syncing,
        Phase::Inspecting,
        Phase::Draining,
        Phase::Cleaning,
        Phase::Diagnosing,
        Phase::Flushing,
    ] {
        let is_reached = runs.iter().any(|run| run.supervisor.phase == phase);
        assert!(is_reached, "no run is {phase:?}");
    }
    runs
}

/// Returns the status of a run that has been aborted already. A later signal or timeout must not
/// change that status.
fn abort_status(run: &Simulation) -> Option<u8> {
    let abort = run.supervisor.outcome.abort.as_ref()?;
    Some(abort.status)
}

#[test]
fn a_signal_ends_any_run_within_half_a_second() {
    for mut run in unfinished_runs(None) {
        let signal_time = run.now;
        // 130 is 128 + SIGINT, as a shell reports that signal.
        let expected_status = abort_status(&run).unwrap_or(130);
        run.send(Event::Signal(SIGINT));
        let outcome = run.finish();
        // `Diagnosing` and `Flushing` may each take `SIGNAL_TIMEOUT` in `abort.rs`, 250 ms.
        assert!(outcome.duration <= signal_time + SECOND / 2, "{outcome:?}");
        assert_eq!(outcome.status(), expected_status);
    }
}

#[test]
fn the_timeout_ends_any_run_within_three_seconds() {
    // The timeout is longer than any random history, so it has not expired yet.
    for run in unfinished_runs(Some(20 * SECOND)) {
        let expected_status = abort_status(&run).unwrap_or(TIMED_OUT);
        let outcome = run.finish();
        // The timeout, plus `DIAGNOSIS_TIMEOUT` (2 s) and `FLUSH_TIMEOUT` (1 s) in `abort.rs`.
        assert!(outcome.duration <= 23 * SECOND, "{outcome:?}");
        assert_eq!(outcome.status(), expected_status);
    }
}
