// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Whatever has happened, and whoever then falls silent, a signal and the timeout end a run.

use super::*;
use fastrand::Rng;

/// Mostly what makes a run go on, so that every phase is reached.
fn any_event(random: &mut Rng, guests: usize) -> Event {
    let usual = [
        Hello,
        Ready,
        LogEnd,
        Exit(random.u8(..2)),
        Arrived(0),
        Left(0),
        Processes(Vec::new()),
    ];
    let ends = [End::Clean, End::Status(1), End::Signal(9)];
    let rare = [
        Down(ends[random.usize(..3)]),
        Report("BUG:".into()),
        Failed("no".into()),
    ];
    match random.usize(..100) {
        0 => Event::Guest(random.usize(..guests), rare[random.usize(..3)].clone()),
        1..10 => Event::Prepared,
        10..20 => Event::Inspected(Inspection::default()),
        20..30 => Event::Drained,
        _ => Event::Guest(
            random.usize(..guests),
            usual[random.usize(..usual.len())].clone(),
        ),
    }
}

/// Runs that are in the middle of something, in all phases between them.
fn unfinished(timeout: Option<Duration>) -> Vec<Rig> {
    let make = |seed| {
        let mut random = Rng::with_seed(seed);
        let (guests, rounds) = (random.usize(1..4), random.usize(1..4));
        let (fail_fast, may_leave_kvm) = (random.bool(), random.bool());
        let mut rig = Rig::new(Plan {
            timeout,
            rounds,
            fail_fast,
            may_leave_kvm,
            ..plan(guests)
        });
        for _ in 0..random.usize(..150) {
            rig.now += Duration::from_millis(random.u64(..100));
            rig.give(any_event(&mut random, guests));
        }
        rig
    };
    let rigs = Vec::from_iter((0..2000).map(make).filter(|rig| !rig.supervisor.is_done()));
    use Phase::*;
    for phase in [
        Booting, Preparing, Running, Settling, Inspecting, Draining, Cleaning, Diagnosing, Flushing,
    ] {
        assert!(
            rigs.iter().any(|rig| rig.supervisor.phase == phase),
            "none is {phase:?}"
        );
    }
    rigs
}

#[test]
fn a_signal_ends_any_run_at_once() {
    for mut rig in unfinished(None) {
        let (start, earlier) = (rig.now, rig.supervisor.outcome.abort.clone());
        rig.give(Event::Signal(2));
        let outcome = rig.finish();
        assert!(outcome.time <= start + SECOND / 2, "{outcome:?}");
        assert_eq!(outcome.status(), earlier.map_or(130, |abort| abort.status));
    }
}

#[test]
fn the_timeout_ends_any_run() {
    for rig in unfinished(Some(20 * SECOND)) {
        let earlier = rig.supervisor.outcome.abort.clone();
        let outcome = rig.finish();
        assert!(outcome.time <= 23 * SECOND, "{outcome:?}");
        assert_eq!(
            outcome.status(),
            earlier.map_or(TIMED_OUT, |abort| abort.status)
        );
    }
}
