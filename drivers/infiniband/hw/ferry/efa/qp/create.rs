// SPDX-License-Identifier: GPL-2.0

//! Creates a QP on an EFA, for a process or for a kernel client.
//!
//! The receive queue's ring is in system RAM, which the driver allocates. The send queue's ring
//! and both doorbells are in the device's BARs, at offsets that the device chooses. A process maps
//! both rings and both doorbells, and the driver maps them for a kernel client.
//!
//! EFA calls the send queue's ring a low-latency queue (LLQ), and each ring of a CQ a *sub-CQ*. A
//! user access region (UAR) is the pages of doorbells that belong to one process, or to all kernel
//! clients.
//!
//! A `Handle<D, M>` owns an object in the device, the admin command `D` that destroys the object,
//! and the memory `M` that the object uses.

use crate::{
    efa::{
        data::{
            self,
            KernelQp,
            RecvQueue,
            SendConfig,
            SendQueue, //
        },
        Efa, //
    },
    hw::{
        bars::DOORBELL_SIZE,
        features::MAX_DEPTH,
        handle::{
            Create,
            Created,
            Handle, //
        },
        hardware::{
            ObjectId,
            ParentIds, //
        },
        ring::{
            self,
            Dma, //
        }, //
    },
    verbs::{
        qp_handle::QpHandle,
        uar::KernelUarRef, //
    }, //
};
use ferry_abi::{
    admin::{
        caps,
        AqEntry,
        CqId,
        CreateQp,
        CreateQpResp,
        DeallocPd,
        DeallocUar,
        DestroyCq,
        DestroyQp,
        ModifyQp,
        QpState,
        QpType,
        QueueAttrDesc1, //
    },
    io::{
        self,
        QueueType,
        RxDesc,
        TxWqe, //
    },
    user::{
        self,
        CreateQpCmd, //
    },
    Split64, //
};
use kernel::{
    prelude::*,
    sync::Arc, //
};
use rdma::{
    qp::{
        Cap,
        Init,
        Type, //
    },
    support::SharedPages,
    User, //
};

/// The memory of a receive queue's ring.
pub(super) enum RecvRing {
    /// This is `None` if the process's QP only sends.
    User(Option<Arc<SharedPages>>),
    Kernel(Arc<Dma>),
}

impl RecvRing {
    fn dma_address(&self) -> u64 {
        match self {
            Self::User(None) => 0,
            Self::User(Some(pages)) => pages.dma_address(),
            Self::Kernel(memory) => memory.dma_address(),
        }
    }
}

/// The parts of a new [`Qp`](super::Qp), in the order in which they must be dropped.
pub(super) struct QpParts<'a> {
    /// This and `kernel_uar` are `None` for a process's QP.
    pub(super) kernel: Option<KBox<KernelQp<'a>>>,
    pub(super) handle: QpHandle<'a, RecvRing>,
    pub(super) kernel_uar: Option<KBox<KernelUarRef<'a>>>,
    pub(super) qp_type: QpType,
}

impl Create for CreateQp {
    type Destroy = DestroyQp;

    fn destroy_command(&self, reply: &CreateQpResp) -> DestroyQp {
        DestroyQp {
            qp_handle: reply.qp_handle,
        }
    }

    /// Lists the objects that must outlive this one, each named by the command that destroys it.
    fn parents(&self) -> ParentIds {
        let send_cq = CqId(self.send_cq_idx as u16);
        let recv_cq = CqId(self.recv_cq_idx as u16);
        ObjectId::list([
            ObjectId::of(&DeallocPd { pd: self.pd }),
            ObjectId::of(&DeallocUar { uar: self.uar }),
            ObjectId::of(&DestroyCq { cq_idx: send_cq }),
            ObjectId::of(&DestroyCq { cq_idx: recv_cq }),
        ])
    }
}

/// Returns the command that moves a running QP to the error state. `destroy` only supplies the QP's
/// number.
fn to_error_command(destroy: &DestroyQp) -> AqEntry {
    let command = ModifyQp {
        modify_mask: ModifyQp::QP_STATE | ModifyQp::CUR_QP_STATE,
        qp_handle: destroy.qp_handle,
        qp_state: QpState::Error as u32,
        cur_qp_state: QpState::Rts as u32,
        ..Default::default()
    };
    AqEntry::new(&command, AqEntry::NO_FLAGS)
}

/// An option that a process can ask for when it creates a QP.
struct QpFlag {
    /// The bit in the provider's request.
    user_bit: u16,
    /// The capability that the device needs for the option.
    device_cap: u32,
    /// The bit in the admin command.
    command_bit: u8,
}

const QP_FLAGS: [QpFlag; 2] = [
    QpFlag {
        user_bit: CreateQpCmd::WITH_UNSOLICITED_WRITE_RECV,
        device_cap: caps::UNSOLICITED_WRITE_RECV,
        command_bit: CreateQp::UNSOLICITED_WRITE_RECV,
    },
    QpFlag {
        user_bit: CreateQpCmd::WITH_SQ_64_BIT_REQ_ID,
        device_cap: caps::SQ_64_BIT_REQ_ID,
        command_bit: CreateQp::SQ_64_BIT_REQ_ID,
    },
];

/// Translates a provider's `user_flags`, and returns the value for `CreateQp::flags`. An
/// unsupported flag gives `EOPNOTSUPP`.
fn command_flags(efa: &Efa<'_>, user_flags: u16) -> Result<u8> {
    let mut untranslated = user_flags;
    let mut flags = 0;
    for flag in QP_FLAGS {
        if user_flags & flag.user_bit != 0 && efa.features.has(flag.device_cap) {
            untranslated &= !flag.user_bit;
            flags |= flag.command_bit;
        }
    }
    if untranslated != 0 {
        return Err(EOPNOTSUPP);
    }
    Ok(flags)
}

/// Fails with `EINVAL` if a QP's sizes exceed the device's `limits` or `max_inline_data`.
fn check_cap(
    cap: &Cap,
    sq_ring_size: u32,
    max_inline_data: u32,
    limits: &QueueAttrDesc1,
) -> Result {
    let fits = cap.max_send_wr <= limits.max_sq_depth
        && cap.max_recv_wr <= limits.max_rq_depth
        && cap.max_send_sge <= limits.max_wr_send_sges.into()
        && cap.max_recv_sge <= limits.max_wr_recv_sges.into()
        && cap.max_inline_data <= max_inline_data
        && sq_ring_size <= limits.max_llq_size;
    if !fits {
        return Err(EINVAL);
    }
    Ok(())
}

/// Fills in the rest of `command` from `init` and `recv_ring`, runs it, and sets `init.qp_num`.
fn create_in_device<'a>(
    efa: &Efa<'a>,
    init: &mut Init<'_, Efa<'a>>,
    mut command: CreateQp,
    recv_ring: RecvRing,
) -> Result<Created<'a, CreateQp, RecvRing>> {
    command.pd = init.pd.id()?;
    command.send_cq_idx = init.send_cq.id()?.0.into();
    command.recv_cq_idx = init.recv_cq.id()?.0.into();
    command.send_queue_depth = init.cap.max_send_wr;
    command.recv_queue_depth = init.cap.max_recv_wr;
    command.rq_base_addr = Split64::new(recv_ring.dma_address());

    let (handle, reply) = Handle::create(&efa.hardware, &command, recv_ring)?;
    let num_sub_cqs = efa.features.queues.sub_cqs_per_cq;
    if reply.send_sub_cq_idx >= num_sub_cqs || reply.recv_sub_cq_idx >= num_sub_cqs {
        return Err(efa.hardware.reject_reply("sub-CQ"));
    }
    init.qp_num = reply.qp_num.0.into();
    Ok((handle, reply))
}

/// Creates a process's QP, and tells the provider where to map its rings and doorbells.
pub(super) fn for_user<'a>(
    efa: &Efa<'a>,
    init: &mut Init<'_, Efa<'a>>,
    user: &mut User<'_, Efa<'a>>,
) -> Result<QpParts<'a>> {
    let request: CreateQpCmd = user.udata().request(CreateQpCmd::MIN_SIZE)?;
    let flags = command_flags(efa, request.flags)?;
    if request.comp_mask != 0 {
        return Err(EOPNOTSUPP);
    }
    if request.reserved != [0; 5] {
        return Err(EINVAL);
    }
    let limits = &efa.features.queues;
    let max_inline_data = efa.features.more_queues.inline_buf_size_ex.into();
    check_cap(&init.cap, request.sq_ring_size, max_inline_data, limits)?;
    let qp_type = match init.qp_type {
        Type::Ud => QpType::Ud,
        Type::Driver if request.driver_qp_type == CreateQpCmd::DRIVER_TYPE_SRD => QpType::Srd,
        _ => return Err(EOPNOTSUPP),
    };

    let rq_pages = if request.rq_ring_size > 0 {
        let pages = SharedPages::new(efa.hardware.pci.as_ref(), request.rq_ring_size as usize)?;
        Some(Arc::new(pages, GFP_KERNEL)?)
    } else {
        None
    };
    // An empty ring is refused here. Mapping it would fail below, and the log would blame the
    // device for a bad offset.
    if request.sq_ring_size == 0 {
        return Err(EINVAL);
    }
    let command = CreateQp {
        qp_type: qp_type as u8,
        flags,
        send_queue_ring_size: request.sq_ring_size,
        recv_queue_ring_size: request.rq_ring_size,
        uar: user.context().uar(),
        sl: request.sl,
        ..Default::default()
    };
    let (handle, reply) = create_in_device(efa, init, command, RecvRing::User(rq_pages.clone()))?;

    // `share` lets the process `mmap()` a part of a BAR, and returns the offset to pass for that.
    let doorbells = &efa.doorbells;
    let sq_doorbell = doorbells.share(user, reply.sq_db_offset, DOORBELL_SIZE)?;
    let sq_ring = efa.specific.send_queues.share(
        user,
        reply.llq_descriptors_offset,
        request.sq_ring_size as usize,
    )?;
    let mut response = user::CreateQpResp {
        sq_db_mmap_key: sq_doorbell.key,
        sq_db_offset: sq_doorbell.offset,
        llq_desc_mmap_key: sq_ring.key,
        llq_desc_offset: sq_ring.offset,
        send_sub_cq_idx: reply.send_sub_cq_idx,
        recv_sub_cq_idx: reply.recv_sub_cq_idx,
        ..Default::default()
    };
    if let Some(rq_pages) = rq_pages {
        let rq_doorbell = doorbells.share(user, reply.rq_db_offset, DOORBELL_SIZE)?;
        response.rq_db_mmap_key = rq_doorbell.key;
        response.rq_db_offset = rq_doorbell.offset;
        response.rq_mmap_size = rq_pages.size() as u64;
        response.rq_mmap_key = user.mmap_entry_insert(rq_pages)?;
    }
    user.udata().respond(&response)?;
    Ok(QpParts {
        kernel: None,
        handle: QpHandle::for_user(handle),
        kernel_uar: None,
        qp_type,
    })
}

/// Returns the depth of the smallest ring that has room for `entries`.
fn ring_depth(entries: u32) -> Result<u32> {
    if entries > MAX_DEPTH {
        return Err(EINVAL);
    }
    Ok(entries.next_power_of_two())
}

/// The sizes of a kernel client's QP. For a process, the provider works these out.
struct KernelSizes {
    cap: Cap,
    /// The number of entries in the receive queue's ring, each of which holds one SGE.
    rq_depth: u32,
    sq_ring_size: u32,
    rq_ring_size: u32,
}

impl KernelSizes {
    /// Rounds the `requested` sizes up to whole rings, and checks them against the `limits`.
    fn new(requested: &Cap, limits: &QueueAttrDesc1) -> Result<Self> {
        let sq_depth = ring_depth(requested.max_send_wr.max(limits.min_sq_depth.into()))?;
        // A receive without SGEs also takes an entry, so each WR needs room for at least one.
        let max_recv_sge = requested.max_recv_sge.max(1);
        let rq_entries = requested.max_recv_wr.max(1).checked_mul(max_recv_sge);
        let rq_depth = ring_depth(rq_entries.ok_or(EINVAL)?)?;
        let cap = Cap {
            max_send_wr: sq_depth,
            max_recv_wr: rq_depth / max_recv_sge,
            max_recv_sge,
            ..*requested
        };
        let sq_ring_size = sq_depth * size_of::<TxWqe>() as u32;
        check_cap(&cap, sq_ring_size, limits.inline_buf_size, limits)?;
        // The device's limits may be higher than a `TxWqe` has room for.
        if cap.max_send_sge as usize > io::TX_DESC_NUM_BUFS
            || cap.max_inline_data as usize > io::TX_DESC_INLINE_MAX_SIZE
        {
            return Err(EINVAL);
        }
        Ok(Self {
            cap,
            rq_depth,
            sq_ring_size,
            rq_ring_size: rq_depth * size_of::<RxDesc>() as u32,
        })
    }
}

/// Creates a kernel client's QP, and attaches its queues to their CQs.
pub(super) fn for_kernel<'a>(efa: &Efa<'a>, init: &mut Init<'_, Efa<'a>>) -> Result<QpParts<'a>> {
    let qp_type = match init.qp_type {
        Type::Ud => QpType::Ud,
        Type::Srd => QpType::Srd,
        _ => return Err(EOPNOTSUPP),
    };
    let send_cq = init.send_cq.kernel().ok_or(EINVAL)?;
    let recv_cq = init.recv_cq.kernel().ok_or(EINVAL)?;
    let limits = &efa.features.queues;
    let sizes = KernelSizes::new(&init.cap, limits)?;
    init.cap = sizes.cap;

    let (uar_ref, uar) = efa.kernel_uar()?;
    let uar_ref = KBox::new(uar_ref, GFP_KERNEL)?;
    let rq_ring = ring::allocate(efa.hardware.pci.as_ref(), sizes.rq_ring_size as usize)?;
    let rq_ring = Arc::new(rq_ring, GFP_KERNEL)?;
    let command = CreateQp {
        qp_type: qp_type as u8,
        send_queue_ring_size: sizes.sq_ring_size,
        recv_queue_ring_size: sizes.rq_ring_size,
        uar,
        ..Default::default()
    };
    let (handle, reply) = create_in_device(efa, init, command, RecvRing::Kernel(rq_ring.clone()))?;

    let device_caps = efa.features.device.device_caps;
    let config = SendConfig::new(qp_type, &sizes.cap, init.sq_sig_type, limits, device_caps);
    let send_queues = &efa.specific.send_queues;
    let sq_ring = send_queues.map(reply.llq_descriptors_offset, sizes.sq_ring_size as usize)?;
    let sq_doorbell = efa.doorbells.map(reply.sq_db_offset, DOORBELL_SIZE)?;
    let sq = SendQueue::new(config, sq_ring, sq_doorbell)?;
    let rq_doorbell = efa.doorbells.map(reply.rq_db_offset, DOORBELL_SIZE)?;
    let rq = RecvQueue::new(&sizes.cap, sizes.rq_depth, rq_ring, rq_doorbell)?;

    let attach = |cq, queue_type, sub_cq: u16, queue| {
        let key = (reply.qp_num, queue_type);
        match data::attach(cq, key, sub_cq.into(), queue, init.qp_ref.clone()) {
            // The device has given this QP the number of another one.
            Err(EEXIST) => Err(efa.hardware.reject_reply("QP number")),
            result => result,
        }
    };
    let sq_attachment = attach(
        send_cq,
        QueueType::Send,
        reply.send_sub_cq_idx,
        sq.queue.clone(),
    )?;
    let rq_attachment = attach(
        recv_cq,
        QueueType::Recv,
        reply.recv_sub_cq_idx,
        rq.queue.clone(),
    )?;
    let kernel = KernelQp {
        sq,
        sq_attachment,
        rq,
        rq_attachment,
    };
    Ok(QpParts {
        kernel: Some(KBox::new(kernel, GFP_KERNEL)?),
        handle: QpHandle::for_kernel(handle, to_error_command),
        kernel_uar: Some(uar_ref),
        qp_type,
    })
}
