// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Runs the model when it asks to be.

use super::{
    load::{HostLoad, cores},
    workers::Workers,
};
use ferry_device::{Model, Network};
use parking_lot::{Condvar, Mutex};
use std::{
    num::NonZero,
    sync::Arc,
    time::{Duration, Instant},
};

/// How long polling spins after the last work, while the host has a core for that.
const LINGER: Duration = Duration::from_millis(1);
/// And while it has none: long enough for a guest on another core to answer.
const BRIEF_LINGER: Duration = Duration::from_micros(12);
/// A wait shorter than this is not worth sleeping for.
const SHORTEST_SLEEP: Duration = Duration::from_micros(5);
/// After a longer wait all NICs are run, so that the idle ones share their wake-ups.
const SHORT_WAIT: Duration = Duration::from_micros(200);
/// A NIC counts as busy for so long after its last traffic.
const BUSY_TIME: Duration = Duration::from_millis(1);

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

/// The model, shared by a thread for each NIC, the control threads, a timer and its workers.
pub(super) struct Engine {
    pub(super) network: Network,
    timer: Mutex<Timer>,
    ring: Condvar,
    /// `None` unless it polls.
    load: Option<Mutex<HostLoad>>,
    crowded_linger: Duration,
}

impl Engine {
    pub(super) fn new(network: Network, model: Model, polls: bool) -> Self {
        // The RoCE device can ask for a doorbell instead.
        let crowded_linger = if model == Model::Efa && polls {
            BRIEF_LINGER
        } else {
            Duration::ZERO
        };
        network.set_busy_poll_time(crowded_linger);
        let load = polls.then(|| Mutex::new(HostLoad::new()));
        let timer = Timer {
            alarm: None,
            held_until: Instant::now(),
        };
        Self {
            network,
            timer: Mutex::new(timer),
            ring: Condvar::new(),
            load,
            crowded_linger,
        }
    }

    /// Does a NIC's work on this thread, which is quicker than waking another.
    pub(super) fn run(&self, nic: usize) {
        self.plan(self.network.run_nic(nic));
        self.adapt(Instant::now());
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
        timer.alarm = timer
            .alarm
            .into_iter()
            .chain(wait.map(|wait| now + wait))
            .min();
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

    /// Runs a NIC until it has no backlog.
    fn drain(&self, nic: usize) {
        while self.network.run_nic(nic) == Some(Duration::ZERO) {}
    }

    /// Runs `all` NICs or those that are due, and says how long it is until the next is.
    fn run_due(&self, all: bool, workers: &Workers) -> Option<Duration> {
        let (network, now) = (&self.network, self.network.now());
        let is_busy = |nic| network.activity(nic).last_traffic() + BUSY_TIME > now;
        let each = |nic: usize| {
            let left = network
                .activity(nic)
                .due()
                .map(|due| due.saturating_sub(now));
            if !all && left.is_none_or(|left| left >= SHORTEST_SLEEP) {
                return left;
            }
            let wait = network.run_nic(nic);
            // Its copies would hold up the others' messages.
            let hinders = wait == Some(Duration::ZERO)
                && (0..network.nic_count()).any(|other| other != nic && is_busy(other));
            if hinders && workers.take(nic) {
                Some(SHORTEST_SLEEP)
            } else {
                wait
            }
        };
        (0..network.nic_count())
            .filter(|&nic| !workers.has(nic))
            .filter_map(each)
            .min()
    }

    /// Spins only while the host has a core for that: on a guest's, it keeps the guest from posting.
    fn adapt(&self, now: Instant) {
        let Some(mut load) = self.load.as_ref().and_then(Mutex::try_lock) else {
            return;
        };
        if let Some(is_crowded) = load.change(now) {
            self.network.set_busy_poll_time(if is_crowded {
                self.crowded_linger
            } else {
                LINGER
            });
        }
    }

    /// The timer thread.
    pub(super) fn keep_time(self: Arc<Self>) {
        let (engine, nics) = (self.clone(), self.network.nic_count());
        // One core is left to this thread.
        let workers = Workers::start(cores().min(nics) - 1, nics, move |nic, release| {
            engine.drain(nic);
            release();
            engine.wake();
        });
        // The kernel's default of 50 µs is as long as many of the model's waits.
        let _ = rustix::thread::set_current_timer_slack(NonZero::new(1000));
        let mut is_short = false;
        loop {
            let wait = self.run_due(!is_short || self.network.must_run_all_nics(), &workers);
            let now = Instant::now();
            is_short = wait.is_some_and(|wait| wait < SHORT_WAIT);
            if is_short {
                self.adapt(now);
            }
            self.sleep(wait, now);
        }
    }
}
