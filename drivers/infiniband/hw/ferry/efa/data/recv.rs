// SPDX-License-Identifier: GPL-2.0

//! Posting to a receive queue.

use super::work::{Work, WorkQueue};
use crate::{
    hw::ring::Memory,
    kverbs::work::{Doorbell, Mode, Request}, //
};
use ferry_abi::{
    io::{self, RxDesc},
    Split64, //
};
use kernel::{prelude::*, sync::Arc};
use rdma::{qp::Cap, wc::Opcode, wr};

pub(crate) struct RecvQueue<M, D> {
    pub(crate) work: Arc<WorkQueue>,
    buffers: usize,
    ring: Arc<M>,
    doorbell: D,
}

/// What a descriptor can say of a buffer. No message is longer.
fn usable(buffer: &wr::Sge) -> u16 {
    buffer.length.try_into().unwrap_or(u16::MAX)
}

impl<M: Memory, D: Doorbell> RecvQueue<M, D> {
    /// The ring's `depth` must hold all that `capacity` allows.
    pub(crate) fn new(capacity: &Cap, depth: u32, ring: Arc<M>, doorbell: D) -> Result<Self> {
        Ok(Self {
            work: Work::queue(capacity.max_recv_wr, depth)?,
            buffers: capacity.max_recv_sge as usize,
            ring,
            doorbell,
        })
    }

    fn write(&self, work: &mut Work, id: u16, buffers: &[wr::Sge]) -> Result {
        if buffers.len() > self.buffers {
            return Err(EINVAL);
        }
        let empty = [wr::Sge::default()];
        let buffers = if buffers.is_empty() { &empty } else { buffers };
        for (index, buffer) in buffers.iter().enumerate() {
            let (id, first) = if index == 0 {
                (id, RxDesc::FIRST)
            } else {
                (0, 0)
            };
            let last = if index + 1 == buffers.len() {
                RxDesc::LAST
            } else {
                0
            };
            let control = io::LKEY.put(buffer.lkey) | first | last;
            let descriptor = RxDesc {
                buf_addr: Split64::new(buffer.addr),
                req_id: id,
                length: usable(buffer),
                lkey_ctrl: control,
            };
            self.ring.put(work.cursor, &descriptor)?;
            work.cursor.advance();
        }
        Ok(())
    }

    /// Posts until a request is refused, with one doorbell. Also says whether the requests are
    /// left to be flushed.
    pub(crate) fn post<'r>(
        &self,
        mut requests: impl Iterator<Item = wr::RecvWr<'r>>,
    ) -> (Result, bool) {
        let mut work = self.work.lock();
        let before = work.cursor;
        let result = requests.try_for_each(
            |wr::RecvWr {
                 token: id,
                 sg_list: buffers,
             }| {
                let length = buffers
                    .iter()
                    .map(usable)
                    .fold(0, |sum: u32, length| sum.saturating_add(length.into()));
                work.take(
                    Request {
                        id,
                        opcode: Opcode::Recv,
                        length,
                    },
                    |work, id| self.write(work, id, buffers),
                )
            },
        );
        if work.cursor != before {
            self.doorbell.ring(work.cursor.doorbell().into());
        }
        (result, work.mode() == Mode::Flushing)
    }
}
