// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Counts the callers of `ferry-barrier`.

use super::Action;
use std::collections::VecDeque;

/// A guest that has more callers waiting is refused.
const MOST_CALLERS: usize = 1024;

pub(super) struct Barrier {
    /// Each guest's callers, in the order in which they are let go.
    waiting: Vec<VecDeque<u64>>,
    /// For each guest that will call no more, why not.
    gone: Vec<Option<String>>,
}

impl Barrier {
    pub(super) fn new(guests: usize) -> Self {
        Self {
            waiting: vec![VecDeque::new(); guests],
            gone: vec![None; guests],
        }
    }

    fn release(&mut self, actions: &mut Vec<Action>) {
        while self.waiting.iter().all(|callers| !callers.is_empty()) {
            for (guest, callers) in self.waiting.iter_mut().enumerate() {
                actions.extend(
                    callers
                        .pop_front()
                        .map(|id| Action::Release(guest, id, Ok(()))),
                );
            }
        }
        let mut absent = self
            .gone
            .iter()
            .zip(&self.waiting)
            .filter(|(_, it)| it.is_empty());
        if let Some(why) = absent.find_map(|(why, _)| why.clone()) {
            for (guest, callers) in self.waiting.iter_mut().enumerate() {
                let refuse = |id| Action::Release(guest, id, Err(why.clone()));
                actions.extend(callers.drain(..).map(refuse));
            }
        }
    }

    pub(super) fn arrive(&mut self, guest: usize, id: u64, actions: &mut Vec<Action>) {
        if self.waiting[guest].len() == MOST_CALLERS {
            let why = format!("{MOST_CALLERS} callers are waiting in this guest already");
            return actions.push(Action::Release(guest, id, Err(why)));
        }
        self.waiting[guest].push_back(id);
        self.release(actions);
    }

    pub(super) fn leave(&mut self, guest: usize, id: u64) {
        self.waiting[guest].retain(|&other| other != id);
    }

    pub(super) fn lose(&mut self, guest: usize, why: String, actions: &mut Vec<Action>) {
        self.gone[guest] = Some(why);
        self.release(actions);
    }

    /// The guests that others are waiting for.
    pub(super) fn awaited(&self) -> Vec<usize> {
        let has_callers = self.waiting.iter().any(|callers| !callers.is_empty());
        (0..self.waiting.len())
            .filter(|&it| has_callers && self.waiting[it].is_empty())
            .collect()
    }
}
