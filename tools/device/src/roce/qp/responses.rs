// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A responder's own turns, which it needs when its traffic goes as frames.

use super::Qp;
use crate::{
    nic::WorkItem,
    roce::{adapter::Adapter, transport::UNRELIABLE_PAGE_WAIT},
};
use std::{collections::VecDeque, sync::Arc, time::Duration};

/// The serial number of a responder's tickets.
pub(in crate::roce) const RESPONDER: u64 = 1;
/// The most frames that a NIC holds for pages.
const MAX_HELD: usize = 4096;

/// An unreliable packet that waits for a page. Its sender would not send it again.
pub(in crate::roce) struct Held {
    pub(in crate::roce) frame: Vec<u8>,
    pub(in crate::roce) until: Duration,
    _counted: Arc<()>,
}

#[derive(Default)]
pub(in crate::roce) struct Responses {
    pub(in crate::roce) is_scheduled: bool,
    /// A thread is sending some, outside the NIC's lock. No other may, or they would be reordered.
    pub(in crate::roce) are_leaving: bool,
    pub(in crate::roce) held: VecDeque<Held>,
}

impl Responses {
    pub(in crate::roce) fn holds_frames(&self) -> bool {
        !self.held.is_empty()
    }
}

impl Qp {
    /// Makes sure of a turn for its responder, if that has anything to do.
    pub(in crate::roce) fn plan_responses(
        &mut self,
        delay: Duration,
        Adapter { nic, .. }: &mut Adapter,
    ) {
        let delay = match self.responses.holds_frames() {
            true => self.limits.page_wait,
            false if self.responder.has_response() => delay,
            false => return,
        };
        if !std::mem::replace(&mut self.responses.is_scheduled, true) {
            nic.scheduler.schedule(
                WorkItem {
                    qp_index: self.index,
                    serial: RESPONDER,
                },
                nic.host.now,
                delay,
            );
        }
    }

    /// Keeps a frame for later, and says whether there was room.
    pub(in crate::roce) fn hold(&mut self, frame: &[u8], adapter: &mut Adapter) -> bool {
        let has_room = Arc::strong_count(&adapter.held_frames) <= MAX_HELD;
        if has_room {
            let (until, _counted) = (
                adapter.nic.host.now + UNRELIABLE_PAGE_WAIT,
                adapter.held_frames.clone(),
            );
            self.responses.held.push_back(Held {
                frame: frame.into(),
                until,
                _counted,
            });
            self.plan_responses(Duration::ZERO, adapter);
        }
        has_room
    }
}
