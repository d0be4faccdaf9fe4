// SPDX-License-Identifier: GPL-2.0

//! What the kernel's data paths of both devices know of a queue and its requests.

use crate::verbs::mr::{access_bits, FastRegion};
use ferry_abi::{
    admin::Key,
    io::{FastMrRegReq, Sge},
    Field,
    Split64, //
};
use kernel::prelude::*;
use rdma::{
    qp::State,
    support::IoMapping,
    wc::Opcode,
    wr::{self, Data, Op}, //
};

/// A register that announces work.
pub(crate) trait Doorbell {
    /// Writes it, after all earlier writes to memory.
    fn ring(&self, value: u32);
}

impl Doorbell for IoMapping<'_> {
    fn ring(&self, value: u32) {
        // A doorbell's mapping was made with this size and checked for its alignment.
        let _ = self.write32(0, value);
    }
}

/// What a queue does with a post.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Mode {
    /// Refuses it. Entering this mode forgets all requests.
    Reset,
    /// Refuses it.
    Closed,
    /// Gives it to the device.
    Open,
    /// Keeps it, to be flushed after the earlier ones. The device is done with those.
    Flushing,
}

impl Mode {
    /// Those of the send queue and the receive queue, once the device has confirmed `state`.
    pub(crate) fn pair_for(state: State) -> (Self, Self) {
        match state {
            State::Reset => (Self::Reset, Self::Reset),
            State::Init | State::Rtr | State::Sqe => (Self::Closed, Self::Open),
            State::Rts | State::Sqd => (Self::Open, Self::Open),
            State::Error => (Self::Flushing, Self::Flushing),
        }
    }
}

/// What a completion needs to know of its request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Request {
    pub(crate) id: u64,
    pub(crate) opcode: Opcode,
    /// The size of a receive's buffers, or of what a read or an atomic operation brings back.
    pub(crate) length: u32,
}

pub(crate) fn total_length(buffers: &[wr::Sge]) -> u32 {
    buffers
        .iter()
        .fold(0, |sum: u32, buffer| sum.saturating_add(buffer.length))
}

impl Request {
    pub(crate) fn of_send<A, M>(request: &wr::Send<'_, A, M>) -> Self {
        let (opcode, length) = match (&request.op, request.data) {
            (Op::Read(_), Data::Buffers(buffers)) => (Opcode::Read, total_length(buffers)),
            (Op::Read(_), _) => (Opcode::Read, 0),
            (Op::Write(..), _) => (Opcode::Write, 0),
            (Op::CompareSwap(..), _) => (Opcode::CompareSwap, u64::BITS / 8),
            (Op::FetchAdd(..), _) => (Opcode::FetchAdd, u64::BITS / 8),
            (Op::MaskedCompareSwap(..), _) => (Opcode::MaskedCompareSwap, u64::BITS / 8),
            (Op::MaskedFetchAdd(..), _) => (Opcode::MaskedFetchAdd, u64::BITS / 8),
            (Op::Register(_), _) => (Opcode::Register, 0),
            (Op::Invalidate(_), _) => (Opcode::Invalidate, 0),
            _ => (Opcode::Send, 0),
        };
        Self {
            id: request.id,
            opcode,
            length,
        }
    }
}

/// A buffer, as descriptors have it.
pub(crate) fn sge(buffer: &wr::Sge) -> Sge {
    Sge {
        length: buffer.length,
        key: Key(buffer.key),
        addr: Split64::new(buffer.address),
    }
}

/// A fast registration, on a device that allows `access` and lets `variant` of a key change.
pub(crate) fn registration<M: FastRegion>(
    request: &wr::Registration<'_, M>,
    access: u8,
    variant: Field,
) -> Result<FastMrRegReq> {
    let same_region = (request.key ^ request.mr.key().0) & !variant.mask() == 0;
    if !same_region || !request.page_size.is_power_of_two() || request.pages == 0 {
        return Err(EINVAL);
    }
    let (pages, form) = match request.pages {
        1 => (request.mr.first_page()?, 0),
        _ => (request.mr.list_address()?, FastMrRegReq::DIRECT_PBL),
    };
    Ok(FastMrRegReq {
        lkey: Key(request.key),
        permissions: access_bits(request.access, access)?,
        flags: FastMrRegReq::PHYS_PAGE_SIZE_SHIFT.put(request.page_size.trailing_zeros()) as u8
            | form,
        reserved: 0,
        iova: Split64::new(request.iova),
        mr_length: Split64::new(request.length),
        pbl: Split64::new(pages),
    })
}
