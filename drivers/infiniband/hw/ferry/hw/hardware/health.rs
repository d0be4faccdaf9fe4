// SPDX-License-Identifier: GPL-2.0

//! What the device reports about itself, and its keep-alives.

use super::Hardware;
use crate::hw::{
    counters::Counter,
    ring::{Dma, Memory},
};
use ferry_abi::{
    event::{AenqEntry, AenqGroup},
    regs,
    ring::Cursor, //
};
use kernel::{
    prelude::*,
    sync::{new_spinlock_irq, SpinLockIrq},
    time::{Delta, Instant, Monotonic}, //
};

const DEFAULT_WATCHDOG_MS: u32 = 6000;

struct Liveness {
    cursor: Cursor,
    failed: bool,
    last_sign: Instant<Monotonic>,
    /// The start of the first of the register reads that have gone unanswered since.
    silent_since: Option<Instant<Monotonic>>,
    watchdog: Delta,
}

/// What the device reports about itself.
#[pin_data]
pub(super) struct AsyncEvents {
    #[pin]
    state: SpinLockIrq<Liveness>,
}

impl AsyncEvents {
    pub(super) const DEPTH: usize = 16;

    pub(super) fn new() -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            state <- new_spinlock_irq!(Liveness {
                cursor: Cursor::new(Self::DEPTH as u32).ok_or(EINVAL)?,
                failed: false,
                last_sign: Instant::now(),
                silent_since: None,
                watchdog: Delta::from_millis(DEFAULT_WATCHDOG_MS.into()),
            }),
        })
    }

    /// Sets how long keep-alives may be missing, unless `milliseconds` is 0.
    pub(super) fn set_watchdog(&self, milliseconds: u32) {
        if milliseconds != 0 {
            self.state.lock().watchdog = Delta::from_millis(milliseconds.into());
        }
    }

    pub(super) fn handle(
        &self,
        hardware: &Hardware<'_>,
        ring: &Dma,
        own: impl Fn(&AenqEntry) -> bool,
    ) {
        let mut state = self.state.lock();
        let Liveness {
            cursor,
            failed,
            last_sign,
            silent_since,
            ..
        } = &mut *state;
        let before = *cursor;
        ring.drain(cursor, |event: AenqEntry| {
            match AenqGroup::from_raw(event.group) {
                Some(AenqGroup::KeepAlive) => {
                    (*last_sign, *silent_since) = (Instant::now(), None);
                    hardware.counters.add(Counter::KeepAlives, 1);
                }
                Some(AenqGroup::FatalError) => *failed = true,
                _ if own(&event) => {}
                Some(group) => complain!(
                    hardware,
                    "the device reports: {:?} {}\n",
                    group,
                    event.syndrome
                ),
                None => complain!(hardware, "ignored an event of group {}\n", event.group),
            }
        });
        if *cursor != before {
            // Unlike the other doorbells, this one carries a count of 32 bits.
            let consumed = cursor.count() as u32;
            hardware.registers.write(regs::AENQ_CONS_DB, consumed);
        }
    }

    pub(super) fn has_reported_failure(&self) -> bool {
        self.state.lock().failed
    }

    /// Whether keep-alives have been missing for too long.
    pub(super) fn is_overdue(&self) -> bool {
        let state = self.state.lock();
        state.last_sign.elapsed() > state.watchdog
    }

    /// Notes how a register read that began at `asked` has ended. Returns for how long such reads
    /// have gone unanswered.
    pub(super) fn note_probe(&self, asked: Instant<Monotonic>, answered: bool) -> Delta {
        let mut state = self.state.lock();
        if answered {
            (state.last_sign, state.silent_since) = (Instant::now(), None);
            return Delta::ZERO;
        }
        state.silent_since.get_or_insert(asked).elapsed()
    }
}
