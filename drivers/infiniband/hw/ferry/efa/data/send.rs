// SPDX-License-Identifier: GPL-2.0

//! Posting to a send queue.

use super::{
    work::{Work, WorkQueue},
    DescriptorRing, SendRules,
};
use crate::{
    kverbs::work::{Doorbell, Mode, Request},
    verbs::mr::FastRegion, //
};
use ferry_abi::{admin::AhId, io::TxWqe};
use kernel::{
    prelude::*,
    sync::{
        barrier::{mb, Write},
        Arc, //
    },
};
use rdma::wr;

pub(crate) struct SendQueue<R, D> {
    pub(crate) work: Arc<WorkQueue>,
    rules: SendRules,
    ring: R,
    doorbell: D,
}

impl<R: DescriptorRing, D: Doorbell> SendQueue<R, D> {
    pub(crate) fn new(rules: SendRules, ring: R, doorbell: D) -> Result<Self> {
        Ok(Self {
            work: Work::queue(rules.depth, rules.depth)?,
            rules,
            ring,
            doorbell,
        })
    }

    fn announce(&self, work: &Work) {
        // Descriptors are write-combined: the first barrier gets them out before the doorbell, and
        // the second keeps the next ones behind it.
        mb(Write);
        self.doorbell.ring(work.cursor.doorbell().into());
        mb(Write);
    }

    /// Posts until a request is refused, with one doorbell if the device allows as many. Also says
    /// whether the requests are left to be flushed.
    pub(crate) fn post<'r, A, M>(
        &self,
        mut requests: impl Iterator<Item = wr::SendWr<'r, A, M>>,
    ) -> (Result, bool)
    where
        A: AsRef<AhId> + 'r,
        M: FastRegion + 'r,
    {
        let mut work = self.work.lock();
        let mut unannounced = 0;
        let result = requests.try_for_each(|request| {
            work.take(Request::of_send(&request), |work, id| {
                let mut descriptor = TxWqe {
                    req_id: id,
                    ..self.rules.encode(&request)?
                };
                descriptor.ctrl |= if work.phase { TxWqe::PHASE } else { 0 };
                self.ring.put(work.cursor.index(), &descriptor)?;
                work.cursor.advance();
                work.phase ^= work.cursor.index() == 0;
                unannounced += 1;
                if unannounced == self.rules.batch {
                    unannounced = 0;
                    self.announce(work);
                }
                Ok(())
            })
        });
        if unannounced > 0 {
            self.announce(&work);
        }
        (result, work.mode() == Mode::Flushing)
    }
}
