// SPDX-License-Identifier: GPL-2.0

//! Checks a send request and turns it into a descriptor.

use crate::mr::access_bits;
use ferry_abi::{
    admin::{caps, AhId, Key, Qpn, QueuesFeature, Transport},
    io::{self, Operation, Registration, SendDescriptor, Sge},
    Split64, //
};
use kernel::prelude::*;
use rdma::{
    qp::Capacity,
    wr::{self, Data, Op, Remote}, //
};

/// A region that descriptors can fill. The functions fail for any other.
pub(crate) trait FastRegion {
    fn key(&self) -> Key;
    fn first_page(&self) -> Result<u64>;
    fn list_address(&self) -> Result<u64>;
}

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
    device_caps: u32,
}

fn sge(length: u32, key: u32, address: u64) -> Sge {
    Sge {
        length,
        key: Key(key),
        address: Split64::new(address),
    }
}

fn local(buffer: &wr::Sge) -> Sge {
    sge(buffer.length, buffer.key, buffer.address)
}

impl SendRules {
    pub(crate) fn new(
        transport: Transport,
        capacity: &Capacity,
        signal_all: bool,
        limits: &QueuesFeature,
        device_caps: u32,
    ) -> Self {
        let depth = capacity.send_wr;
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
            buffers: (capacity.send_sge as usize).min(io::SEND_SGES),
            inline: (capacity.inline as usize).min(io::INLINE_SIZE),
            signal_all,
            caps: if transport == Transport::Srd {
                device_caps
            } else {
                0
            },
            device_caps,
        }
    }

    /// The descriptor for `request`, without its id and phase.
    pub(crate) fn encode<A: AsRef<AhId>, M: FastRegion>(
        &self,
        request: &wr::Send<'_, A, M>,
    ) -> Result<SendDescriptor> {
        // Requests end in any order, so a later completion would say nothing of an unsignaled
        // one, and no request can wait for another.
        if !(request.signaled || self.signal_all) || request.fence {
            return Err(EINVAL);
        }
        let (mut descriptor, immediate) = match &request.op {
            Op::Register(registration) => return self.register(registration),
            Op::Invalidate(key) => return Ok(with_body(Operation::Invalidate, 0, &Key(*key))),
            Op::Send(immediate) => (self.send(request.data)?, *immediate),
            Op::Read(remote) if self.caps & caps::RDMA_READ != 0 => {
                (rdma(Operation::Read, remote, request.data)?, None)
            }
            Op::Write(remote, immediate) if self.caps & caps::RDMA_WRITE != 0 => {
                (rdma(Operation::Write, remote, request.data)?, *immediate)
            }
            _ => return Err(EINVAL),
        };
        let destination = request.destination.as_ref().ok_or(EINVAL)?;
        descriptor.ah = *destination.ah.as_ref();
        descriptor.qpn = Qpn(destination.qpn.try_into()?);
        descriptor.qkey = destination.qkey;
        if let Some(immediate) = immediate {
            descriptor.control |= SendDescriptor::IMMEDIATE;
            descriptor.immediate = immediate;
        }
        Ok(descriptor)
    }

    fn send(&self, data: Data<'_>) -> Result<SendDescriptor> {
        match data {
            Data::Inline(inline) => {
                let mut descriptor = SendDescriptor::new(Operation::Send);
                descriptor.count = inline.copy_to(&mut descriptor.body[..self.inline])? as u16;
                descriptor.control |= SendDescriptor::INLINE;
                Ok(descriptor)
            }
            Data::Buffers(buffers) if buffers.len() <= self.buffers => {
                let list: [Sge; io::SEND_SGES] =
                    core::array::from_fn(|index| buffers.get(index).map(local).unwrap_or_default());
                Ok(with_body(Operation::Send, buffers.len() as u16, &list))
            }
            Data::Buffers(_) => Err(EINVAL),
        }
    }

    fn register<M: FastRegion>(&self, request: &wr::Registration<'_, M>) -> Result<SendDescriptor> {
        // Only the generation may change. The low byte, which other devices let a client choose,
        // is part of the region's number here.
        let same_region =
            request.key & !Key::GENERATION.mask() == request.mr.key().0 & !Key::GENERATION.mask();
        if !same_region || !request.page_size.is_power_of_two() || request.pages == 0 {
            return Err(EINVAL);
        }
        let (pages, form) = match request.pages {
            1 => (request.mr.first_page()?, 0),
            _ => (request.mr.list_address()?, Registration::DIRECT),
        };
        let body = Registration {
            key: Key(request.key),
            access: access_bits(request.access, self.device_caps)?,
            flags: Registration::PAGE_SHIFT.put(request.page_size.trailing_zeros()) as u8 | form,
            reserved: 0,
            iova: Split64::new(request.iova),
            length: Split64::new(request.length),
            pages: Split64::new(pages),
        };
        Ok(with_body(Operation::Register, 0, &body))
    }
}

fn with_body<B: IntoBytes + zerocopy::Immutable>(
    operation: Operation,
    count: u16,
    body: &B,
) -> SendDescriptor {
    const { assert!(size_of::<B>() <= io::INLINE_SIZE) };
    let mut descriptor = SendDescriptor {
        count,
        ..SendDescriptor::new(operation)
    };
    descriptor.body[..size_of::<B>()].copy_from_slice(body.as_bytes());
    descriptor
}

fn rdma(operation: Operation, remote: &Remote, data: Data<'_>) -> Result<SendDescriptor> {
    let buffer = match data {
        Data::Buffers([]) => Sge::default(),
        Data::Buffers([buffer]) => local(buffer),
        _ => return Err(EINVAL),
    };
    Ok(with_body(
        operation,
        1,
        &[sge(buffer.length, remote.key, remote.address), buffer],
    ))
}
