// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Decides which thread runs the model, and when. The *model* is the emulated NICs, which have no
//! threads of their own. To *run* a NIC is to do a bounded amount of its work.
//!
//! The thread that receives a doorbell runs the NIC at once, unless more MMIO writes are queued.
//! Whatever that run leaves for later falls to the *timer thread*, which also polls the doorbells
//! if they are in shared memory (`--doorbell poll`). The timer thread hands a NIC with much work to
//! a worker thread, if other NICs would otherwise wait behind its copies.

use super::{
    load::{HostLoad, Load, cores},
    workers::Workers,
};
use ferry_device::{Model, Network};
use parking_lot::{Condvar, Mutex};
use std::{
    num::NonZero,
    sync::Arc,
    time::{Duration, Instant},
};

/// How long a NIC busy-polls after its last work, while the host has a core to spare.
const BUSY_POLL_TIME: Duration = Duration::from_millis(1);
/// How long an EFA busy-polls while the host has no core to spare. A guest on another core can
/// answer in this time.
const BRIEF_BUSY_POLL_TIME: Duration = Duration::from_micros(12);
/// A wait shorter than this is not worth sleeping for.
const MIN_SLEEP: Duration = Duration::from_micros(5);
/// After a wait shorter than this, only the NICs that are due are run. After a longer wait all NICs
/// are run, so that the idle NICs need no separate wake-ups.
const SHORT_WAIT: Duration = Duration::from_micros(200);
/// A NIC counts as busy for this long after it has last sent data. Another NIC is handed to a
/// worker only while one is busy.
const BUSY_TIME: Duration = Duration::from_millis(1);
/// A backlog of MMIO writes, which QEMU has queued in the socket, counts as present for this long
/// after its last write.
const BACKLOG_TIMEOUT: Duration = Duration::from_micros(200);
/// How often the timer thread runs the model during such a backlog.
const BACKLOG_RUN_INTERVAL: Duration = Duration::from_micros(500);
/// The timer thread's slack: how late the kernel may end its sleeps. The kernel's default of 50 µs
/// is as long as many of the model's waits.
const TIMER_SLACK_NANOS: u64 = 1000;

/// When the timer thread is to run.
struct Timer {
    /// The time of the thread's next run. With `None` the thread sleeps until an alarm is set.
    alarm: Option<Instant>,
    /// Until this time the thread runs only rarely, and leaves the NICs' locks to queued MMIO
    /// writes.
    backlog_until: Instant,
}

/// Which NICs the timer thread runs.
#[derive(Clone, Copy, PartialEq)]
enum Selection {
    All,
    Due,
}

/// The model, as all threads of the server share it.
pub(super) struct Engine {
    pub(super) network: Network,
    timer: Mutex<Timer>,
    alarm_changed: Condvar,
    /// `None` unless the doorbells are polled.
    host_load: Option<Mutex<HostLoad>>,
    /// How long a NIC busy-polls while the host has no core to spare.
    crowded_busy_poll_time: Duration,
}

impl Engine {
    pub(super) fn new(network: Network, model: Model, polls_doorbells: bool) -> Self {
        // On a crowded host the RoCE device does not busy-poll at all: whenever it is not polling,
        // its provider rings a doorbell that traps. An EFA's provider has no such fallback.
        let crowded_busy_poll_time = if model == Model::Efa && polls_doorbells {
            BRIEF_BUSY_POLL_TIME
        } else {
            Duration::ZERO
        };
        network.set_busy_poll_time(crowded_busy_poll_time);
        Self {
            network,
            timer: Mutex::new(Timer {
                alarm: None,
                backlog_until: Instant::now(),
            }),
            alarm_changed: Condvar::new(),
            host_load: polls_doorbells.then(|| Mutex::new(HostLoad::new())),
            crowded_busy_poll_time,
        }
    }

    /// Returns whether doorbells are polled, instead of trapped by QEMU.
    pub(super) fn polls_doorbells(&self) -> bool {
        self.host_load.is_some()
    }

    /// Runs a NIC on the calling thread, which is quicker than waking another.
    pub(super) fn run_now(&self, nic: usize) {
        let wait = self.network.run_nic(nic);
        self.set_alarm_after(wait);
        self.adapt_to_host_load(Instant::now());
    }

    /// Leaves a NIC's work to the timer thread, because more MMIO writes are queued. If the caller
    /// did the work, an admin command in that queue would have to wait for all data to be copied.
    pub(super) fn run_later(&self) {
        let mut timer = self.timer.lock();
        let due = Instant::now() + BACKLOG_TIMEOUT;
        timer.backlog_until = due;
        self.set_alarm(&mut timer, due);
    }

    /// Forwards frames that have entered the switch at `port`, on the calling thread.
    pub(super) fn forward(&self, port: usize, frames: &[&[u8]]) {
        let wait = self.network.forward(port, frames.iter().copied());
        self.set_alarm_after(wait);
    }

    /// Has the timer thread run the network at once.
    pub(super) fn wake(&self) {
        self.set_alarm_after(Some(Duration::ZERO));
    }

    fn set_alarm_after(&self, wait: Option<Duration>) {
        if let Some(wait) = wait {
            self.set_alarm(&mut self.timer.lock(), Instant::now() + wait);
        }
    }

    /// Has the timer thread run at `due` at the latest.
    fn set_alarm(&self, timer: &mut Timer, due: Instant) {
        if timer.alarm.is_none_or(|alarm| due < alarm) {
            timer.alarm = Some(due);
            self.alarm_changed.notify_one();
        }
    }

    /// Lets the NICs busy-poll for long only while the host has a core to spare. On a guest's core,
    /// polling would keep the guest from posting.
    fn adapt_to_host_load(&self, now: Instant) {
        let Some(mut host_load) = self.host_load.as_ref().and_then(Mutex::try_lock) else {
            return;
        };
        match host_load.poll_change(now) {
            Some(Load::Crowded) => self.network.set_busy_poll_time(self.crowded_busy_poll_time),
            Some(Load::CoreToSpare) => self.network.set_busy_poll_time(BUSY_POLL_TIME),
            None => {}
        }
    }

    /// The main loop of the timer thread.
    pub(super) fn run_timer_thread(self: Arc<Self>) {
        let workers = self.start_workers();
        let _ = rustix::thread::set_current_timer_slack(NonZero::new(TIMER_SLACK_NANOS));
        let mut was_short_wait = false;
        loop {
            let selection = if was_short_wait && !self.network.must_run_all_nics() {
                Selection::Due
            } else {
                Selection::All
            };
            let wait = self.run_nics(selection, &workers);
            let now = Instant::now();
            was_short_wait = wait.is_some_and(|wait| wait < SHORT_WAIT);
            if was_short_wait {
                self.adapt_to_host_load(now);
            }
            self.sleep(wait.map(|wait| now + wait), now);
        }
    }

    fn start_workers(self: &Arc<Self>) -> Workers {
        let nic_count = self.network.nic_count();
        // One core, and one NIC, is left to the timer thread.
        let worker_count = cores().min(nic_count) - 1;
        let engine = self.clone();
        Workers::start(worker_count, nic_count, move |nic, give_back| {
            engine.run_until_idle(nic);
            give_back();
            engine.wake();
        })
    }

    /// Runs a NIC for as long as it has work that is due at once.
    fn run_until_idle(&self, nic: usize) {
        loop {
            let wait = self.network.run_nic(nic);
            if wait != Some(Duration::ZERO) {
                return;
            }
        }
    }

    /// Runs the selected NICs, other than those that a worker has. Returns how long it is until the
    /// next one is due.
    fn run_nics(&self, selection: Selection, workers: &Workers) -> Option<Duration> {
        let now = self.network.now();
        let mut shortest_wait: Option<Duration> = None;
        for nic in 0..self.network.nic_count() {
            if workers.has(nic) {
                continue;
            }
            let due = self.network.activity(nic).due();
            let mut wait = due.map(|due| due.saturating_sub(now));
            if selection == Selection::All || wait.is_some_and(|wait| wait < MIN_SLEEP) {
                wait = self.run_or_hand_over(nic, now, workers);
            }
            shortest_wait = shortest_wait.into_iter().chain(wait).min();
        }
        shortest_wait
    }

    /// Runs a NIC once. If work is left whose copies would delay another NIC's messages, hands the
    /// NIC to a worker. Returns how long the timer thread may wait.
    fn run_or_hand_over(&self, nic: usize, now: Duration, workers: &Workers) -> Option<Duration> {
        let network = &self.network;
        let wait = network.run_nic(nic);
        if wait != Some(Duration::ZERO) {
            return wait;
        }
        let mut others = (0..network.nic_count()).filter(|&other| other != nic);
        if !others.any(|other| network.activity(other).last_traffic() + BUSY_TIME > now) {
            return wait;
        }
        let is_handed_over = workers.try_hand_over(nic);
        if is_handed_over {
            Some(MIN_SLEEP)
        } else {
            wait
        }
    }

    /// Sleeps until `deadline` or an earlier alarm, and clears the alarm.
    fn sleep(&self, deadline: Option<Instant>, now: Instant) {
        let mut timer = self.timer.lock();
        timer.alarm = timer.alarm.into_iter().chain(deadline).min();
        if timer.alarm.is_some() && now < timer.backlog_until {
            // With the alarm at the present, no other thread sets an earlier one and cuts this wait
            // short.
            timer.alarm = Some(now);
            self.alarm_changed
                .wait_for(&mut timer, BACKLOG_RUN_INTERVAL);
        }
        loop {
            match timer.alarm {
                None => self.alarm_changed.wait(&mut timer),
                Some(due) if due < Instant::now() + MIN_SLEEP => break,
                Some(due) => {
                    self.alarm_changed.wait_until(&mut timer, due);
                }
            }
        }
        timer.alarm = None;
    }
}
