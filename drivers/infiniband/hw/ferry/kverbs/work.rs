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
            State::Err => (Self::Flushing, Self::Flushing),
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
    pub(crate) fn of_send<A, M>(request: &wr::SendWr<'_, A, M>) -> Self {
        let (opcode, length) = match (&request.op, request.data) {
            (Op::RdmaRead { .. }, Data::SgList(buffers)) => {
                (Opcode::RdmaRead, total_length(buffers))
            }
            (Op::RdmaRead { .. }, _) => (Opcode::RdmaRead, 0),
            (Op::RdmaWrite { .. }, _) => (Opcode::RdmaWrite, 0),
            (Op::AtomicCmpAndSwp { .. }, _) => (Opcode::CompSwap, u64::BITS / 8),
            (Op::AtomicFetchAndAdd { .. }, _) => (Opcode::FetchAdd, u64::BITS / 8),
            (Op::MaskedAtomicCmpAndSwp { .. }, _) => (Opcode::MaskedCompSwap, u64::BITS / 8),
            (Op::MaskedAtomicFetchAndAdd { .. }, _) => (Opcode::MaskedFetchAdd, u64::BITS / 8),
            (Op::RegMr(_), _) => (Opcode::RegMr, 0),
            (Op::LocalInv { .. }, _) => (Opcode::LocalInv, 0),
            _ => (Opcode::Send, 0),
        };
        Self {
            id: request.token,
            opcode,
            length,
        }
    }
}

/// A buffer, as descriptors have it.
pub(crate) fn sge(buffer: &wr::Sge) -> Sge {
    Sge {
        length: buffer.length,
        key: Key(buffer.lkey),
        addr: Split64::new(buffer.addr),
    }
}

/// A fast registration, on a device that allows `access` and lets `variant` of a key change.
pub(crate) fn registration<M: FastRegion>(
    request: &wr::RegWr<'_, M>,
    access: u8,
    variant: Field,
) -> Result<FastMrRegReq> {
    let same_region = (request.key ^ request.mr.key().0) & !variant.mask() == 0;
    if !same_region || !request.page_size.is_power_of_two() || request.npages == 0 {
        return Err(EINVAL);
    }
    let (pages, form) = match request.npages {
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
