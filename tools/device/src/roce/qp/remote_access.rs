// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Checks a peer's access to memory by an rkey, and translates it to DMA addresses.
//!
//! Every request but a send makes such an access.
//!
//! Terms:
//!
//! - A *burst* is a run of consecutive packets of one message, or one acknowledgement.
//! - A *part* of a request is as much of it as one burst carries.
//! - "IBA" is volume 1 of the InfiniBand Architecture Specification.
//! - An `Adapter` is the device without its QPs. It contains the `Nic`, which is the part that an
//!   EFA and the RoCE device have in common.

use super::{Qp, rejection::Rejection};
use crate::{
    error::KeyError,
    memory::DmaRange,
    roce::{
        adapter::Adapter,
        mw::KeyScope,
        paging::{FaultSource, Role, Waiter},
        recv_queue::RecvSource,
        transport::{ATOMIC_SIZE, Message, RequestPart},
        wr_error::{RkeyViolation, WrError},
    },
};
use ferry_abi::{
    Split64,
    roce::{
        access,
        io::{SendWqe, Sge, WqeOpcode},
    },
};

/// Returns the access flags that a request needs, both of the QP and of the MR or the MW.
fn required_access(message: &Message) -> Result<u8, Rejection> {
    const FLUSH_FLAGS: u8 = access::FLUSH_GLOBAL | access::FLUSH_PERSISTENT;
    match message.opcode {
        WqeOpcode::RdmaWrite => Ok(access::REMOTE_WRITE),
        WqeOpcode::RdmaRead => Ok(access::REMOTE_READ),
        WqeOpcode::Flush => match u8::try_from(message.remote.placement_type) {
            Ok(flags) if flags != 0 && flags & !FLUSH_FLAGS == 0 => Ok(flags),
            _ => Err(Rejection::InvalidRequest("there is no such kind of flush")),
        },
        // What is left are atomic operations (IBA 9.4.5) and atomic writes (IBA A19.4.2).
        _ if message.remote.remote_addr % u64::from(ATOMIC_SIZE) != 0 => {
            Err(Rejection::InvalidRequest("the address is not aligned"))
        }
        WqeOpcode::AtomicWrite => Ok(access::REMOTE_WRITE),
        _ => Ok(access::REMOTE_ATOMIC),
    }
}

/// Checks the whole range of a request against its rkey, and replaces the contents of `dma_ranges`
/// with the memory that `part` touches.
fn translate_rkey(
    part: &RequestPart,
    scope: KeyScope,
    required_access: u8,
    dma_ranges: &mut Vec<DmaRange>,
    adapter: &Adapter,
) -> Result<(), KeyError> {
    let message = &part.message;
    let remote = &message.remote;
    let mrs = &adapter.nic.mrs;
    dma_ranges.clear();
    let (range_length, part_length) = match message.opcode {
        WqeOpcode::Flush if remote.flushes_whole_mr() => {
            return adapter
                .mws
                .check_rkey(scope, remote.rkey, required_access, mrs);
        }
        // A flush's operand is the length of its range. A flush touches no memory, since every
        // earlier write is there already.
        WqeOpcode::Flush => (remote.operand.try_into().unwrap_or(u32::MAX), 0),
        WqeOpcode::RdmaRead | WqeOpcode::RdmaWrite => (message.length, part.packets.length),
        _ => (ATOMIC_SIZE, ATOMIC_SIZE),
    };
    let range = Sge {
        length: range_length,
        key: remote.rkey,
        addr: Split64::new(remote.remote_addr),
    };
    let in_mr = adapter.mws.resolve(scope, range, required_access, mrs)?;
    mrs.translate(
        scope.pd,
        &in_mr.sge,
        in_mr.required_access,
        part.offset,
        part_length,
        dma_ranges,
    )
}

impl Qp {
    /// Returns the PD and the QP number against which a request's keys are checked. An XRC target
    /// has no PD, and uses that of the SRQ which the request names. That SRQ must be in the QP's
    /// XRCD (IBA 9.6.1.3).
    pub(super) fn key_scope(
        &self,
        message: &Message,
        adapter: &mut Adapter,
    ) -> Result<KeyScope, Rejection> {
        let qp_num = self.qp_num;
        if let Some(sq) = &self.sq {
            return Ok(KeyScope { pd: sq.pd, qp_num });
        }
        let srq = adapter.srqs.find(message.remote.remote_srqn);
        match (&self.rq.source, srq) {
            (RecvSource::Xrc(xrcd), Ok(srq)) if srq.xrc.is_some_and(|xrc| xrc.xrcd == *xrcd) => {
                Ok(KeyScope { pd: srq.pd, qp_num })
            }
            _ => Err(Rejection::InvalidRequest("its XRC domain has no such SRQ")),
        }
    }

    /// Raises a page fault for the responder if `error` is a missing page, and returns whether the
    /// request should be tried again later.
    pub(super) fn raise_responder_page_fault(
        &self,
        error: KeyError,
        waiter: Waiter,
        adapter: &mut Adapter,
    ) -> bool {
        let source = FaultSource {
            qp_index: self.index,
            role: Role::Responder,
            waiter,
        };
        adapter.raise_page_fault(error, source)
    }

    /// Checks that the peer may make the access of `part`, and lists its memory in `dma_ranges`.
    /// `waiter` is the QP to wake if the access has to wait for a page.
    pub(super) fn translate_remote_access(
        &mut self,
        part: &RequestPart,
        waiter: Waiter,
        dma_ranges: &mut Vec<DmaRange>,
        adapter: &mut Adapter,
    ) -> Result<(), Rejection> {
        let message = &part.message;
        let scope = self.key_scope(message, adapter)?;
        let required_access = required_access(message)?;
        if self.attr.qp_access_flags & required_access != required_access {
            return Err(Rejection::InvalidRequest(
                "its QP does not allow the operation",
            ));
        }
        let Err(reason) = translate_rkey(part, scope, required_access, dma_ranges, adapter) else {
            return Ok(());
        };
        let must_wait = self.raise_responder_page_fault(reason, waiter, adapter);
        if must_wait {
            return Err(Rejection::PageFault);
        }

        // The violation is reported on a receive WR if the request takes one, and otherwise by an
        // event (IBA C9-222.1). Only the last packet of an RDMA write shows its immediate data, so
        // a burst that starts earlier fails before that is known.
        let violation = RkeyViolation {
            rkey: message.remote.rkey,
            reason,
        };
        let is_last_packet = part.packets.ends_message && part.packets.packet_count() == 1;
        if self.transport_attr.is_reliable && is_last_packet && message.has_flag(SendWqe::WITH_IMM)
        {
            let held = self.rq.hold(message.remote.remote_srqn, adapter);
            if matches!(held, Ok(true)) {
                return Err(Rejection::ReceiveFails(WrError::WriteRkey(violation)));
            }
        }
        Err(Rejection::Rkey(violation))
    }

    /// Returns whether all of an RDMA read could be answered now. This reports no error and raises
    /// no page fault. `dma_ranges` is scratch space.
    pub(super) fn can_serve_read(
        &self,
        read: &RequestPart,
        dma_ranges: &mut Vec<DmaRange>,
        adapter: &mut Adapter,
    ) -> bool {
        let Ok(scope) = self.key_scope(&read.message, adapter) else {
            return false;
        };
        if self.attr.qp_access_flags & access::REMOTE_READ == 0 {
            return false;
        }
        let translated = translate_rkey(read, scope, access::REMOTE_READ, dma_ranges, adapter);
        let memory = &adapter.nic.host.memory;
        translated.is_ok() && dma_ranges.iter().all(|range| memory.is_readable(range))
    }
}
