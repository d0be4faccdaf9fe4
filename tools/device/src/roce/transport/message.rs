// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A request message, without its payload: what one WR asks of the peer.

use ferry_abi::roce::io::{RdmaSegment, WqeOpcode};

/// The number of bytes that an atomic operation works on.
pub(crate) const ATOMIC_SIZE: u32 = 8;

/// The contents of a request's extended transport headers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Message {
    pub(crate) opcode: WqeOpcode,
    /// The number of bytes that the message moves. No packet carries the length of a send, so for a
    /// send a responder must not rely on this field.
    pub(crate) length: u32,
    /// The flags of a [`SendWqe`](ferry_abi::roce::io::SendWqe).
    pub(crate) flags: u8,
    /// The immediate data, or the rkey that a send invalidates.
    pub(crate) imm_data: u32,
    /// The remote address, the rkey and the operands.
    pub(crate) remote: RdmaSegment,
    pub(crate) masks: AtomicMasks,
}

/// The masks of a masked atomic operation.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct AtomicMasks {
    /// The bits that a compare-and-swap compares.
    pub(crate) compare: u64,
    /// The bits that a compare-and-swap replaces, or out of which an addition does not carry.
    pub(crate) operand: u64,
}

impl Message {
    pub(crate) fn has_flag(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    /// Returns whether the message needs a response of its own, and not just an ACK. RDMA reads,
    /// atomic operations, atomic writes and flushes do, and they count against `max_rd_atomic`.
    pub(super) fn is_rd_atomic(&self) -> bool {
        !self.opcode.sends_data()
    }

    /// Returns the value that an atomic operation or an atomic write stores over `original`.
    pub(crate) fn apply_atomic(&self, original: u64) -> u64 {
        let compare = self.remote.compare;
        let operand = self.remote.operand;
        let mask = self.masks.operand;
        match self.opcode {
            WqeOpcode::FetchAdd => original.wrapping_add(operand),
            WqeOpcode::CompareSwap if original == compare => operand,
            WqeOpcode::CompareSwap => original,
            WqeOpcode::MaskedFetchAdd => {
                // Nothing carries out of a bit that is clear in both terms. So clear the masked
                // bits for the addition, and add them afterwards with an XOR, which has no carry.
                let sum = (original & !mask).wrapping_add(operand & !mask);
                sum ^ ((original ^ operand) & mask)
            }
            WqeOpcode::MaskedCompareSwap => {
                let is_equal = (original ^ compare) & self.masks.compare == 0;
                if is_equal {
                    (original & !mask) | (operand & mask)
                } else {
                    original
                }
            }
            // An atomic write.
            _ => operand,
        }
    }
}
