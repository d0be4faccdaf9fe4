// SPDX-License-Identifier: GPL-2.0

//! Runs the model when it asks to be.

use ferry_device::Network;
use parking_lot::{Condvar, Mutex};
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
const SPIN_BACKOFF: Duration = Duration::from_millis(200);

/// A guest's writes count as queued for so long after the last that was.
const BACKLOG_PAUSE: Duration = Duration::from_micros(200);
/// Meanwhile the model is run this often.
const BACKLOG_INTERVAL: Duration = Duration::from_micros(500);

struct Timer {
    /// When the timer thread is to run the network next; `None` if only once it is woken.
    alarm: Option<Instant>,
    /// Until then it leaves the model to queued writes.
    held_until: Instant,
}

/// The model, shared by a thread for each NIC, the control threads and a timer.
pub(super) struct Engine {
    pub(super) network: Network,
    timer: Mutex<Timer>,
    ring: Condvar,
}

impl Engine {
    pub(super) fn new(network: Network) -> Self {
        let timer = Timer { alarm: None, held_until: Instant::now() };
        Self { network, timer: Mutex::new(timer), ring: Condvar::new() }
    }

    /// Does a NIC's work on this thread, which is quicker than waking another.
    pub(super) fn run(&self, nic: usize) {
        self.plan(self.network.run_nic(nic));
    }

    /// The same for frames that have come in at a port of the switch.
    pub(super) fn forward(&self, port: usize, frames: &[&[u8]]) {
        self.plan(self.network.forward(port, frames.iter().copied()));
    }

    fn plan(&self, wait: Option<Duration>) {
        if let Some(wait) = wait {
            self.set_alarm(&mut self.timer.lock(), Instant::now() + wait);
        }
    }

    /// For a write that has others queued behind it, and among them perhaps an admin command. Its
    /// work is left for later, or the queue would be read no faster than data is moved.
    pub(super) fn run_later(&self) {
        let (mut timer, due) = (self.timer.lock(), Instant::now() + BACKLOG_PAUSE);
        timer.held_until = due;
        self.set_alarm(&mut timer, due);
    }

    /// Has the timer thread run the network now.
    pub(super) fn wake(&self) {
        self.set_alarm(&mut self.timer.lock(), Instant::now());
    }

    fn set_alarm(&self, timer: &mut Timer, due: Instant) {
        if timer.alarm.is_none_or(|alarm| due < alarm) {
            timer.alarm = Some(due);
            self.ring.notify_one();
        }
    }

    /// Sleeps until the alarm, which is after `wait` at the latest, and clears it.
    fn sleep(&self, wait: Option<Duration>, now: Instant) {
        let mut timer = self.timer.lock();
        timer.alarm = timer.alarm.into_iter().chain(wait.map(|wait| now + wait)).min();
        if timer.alarm.is_some() && now < timer.held_until {
            // The alarm is left at the present, so that no write cuts the wait short.
            timer.alarm = Some(now);
            self.ring.wait_for(&mut timer, BACKLOG_INTERVAL);
        }
        loop {
            match timer.alarm {
                None => self.ring.wait(&mut timer),
                Some(due) if due < Instant::now() + SHORTEST_SLEEP => break,
                Some(due) => drop(self.ring.wait_until(&mut timer, due)),
            }
        }
        timer.alarm = None;
    }

    /// The timer thread. If it `polls`, it spins after work for as long as it has a core to itself:
    /// on a guest's core it would only keep that guest from posting.
    pub(super) fn keep_time(&self, polls: bool) {
        // The kernel's default of 50 µs is as long as many of the model's waits.
        let _ = rustix::thread::set_current_timer_slack(NonZero::new(1000));
        let (mut yielded, mut backoff_until, mut spins) = (Instant::now(), Instant::now(), false);
        loop {
            let wait = self.network.run();
            let now = Instant::now();
            let is_spinning = wait.is_some_and(|wait| !wait.is_zero() && wait < SHORTEST_SLEEP);
            if polls && is_spinning && now - yielded > YIELD_INTERVAL {
                thread::yield_now();
                yielded = Instant::now();
                if yielded - now > TAKEN {
                    backoff_until = yielded + SPIN_BACKOFF;
                }
            }
            if spins != (polls && now >= backoff_until) {
                spins = !spins;
                self.network.set_linger(if spins { LINGER } else { Duration::ZERO });
            }
            self.sleep(wait, now);
        }
    }
}
