// SPDX-License-Identifier: GPL-2.0

//! Asynchronous events that must not be lost, and so wait for room in their queue.

use super::{Nic, State};
use crate::{fabric::Source, world::World};
use ferry_abi::{
    event::{AsyncEvent, Group},
    roce::event::ObjectEvent,
};

/// They are a set, so there is at most one of each kind for an object.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Notice {
    Port,
    Object(ObjectEvent, u32),
    PageFault(Source),
}

impl State {
    pub(super) fn notify(&mut self, event: ObjectEvent, number: u32) {
        self.notices.insert(Notice::Object(event, number));
    }

    /// No event may follow an object's destruction: its number can be another's by then.
    pub(super) fn forget_notices(&mut self, number: u32, events: &[ObjectEvent]) {
        for &event in events {
            self.notices.remove(&Notice::Object(event, number));
        }
    }
}

impl Nic {
    pub(super) fn announce_notices(&mut self, world: &mut World) {
        while !self.state.roce.notices.is_empty() && self.has_room_for_event() {
            let roce = &mut self.state.roce;
            let (group, syndrome, data) = match roce.notices.pop_first() {
                Some(Notice::Port) => (Group::Port, self.link_up.into(), [0; 12]),
                Some(Notice::Object(event, number)) => {
                    trace!(world, self.index, "event {event:?} of {number:#x}");
                    let data = std::array::from_fn(|word| if word == 0 { number } else { 0 });
                    (Group::Object, event as u16, data)
                }
                Some(Notice::PageFault(source)) => match roce.page_faults.get(&source) {
                    Some(&(fault, _)) => (Group::PageFault, 0, zerocopy::transmute!(fault)),
                    None => continue,
                },
                None => return,
            };
            self.report(group, AsyncEvent { syndrome, data, ..Default::default() }, world);
        }
    }
}
