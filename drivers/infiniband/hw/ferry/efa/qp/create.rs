// SPDX-License-Identifier: GPL-2.0

//! Makes a queue pair, for a process or for a kernel client.

use crate::{
    efa::data::{self, KernelQp, RecvQueue, SendQueue, SendRules},
    efa::Efa,
    hw::{
        bars::DOORBELL_SIZE,
        features::MAX_DEPTH,
        handle::{Create, Handle},
        hardware::{ObjectId, ParentIds},
        ring::{self, Dma},
    },
    verbs::{qp_handle::QpHandle, uar::KernelUarLease}, //
};
use ferry_abi::{
    admin::{
        caps, AqEntry, CqId, CreateQp, CreateQpResp, DeallocPd, DeallocUar, DestroyCq, DestroyQp,
        ModifyQp, QpState, QpType, QueueAttrDesc1,
    },
    io::{self, QueueType, RxDesc, TxWqe},
    user::{self, CreateQpCmd},
    Split64, //
};
use kernel::{prelude::*, sync::Arc};
use rdma::{
    qp::{Cap, Init, Type},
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
    pub(super) transport: QpType,
}

impl Create for CreateQp {
    type Destroy = DestroyQp;

    fn destroy_command(&self, reply: &CreateQpResp) -> DestroyQp {
        DestroyQp {
            qp_handle: reply.qp_handle,
        }
    }

    fn parents(&self) -> ParentIds {
        let cq = |cq: u32| {
            ObjectId::of(&DestroyCq {
                cq_idx: CqId(cq as u16),
            })
        };
        ObjectId::list([
            ObjectId::of(&DeallocPd { pd: self.pd }),
            ObjectId::of(&DeallocUar { uar: self.uar }),
            cq(self.send_cq_idx),
            cq(self.recv_cq_idx),
        ])
    }
}

fn to_error(&DestroyQp { qp_handle: handle }: &DestroyQp) -> AqEntry {
    let command = ModifyQp {
        modify_mask: ModifyQp::QP_STATE | ModifyQp::CUR_QP_STATE,
        qp_handle: handle,
        qp_state: QpState::Error as u32,
        cur_qp_state: QpState::Rts as u32,
        ..Default::default()
    };
    AqEntry::new(&command, 0)
}

/// A process's flags, each with the capability that it needs and its bit in the command.
const FLAGS: [(u16, u32, u8); 2] = [
    (
        CreateQpCmd::WITH_UNSOLICITED_WRITE_RECV,
        caps::UNSOLICITED_WRITE_RECV,
        CreateQp::UNSOLICITED_WRITE_RECV,
    ),
    (
        CreateQpCmd::WITH_SQ_64_BIT_REQ_ID,
        caps::SQ_64_BIT_REQ_ID,
        CreateQp::SQ_64_BIT_REQ_ID,
    ),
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
    capacity: &Cap,
    sq_bytes: u32,
    max_inline: u32,
    limits: &QueueAttrDesc1,
) -> Result {
    let fits = capacity.max_send_wr <= limits.max_sq_depth
        && capacity.max_recv_wr <= limits.max_rq_depth
        && capacity.max_send_sge <= limits.max_wr_send_sges.into()
        && capacity.max_recv_sge <= limits.max_wr_recv_sges.into()
        && capacity.max_inline_data <= max_inline
        && sq_bytes <= limits.max_llq_size;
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
) -> Result<(Handle<'a, DestroyQp, RecvRing>, CreateQpResp)> {
    let command = CreateQp {
        pd: init.pd.id()?,
        send_cq_idx: init.send_cq.id()?.0.into(),
        recv_cq_idx: init.recv_cq.id()?.0.into(),
        send_queue_depth: init.cap.max_send_wr,
        recv_queue_depth: init.cap.max_recv_wr,
        rq_base_addr: Split64::new(match &ring {
            RecvRing::User(pages) => pages.as_ref().map_or(0, |pages| pages.dma_address()),
            RecvRing::Kernel(memory) => memory.dma_address(),
        }),
        ..command
    };
    let (handle, reply) = Handle::create(&efa.hardware, &command, ring)?;
    if reply.send_sub_cq_idx.max(reply.recv_sub_cq_idx) >= efa.features.queues.sub_cqs_per_cq {
        return Err(efa.hardware.reject_reply("sub-CQ"));
    }
    init.qp_num = reply.qp_num.0.into();
    Ok((handle, reply))
}

pub(super) fn for_user<'a>(
    efa: &Efa<'a>,
    init: &mut Init<'_, Efa<'a>>,
    user: &mut User<'_, Efa<'a>>,
) -> Result<Parts<'a>> {
    let request: CreateQpCmd = user.udata().request(CreateQpCmd::MIN_SIZE)?;
    let flags = command_flags(efa, request.flags)?;
    if request.comp_mask != 0 {
        return Err(EOPNOTSUPP);
    }
    if request.reserved != [0; 5] {
        return Err(EINVAL);
    }
    let max_inline = efa.features.more_queues.inline_buf_size_ex.into();
    check_capacity(
        &init.cap,
        request.sq_ring_size,
        max_inline,
        &efa.features.queues,
    )?;
    let transport = match init.qp_type {
        Type::Ud => QpType::Ud,
        Type::Driver if request.driver_qp_type == CreateQpCmd::DRIVER_TYPE_SRD => QpType::Srd,
        _ => return Err(EOPNOTSUPP),
    };

    let allocate = || {
        Ok::<_, Error>(Arc::new(
            SharedPages::new(efa.hardware.pci.as_ref(), request.rq_ring_size as usize)?,
            GFP_KERNEL,
        )?)
    };
    let pages = (request.rq_ring_size > 0).then(allocate).transpose()?;
    // An empty ring is the process's mistake, and must not be blamed on the device's offset.
    if request.sq_ring_size == 0 {
        return Err(EINVAL);
    }
    let command = CreateQp {
        qp_type: transport as u8,
        flags,
        send_queue_ring_size: request.sq_ring_size,
        recv_queue_ring_size: request.rq_ring_size,
        uar: user.context().uar(),
        sl: request.sl,
        ..Default::default()
    };
    let (handle, reply) = create(efa, init, command, RecvRing::User(pages.clone()))?;

    let doorbell = efa
        .doorbells
        .share(user, reply.sq_db_offset, DOORBELL_SIZE)?;
    let descriptors = efa.specific.descriptors.share(
        user,
        reply.llq_descriptors_offset,
        request.sq_ring_size as usize,
    )?;
    let mut response = user::CreateQpResp {
        sq_db_mmap_key: doorbell.key,
        sq_db_offset: doorbell.offset,
        llq_desc_mmap_key: descriptors.key,
        llq_desc_offset: descriptors.offset,
        send_sub_cq_idx: reply.send_sub_cq_idx,
        recv_sub_cq_idx: reply.recv_sub_cq_idx,
        ..Default::default()
    };
    if let Some(pages) = pages {
        let doorbell = efa
            .doorbells
            .share(user, reply.rq_db_offset, DOORBELL_SIZE)?;
        (response.rq_db_mmap_key, response.rq_db_offset) = (doorbell.key, doorbell.offset);
        (response.rq_mmap_size, response.rq_mmap_key) =
            (pages.size() as u64, user.mmap_entry_insert(pages)?);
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
    let transport = match init.qp_type {
        Type::Ud => QpType::Ud,
        Type::Srd => QpType::Srd,
        _ => return Err(EOPNOTSUPP),
    };
    let (send_cq, recv_cq) = init
        .send_cq
        .kernel()
        .zip(init.recv_cq.kernel())
        .ok_or(EINVAL)?;
    let (limits, wanted) = (&efa.features.queues, init.cap);
    let sq_depth = depth_for(Some(wanted.max_send_wr.max(limits.min_sq_depth.into())))?;
    // A receive without buffers takes a descriptor too.
    let recv_sge = wanted.max_recv_sge.max(1);
    let rq_depth = depth_for(wanted.max_recv_wr.max(1).checked_mul(recv_sge))?;
    let capacity = Cap {
        max_send_wr: sq_depth,
        max_recv_wr: rq_depth / recv_sge,
        max_recv_sge: recv_sge,
        ..wanted
    };
    let sq_bytes = sq_depth * size_of::<TxWqe>() as u32;
    check_capacity(&capacity, sq_bytes, limits.inline_buf_size, limits)?;
    if capacity.max_send_sge as usize > io::TX_DESC_NUM_BUFS
        || capacity.max_inline_data as usize > io::TX_DESC_INLINE_MAX_SIZE
    {
        return Err(EINVAL);
    }
    init.cap = capacity;

    let (lease, uar) = efa.kernel_uar()?;
    let client = KBox::new(lease, GFP_KERNEL)?;
    let rq_bytes = rq_depth * size_of::<RxDesc>() as u32;
    let memory = Arc::new(
        ring::allocate(efa.hardware.pci.as_ref(), rq_bytes as usize)?,
        GFP_KERNEL,
    )?;
    let command = CreateQp {
        qp_type: transport as u8,
        send_queue_ring_size: sq_bytes,
        recv_queue_ring_size: rq_bytes,
        uar,
        ..Default::default()
    };
    let (handle, reply) = create(efa, init, command, RecvRing::Kernel(memory.clone()))?;

    let rules = SendRules::new(
        transport,
        &capacity,
        init.sq_sig_type == rdma::qp::SigType::AllWr,
        limits,
        efa.features.device.device_caps,
    );
    let descriptors = efa
        .specific
        .descriptors
        .map(reply.llq_descriptors_offset, sq_bytes as usize)?;
    let send = SendQueue::new(
        rules,
        descriptors,
        efa.doorbells.map(reply.sq_db_offset, DOORBELL_SIZE)?,
    )?;
    let recv = RecvQueue::new(
        &capacity,
        rq_depth,
        memory,
        efa.doorbells.map(reply.rq_db_offset, DOORBELL_SIZE)?,
    )?;
    let join = |cq, queue, ring: u16, work| {
        let joined = data::join(
            cq,
            (reply.qp_num, queue),
            ring.into(),
            work,
            init.qp_ref.clone(),
        );
        joined.map_err(|why| {
            if why == EEXIST {
                efa.hardware.reject_reply("QP number")
            } else {
                why
            }
        })
    };
    let send_member = join(
        send_cq,
        QueueType::Send,
        reply.send_sub_cq_idx,
        send.work.clone(),
    )?;
    let recv_member = join(
        recv_cq,
        QueueType::Recv,
        reply.recv_sub_cq_idx,
        recv.work.clone(),
    )?;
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
