// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The turns of a QP's responder. A responder needs turns of its own only if its traffic goes as
//! Ethernet frames. Otherwise the requester's turn collects the responses.
//!
//! In such a turn the responder sends the responses that are left over, or retries the unreliable
//! packets that it has held back for a page fault.
//!
//! A NIC serves its QPs round robin. In one *turn*, a QP sends up to 256 KiB.
//!
//! An `Adapter` is the device without its QPs. It contains the `Nic`, which is the part that an EFA
//! and the RoCE device have in common.

use super::Qp;
use crate::{
    nic::{Nic, WorkItem},
    roce::{adapter::Adapter, transport::UNRELIABLE_PAGE_WAIT},
};
use std::{collections::VecDeque, sync::Arc, time::Duration};

/// The `serial` that marks a scheduler's [`WorkItem`] as a responder's turn, and not a send
/// queue's. A send queue's turn has 0.
pub(crate) const RESPONDER_TURN: u64 = 1;
/// The most frames that all the QPs of a NIC hold back.
const MAX_HELD_FRAMES: usize = 4096;

/// An unreliable packet that waits for a page. Its sender would not retransmit it.
pub(crate) struct HeldFrame {
    pub(crate) bytes: Vec<u8>,
    /// When the frame is dropped if the page has not come.
    pub(crate) deadline: Duration,
    /// A clone of [`Adapter::held_frame_counter`].
    _counted: Arc<()>,
}

#[derive(Default)]
pub(crate) struct ResponderTurn {
    pub(crate) is_scheduled: bool,
    /// A thread is sending responses while the NIC is unlocked. No other thread may send any, or
    /// they would be reordered.
    pub(crate) is_sending: bool,
    pub(crate) held_frames: VecDeque<HeldFrame>,
}

impl ResponderTurn {
    /// Cancels the turn of the QP with `qp_index`, and drops its held frames.
    pub(super) fn abandon(&mut self, qp_index: u32, nic: &mut Nic) {
        if self.is_scheduled {
            self.is_scheduled = false;
            nic.scheduler.cancel(qp_index);
        }
        self.held_frames.clear();
    }
}

impl Qp {
    /// Schedules a turn for the responder, if it has work and no turn yet. `response_delay` applies
    /// if that work is to send responses.
    pub(crate) fn schedule_responder_turn(&mut self, response_delay: Duration, nic: &mut Nic) {
        if self.responder_turn.is_scheduled {
            return;
        }
        let delay = if !self.responder_turn.held_frames.is_empty() {
            self.transport_attr.remote_page_wait
        } else if self.responder.has_response() {
            response_delay
        } else {
            return;
        };
        self.responder_turn.is_scheduled = true;
        let item = WorkItem {
            qp_index: self.index,
            serial: RESPONDER_TURN,
        };
        nic.scheduler.schedule(item, nic.host.now, delay);
    }

    /// Keeps a frame until its page has come. Returns `false` if the NIC holds too many frames.
    pub(crate) fn hold_frame(&mut self, frame: &[u8], adapter: &mut Adapter) -> bool {
        // One of the references is the adapter's own.
        let held_frames = Arc::strong_count(&adapter.held_frame_counter) - 1;
        if held_frames >= MAX_HELD_FRAMES {
            return false;
        }
        self.responder_turn.held_frames.push_back(HeldFrame {
            bytes: frame.into(),
            deadline: adapter.nic.host.now + UNRELIABLE_PAGE_WAIT,
            _counted: adapter.held_frame_counter.clone(),
        });
        self.schedule_responder_turn(Duration::ZERO, &mut adapter.nic);
        true
    }
}
