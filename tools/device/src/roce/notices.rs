// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Asynchronous events that must not be lost, and so wait for room in their queue.

use ferry_abi::roce::event::ObjectEvent;
use std::collections::BTreeSet;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Notice {
    Port,
    Object(ObjectEvent, u32),
    /// With the part of its token that names who waits.
    PageFault(u32),
}

/// They are a set, so there is at most one of each kind for an object.
#[derive(Default)]
pub(super) struct Notices(BTreeSet<Notice>);

impl Notices {
    pub(super) fn add(&mut self, notice: Notice) {
        self.0.insert(notice);
    }

    pub(super) fn notify(&mut self, event: ObjectEvent, number: u32) {
        self.add(Notice::Object(event, number));
    }

    /// No event may follow an object's destruction: its number can be another's by then.
    pub(super) fn forget(&mut self, number: u32, events: &[ObjectEvent]) {
        for &event in events {
            self.0.remove(&Notice::Object(event, number));
        }
    }

    pub(super) fn take(&mut self) -> Option<Notice> {
        self.0.pop_first()
    }
}
