// SPDX-License-Identifier: GPL-2.0

//! Checks a send request and writes its descriptor.

use crate::{
    kverbs::work::{registration, sge},
    roce::ACCESS,
    verbs::mr::FastRegion, //
};
use ferry_abi::{
    admin::Key,
    roce::{
        admin::{QpNumber, Transport},
        io::{Address, Datagram, MaskedAtomic, Operation, Remote, SendDescriptor},
        key,
        queue::{Memory, WorkRing}, //
    },
};
use kernel::prelude::*;
use rdma::wr::{self, Data, Masked, Op};

/// What a QP's send requests may be.
#[derive(Clone, Copy)]
pub(crate) struct SendRules {
    pub(crate) transport: Transport,
    pub(crate) signal_all: bool,
}

fn remote(peer: &wr::Remote, compare: u64, operand: u64) -> Remote {
    Remote {
        address: peer.address,
        key: Key(peer.key),
        compare,
        operand,
        ..Default::default()
    }
}

fn masked(peer: &wr::Remote, compare: Masked, operand: Masked) -> MaskedAtomic {
    MaskedAtomic {
        address: peer.address,
        compare: compare.value,
        operand: operand.value,
        compare_mask: compare.mask,
        operand_mask: operand.mask,
    }
}

impl SendRules {
    fn describe<M: FastRegion>(
        &self,
        request: &wr::Send<'_, Address, M>,
    ) -> Result<(Operation, SendDescriptor)> {
        let mut descriptor = SendDescriptor::default();
        let with =
            |immediate: &Option<u32>| immediate.map(|data| (SendDescriptor::IMMEDIATE, data));
        let (operation, peer, extra) = match &request.op {
            Op::Send(immediate) => (Operation::Send, None, with(immediate)),
            Op::SendInvalidate(key) if !self.transport.is_datagram() => (
                Operation::Send,
                None,
                Some((SendDescriptor::INVALIDATE, *key)),
            ),
            Op::Write(peer, immediate) => {
                (Operation::Write, Some(remote(peer, 0, 0)), with(immediate))
            }
            Op::Read(peer) => (Operation::Read, Some(remote(peer, 0, 0)), None),
            Op::CompareSwap(peer, compare, swap) => (
                Operation::CompareSwap,
                Some(remote(peer, *compare, *swap)),
                None,
            ),
            Op::FetchAdd(peer, addend) => {
                (Operation::FetchAdd, Some(remote(peer, 0, *addend)), None)
            }
            Op::MaskedCompareSwap(peer, compare, swap) => {
                descriptor.aim(&masked(peer, *compare, *swap));
                (Operation::MaskedCompareSwap, None, Some((0, peer.key)))
            }
            Op::MaskedFetchAdd(peer, addend) => {
                descriptor.aim(&masked(peer, Masked { value: 0, mask: 0 }, *addend));
                (Operation::MaskedFetchAdd, None, Some((0, peer.key)))
            }
            Op::Invalidate(key) => (Operation::Invalidate, None, Some((0, *key))),
            Op::Register(request) => {
                descriptor.aim(&registration(request, ACCESS, key::VARIANT)?);
                (Operation::Register, None, None)
            }
            _ => return Err(EINVAL),
        };
        if self.transport.is_datagram() {
            let to = request.destination.as_ref().ok_or(EINVAL)?;
            descriptor.aim(&Datagram {
                address: *to.ah,
                qp: QpNumber(to.qpn),
                qkey: to.qkey,
                reserved: 0,
            });
        } else if let Some(peer) = peer {
            descriptor.aim(&peer);
        }
        (descriptor.flags, descriptor.immediate) = extra.unwrap_or_default();
        descriptor.operation = operation as u8;
        operation
            .suits(self.transport)
            .then_some((operation, descriptor))
            .ok_or(EINVAL)
    }

    pub(crate) fn is_signaled<M>(&self, request: &wr::Send<'_, Address, M>) -> bool {
        request.signaled || self.signal_all
    }

    /// Writes `request` at the head of `ring`.
    pub(crate) fn write<M: FastRegion>(
        &self,
        ring: &WorkRing,
        memory: &impl Memory,
        request: &wr::Send<'_, Address, M>,
    ) -> Result {
        let (operation, mut descriptor) = self.describe(request)?;
        let count = match request.data {
            Data::Buffers(buffers) => ring.put_buffers(memory, buffers.iter().map(sge)),
            Data::Inline(inline) if operation.sends_data() => {
                ring.put_inline(memory, inline.pieces())
            }
            Data::Inline(_) => None,
        };
        descriptor.count = count.ok_or(EINVAL)?;
        for (set, flag) in [
            (self.is_signaled(request), SendDescriptor::SIGNALED),
            (request.fence, SendDescriptor::FENCE),
            (request.solicited, SendDescriptor::SOLICITED),
            (
                matches!(request.data, Data::Inline(_)),
                SendDescriptor::INLINE,
            ),
        ] {
            descriptor.flags |= if set { flag } else { 0 };
        }
        ring.put_send(memory, descriptor);
        Ok(())
    }
}
