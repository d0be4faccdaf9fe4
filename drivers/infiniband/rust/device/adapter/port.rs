// SPDX-License-Identifier: GPL-2.0

//! The operations on a device's ports.
//!
//! The RDMA core calls these functions, and they call the driver `T`. A *device of `T`* is one that
//! this driver registers.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use super::{to_status, Adapter};
use crate::{
    bindings,
    device::{operations::Operations, state::Device},
    values::{gid::GidAttr, port_attr::mtu_int_to_enum}, //
};
use kernel::{error::from_result, prelude::*};

/// `query_port_speed` reports a speed in units of this many Mb/s.
const SPEED_UNIT_MBPS: u64 = 100;

impl<T: Operations> Adapter<T> {
    /// # Safety
    ///
    /// `device` is a device of `T`, and `port_num` is one of its ports. `out` is zeroed, and
    /// nothing else uses it.
    pub(super) unsafe extern "C" fn query_port(
        device: *mut bindings::ib_device,
        port_num: u32,
        out: *mut bindings::ib_port_attr,
    ) -> c_int {
        from_result(|| {
            // SAFETY: `device` is a device of `T`, and the core keeps the device's state until this
            // callback has returned.
            let state = unsafe { Device::<T>::state(device) };
            let mut attr = state.driver.query_port(port_num)?;

            // SAFETY: `out` is zeroed, and nothing else uses it.
            let out = unsafe { &mut *out };
            out.max_mtu = mtu_int_to_enum(attr.mtu);
            if let Some(port) = state.roce_port() {
                // The port's netdev limits the state and the active MTU, but not `max_mtu`.
                port.limit_attr(&mut attr);
                out.port_cap_flags = port.port_cap_flags();
                // This one-bit flag says that the port's GIDs are IP addresses.
                out.set_ip_gids(1);
            }
            attr.store_link(out);

            // The core has sized its tables by `get_port_immutable`, and fills them by the lengths
            // that it gets here. Larger lengths would overflow the tables, so the first lengths are
            // reported again, whatever the driver says now.
            // SAFETY: The device is valid, and `port_num` is one of its ports.
            let immutable = unsafe { bindings::ib_port_immutable_read(device, port_num) };
            // SAFETY: The pointer is into the core's `ib_port_data`, which lives as long as the
            // device. The core writes it only at the start of registration, before it calls this.
            let immutable = unsafe { &*immutable };
            out.gid_tbl_len = immutable.gid_tbl_len;
            out.pkey_tbl_len = immutable.pkey_tbl_len as u16;
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// `device` is a device of `T`, and `out` is valid for writes.
    pub(super) unsafe extern "C" fn query_port_speed(
        device: *mut bindings::ib_device,
        port_num: u32,
        out: *mut u64,
    ) -> c_int {
        from_result(|| {
            // SAFETY: `device` is a device of `T`, whose driver outlives this callback.
            let driver = unsafe { Device::<T>::driver(device) };
            let attr = driver.query_port(port_num)?;
            // SAFETY: `out` is valid for writes.
            unsafe { out.write(attr.speed_mbps / SPEED_UNIT_MBPS) };
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// `device` is a device of `T`. `out` is zeroed, and nothing else uses it.
    pub(super) unsafe extern "C" fn get_port_immutable(
        device: *mut bindings::ib_device,
        port_num: u32,
        out: *mut bindings::ib_port_immutable,
    ) -> c_int {
        from_result(|| {
            // SAFETY: `device` is a device of `T`, and the core keeps the device's state until this
            // callback has returned.
            let state = unsafe { Device::<T>::state(device) };
            let attr = state.driver.query_port(port_num)?;

            // SAFETY: `out` is zeroed, and nothing else uses it.
            let out = unsafe { &mut *out };
            if state.roce_port().is_some() {
                out.core_cap_flags = bindings::RDMA_CORE_PORT_IBA_ROCE_UDP_ENCAP;
                out.max_mad_size = bindings::IB_MGMT_MAD_SIZE;
            }
            out.gid_tbl_len = attr.gid_tbl_len.into();
            out.pkey_tbl_len = attr.pkey_tbl_len.into();
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// `device` is a device of `T`.
    pub(super) unsafe extern "C" fn get_link_layer(
        device: *mut bindings::ib_device,
        _port_num: u32,
    ) -> bindings::rdma_link_layer {
        // SAFETY: `device` is a device of `T`, and the core keeps the device's state until this
        // callback has returned.
        let state = unsafe { Device::<T>::state(device) };
        match state.roce_port() {
            Some(_) => bindings::rdma_link_layer::IB_LINK_LAYER_ETHERNET,
            None => bindings::rdma_link_layer::IB_LINK_LAYER_UNSPECIFIED,
        }
    }

    /// # Safety
    ///
    /// `device` is a device of `T`, and `out` is valid for writes.
    pub(super) unsafe extern "C" fn query_gid(
        device: *mut bindings::ib_device,
        port_num: u32,
        index: c_int,
        out: *mut bindings::ib_gid,
    ) -> c_int {
        from_result(|| {
            // SAFETY: `device` is a device of `T`, whose driver outlives this callback.
            let driver = unsafe { Device::<T>::driver(device) };
            let gid = driver.query_gid(port_num, index as u32)?;
            // SAFETY: `out` is valid for writes, and an `ib_gid` has 16 bytes.
            unsafe { out.cast::<[u8; 16]>().write(gid.0) };
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// `device` is a device of `T`, and `out` is valid for writes.
    pub(super) unsafe extern "C" fn query_pkey(
        device: *mut bindings::ib_device,
        port_num: u32,
        index: u16,
        out: *mut u16,
    ) -> c_int {
        from_result(|| {
            // SAFETY: `device` is a device of `T`, whose driver outlives this callback.
            let driver = unsafe { Device::<T>::driver(device) };
            let pkey = driver.query_pkey(port_num, index)?;
            // SAFETY: `out` is valid for writes.
            unsafe { out.write(pkey) };
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// `attr` is an entry of a GID table of a device of `T`.
    pub(super) unsafe extern "C" fn add_gid(
        attr: *const bindings::ib_gid_attr,
        _context: *mut *mut c_void,
    ) -> c_int {
        from_result(|| {
            // SAFETY: The entry is valid, and its device does not change.
            let device = unsafe { (*attr).device };
            // SAFETY: The entry is valid, and its index does not change.
            let index = unsafe { (*attr).index };
            // SAFETY: `device` is a device of `T`, whose driver outlives this callback.
            let driver = unsafe { Device::<T>::driver(device) };
            // SAFETY: `attr` is an entry of a GID table, and the core keeps it during the call.
            let attr = unsafe { GidAttr::read(attr) }?;
            driver.add_gid(index, &attr)?;
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// `attr` is an entry of a GID table of a device of `T`.
    pub(super) unsafe extern "C" fn del_gid(
        attr: *const bindings::ib_gid_attr,
        _context: *mut *mut c_void,
    ) -> c_int {
        // SAFETY: The entry is valid, and its device does not change.
        let device = unsafe { (*attr).device };
        // SAFETY: The entry is valid, and its index does not change.
        let index = unsafe { (*attr).index };
        // SAFETY: `device` is a device of `T`, whose driver outlives this callback.
        let driver = unsafe { Device::<T>::driver(device) };
        to_status(driver.del_gid(index))
    }

    /// Sets and clears the capabilities of a RoCE port, which is all that can be modified.
    ///
    /// # Safety
    ///
    /// `device` is a device of `T`, and `modify` is valid for reads.
    pub(super) unsafe extern "C" fn modify_port(
        device: *mut bindings::ib_device,
        _port_num: u32,
        mask: c_int,
        modify: *mut bindings::ib_port_modify,
    ) -> c_int {
        // SAFETY: `device` is a device of `T`, and the core keeps the device's state until this
        // callback has returned.
        let state = unsafe { Device::<T>::state(device) };
        let Some(port) = state.roce_port() else {
            return EOPNOTSUPP.to_errno();
        };
        // The bits of `mask`, such as `IB_PORT_SHUTDOWN`, ask for more than a change of the
        // capability flags, which is all that this supports.
        if mask != 0 {
            return EOPNOTSUPP.to_errno();
        }
        // SAFETY: `modify` is valid for reads during the call.
        port.modify_port_cap_flags(unsafe { &*modify });
        0
    }

    /// Does nothing. Without this operation, the core would report the netdev's state as the
    /// port's. But a port is also down while the driver reports its link as down, so `roce::Port`
    /// reports the changes itself.
    pub(super) extern "C" fn report_port_event(
        _device: *mut bindings::ib_device,
        _netdev: *mut bindings::net_device,
        _event: c_ulong,
    ) {
    }

    /// Calls [`Operations::set_mtu`] for a RoCE port's netdev notifier.
    ///
    /// # Safety
    ///
    /// `device` is a `Device<T>` whose state has been set, and whose driver has not been dropped.
    pub(in crate::device) unsafe fn set_mtu(device: *mut bindings::ib_device, mtu: u32) {
        // SAFETY: The device's state has been set, and its driver has not been dropped.
        let driver = unsafe { Device::<T>::driver(device) };
        driver.set_mtu(mtu);
    }
}
