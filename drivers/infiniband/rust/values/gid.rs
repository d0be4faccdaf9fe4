// SPDX-License-Identifier: GPL-2.0

//! Global identifiers (GIDs), and the entries of a RoCE port's GID table.
//!
//! C headers:
//! - [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)
//! - [`include/rdma/ib_cache.h`](srctree/include/rdma/ib_cache.h)

use crate::bindings;
use kernel::{error::to_result, prelude::*};

/// What `rdma_read_gid_l2_fields` gives as the VLAN ID of an untagged interface.
const NO_VLAN: u16 = 0xffff;

/// The address of a port or of a multicast group, in network byte order: `union ib_gid`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// Copies a GID from C.
    ///
    /// # Safety
    ///
    /// `raw` is valid for reads, and initialized.
    pub(crate) unsafe fn read(raw: *const bindings::ib_gid) -> Self {
        // SAFETY: `raw` is valid for reads, and an `ib_gid` is 16 bytes without padding.
        Self(unsafe { raw.cast::<[u8; 16]>().read() })
    }
}

c_enum! {
    /// The protocol that a GID is used with: `enum ib_gid_type`.
    GidType {
        /// RoCE v1, which runs directly on Ethernet.
        Roce = ib_gid_type_IB_GID_TYPE_ROCE,
        /// RoCE v2, which runs on UDP.
        RoceUdpEncap = ib_gid_type_IB_GID_TYPE_ROCE_UDP_ENCAP,
    }
}

/// An entry of a RoCE port's GID table: `struct ib_gid_attr`.
///
/// The GID is an address of the port's netdev, or of a netdev that is stacked on it, as a VLAN is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GidAttr {
    /// The GID.
    pub gid: Gid,
    /// The protocol that the GID is used with.
    pub gid_type: GidType,
    /// The VLAN that frames from this GID are tagged with, if any.
    pub vlan_id: Option<u16>,
    /// The source MAC address of frames from this GID.
    pub smac: [u8; 6],
}

impl GidAttr {
    /// Copies an entry from C, and looks up the VLAN and the MAC address of its netdev.
    ///
    /// # Safety
    ///
    /// `raw` points to an entry of a port's GID table, which stays valid during the call.
    pub(crate) unsafe fn read(raw: *const bindings::ib_gid_attr) -> Result<Self> {
        let mut vlan_id = 0;
        let mut smac = [0; 6];
        // SAFETY: `raw` is an entry of a GID table, and `smac` has room for a MAC address.
        to_result(unsafe {
            bindings::rdma_read_gid_l2_fields(raw, &mut vlan_id, smac.as_mut_ptr())
        })?;

        // SAFETY: `raw` is valid, so its field is in bounds.
        let gid = unsafe { &raw const (*raw).gid };
        // SAFETY: The RDMA core initializes an entry's GID before it shows the entry to a driver.
        let gid = unsafe { Gid::read(gid) };
        // SAFETY: `raw` is valid, and an entry's type does not change.
        let gid_type = unsafe { (*raw).gid_type };
        Ok(Self {
            gid,
            gid_type: gid_type.try_into()?,
            vlan_id: (vlan_id != NO_VLAN).then_some(vlan_id),
            smac,
        })
    }
}
