// SPDX-License-Identifier: GPL-2.0

//! Allocates a device, gives it a driver's operations, and registers it with the RDMA core.
//!
//! `Adapter<T>` has the C functions that call the driver `T`. A `State<T>` holds the driver and
//! what this crate keeps for the device. A `Device<T>` is the `struct ib_device`, extended with a
//! pointer to that state.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use super::{
    adapter::Adapter,
    health::IsAlive,
    ioctl::{self, Method},
    operations::{
        self,
        comp_cntr::CompCntrOperations,
        mw::MwOperations,
        srq::SrqOperations,
        xrc::XrcOperations,
        Operations, //
    },
    state::{Device, Features, State},
    stats::StatDescs,
};
#[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
use crate::objects::odp;
use crate::{
    bindings,
    objects::roce_port::{Pairing, Port, PortOwner},
    support::AsRaw,
    values::{
        device_attr::{DeviceCapFlag, Identity},
        ioctl::OutputAttr, //
    },
};
use core::{iter, marker::PhantomData, ptr::NonNull};
use kernel::{
    device::{self, Bound},
    error::to_result,
    prelude::*,
    sync::Arc, //
};

/// The core's resource tracker has only one byte for the number of a QP's port, and warns of more.
const MAX_PORTS: u32 = 255;

/// The first reference to an `ib_device`.
///
/// # Invariants
///
/// The pointer is from `ib_alloc_device`, and the device is not registered when this is dropped.
struct Allocation(NonNull<bindings::ib_device>);

// SAFETY: Any thread can call the core's functions that take a device.
unsafe impl Send for Allocation {}
// SAFETY: A shared reference gives nothing but the pointer.
unsafe impl Sync for Allocation {}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: By the type's invariant, the device is from `ib_alloc_device` and not registered.
        unsafe { bindings::ib_dealloc_device(self.0.as_ptr()) };
    }
}

/// Returns whether `name` is a format with no conversion, or with a single `%d`.
fn is_valid_name(name: &CStr) -> bool {
    let mut conversions = name.to_bytes().split(|&byte| byte == b'%').skip(1);
    let Some(first) = conversions.next() else {
        return true;
    };
    first.starts_with(b"d") && conversions.next().is_none()
}

/// A device that is not registered yet.
///
/// # Invariants
///
/// `allocation` is a `Device<T>` that nothing else refers to, and whose operations are those of
/// `Adapter<T>`. `parent` is bound for `'a`, and can do DMA.
pub struct Builder<'a, T: Operations> {
    /// The state can call into the `ib_device` until it is dropped, so it is declared, and dropped,
    /// before `allocation`.
    state: Pin<KBox<State<T>>>,
    allocation: Allocation,
    parent: *mut bindings::device,
    _bound: PhantomData<&'a device::Device<Bound>>,
}

impl<'a, T: Operations> Builder<'a, T> {
    /// Makes a device that does its DMA as `parent`, and has the verbs that `T` implements.
    ///
    /// Fails with `EINVAL` if `phys_port_cnt` or `num_comp_vectors` in `identity` is out of range,
    /// or if the parent's bus has not set it up for DMA.
    pub fn new(
        parent: &'a device::Device<Bound>,
        identity: &Identity,
        driver: impl PinInit<T, Error>,
    ) -> Result<Self> {
        const { operations::assert_consistent::<T>() };

        if !(1..=MAX_PORTS).contains(&identity.phys_port_cnt) || identity.num_comp_vectors == 0 {
            return Err(EINVAL);
        }
        // SAFETY: The parent is valid, and its bus sets this field before it binds a driver.
        let dma_parms = unsafe { (*parent.as_raw()).dma_parms };
        if dma_parms.is_null() {
            return Err(EINVAL);
        }

        let is_alive = T::HAS_IS_ALIVE.then_some(Adapter::<T>::is_alive as IsAlive);
        let state = State::new(parent, is_alive, driver)?;
        // SAFETY: A `Device<T>` starts with an `ib_device`, so it is at least as large.
        let raw = unsafe { bindings::ib_alloc_device_sized(size_of::<Device<T>>()) };
        // INVARIANT: The device is new, and has the size of a `Device<T>`.
        let mut builder = Self {
            state,
            allocation: Allocation(NonNull::new(raw).ok_or(ENOMEM)?),
            parent: parent.as_raw(),
            _bound: PhantomData,
        };
        builder.set_identity(identity);
        builder.add_ops(Adapter::<T>::ops());
        builder.add_hw_stats()?;
        builder.add_ioctls()?;
        Ok(builder)
    }

    fn as_raw(&self) -> *mut bindings::ib_device {
        self.allocation.0.as_ptr()
    }

    fn ib_device(&mut self) -> &mut bindings::ib_device {
        // SAFETY: By the type's invariant, the device is valid and nothing else refers to it.
        unsafe { self.allocation.0.as_mut() }
    }

    fn features(&mut self) -> &mut Features {
        self.state.as_mut().project().features
    }

    /// Adds one of the tables of `Adapter<T>` to the device's operations.
    fn add_ops(&mut self, ops: &bindings::ib_device_ops) {
        // SAFETY: By the type's invariant, the device is valid and not registered. The core copies
        // the table.
        unsafe { bindings::ib_set_device_ops(self.as_raw(), ops) };
    }

    fn add_ioctl(&mut self, method: Method) -> Result {
        self.state.as_mut().project().driver_def.add(method)
    }

    fn set_identity(&mut self, identity: &Identity) {
        // SAFETY: By the type's invariant, the device is valid.
        let dev = unsafe { bindings::ib_device_dev(self.as_raw()) };
        // SAFETY: `dev` is part of the device, which nothing else refers to.
        unsafe { (*dev).parent = self.parent };

        let device = self.ib_device();
        device.ops.owner = kernel::module::this_module::<T::OwnerModule>().as_ptr();
        device.node_type = identity.node_type as u8;
        device.node_guid = u64::from_ne_bytes(identity.node_guid);
        device.phys_port_cnt = identity.phys_port_cnt;
        device.num_comp_vectors = identity.num_comp_vectors.into();

        if let Some(node_desc) = identity.node_desc {
            // The field is zeroed, and needs no NUL if the text fills it.
            let length = node_desc.count_bytes().min(device.node_desc.len());
            device.node_desc[..length].copy_from_slice(&node_desc.to_bytes()[..length]);
            self.add_ops(Adapter::<T>::node_desc_ops());
        }
    }

    /// Asks the driver for the names of the device's counters and of the ports' counters, and
    /// offers each of the two sets to the core unless it is empty.
    fn add_hw_stats(&mut self) -> Result {
        let device_stats = StatDescs::new(self.state.driver.hw_device_stats_names())?;
        let port_stats = StatDescs::new(self.state.driver.hw_port_stats_names())?;
        if !device_stats.is_empty() {
            self.add_ops(Adapter::<T>::device_stats_ops());
        }
        if !port_stats.is_empty() {
            self.add_ops(Adapter::<T>::port_stats_ops());
        }
        let state = self.state.as_mut().project();
        *state.device_stats = device_stats;
        *state.port_stats = port_stats;
        Ok(())
    }

    /// Declares the ioctls of [`Operations::query_mr`] and [`Operations::query_ucontext`].
    fn add_ioctls(&mut self) -> Result {
        if let Some(query_mr) = T::QUERY_MR_METHOD {
            let handle = ioctl::mr_handle_attr(query_mr.handle_attr_id);
            let response_ids = query_mr.response_attr_ids.iter();
            let response = response_ids.map(|&id| ioctl::output_attr(OutputAttr::new::<u16>(id)));
            self.add_ioctl(Method::new(
                bindings::uverbs_default_objects_UVERBS_OBJECT_MR,
                query_mr.method_id,
                Some(Adapter::<T>::query_mr),
                Iterator::chain(iter::once(handle), response),
            )?)?;
        }
        if let Some(response) = T::QUERY_UCONTEXT_ATTR {
            self.add_ioctl(Method::new(
                bindings::uverbs_default_objects_UVERBS_OBJECT_DEVICE,
                bindings::uverbs_methods_device_UVERBS_METHOD_QUERY_CONTEXT as u16,
                None,
                [ioctl::output_attr(response)],
            )?)?;
        }
        Ok(())
    }

    /// Enables shared receive queues.
    pub fn srq(mut self) -> Self
    where
        T: SrqOperations,
    {
        self.features().create_qp_with_srq = Some(Adapter::<T>::create_qp_with_srq);
        self.add_ops(Adapter::<T>::srq_ops());
        self
    }

    /// Enables XRC, and with it shared receive queues.
    pub fn xrc(mut self) -> Self
    where
        T: XrcOperations,
    {
        self.features().create_xrc_srq = Some(Adapter::<T>::create_xrc_srq);
        self.features().create_xrc_tgt_qp = Some(Adapter::<T>::create_xrc_tgt_qp);
        self.add_ops(Adapter::<T>::xrc_ops());
        self.srq()
    }

    /// Enables memory windows.
    pub fn mw(mut self) -> Self
    where
        T: MwOperations,
    {
        self.add_ops(Adapter::<T>::mw_ops());
        self
    }

    /// Enables completion counters.
    pub fn comp_cntr(mut self) -> Result<Self>
    where
        T: CompCntrOperations,
    {
        const {
            assert!(
                T::HAS_QUERY_COMP_CNTR_CAPS,
                "implement query_comp_cntr_caps"
            )
        };

        let attr_ids = [T::BUFFER_ATTR_IDS.comp, T::BUFFER_ATTR_IDS.err];
        self.add_ioctl(Method::new(
            bindings::uverbs_default_objects_UVERBS_OBJECT_COMP_CNTR,
            bindings::uverbs_methods_comp_cntr_UVERBS_METHOD_COMP_CNTR_CREATE as u16,
            None,
            attr_ids.map(ioctl::buffer_desc_attr),
        )?)?;
        self.add_ops(Adapter::<T>::comp_cntr_ops());
        Ok(self)
    }

    /// Enables on-demand paging, with prefetching and the counters of `rdma statistic show mr`.
    ///
    /// This crate enters the device's on-demand paging MRs in `mrs`. The driver keeps a reference
    /// to that table, and reports the device's page faults to it.
    #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
    pub fn odp(mut self, mrs: &Arc<odp::MrTable>) -> Self {
        const { assert!(T::HAS_REG_ODP_MR, "implement reg_odp_mr") };

        self.features().odp_mrs = Some(mrs.clone());
        self.add_ops(Adapter::<T>::odp_ops());
        self
    }

    /// Makes the device's only port a RoCE v2 port.
    ///
    /// The port is paired with the netdev whose permanent address is `mac`, which may come and go.
    /// Virtual netdevs that inherit the address, as a VLAN does, are passed over. The core fills
    /// the GID table from the netdev, through [`Operations::add_gid`]. It also creates a QP of
    /// [`Type::Gsi`](crate::qp::Type::Gsi) during the registration, and AHs where it cannot sleep;
    /// see [`Operations::AH_MAY_SLEEP`].
    ///
    /// Fails with `EINVAL` if the device has several ports or `roce` has already been called, and
    /// with `EBUSY` if `port` has been given to a device before.
    pub fn roce(mut self, port: &Arc<Port>, mac: [u8; 6]) -> Result<Self> {
        const { assert!(T::HAS_ADD_GID, "implement add_gid and del_gid") };

        if self.ib_device().phys_port_cnt != 1 || self.state.roce.is_some() {
            return Err(EINVAL);
        }
        let owner = PortOwner {
            device: self.as_raw(),
            mac,
            set_mtu: Adapter::<T>::set_mtu,
        };
        // Pairing the port with its netdev takes a netdev notifier. Safe code can `mem::forget` a
        // builder, which would leave the notifier registered, so the pairing starts only in
        // `register`.
        *self.state.as_mut().project().roce = Some(Pairing::new(port, owner)?);
        self.add_ops(Adapter::<T>::roce_ops());
        Ok(self)
    }

    /// Returns the name of a method of the builder that the driver needs, but has not called.
    ///
    /// Rust cannot ask whether `T` implements a trait. So this takes a driver to have a feature if
    /// it reports the feature's limits, or implements the feature's methods in [`Operations`].
    fn find_missing_call(&mut self) -> Result<Option<&'static str>> {
        let attr = self.state.driver.query_device(None)?;
        let has_xrc = attr.device_cap_flags.contains(DeviceCapFlag::Xrc);
        #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
        if T::HAS_REG_ODP_MR && self.state.features.odp_mrs.is_none() {
            return Ok(Some("odp"));
        }

        let ops = &self.ib_device().ops;
        let missing_call = if has_xrc && ops.alloc_xrcd.is_none() {
            Some("xrc")
        } else if attr.max_srq > 0 && ops.create_srq.is_none() {
            Some("srq")
        } else if attr.max_mw > 0 && ops.alloc_mw.is_none() {
            Some("mw")
        } else if T::HAS_QUERY_COMP_CNTR_CAPS && ops.create_comp_cntr.is_none() {
            Some("comp_cntr")
        } else if (T::HAS_ADD_GID || T::HAS_SET_MTU) && ops.add_gid.is_none() {
            Some("roce")
        } else {
            None
        };
        Ok(missing_call)
    }

    /// Registers the device. The core replaces a `%d` in `name` with the first free number.
    ///
    /// Fails with `EINVAL` if `name` has any conversion but a single `%d`. It also fails with
    /// `EINVAL`, and logs why, if the driver implements or advertises a feature that it has not
    /// [enabled](crate#optional-verbs).
    ///
    /// # Safety
    ///
    /// The registration must be dropped, not forgotten, before `'a` and the lifetimes in `T` end.
    pub unsafe fn register(mut self, name: &CStr) -> Result<Registration<'a, T>> {
        if !is_valid_name(name) {
            return Err(EINVAL);
        }
        if let Some(call) = self.find_missing_call()? {
            pr_err!("the driver has a feature that needs a call of Builder::{call}()\n");
            return Err(EINVAL);
        }
        let driver_def = self.state.as_mut().project().driver_def.finish()?;
        self.ib_device().driver_def = driver_def;

        let raw = self.as_raw();
        // SAFETY: By the type's invariant, `raw` is a `Device<T>` that nothing else uses. The state
        // is dropped after a failed registration, or after `Registration` has unregistered.
        unsafe { Device::set_state(raw, self.state.as_ref()) };

        if let Some(pairing) = self.state.as_mut().project().roce {
            // SAFETY: `self` is consumed, so this is the only call. The pairing is dropped with the
            // state, which is not forgotten, and before the driver and the device's allocation.
            unsafe { pairing.start() }?;
        }

        // The monitor is the periodic job that calls `Operations::is_alive`. It starts before the
        // registration, during which a kernel client can already be waiting for a dead device.
        let monitor = &self.state.monitor;
        // SAFETY: `raw` points to its state, whose monitor is dropped before its driver.
        unsafe { monitor.job().set_device(raw) };
        // SAFETY: The monitor is stopped below, or by the registration, which is not forgotten.
        unsafe { monitor.start() };

        // SAFETY: The device is set up, and `name` is a valid format. By the type's invariant, the
        // parent is bound and can do DMA.
        let status = unsafe { bindings::ib_register_device(raw, name.as_char_ptr(), self.parent) };
        if let Err(error) = to_result(status) {
            monitor.stop();
            return Err(error);
        }

        // SAFETY: The device is registered, and `Registration` stops events before it unregisters.
        unsafe { monitor.job().start_events() };
        if let Some(port) = self.state.roce_port() {
            // SAFETY: The port's owner is this device, which is registered. `Registration` stops
            // events before it unregisters.
            unsafe { port.start_events() };
        }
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
/// Dropping it destroys every object, even those of processes that still have the device open, and
/// then the driver's state.
///
/// # Invariants
///
/// The device of `allocation` is registered, and points to `state`.
pub struct Registration<'a, T: Operations> {
    /// The state can call into the `ib_device` until it is dropped, so it is declared, and dropped,
    /// before `allocation`.
    state: Pin<KBox<State<T>>>,
    allocation: Allocation,
    _bound: PhantomData<&'a device::Device<Bound>>,
}

impl<T: Operations> Drop for Registration<'_, T> {
    fn drop(&mut self) {
        self.state.monitor.job().stop_events();
        if let Some(port) = self.state.roce_port() {
            port.stop_events();
        }
        // SAFETY: By the type's invariant, the device is registered.
        unsafe { bindings::ib_unregister_device(self.allocation.0.as_ptr()) };
        // The monitor has run until here, so that the driver still notices if its device dies while
        // a kernel client that is being removed waits for its WRs.
        self.state.monitor.stop();
    }
}
