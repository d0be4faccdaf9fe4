// SPDX-License-Identifier: GPL-2.0

//! Completion queues, and the calls to their owners' handlers.

use crate::{
    bindings,
    device::Device,
    link,
    object::{status, Object},
    Builder,
    Operations,
    Udata, //
};
use core::ptr;
use kernel::{
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
    types::Opaque, //
};

pub(crate) type CqObject<T> = Object<bindings::ib_cq, <T as Operations>::Cq, Subscription>;

/// What a new completion queue should be like.
#[non_exhaustive]
pub struct CqInit {
    /// The least number of entries; not 0. The driver sets it to the number that there are.
    pub entries: u32,
    /// The completion vector. A kernel client's has not been checked.
    pub vector: u32,
    /// For telling the queue's owner of completions.
    pub notifier: Arc<Notifier>,
}

/// # Invariants
///
/// The pointer is null, or its CQ is valid.
struct Target(*mut bindings::ib_cq);

// SAFETY: A completion handler can be called from any thread.
unsafe impl Send for Target {}

/// Calls a completion queue's handler: never twice at once, and never once the queue is going.
#[pin_data]
#[repr(C)]
pub struct Notifier {
    /// First, so that the work's address is the notifier's.
    #[pin]
    work: Opaque<bindings::work_struct>,
    /// Held while the handler runs.
    #[pin]
    target: SpinLockIrq<Target>,
    /// Whether the work may be queued. It has its own lock because handlers run verbs.
    #[pin]
    open: SpinLockIrq<bool>,
}

// SAFETY: The workqueue's functions can be called from any thread.
unsafe impl Send for Notifier {}
// SAFETY: The workqueue's functions do their own locking.
unsafe impl Sync for Notifier {}

impl Notifier {
    /// Calls the handler now. This is for interrupt handlers; in a verb it could deadlock.
    pub fn notify(&self) {
        let target = self.target.lock();
        let cq = target.0;
        if !cq.is_null() {
            // SAFETY: By the invariant of `Target` the CQ is valid while the lock is held. Its
            // handler expects its own context.
            unsafe {
                (*cq)
                    .comp_handler
                    .map(|handler| handler(cq, (*cq).cq_context))
            };
        }
    }

    /// Tells the queue's owner that it has overrun. This is for interrupt handlers too.
    pub fn report_overrun(&self) {
        let target = self.target.lock();
        let cq = target.0;
        if !cq.is_null() {
            // SAFETY: By the invariant of `Target` the CQ is valid while the lock is held.
            unsafe {
                link::deliver(
                    cq,
                    ((*cq).device, (*cq).event_handler, (*cq).cq_context),
                    bindings::IB_EVENT_CQ_ERR,
                )
            };
        }
    }

    /// Has the handler called soon. This works in any context, verbs included.
    pub fn notify_later(&self) {
        let open = self.open.lock();
        if *open {
            // SAFETY: The work is initialised. `Subscription::close` cancels it, after which it is
            // not queued again, and holds a reference to `self` until then.
            unsafe { bindings::rdma_rs_queue_work(self.work.get()) };
        }
    }

    /// # Safety
    ///
    /// Only for the workqueue to call, with the work of a [`Notifier`].
    unsafe extern "C" fn run(work: *mut bindings::work_struct) {
        // SAFETY: A notifier starts with its work, and lives until the work has been cancelled.
        unsafe { &*work.cast::<Self>() }.notify();
    }
}

/// Ties a [`Notifier`] to its queue, until it is closed or dropped.
pub(crate) struct Subscription(Arc<Notifier>);

impl Subscription {
    /// # Safety
    ///
    /// `cq` outlives the subscription.
    unsafe fn new(cq: *mut bindings::ib_cq) -> Result<Self> {
        let notifier = pin_init!(Notifier {
            // SAFETY: The slot is valid for writes and pinned.
            work <- Opaque::ffi_init(|work| unsafe { bindings::rdma_rs_init_work(work, Some(Notifier::run)) }),
            // INVARIANT: `close` clears the pointer before the CQ goes.
            target <- new_spinlock_irq!(Target(cq)),
            open <- new_spinlock_irq!(true),
        });
        Ok(Self(Arc::pin_init(notifier, GFP_KERNEL)?))
    }

    fn close(&self) {
        *self.0.open.lock() = false;
        self.0.target.lock().0 = ptr::null_mut();
        // SAFETY: The work is initialised.
        unsafe { bindings::cancel_work_sync(self.0.work.get()) };
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.close();
    }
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
const OWN_BUFFER: [u32; 3] = [
    bindings::UVERBS_ATTR_CREATE_CQ_BUFFER_VA,
    bindings::UVERBS_ATTR_CREATE_CQ_BUFFER_FD,
    bindings::UVERBS_ATTR_CREATE_CQ_BUF_UMEM,
];

/// # Safety
///
/// Only for the core to call, as `create_cq` or `create_user_cq` of a device of `T`.
pub(crate) unsafe extern "C" fn create_cq<T: Operations>(
    cq: *mut bindings::ib_cq,
    attr: *const bindings::ib_cq_init_attr,
    attrs: *mut bindings::uverbs_attr_bundle,
) -> c_int {
    // SAFETY: The core passes valid attributes.
    let attr = unsafe { &*attr };
    let (mut udata, mut own_buffer) = (ptr::null_mut(), false);
    if !attrs.is_null() {
        // SAFETY: They are the attributes of the running system call.
        unsafe {
            udata = bindings::rdma_rs_attrs_udata(attrs);
            own_buffer = OWN_BUFFER
                .iter()
                .any(|&id| bindings::rdma_rs_attr_is_valid(attrs, id as u16));
        }
    }
    // A driver is told of neither, so it would ignore what the caller asked for.
    if attr.flags != 0 || own_buffer {
        return EOPNOTSUPP.to_errno();
    }
    // SAFETY: The subscription is dropped with the CQ's Rust part, or if making that fails.
    status(unsafe { Subscription::new(cq) }.and_then(|subscription| {
        let mut init = CqInit {
            entries: attr.cqe,
            vector: attr.comp_vector,
            notifier: subscription.0.clone(),
        };
        // SAFETY: The core passes an allocation of the size that the table names with its device
        // set, which it does not touch meanwhile. It destroys a user's CQ before its context.
        unsafe {
            CqObject::<T>::create(
                cq,
                (*cq).device,
                udata,
                subscription,
                |driver: &T, user, place| place.fill(driver.create_cq(&mut init, user)),
            )?;
            (*cq).cqe = init.entries.try_into().unwrap_or(c_int::MAX);
        }
        Ok(())
    }))
}

/// # Safety
///
/// Only for the core to call, as the operation of this name of a device of `T`.
unsafe extern "C" fn pre_destroy_cq<T: Operations>(cq: *mut bindings::ib_cq) -> c_int {
    // SAFETY: The core passes a live CQ.
    unsafe { CqObject::<T>::get(cq) }.extra.close();
    0
}

/// # Safety
///
/// As for [`pre_destroy_cq`].
unsafe extern "C" fn destroy_cq<T: Operations>(
    cq: *mut bindings::ib_cq,
    _: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes a CQ that no QP uses. A handler may still be polling it, so that is
    // waited for before anything is dropped.
    unsafe {
        pre_destroy_cq::<T>(cq);
        CqObject::<T>::destroy(cq)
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
/// As for [`pre_destroy_cq`].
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
