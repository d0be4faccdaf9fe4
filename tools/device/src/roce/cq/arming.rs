// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Decides whether a CQ's new CQEs call for a completion event.
//!
//! Software arms a CQ without a doorbell, by changing one of two words in the CQ's header. The CQ
//! is armed while such a word differs from the value that it had at the last event.
//!
//! A queue's *header* precedes its ring in guest memory. Software and the device exchange their
//! positions and flags there. An entry's *count* is its sequence number in its queue: the number of
//! entries before it.

use super::ring;
use crate::{memory::GuestMemory, roce::queue::Queue};
use ferry_abi::roce::queue::header;

/// One of the two ways to arm a CQ: for the next CQE of any kind, or for the next solicited one.
struct ArmWord {
    /// The index of the word in the CQ's header.
    index: usize,
    value_at_last_event: u32,
    /// The count after the newest CQE that this way of arming covers, if there has been such a CQE
    /// since the last [`Arming::take_event`].
    new_cqes_end: Option<u32>,
}

impl ArmWord {
    fn new(index: usize) -> Self {
        Self {
            index,
            value_at_last_event: 0,
            new_cqes_end: None,
        }
    }

    fn is_armed(&self, queue: &Queue, memory: &GuestMemory) -> bool {
        queue
            .read_header(memory, self.index)
            .is_ok_and(|value| value != self.value_at_last_event)
    }

    /// Returns whether the word is armed, and covers a new CQE that is among the `unpolled` ones.
    fn has_missed_cqe(&self, unpolled: u32, queue: &Queue, memory: &GuestMemory) -> bool {
        let Some(end) = self.new_cqes_end else {
            return false;
        };
        let later_cqes = queue.count.wrapping_sub(end);
        later_cqes < unpolled && self.is_armed(queue, memory)
    }

    fn disarm(&mut self, queue: &Queue, memory: &GuestMemory) {
        self.value_at_last_event = queue.read_header(memory, self.index).unwrap_or(0);
    }
}

/// The arming of one CQ. In its methods, a failed CQE counts as solicited.
pub(super) struct Arming {
    next_comp: ArmWord,
    solicited: ArmWord,
    /// A CQE has been written while the CQ was armed for it.
    is_event_owed: bool,
}

impl Arming {
    pub(super) fn new() -> Self {
        Self {
            next_comp: ArmWord::new(header::ARM_NEXT_COMP),
            solicited: ArmWord::new(header::ARM_SOLICITED),
            is_event_owed: false,
        }
    }

    /// Returns whether a CQE has been written since the last [`Self::take_event`].
    pub(super) fn has_new_cqes(&self) -> bool {
        self.next_comp.new_cqes_end.is_some()
    }

    /// Checks whether the CQ is armed for the CQE that is about to be written.
    pub(super) fn before_cqe(&mut self, is_solicited: bool, queue: &Queue, memory: &GuestMemory) {
        if self.is_event_owed {
            return;
        }
        let is_armed = self.next_comp.is_armed(queue, memory)
            || (is_solicited && self.solicited.is_armed(queue, memory));
        if is_armed {
            self.owe_event(queue, memory);
        }
    }

    /// Records that a CQE has been written.
    pub(super) fn after_cqe(&mut self, is_solicited: bool, queue: &Queue) {
        self.next_comp.new_cqes_end = Some(queue.count);
        if is_solicited {
            self.solicited.new_cqes_end = Some(queue.count);
        }
    }

    /// Returns whether the CQEs since the last call need an event. If so, the CQ is disarmed.
    pub(super) fn take_event(&mut self, queue: &Queue, memory: &GuestMemory) -> bool {
        // Software may have armed the CQ just after `before_cqe` looked, and then polled too early
        // to see the CQE. Such a CQE needs an event too, unless software has polled it since.
        let unpolled = ring::unpolled_cqes(queue, memory).unwrap_or(0);
        let has_missed_cqe = self.next_comp.has_missed_cqe(unpolled, queue, memory)
            || self.solicited.has_missed_cqe(unpolled, queue, memory);
        self.next_comp.new_cqes_end = None;
        self.solicited.new_cqes_end = None;
        if has_missed_cqe && !self.is_event_owed {
            self.owe_event(queue, memory);
        }
        std::mem::take(&mut self.is_event_owed)
    }

    /// Disarms the CQ in both ways, in return for one event.
    fn owe_event(&mut self, queue: &Queue, memory: &GuestMemory) {
        self.is_event_owed = true;
        self.next_comp.disarm(queue, memory);
        self.solicited.disarm(queue, memory);
    }

    /// Adjusts the stored counts after a resize of the CQ, which has added `shift` to the count of
    /// each unpolled CQE.
    pub(super) fn shift_counts(&mut self, shift: u32) {
        for word in [&mut self.next_comp, &mut self.solicited] {
            word.new_cqes_end = word.new_cqes_end.map(|end| end.wrapping_add(shift));
        }
    }
}
