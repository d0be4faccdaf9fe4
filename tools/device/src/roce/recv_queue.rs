// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The receive side of a QP: takes receive WQEs from the QP's own ring or from an SRQ, and
//! completes them.
//!
//! A QP *holds* one receive WR at a time, from a message's first packet until its last.
//!
//! `trace!` writes to the NIC's log. `failure!` also keeps the line, to explain a failed run.
//!
//! An `Adapter` is the device without its QPs. It contains the `Nic`, which is the part that an EFA
//! and the RoCE device have in common.

use super::{
    adapter::Adapter,
    cq::{BrokenCq, CqBinding, CqeKind},
    queue::Queue,
    wr_error::WrError,
};
use crate::{memory::GuestMemory, nic::Counter};
use ferry_abi::{
    admin::PdId,
    roce::{
        admin::{QpNumber, SrqNumber, XrcdId},
        event::ObjectEvent,
        io::{Cqe, RecvWqe, Sge, WcStatus},
    },
};
use zerocopy::IntoBytes;

/// The SRQ number that stands for no SRQ.
pub(crate) const NO_SRQ: SrqNumber = SrqNumber(0);

/// Where a QP's receive WQEs come from.
pub(crate) enum RecvSource {
    /// An XRC initiator receives nothing.
    None,
    /// The QP has a receive queue of its own.
    Rq {
        queue: Queue,
        pd: PdId,
        cq: CqBinding,
    },
    Srq {
        srqn: SrqNumber,
        cq: CqBinding,
    },
    /// The QP is an XRC target. Each request names an SRQ in this XRCD.
    Xrc(XrcdId),
}

/// The device's copy of the receive WQE that a QP has taken last.
#[derive(Default)]
pub(crate) struct RecvWr {
    /// Whether the WR has been taken and has not completed yet.
    is_held: bool,
    /// The PD that the SGEs' lkeys must be in.
    pub(crate) pd: PdId,
    pub(crate) sg_list: Vec<Sge>,
    /// The reason why the WQE cannot be used, if it is malformed or unreadable.
    pub(crate) wqe_error: Option<WrError>,
    /// Software's number for the WR, which its CQE repeats.
    tag: u32,
    cq: CqBinding,
    /// The SRQ that the WQE is from, or [`NO_SRQ`].
    srqn: SrqNumber,
}

impl RecvWr {
    /// Copies the next WQE of `queue`.
    fn read(&mut self, queue: &Queue, memory: &GuestMemory) -> Result<(), WrError> {
        let mut wqe = RecvWqe::default();
        // `queue.count` is the sequence number of the next WQE, and 0 the offset in that WQE.
        queue.read_wqe(memory, queue.count, 0, wqe.as_mut_bytes())?;
        self.tag = wqe.tag;
        if wqe.reserved != 0 || wqe.num_sge > queue.layout.max_recv_sge() {
            return Err(WrError::Malformed(
                "a reserved bit is set, or it has too many SGEs",
            ));
        }
        self.sg_list.resize(wqe.num_sge as usize, Sge::default());
        queue.read_wqe(
            memory,
            queue.count,
            size_of::<RecvWqe>(),
            self.sg_list.as_mut_bytes(),
        )?;
        Ok(())
    }

    /// Takes the next WQE of `queue`, if there is one. Returns how many WQEs were waiting in the
    /// queue, including the one taken.
    fn take_from(&mut self, queue: &mut Queue, memory: &GuestMemory) -> Result<u32, WrError> {
        let posted = queue.posted_wqes(memory)?;
        if posted > 0 {
            self.wqe_error = self.read(queue, memory).err();
            self.is_held = true;
            queue.advance();
        }
        Ok(posted)
    }

    /// Takes the next WQE of an SRQ, and returns whether there was one. The WR will complete on
    /// `qp_cq` if that is given, and otherwise on the CQ of the XRC SRQ.
    fn take_from_srq(
        &mut self,
        srqn: SrqNumber,
        qp_cq: Option<CqBinding>,
        adapter: &mut Adapter,
    ) -> Result<bool, WrError> {
        let srq = adapter.srqs.find(srqn).map_err(|_| WrError::Flushed)?;
        if srq.is_broken {
            return Err(WrError::Malformed("its SRQ is broken"));
        }
        let xrc_cq = srq.xrc.map(|xrc| xrc.cq);
        self.pd = srq.pd;
        self.srqn = srqn;
        self.cq = qp_cq.or(xrc_cq).unwrap_or_default();
        let posted = match self.take_from(&mut srq.queue, &adapter.nic.host.memory) {
            Ok(0) => return Ok(false),
            Ok(posted) => posted,
            Err(error) => {
                srq.is_broken = true;
                adapter.events.add_for_object(ObjectEvent::SrqErr, srqn.0);
                return Err(error);
            }
        };
        let wqes_left = posted - 1;
        if wqes_left < srq.srq_limit {
            // The limit event comes once, until software sets a limit again.
            srq.srq_limit = 0;
            adapter
                .events
                .add_for_object(ObjectEvent::SrqLimitReached, srqn.0);
        }
        Ok(true)
    }
}

/// The receive side of one QP.
pub(crate) struct RecvQueue {
    qp_num: QpNumber,
    pub(crate) source: RecvSource,
    pub(crate) current: RecvWr,
}

impl RecvQueue {
    pub(crate) fn new(qp_num: QpNumber, source: RecvSource) -> Self {
        Self {
            qp_num,
            source,
            current: RecvWr::default(),
        }
    }

    /// Takes a receive WR unless one is held already, and returns whether one is held now. An XRC
    /// target takes it from `remote_srqn`, which other QPs ignore.
    pub(crate) fn hold(
        &mut self,
        remote_srqn: SrqNumber,
        adapter: &mut Adapter,
    ) -> Result<bool, WrError> {
        if matches!(self.source, RecvSource::Xrc(_)) && self.current.srqn != remote_srqn {
            // A WR of another SRQ cannot take this message.
            self.flush_held(adapter);
        }
        if self.current.is_held {
            return Ok(true);
        }
        match &mut self.source {
            RecvSource::None => Ok(false),
            RecvSource::Rq { queue, pd, cq } => {
                self.current.pd = *pd;
                self.current.cq = *cq;
                let posted = self.current.take_from(queue, &adapter.nic.host.memory)?;
                Ok(posted > 0)
            }
            RecvSource::Srq { srqn, cq } => self.current.take_from_srq(*srqn, Some(*cq), adapter),
            RecvSource::Xrc(_) => self.current.take_from_srq(remote_srqn, None, adapter),
        }
    }

    /// Completes the WR that is held, if any. This fills in the `tag` and the `qp_num` of `cqe`.
    pub(crate) fn complete(
        &mut self,
        cqe: Cqe,
        kind: CqeKind,
        adapter: &mut Adapter,
    ) -> Result<(), BrokenCq> {
        let wr = &mut self.current;
        if !wr.is_held {
            return Ok(());
        }
        wr.is_held = false;
        // An XRC SRQ, and then its CQ, can be destroyed in the middle of a message.
        if wr.srqn != NO_SRQ && adapter.srqs.find(wr.srqn).is_err() {
            return Ok(());
        }
        let nic = &mut adapter.nic;
        if cqe.status == WcStatus::Success as u8 {
            nic.counters.add(Counter::RECV_WRS, 1);
            trace!(
                nic.host,
                "qp {:?} receive {} completed", self.qp_num, wr.tag
            );
        } else {
            nic.counters.add(Counter::FAILED_WRS, 1);
        }
        let cqe = Cqe {
            tag: wr.tag,
            qp_num: self.qp_num,
            ..cqe
        };
        adapter
            .cqs
            .write_cqe(wr.cq, cqe, kind, nic, &mut adapter.events)
    }

    /// Completes the WR that is held, if any, with `error`.
    pub(crate) fn fail(&mut self, error: WrError, adapter: &mut Adapter) -> Result<(), BrokenCq> {
        let qp_num = self.qp_num;
        if let (WrError::Lkey(lkey, reason), Some(checker)) = (error, &adapter.nic.checker) {
            checker.on_bad_receive_lkey(qp_num.0, lkey.0, reason);
        }
        if !self.current.is_held {
            return Ok(());
        }
        let host = &adapter.nic.host;
        let tag = self.current.tag;
        // A flush only follows from another failure, so it does not help to explain a failed run.
        if matches!(error, WrError::Flushed) {
            trace!(host, "qp {qp_num:?} receive {tag} failed: {error}");
        } else {
            failure!(host, "qp {qp_num:?} receive {tag} failed: {error}");
        }
        let cqe = Cqe {
            status: error.status(),
            ..Default::default()
        };
        self.complete(cqe, CqeKind::Receive, adapter)
    }

    /// Flushes the WR that is held, if any.
    fn flush_held(&mut self, adapter: &mut Adapter) {
        // A broken CQ has raised its own event.
        let _ = self.fail(WrError::Flushed, adapter);
    }

    /// Flushes the WR that is held, and those that are posted to the QP's own receive queue now.
    pub(crate) fn flush(&mut self, adapter: &mut Adapter) {
        let posted = match &self.source {
            RecvSource::Rq { queue, .. } => {
                queue.posted_wqes(&adapter.nic.host.memory).unwrap_or(0)
            }
            _ => 0,
        };
        self.flush_held(adapter);
        for _ in 0..posted {
            // If the queue's header has become corrupt, nothing is held and nothing completes.
            let _ = self.hold(NO_SRQ, adapter);
            self.flush_held(adapter);
        }
    }

    /// Lets go of the WR that is held, because the QP is reset or destroyed.
    pub(crate) fn abandon(&mut self, adapter: &mut Adapter) {
        match self.source {
            RecvSource::Rq { .. } => self.current.is_held = false,
            // An SRQ outlives the QP, and software needs a CQE to reuse the WQE's tag.
            _ => self.flush_held(adapter),
        }
    }
}
