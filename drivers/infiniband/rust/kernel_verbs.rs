// SPDX-License-Identifier: GPL-2.0

//! The verbs that only kernel clients use.

use crate::{
    ah,
    bindings,
    cq::{self, CqObject},
    mr::{self, MrObject},
    object::status,
    qp::QpObject,
    wc::Completions,
    wr::{self, Chain},
    AccessFlags,
    Builder,
    Keys,
    Operations, //
};
use kernel::{dma::DmaAddress, prelude::*, sync::atomic::Relaxed};

/// A driver that serves kernel clients. Its create verbs are then also called without a user.
///
/// The functions without `self` are the data path. They are called in any context, with interrupts
/// off too, and must not sleep. A post stops at the first request that it cannot take, and the
/// client is told that the last one that the iterator gave was at fault. A client's long list may come
/// in several calls.
///
/// What a request refers to stays valid until the post returns, even if the driver has completed
/// it by then: the client gets that completion only afterwards.
///
/// To let a client drain a QP, both posts must take any request in the error state, and flush it
/// after all earlier ones.
///
/// # Examples
///
/// ```
/// use rdma::wr::{self, Data, Op};
///
/// /// The body of a `post_send`, for a ring that takes only sends from registered buffers.
/// fn post<'a, A: 'a, M: 'a>(
///     mut requests: impl Iterator<Item = wr::Send<'a, A, M>>,
///     mut put: impl FnMut(u64, &[wr::Sge]) -> Result,
/// ) -> Result {
///     requests.try_for_each(|request| match (request.op, request.data) {
///         (Op::Send(None), Data::Buffers(buffers)) => put(request.id, buffers),
///         _ => Err(EINVAL),
///     })
/// }
///
/// let buffers = [wr::Sge::default()];
/// let requests = [Op::Send(None), Op::Invalidate(1), Op::Send(None)]
///     .map(|op| wr::Send::<(), ()>::new(1, op, Data::Buffers(&buffers)));
/// let mut taken = 0;
/// let result = post(requests.into_iter(), |_, _| {
///     taken += 1;
///     Ok(())
/// });
/// assert!(result == Err(EINVAL) && taken == 1);
/// ```
pub trait KernelVerbs: Operations {
    /// Posts send requests.
    fn post_send<'a>(
        qp: &Self::Qp,
        requests: impl Iterator<Item = wr::Send<'a, Self::Ah, Self::Mr>>,
    ) -> Result
    where
        Self: 'a;

    /// Posts receives.
    fn post_recv<'a>(qp: &Self::Qp, requests: impl Iterator<Item = wr::Recv<'a>>) -> Result;

    /// Takes completions until there are none or `completions` is full.
    fn poll_cq(cq: &Self::Cq, completions: &mut Completions<'_>) -> Result;

    /// Asks for a notification of the next completion, or the next solicited one.
    ///
    /// Returns whether there are completions that have not been polled, checked after arming.
    fn arm_cq(cq: &Self::Cq, solicited_only: bool) -> Result<bool>;

    /// Makes a region whose addresses are DMA addresses, and sets `keys`.
    fn get_dma_mr(
        &self,
        pd: &Self::Pd,
        access: AccessFlags,
        keys: &mut Keys,
    ) -> impl PinInit<Self::Mr, Error>;

    /// Makes an empty region of up to `pages` pages, for fast registration, and sets `keys`.
    fn alloc_mr(&self, pd: &Self::Pd, pages: u32, keys: &mut Keys)
        -> impl PinInit<Self::Mr, Error>;

    /// Sets a page of the region's next registration. `ENOMEM` if it has no room for `index`.
    fn set_page(mr: &Self::Mr, index: usize, address: DmaAddress) -> Result;
}

impl<T: KernelVerbs> Builder<'_, T> {
    /// Offers the device to kernel clients.
    ///
    /// Processes cannot reach the data path: the core leaves it out of `uverbs_cmd_mask`.
    pub fn kernel_verbs(self) -> Self {
        self.with(ops! {
            create_ah: Some(ah::create_ah::<T>),
            create_cq: Some(cq::create_cq::<T>),
            post_send: Some(post_send::<T>),
            post_recv: Some(post_recv::<T>),
            poll_cq: Some(poll_cq::<T>),
            req_notify_cq: Some(req_notify_cq::<T>),
            get_dma_mr: Some(get_dma_mr::<T>),
            alloc_mr: Some(alloc_mr::<T>),
            map_mr_sg: Some(map_mr_sg::<T>),
        })
    }
}

/// # Safety
///
/// The arguments are those that the core gave to a post of a device of `T`.
unsafe fn post<T: KernelVerbs, W>(
    qp: *mut bindings::ib_qp,
    receives: bool,
    first: *const W,
    bad: *mut *const W,
    act: impl Fn(&T::Qp, &mut Chain<'_, T, W>) -> Result,
) -> c_int {
    // SAFETY: The QP is live, the client keeps its list valid during the call, and the core always
    // passes a place for the faulty request.
    unsafe {
        let object = QpObject::<T>::get(qp);
        let queues = object.extra.extra().as_deref();
        let Some(queue) = queues.and_then(|queues| queues.for_post((*qp).qp_type, receives)) else {
            bad.write(first);
            return EINVAL.to_errno();
        };
        Chain::post(first, queue, bad, |chain| act(&object.data, chain))
    }
}

/// # Safety
///
/// Only for the core to call, as the operation of this name of a device of `T`.
unsafe extern "C" fn post_send<T: KernelVerbs>(
    qp: *mut bindings::ib_qp,
    first: *const bindings::ib_send_wr,
    bad: *mut *const bindings::ib_send_wr,
) -> c_int {
    // SAFETY: The arguments are the core's.
    unsafe { post::<T, _>(qp, false, first, bad, |qp, chain| T::post_send(qp, chain)) }
}

/// # Safety
///
/// `qp` is a live kernel client's QP of a device of `T`. `first` is null or starts a valid list of
/// requests, and `bad` is valid for writes.
unsafe extern "C" fn post_recv<T: KernelVerbs>(
    qp: *mut bindings::ib_qp,
    first: *const bindings::ib_recv_wr,
    bad: *mut *const bindings::ib_recv_wr,
) -> c_int {
    // SAFETY: The arguments are the core's.
    unsafe { post::<T, _>(qp, true, first, bad, |qp, chain| T::post_recv(qp, chain)) }
}

/// # Safety
///
/// `cq` is a live CQ of a device of `T`, and `first` is valid for writing `room` entries.
unsafe extern "C" fn poll_cq<T: KernelVerbs>(
    cq: *mut bindings::ib_cq,
    room: c_int,
    first: *mut bindings::ib_wc,
) -> c_int {
    let Ok(room @ 1..) = usize::try_from(room) else {
        return 0;
    };
    // SAFETY: The CQ is live, and the client lends us that many completions.
    let (cq, room) = unsafe {
        (
            CqObject::<T>::get(cq),
            core::slice::from_raw_parts_mut(first.cast(), room),
        )
    };
    let Some(poller) = &cq.extra.poller else {
        return EINVAL.to_errno();
    };
    match poller.poll(room, |completions| T::poll_cq(&cq.data, completions)) {
        Ok(filled) => filled as c_int,
        Err(why) => why.to_errno(),
    }
}

/// # Safety
///
/// `cq` is a live CQ of a device of `T`.
unsafe extern "C" fn req_notify_cq<T: KernelVerbs>(
    cq: *mut bindings::ib_cq,
    flags: bindings::ib_cq_notify_flags,
) -> c_int {
    use bindings::ib_cq_notify_flags as Flags;

    let solicited_only = flags.0 & Flags::IB_CQ_SOLICITED_MASK.0 == Flags::IB_CQ_SOLICITED.0;
    let report = flags.0 & Flags::IB_CQ_REPORT_MISSED_EVENTS.0 != 0;
    // SAFETY: The CQ is live.
    let cq = unsafe { CqObject::<T>::get(cq) };
    let Some(poller) = &cq.extra.poller else {
        return EINVAL.to_errno();
    };
    cq.extra.subscription.note_arming();
    match T::arm_cq(&cq.data, solicited_only) {
        // The poller is asked even without `report`, so that a held completion brings an event.
        Ok(driver_has_more) => (poller.has_missed(driver_has_more) && report).into(),
        Err(why) => why.to_errno(),
    }
}

/// # Safety
///
/// `pd` is a live PD of a device of `T`.
unsafe extern "C" fn get_dma_mr<T: KernelVerbs>(
    pd: *mut bindings::ib_pd,
    access: c_int,
) -> *mut bindings::ib_mr {
    let access = AccessFlags::from_verb(access);
    // SAFETY: The PD is live.
    mr::pointer(unsafe {
        mr::create(pd, None, |driver: &T, pd, keys, place| {
            place.fill(driver.get_dma_mr(pd, access, keys))
        })
    })
}

/// # Safety
///
/// `pd` is a live PD of a device of `T`.
unsafe extern "C" fn alloc_mr<T: KernelVerbs>(
    pd: *mut bindings::ib_pd,
    kind: bindings::ib_mr_type,
    pages: u32,
) -> *mut bindings::ib_mr {
    if kind != bindings::ib_mr_type::IB_MR_TYPE_MEM_REG {
        return EOPNOTSUPP.to_ptr();
    }
    // SAFETY: The PD is live.
    mr::pointer(unsafe {
        mr::create(
            pd,
            Some(mr::Extra::new(None, 0)),
            |driver: &T, pd, keys, place| place.fill(driver.alloc_mr(pd, pages, keys)),
        )
    })
}

/// # Safety
///
/// `mr` is a live region of a device of `T`.
unsafe extern "C" fn set_page<T: KernelVerbs>(mr: *mut bindings::ib_mr, address: u64) -> c_int {
    // SAFETY: The caller vouches for it.
    let mr = unsafe { MrObject::<T>::get(mr) };
    let Some(extra) = &mr.extra else {
        return EINVAL.to_errno();
    };
    let index = extra.pages.load(Relaxed);
    status(T::set_page(&mr.data, index, address).map(|()| extra.pages.store(index + 1, Relaxed)))
}

/// # Safety
///
/// `mr` is a live region of a device of `T` that no other thread is mapping. `list` has `count`
/// mapped entries, and `offset` is null or valid.
unsafe extern "C" fn map_mr_sg<T: KernelVerbs>(
    mr: *mut bindings::ib_mr,
    list: *mut bindings::scatterlist,
    count: c_int,
    offset: *mut c_uint,
) -> c_int {
    // SAFETY: The region is live, and the rest is the client's, for `ib_sg_to_pages` to check.
    unsafe {
        if let Some(extra) = &MrObject::<T>::get(mr).extra {
            extra.pages.store(0, Relaxed);
        }
        bindings::ib_sg_to_pages(mr, list, count, offset, Some(set_page::<T>))
    }
}
