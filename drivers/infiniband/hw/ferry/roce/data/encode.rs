// SPDX-License-Identifier: GPL-2.0

//! Translates a kernel client's send WR into calls of the WQE builder that `libferry` also uses.

use crate::{
    kverbs::work::{registration, sge},
    roce::ACCESS,
    verbs::mr::FastRegion, //
};
use ferry_abi::roce::{
    io::{AddressVector, QpType, SendWqe},
    key,
    queue::{QueueMemory, WorkRing},
    wqe::{InvalidWr, MaskedOperand, RemoteMemory, SendWqeBuilder}, //
};
use kernel::prelude::*;
use rdma::wr::{self, Data, Masked, Op};

/// What a QP's send requests may be.
#[derive(Clone, Copy)]
pub(crate) struct SendRules {
    pub(crate) transport: QpType,
    pub(crate) signal_all: bool,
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

/// Starts the WQE for the operation `op`.
fn start_wqe<M: FastRegion>(op: &Op<'_, M>) -> Result<SendWqeBuilder> {
    Ok(match op {
        Op::Send { imm_data: None } => SendWqeBuilder::send(),
        Op::Send {
            imm_data: Some(imm_data),
        } => SendWqeBuilder::send().with_imm(*imm_data),
        Op::SendWithInv {
            invalidate_rkey: rkey,
        } => SendWqeBuilder::send_with_inv(*rkey),
        Op::RdmaWrite {
            remote,
            imm_data: None,
        } => SendWqeBuilder::rdma_write(remote_memory(remote)),
        Op::RdmaWrite {
            remote,
            imm_data: Some(imm_data),
        } => SendWqeBuilder::rdma_write(remote_memory(remote)).with_imm(*imm_data),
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
        Op::LocalInv {
            invalidate_rkey: rkey,
        } => SendWqeBuilder::local_inv(*rkey),
        Op::RegMr(wr) => SendWqeBuilder::reg_mr(&registration(wr, ACCESS, key::VARIANT)?),
        _ => return Err(EINVAL),
    })
}

impl SendRules {
    pub(crate) fn is_signaled<M>(&self, wr: &wr::SendWr<'_, AddressVector, M>) -> bool {
        wr.signaled || self.signal_all
    }

    /// Writes the WQE for `wr` at the head of `ring`.
    pub(crate) fn write<M: FastRegion>(
        &self,
        ring: &WorkRing,
        memory: &impl QueueMemory,
        wr: &wr::SendWr<'_, AddressVector, M>,
    ) -> Result {
        let mut wqe = start_wqe(&wr.op)?;
        if !wqe.opcode().is_supported_on(self.transport) {
            return Err(EINVAL);
        }
        if self.transport.is_datagram() {
            let destination = wr.destination.as_ref().ok_or(EINVAL)?;
            wqe.set_ud_addr(
                *destination.ah,
                destination.remote_qpn,
                destination.remote_qkey,
            )
            .map_err(|InvalidWr| EINVAL)?;
        }
        let written = match wr.data {
            Data::SgList(sg_list) => wqe.set_sg_list(ring, memory, sg_list.iter().map(sge)),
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
