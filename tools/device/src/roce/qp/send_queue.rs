// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The state of a QP's send queue: its ring, its requester, its outstanding WRs and its next turn.
//!
//! Terms:
//!
//! - A NIC serves its QPs round robin. In one *turn*, a QP sends up to 256 KiB.
//! - A send WR's *tag* is its sequence number in the send queue.
//! - A queue's *header* precedes its ring in guest memory. Software and the device exchange their
//!   positions and flags there.
//! - The *direct link* hands data straight from one NIC to another, without making frames of it.
//! - The *checker* looks for a program's mistakes under `ferry run --check`.
//! - The *trace* is the NIC's log.

use crate::{
    memory::GuestMemory,
    nic::{Nic, WorkItem},
    roce::{
        cq::CqBinding,
        queue::Queue,
        send_wr::{SendWr, WrAction},
        transport::{Psn, Requester, TransportAttr},
        wr_error::{RkeyViolation, WrError},
    },
};
use ferry_abi::{
    admin::{PdId, UarId},
    roce::queue::header,
};
use std::{collections::VecDeque, time::Duration};

/// The `serial` that marks a scheduler's [`WorkItem`] as a send queue's turn, and not a
/// responder's.
const SEND_QUEUE_TURN: u64 = 0;

/// A WR that has been fetched and decoded, and has not been started.
pub(super) struct NextWr {
    pub(super) wr: SendWr,
    pub(super) action: Result<WrAction, WrError>,
    /// The end of a delay that an injected fault or the checker has imposed.
    pub(super) not_before: Duration,
}

pub(crate) struct SendQueue {
    pub(crate) queue: Queue,
    pub(crate) cq: CqBinding,
    pub(crate) pd: PdId,
    pub(crate) uar: UarId,
    /// On the direct link: the NIC that the last turn has reached, which the next turn tries first.
    pub(crate) last_peer: usize,

    pub(super) requester: Requester<WrError>,
    /// The WR of each of the requester's messages.
    pub(super) in_flight: VecDeque<SendWr>,
    pub(super) next_wr: Option<NextWr>,

    /// When the queue's next turn is due, if one is scheduled.
    pub(super) turn_due: Option<Duration>,
    /// Whether the queue's header tells software that a post needs no doorbell.
    is_polling: bool,
    pub(super) last_completion: Duration,
    /// A page fault has been resolved since the present turn began.
    pub(super) is_page_fault_resolved: bool,

    /// For the checker: the number of sends, RDMA reads, RDMA writes and atomic operations so far.
    pub(super) checked_wrs: u64,
    /// For the trace: the tag of the WR that was last reported to be waiting.
    pub(super) waiting_tag: Option<u32>,
    /// For the trace: the likely reason for a timeout.
    pub(super) timeout_reason: &'static str,
    /// For the trace: the reason that has come with the peer's remote access NAK.
    pub(super) rkey_violation: Option<Box<RkeyViolation>>,
}

impl SendQueue {
    pub(crate) fn new(queue: Queue, cq: CqBinding, pd: PdId, uar: UarId) -> Self {
        Self {
            queue,
            cq,
            pd,
            uar,
            last_peer: 0,
            requester: Requester::new(Psn::default()),
            in_flight: VecDeque::new(),
            next_wr: None,
            turn_due: None,
            is_polling: false,
            last_completion: Duration::ZERO,
            is_page_fault_resolved: false,
            checked_wrs: 0,
            waiting_tag: None,
            timeout_reason: "the request or its answer was lost",
            rkey_violation: None,
        }
    }

    /// Returns whether a WR has been fetched and has not completed.
    pub(super) fn has_outstanding_wrs(&self) -> bool {
        self.next_wr.is_some() || !self.in_flight.is_empty()
    }

    pub(super) fn has_posted_wqes(&self, memory: &GuestMemory) -> bool {
        self.queue
            .posted_wqes(memory)
            .is_ok_and(|posted| posted > 0)
    }

    /// Returns when `next_wr` can be started, or `None` if it waits for other WRs.
    pub(super) fn next_wr_due(&self, attr: &TransportAttr) -> Option<Duration> {
        let next = self.next_wr.as_ref()?;
        let can_start = match next.action {
            Ok(WrAction::Transmit(_)) => self.requester.wants_message(attr),
            // Any other WR completes as soon as it starts, and WRs complete in order.
            _ => self.requester.is_idle(),
        };
        can_start.then_some(next.not_before)
    }

    /// Drops all WRs without completions, and cancels the turn of the QP with `qp_index`.
    pub(super) fn abandon(&mut self, qp_index: u32, nic: &mut Nic) {
        self.requester = Requester::new(Psn::default());
        self.in_flight = VecDeque::new();
        self.next_wr = None;
        if self.turn_due.is_some() {
            self.turn_due = None;
            nic.scheduler.cancel(qp_index);
        }
    }

    /// Tells software that a post needs no doorbell, unless the checker is on. The checker has to
    /// see each WQE when it is posted.
    pub(super) fn start_polling(&mut self, nic: &Nic) {
        self.set_polling(nic.checker.is_none(), &nic.host.memory);
    }

    /// Tells software to ring the doorbell after a post.
    pub(super) fn stop_polling(&mut self, nic: &Nic) {
        self.set_polling(false, &nic.host.memory);
    }

    fn set_polling(&mut self, is_polling: bool, memory: &GuestMemory) {
        if self.is_polling != is_polling {
            self.is_polling = is_polling;
            self.queue
                .write_header(memory, header::DEVICE_POLLING, is_polling.into());
        }
    }

    /// Schedules a turn for the QP with `qp_index` at `due`, unless it has an earlier one.
    pub(super) fn schedule_turn(&mut self, qp_index: u32, due: Duration, nic: &mut Nic) {
        let now = nic.host.now;
        let due = due.max(now);
        let item = WorkItem {
            qp_index,
            serial: SEND_QUEUE_TURN,
        };
        match self.turn_due {
            Some(scheduled) if scheduled <= due => return,
            Some(scheduled) => nic.scheduler.unschedule(item, scheduled),
            None => {}
        }
        self.turn_due = Some(due);
        nic.scheduler.schedule(item, now, due - now);
    }
}
