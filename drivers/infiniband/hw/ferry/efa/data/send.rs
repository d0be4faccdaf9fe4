// SPDX-License-Identifier: GPL-2.0

//! Posts a kernel client's send WRs to an EFA.
//!
//! The ring is in the device's own memory, which the CPU writes through a write-combining mapping.

use super::{
    encode::SendConfig,
    work::{
        PostOutcome,
        SharedWorkQueue,
        WorkQueue, //
    },
    SendRing, //
};
use crate::{
    kverbs::work::{
        Doorbell,
        WrRecord, //
    },
    verbs::mr::FastRegMr, //
};
use ferry_abi::{
    admin::AhId,
    io::TxWqe, //
};
use kernel::{
    prelude::*,
    sync::barrier::{
        mb,
        Write, //
    }, //
};
use rdma::wr;

/// A send queue with the ring `R` and the doorbell `D`.
pub(crate) struct SendQueue<R, D> {
    pub(crate) queue: SharedWorkQueue,
    config: SendConfig,
    ring: R,
    doorbell: D,
}

impl<R: SendRing, D: Doorbell> SendQueue<R, D> {
    pub(crate) fn new(config: SendConfig, ring: R, doorbell: D) -> Result<Self> {
        Ok(Self {
            // A send WR takes one entry, so the limit of outstanding WRs is the ring's depth.
            queue: WorkQueue::new_shared(config.depth, config.depth)?,
            config,
            ring,
            doorbell,
        })
    }

    fn ring_doorbell(&self, queue: &WorkQueue) {
        // Write-combined writes can be reordered. The first barrier sends the WQEs ahead of the
        // doorbell, and the second keeps later WQEs behind it.
        mb(Write);
        self.doorbell.ring(queue.cursor.doorbell().into());
        mb(Write);
    }

    /// Adds the phase bit, which flips with each pass over the ring, and `req_id`, the number that
    /// the CQE repeats, to `wqe`. Then writes the WQE to the ring.
    #[inline]
    fn write_wqe(&self, queue: &mut WorkQueue, req_id: u16, mut wqe: TxWqe) -> Result {
        wqe.req_id = req_id;
        if queue.phase {
            wqe.ctrl |= TxWqe::PHASE;
        }
        self.ring.write_wqe(queue.cursor.index(), &wqe)?;
        queue.cursor.advance();
        if queue.cursor.index() == 0 {
            queue.phase = !queue.phase;
        }
        Ok(())
    }

    /// Posts `wrs` up to the first that is refused.
    ///
    /// The doorbell is rung after every `max_tx_batch` WQEs, and after the last.
    pub(crate) fn post<'r, A, M>(
        &self,
        wrs: impl Iterator<Item = wr::SendWr<'r, A, M>>,
    ) -> PostOutcome
    where
        A: AsRef<AhId> + 'r,
        M: FastRegMr + 'r,
    {
        let mut queue = self.queue.lock();
        let mut wqes_since_doorbell = 0;
        let mut result = Ok(());
        for wr in wrs {
            result = queue.post(WrRecord::of_send(&wr), |queue, req_id| {
                self.write_wqe(queue, req_id, self.config.encode(&wr)?)?;
                wqes_since_doorbell += 1;
                if wqes_since_doorbell == self.config.max_tx_batch {
                    wqes_since_doorbell = 0;
                    self.ring_doorbell(queue);
                }
                Ok(())
            });
            if result.is_err() {
                break;
            }
        }
        if wqes_since_doorbell > 0 {
            self.ring_doorbell(&queue);
        }
        queue.post_outcome(result)
    }
}
