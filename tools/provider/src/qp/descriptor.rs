// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Builds send descriptors, for `ibv_post_send` and for `ibv_wr_*` alike.

use crate::{
    ah::Ah,
    bindings as c,
    error::{EINVAL, Result, ensure},
    memory::Words,
    mw,
    object::Object,
};
use ferry_abi::{
    Split64,
    admin::{Key, QpState},
    roce::{
        access,
        admin::{QpNumber, QpType, SrqNumber},
        io::{
            BindMwSegment, DatagramSegment, MAX_INLINE_DATA, RdmaSegment, SendWqe, Sge, WqeOpcode,
        },
        queue::WorkRing,
    },
};
use std::{ptr, slice};

const WINDOW_ACCESS: [(u32, u8); 5] = [
    (c::IBV_ACCESS_REMOTE_READ, access::REMOTE_READ),
    (c::IBV_ACCESS_REMOTE_WRITE, access::REMOTE_WRITE),
    (c::IBV_ACCESS_REMOTE_ATOMIC, access::REMOTE_ATOMIC),
    (c::IBV_ACCESS_FLUSH_GLOBAL, access::FLUSH_GLOBAL),
    (c::IBV_ACCESS_FLUSH_PERSISTENT, access::FLUSH_PERSISTENT),
];
const PLACEMENTS: [(u32, u8); 2] = [
    (c::IBV_FLUSH_GLOBAL, access::FLUSH_GLOBAL),
    (c::IBV_FLUSH_PERSISTENT, access::FLUSH_PERSISTENT),
];
const SEND_FLAGS: [(u32, u8); 3] = [
    (c::IBV_SEND_FENCE, SendWqe::FENCE),
    (c::IBV_SEND_SIGNALED, SendWqe::SIGNALED),
    (c::IBV_SEND_SOLICITED, SendWqe::SOLICITED),
];

/// The device's bits for those of verbs.
fn translate(bits: u32, table: &[(u32, u8)]) -> u8 {
    table
        .iter()
        .filter(|(theirs, _)| bits & theirs != 0)
        .fold(0, |all, (_, ours)| all | ours)
}

/// Whether sends can be posted. In an error state the device flushes them.
#[inline]
pub(super) fn takes_sends(state: Option<QpState>) -> bool {
    matches!(
        state,
        Some(QpState::Rts | QpState::Sqd | QpState::Sqe | QpState::Error)
    )
}

/// What a QP allows and adds, worked out when it is made.
pub(super) struct Rules {
    pub(super) transport: QpType,
    /// A bit for each operation that suits.
    operations: u32,
    /// The descriptor's flags for each combination of [`SEND_FLAGS`].
    flags: [u8; 1 << SEND_FLAGS.len()],
}

impl Rules {
    pub(super) fn new(transport: QpType, signal_all: bool) -> Self {
        let suitable = WqeOpcode::ALL
            .iter()
            .filter(|operation| operation.is_supported_on(transport));
        let always = if signal_all { SendWqe::SIGNALED } else { 0 };
        Self {
            transport,
            operations: suitable.fold(0, |all, &operation| all | (1 << operation as u32)),
            flags: std::array::from_fn(|flags| always | translate(flags as u32, &SEND_FLAGS)),
        }
    }

    /// Checks a request's operation, and gives it the flags that `send_flags` asks for.
    #[inline(always)]
    pub(super) fn admit(&self, request: &mut Request, send_flags: u32) -> Result {
        ensure(
            self.operations & (1 << request.operation as u32) != 0,
            EINVAL,
        )?;
        request.descriptor.flags |= self
            .flags
            .get(send_flags as usize % self.flags.len())
            .ok_or(EINVAL)?;
        Ok(())
    }
}

/// A send descriptor in the making.
#[derive(Clone, Copy)]
pub(super) struct Request {
    operation: WqeOpcode,
    descriptor: SendWqe,
}

impl Request {
    #[inline(always)]
    pub(super) fn new(operation: WqeOpcode) -> Self {
        let descriptor = SendWqe {
            opcode: operation as u8,
            ..Default::default()
        };
        Self {
            operation,
            descriptor,
        }
    }

    #[inline(always)]
    fn remote(operation: WqeOpcode, key: u32, address: u64, rest: RdmaSegment) -> Self {
        let mut request = Self::new(operation);
        request.descriptor.set_segment(&RdmaSegment {
            remote_addr: address,
            rkey: Key(key),
            ..rest
        });
        request
    }

    #[inline(always)]
    pub(super) fn rdma(operation: WqeOpcode, key: u32, address: u64) -> Self {
        Self::remote(operation, key, address, RdmaSegment::default())
    }

    #[inline(always)]
    pub(super) fn compare_swap(key: u32, address: u64, compare: u64, operand: u64) -> Self {
        let rest = RdmaSegment {
            compare,
            operand,
            ..Default::default()
        };
        Self::remote(WqeOpcode::CompareSwap, key, address, rest)
    }

    /// An atomic operation that has one operand.
    #[inline(always)]
    pub(super) fn atomic(operation: WqeOpcode, key: u32, address: u64, operand: u64) -> Self {
        Self::remote(
            operation,
            key,
            address,
            RdmaSegment {
                operand,
                ..Default::default()
            },
        )
    }

    pub(super) fn flush(
        key: u32,
        address: u64,
        length: u64,
        kinds: u32,
        level: u32,
    ) -> Result<Self> {
        let known = c::IBV_FLUSH_GLOBAL | c::IBV_FLUSH_PERSISTENT;
        ensure(
            kinds != 0 && kinds & !known == 0 && level <= c::IBV_FLUSH_MR,
            EINVAL,
        )?;
        let rest = RdmaSegment {
            operand: length,
            placement_type: translate(kinds, &PLACEMENTS).into(),
            whole_mr: (level == c::IBV_FLUSH_MR).into(),
            ..Default::default()
        };
        Ok(Self::remote(WqeOpcode::Flush, key, address, rest))
    }

    #[inline(always)]
    pub(super) fn invalidate(key: u32) -> Self {
        let mut request = Self::new(WqeOpcode::LocalInv);
        request.descriptor.imm_data = key;
        request
    }

    #[inline(always)]
    pub(super) fn send_and_invalidate(key: u32) -> Self {
        let mut request = Self::new(WqeOpcode::Send);
        request.descriptor.imm_data = key;
        request.descriptor.flags = SendWqe::WITH_INV;
        request
    }

    /// # Safety
    ///
    /// `mw` and `info.mr` are null or alive.
    #[inline(always)]
    pub(super) unsafe fn bind(
        mw: *mut c::ibv_mw,
        key: u32,
        info: &c::ibv_mw_bind_info,
    ) -> Result<Self> {
        // SAFETY: By the caller's promise.
        let (mw, mr) = unsafe { (mw.as_ref().ok_or(EINVAL)?, info.mr.as_ref()) };
        ensure(mr.is_some() || info.length == 0, EINVAL)?;
        let mut request = Self::new(WqeOpcode::BindMw);
        request.descriptor.set_segment(&BindMwSegment {
            mw_rkey: Key(mw::with_variant(mw.rkey, key)),
            mr_lkey: Key(mr.map_or(0, |mr| mr.lkey)),
            addr: Split64::new(info.addr),
            length: Split64::new(info.length),
            access: translate(info.mw_access_flags, &WINDOW_ACCESS),
            mw_type: mw.type_ as u8,
            zero_based: (info.mw_access_flags & c::IBV_ACCESS_ZERO_BASED != 0).into(),
            reserved: Default::default(),
        });
        Ok(request)
    }

    /// Adds immediate data, which verbs give in network order.
    #[inline(always)]
    pub(super) fn with_immediate(mut self, data: u32) -> Self {
        self.descriptor.imm_data = u32::from_be(data);
        self.descriptor.flags |= SendWqe::WITH_IMM;
        self
    }

    #[inline(always)]
    fn is_local(&self) -> bool {
        matches!(self.operation, WqeOpcode::LocalInv | WqeOpcode::BindMw)
    }

    /// Whether the operation has any use for buffers.
    #[inline(always)]
    pub(super) fn has_data(&self) -> bool {
        !self.is_local() && !matches!(self.operation, WqeOpcode::AtomicWrite | WqeOpcode::Flush)
    }

    /// Names the peer's queue, on an XRC QP.
    #[inline(always)]
    pub(super) fn set_srq(&mut self, srq: u32) {
        if !self.is_local() {
            let remote: RdmaSegment = zerocopy::transmute!(self.descriptor.segment);
            self.descriptor.set_segment(&RdmaSegment {
                remote_srqn: SrqNumber(srq),
                ..remote
            });
        }
    }

    /// Addresses a datagram.
    ///
    /// # Safety
    ///
    /// `ah` is null, or alive and this provider's.
    #[inline(always)]
    pub(super) unsafe fn set_destination(
        &mut self,
        ah: *mut c::ibv_ah,
        qp: u32,
        qkey: u32,
    ) -> Result {
        ensure(
            !ah.is_null() && self.descriptor.flags & SendWqe::WITH_INV == 0,
            EINVAL,
        )?;
        // SAFETY: By the caller's promise.
        let address = unsafe { Ah::from_verbs(ah) }.address();
        self.descriptor.set_segment(&DatagramSegment {
            av: address,
            remote_qpn: QpNumber(qp),
            remote_qkey: qkey,
            reserved: 0,
        });
        Ok(())
    }

    /// Writes the buffers, at the head of `ring`.
    #[inline(always)]
    pub(super) fn put_buffers(
        &mut self,
        ring: &WorkRing,
        words: Words,
        buffers: impl ExactSizeIterator<Item = Sge>,
    ) -> Result {
        self.descriptor.count = ring.write_sg_list(&words, buffers).ok_or(EINVAL)?;
        self.descriptor.flags &= !SendWqe::INLINE;
        Ok(())
    }

    /// Copies the message itself there instead, from pieces given by address and length.
    ///
    /// # Safety
    ///
    /// The pieces are valid for reading.
    #[inline(always)]
    pub(super) unsafe fn put_inline(
        &mut self,
        ring: &WorkRing,
        words: Words,
        pieces: impl Iterator<Item = (usize, usize)>,
    ) -> Result {
        ensure(self.operation.sends_data(), EINVAL)?;
        let pieces = pieces
            .filter(|&(_, length)| length > 0)
            .map(|(address, length)| {
                let length = length.min(MAX_INLINE_DATA + 1);
                // SAFETY: By the caller's promise.
                unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(address), length) }
            });
        self.descriptor.count = ring.write_inline_data(&words, pieces).ok_or(EINVAL)?;
        self.descriptor.flags |= SendWqe::INLINE;
        Ok(())
    }

    /// Writes the descriptor, and moves the head on.
    #[inline(always)]
    pub(super) fn put(self, ring: &mut WorkRing, words: Words) {
        ring.write_send_wqe(&words, self.descriptor);
        ring.advance();
    }
}
