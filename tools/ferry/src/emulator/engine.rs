// SPDX-License-Identifier: GPL-2.0

//! Shares the model between threads, and runs it when it asks to be.

use ferry_device::Network;
use parking_lot::{Condvar, Mutex, MutexGuard};
use std::{
    num::NonZero,
    thread,
    time::{Duration, Instant},
};

/// How long polling spins after the last work.
const LINGER: Duration = Duration::from_millis(1);
/// A wait shorter than this is not worth sleeping for.
const SHORTEST_SLEEP: Duration = Duration::from_micros(5);
/// How often a spinning thread offers its core to others.
const YIELD_INTERVAL: Duration = Duration::from_micros(20);
/// If that offer takes so long, another thread has needed the core.
const TAKEN: Duration = Duration::from_micros(300);
/// For how long spinning is then given up.
const RETREAT: Duration = Duration::from_millis(200);

/// A guest's writes count as queued for so long after the last that was.
const BACKLOG_PAUSE: Duration = Duration::from_micros(200);
/// Meanwhile the model is run this often.
const BACKLOG_INTERVAL: Duration = Duration::from_micros(500);

struct Timed {
    network: Network,
    /// When the timer thread will next run the network; `None` if only once it is woken.
    alarm: Option<Instant>,
    /// Until then the timer thread leaves the model to queued writes.
    held_until: Instant,
}

/// The model, shared by a thread for each NIC, the control threads and a timer.
pub(super) struct Engine {
    timed: Mutex<Timed>,
    wake: Condvar,
}

impl Engine {
    pub(super) fn new(network: Network) -> Self {
        let timed = Timed { network, alarm: None, held_until: Instant::now() };
        Self { timed: Mutex::new(timed), wake: Condvar::new() }
    }

    /// For what cannot make new work.
    pub(super) fn with<T>(&self, act: impl FnOnce(&mut Network) -> T) -> T {
        act(&mut self.timed.lock().network)
    }

    /// Does the work that `act` makes on this thread, which is quicker than waking another.
    pub(super) fn drive<T>(&self, act: impl FnOnce(&mut Network) -> T) -> T {
        let mut timed = self.timed.lock();
        let result = act(&mut timed.network);
        if let Some(due) = timed.network.run().map(|wait| Instant::now() + wait) {
            self.wake_by(&mut timed, due);
        }
        result
    }

    /// For a write that has others queued behind it, and among them perhaps an admin command. Its
    /// work is left for later, or the queue would be read no faster than data is moved.
    pub(super) fn defer(&self, act: impl FnOnce(&mut Network)) {
        let mut timed = self.timed.lock();
        act(&mut timed.network);
        let due = Instant::now() + BACKLOG_PAUSE;
        timed.held_until = due;
        self.wake_by(&mut timed, due);
    }

    fn wake_by(&self, timed: &mut Timed, due: Instant) {
        if timed.alarm.is_none_or(|alarm| due < alarm) {
            timed.alarm = Some(due);
            self.wake.notify_one();
        }
    }

    /// The timer thread. If it `polls`, it spins after work for as long as it has a core to itself:
    /// on a guest's core it would only keep that guest from posting.
    pub(super) fn keep_time(&self, polls: bool) {
        // The kernel's default of 50 µs is as long as many of the model's waits.
        let _ = rustix::thread::set_current_timer_slack(NonZero::new(1000));
        let (mut yielded, mut retreat_until) = (Instant::now(), Instant::now());
        let mut timed = self.timed.lock();
        loop {
            let wait = timed.network.run();
            let now = Instant::now();
            timed.alarm = wait.map(|wait| now + wait);
            match wait {
                Some(_) if now < timed.held_until => {
                    // The alarm is left at the present, so that no write cuts the wait short.
                    timed.alarm = Some(now);
                    self.wake.wait_for(&mut timed, BACKLOG_INTERVAL);
                }
                None => self.wake.wait(&mut timed),
                Some(wait) if wait >= SHORTEST_SLEEP => drop(self.wake.wait_for(&mut timed, wait)),
                Some(wait) if polls && !wait.is_zero() && now - yielded > YIELD_INTERVAL => {
                    MutexGuard::unlocked_fair(&mut timed, thread::yield_now);
                    yielded = Instant::now();
                    if yielded - now > TAKEN {
                        retreat_until = yielded + RETREAT;
                    }
                }
                Some(_) => MutexGuard::bump(&mut timed),
            }
            let spins = polls && now >= retreat_until;
            timed.network.set_linger(if spins { LINGER } else { Duration::ZERO });
        }
    }
}
