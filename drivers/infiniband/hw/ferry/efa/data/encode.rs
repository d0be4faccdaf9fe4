// SPDX-License-Identifier: GPL-2.0

//! Checks a send request and turns it into a descriptor.

use crate::{
    efa::possible_access,
    kverbs::work::{registration, sge},
    verbs::mr::FastRegion, //
};
use ferry_abi::{
    admin::{caps, AhId, Key, QpType, Qpn, QueueAttrDesc1},
    io::{self, SendOpType, Sge, TxWqe},
    Split64, //
};
use kernel::prelude::*;
use rdma::{
    qp::Cap,
    wr::{self, Data, Op, Remote}, //
};

/// What a QP's send requests may be.
#[derive(Clone, Copy)]
pub(crate) struct SendRules {
    pub(crate) depth: u32,
    /// The most descriptors for one doorbell.
    pub(crate) batch: u32,
    buffers: usize,
    inline: usize,
    signal_all: bool,
    /// The device's, less those that the transport lacks.
    caps: u32,
    /// What a fast registration can allow.
    access: u8,
}

impl SendRules {
    pub(crate) fn new(
        transport: QpType,
        capacity: &Cap,
        signal_all: bool,
        limits: &QueueAttrDesc1,
        device_caps: u32,
    ) -> Self {
        let depth = capacity.max_send_wr;
        // A device that has a smallest queue cannot take a whole ring at once.
        let whole = if limits.min_sq_depth == 0 {
            depth
        } else {
            (depth - 1).max(1)
        };
        Self {
            depth,
            batch: if limits.max_tx_batch == 0 {
                whole
            } else {
                whole.min(limits.max_tx_batch.into())
            },
            buffers: (capacity.max_send_sge as usize).min(io::TX_DESC_NUM_BUFS),
            inline: (capacity.max_inline_data as usize).min(io::TX_DESC_INLINE_MAX_SIZE),
            signal_all,
            caps: if transport == QpType::Srd {
                device_caps
            } else {
                0
            },
            access: possible_access(device_caps),
        }
    }

    /// The descriptor for `request`, without its id and phase.
    pub(crate) fn encode<A: AsRef<AhId>, M: FastRegion>(
        &self,
        request: &wr::SendWr<'_, A, M>,
    ) -> Result<TxWqe> {
        // Requests end in any order, so a later completion would say nothing of an unsignaled
        // one, and no request can wait for another.
        if !(request.signaled || self.signal_all) || request.fence {
            return Err(EINVAL);
        }
        let (mut descriptor, immediate) = match &request.op {
            Op::RegMr(request) => {
                // The low byte, which other devices let a client choose, is part of the region's
                // number.
                let body = registration(request, self.access, Key::GENERATION)?;
                return Ok(with_body(SendOpType::FastReg, 0, &body));
            }
            Op::LocalInv {
                invalidate_rkey: key,
            } => return Ok(with_body(SendOpType::FastInv, 0, &Key(*key))),
            Op::Send {
                imm_data: immediate,
            } => (self.send(request.data)?, *immediate),
            Op::RdmaRead { remote } if self.caps & caps::RDMA_READ != 0 => {
                (rdma(SendOpType::RdmaRead, remote, request.data)?, None)
            }
            Op::RdmaWrite {
                remote,
                imm_data: immediate,
            } if self.caps & caps::RDMA_WRITE != 0 => (
                rdma(SendOpType::RdmaWrite, remote, request.data)?,
                *immediate,
            ),
            _ => return Err(EINVAL),
        };
        let destination = request.destination.as_ref().ok_or(EINVAL)?;
        descriptor.ah = *destination.ah.as_ref();
        descriptor.dest_qp_num = Qpn(destination.remote_qpn.try_into()?);
        descriptor.qkey = destination.remote_qkey;
        if let Some(immediate) = immediate {
            descriptor.ctrl |= TxWqe::HAS_IMM;
            descriptor.immediate_data = immediate;
        }
        Ok(descriptor)
    }

    fn send(&self, data: Data<'_>) -> Result<TxWqe> {
        match data {
            Data::Inline(inline) => {
                let mut descriptor = TxWqe::new(SendOpType::Send);
                descriptor.length = inline.copy_to(&mut descriptor.data[..self.inline])? as u16;
                descriptor.ctrl |= TxWqe::INLINE_MSG;
                Ok(descriptor)
            }
            Data::SgList(buffers) if buffers.len() <= self.buffers => {
                let list: [Sge; io::TX_DESC_NUM_BUFS] =
                    core::array::from_fn(|index| buffers.get(index).map(sge).unwrap_or_default());
                Ok(with_body(SendOpType::Send, buffers.len() as u16, &list))
            }
            Data::SgList(_) => Err(EINVAL),
        }
    }
}

fn with_body<B: IntoBytes + zerocopy::Immutable>(
    operation: SendOpType,
    count: u16,
    body: &B,
) -> TxWqe {
    const { assert!(size_of::<B>() <= io::TX_DESC_INLINE_MAX_SIZE) };
    let mut descriptor = TxWqe {
        length: count,
        ..TxWqe::new(operation)
    };
    descriptor.data[..size_of::<B>()].copy_from_slice(body.as_bytes());
    descriptor
}

fn rdma(operation: SendOpType, remote: &Remote, data: Data<'_>) -> Result<TxWqe> {
    // The device checks the key even of an empty buffer.
    let (count, buffer) = match data {
        Data::SgList([]) => (0, Sge::default()),
        Data::SgList([buffer]) => (1, sge(buffer)),
        _ => return Err(EINVAL),
    };
    Ok(with_body(
        operation,
        count,
        &[
            Sge {
                key: Key(remote.rkey),
                addr: Split64::new(remote.remote_addr),
                ..buffer
            },
            buffer,
        ],
    ))
}
