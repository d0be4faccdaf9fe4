// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Shared receive queues, basic and XRC.

mod queue;
mod tags;

pub(crate) use queue::SharedQueue;

use crate::{
    bindings as c,
    command::Message,
    context::{Context, ensure_within},
    cq::{Cq, Source, Subscription},
    error::{EINVAL, EOPNOTSUPP, Result, check, check_destroyed, ensure, pointer, status},
    object::{Counted, Heap, Held, Object, Users},
    pd::Pd,
    xrcd,
};
use ferry_abi::roce::{
    queue::RingLayout,
    user::{CreateSrqCmd, CreateSrqResp, RingCmd},
};
use std::{cell::UnsafeCell, ffi::c_int};

const KNOWN_FIELDS: u32 = c::IBV_SRQ_INIT_ATTR_TYPE
    | c::IBV_SRQ_INIT_ATTR_PD
    | c::IBV_SRQ_INIT_ATTR_XRCD
    | c::IBV_SRQ_INIT_ATTR_CQ;

#[repr(C)]
pub(crate) struct Srq {
    verbs: UnsafeCell<c::verbs_srq>,
    /// An XRC queue's place in its CQ. It is dropped before `queue`.
    xrc: Option<Subscription>,
    queue: Heap<SharedQueue>,
    users: Users,
    pd: Held<Pd>,
}

// SAFETY: See its definition. A `verbs_srq` starts with an `ibv_srq`.
unsafe impl Object for Srq {
    type Verbs = c::ibv_srq;
}

// SAFETY: It is on the heap, and `destroy` checks.
unsafe impl Counted for Srq {
    fn users(&self) -> &Users {
        &self.users
    }
}

impl Srq {
    /// The basic SRQ that an argument names, which must be of `context`.
    ///
    /// # Safety
    ///
    /// `context` is this provider's, and `srq` lives for `'a`.
    pub(crate) unsafe fn basic<'a>(
        context: *mut c::ibv_context,
        srq: *mut c::ibv_srq,
    ) -> Result<&'a Self> {
        // SAFETY: By the caller's promise; and what is of our context is ours.
        unsafe {
            ensure((*srq).context == context, EINVAL)?;
            Some(Self::from_verbs(srq))
                .filter(|srq| srq.xrc.is_none())
                .ok_or(EINVAL)
        }
    }

    pub(crate) fn source(&self) -> Source {
        Source::Shared(self.queue.as_ptr())
    }
}

/// The CQ of an XRC queue, or `None` for a basic one.
///
/// # Safety
///
/// `context` is this provider's, and the CQ and XRC domain that `init` names are null or live for
/// `'a`.
unsafe fn xrc_cq<'a>(
    context: *mut c::ibv_context,
    init: &c::ibv_srq_init_attr_ex,
) -> Result<Option<&'a Cq>> {
    let has = |fields| init.comp_mask & fields == fields;
    if !has(c::IBV_SRQ_INIT_ATTR_TYPE) || init.srq_type == c::IBV_SRQT_BASIC {
        return Ok(None);
    }
    ensure(init.srq_type == c::IBV_SRQT_XRC, EOPNOTSUPP)?;
    ensure(
        has(c::IBV_SRQ_INIT_ATTR_XRCD | c::IBV_SRQ_INIT_ATTR_CQ),
        EINVAL,
    )?;
    // SAFETY: By the caller's promise.
    unsafe {
        xrcd::ensure_of(context, init.xrcd)
            .and_then(|()| Cq::of(context, init.cq))
            .map(Some)
    }
}

/// # Safety
///
/// `context` is a live context of this provider, and every object that `init` names is null or
/// live.
unsafe fn make(
    context: *mut c::ibv_context,
    init: &mut c::ibv_srq_init_attr_ex,
) -> Result<*mut c::ibv_srq> {
    ensure(init.comp_mask & !KNOWN_FIELDS == 0, EOPNOTSUPP)?;
    ensure(init.comp_mask & c::IBV_SRQ_INIT_ATTR_PD != 0, EINVAL)?;
    // SAFETY: By the caller's promise.
    let (limits, pd, cq) = unsafe {
        (
            &Context::from_verbs(context).attributes,
            Pd::of(context, init.pd)?,
            xrc_cq(context, init)?,
        )
    };
    ensure_within(init.attr.max_wr, limits.max_srq_wr)?;
    ensure_within(init.attr.max_sge, limits.max_srq_sge)?;
    let shape = RingLayout::for_recv_queue(init.attr.max_wr, init.attr.max_sge).ok_or(EINVAL)?;
    let queue = Heap::new(SharedQueue::new(shape, pd)?)?;
    let source = Source::Shared(queue.as_ptr());
    // SAFETY: `Srq` drops the subscription before the queue.
    let xrc = cq
        .map(|cq| unsafe { Subscription::new(cq, source) })
        .transpose()?;

    let cookie = xrc.as_ref().map_or(0, Subscription::cookie);
    let mut command = Message::new(CreateSrqCmd {
        memory: queue.address(),
        cookie,
        reserved: 0,
    });
    let mut response = Message::new(CreateSrqResp::default());
    let (size, room) = (command.size(), response.size());
    let (verbs, users) = Default::default();
    let srq = Heap::new(Srq {
        verbs,
        xrc,
        queue,
        users,
        pd: Held::new(pd),
    })?;
    let verbs = srq.verbs().cast::<c::verbs_srq>();
    // SAFETY: By the caller's promise; the buffers have these sizes; nothing else has the SRQ yet.
    unsafe {
        let (command, reply) = (command.as_ptr(), response.as_ptr());
        check(c::ibv_cmd_create_srq_ex(
            context, verbs, init, command, size, reply, room,
        ))?;
        (*verbs).srq.pd = init.pd;
        (*verbs).srq.srq_context = init.srq_context;
        (*verbs).srq_num = response.driver.srqn;
    }
    Ok(srq.into_verbs())
}

pub(crate) unsafe extern "C" fn create(
    pd: *mut c::ibv_pd,
    init: *mut c::ibv_srq_init_attr,
) -> *mut c::ibv_srq {
    // SAFETY: The verbs' contract.
    pointer(|| unsafe {
        let c::ibv_srq_init_attr { srq_context, attr } = *init;
        let comp_mask = c::IBV_SRQ_INIT_ATTR_PD;
        let mut all = c::ibv_srq_init_attr_ex {
            srq_context,
            attr,
            comp_mask,
            pd,
            ..Default::default()
        };
        make((*pd).context, &mut all).inspect(|_| (*init).attr = all.attr)
    })
}

pub(crate) unsafe extern "C" fn create_ex(
    context: *mut c::ibv_context,
    init: *mut c::ibv_srq_init_attr_ex,
) -> *mut c::ibv_srq {
    // SAFETY: The verbs' contract.
    pointer(|| unsafe { make(context, &mut *init) })
}

pub(crate) unsafe extern "C" fn number(verbs: *mut c::ibv_srq, number: *mut u32) -> c_int {
    // SAFETY: The verbs' contract.
    status(|| unsafe {
        let srq = Srq::from_verbs(verbs);
        ensure(srq.xrc.is_some(), EOPNOTSUPP).map(|()| *number = (*srq.verbs.get()).srq_num)
    })
}

pub(crate) unsafe extern "C" fn modify(
    verbs: *mut c::ibv_srq,
    attributes: *mut c::ibv_srq_attr,
    mask: c_int,
) -> c_int {
    let command = |memory| {
        let mut command = Message::new(RingCmd { memory });
        let size = command.size();
        // SAFETY: The verbs' contract, and the buffer has this size.
        check(unsafe { c::ibv_cmd_modify_srq(verbs, attributes, mask, command.as_ptr(), size) })
    };
    if mask as u32 & c::IBV_SRQ_MAX_WR == 0 {
        return status(|| command(0));
    }
    // SAFETY: The verbs' contract.
    status(|| unsafe {
        let (srq, receives) = (Srq::from_verbs(verbs), (*attributes).max_wr);
        ensure_within(
            receives,
            Context::from_verbs((*verbs).context).attributes.max_srq_wr,
        )?;
        (*attributes).max_wr = srq.queue.resize(receives, &srq.pd, command)?;
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn query(
    srq: *mut c::ibv_srq,
    attributes: *mut c::ibv_srq_attr,
) -> c_int {
    let mut command = Message::new(());
    // SAFETY: The verbs' contract.
    unsafe { c::ibv_cmd_query_srq(srq, attributes, command.as_ptr(), command.size()) }
}

pub(crate) unsafe extern "C" fn destroy(srq: *mut c::ibv_srq) -> c_int {
    // SAFETY: The verbs' contract. It is freed once neither we nor the device have a use for it.
    status(|| unsafe {
        Srq::from_verbs(srq).users.ensure_none()?;
        check_destroyed(c::ibv_cmd_destroy_srq(srq)).map(|()| Srq::free(srq))
    })
}

// SAFETY: The name is in this library's own prefix.
#[unsafe(export_name = "ferrydv_post_srq_recv")]
pub(crate) unsafe extern "C" fn post(
    srq: *mut c::ibv_srq,
    list: *mut c::ibv_recv_wr,
    bad: *mut *mut c::ibv_recv_wr,
) -> c_int {
    // SAFETY: The verbs' contract.
    unsafe { Srq::from_verbs(srq).queue.post(list, bad) }
}
