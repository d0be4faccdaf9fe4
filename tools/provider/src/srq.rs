// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The verbs of shared receive queues (SRQs), basic and XRC. [`srq_ring`](crate::srq_ring) has
//! their data path.
//!
//! A WR of a basic SRQ completes on the receive CQ of the QP that has consumed it. An XRC SRQ has a
//! CQ of its own.

use crate::{
    bindings as c,
    command::UverbsBuffer,
    context::{Context, ensure_within},
    cq::{Cq, CqAttachment, WorkQueueRef},
    error::{
        EINVAL, EOPNOTSUPP, Result, destroy_result, ensure, return_pointer, return_status,
        to_result,
    },
    object::{HeapBox, UseCount, UseCounted, UseRef, VerbsObject},
    pd::Pd,
    srq_ring::SrqRing,
    wr_list::WrList,
    xrcd,
};
use ferry_abi::roce::{
    queue::RingLayout,
    user::{CreateSrqCmd, CreateSrqResp, RingCmd},
};
use std::{cell::UnsafeCell, ffi::c_int};

/// The fields of `struct ibv_srq_init_attr_ex` that an XRC SRQ needs and a basic one does not.
const XRC_COMP_MASK: u32 = c::IBV_SRQ_INIT_ATTR_XRCD | c::IBV_SRQ_INIT_ATTR_CQ;
const SUPPORTED_COMP_MASK: u32 =
    c::IBV_SRQ_INIT_ATTR_TYPE | c::IBV_SRQ_INIT_ATTR_PD | XRC_COMP_MASK;

/// A shared receive queue.
#[repr(C)]
pub(crate) struct Srq {
    verbs: UnsafeCell<c::verbs_srq>,
    /// The CQ of an XRC SRQ, or `None` for a basic SRQ. The attachment points to `ring`, so it must
    /// be dropped before that field.
    xrc_cq: Option<CqAttachment>,
    ring: HeapBox<SrqRing>,
    use_count: UseCount,
    pd: UseRef<Pd>,
}

// SAFETY: `Srq` is `repr(C)`, and its first field is a `verbs_srq` in an `UnsafeCell`. That starts
// with an `ibv_srq`.
unsafe impl VerbsObject for Srq {
    type Verbs = c::ibv_srq;
}

// SAFETY: An `Srq` exists only in a `HeapBox`, and `destroy_srq` checks the count before it frees
// it.
unsafe impl UseCounted for Srq {
    fn use_count(&self) -> &UseCount {
        &self.use_count
    }
}

impl Srq {
    /// Returns the SRQ that a new QP's attributes point to. Fails with `EINVAL` if it is an XRC SRQ
    /// or does not belong to `context`.
    ///
    /// # Safety
    ///
    /// `context` must belong to this provider, and `srq` must be an SRQ of any provider that is
    /// live for `'a`.
    pub(crate) unsafe fn basic_in_context<'a>(
        context: *mut c::ibv_context,
        srq: *mut c::ibv_srq,
    ) -> Result<&'a Self> {
        // SAFETY: `srq` is live.
        ensure(unsafe { (*srq).context } == context, EINVAL)?;
        // SAFETY: `srq` is live, and belongs to a context of this provider.
        let srq = unsafe { Self::from_verbs(srq) };
        ensure(srq.xrc_cq.is_none(), EINVAL)?;
        Ok(srq)
    }

    /// Returns the pointer through which a CQ completes this SRQ's WRs.
    pub(crate) fn work_queue_ref(&self) -> WorkQueueRef {
        WorkQueueRef::Srq(self.ring.as_non_null())
    }
}

/// Checks the type of SRQ that `attr` asks for. Returns the CQ of an XRC SRQ, or `None` for a basic
/// one.
///
/// # Safety
///
/// `context` must belong to this provider. The CQ and the XRCD that `attr.comp_mask` selects must
/// be null, or live for `'a`.
unsafe fn xrc_cq_of<'a>(
    context: *mut c::ibv_context,
    attr: &c::ibv_srq_init_attr_ex,
) -> Result<Option<&'a Cq>> {
    let has_type = attr.comp_mask & c::IBV_SRQ_INIT_ATTR_TYPE != 0;
    if !has_type || attr.srq_type == c::IBV_SRQT_BASIC {
        return Ok(None);
    }
    ensure(attr.srq_type == c::IBV_SRQT_XRC, EOPNOTSUPP)?;
    ensure(attr.comp_mask & XRC_COMP_MASK == XRC_COMP_MASK, EINVAL)?;
    // SAFETY: `comp_mask` selects the XRCD, so it is null or live.
    unsafe { xrcd::ensure_in_context(context, attr.xrcd) }?;
    // SAFETY: `context` belongs to this provider. `comp_mask` selects the CQ, so it is null or
    // live.
    let cq = unsafe { Cq::in_context(context, attr.cq) }?;
    Ok(Some(cq))
}

/// Allocates an SRQ and creates it in the kernel, which writes the real sizes to `init_attr.attr`.
///
/// # Safety
///
/// `ibv_context` must be an open context of this provider, and each object that
/// `init_attr.comp_mask` selects must be null or live.
unsafe fn new_srq(
    ibv_context: *mut c::ibv_context,
    init_attr: &mut c::ibv_srq_init_attr_ex,
) -> Result<*mut c::ibv_srq> {
    ensure(init_attr.comp_mask & !SUPPORTED_COMP_MASK == 0, EOPNOTSUPP)?;
    ensure(init_attr.comp_mask & c::IBV_SRQ_INIT_ATTR_PD != 0, EINVAL)?;
    // SAFETY: `ibv_context` is an open context of this provider.
    let context = unsafe { Context::from_verbs(ibv_context) };
    // SAFETY: The context belongs to this provider. `comp_mask` selects the PD, so it is null or
    // live.
    let pd = unsafe { Pd::in_context(ibv_context, init_attr.pd) }?;
    // SAFETY: The context belongs to this provider, and the selected objects are null or live.
    let cq = unsafe { xrc_cq_of(ibv_context, init_attr) }?;

    let max_wr = init_attr.attr.max_wr;
    let max_sge = init_attr.attr.max_sge;
    ensure_within(max_wr, context.device.attr.max_srq_wr)?;
    ensure_within(max_sge, context.device.attr.max_srq_sge)?;
    let layout = RingLayout::for_recv_queue(max_wr, max_sge).ok_or(EINVAL)?;
    let ring = HeapBox::new(SrqRing::new(layout, pd)?)?;
    let mut xrc_cq = None;
    if let Some(cq) = cq {
        let work_queue = WorkQueueRef::Srq(ring.as_non_null());
        // SAFETY: `xrc_cq` is dropped before `ring`, both here and as a field of `Srq`.
        xrc_cq = Some(unsafe { CqAttachment::new(cq, work_queue) }?);
    }

    let mut cmd = UverbsBuffer::new(CreateSrqCmd {
        memory: ring.address(),
        // The number by which the CQEs of an XRC SRQ name it. A basic SRQ needs none, since its
        // CQEs carry the `recv_cookie` of the QP that has consumed the WR.
        cookie: xrc_cq.as_ref().map_or(0, CqAttachment::cookie),
        reserved: 0,
    });
    let mut resp = UverbsBuffer::new(CreateSrqResp::default());
    let srq = HeapBox::new(Srq {
        verbs: UnsafeCell::default(),
        xrc_cq,
        ring,
        use_count: UseCount::default(),
        pd: UseRef::new(pd),
    })?;
    let verbs_srq = srq.verbs_ptr().cast::<c::verbs_srq>();
    // SAFETY: The context is open, the objects in `init_attr` have been checked, the SRQ is new,
    // and each buffer is passed with its size.
    to_result(unsafe {
        c::ibv_cmd_create_srq_ex(
            ibv_context,
            verbs_srq,
            init_attr,
            cmd.as_mut_ptr(),
            cmd.size(),
            resp.as_mut_ptr(),
            resp.size(),
        )
    })?;
    // SAFETY: The `verbs_srq` is in an `UnsafeCell`, and the program does not have the SRQ yet.
    let verbs_srq = unsafe { &mut *verbs_srq };
    verbs_srq.srq.pd = init_attr.pd;
    verbs_srq.srq.srq_context = init_attr.srq_context;
    verbs_srq.srq_num = resp.driver.srqn;
    Ok(srq.into_verbs())
}

/// Implements `ibv_create_srq()`.
///
/// # Safety
///
/// `pd` must be a live PD of this provider, and `init_attr` must be valid for reading and writing.
pub(crate) unsafe extern "C" fn create_srq(
    pd: *mut c::ibv_pd,
    init_attr: *mut c::ibv_srq_init_attr,
) -> *mut c::ibv_srq {
    // SAFETY: `pd` is live.
    let context = unsafe { (*pd).context };
    // SAFETY: `init_attr` is valid, and the program leaves it alone during the verb.
    let init_attr = unsafe { &mut *init_attr };
    let mut init_attr_ex = c::ibv_srq_init_attr_ex {
        srq_context: init_attr.srq_context,
        attr: init_attr.attr,
        comp_mask: c::IBV_SRQ_INIT_ATTR_PD,
        pd,
        ..Default::default()
    };
    return_pointer(|| {
        // SAFETY: `pd` is live, so its context is open. It is the only object in `init_attr_ex`.
        let srq = unsafe { new_srq(context, &mut init_attr_ex) }?;
        init_attr.attr = init_attr_ex.attr;
        Ok(srq)
    })
}

/// Implements `ibv_create_srq_ex()`.
///
/// # Safety
///
/// `context` must be an open context of this provider. `init_attr` must be valid for reading and
/// writing, and each object that its `comp_mask` selects must be null or live.
pub(crate) unsafe extern "C" fn create_srq_ex(
    context: *mut c::ibv_context,
    init_attr: *mut c::ibv_srq_init_attr_ex,
) -> *mut c::ibv_srq {
    // SAFETY: `init_attr` is valid, and the program leaves it alone during the verb.
    let init_attr = unsafe { &mut *init_attr };
    // SAFETY: `context` is open, and the objects that `init_attr` selects are null or live.
    return_pointer(|| unsafe { new_srq(context, init_attr) })
}

/// Implements `ibv_get_srq_num()`, which only an XRC SRQ supports.
///
/// # Safety
///
/// `srq` must be a live SRQ of this provider, and `srq_num` must be valid for writing.
pub(crate) unsafe extern "C" fn get_srq_num(srq: *mut c::ibv_srq, srq_num: *mut u32) -> c_int {
    // SAFETY: `srq` is a live SRQ of this provider.
    let srq = unsafe { Srq::from_verbs(srq) };
    return_status(|| {
        ensure(srq.xrc_cq.is_some(), EOPNOTSUPP)?;
        // SAFETY: The field is not written after `new_srq`.
        let number = unsafe { (*srq.verbs.get()).srq_num };
        // SAFETY: `srq_num` is valid for writing.
        unsafe { srq_num.write(number) };
        Ok(())
    })
}

/// Implements `ibv_modify_srq()`. After a resize, `attr.max_wr` holds the SRQ's real depth.
///
/// # Safety
///
/// `ibv_srq` must be a live SRQ of this provider, and `attr` must be valid for reading and writing.
pub(crate) unsafe extern "C" fn modify_srq(
    ibv_srq: *mut c::ibv_srq,
    attr: *mut c::ibv_srq_attr,
    attr_mask: c_int,
) -> c_int {
    // `memory` is the address of the ring that the SRQ is to use from then on.
    let send_command = |memory| {
        let mut cmd = UverbsBuffer::new(RingCmd { memory });
        // SAFETY: `ibv_srq` is live, `attr` is valid, and `cmd` is passed with its size.
        to_result(unsafe {
            c::ibv_cmd_modify_srq(ibv_srq, attr, attr_mask, cmd.as_mut_ptr(), cmd.size())
        })
    };
    if attr_mask as u32 & c::IBV_SRQ_MAX_WR == 0 {
        // The driver reads the ring's address only for a resize, so 0 will do.
        return return_status(|| send_command(0));
    }

    // SAFETY: `ibv_srq` is a live SRQ of this provider.
    let srq = unsafe { Srq::from_verbs(ibv_srq) };
    // SAFETY: `ibv_srq` is live, and its `context` never changes.
    let ibv_context = unsafe { (*ibv_srq).context };
    // SAFETY: The context of a live SRQ of this provider is open, and belongs to this provider.
    let context = unsafe { Context::from_verbs(ibv_context) };
    // SAFETY: `attr` is readable.
    let max_wr = unsafe { (*attr).max_wr };
    return_status(|| {
        ensure_within(max_wr, context.device.attr.max_srq_wr)?;
        let depth = srq.ring.resize(max_wr, &srq.pd, send_command)?;
        // SAFETY: `attr` is valid for writing.
        unsafe { (*attr).max_wr = depth };
        Ok(())
    })
}

/// Implements `ibv_query_srq()`.
///
/// # Safety
///
/// `srq` must be a live SRQ of this provider, and `attr` must be valid for writing.
pub(crate) unsafe extern "C" fn query_srq(
    srq: *mut c::ibv_srq,
    attr: *mut c::ibv_srq_attr,
) -> c_int {
    let mut cmd = UverbsBuffer::core_only();
    // SAFETY: `srq` is live, `attr` is writable, and `cmd` is passed with its size.
    unsafe { c::ibv_cmd_query_srq(srq, attr, cmd.as_mut_ptr(), cmd.size()) }
}

/// Implements `ibv_destroy_srq()`.
///
/// # Safety
///
/// `ibv_srq` must be a live SRQ of this provider, and must not be used again if this succeeds.
pub(crate) unsafe extern "C" fn destroy_srq(ibv_srq: *mut c::ibv_srq) -> c_int {
    return_status(|| {
        // SAFETY: `ibv_srq` is a live SRQ of this provider.
        let srq = unsafe { Srq::from_verbs(ibv_srq) };
        srq.use_count.ensure_unused()?;
        // SAFETY: `ibv_srq` is live.
        destroy_result(unsafe { c::ibv_cmd_destroy_srq(ibv_srq) })?;
        // SAFETY: `new_srq` got `ibv_srq` from `into_verbs`. No QP uses it, the device has stopped
        // reading it, and the program does not use it again.
        unsafe { Srq::free(ibv_srq) };
        Ok(())
    })
}

/// Implements `ibv_post_srq_recv()`.
///
/// # Safety
///
/// `srq` must be a live SRQ of this provider. `wr` must be null or start a list of readable WRs,
/// each with `num_sge` readable SGEs, and `bad_wr` must be valid for writing.
// SAFETY: No other library defines symbols with the prefix `ferrydv_`.
#[unsafe(export_name = "ferrydv_post_srq_recv")]
pub(crate) unsafe extern "C" fn post_srq_recv(
    srq: *mut c::ibv_srq,
    wr: *mut c::ibv_recv_wr,
    bad_wr: *mut *mut c::ibv_recv_wr,
) -> c_int {
    // SAFETY: `srq` is a live SRQ of this provider.
    let srq = unsafe { Srq::from_verbs(srq) };
    // SAFETY: The list is readable, and `bad_wr` is writable, until this verb returns.
    let wrs = unsafe { WrList::new(wr, bad_wr) };
    // SAFETY: Each WR of the list has `num_sge` readable SGEs.
    unsafe { srq.ring.post(wrs) }
}
