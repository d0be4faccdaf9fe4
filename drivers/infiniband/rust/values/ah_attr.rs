// SPDX-License-Identifier: GPL-2.0

//! The address vector of an address handle (AH) or of a connected queue pair.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use super::gid::Gid;
use crate::bindings;

/// The path to a peer: `struct rdma_ah_attr`, together with the fields of its `grh`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AhAttr {
    /// The peer's GID.
    pub dgid: Gid,
    /// The port to send from. It is 0 if no path has been set.
    pub port_num: u32,
    /// The index of the source GID in the port's GID table.
    pub sgid_index: u8,
    /// On a RoCE port, the MAC address of the next hop. The RDMA core resolves it for a process,
    /// and a kernel client supplies it.
    pub dmac: [u8; 6],
    /// The hop limit of the GRH or the IP header.
    pub hop_limit: u8,
    /// The traffic class of the GRH or the IP header.
    pub traffic_class: u8,
    /// The flow label of the GRH or the IP header.
    pub flow_label: u32,
    /// The service level.
    pub sl: u8,
}

impl AhAttr {
    /// Copies an address vector from C.
    ///
    /// # Safety
    ///
    /// `raw` is valid for reads, and initialized.
    pub(crate) unsafe fn read(raw: *const bindings::rdma_ah_attr) -> Self {
        // SAFETY: `raw` is valid for reads, and initialized.
        let raw = unsafe { &*raw };
        // SAFETY: The GID is a field of `raw`, which is initialized.
        let dgid = unsafe { Gid::read(&raw.grh.dgid) };
        // SAFETY: The union is initialized, and any six bytes are a MAC address.
        let dmac = unsafe { raw.__bindgen_anon_1.roce.dmac };
        Self {
            dgid,
            port_num: raw.port_num,
            sgid_index: raw.grh.sgid_index,
            dmac,
            hop_limit: raw.grh.hop_limit,
            traffic_class: raw.grh.traffic_class,
            flow_label: raw.grh.flow_label,
            sl: raw.sl,
        }
    }

    /// Fills in a zeroed `out` as a RoCE address vector, or leaves it zeroed if no path is set.
    pub(crate) fn store(&self, out: &mut bindings::rdma_ah_attr) {
        if self.port_num == 0 {
            return;
        }
        out.type_ = bindings::rdma_ah_attr_type_RDMA_AH_ATTR_TYPE_ROCE;
        out.ah_flags = bindings::ib_ah_flags_IB_AH_GRH as u8;
        out.port_num = self.port_num;
        out.sl = self.sl;
        out.grh.dgid.raw = self.dgid.0;
        out.grh.sgid_index = self.sgid_index;
        out.grh.hop_limit = self.hop_limit;
        out.grh.traffic_class = self.traffic_class;
        out.grh.flow_label = self.flow_label;
        out.__bindgen_anon_1.roce.dmac = self.dmac;
    }
}
