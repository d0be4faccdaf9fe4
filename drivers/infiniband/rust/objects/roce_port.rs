// SPDX-License-Identifier: GPL-2.0

//! A RoCE v2 port, and its pairing with the netdev that gives it its GIDs.
//!
//! To *pair* a port with a netdev is to set that netdev as the port's in the RDMA core, and to
//! follow the netdev's state and MTU. The netdev is found by its permanent MAC address.
//!
//! C headers:
//! - [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)
//! - [`include/linux/netdevice.h`](srctree/include/linux/netdevice.h)

use super::event;
use crate::{
    bindings,
    values::port_attr::{PortAttr, PortState}, //
};
use core::ptr;
use kernel::{
    error::to_result,
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
    types::Opaque, //
};

/// The number of a RoCE device's only port.
const PORT_NUM: u32 = 1;

/// The device that a [`Port`] belongs to.
#[derive(Clone, Copy)]
pub(crate) struct PortOwner {
    pub(crate) device: *mut bindings::ib_device,
    /// The permanent MAC address of the netdev to pair with.
    pub(crate) mac: [u8; 6],
    /// Tells the driver of `device` the netdev's new MTU.
    pub(crate) set_mtu: unsafe fn(*mut bindings::ib_device, u32),
}

/// The state of a [`Port`].
///
/// # Invariants
///
/// - While the port's netdev notifier is registered, `owner` is set, its device is valid, and its
///   `set_mtu` may be called with that device.
/// - While `is_registered` is set, `owner` is set too, and its device is registered.
struct PortInner {
    owner: Option<PortOwner>,
    is_registered: bool,
    /// The paired netdev, or null. It is never dereferenced, only compared with the netdev of a
    /// notification.
    netdev: *mut bindings::net_device,
    /// Whether the driver has reported the link as up, through [`Port::set_link`].
    is_link_up: bool,
    is_netdev_up: bool,
    /// The largest RDMA payload that fits the netdev's frames, in bytes, or 0 without a netdev.
    netdev_mtu: u32,
    port_cap_flags: u32,
}

// SAFETY: Any thread can use an `ib_device`, a driver is `Sync`, and `netdev` is only compared.
unsafe impl Send for PortInner {}

impl PortInner {
    fn is_active(&self) -> bool {
        self.is_link_up && self.is_netdev_up
    }

    /// Reports whether the port is active to kernel clients and processes, if the device is
    /// registered.
    fn dispatch_state(&self) {
        let Some(owner) = &self.owner else {
            return;
        };
        if !self.is_registered {
            return;
        }
        let event_type = if self.is_active() {
            bindings::ib_event_type_IB_EVENT_PORT_ACTIVE
        } else {
            bindings::ib_event_type_IB_EVENT_PORT_ERR
        };
        // SAFETY: By the type's invariant, the device is registered.
        unsafe { event::dispatch(owner.device, PORT_NUM, event_type) };
    }
}

/// The port of a RoCE device. It is active while both its link and its netdev are up.
#[pin_data]
#[repr(C)]
pub struct Port {
    /// This is the first field, so that `netdev_event` can cast its address to the port's.
    #[pin]
    netdev_notifier: Opaque<bindings::notifier_block>,
    #[pin]
    inner: SpinLockIrq<PortInner>,
}

// SAFETY: Any thread can register and unregister the notifier block, and `inner` is `Send`.
unsafe impl Send for Port {}
// SAFETY: Only the network stack touches the notifier block, under its own lock. `inner` is `Sync`.
unsafe impl Sync for Port {}

impl Port {
    /// Makes a port whose link is down, for [`Builder::roce`](crate::Builder::roce).
    pub fn new() -> Result<Arc<Self>> {
        let netdev_notifier = bindings::notifier_block {
            notifier_call: Some(Self::netdev_event),
            ..Default::default()
        };
        // INVARIANT: Neither the notifier nor a device is registered.
        let inner = PortInner {
            owner: None,
            is_registered: false,
            netdev: ptr::null_mut(),
            is_link_up: false,
            is_netdev_up: false,
            netdev_mtu: 0,
            port_cap_flags: bindings::ib_port_capability_mask_bits_IB_PORT_CM_SUP,
        };
        Arc::pin_init(
            pin_init!(Self {
                netdev_notifier: Opaque::new(netdev_notifier),
                inner <- new_spinlock_irq!(inner),
            }),
            GFP_KERNEL,
        )
    }

    /// Records whether the device's link is up. This works in any context.
    pub fn set_link(&self, is_up: bool) {
        self.update(|inner| inner.is_link_up = is_up);
    }

    /// Changes the state, and raises an event if that makes the port active or inactive.
    fn update(&self, change: impl FnOnce(&mut PortInner)) {
        let mut inner = self.inner.lock();
        let was_active = inner.is_active();
        change(&mut inner);
        if inner.is_active() != was_active {
            inner.dispatch_state();
        }
    }

    /// Limits the state and the MTU that the driver has reported to what the netdev allows.
    pub(crate) fn limit_attr(&self, attr: &mut PortAttr) {
        let inner = self.inner.lock();
        if !inner.is_active() {
            attr.state = PortState::Down;
        }
        attr.mtu = attr.mtu.min(inner.netdev_mtu);
    }

    pub(crate) fn port_cap_flags(&self) -> u32 {
        self.inner.lock().port_cap_flags
    }

    /// Sets and clears capabilities. RoCE has no subnet manager, so the flags have no effect but to
    /// show in `query_port`.
    pub(crate) fn modify_port_cap_flags(&self, modify: &bindings::ib_port_modify) {
        let mut inner = self.inner.lock();
        inner.port_cap_flags |= modify.set_port_cap_mask;
        inner.port_cap_flags &= !modify.clr_port_cap_mask;
    }

    /// Starts to raise the port's events.
    ///
    /// # Safety
    ///
    /// The port has an owner, whose device stays registered until [`Self::stop_events`] is called.
    pub(crate) unsafe fn start_events(&self) {
        let mut inner = self.inner.lock();
        // INVARIANT: The device is registered until `stop_events` clears the flag.
        inner.is_registered = true;
        // During the registration, the core may have queried the port before it became active.
        // No event was raised then, so one is raised now.
        if inner.is_active() {
            inner.dispatch_state();
        }
    }

    pub(crate) fn stop_events(&self) {
        self.inner.lock().is_registered = false;
    }

    /// The function of the netdev notifier.
    ///
    /// # Safety
    ///
    /// `block` is the registered notifier of a [`Port`], and the network stack is calling it with
    /// the `struct netdev_notifier_info` of `event`.
    unsafe extern "C" fn netdev_event(
        block: *mut bindings::notifier_block,
        event: c_ulong,
        info: *mut c_void,
    ) -> c_int {
        // SAFETY: A port starts with its block. Its `Pairing` keeps it alive while the block is
        // registered.
        let this = unsafe { &*block.cast::<Self>() };
        // SAFETY: `info` is a `netdev_notifier_info`.
        let netdev = unsafe { bindings::netdev_notifier_info_to_dev(info) };
        // SAFETY: The notifier is running, and a netdev is valid during its notification.
        unsafe { this.handle_netdev_event(netdev, event as u32) };
        bindings::NOTIFY_DONE as c_int
    }

    /// Pairs the port with `netdev`, unpairs it, or follows a change of the paired netdev.
    ///
    /// # Safety
    ///
    /// The port's netdev notifier is running for `netdev`, which is valid.
    unsafe fn handle_netdev_event(
        &self,
        netdev: *mut bindings::net_device,
        event: bindings::netdev_cmd,
    ) {
        // The copies taken here stay true without the lock: only the notifier changes `netdev` and
        // `netdev_mtu`, and the network stack does not run the notifier twice at once.
        let inner = self.inner.lock();
        let Some(owner) = inner.owner else {
            return;
        };
        let old_netdev = inner.netdev;
        let old_mtu = inner.netdev_mtu;
        drop(inner);

        let mut new_netdev = netdev;
        if netdev != old_netdev {
            if event != bindings::netdev_cmd_NETDEV_REGISTER || !old_netdev.is_null() {
                return;
            }
            // SAFETY: `netdev` is valid, and `mac` has the length of a MAC address.
            let has_our_mac = unsafe { bindings::rdma_netdev_is_port(netdev, owner.mac.as_ptr()) };
            if !has_our_mac {
                return;
            }
        } else if event == bindings::netdev_cmd_NETDEV_UNREGISTER {
            new_netdev = ptr::null_mut();
        }

        if new_netdev != old_netdev {
            // SAFETY: By the invariant of `PortInner` the device is valid, since the notifier is
            // registered. `new_netdev` is null or valid.
            let status =
                unsafe { bindings::ib_device_set_netdev(owner.device, new_netdev, PORT_NUM) };
            if status != 0 {
                new_netdev = ptr::null_mut();
            }
        }
        if new_netdev.is_null() {
            self.update(|inner| {
                inner.netdev = ptr::null_mut();
                inner.is_netdev_up = false;
                inner.netdev_mtu = 0;
            });
            return;
        }

        // SAFETY: `netdev` is valid.
        let netdev_state = unsafe { bindings::ib_get_curr_port_state(netdev) };
        // SAFETY: `netdev` is valid.
        let mtu = unsafe { bindings::rdma_netdev_mtu(netdev) };
        // `rdma_netdev_mtu` gives -1 if the netdev's frames are too short for any of InfiniBand's
        // MTUs.
        let mtu = u32::try_from(mtu).unwrap_or(0);
        if mtu != 0 && mtu != old_mtu {
            // SAFETY: By the invariant of `PortInner`, `set_mtu` may be called, since the notifier
            // is registered.
            unsafe { (owner.set_mtu)(owner.device, mtu) };
        }
        self.update(|inner| {
            inner.netdev = netdev;
            inner.is_netdev_up = netdev_state == bindings::ib_port_state_IB_PORT_ACTIVE;
            inner.netdev_mtu = mtu;
        });
    }
}

/// Keeps a [`Port`] paired with its netdev, from [`Self::start`] until it is dropped.
///
/// # Invariants
///
/// The port has an owner. Its netdev notifier is registered if and only if `is_started` is set.
pub(crate) struct Pairing {
    port: Arc<Port>,
    is_started: bool,
}

impl Pairing {
    /// Gives `port` to `owner`. Fails with `EBUSY` if the port has ever had an owner.
    ///
    /// Nothing is registered yet, so it does no harm if the result is leaked with `mem::forget`.
    pub(crate) fn new(port: &Arc<Port>, owner: PortOwner) -> Result<Self> {
        let mut inner = port.inner.lock();
        if inner.owner.is_some() {
            return Err(EBUSY);
        }
        inner.owner = Some(owner);
        // INVARIANT: The port has just got its first owner, so its notifier is not registered.
        Ok(Self {
            port: port.clone(),
            is_started: false,
        })
    }

    pub(crate) fn port(&self) -> &Port {
        &self.port
    }

    /// Registers the netdev notifier, which is at once told of every netdev that exists.
    ///
    /// # Safety
    ///
    /// - This is called at most once, and `self` is dropped, not forgotten.
    /// - Until then the owner's device is valid, and its `set_mtu` may be called with that device.
    pub(crate) unsafe fn start(&mut self) -> Result {
        let block = self.port.netdev_notifier.get();
        // SAFETY: The block is pinned and has never been registered. `self` keeps it alive, and
        // unregisters it when dropped.
        to_result(unsafe { bindings::register_netdevice_notifier(block) })?;
        // INVARIANT: The notifier has just been registered.
        self.is_started = true;
        Ok(())
    }
}

impl Drop for Pairing {
    fn drop(&mut self) {
        if self.is_started {
            // The notifier gets `NETDEV_UNREGISTER` for every netdev, and so unpairs the port.
            // SAFETY: By the type's invariant, the notifier is registered.
            unsafe { bindings::unregister_netdevice_notifier(self.port.netdev_notifier.get()) };
        }
    }
}
