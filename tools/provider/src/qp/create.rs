// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The verbs that create a QP, and the one that opens an existing XRC target QP.

use super::{
    AttachedSrq, Qp, SendQueue, batch,
    send_wqe::SendRules,
    work_queue::{QpResources, WorkQueue},
};
use crate::{
    bindings as c,
    command::UverbsBuffer,
    context::{Context, ensure_within},
    cq::{Cq, CqAttachment, WorkQueueRef},
    error::{EINVAL, EOPNOTSUPP, Result, ensure, return_pointer, to_result},
    object::{HeapBox, UseRef},
    pd::{Pd, ResourceType},
    queue_pages::QueuePages,
    srq::Srq,
    xrcd,
};
use ferry_abi::roce::{
    io::QpType,
    queue::{RingLayout, WorkRing},
    user::CreateQpCmd,
};
use std::{ffi::c_int, mem::offset_of, ptr};

/// The fields of `struct ibv_qp_init_attr_ex` that the kernel is told of.
const KERNEL_COMP_MASK: u32 = c::IBV_QP_INIT_ATTR_PD | c::IBV_QP_INIT_ATTR_XRCD;
const SUPPORTED_COMP_MASK: u32 =
    KERNEL_COMP_MASK | c::IBV_QP_INIT_ATTR_CREATE_FLAGS | c::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;

/// Where a new QP gets its receive WRs from, and where they complete.
#[derive(Clone, Copy)]
enum Receives<'a> {
    /// An XRC initiator QP only sends.
    None,
    OwnQueue {
        cq: &'a Cq,
    },
    Srq {
        cq: &'a Cq,
        srq: &'a Srq,
    },
}

fn device_qp_type(qp_type: c::ibv_qp_type) -> Result<QpType> {
    match qp_type {
        c::IBV_QPT_RC => Ok(QpType::Rc),
        c::IBV_QPT_UC => Ok(QpType::Uc),
        c::IBV_QPT_UD => Ok(QpType::Ud),
        c::IBV_QPT_XRC_SEND => Ok(QpType::XrcInitiator),
        c::IBV_QPT_XRC_RECV => Ok(QpType::XrcTarget),
        c::IBV_QPT_RAW_PACKET | c::IBV_QPT_DRIVER => Err(EOPNOTSUPP),
        _ => Err(EINVAL),
    }
}

/// Fails with `EINVAL` if `cap` exceeds the device's limits.
fn check_cap(context: &Context, cap: &c::ibv_qp_cap) -> Result {
    let device = &context.device;
    ensure_within(cap.max_send_wr, device.attr.max_qp_wr)?;
    ensure_within(cap.max_recv_wr, device.attr.max_qp_wr)?;
    ensure_within(cap.max_send_sge, device.attr.max_sge)?;
    ensure_within(cap.max_recv_sge, device.attr.max_sge)?;
    ensure(cap.max_inline_data <= device.max_inline_data, EINVAL)
}

/// Checks the receive CQ and the SRQ in `attr`.
///
/// # Safety
///
/// `context` must belong to this provider. Unless `qp_type` is that of an XRC initiator, the
/// receive CQ and the SRQ in `attr` must be null, or live for `'a`.
unsafe fn receives_of<'a>(
    context: *mut c::ibv_context,
    attr: &c::ibv_qp_init_attr_ex,
    qp_type: QpType,
) -> Result<Receives<'a>> {
    if qp_type == QpType::XrcInitiator {
        return Ok(Receives::None);
    }
    // SAFETY: `context` belongs to this provider, and the receive CQ is null or live.
    let cq = unsafe { Cq::in_context(context, attr.recv_cq) }?;
    if attr.srq.is_null() {
        return Ok(Receives::OwnQueue { cq });
    }
    // SAFETY: `context` belongs to this provider. The SRQ is not null, so it is live.
    let srq = unsafe { Srq::basic_in_context(context, attr.srq) }?;
    Ok(Receives::Srq { cq, srq })
}

/// Allocates a QP with its work queues, and returns it with the driver's part of the command that
/// creates it. The fields of `attr` that do not apply to the QP are cleared.
///
/// # Safety
///
/// `ibv_context` must be an open context of this provider, and each object in `attr` that applies
/// to the QP must be null or live.
unsafe fn allocate_queues(
    ibv_context: *mut c::ibv_context,
    attr: &mut c::ibv_qp_init_attr_ex,
    qp_type: QpType,
) -> Result<(Qp, CreateQpCmd)> {
    ensure(attr.comp_mask & c::IBV_QP_INIT_ATTR_PD != 0, EINVAL)?;
    // SAFETY: `ibv_context` is an open context of this provider.
    let context = unsafe { Context::from_verbs(ibv_context) };
    // SAFETY: The context belongs to this provider, and the PD is null or live.
    let pd = unsafe { Pd::in_context(ibv_context, attr.pd) }?;
    // SAFETY: The context belongs to this provider, and the send CQ is null or live.
    let send_cq = unsafe { Cq::in_context(ibv_context, attr.send_cq) }?;
    // SAFETY: The context belongs to this provider, and the objects that apply are null or live.
    let receives = unsafe { receives_of(ibv_context, attr, qp_type) }?;

    if matches!(receives, Receives::None) {
        attr.srq = ptr::null_mut();
    }
    let has_rq = matches!(receives, Receives::OwnQueue { .. });
    let cap = &mut attr.cap;
    if !has_rq {
        cap.max_recv_wr = 0;
        cap.max_recv_sge = 0;
    }
    check_cap(context, cap)?;
    let sq_layout =
        RingLayout::for_send_queue(cap.max_send_wr, cap.max_send_sge, cap.max_inline_data)
            .ok_or(EINVAL)?;
    let rq_layout = if has_rq {
        RingLayout::for_recv_queue(cap.max_recv_wr, cap.max_recv_sge).ok_or(EINVAL)?
    } else {
        RingLayout::default()
    };

    // The send queue is at offset 0 of the pages, and the receive queue follows it.
    let rq_offset = sq_layout.queue_size();
    let size = rq_offset + rq_layout.queue_size();
    let pages = QueuePages::new(size, Some(pd), ResourceType::Qp)?;
    let resources = QpResources {
        // SAFETY: The pages hold both rings, and the QP drops them after its work queues.
        memory: unsafe { pages.ring_memory() },
        // SAFETY: A program may not use a QP after it has closed the QP's context.
        doorbell: unsafe { context.doorbell() },
        pd,
    };

    let sq_ring = WorkRing::new(0, sq_layout);
    let sq = SendQueue {
        queue: WorkQueue::new(&resources, sq_ring, send_cq, WorkQueueRef::Send)?,
        rules: SendRules::new(qp_type, attr.sq_sig_all != 0),
    };
    // A cookie is the number that the device puts in a work queue's CQEs, by which the CQ finds
    // that queue. `recv_cookie` is filled in below, if the QP receives.
    let mut cmd = CreateQpCmd {
        memory: pages.address(),
        send_cookie: sq.queue.cq.cookie(),
        recv_cookie: 0,
    };
    let mut qp = Qp {
        sq: Some(sq),
        pages: Some(pages),
        pd: Some(UseRef::new(pd)),
        ..Default::default()
    };
    match receives {
        Receives::None => {}
        Receives::OwnQueue { cq } => {
            let rq_ring = WorkRing::new(rq_offset, rq_layout);
            let rq = WorkQueue::new(&resources, rq_ring, cq, WorkQueueRef::Recv)?;
            cmd.recv_cookie = rq.cq.cookie();
            qp.rq = Some(rq);
        }
        Receives::Srq { cq, srq } => {
            // SAFETY: `AttachedSrq` keeps the SRQ in use until it has dropped the attachment.
            let recv_cq = unsafe { CqAttachment::new(cq, srq.work_queue_ref()) }?;
            cmd.recv_cookie = recv_cq.cookie();
            qp.srq = Some(AttachedSrq {
                recv_cq,
                _srq: UseRef::new(srq),
            });
        }
    }
    Ok((qp, cmd))
}

/// Creates `qp` in the kernel, which writes the real capacities to `attr.cap`.
///
/// # Safety
///
/// `context` must be an open context of this provider, and the objects that the kernel needs from
/// `attr` must be live and belong to that context.
unsafe fn create_in_kernel<DriverCmd>(
    context: *mut c::ibv_context,
    attr: &mut c::ibv_qp_init_attr_ex,
    qp: Qp,
    driver_cmd: DriverCmd,
) -> Result<*mut c::ibv_qp> {
    let qp = HeapBox::new(qp)?;
    let mut cmd = UverbsBuffer::new(driver_cmd);
    let mut resp = UverbsBuffer::core_only();
    // SAFETY: `context` is open, the objects in `attr` are live, the new QP starts with a
    // `verbs_qp`, and each buffer is passed with its size.
    to_result(unsafe {
        c::ibv_cmd_create_qp_ex(
            context,
            qp.verbs_ptr().cast(),
            attr,
            cmd.as_mut_ptr(),
            cmd.size(),
            resp.as_mut_ptr(),
            resp.size(),
        )
    })?;
    Ok(qp.into_verbs())
}

/// Creates an XRC target QP, which has no queues. The fields of `attr` that do not apply to it are
/// cleared.
///
/// # Safety
///
/// `context` must be an open context of this provider, and the XRCD in `attr` must be null or live
/// if `attr.comp_mask` selects it.
unsafe fn new_xrc_target(
    context: *mut c::ibv_context,
    attr: &mut c::ibv_qp_init_attr_ex,
) -> Result<*mut c::ibv_qp> {
    ensure(attr.comp_mask & c::IBV_QP_INIT_ATTR_XRCD != 0, EINVAL)?;
    // SAFETY: `comp_mask` selects the XRCD, so it is null or live.
    unsafe { xrcd::ensure_in_context(context, attr.xrcd) }?;
    // The kernel must not be told of a PD, but librdmacm expects to find its PD in `ibv_qp.pd`. So
    // `attr.pd` stays, for libibverbs to copy there, and only its bit in `comp_mask` is cleared.
    let pd = if attr.comp_mask & c::IBV_QP_INIT_ATTR_PD != 0 {
        attr.pd
    } else {
        ptr::null_mut()
    };
    *attr = c::ibv_qp_init_attr_ex {
        qp_context: attr.qp_context,
        qp_type: attr.qp_type,
        comp_mask: c::IBV_QP_INIT_ATTR_XRCD,
        xrcd: attr.xrcd,
        pd,
        ..Default::default()
    };
    // SAFETY: `context` is open, and the XRCD has been found to belong to it.
    unsafe { create_in_kernel(context, attr, Qp::default(), ()) }
}

/// Creates a QP of any type. Afterwards `attr.cap` holds its real capacities, and the other fields
/// of `attr` may have been cleared.
///
/// # Safety
///
/// `context` must be an open context of this provider, and each object in `attr` that applies to
/// the QP must be null or live.
unsafe fn new_qp(
    context: *mut c::ibv_context,
    attr: &mut c::ibv_qp_init_attr_ex,
) -> Result<*mut c::ibv_qp> {
    let qp_type = device_qp_type(attr.qp_type)?;
    ensure(attr.comp_mask & !SUPPORTED_COMP_MASK == 0, EOPNOTSUPP)?;
    if attr.comp_mask & c::IBV_QP_INIT_ATTR_CREATE_FLAGS != 0 {
        ensure(attr.create_flags == 0, EOPNOTSUPP)?;
    }
    let has_send_ops = attr.comp_mask & c::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0;
    if has_send_ops {
        let unsupported_ops = attr.send_ops_flags & !batch::supported_send_ops(qp_type);
        ensure(unsupported_ops == 0, EOPNOTSUPP)?;
    }
    attr.comp_mask &= KERNEL_COMP_MASK;

    if qp_type == QpType::XrcTarget {
        // SAFETY: `context` is open, and the XRCD is null or live if it is selected.
        return unsafe { new_xrc_target(context, attr) };
    }
    // SAFETY: `context` is open, and the objects that apply are null or live.
    let (qp, driver_cmd) = unsafe { allocate_queues(context, attr, qp_type) }?;
    // SAFETY: `context` is open, and `allocate_queues` has found the objects to belong to it.
    let qp = unsafe { create_in_kernel(context, attr, qp, driver_cmd) }?;
    if has_send_ops {
        // SAFETY: The QP starts with a `verbs_qp`, and the program does not have it yet.
        let verbs_qp = unsafe { &mut *qp.cast::<c::verbs_qp>() };
        // SAFETY: `allocate_queues` has given the QP a send queue.
        unsafe { batch::set_ops(verbs_qp) };
    }
    Ok(qp)
}

/// Implements `ibv_create_qp()`.
///
/// # Safety
///
/// `pd` must be a live PD of this provider. `attr` must be valid for reading and writing, and each
/// object in it that applies to the QP must be null or live.
pub(crate) unsafe extern "C" fn create_qp(
    pd: *mut c::ibv_pd,
    attr: *mut c::ibv_qp_init_attr,
) -> *mut c::ibv_qp {
    // SAFETY: `pd` is live.
    let context = unsafe { (*pd).context };
    // SAFETY: `attr` is valid, and the program leaves it alone during the verb.
    let attr = unsafe { &mut *attr };
    let mut attr_ex = c::ibv_qp_init_attr_ex {
        qp_context: attr.qp_context,
        send_cq: attr.send_cq,
        recv_cq: attr.recv_cq,
        srq: attr.srq,
        cap: attr.cap,
        qp_type: attr.qp_type,
        sq_sig_all: attr.sq_sig_all,
        comp_mask: c::IBV_QP_INIT_ATTR_PD,
        pd,
        ..Default::default()
    };
    return_pointer(|| {
        // SAFETY: `pd` is live, so its context is open. The other objects are null or live.
        let qp = unsafe { new_qp(context, &mut attr_ex) }?;
        attr.cap = attr_ex.cap;
        Ok(qp)
    })
}

/// Copies a program's `struct ibv_qp_init_attr_ex`.
///
/// The structure has grown over the releases of rdma-core, and the program's may be shorter than
/// the provider's. So a field from `create_flags` on is read only if `comp_mask` selects it.
///
/// # Safety
///
/// `attr` must be readable up to `create_flags`, and in each later field that `comp_mask` selects.
unsafe fn copy_init_attr(attr: *const c::ibv_qp_init_attr_ex) -> c::ibv_qp_init_attr_ex {
    let mut copy = c::ibv_qp_init_attr_ex::default();
    let minimum_size = offset_of!(c::ibv_qp_init_attr_ex, create_flags);
    // SAFETY: `attr` is readable up to `create_flags`, and `copy` is a separate, larger structure.
    unsafe { ptr::copy_nonoverlapping(attr.cast::<u8>(), (&raw mut copy).cast(), minimum_size) };
    if copy.comp_mask & c::IBV_QP_INIT_ATTR_CREATE_FLAGS != 0 {
        // SAFETY: `comp_mask` selects the field, so it is readable.
        copy.create_flags = unsafe { (*attr).create_flags };
    }
    if copy.comp_mask & c::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0 {
        // SAFETY: `comp_mask` selects the field, so it is readable.
        copy.send_ops_flags = unsafe { (*attr).send_ops_flags };
    }
    copy
}

/// Implements `ibv_create_qp_ex()`.
///
/// # Safety
///
/// `context` must be an open context of this provider. `attr` must be valid for reading and writing
/// as far as its `comp_mask` implies, and each object in it that applies to the QP must be null or
/// live.
pub(crate) unsafe extern "C" fn create_qp_ex(
    context: *mut c::ibv_context,
    attr: *mut c::ibv_qp_init_attr_ex,
) -> *mut c::ibv_qp {
    // SAFETY: `attr` is readable as far as its `comp_mask` implies.
    let mut copy = unsafe { copy_init_attr(attr) };
    return_pointer(|| {
        // SAFETY: `context` is open, and the objects that apply are null or live.
        let qp = unsafe { new_qp(context, &mut copy) }?;
        // SAFETY: `attr` is writable, and every version of the structure has `cap`.
        unsafe { (*attr).cap = copy.cap };
        Ok(qp)
    })
}

/// Implements `ibv_open_qp()`.
///
/// # Safety
///
/// `context` must be an open context of this provider. `attr` must be readable, and the XRCD in it
/// null or live if its `comp_mask` selects that.
pub(crate) unsafe extern "C" fn open_qp(
    context: *mut c::ibv_context,
    attr: *mut c::ibv_qp_open_attr,
) -> *mut c::ibv_qp {
    return_pointer(|| {
        // SAFETY: `attr` is readable.
        let open_attr = unsafe { &*attr };
        ensure(open_attr.comp_mask & c::IBV_QP_OPEN_ATTR_XRCD != 0, EINVAL)?;
        // SAFETY: `comp_mask` selects the XRCD, so it is null or live.
        unsafe { xrcd::ensure_in_context(context, open_attr.xrcd) }?;
        let qp = HeapBox::new(Qp::default())?;
        let mut cmd = UverbsBuffer::core_only();
        let mut resp = UverbsBuffer::core_only();
        // SAFETY: `context` is open, the XRCD in `attr` belongs to it, and the new QP's `verbs_qp`
        // and both buffers are passed with their sizes.
        to_result(unsafe {
            c::ibv_cmd_open_qp(
                context,
                qp.verbs_ptr().cast(),
                size_of::<c::verbs_qp>() as c_int,
                attr,
                cmd.as_mut_ptr(),
                cmd.size(),
                resp.as_mut_ptr(),
                resp.size(),
            )
        })?;
        Ok(qp.into_verbs())
    })
}
