// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Makes and opens queue pairs.

use super::{
    Qp, Sender, batch,
    descriptor::Rules,
    queue::{Home, WorkQueue},
};
use crate::{
    bindings as c,
    command::Message,
    context::{Context, ensure_within},
    cq::{Cq, Source, Subscription},
    error::{EINVAL, EOPNOTSUPP, Result, check, ensure, pointer},
    memory::{Pages, Purpose},
    object::{Heap, Held},
    pd::Pd,
    srq::Srq,
    xrcd,
};
use ferry_abi::roce::{
    admin::QpType,
    queue::{RingLayout, WorkRing},
    user::CreateQpCmd,
};
use std::{ffi::c_int, ptr};

const PD: u32 = c::IBV_QP_INIT_ATTR_PD;
const XRCD: u32 = c::IBV_QP_INIT_ATTR_XRCD;
const CREATE_FLAGS: u32 = c::IBV_QP_INIT_ATTR_CREATE_FLAGS;
const SEND_OPS: u32 = c::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;

fn transport(kind: c::ibv_qp_type) -> Result<QpType> {
    match kind {
        c::IBV_QPT_RC => Ok(QpType::Rc),
        c::IBV_QPT_UC => Ok(QpType::Uc),
        c::IBV_QPT_UD => Ok(QpType::Ud),
        c::IBV_QPT_XRC_SEND => Ok(QpType::XrcInitiator),
        c::IBV_QPT_XRC_RECV => Ok(QpType::XrcTarget),
        c::IBV_QPT_RAW_PACKET | c::IBV_QPT_DRIVER => Err(EOPNOTSUPP),
        _ => Err(EINVAL),
    }
}

/// The shapes of the send queue and, if there is to be one, the receive queue.
fn shapes(
    context: &Context,
    cap: &c::ibv_qp_cap,
    receives: bool,
) -> Result<(RingLayout, RingLayout)> {
    let limits = &context.attributes;
    ensure_within(cap.max_send_wr.max(cap.max_recv_wr), limits.max_qp_wr)?;
    ensure_within(cap.max_send_sge.max(cap.max_recv_sge), limits.max_sge)?;
    ensure(cap.max_inline_data <= context.max_inline, EINVAL)?;
    let send = RingLayout::for_send_queue(cap.max_send_wr, cap.max_send_sge, cap.max_inline_data);
    let recv = match receives {
        true => RingLayout::for_recv_queue(cap.max_recv_wr, cap.max_recv_sge),
        false => Some(RingLayout::default()),
    };
    send.zip(recv).ok_or(EINVAL)
}

/// Builds a QP that can send, and the request for it. Clears what it ignores in `init`.
///
/// # Safety
///
/// `verbs` is a live context of this provider, and every object that `init` names is null or live.
unsafe fn with_queues(
    verbs: *mut c::ibv_context,
    init: &mut c::ibv_qp_init_attr_ex,
    transport: QpType,
) -> Result<(Qp, CreateQpCmd)> {
    ensure(init.comp_mask & PD != 0, EINVAL)?;
    let only_sends = transport == QpType::XrcInitiator;
    if only_sends {
        init.srq = ptr::null_mut();
    }
    // SAFETY: By the caller's promise.
    let (context, pd, send_cq, recv_cq, srq) = unsafe {
        (
            Context::from_verbs(verbs),
            Pd::of(verbs, init.pd)?,
            Cq::of(verbs, init.send_cq)?,
            (!only_sends)
                .then(|| Cq::of(verbs, init.recv_cq))
                .transpose()?,
            (!init.srq.is_null())
                .then(|| Srq::basic(verbs, init.srq))
                .transpose()?,
        )
    };
    let receives = !only_sends && srq.is_none();
    if !receives {
        (init.cap.max_recv_wr, init.cap.max_recv_sge) = (0, 0);
    }
    let (send, recv) = shapes(context, &init.cap, receives)?;
    let pages = Pages::new(send.queue_size() + recv.queue_size(), Some(pd), Purpose::Qp)?;
    // SAFETY: The pages hold both rings and go to the QP, which does not outlive its context.
    let home = unsafe {
        Home {
            words: pages.words(),
            doorbell: context.doorbell(),
            pd,
        }
    };

    let queue = WorkQueue::new(&home, WorkRing::new(0, send), send_cq, Source::Sends)?;
    let send_cookie = queue.subscription.cookie();
    let mut request = CreateQpCmd {
        memory: pages.address(),
        send_cookie,
        recv_cookie: 0,
    };
    let mut qp = Qp {
        send: Some(Sender {
            queue,
            rules: Rules::new(transport, init.sq_sig_all != 0),
        }),
        pages: Some(pages),
        pd: Some(Held::new(pd)),
        ..Default::default()
    };
    match (recv_cq, srq) {
        (Some(cq), Some(srq)) => {
            // SAFETY: The QP holds the SRQ until it has dropped the subscription.
            let subscription = unsafe { Subscription::new(cq, srq.source()) }?;
            request.recv_cookie = subscription.cookie();
            qp.shared = Some((subscription, Held::new(srq)));
        }
        (Some(cq), None) => {
            let ring = WorkRing::new(send.queue_size(), recv);
            let queue = WorkQueue::new(&home, ring, cq, Source::Receives)?;
            request.recv_cookie = queue.subscription.cookie();
            qp.recv = Some(queue);
        }
        (None, _) => {}
    }
    Ok((qp, request))
}

/// Has the kernel make `qp`.
///
/// # Safety
///
/// `context` is a live context of this provider, and the objects that `init` names are its own.
unsafe fn submit<Request>(
    context: *mut c::ibv_context,
    init: &mut c::ibv_qp_init_attr_ex,
    (qp, request): (Qp, Request),
) -> Result<*mut c::ibv_qp> {
    let qp = Heap::new(qp)?;
    let (mut command, mut response) = (Message::new(request), Message::new(()));
    let (size, room) = (command.size(), response.size());
    let (command, response) = (command.as_ptr(), response.as_ptr());
    // SAFETY: By the caller's promise, and the buffers have these sizes.
    check(unsafe {
        c::ibv_cmd_create_qp_ex(
            context,
            qp.verbs().cast(),
            init,
            command,
            size,
            response,
            room,
        )
    })?;
    Ok(qp.into_verbs())
}

/// Returns the QP and its real capacities.
///
/// # Safety
///
/// `context` is a live context of this provider, and every object that `init` names is null or
/// live.
unsafe fn make(
    context: *mut c::ibv_context,
    mut init: c::ibv_qp_init_attr_ex,
) -> Result<(*mut c::ibv_qp, c::ibv_qp_cap)> {
    let (transport, mask) = (transport(init.qp_type)?, init.comp_mask);
    ensure(
        mask & !(PD | XRCD | CREATE_FLAGS | SEND_OPS) == 0,
        EOPNOTSUPP,
    )?;
    ensure(
        mask & CREATE_FLAGS == 0 || init.create_flags == 0,
        EOPNOTSUPP,
    )?;
    let batches = mask & SEND_OPS != 0;
    ensure(
        !batches || init.send_ops_flags & !batch::operations(transport) == 0,
        EOPNOTSUPP,
    )?;
    init.comp_mask &= PD | XRCD;

    // SAFETY: By the caller's promise. Nothing else has the new QP while its verbs are set.
    unsafe {
        if transport == QpType::XrcTarget {
            ensure(mask & XRCD != 0, EINVAL)?;
            xrcd::ensure_of(context, init.xrcd)?;
            let c::ibv_qp_init_attr_ex {
                qp_context,
                qp_type,
                xrcd,
                pd,
                ..
            } = init;
            init = Default::default();
            // The kernel wants none, but librdmacm reads its own back from the QP.
            init.pd = if mask & PD != 0 { pd } else { ptr::null_mut() };
            (init.qp_context, init.qp_type, init.xrcd, init.comp_mask) =
                (qp_context, qp_type, xrcd, XRCD);
            return Ok((submit(context, &mut init, (Qp::default(), ()))?, init.cap));
        }
        let parts = with_queues(context, &mut init, transport)?;
        let qp = submit(context, &mut init, parts)?;
        if batches {
            batch::install(&mut *qp.cast());
        }
        Ok((qp, init.cap))
    }
}

pub(crate) unsafe extern "C" fn create(
    pd: *mut c::ibv_pd,
    init: *mut c::ibv_qp_init_attr,
) -> *mut c::ibv_qp {
    // SAFETY: The verbs' contract.
    pointer(|| unsafe {
        let c::ibv_qp_init_attr {
            qp_context,
            send_cq,
            recv_cq,
            srq,
            cap,
            qp_type,
            sq_sig_all,
        } = *init;
        let all = c::ibv_qp_init_attr_ex {
            qp_context,
            send_cq,
            recv_cq,
            srq,
            cap,
            qp_type,
            sq_sig_all,
            comp_mask: PD,
            pd,
            ..Default::default()
        };
        let (qp, cap) = make((*pd).context, all)?;
        (*init).cap = cap;
        Ok(qp)
    })
}

pub(crate) unsafe extern "C" fn create_ex(
    context: *mut c::ibv_context,
    init: *mut c::ibv_qp_init_attr_ex,
) -> *mut c::ibv_qp {
    // SAFETY: The verbs' contract. An older program's structure ends sooner, so a later field is
    // read only if the mask names it.
    pointer(|| unsafe {
        let mut copy = c::ibv_qp_init_attr_ex::default();
        let always = std::mem::offset_of!(c::ibv_qp_init_attr_ex, create_flags);
        ptr::copy_nonoverlapping(init.cast::<u8>(), (&raw mut copy).cast(), always);
        if copy.comp_mask & CREATE_FLAGS != 0 {
            copy.create_flags = (*init).create_flags;
        }
        if copy.comp_mask & SEND_OPS != 0 {
            copy.send_ops_flags = (*init).send_ops_flags;
        }
        let (qp, cap) = make(context, copy)?;
        (*init).cap = cap;
        Ok(qp)
    })
}

/// Opens an XRC target that exists.
pub(crate) unsafe extern "C" fn open(
    context: *mut c::ibv_context,
    which: *mut c::ibv_qp_open_attr,
) -> *mut c::ibv_qp {
    let (mut command, mut response) = (Message::new(()), Message::new(()));
    let (size, room) = (command.size(), response.size());
    let (command, response) = (command.as_ptr(), response.as_ptr());
    // SAFETY: The verbs' contract, and the buffers have these sizes.
    pointer(|| unsafe {
        ensure((*which).comp_mask & c::IBV_QP_OPEN_ATTR_XRCD != 0, EINVAL)?;
        xrcd::ensure_of(context, (*which).xrcd)?;
        let qp = Heap::new(Qp::default())?;
        let (verbs, known) = (qp.verbs().cast(), size_of::<c::verbs_qp>() as c_int);
        check(c::ibv_cmd_open_qp(
            context, verbs, known, which, command, size, response, room,
        ))?;
        Ok(qp.into_verbs())
    })
}
