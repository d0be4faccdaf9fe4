// SPDX-License-Identifier: GPL-2.0

//! Checks a kernel client's send WR, and encodes it as an EFA WQE.

use crate::{
    efa::supported_access,
    kverbs::work::{
        encode_reg_mr,
        encode_sge, //
    },
    verbs::mr::FastRegMr, //
};
use ferry_abi::{
    admin::{
        caps,
        AhId,
        Key,
        QpType,
        Qpn,
        QueueAttrDesc1, //
    },
    io::{
        self,
        SendOpType,
        Sge,
        TxWqe, //
    },
    Split64, //
};
use kernel::prelude::*;
use rdma::{
    qp::{
        Cap,
        SigType, //
    },
    wr::{
        self,
        Data,
        Op,
        Remote, //
    }, //
};
use zerocopy::Immutable;

/// The number of SGEs in a WQE that moves no data.
const NO_SGES: u16 = 0;

/// The sizes of a send queue, and the WRs that it accepts.
#[derive(Clone, Copy)]
pub(crate) struct SendConfig {
    pub(super) depth: u32,
    /// The most WQEs that may be written between two writes of the doorbell.
    pub(super) max_tx_batch: u32,
    max_send_sge: usize,
    max_inline_data: usize,
    sq_sig_type: SigType,
    /// The device's capabilities that the QP can use. Only SRD (scalable reliable datagram) has
    /// RDMA read and write.
    caps: u32,
    /// The access bits that a fast registration can set.
    supported_access: u8,
}

impl SendConfig {
    pub(crate) fn new(
        qp_type: QpType,
        cap: &Cap,
        sq_sig_type: SigType,
        limits: &QueueAttrDesc1,
        device_caps: u32,
    ) -> Self {
        let depth = cap.max_send_wr;
        let mut max_tx_batch = depth;
        if limits.min_sq_depth != 0 {
            // A device that has a minimum depth cannot take a whole ring of WQEs with one doorbell,
            // so a batch is one WQE shorter.
            max_tx_batch = (depth - 1).max(1);
        }
        if limits.max_tx_batch != 0 {
            max_tx_batch = max_tx_batch.min(limits.max_tx_batch.into());
        }
        Self {
            depth,
            max_tx_batch,
            max_send_sge: (cap.max_send_sge as usize).min(io::TX_DESC_NUM_BUFS),
            max_inline_data: (cap.max_inline_data as usize).min(io::TX_DESC_INLINE_MAX_SIZE),
            sq_sig_type,
            caps: if qp_type == QpType::Srd {
                device_caps
            } else {
                0
            },
            supported_access: supported_access(device_caps),
        }
    }

    /// Returns the WQE for `wr`, without its `req_id` (the number that the CQE repeats) and its
    /// phase bit. The send queue adds those.
    pub(super) fn encode<A: AsRef<AhId>, M: FastRegMr>(
        &self,
        wr: &wr::SendWr<'_, A, M>,
    ) -> Result<TxWqe> {
        // An EFA completes WRs in any order. So a later completion would not show that an
        // unsignaled WR is done, and a WR cannot be fenced behind earlier ones. Both kinds of WR
        // are refused.
        let is_signaled = wr.signaled || self.sq_sig_type == SigType::AllWr;
        if !is_signaled || wr.fence {
            return Err(EINVAL);
        }
        let (mut wqe, imm_data) = match &wr.op {
            Op::RegMr(reg_wr) => {
                // Other devices let a client choose the low byte of an MR's key. On an EFA, that
                // byte is part of the MR's number, and only the key's generation, bits 23:20, may
                // change.
                let request = encode_reg_mr(reg_wr, self.supported_access, Key::GENERATION)?;
                return Ok(wqe_with_data(SendOpType::FastReg, NO_SGES, &request));
            }
            Op::LocalInv { invalidate_rkey } => {
                let key = Key(*invalidate_rkey);
                return Ok(wqe_with_data(SendOpType::FastInv, NO_SGES, &key));
            }
            Op::Send { imm_data } => (self.send_wqe(wr.data)?, *imm_data),
            Op::RdmaRead { remote } if self.caps & caps::RDMA_READ != 0 => {
                (rdma_wqe(SendOpType::RdmaRead, remote, wr.data)?, None)
            }
            Op::RdmaWrite { remote, imm_data } if self.caps & caps::RDMA_WRITE != 0 => {
                (rdma_wqe(SendOpType::RdmaWrite, remote, wr.data)?, *imm_data)
            }
            _ => return Err(EINVAL),
        };
        let destination = wr.destination.as_ref().ok_or(EINVAL)?;
        wqe.ah = *destination.ah.as_ref();
        wqe.dest_qp_num = Qpn(destination.remote_qpn.try_into()?);
        wqe.qkey = destination.remote_qkey;
        if let Some(imm_data) = imm_data {
            wqe.ctrl |= TxWqe::HAS_IMM;
            wqe.immediate_data = imm_data;
        }
        Ok(wqe)
    }

    /// Returns the WQE for a send of `data`, without its destination.
    fn send_wqe(&self, data: Data<'_>) -> Result<TxWqe> {
        match data {
            Data::Inline(inline) => {
                let mut wqe = TxWqe::new(SendOpType::Send);
                let length = inline.copy_to(&mut wqe.data[..self.max_inline_data])?;
                wqe.length = length as u16;
                wqe.ctrl |= TxWqe::INLINE_MSG;
                Ok(wqe)
            }
            Data::SgList(sg_list) => {
                if sg_list.len() > self.max_send_sge {
                    return Err(EINVAL);
                }
                let mut sges = [Sge::default(); io::TX_DESC_NUM_BUFS];
                for (encoded, sge) in sges.iter_mut().zip(sg_list) {
                    *encoded = encode_sge(sge);
                }
                Ok(wqe_with_data(SendOpType::Send, sg_list.len() as u16, &sges))
            }
        }
    }
}

/// Returns a WQE that has `data` in the part whose layout depends on `op_type`.
fn wqe_with_data<T: IntoBytes + Immutable>(op_type: SendOpType, num_sge: u16, data: &T) -> TxWqe {
    const { assert!(size_of::<T>() <= io::TX_DESC_INLINE_MAX_SIZE) };
    let mut wqe = TxWqe::new(op_type);
    wqe.length = num_sge;
    wqe.data[..size_of::<T>()].copy_from_slice(data.as_bytes());
    wqe
}

/// Returns the WQE for an RDMA read or write, without its destination. It has at most one SGE.
fn rdma_wqe(op_type: SendOpType, remote: &Remote, data: Data<'_>) -> Result<TxWqe> {
    // The device checks the `lkey` even of an empty SGE, so an empty list is not padded to one.
    let (num_sge, local_sge) = match data {
        Data::SgList([]) => (0, Sge::default()),
        Data::SgList([sge]) => (1, encode_sge(sge)),
        _ => return Err(EINVAL),
    };
    let remote_sge = Sge {
        length: local_sge.length,
        key: Key(remote.rkey),
        addr: Split64::new(remote.remote_addr),
    };
    Ok(wqe_with_data(op_type, num_sge, &[remote_sge, local_sge]))
}
