// SPDX-License-Identifier: GPL-2.0

//! Translates a kernel client's send WR into calls of the WQE builder that the libibverbs provider
//! `libferry` also uses.

use crate::{
    kverbs::work::{
        encode_reg_mr,
        encode_sge, //
    },
    roce::SUPPORTED_ACCESS,
    verbs::mr::FastRegMr, //
};
use ferry_abi::roce::{
    io::{
        AddressVector,
        QpType,
        SendWqe, //
    },
    key,
    queue::{
        QueueMemory,
        WorkRing, //
    },
    wqe::{
        InvalidWr,
        MaskedOperand,
        RemoteMemory,
        SendWqeBuilder, //
    }, //
};
use kernel::prelude::*;
use rdma::{
    qp::SigType,
    wr::{
        self,
        Data,
        Masked,
        Op, //
    }, //
};

/// The attributes of a QP that its send WQEs depend on.
#[derive(Clone, Copy)]
pub(crate) struct SendConfig {
    pub(crate) qp_type: QpType,
    pub(crate) sq_sig_type: SigType,
}

fn remote_memory(remote: &wr::Remote) -> RemoteMemory {
    RemoteMemory {
        remote_addr: remote.remote_addr,
        rkey: remote.rkey,
    }
}

fn masked_operand(operand: &Masked) -> MaskedOperand {
    MaskedOperand {
        value: operand.value,
        mask: operand.mask,
    }
}

/// Adds `imm_data` to `wqe`, if there is any.
#[inline]
fn with_optional_imm(wqe: SendWqeBuilder, imm_data: Option<u32>) -> SendWqeBuilder {
    match imm_data {
        Some(imm_data) => wqe.with_imm(imm_data),
        None => wqe,
    }
}

/// Starts the WQE for the operation `op`.
fn start_wqe<M: FastRegMr>(op: &Op<'_, M>) -> Result<SendWqeBuilder> {
    Ok(match op {
        Op::Send { imm_data } => with_optional_imm(SendWqeBuilder::send(), *imm_data),
        Op::SendWithInv { invalidate_rkey } => SendWqeBuilder::send_with_inv(*invalidate_rkey),
        Op::RdmaWrite { remote, imm_data } => {
            with_optional_imm(SendWqeBuilder::rdma_write(remote_memory(remote)), *imm_data)
        }
        Op::RdmaRead { remote } => SendWqeBuilder::rdma_read(remote_memory(remote)),
        Op::AtomicCmpAndSwp {
            remote,
            compare,
            swap,
        } => SendWqeBuilder::compare_swap(remote_memory(remote), *compare, *swap),
        Op::AtomicFetchAndAdd { remote, add } => {
            SendWqeBuilder::fetch_add(remote_memory(remote), *add)
        }
        Op::MaskedAtomicCmpAndSwp {
            remote,
            compare,
            swap,
        } => SendWqeBuilder::masked_compare_swap(
            remote_memory(remote),
            masked_operand(compare),
            masked_operand(swap),
        ),
        Op::MaskedAtomicFetchAndAdd { remote, add } => {
            SendWqeBuilder::masked_fetch_add(remote_memory(remote), masked_operand(add))
        }
        Op::LocalInv { invalidate_rkey } => SendWqeBuilder::local_inv(*invalidate_rkey),
        Op::RegMr(reg_wr) => {
            // `key::VARIANT` is the low byte of the MR's key, which a client may change at each
            // registration.
            let request = encode_reg_mr(reg_wr, SUPPORTED_ACCESS, key::VARIANT)?;
            SendWqeBuilder::reg_mr(&request)
        }
        _ => return Err(EINVAL),
    })
}

impl SendConfig {
    /// Returns whether `wr` gets a work completion even if it succeeds.
    pub(super) fn is_signaled<M>(&self, wr: &wr::SendWr<'_, AddressVector, M>) -> bool {
        wr.signaled || self.sq_sig_type == SigType::AllWr
    }

    /// Checks `wr`, and writes its WQE at the head of `ring`, which is the ring's next free entry.
    pub(super) fn write_wqe<M: FastRegMr>(
        &self,
        ring: &WorkRing,
        memory: &impl QueueMemory,
        wr: &wr::SendWr<'_, AddressVector, M>,
    ) -> Result {
        let mut wqe = start_wqe(&wr.op)?;
        if !wqe.opcode().is_supported_on(self.qp_type) {
            return Err(EINVAL);
        }
        if self.qp_type.is_datagram() {
            let dest = wr.destination.as_ref().ok_or(EINVAL)?;
            wqe.set_ud_addr(*dest.ah, dest.remote_qpn, dest.remote_qkey)
                .map_err(|InvalidWr| EINVAL)?;
        }
        let written = match wr.data {
            Data::SgList(sg_list) => wqe.set_sg_list(ring, memory, sg_list.iter().map(encode_sge)),
            Data::Inline(inline) => wqe.set_inline_data(ring, memory, inline.slices()),
        };
        written.map_err(|InvalidWr| EINVAL)?;
        if self.is_signaled(wr) {
            wqe.add_flags(SendWqe::SIGNALED);
        }
        if wr.fence {
            wqe.add_flags(SendWqe::FENCE);
        }
        if wr.solicited {
            wqe.add_flags(SendWqe::SOLICITED);
        }
        wqe.finish(ring, memory);
        Ok(())
    }
}
