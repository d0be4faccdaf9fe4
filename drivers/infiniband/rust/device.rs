// SPDX-License-Identifier: GPL-2.0

//! A device's allocation, and its registration with the core.

use crate::{
    ah,
    attr,
    binding::Binding,
    bindings,
    context,
    counters,
    cq,
    health,
    ioctl,
    mr,
    pd,
    port,
    qp,
    roce,
    srq,
    support::AsRaw,
    support::Periodic,
    Identity,
    Operations, //
};
use core::{marker::PhantomData, ptr::NonNull};
use kernel::{
    device::{self, Bound},
    error::to_result,
    prelude::*,
    sync::Arc,
    types::Opaque, //
};

/// Makes a type invariant in the driver's type `T`.
///
/// A subtype of `T` can have other objects and other verbs, or objects that borrow for longer. So
/// what was made for one driver must not be coerced to stand for the other.
pub(crate) type Exactly<T> = PhantomData<fn(T) -> T>;

/// How to make the kinds of object that optional families add to a verb.
#[derive(Default)]
pub(crate) struct Makers {
    pub(crate) cq_in_buffer: Option<cq::Maker>,
    pub(crate) qp_on_srq: Option<qp::Maker>,
    pub(crate) xrc_target: Option<qp::Maker>,
    pub(crate) xrc_srq: Option<srq::Maker>,
    #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
    pub(crate) on_demand: Option<(crate::odp::Maker, Arc<crate::odp::Regions>)>,
    #[cfg(not(CONFIG_INFINIBAND_ON_DEMAND_PAGING))]
    pub(crate) on_demand: Option<core::convert::Infallible>,
}

/// What this crate keeps for a device, and the driver's state.
#[pin_data]
pub(crate) struct State<T> {
    /// That of the parent.
    binding: Arc<Binding>,
    pub(crate) counters: counters::Names,
    pub(crate) ioctls: ioctl::Tables,
    pub(crate) makers: Makers,
    /// It is dropped before `driver`, which it calls.
    pub(crate) port: Option<roce::Pairing>,
    pub(crate) notify_queue: cq::NotifyQueue,
    #[pin]
    pub(crate) monitor: Periodic<health::Monitor>,
    #[pin]
    pub(crate) driver: T,
    /// The device's operations are those of this very type.
    _operations: Exactly<T>,
}

impl<T> State<T> {
    /// Events go out only while the device is registered.
    fn set_registered(&self, registered: bool) {
        self.monitor.job().set_registered(registered);
        self.port
            .iter()
            .for_each(|port| port.port.set_live(registered));
    }
}

/// The core's allocation for a device.
///
/// The core may keep it after the driver has gone, and has no destructor for it. So the state is
/// elsewhere, and belongs to the [`Builder`] and then the [`Registration`].
///
/// # Invariants
///
/// `state` is valid from before `ib_register_device` until `ib_unregister_device` has returned.
/// The core runs operations only in that time. `binding` is the state's.
#[repr(C)]
pub(crate) struct Device<T> {
    core: Opaque<bindings::ib_device>,
    /// Apart from `state`, so that it can be found without knowing `T`, and after the state is gone.
    binding: *const Binding,
    state: *const State<T>,
}

/// The binding of a device's parent, as [`Arc::as_ptr`] gives it. The state has a reference to it.
///
/// # Safety
///
/// `raw` is a [`Device`] of any driver that is or has been registered, and is still allocated.
pub(crate) unsafe fn binding_of(raw: *mut bindings::ib_device) -> *const Binding {
    // SAFETY: The field's place does not depend on the driver's type, and it no longer changes.
    unsafe { (*raw.cast::<Device<()>>()).binding }
}

impl<T> Device<T> {
    /// # Safety
    ///
    /// `raw` is a `Device<T>` that stays registered for `'a`, as it does while an operation runs.
    pub(crate) unsafe fn state<'a>(raw: *mut bindings::ib_device) -> &'a State<T> {
        // SAFETY: By the type's invariant the state is valid while the device is registered.
        unsafe { &*(*raw.cast::<Self>()).state }
    }

    /// # Safety
    ///
    /// `raw` is a `Device<T>` that stays registered for `'a`.
    pub(crate) unsafe fn driver<'a>(raw: *mut bindings::ib_device) -> &'a T {
        // SAFETY: The requirements are the same.
        &unsafe { Self::state(raw) }.driver
    }
}

/// Owns the first reference to an `ib_device`.
///
/// # Invariants
///
/// The pointer came from `ib_alloc_device`, and the device is not registered when this is dropped.
struct Allocation(NonNull<bindings::ib_device>);

// SAFETY: The core's functions that take a device can be called from any thread.
unsafe impl Send for Allocation {}
// SAFETY: A shared reference gives only the pointer.
unsafe impl Sync for Allocation {}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: By the type's invariant.
        unsafe { bindings::ib_dealloc_device(self.0.as_ptr()) };
    }
}

/// A device that is not registered yet.
pub struct Builder<'a, T: Operations> {
    pub(crate) state: Pin<KBox<State<T>>>,
    allocation: Allocation,
    parent: *mut bindings::device,
    _bound: PhantomData<&'a device::Device<Bound>>,
}

impl<'a, T: Operations> Builder<'a, T> {
    /// Makes a device that does its DMA as `parent`, with the verbs of [`Operations`].
    ///
    /// `EINVAL` if the parent's bus has not set it up for DMA.
    pub fn new(
        parent: &'a device::Device<Bound>,
        identity: &Identity,
        driver: impl PinInit<T, Error>,
    ) -> Result<Self> {
        // The core tracks a QP by a key that has one byte for its port.
        if !(1..=u8::MAX.into()).contains(&identity.ports) || identity.completion_vectors == 0 {
            return Err(EINVAL);
        }
        // SAFETY: The parent is valid, and its bus has set this field before binding it.
        if unsafe { (*parent.as_raw()).dma_parms }.is_null() {
            return Err(EINVAL);
        }
        let state = KBox::try_pin_init(
            try_pin_init!(State {
                binding: Binding::new(parent)?,
                counters: Default::default(),
                ioctls: Default::default(),
                makers: Default::default(),
                port: None,
                notify_queue: cq::NotifyQueue::new()?,
                monitor <- Periodic::new(health::Monitor::new(), kernel::static_lock_class!()),
                driver <- driver,
                _operations: PhantomData,
            }),
            GFP_KERNEL,
        )?;
        // SAFETY: The size is at least that of an `ib_device`.
        let raw = unsafe { bindings::ib_alloc_device_sized(size_of::<Device<T>>()) };
        // INVARIANT: The device is new.
        let allocation = Allocation(NonNull::new(raw).ok_or(ENOMEM)?);
        let parent = parent.as_raw();

        // SAFETY: The allocation has the size of a `Device<T>`, and no one else knows of it.
        unsafe {
            (*raw).node_type = identity.node_type as u8;
            (*raw).node_guid = u64::from_ne_bytes(identity.guid);
            (*raw).phys_port_cnt = identity.ports;
            (*raw).num_comp_vectors = identity.completion_vectors.into();
            (*raw).ops.owner = kernel::module::this_module::<T::OwnerModule>().as_ptr();
            (*bindings::ib_device_dev(raw)).parent = parent;
        }
        let builder = Self {
            state,
            allocation,
            parent,
            _bound: PhantomData,
        };
        let identity = ops! {
            driver_id: T::DRIVER_ID,
            uverbs_abi_ver: T::ABI_VERSION,
        };
        let tables = [
            identity,
            attr::ops::<T>(),
            port::ops::<T>(),
            context::ops::<T>(),
            pd::ops::<T>(),
            ah::ops::<T>(),
            cq::ops::<T>(),
            qp::ops::<T>(),
            mr::ops::<T>(),
        ];
        Ok(tables.into_iter().fold(builder, Self::with))
    }

    pub(crate) fn raw(&self) -> *mut bindings::ib_device {
        self.allocation.0.as_ptr()
    }

    pub(crate) fn makers(&mut self) -> &mut Makers {
        self.state.as_mut().project().makers
    }

    /// Adds operations, which must be those of a `Device<T>`.
    pub(crate) fn with(self, ops: &bindings::ib_device_ops) -> Self {
        // SAFETY: The device is valid and not registered; the table is copied.
        unsafe { bindings::ib_set_device_ops(self.raw(), ops) };
        self
    }

    /// Makes the device known. The core replaces a `%d` in `name` with a free number.
    ///
    /// # Safety
    ///
    /// The registration must be dropped, not forgotten, before the lifetimes in `T` and `'a` end.
    pub unsafe fn register(mut self, name: &CStr) -> Result<Registration<'a, T>> {
        // The core uses the name as a format.
        let mut directives = name.to_bytes().split(|&byte| byte == b'%').skip(1);
        if directives
            .next()
            .is_some_and(|rest| !rest.starts_with(b"d"))
            || directives.next().is_some()
        {
            return Err(EINVAL);
        }
        let raw = self.raw();
        // SAFETY: The allocation is a `Device<T>` that no one else knows of.
        // INVARIANT: The state is pinned, and `Registration` drops it only after unregistering.
        unsafe { (*raw.cast::<Device<T>>()).state = &*self.state };
        // SAFETY: The same holds for this field.
        unsafe { (*raw.cast::<Device<T>>()).binding = Arc::as_ptr(&self.state.binding) };

        if let Some(pairing) = self.state.as_mut().project().port {
            // SAFETY: The state is dropped here on failure, or else with the registration.
            unsafe { pairing.start() }?;
        }
        // Clients may already wait for the device while it is being registered.
        // SAFETY: `raw` holds this state, and every way out of here stops the monitor.
        unsafe {
            self.state.monitor.job().set_device(raw);
            self.state.monitor.start();
        }
        // SAFETY: The device is set up, and `parent` is bound and can do DMA.
        let result = to_result(unsafe {
            bindings::ib_register_device(raw, name.as_char_ptr(), self.parent)
        });
        result.inspect_err(|_| self.state.monitor.stop())?;
        self.state.set_registered(true);
        // INVARIANT: The device has just been registered.
        Ok(Registration {
            state: self.state,
            allocation: self.allocation,
            _bound: PhantomData,
        })
    }
}

/// A registered device.
///
/// Dropping it destroys every object, those of processes that still have the device open too, and
/// then the driver's state.
///
/// # Invariants
///
/// The device is registered, and points to `state`.
pub struct Registration<'a, T: Operations> {
    state: Pin<KBox<State<T>>>,
    allocation: Allocation,
    _bound: PhantomData<&'a device::Device<Bound>>,
}

impl<T: Operations> Drop for Registration<'_, T> {
    fn drop(&mut self) {
        // The monitor goes on meanwhile: a client that is leaving may wait for a dead device.
        self.state.set_registered(false);
        // SAFETY: By the type's invariant the device is registered.
        unsafe { bindings::ib_unregister_device(self.allocation.0.as_ptr()) };
        self.state.monitor.stop();
    }
}
