// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The host's side of `ferry-barrier`, a guest command that returns once every guest has called it.
//! Each call is a *waiter*. Once every guest has a waiter, the oldest in each guest is released.

use super::event::Action;
use std::collections::VecDeque;

/// Further waiters of one guest are refused, so that a guest cannot use up the host's memory.
const MAX_WAITERS: usize = 1024;

/// One guest's part in the barrier.
#[derive(Clone, Default)]
struct Participant {
    /// The ids of the waiting `ferry-barrier` processes, in the order in which they are released.
    waiters: VecDeque<u64>,
    /// If no further waiter can come from this guest: the reason.
    excluded_because: Option<String>,
}

/// The barrier for one execution of the user's command. The methods add the releases that they
/// cause to `actions`.
pub(super) struct Barrier {
    guests: Vec<Participant>,
}

fn release(guest: usize, waiter: u64, result: Result<(), String>) -> Action {
    Action::ReleaseWaiter {
        guest,
        waiter,
        result,
    }
}

impl Barrier {
    pub(super) fn new(guest_count: usize) -> Self {
        let guests = vec![Participant::default(); guest_count];
        Self { guests }
    }

    /// Releases one waiter in each guest for as long as every guest has one. Then fails all
    /// remaining waiters, if a guest that they are waiting for will never call the barrier.
    fn release_waiters(&mut self, actions: &mut Vec<Action>) {
        while self.guests.iter().all(|guest| !guest.waiters.is_empty()) {
            for (index, guest) in self.guests.iter_mut().enumerate() {
                if let Some(waiter) = guest.waiters.pop_front() {
                    actions.push(release(index, waiter, Ok(())));
                }
            }
        }

        let mut absent = self.guests.iter().filter(|guest| guest.waiters.is_empty());
        let Some(reason) = absent.find_map(|guest| guest.excluded_because.clone()) else {
            return;
        };
        for (index, guest) in self.guests.iter_mut().enumerate() {
            for waiter in guest.waiters.drain(..) {
                actions.push(release(index, waiter, Err(reason.clone())));
            }
        }
    }

    /// Adds the waiter with the id `waiter`, in the guest at index `guest`.
    pub(super) fn enter(&mut self, guest: usize, waiter: u64, actions: &mut Vec<Action>) {
        let waiters = &mut self.guests[guest].waiters;
        if waiters.len() == MAX_WAITERS {
            let reason = format!("{MAX_WAITERS} callers are waiting in this guest already");
            actions.push(release(guest, waiter, Err(reason)));
            return;
        }
        waiters.push_back(waiter);
        self.release_waiters(actions);
    }

    /// Removes a waiter that has exited before its release.
    pub(super) fn leave(&mut self, guest: usize, waiter: u64) {
        self.guests[guest].waiters.retain(|&other| other != waiter);
    }

    /// Records that a guest will not reach the barrier again. Waiters for it then fail with
    /// `reason`.
    pub(super) fn exclude(&mut self, guest: usize, reason: String, actions: &mut Vec<Action>) {
        self.guests[guest].excluded_because = Some(reason);
        self.release_waiters(actions);
    }

    /// Returns the guests that the waiters are waiting for. There are none if nobody waits.
    pub(super) fn missing_guests(&self) -> Vec<usize> {
        if self.guests.iter().all(|guest| guest.waiters.is_empty()) {
            return Vec::new();
        }
        (0..self.guests.len())
            .filter(|&guest| self.guests[guest].waiters.is_empty())
            .collect()
    }
}
