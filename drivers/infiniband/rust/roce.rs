// SPDX-License-Identifier: GPL-2.0

//! A RoCE v2 port, and the network interface that gives it its addresses.

use crate::{
    bindings,
    device::Device,
    link,
    object::status,
    Builder,
    Gid,
    Operations,
    PortAttr, //
};
use core::ptr;
use kernel::{
    error::to_result,
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
    types::Opaque, //
};

/// The number of the only port.
const PORT: u32 = 1;

c_enum! {
    /// The protocol that an address is for.
    #[non_exhaustive]
    GidType {
        /// RoCE v1, directly on Ethernet.
        RoceV1 = ib_gid_type_IB_GID_TYPE_ROCE,
        /// RoCE v2, on UDP.
        RoceV2 = ib_gid_type_IB_GID_TYPE_ROCE_UDP_ENCAP,
    }
}

/// An address of the port's interface, or of one that is stacked on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GidEntry {
    /// The address.
    pub gid: Gid,
    /// Its protocol.
    pub gid_type: GidType,
    /// The VLAN whose tag its frames have.
    pub vlan: Option<u16>,
    /// The Ethernet address of its interface.
    pub mac: [u8; 6],
}

impl GidEntry {
    /// # Safety
    ///
    /// `entry` is an entry of a port's table, and stays one meanwhile.
    unsafe fn read(entry: *const bindings::ib_gid_attr) -> Result<Self> {
        let (mut vlan, mut mac) = (0, [0; 6]);
        // SAFETY: The caller vouches for the entry, and there is room for an Ethernet address.
        let (status, gid, gid_type) = unsafe {
            (
                bindings::rdma_read_gid_l2_fields(entry, &mut vlan, mac.as_mut_ptr()),
                Gid::read(&raw const (*entry).gid),
                (*entry).gid_type,
            )
        };
        to_result(status)?;
        Ok(Self {
            gid,
            gid_type: gid_type.try_into()?,
            vlan: (vlan != u16::MAX).then_some(vlan),
            mac,
        })
    }
}

/// A driver of a device with one RoCE v2 port.
///
/// The core fills the port's address table from its network interface. It also makes a QP of
/// [`Type::Gsi`](crate::qp::Type::Gsi) while the device is being registered, and address
/// handles where it cannot sleep; see [`Operations::AH_MAY_SLEEP`].
pub trait Roce: Operations {
    /// Sets an entry of the address table, or empties it.
    fn set_gid(&self, index: u16, gid: Option<Gid>) -> Result;

    /// Sets an entry, for a driver that wants to know more than its address.
    fn add_gid(&self, index: u16, entry: &GidEntry) -> Result {
        self.set_gid(index, Some(entry.gid))
    }

    /// The interface's frames now have room for so many bytes of payload, one of InfiniBand's MTUs.
    ///
    /// This may sleep, but the network stack's lock is held meanwhile.
    fn set_mtu(&self, _mtu: u32) {}
}

/// # Invariants
///
/// `device` and `driver` are valid while the notifier is registered, and `device` is registered
/// itself while `live`. `set_mtu` is for the type of `driver`.
struct Condition {
    device: *mut bindings::ib_device,
    driver: *const c_void,
    set_mtu: unsafe fn(*const c_void, u32),
    live: bool,
    /// The permanent address of the interface to pair with.
    mac: [u8; 6],
    /// Only compared, never followed.
    netdev: *mut bindings::net_device,
    link_up: bool,
    netdev_up: bool,
    /// What the interface leaves for RDMA's payload, or 0 without one.
    mtu: u32,
    capabilities: u32,
}

// SAFETY: The core's devices can be used from any thread, and a driver is `Sync`.
unsafe impl Send for Condition {}

impl Condition {
    fn is_active(&self) -> bool {
        self.link_up && self.netdev_up
    }
}

/// The port. It is active while its link and its network interface are both up.
#[pin_data]
#[repr(C)]
pub struct Port {
    /// First, so that the block's address is the port's.
    #[pin]
    notifier: Opaque<bindings::notifier_block>,
    #[pin]
    condition: SpinLockIrq<Condition>,
}

// SAFETY: Only the network stack touches the notifier block, under its own lock.
unsafe impl Send for Port {}
// SAFETY: Likewise.
unsafe impl Sync for Port {}

impl Port {
    /// A port whose link is down, for [`Builder::roce`].
    pub fn new() -> Result<Arc<Self>> {
        let block = bindings::notifier_block {
            notifier_call: Some(Self::notified),
            ..Default::default()
        };
        let condition = Condition {
            device: ptr::null_mut(),
            driver: ptr::null(),
            set_mtu: |_, _| {},
            live: false,
            mac: [0; 6],
            netdev: ptr::null_mut(),
            link_up: false,
            netdev_up: false,
            mtu: 0,
            capabilities: bindings::ib_port_capability_mask_bits_IB_PORT_CM_SUP,
        };
        Arc::pin_init(
            pin_init!(Self {
                notifier: Opaque::new(block),
                condition <- new_spinlock_irq!(condition),
            }),
            GFP_KERNEL,
        )
    }

    /// Tells what the device says of its link. This works in any context.
    pub fn set_link(&self, up: bool) {
        self.change(|condition| condition.link_up = up);
    }

    fn change(&self, change: impl FnOnce(&mut Condition)) {
        let mut condition = self.condition.lock();
        let before = condition.is_active();
        change(&mut condition);
        if condition.live && condition.is_active() != before {
            let kind = if before {
                bindings::ib_event_type_IB_EVENT_PORT_ERR
            } else {
                bindings::ib_event_type_IB_EVENT_PORT_ACTIVE
            };
            // SAFETY: By the invariant of `Condition` the device is registered. The event is
            // copied.
            unsafe {
                bindings::ib_dispatch_event(&link::event(condition.device, PORT as usize, kind))
            };
        }
    }

    /// Corrects what the driver has said of the port, and returns its capabilities.
    pub(crate) fn describe(&self, attr: &mut PortAttr) -> u32 {
        let condition = self.condition.lock();
        attr.active &= condition.is_active();
        attr.mtu = attr.mtu.min(condition.mtu);
        condition.capabilities
    }

    /// Events go out only while the device is registered.
    pub(crate) fn set_live(&self, live: bool) {
        let mut condition = self.condition.lock();
        condition.live = live;
        if live && condition.is_active() {
            // The core may have looked before the port came up.
            let event = link::event(
                condition.device,
                PORT as usize,
                bindings::ib_event_type_IB_EVENT_PORT_ACTIVE,
            );
            // SAFETY: The caller has just registered the device. The event is copied.
            unsafe { bindings::ib_dispatch_event(&event) };
        }
    }

    /// # Safety
    ///
    /// Only for the network stack to call, with the block of a [`Port`].
    unsafe extern "C" fn notified(
        block: *mut bindings::notifier_block,
        event: c_ulong,
        info: *mut c_void,
    ) -> c_int {
        // SAFETY: A port starts with its block, and `Pairing` keeps it until that is unregistered.
        // Every notification is about an interface.
        let (this, netdev) = unsafe {
            (
                &*block.cast::<Self>(),
                bindings::netdev_notifier_info_to_dev(info),
            )
        };
        let (device, paired, wanted, driver, set_mtu, old_mtu) = {
            let it = this.condition.lock();
            (it.device, it.netdev, it.mac, it.driver, it.set_mtu, it.mtu)
        };
        // SAFETY: The interface is valid during its notification, and the address has 6 bytes.
        let matches = || unsafe { bindings::rdma_netdev_is_port(netdev, wanted.as_ptr()) };
        let next = match event as u32 {
            bindings::netdev_cmd_NETDEV_REGISTER if paired.is_null() && matches() => netdev,
            bindings::netdev_cmd_NETDEV_UNREGISTER if paired == netdev => ptr::null_mut(),
            _ if paired == netdev => netdev,
            _ => return bindings::NOTIFY_DONE as c_int,
        };
        // SAFETY: By the invariant of `Condition` the device is valid, and notifications take
        // turns.
        let (refused, up, mtu) = unsafe {
            (
                next != paired && bindings::ib_device_set_netdev(device, next, PORT) != 0,
                bindings::ib_get_curr_port_state(netdev) == bindings::ib_port_state_IB_PORT_ACTIVE,
                bindings::rdma_netdev_mtu(netdev).max(0) as u32,
            )
        };
        let next = if refused { ptr::null_mut() } else { next };
        if !next.is_null() && mtu != 0 && mtu != old_mtu {
            // SAFETY: By the invariant of `Condition`, since the notifier is registered.
            unsafe { set_mtu(driver, mtu) };
        }
        this.change(|condition| {
            condition.netdev = next;
            (condition.netdev_up, condition.mtu) = if next.is_null() {
                (false, 0)
            } else {
                (up, mtu)
            };
        });
        bindings::NOTIFY_DONE as c_int
    }
}

/// Keeps a [`Port`] paired with its interface. Dropping it parts them.
///
/// # Invariants
///
/// The port's notifier is registered if, and only if, `started`.
pub(crate) struct Pairing {
    pub(crate) port: Arc<Port>,
    started: bool,
}

impl Pairing {
    /// # Safety
    ///
    /// This is called once, and the pairing is dropped, not forgotten, before the module goes.
    pub(crate) unsafe fn start(&mut self) -> Result {
        // SAFETY: The block is pinned and has never been registered, and the pairing keeps it.
        to_result(unsafe { bindings::register_netdevice_notifier(self.port.notifier.get()) })?;
        // INVARIANT: It has just been registered.
        self.started = true;
        Ok(())
    }
}

impl Drop for Pairing {
    fn drop(&mut self) {
        if self.started {
            // SAFETY: The notifier is registered. This ends with the news that every interface
            // is gone.
            unsafe { bindings::unregister_netdevice_notifier(self.port.notifier.get()) };
        }
    }
}

impl<T: Roce> Builder<'_, T> {
    /// Makes the device's only port a RoCE v2 port. `port` can serve one device, once.
    ///
    /// It is paired with the interface whose permanent address is `mac`, which may come and go.
    /// Virtual interfaces, such as a VLAN on top of that, are passed over.
    pub fn roce(mut self, port: &Arc<Port>, mac: [u8; 6]) -> Result<Self> {
        let raw = self.raw();
        // SAFETY: The device is valid, and no one else knows of it.
        if unsafe { (*raw).phys_port_cnt } != PORT || self.state.port.is_some() {
            return Err(EINVAL);
        }
        match &mut *port.condition.lock() {
            // INVARIANT: The state, and so the pairing, is dropped before the device's allocation.
            condition if condition.device.is_null() => {
                (condition.device, condition.mac) = (raw, mac);
                // INVARIANT: The driver is pinned in the state, which drops it after the pairing.
                condition.driver = ptr::from_ref(&self.state.driver).cast();
                condition.set_mtu = set_mtu::<T>;
            }
            _ => return Err(EBUSY),
        }
        // A builder can be forgotten, so nothing learns of the port until `register`.
        *self.state.as_mut().project().port = Some(Pairing {
            port: port.clone(),
            started: false,
        });
        Ok(self.with(ops! {
            add_gid: Some(add_gid::<T>),
            del_gid: Some(del_gid::<T>),
            modify_port: Some(modify_port::<T>),
            report_port_event: Some(report_port_event),
        }))
    }
}

/// # Safety
///
/// `driver` points to a live `T`.
unsafe fn set_mtu<T: Roce>(driver: *const c_void, mtu: u32) {
    // SAFETY: By the caller's promise.
    unsafe { &*driver.cast::<T>() }.set_mtu(mtu);
}

/// # Safety
///
/// Only for the core to call, as the operation of this name of a [`Device<T>`].
unsafe extern "C" fn add_gid<T: Roce>(
    entry: *const bindings::ib_gid_attr,
    _: *mut *mut c_void,
) -> c_int {
    // SAFETY: The core passes an entry of its device's table.
    let (driver, index, entry) = unsafe {
        (
            Device::<T>::driver((*entry).device),
            (*entry).index,
            GidEntry::read(entry),
        )
    };
    status(entry.and_then(|entry| driver.add_gid(index, &entry)))
}

/// # Safety
///
/// `entry` is an entry of the address table of a [`Device<T>`] whose state is still there.
unsafe extern "C" fn del_gid<T: Roce>(
    entry: *const bindings::ib_gid_attr,
    _: *mut *mut c_void,
) -> c_int {
    // SAFETY: The core passes an entry of its device's table.
    let (driver, index) = unsafe { (Device::<T>::driver((*entry).device), (*entry).index) };
    status(driver.set_gid(index, None))
}

/// # Safety
///
/// `device` is a [`Device<T>`] that the core is registering or has registered, and `change` is
/// valid for reads.
unsafe extern "C" fn modify_port<T: Roce>(
    device: *mut bindings::ib_device,
    _: u32,
    mask: c_int,
    change: *mut bindings::ib_port_modify,
) -> c_int {
    // SAFETY: The core passes its device, and the change.
    match unsafe { (&Device::<T>::state(device).port, &*change) } {
        // With no subnet manager, the capabilities are only there to be read back.
        (Some(Pairing { port, .. }), change) if mask == 0 => {
            let capabilities = &mut port.condition.lock().capabilities;
            *capabilities = (*capabilities | change.set_port_cap_mask) & !change.clr_port_cap_mask;
            0
        }
        _ => EOPNOTSUPP.to_errno(),
    }
}

/// Its presence keeps the core from reporting the interface's state as the port's.
extern "C" fn report_port_event(
    _: *mut bindings::ib_device,
    _: *mut bindings::net_device,
    _: c_ulong,
) {
}
