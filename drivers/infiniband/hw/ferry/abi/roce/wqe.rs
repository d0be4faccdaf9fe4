// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Encodes a send WR as a WQE of the RoCE device.
//!
//! The driver translates a kernel client's `struct ib_send_wr` into calls of [`SendWqeBuilder`],
//! and the libibverbs provider `libferry` does the same for `ibv_post_send()` and `ibv_wr_*()`.
//! Everything here is inlined, so that the WQE is put together in the CPU's registers.

use super::{
    io::{
        AddressVector, BindMwSegment, DatagramSegment, FastMrRegReq, MaskedAtomicSegment, QpNumber,
        RdmaSegment, SendWqe, Sge, SrqNumber, WqeOpcode,
    },
    queue::{QueueMemory, WorkRing},
};
use crate::admin::Key;
use zerocopy::{Immutable, IntoBytes};

/// The WR cannot be encoded. Verbs report this as `EINVAL`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InvalidWr;

/// The remote memory that an RDMA or atomic operation acts on.
#[derive(Clone, Copy, Debug)]
pub struct RemoteMemory {
    /// The address within the peer's MR or MW.
    pub remote_addr: u64,
    /// The rkey of that MR or MW.
    pub rkey: u32,
}

impl RemoteMemory {
    /// Returns the part of a WQE that names this memory, with no operands set.
    #[inline(always)]
    fn segment(self) -> RdmaSegment {
        RdmaSegment {
            remote_addr: self.remote_addr,
            rkey: Key(self.rkey),
            ..RdmaSegment::default()
        }
    }
}

/// An operand of a masked atomic operation, and its mask.
#[derive(Clone, Copy, Debug, Default)]
pub struct MaskedOperand {
    /// The value to compare with, to swap in or to add.
    pub value: u64,
    /// The bits to compare or to swap, or the bits out of which an addition does not carry.
    pub mask: u64,
}

/// The remote memory that an `IBV_WR_FLUSH` covers: the counterpart of
/// `enum ibv_selectivity_level`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlushSelectivity {
    /// The given range.
    Range,
    /// The whole MR.
    Mr,
}

/// A send WQE that is being built.
///
/// Start with the constructor for the operation, add flags, a destination and data as needed, and
/// end with [`finish`](Self::finish). The data goes straight to the ring's next entry, its *head*,
/// so that entry must be free, and the head must not move in between. The builder does not know the
/// QP's type, so the caller must check [`WqeOpcode::is_supported_on`].
#[derive(Clone, Copy, Debug)]
pub struct SendWqeBuilder {
    opcode: WqeOpcode,
    wqe: SendWqe,
}

impl SendWqeBuilder {
    #[inline(always)]
    fn new(opcode: WqeOpcode) -> Self {
        let wqe = SendWqe {
            opcode: opcode as u8,
            ..SendWqe::default()
        };
        Self { opcode, wqe }
    }

    /// Starts a WQE with `segment` in the part whose layout depends on `opcode`.
    #[inline(always)]
    fn with_segment<T: IntoBytes + Immutable>(opcode: WqeOpcode, segment: &T) -> Self {
        let mut builder = Self::new(opcode);
        builder.wqe.set_segment(segment);
        builder
    }

    /// Starts a send.
    #[inline(always)]
    pub fn send() -> Self {
        Self::new(WqeOpcode::Send)
    }

    /// Starts a send that makes the receiver invalidate `invalidate_rkey`.
    #[inline(always)]
    pub fn send_with_inv(invalidate_rkey: u32) -> Self {
        let mut builder = Self::send();
        builder.wqe.imm_data = invalidate_rkey;
        builder.wqe.flags = SendWqe::WITH_INV;
        builder
    }

    /// Starts an RDMA write.
    #[inline(always)]
    pub fn rdma_write(remote: RemoteMemory) -> Self {
        Self::with_segment(WqeOpcode::RdmaWrite, &remote.segment())
    }

    /// Starts an RDMA read.
    #[inline(always)]
    pub fn rdma_read(remote: RemoteMemory) -> Self {
        Self::with_segment(WqeOpcode::RdmaRead, &remote.segment())
    }

    /// Starts an atomic compare-and-swap.
    #[inline(always)]
    pub fn compare_swap(remote: RemoteMemory, compare: u64, swap: u64) -> Self {
        let segment = RdmaSegment {
            compare,
            operand: swap,
            ..remote.segment()
        };
        Self::with_segment(WqeOpcode::CompareSwap, &segment)
    }

    /// Starts an atomic fetch-and-add.
    #[inline(always)]
    pub fn fetch_add(remote: RemoteMemory, add: u64) -> Self {
        let segment = RdmaSegment {
            operand: add,
            ..remote.segment()
        };
        Self::with_segment(WqeOpcode::FetchAdd, &segment)
    }

    /// Starts an atomic write of the 8 bytes of `value`.
    #[inline(always)]
    pub fn atomic_write(remote: RemoteMemory, value: u64) -> Self {
        let segment = RdmaSegment {
            operand: value,
            ..remote.segment()
        };
        Self::with_segment(WqeOpcode::AtomicWrite, &segment)
    }

    #[inline(always)]
    fn masked_atomic(
        opcode: WqeOpcode,
        remote: RemoteMemory,
        compare: MaskedOperand,
        operand: MaskedOperand,
    ) -> Self {
        let segment = MaskedAtomicSegment {
            remote_addr: remote.remote_addr,
            compare: compare.value,
            operand: operand.value,
            compare_mask: compare.mask,
            operand_mask: operand.mask,
        };
        let mut builder = Self::with_segment(opcode, &segment);
        // The masks leave no room for the rkey in the segment.
        builder.wqe.imm_data = remote.rkey;
        builder
    }

    /// Starts a masked atomic compare-and-swap.
    #[inline(always)]
    pub fn masked_compare_swap(
        remote: RemoteMemory,
        compare: MaskedOperand,
        swap: MaskedOperand,
    ) -> Self {
        Self::masked_atomic(WqeOpcode::MaskedCompareSwap, remote, compare, swap)
    }

    /// Starts a masked atomic fetch-and-add.
    #[inline(always)]
    pub fn masked_fetch_add(remote: RemoteMemory, add: MaskedOperand) -> Self {
        let no_compare = MaskedOperand::default();
        Self::masked_atomic(WqeOpcode::MaskedFetchAdd, remote, no_compare, add)
    }

    /// Starts a flush of `length` bytes of remote memory. `placement_type` holds the `FLUSH_` bits
    /// of [`access`](super::access).
    #[inline(always)]
    pub fn flush(
        remote: RemoteMemory,
        length: u64,
        placement_type: u8,
        selectivity: FlushSelectivity,
    ) -> Self {
        let segment = RdmaSegment {
            operand: length,
            placement_type: placement_type.into(),
            whole_mr: (selectivity == FlushSelectivity::Mr).into(),
            ..remote.segment()
        };
        Self::with_segment(WqeOpcode::Flush, &segment)
    }

    /// Starts a fast registration of an MR.
    #[inline(always)]
    pub fn reg_mr(registration: &FastMrRegReq) -> Self {
        Self::with_segment(WqeOpcode::RegMr, registration)
    }

    /// Starts a bind of a memory window.
    #[inline(always)]
    pub fn bind_mw(bind: &BindMwSegment) -> Self {
        Self::with_segment(WqeOpcode::BindMw, bind)
    }

    /// Starts an invalidation of the local MR or memory window that has `invalidate_rkey`.
    #[inline(always)]
    pub fn local_inv(invalidate_rkey: u32) -> Self {
        let mut builder = Self::new(WqeOpcode::LocalInv);
        builder.wqe.imm_data = invalidate_rkey;
        builder
    }

    /// Adds immediate data, in the CPU's byte order, to a send or an RDMA write.
    #[inline(always)]
    pub fn with_imm(mut self, imm_data: u32) -> Self {
        self.wqe.imm_data = imm_data;
        self.wqe.flags |= SendWqe::WITH_IMM;
        self
    }

    /// Returns the WQE's operation.
    #[inline(always)]
    pub fn opcode(&self) -> WqeOpcode {
        self.opcode
    }

    /// Returns whether the operation acts on this device alone, and sends nothing to the peer.
    #[inline(always)]
    fn is_local(&self) -> bool {
        matches!(
            self.opcode,
            WqeOpcode::RegMr | WqeOpcode::LocalInv | WqeOpcode::BindMw
        )
    }

    /// Returns whether the operation reads or writes local buffers.
    #[inline(always)]
    pub fn has_data(&self) -> bool {
        !self.is_local() && !matches!(self.opcode, WqeOpcode::AtomicWrite | WqeOpcode::Flush)
    }

    /// Adds any of [`SendWqe::SIGNALED`], [`SendWqe::FENCE`] and [`SendWqe::SOLICITED`].
    #[inline(always)]
    pub fn add_flags(&mut self, flags: u8) {
        self.wqe.flags |= flags;
    }

    /// Sets the peer's SRQ, on an XRC QP. This does nothing to a local operation.
    #[inline(always)]
    pub fn set_remote_srqn(&mut self, remote_srqn: u32) {
        if self.is_local() {
            return;
        }
        let mut segment: RdmaSegment = zerocopy::transmute!(self.wqe.segment);
        segment.remote_srqn = SrqNumber(remote_srqn);
        self.wqe.set_segment(&segment);
    }

    /// Sets the destination, on a datagram QP. Fails for a send with invalidate, which datagrams
    /// cannot carry.
    #[inline(always)]
    pub fn set_ud_addr(
        &mut self,
        av: AddressVector,
        remote_qpn: u32,
        remote_qkey: u32,
    ) -> Result<(), InvalidWr> {
        if self.wqe.flags & SendWqe::WITH_INV != 0 {
            return Err(InvalidWr);
        }
        self.wqe.set_segment(&DatagramSegment {
            av,
            remote_qpn: QpNumber(remote_qpn),
            remote_qkey,
            reserved: 0,
        });
        Ok(())
    }

    /// Writes the WQE's SGEs to `ring`, in place of any earlier data. Fails if they do not fit.
    #[inline(always)]
    pub fn set_sg_list(
        &mut self,
        ring: &WorkRing,
        memory: &impl QueueMemory,
        sg_list: impl ExactSizeIterator<Item = Sge>,
    ) -> Result<(), InvalidWr> {
        // `count` holds the number of SGEs or, with `INLINE`, the number of inline bytes.
        self.wqe.count = ring.write_sg_list(memory, sg_list).ok_or(InvalidWr)?;
        self.wqe.flags &= !SendWqe::INLINE;
        Ok(())
    }

    /// Copies `buffers` to `ring` as the WQE's inline data, in place of any earlier data. Fails if
    /// they do not fit, or if the operation sends no data.
    #[inline(always)]
    pub fn set_inline_data<'a>(
        &mut self,
        ring: &WorkRing,
        memory: &impl QueueMemory,
        buffers: impl Iterator<Item = &'a [u8]>,
    ) -> Result<(), InvalidWr> {
        if !self.opcode.sends_data() {
            return Err(InvalidWr);
        }
        self.wqe.count = ring.write_inline_data(memory, buffers).ok_or(InvalidWr)?;
        self.wqe.flags |= SendWqe::INLINE;
        Ok(())
    }

    /// Writes the fixed part of the WQE to `ring`. The caller then advances the ring's head.
    #[inline(always)]
    pub fn finish(self, ring: &WorkRing, memory: &impl QueueMemory) {
        ring.write_send_wqe(memory, self.wqe);
    }
}
