// SPDX-License-Identifier: GPL-2.0

//! Posts a kernel client's receive WRs to an EFA.
//!
//! The ring is in system RAM, and a WR takes one entry, an [`RxDesc`], for each of its SGEs.

use super::work::{
    PostOutcome,
    SharedWorkQueue,
    WorkQueue, //
};
use crate::{
    hw::ring::Memory,
    kverbs::work::{
        Doorbell,
        WrRecord, //
    }, //
};
use ferry_abi::{
    io::{
        self,
        RxDesc, //
    },
    Split64, //
};
use kernel::{
    prelude::*,
    sync::Arc, //
};
use rdma::{
    qp::Cap,
    wc::Opcode,
    wr, //
};

/// A receive queue whose ring is in the memory `M`, with the doorbell `D`.
pub(crate) struct RecvQueue<M, D> {
    pub(crate) queue: SharedWorkQueue,
    max_recv_sge: usize,
    ring: Arc<M>,
    doorbell: D,
}

/// Returns the length of `sge`, limited to the 65,535 bytes that an [`RxDesc`] can hold. Nothing is
/// lost, because no send on an EFA is longer.
fn usable_length(sge: &wr::Sge) -> u16 {
    sge.length.try_into().unwrap_or(u16::MAX)
}

impl<M: Memory, D: Doorbell> RecvQueue<M, D> {
    /// Creates a queue. The `depth` of its `ring` must be at least `max_recv_wr * max_recv_sge`.
    pub(crate) fn new(cap: &Cap, depth: u32, ring: Arc<M>, doorbell: D) -> Result<Self> {
        Ok(Self {
            queue: WorkQueue::new_shared(cap.max_recv_wr, depth)?,
            max_recv_sge: cap.max_recv_sge as usize,
            ring,
            doorbell,
        })
    }

    /// Writes the ring's entries for one WR. `req_id` is the number that the WR's CQE repeats.
    fn write_wqe(&self, queue: &mut WorkQueue, req_id: u16, sg_list: &[wr::Sge]) -> Result {
        if sg_list.len() > self.max_recv_sge {
            return Err(EINVAL);
        }
        // A WR without SGEs still needs an entry, to carry its `req_id`.
        let empty_sge = [wr::Sge::default()];
        let sg_list = if sg_list.is_empty() {
            &empty_sge
        } else {
            sg_list
        };
        for (index, sge) in sg_list.iter().enumerate() {
            let mut desc = RxDesc {
                buf_addr: Split64::new(sge.addr),
                req_id: 0,
                length: usable_length(sge),
                lkey_ctrl: io::LKEY.put(sge.lkey),
            };
            if index == 0 {
                desc.req_id = req_id;
                desc.lkey_ctrl |= RxDesc::FIRST;
            }
            if index + 1 == sg_list.len() {
                desc.lkey_ctrl |= RxDesc::LAST;
            }
            self.ring.put(queue.cursor, &desc)?;
            queue.cursor.advance();
        }
        Ok(())
    }

    /// Posts `wrs` up to the first that is refused, and rings the doorbell once.
    pub(crate) fn post<'r>(&self, wrs: impl Iterator<Item = wr::RecvWr<'r>>) -> PostOutcome {
        let mut queue = self.queue.lock();
        let cursor_at_start = queue.cursor;
        let mut result = Ok(());
        for wr in wrs {
            let lengths = wr.sg_list.iter().map(usable_length).map(u32::from);
            let record = WrRecord {
                token: wr.token,
                opcode: Opcode::Recv,
                length: lengths.fold(0, u32::saturating_add),
            };
            result = queue.post(record, |queue, req_id| {
                self.write_wqe(queue, req_id, wr.sg_list)
            });
            if result.is_err() {
                break;
            }
        }
        if queue.cursor != cursor_at_start {
            self.doorbell.ring(queue.cursor.doorbell().into());
        }
        queue.post_outcome(result)
    }
}
