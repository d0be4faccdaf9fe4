// SPDX-License-Identifier: GPL-2.0

//! Address handles.

use crate::{
    bindings,
    context,
    device::Device,
    object::{status, Object},
    pd::PdObject,
    Builder,
    Gid,
    Operations, //
};
use kernel::prelude::*;

pub(crate) type AhObject<T> = Object<bindings::ib_ah, <T as Operations>::Ah>;

/// Where an address handle leads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct AhAttr {
    /// The peer's address.
    pub gid: Gid,
    /// The port to send from; 0 where there is no path.
    pub port: u32,
    /// The entry of the port's address table to send from.
    pub source_index: u8,
    /// On a RoCE port: the next hop, as the core has looked it up.
    pub mac: [u8; 6],
    /// For the network header.
    pub hop_limit: u8,
    /// For the network header.
    pub traffic_class: u8,
    /// For the network header.
    pub flow_label: u32,
    /// The service level.
    pub service_level: u8,
}

impl AhAttr {
    /// # Safety
    ///
    /// `raw` is valid and initialised.
    pub(crate) unsafe fn read(raw: *const bindings::rdma_ah_attr) -> Self {
        // SAFETY: The caller vouches for it, and any bytes of the union will do as an address.
        let (raw, gid, mac) = unsafe {
            (
                &*raw,
                Gid::read(&raw const (*raw).grh.dgid),
                (*raw).__bindgen_anon_1.roce.dmac,
            )
        };
        Self {
            gid,
            port: raw.port_num,
            source_index: raw.grh.sgid_index,
            mac,
            hop_limit: raw.grh.hop_limit,
            traffic_class: raw.grh.traffic_class,
            flow_label: raw.grh.flow_label,
            service_level: raw.sl,
        }
    }

    /// Fills in a zeroed `out`, if there is a path.
    pub(crate) fn store(&self, out: &mut bindings::rdma_ah_attr) {
        if self.port != 0 {
            (out.type_, out.ah_flags) = (
                bindings::rdma_ah_attr_type_RDMA_AH_ATTR_TYPE_ROCE,
                bindings::ib_ah_flags_IB_AH_GRH as u8,
            );
            (out.port_num, out.sl) = (self.port, self.service_level);
            out.grh.dgid.raw = self.gid.0;
            (out.grh.sgid_index, out.grh.hop_limit) = (self.source_index, self.hop_limit);
            (out.grh.traffic_class, out.grh.flow_label) = (self.traffic_class, self.flow_label);
            out.__bindgen_anon_1.roce.dmac = self.mac;
        }
    }
}

pub(crate) fn ops<T: Operations>() -> &'static bindings::ib_device_ops {
    ops! {
        create_user_ah: Some(create_ah::<T>),
        destroy_ah: Some(destroy_ah::<T>),
        size_ib_ah: size_of::<AhObject<T>>(),
    }
}

/// # Safety
///
/// Only for the core to call, as `create_ah` or `create_user_ah` of a device of `T`.
pub(crate) unsafe extern "C" fn create_ah<T: Operations>(
    ah: *mut bindings::ib_ah,
    init: *mut bindings::rdma_ah_init_attr,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes valid attributes, and a handle whose PD is set and live.
    let (flags, attr, pd) = unsafe {
        (
            (*init).flags,
            AhAttr::read((*init).ah_attr),
            PdObject::<T>::data((*ah).pd),
        )
    };
    if T::AH_MAY_SLEEP && flags & bindings::rdma_create_ah_flags_RDMA_CREATE_AH_SLEEPABLE == 0 {
        return EOPNOTSUPP.to_errno();
    }
    // SAFETY: The core passes an allocation of the size that the table names with its device set,
    // and this call's udata or null. It destroys a user's AH before its context.
    status(unsafe {
        AhObject::<T>::create(ah, (*ah).device, udata, (), |driver: &T, user, place| {
            place.fill(driver.create_ah(pd, &attr, user))
        })
    })
}

/// # Safety
///
/// Only for the core to call, as the operation of this name of a device of `T`.
unsafe extern "C" fn destroy_ah<T: Operations>(ah: *mut bindings::ib_ah, flags: u32) -> c_int {
    if T::AH_MAY_SLEEP && flags & bindings::rdma_destroy_ah_flags_RDMA_DESTROY_AH_SLEEPABLE == 0 {
        return EOPNOTSUPP.to_errno();
    }
    // SAFETY: The core passes a live AH. That of a process has a uobject, with its live context.
    let asked = unsafe {
        match (*ah).uobject {
            user if !user.is_null() && context::takes_errors::<T>((*user).context) => {
                Device::<T>::driver((*ah).device).try_destroy_ah(AhObject::<T>::data(ah))
            }
            _ => Ok(()),
        }
    };
    if let Err(why) = asked {
        return why.to_errno();
    }
    // SAFETY: The core passes an AH that nothing uses, and frees it next.
    unsafe { AhObject::<T>::destroy(ah) }
}

/// A driver on a RoCE port that can say where an address handle leads.
pub trait AhQuery: Operations {
    /// What `ah` was made with. The MAD layer asks with interrupts off, so this must not sleep.
    fn query_ah(&self, ah: &Self::Ah) -> AhAttr;
}

impl<T: AhQuery> Builder<'_, T> {
    /// Offers `rdma_query_ah`, by which the MAD layer matches a response with its request.
    pub fn ah_query(self) -> Self {
        self.with(ops! { query_ah: Some(query_ah::<T>), })
    }
}

/// # Safety
///
/// `ah` is a live AH of a device of `T`, and `out` is valid for writes.
unsafe extern "C" fn query_ah<T: AhQuery>(
    ah: *mut bindings::ib_ah,
    out: *mut bindings::rdma_ah_attr,
) -> c_int {
    // SAFETY: The core passes a live AH. Its caller need not have initialised `out`, which holds
    // only integers and a raw pointer, and so may be all zeros.
    let (driver, data, out) = unsafe {
        out.write_bytes(0, 1);
        (
            Device::<T>::driver((*ah).device),
            AhObject::<T>::data(ah),
            &mut *out,
        )
    };
    driver.query_ah(data).store(out);
    0
}
