// SPDX-License-Identifier: GPL-2.0

//! Finds out whether the device is still working.
//!
//! The device reports fatal errors, and sends a regular keep-alive, through its asynchronous event
//! queue (AENQ). If the keep-alives stop, the driver reads a register to see whether the device is
//! really gone.

use super::Hardware;
use crate::hw::{
    counters::Counter,
    ring::Memory, //
};
use ferry_abi::{
    event::{AenqEntry, AenqGroup},
    regs::{self, ResetReason},
    ring::Cursor, //
};
use kernel::{
    prelude::*,
    sync::{new_spinlock_irq, SpinLockIrq},
    time::{Delta, Instant, Monotonic}, //
};

/// How long keep-alives may be missing, if the device does not suggest a time.
const DEFAULT_KEEP_ALIVE_TIMEOUT: Delta = Delta::from_millis(6000);

/// What is known of the device's health.
struct Health {
    has_reported_fatal_error: bool,
    /// When the device last sent a keep-alive, or answered a register read.
    last_seen: Instant<Monotonic>,
    /// The start of the first register read since `last_seen` that has gone unanswered.
    unresponsive_since: Option<Instant<Monotonic>>,
    keep_alive_timeout: Delta,
}

impl Health {
    fn record_sign_of_life(&mut self) {
        self.last_seen = Instant::now();
        self.unresponsive_since = None;
    }
}

/// The position of the next event in the AENQ, and the device's health, under one lock.
struct State {
    cursor: Cursor,
    health: Health,
}

/// The driver's position in the AENQ, and what the events so far have shown.
#[pin_data]
pub(super) struct AsyncEvents {
    #[pin]
    state: SpinLockIrq<State>,
}

impl AsyncEvents {
    /// The number of entries in the AENQ.
    pub(super) const DEPTH: usize = 16;

    pub(super) fn new() -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            state <- new_spinlock_irq!(State {
                cursor: Cursor::new(Self::DEPTH as u32).ok_or(EINVAL)?,
                health: Health {
                    has_reported_fatal_error: false,
                    last_seen: Instant::now(),
                    unresponsive_since: None,
                    keep_alive_timeout: DEFAULT_KEEP_ALIVE_TIMEOUT,
                },
            }),
        })
    }

    /// Sets how long keep-alives may be missing. A `timeout_ms` of 0 keeps the default.
    pub(super) fn set_keep_alive_timeout(&self, timeout_ms: u32) {
        if timeout_ms != 0 {
            self.state.lock().health.keep_alive_timeout = Delta::from_millis(timeout_ms.into());
        }
    }

    fn has_reported_fatal_error(&self) -> bool {
        self.state.lock().health.has_reported_fatal_error
    }

    fn is_keep_alive_overdue(&self) -> bool {
        let health = &self.state.lock().health;
        health.last_seen.elapsed() > health.keep_alive_timeout
    }

    fn record_answered_read(&self) {
        self.state.lock().health.record_sign_of_life();
    }

    /// Records an unanswered register read that began at `start`. Returns the time since the first
    /// unanswered read after the last sign of life.
    fn record_unanswered_read(&self, start: Instant<Monotonic>) -> Delta {
        let health = &mut self.state.lock().health;
        health.unresponsive_since.get_or_insert(start).elapsed()
    }
}

impl Hardware<'_> {
    /// Takes the new events from the AENQ. `handle_device_event` gets all but the keep-alives and
    /// fatal errors, and returns whether it has recognized the event.
    pub(super) fn process_async_events(&self, handle_device_event: impl Fn(&AenqEntry) -> bool) {
        let mut state = self.async_events.state.lock();
        let State { cursor, health } = &mut *state;
        let cursor_before = *cursor;
        self.rings.aenq.drain(cursor, |event: AenqEntry| {
            match AenqGroup::from_raw(event.group) {
                Some(AenqGroup::KeepAlive) => {
                    health.record_sign_of_life();
                    self.counters.add(Counter::KeepAliveRcvd, 1);
                }
                Some(AenqGroup::FatalError) => health.has_reported_fatal_error = true,
                _ => {
                    let is_recognized = handle_device_event(&event);
                    if !is_recognized {
                        self.log_event(&event);
                    }
                }
            }
        });
        if *cursor != cursor_before {
            // Unlike the other doorbells, this one carries a count of 32 bits.
            let consumed = cursor.count() as u32;
            self.registers.write(regs::AENQ_CONS_DB, consumed);
        }
    }

    /// Logs an event that the driver does not act on, such as a warning.
    fn log_event(&self, event: &AenqEntry) {
        match AenqGroup::from_raw(event.group) {
            Some(group) => {
                warn_ratelimited!(self, "the device reports: {:?} {}\n", group, event.syndrome)
            }
            None => warn_ratelimited!(self, "ignored an event of group {}\n", event.group),
        }
    }

    /// Closes the admin queue if the device has reported a fatal error, or has stopped responding.
    /// The `rdma` crate calls this twice a second, through `Operations::is_alive`.
    pub(crate) fn check_health(&self) {
        if self.async_events.has_reported_fatal_error() {
            self.close_after_fatal_error();
            return;
        }
        if !self.async_events.is_keep_alive_overdue() || self.admin.is_closed() {
            return;
        }

        // Missing keep-alives may only mean that the virtual machine was paused, so ask the device.
        let start = Instant::now();
        let Ok(status) = self.registers.read(regs::DEV_STS) else {
            let unresponsive_for = self.async_events.record_unanswered_read(start);
            // The device counts as dead only once reads have failed for a whole admin timeout.
            if unresponsive_for >= Delta::from_millis(self.timeouts.timeout_ms().into()) {
                let cause = fmt!("shows no sign of life");
                self.close_admin_queue(ResetReason::KeepAliveTimeout, cause);
            }
            return;
        };
        self.async_events.record_answered_read();
        if status & regs::DEV_STS_FATAL_ERROR != 0 {
            self.close_after_fatal_error();
        }
    }

    fn close_after_fatal_error(&self) {
        self.close_admin_queue(ResetReason::Generic, fmt!("reported a fatal error"));
    }
}
