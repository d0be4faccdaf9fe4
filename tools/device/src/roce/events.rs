// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Asynchronous events that have yet to be written to the asynchronous event notification queue
//! (AENQ), which is not one of the EQs.
//!
//! These events must not be lost, so they wait here for as long as that queue is full.

use ferry_abi::roce::event::ObjectEvent;
use std::collections::BTreeSet;

/// An event that waits for room. Events go out in the order of these variants.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum PendingEvent {
    /// The driver is to be told the state of the port.
    Port,
    /// An event of the CQ, the QP or the SRQ with this number.
    Object(ObjectEvent, u32),
    /// The page fault with this index in the [`PageFaults`](super::paging::PageFaults), which have
    /// one slot for each QP's requester and one for its responder.
    PageFault(u32),
}

/// The waiting events. They are a set, so an object has at most one of each kind, and a guest that
/// reads no events cannot make them grow without limit.
#[derive(Default)]
pub(crate) struct PendingEvents(BTreeSet<PendingEvent>);

impl PendingEvents {
    pub(crate) fn add(&mut self, event: PendingEvent) {
        self.0.insert(event);
    }

    /// Adds an event of the CQ, the QP or the SRQ with `number`.
    pub(crate) fn add_for_object(&mut self, event: ObjectEvent, number: u32) {
        self.add(PendingEvent::Object(event, number));
    }

    /// Discards the `events` of an object that is being destroyed, since another object could have
    /// its `number` by the time that they go out.
    pub(crate) fn discard_for_object(&mut self, number: u32, events: &[ObjectEvent]) {
        for &event in events {
            self.0.remove(&PendingEvent::Object(event, number));
        }
    }

    pub(crate) fn pop(&mut self) -> Option<PendingEvent> {
        self.0.pop_first()
    }
}
