// SPDX-License-Identifier: GPL-2.0

//! A device's state, and the way to it from the `struct ib_device` that the RDMA core passes to
//! verbs.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use super::{
    health::{IsAlive, Monitor},
    ioctl::DriverDef,
    operations::Invariant,
    stats::StatDescs, //
};
#[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
use crate::objects::odp;
use crate::{
    bindings,
    objects::{
        binding::{Binding, DeviceHeader},
        notifier::NotifyQueue,
        roce_port::{Pairing, Port}, //
    },
    support::Periodic,
};
use core::marker::PhantomData;
use kernel::{
    device::{self, Bound},
    prelude::*,
    sync::Arc, //
};

/// Creates one kind of QP, given the arguments of the `create_qp` operation.
pub(super) type CreateQp = unsafe fn(
    *mut bindings::ib_qp,
    &mut bindings::ib_qp_init_attr,
    *mut bindings::ib_udata,
) -> Result;

/// Creates one kind of SRQ, given the arguments of the `create_srq` operation.
pub(super) type CreateSrq = unsafe fn(
    *mut bindings::ib_srq,
    &mut bindings::ib_srq_init_attr,
    *mut bindings::ib_udata,
) -> Result;

/// What the calls on a [`Builder`](crate::Builder) add to the verbs that every device has.
///
/// `create_qp` knows only that a driver implements [`Operations`](crate::Operations). So it reaches
/// the methods of `SrqOperations` and `XrcOperations` through these pointers, which are for the
/// device's own driver. A field is `None` unless the driver has enabled its feature.
#[derive(Default)]
pub(super) struct Features {
    pub(super) create_qp_with_srq: Option<CreateQp>,
    pub(super) create_xrc_tgt_qp: Option<CreateQp>,
    pub(super) create_xrc_srq: Option<CreateSrq>,
    /// The device's on-demand paging MRs. Without this table, `query_device` reports no ODP.
    #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
    pub(super) odp_mrs: Option<Arc<odp::MrTable>>,
}

/// What this crate keeps for a device, and the state of its driver `T`.
///
/// The fields are dropped in the order of their declaration. `roce` and `monitor` can call the
/// driver until they are dropped, so they come before `driver`.
#[pin_data]
pub(super) struct State<T> {
    /// Tracks whether the device's parent is still bound to its driver.
    pub(super) binding: Arc<Binding>,
    pub(super) device_stats: StatDescs,
    pub(super) port_stats: StatDescs,
    /// What the driver adds to the uverbs ioctl interface.
    pub(super) driver_def: DriverDef,
    pub(super) features: Features,
    /// Keeps a RoCE port paired with its netdev. `None` for any other device.
    pub(super) roce: Option<Pairing>,
    /// The workqueue on which deferred calls of CQs' completion handlers run.
    pub(super) notify_queue: NotifyQueue,
    /// Asks the driver periodically whether the device is alive.
    #[pin]
    pub(super) monitor: Periodic<Monitor>,
    #[pin]
    pub(super) driver: T,
    /// The device's table of operations is for exactly `T`, so the state must not be coerced to
    /// that of a subtype or a supertype.
    _operations: Invariant<T>,
}

impl<T> State<T> {
    pub(super) fn new(
        parent: &device::Device<Bound>,
        is_alive: Option<IsAlive>,
        driver: impl PinInit<T, Error>,
    ) -> Result<Pin<KBox<Self>>> {
        KBox::try_pin_init(
            try_pin_init!(Self {
                binding: Binding::new(parent)?,
                device_stats: StatDescs::default(),
                port_stats: StatDescs::default(),
                driver_def: DriverDef::default(),
                features: Features::default(),
                roce: None,
                notify_queue: NotifyQueue::new()?,
                monitor <- Periodic::new(Monitor::new(is_alive), kernel::static_lock_class!()),
                driver <- driver,
                _operations: PhantomData,
            }),
            GFP_KERNEL,
        )
    }

    /// Returns the device's port if it is a RoCE port.
    pub(super) fn roce_port(&self) -> Option<&Port> {
        self.roce.as_ref().map(Pairing::port)
    }
}

/// The core's allocation for a device of the driver `T`.
///
/// The core can keep the allocation after the driver has gone, and calls no destructor for the
/// allocation. So the state is allocated apart, and belongs to the [`Builder`](crate::Builder), and
/// then to the [`Registration`](crate::Registration).
///
/// # Invariants
///
/// `state` is set before the device's registration begins, and is valid until the state is dropped.
/// That is after `ib_unregister_device` has returned, and so after the core's last call of a verb.
#[repr(C)]
pub(super) struct Device<T> {
    /// The `struct ib_device`, and a pointer to the state's `binding`.
    header: DeviceHeader,
    state: *const State<T>,
}

impl<T> Device<T> {
    /// Points a device at its state.
    ///
    /// # Safety
    ///
    /// `raw` is an allocation for a `Device<T>` that nothing else uses yet. `state` is dropped only
    /// when the device is not registered.
    pub(super) unsafe fn set_state(raw: *mut bindings::ib_device, state: Pin<&State<T>>) {
        let this = raw.cast::<Self>();
        // SAFETY: The allocation has the size of a `Self`, and nothing else uses it.
        unsafe { (*this).header.binding = Arc::as_ptr(&state.binding) };
        // SAFETY: The allocation has the size of a `Self`, and nothing else uses it.
        // INVARIANT: The state is pinned, and outlives the registration.
        unsafe { (*this).state = state.get_ref() };
    }

    /// Borrows a device's state.
    ///
    /// # Safety
    ///
    /// `raw` is a `Device<T>`, and one of its verbs runs for all of `'a`.
    pub(super) unsafe fn state<'a>(raw: *mut bindings::ib_device) -> &'a State<T> {
        // SAFETY: `raw` is a `Device<T>`, whose `state` is constant once it is set.
        let state = unsafe { (*raw.cast::<Self>()).state };
        // SAFETY: By the type's invariant the state is valid while a verb runs. It is only shared
        // during that time.
        unsafe { &*state }
    }

    /// Borrows a device's driver, and no other part of the state.
    ///
    /// # Safety
    ///
    /// `raw` is a `Device<T>` whose state has been set, and whose driver is not dropped during
    /// `'a`.
    pub(super) unsafe fn driver<'a>(raw: *mut bindings::ib_device) -> &'a T {
        // SAFETY: `raw` is a `Device<T>`, whose `state` is constant once it is set.
        let state = unsafe { (*raw.cast::<Self>()).state };
        // SAFETY: The driver is valid for `'a`, and is only ever shared.
        unsafe { &(*state).driver }
    }
}
