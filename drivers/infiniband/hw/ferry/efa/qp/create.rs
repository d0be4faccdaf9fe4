// SPDX-License-Identifier: GPL-2.0

//! Makes a queue pair, for a process or for a kernel client.

use crate::{
    efa::data::{self, KernelQp, RecvQueue, SendQueue, SendRules},
    efa::Efa,
    hw::{
        bars::DOORBELL,
        features::MAX_DEPTH,
        handle::{Create, Handle},
        hardware::{Name, Names},
        ring::{self, Dma},
    },
    verbs::{qp_handle::QpHandle, uar::KernelUarLease}, //
};
use ferry_abi::{
    admin::{
        caps, CqId, CreateQp, DeallocPd, DeallocUar, DestroyCq, DestroyQp, ModifyQp, QpCreated,
        QpState, QueuesFeature, Submission, Transport,
    },
    io::{self, Queue, RecvDescriptor, SendDescriptor},
    user::{QpRequest, QpResponse},
    Split64, //
};
use kernel::{prelude::*, sync::Arc};
use rdma::{
    qp::{Capacity, Init, Type},
    support::SharedPages,
    User, //
};

pub(super) enum RecvRing {
    User(Option<Arc<SharedPages>>),
    Kernel(Arc<Dma>),
}

/// In the order in which they must be dropped.
pub(super) struct Parts<'a> {
    pub(super) kernel: Option<KBox<KernelQp<'a>>>,
    pub(super) handle: QpHandle<'a, RecvRing>,
    pub(super) client: Option<KBox<KernelUarLease<'a>>>,
    pub(super) transport: Transport,
}

impl Create for CreateQp {
    type Destroy = DestroyQp;

    fn undo(&self, reply: &QpCreated) -> DestroyQp {
        DestroyQp {
            handle: reply.handle,
        }
    }

    fn parents(&self) -> Names {
        let cq = |cq: u32| {
            Name::of(&DestroyCq {
                cq: CqId(cq as u16),
            })
        };
        Name::list([
            Name::of(&DeallocPd { pd: self.pd }),
            Name::of(&DeallocUar { uar: self.uar }),
            cq(self.send_cq),
            cq(self.recv_cq),
        ])
    }
}

fn to_error(&DestroyQp { handle }: &DestroyQp) -> Submission {
    let command = ModifyQp {
        mask: ModifyQp::STATE | ModifyQp::CURRENT_STATE,
        handle,
        state: QpState::Error as u32,
        current_state: QpState::Rts as u32,
        ..Default::default()
    };
    Submission::new(&command, 0)
}

/// A process's flags, each with the capability that it needs and its bit in the command.
const FLAGS: [(u16, u32, u8); 2] = [
    (
        QpRequest::UNSOLICITED_WRITES,
        caps::UNSOLICITED_WRITES,
        CreateQp::UNSOLICITED_WRITES,
    ),
    (QpRequest::WIDE_IDS, caps::WIDE_IDS, CreateQp::WIDE_IDS),
];

fn command_flags(efa: &Efa<'_>, mut wanted: u16) -> Result<u8> {
    let mut flags = 0;
    for (flag, cap, bit) in FLAGS {
        if wanted & flag != 0 && efa.features.has(cap) {
            (wanted, flags) = (wanted & !flag, flags | bit);
        }
    }
    (wanted == 0).then_some(flags).ok_or(EOPNOTSUPP)
}

fn check_capacity(
    capacity: &Capacity,
    sq_bytes: u32,
    max_inline: u32,
    limits: &QueuesFeature,
) -> Result {
    let fits = capacity.send_wr <= limits.max_sq_depth
        && capacity.recv_wr <= limits.max_rq_depth
        && capacity.send_sge <= limits.max_send_sge.into()
        && capacity.recv_sge <= limits.max_recv_sge.into()
        && capacity.inline <= max_inline
        && sq_bytes <= limits.max_sq_bytes;
    if fits {
        Ok(())
    } else {
        Err(EINVAL)
    }
}

/// Completes `command` from `init` and runs it.
fn create<'a>(
    efa: &Efa<'a>,
    init: &mut Init<'_, Efa<'a>>,
    command: CreateQp,
    ring: RecvRing,
) -> Result<(Handle<'a, DestroyQp, RecvRing>, QpCreated)> {
    let command = CreateQp {
        pd: init.pd.id()?,
        send_cq: init.send_cq.id()?.0.into(),
        recv_cq: init.recv_cq.id()?.0.into(),
        sq_depth: init.capacity.send_wr,
        rq_depth: init.capacity.recv_wr,
        rq_base: Split64::new(match &ring {
            RecvRing::User(pages) => pages.as_ref().map_or(0, |pages| pages.dma_address()),
            RecvRing::Kernel(memory) => memory.dma_address(),
        }),
        ..command
    };
    let (handle, reply) = Handle::create(&efa.hardware, &command, ring)?;
    if reply.send_sub_cq.max(reply.recv_sub_cq) >= efa.features.queues.sub_cqs {
        return Err(efa.hardware.reject_reply("sub-CQ"));
    }
    init.number = reply.qpn.0.into();
    Ok((handle, reply))
}

pub(super) fn for_user<'a>(
    efa: &Efa<'a>,
    init: &mut Init<'_, Efa<'a>>,
    user: &mut User<'_, Efa<'a>>,
) -> Result<Parts<'a>> {
    let request: QpRequest = user.udata().request(QpRequest::MINIMUM)?;
    let flags = command_flags(efa, request.flags)?;
    if request.comp_mask != 0 {
        return Err(EOPNOTSUPP);
    }
    if request.reserved != [0; 5] {
        return Err(EINVAL);
    }
    let max_inline = efa.features.more_queues.max_inline_wide.into();
    check_capacity(
        &init.capacity,
        request.sq_bytes,
        max_inline,
        &efa.features.queues,
    )?;
    let transport = match init.kind {
        Type::Ud => Transport::Ud,
        Type::Driver if request.transport == QpRequest::SRD => Transport::Srd,
        _ => return Err(EOPNOTSUPP),
    };

    let allocate = || {
        Ok::<_, Error>(Arc::new(
            SharedPages::new(efa.hardware.pci.as_ref(), request.rq_bytes as usize)?,
            GFP_KERNEL,
        )?)
    };
    let pages = (request.rq_bytes > 0).then(allocate).transpose()?;
    // An empty ring is the process's mistake, and must not be blamed on the device's offset.
    if request.sq_bytes == 0 {
        return Err(EINVAL);
    }
    let command = CreateQp {
        transport: transport as u8,
        flags,
        sq_bytes: request.sq_bytes,
        rq_bytes: request.rq_bytes,
        uar: user.context().uar(),
        service_level: request.service_level,
        ..Default::default()
    };
    let (handle, reply) = create(efa, init, command, RecvRing::User(pages.clone()))?;

    let doorbell = efa.doorbells.share(user, reply.sq_doorbell, DOORBELL)?;
    let descriptors =
        efa.specific
            .descriptors
            .share(user, reply.sq_offset, request.sq_bytes as usize)?;
    let mut response = QpResponse {
        sq_doorbell_key: doorbell.key,
        sq_doorbell_offset: doorbell.offset,
        sq_key: descriptors.key,
        sq_offset: descriptors.offset,
        send_sub_cq: reply.send_sub_cq,
        recv_sub_cq: reply.recv_sub_cq,
        ..Default::default()
    };
    if let Some(pages) = pages {
        let doorbell = efa.doorbells.share(user, reply.rq_doorbell, DOORBELL)?;
        (response.rq_doorbell_key, response.rq_doorbell_offset) = (doorbell.key, doorbell.offset);
        (response.rq_size, response.rq_key) = (pages.size() as u64, user.share(pages)?);
    }
    user.udata().respond(&response)?;
    Ok(Parts {
        kernel: None,
        handle: QpHandle::new(handle, None),
        client: None,
        transport,
    })
}

/// The smallest ring for `entries`.
fn depth_for(entries: Option<u32>) -> Result<u32> {
    entries
        .filter(|&entries| entries <= MAX_DEPTH)
        .map(u32::next_power_of_two)
        .ok_or(EINVAL)
}

pub(super) fn for_kernel<'a>(efa: &Efa<'a>, init: &mut Init<'_, Efa<'a>>) -> Result<Parts<'a>> {
    let transport = match init.kind {
        Type::Ud => Transport::Ud,
        Type::DriverDatagram => Transport::Srd,
        _ => return Err(EOPNOTSUPP),
    };
    let (send_cq, recv_cq) = init
        .send_cq
        .kernel()
        .zip(init.recv_cq.kernel())
        .ok_or(EINVAL)?;
    let (limits, wanted) = (&efa.features.queues, init.capacity);
    let sq_depth = depth_for(Some(wanted.send_wr.max(limits.min_sq_depth.into())))?;
    // A receive without buffers takes a descriptor too.
    let recv_sge = wanted.recv_sge.max(1);
    let rq_depth = depth_for(wanted.recv_wr.max(1).checked_mul(recv_sge))?;
    let capacity = Capacity {
        send_wr: sq_depth,
        recv_wr: rq_depth / recv_sge,
        recv_sge,
        ..wanted
    };
    let sq_bytes = sq_depth * size_of::<SendDescriptor>() as u32;
    check_capacity(&capacity, sq_bytes, limits.max_inline, limits)?;
    if capacity.send_sge as usize > io::SEND_SGES || capacity.inline as usize > io::INLINE_SIZE {
        return Err(EINVAL);
    }
    init.capacity = capacity;

    let (lease, uar) = efa.kernel_uar()?;
    let client = KBox::new(lease, GFP_KERNEL)?;
    let rq_bytes = rq_depth * size_of::<RecvDescriptor>() as u32;
    let memory = Arc::new(
        ring::allocate(efa.hardware.pci.as_ref(), rq_bytes as usize)?,
        GFP_KERNEL,
    )?;
    let command = CreateQp {
        transport: transport as u8,
        sq_bytes,
        rq_bytes,
        uar,
        ..Default::default()
    };
    let (handle, reply) = create(efa, init, command, RecvRing::Kernel(memory.clone()))?;

    let rules = SendRules::new(
        transport,
        &capacity,
        init.signal_all,
        limits,
        efa.features.device.caps,
    );
    let descriptors = efa
        .specific
        .descriptors
        .map(reply.sq_offset, sq_bytes as usize)?;
    let send = SendQueue::new(
        rules,
        descriptors,
        efa.doorbells.map(reply.sq_doorbell, DOORBELL)?,
    )?;
    let recv = RecvQueue::new(
        &capacity,
        rq_depth,
        memory,
        efa.doorbells.map(reply.rq_doorbell, DOORBELL)?,
    )?;
    let join = |cq, queue, ring: u16, work| {
        let joined = data::join(
            cq,
            (reply.qpn, queue),
            ring.into(),
            work,
            init.reference.clone(),
        );
        joined.map_err(|why| {
            if why == EEXIST {
                efa.hardware.reject_reply("QP number")
            } else {
                why
            }
        })
    };
    let send_member = join(send_cq, Queue::Send, reply.send_sub_cq, send.work.clone())?;
    let recv_member = join(recv_cq, Queue::Recv, reply.recv_sub_cq, recv.work.clone())?;
    let kernel = KBox::new(
        KernelQp::new((send, send_member), (recv, recv_member)),
        GFP_KERNEL,
    )?;
    Ok(Parts {
        kernel: Some(kernel),
        handle: QpHandle::new(handle, Some(to_error)),
        client: Some(client),
        transport,
    })
}
