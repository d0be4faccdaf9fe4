// SPDX-License-Identifier: GPL-2.0

//! Completion queues.

mod notifier;

pub use notifier::Notifier;
pub(crate) use notifier::{NotifyQueue, Subscription};

use crate::{
    bindings,
    device::Device,
    object::{status, Filled, Object, Place},
    wc::Poller,
    Builder,
    Operations,
    Udata,
    User,
    UserBuffer, //
};
use core::ptr;
use kernel::{prelude::*, sync::Arc};

pub(crate) type CqObject<T> = Object<bindings::ib_cq, <T as Operations>::Cq, Extra>;

/// What this crate keeps for a completion queue.
pub(crate) struct Extra {
    pub(crate) subscription: Subscription,
    /// `None` for a process's queue.
    pub(crate) poller: Option<Pin<KBox<Poller>>>,
}

/// What a new completion queue should be like.
#[non_exhaustive]
pub struct CqInit {
    /// The least number of entries; not 0. The driver sets it to the number that there are.
    pub entries: u32,
    /// The completion vector. A kernel client's has not been checked.
    pub vector: u32,
    /// For telling the queue's owner of completions.
    pub notifier: Arc<Notifier>,
    /// Completions should have timestamps. Only a process asks for that, and only of a device
    /// that has a [mask](crate::DeviceAttr::timestamp_mask) for them.
    pub timestamps: bool,
}

pub(crate) fn ops<T: Operations>() -> &'static bindings::ib_device_ops {
    ops! {
        create_user_cq: Some(create_cq::<T>),
        pre_destroy_cq: Some(pre_destroy_cq::<T>),
        destroy_cq: Some(destroy_cq::<T>),
        size_ib_cq: size_of::<CqObject<T>>(),
    }
}

/// The attributes by which a process offers memory of its own for the ring.
const OWN_BUFFER: [u32; 5] = [
    bindings::uverbs_attrs_create_cq_cmd_attr_ids_UVERBS_ATTR_CREATE_CQ_BUFFER_LENGTH,
    bindings::uverbs_attrs_create_cq_cmd_attr_ids_UVERBS_ATTR_CREATE_CQ_BUFFER_OFFSET,
    bindings::uverbs_attrs_create_cq_cmd_attr_ids_UVERBS_ATTR_CREATE_CQ_BUFFER_VA,
    bindings::uverbs_attrs_create_cq_cmd_attr_ids_UVERBS_ATTR_CREATE_CQ_BUFFER_FD,
    bindings::uverbs_attrs_create_cq_cmd_attr_ids_UVERBS_ATTR_CREATE_CQ_BUF_UMEM,
];

/// Makes a CQ in the memory that a process offers. It takes the arguments of `create_user_cq`.
pub(crate) type Maker = unsafe fn(
    *mut bindings::ib_cq,
    &bindings::ib_cq_init_attr,
    *mut bindings::uverbs_attr_bundle,
) -> Result;

/// # Safety
///
/// Only for the core to call, as `create_cq` or `create_user_cq` of a device of `T`.
pub(crate) unsafe extern "C" fn create_cq<T: Operations>(
    cq: *mut bindings::ib_cq,
    attr: *const bindings::ib_cq_init_attr,
    attrs: *mut bindings::uverbs_attr_bundle,
) -> c_int {
    // SAFETY: The core passes valid attributes, and a CQ whose registered device is set.
    let (attr, state) = unsafe { (&*attr, Device::<T>::state((*cq).device)) };
    let udata = match attrs.is_null() {
        true => ptr::null_mut(),
        // SAFETY: They are the attributes of the running system call.
        false => unsafe { bindings::uverbs_attr_bundle_udata(attrs) },
    };
    // SAFETY: The udata is null, or belongs to the running system call.
    let result = match unsafe { Udata::refuse_attributes(udata, &OWN_BUFFER) } {
        // SAFETY: The arguments are the core's.
        Ok(()) => unsafe {
            create(cq, attr, udata, |driver: &T, init, user, place| {
                place.fill(driver.create_cq(init, user))
            })
        },
        Err(refused) => state.makers.cq_in_buffer.ok_or(refused).and_then(|make| {
            // SAFETY: Likewise, and only a system call has attributes. The maker is that of `T`.
            unsafe { make(cq, attr, attrs) }
        }),
    };
    status(result)
}

/// # Safety
///
/// `cq` and `attr` are what the core gave to a verb that makes a CQ for a device of `T`. `udata` is
/// null, or belongs to the running system call.
unsafe fn create<T: Operations>(
    cq: *mut bindings::ib_cq,
    attr: &bindings::ib_cq_init_attr,
    udata: *mut bindings::ib_udata,
    build: impl FnOnce(&T, &mut CqInit, Option<&mut User<'_, T>>, Place<'_, T::Cq>) -> Result<Filled>,
) -> Result {
    // SAFETY: The core has set the CQ's device, whose attributes no longer change.
    let has_clock = unsafe { (*(*cq).device).attrs.timestamp_mask } != 0;
    let timestamps = has_clock
        && !udata.is_null()
        && attr.flags
            == bindings::ib_uverbs_ex_create_cq_flags_IB_UVERBS_CQ_FLAGS_TIMESTAMP_COMPLETION;
    // A driver is not told of other flags, so it would ignore what the caller asked for.
    if attr.flags != 0 && !timestamps {
        return Err(EOPNOTSUPP);
    }
    let for_user = !udata.is_null();
    let subscription = Subscription::new(for_user)?;
    let poller = if for_user {
        None
    } else {
        Some(Poller::new(cq, subscription.notifier())?)
    };
    let mut init = CqInit {
        entries: attr.cqe,
        vector: attr.comp_vector,
        notifier: subscription.notifier().clone(),
        timestamps,
    };
    // SAFETY: The core passes an allocation of the size that the table names with its device set,
    // which it does not touch meanwhile. It destroys a user's CQ before its context, and every CQ
    // before the device. The subscription is dropped with the CQ's Rust part.
    unsafe {
        CqObject::<T>::create(
            cq,
            (*cq).device,
            udata,
            Extra {
                subscription,
                poller,
            },
            |driver: &T, user, place| build(driver, &mut init, user, place),
        )?;
        (*cq).cqe = init.entries.try_into().unwrap_or(c_int::MAX);
        let queue = &Device::<T>::state((*cq).device).notify_queue;
        let subscription = &CqObject::<T>::get(cq).extra.subscription;
        subscription.open(cq, queue);
        // The core has set up all that its handlers for a process use before calling the driver.
        if for_user {
            subscription.release_events();
        }
    }
    Ok(())
}

/// # Safety
///
/// Only for the core to call, as the operation of this name of a device of `T`.
unsafe extern "C" fn pre_destroy_cq<T: Operations>(cq: *mut bindings::ib_cq) -> c_int {
    // SAFETY: The core passes a live CQ.
    unsafe { CqObject::<T>::get(cq) }.extra.subscription.close();
    0
}

/// # Safety
///
/// `cq` is a live CQ of a device of `T` that no queue uses, and `udata` is null or belongs to the
/// running system call. Once this succeeds, the core does not use it again.
unsafe extern "C" fn destroy_cq<T: Operations>(
    cq: *mut bindings::ib_cq,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes a CQ that no QP uses. A handler may still be polling it, so that is
    // waited for before anything is dropped.
    unsafe {
        if let Err(why) = CqObject::<T>::ask(cq, (*cq).device, udata, T::try_destroy_cq) {
            return why.to_errno();
        }
        pre_destroy_cq::<T>(cq);
        CqObject::<T>::destroy(cq)
    }
}

/// A driver whose processes can bring a completion queue's memory, such as a GPU's.
pub trait CqBuffers: Operations {
    /// Makes a completion queue whose ring is in `buffer`.
    fn create_cq_in(
        &self,
        buffer: UserBuffer<'_>,
        init: &mut CqInit,
        user: &mut User<'_, Self>,
    ) -> impl PinInit<Self::Cq, Error>;
}

impl<T: CqBuffers> Builder<'_, T> {
    /// Takes a process's offer of memory for a CQ, which is otherwise `EOPNOTSUPP`.
    pub fn cq_buffers(mut self) -> Self {
        self.makers().cq_in_buffer = Some(create_in_buffer::<T>);
        self
    }
}

/// # Safety
///
/// The arguments are those of `create_user_cq` of a device of `T`, in a system call.
unsafe fn create_in_buffer<T: CqBuffers>(
    cq: *mut bindings::ib_cq,
    attr: &bindings::ib_cq_init_attr,
    attrs: *mut bindings::uverbs_attr_bundle,
) -> Result {
    // SAFETY: The attributes are those of the running call, which makes a CQ.
    unsafe {
        let buffer = UserBuffer::new(attrs, None);
        let udata = bindings::uverbs_attr_bundle_udata(attrs);
        create(cq, attr, udata, |driver: &T, init, user, place| {
            place.fill(driver.create_cq_in(buffer, init, user.ok_or(EINVAL)?))
        })
    }
}

/// A driver whose processes can resize their completion queues.
pub trait ResizeCq: Operations {
    /// Gives `cq` at least `entries`, which is not 0, and returns how many it has.
    fn resize_cq(&self, cq: &Self::Cq, entries: u32, udata: &Udata) -> Result<u32>;
}

impl<T: ResizeCq> Builder<'_, T> {
    /// Offers `ibv_resize_cq`.
    pub fn resize_cq(self) -> Self {
        self.with(ops! { resize_user_cq: Some(resize_user_cq::<T>), })
    }
}

/// # Safety
///
/// `cq` is a live CQ of a device of `T`, and `udata` belongs to the running system call.
unsafe extern "C" fn resize_user_cq<T: ResizeCq>(
    cq: *mut bindings::ib_cq,
    entries: c_uint,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes a live CQ and this call's udata.
    let (driver, data, udata) = unsafe {
        (
            Device::<T>::driver((*cq).device),
            CqObject::<T>::data(cq),
            Udata::from_raw(udata),
        )
    };
    let resized = udata
        .ok_or(EINVAL)
        .and_then(|udata| driver.resize_cq(data, entries, udata));
    status(resized.map(|entries| {
        // SAFETY: The CQ is live. The core reads the field at any time, so the write is volatile.
        unsafe { (&raw mut (*cq).cqe).write_volatile(entries.try_into().unwrap_or(c_int::MAX)) }
    }))
}

/// A driver whose completion queues can hold their events back.
pub trait CqModeration: Operations {
    /// Has an event of `cq` wait for `count` completions, but for at most `period` microseconds.
    ///
    /// The core has not checked them against the
    /// [limits](crate::DeviceAttr::max_cq_moderation_count).
    fn moderate_cq(&self, cq: &Self::Cq, count: u16, period: u16) -> Result;
}

impl<T: CqModeration> Builder<'_, T> {
    /// Offers `ibv_modify_cq` and `rdma_set_cq_moderation`.
    pub fn cq_moderation(self) -> Self {
        self.with(ops! { modify_cq: Some(modify_cq::<T>), })
    }
}

/// # Safety
///
/// `cq` is a live CQ of a device of `T`.
unsafe extern "C" fn modify_cq<T: CqModeration>(
    cq: *mut bindings::ib_cq,
    count: u16,
    period: u16,
) -> c_int {
    // SAFETY: The core passes a live CQ, whose device is registered.
    let (driver, data) = unsafe { (Device::<T>::driver((*cq).device), CqObject::<T>::data(cq)) };
    status(driver.moderate_cq(data, count, period))
}
