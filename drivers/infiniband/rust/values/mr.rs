// SPDX-License-Identifier: GPL-2.0

//! The keys of a memory region (MR), and the types of a memory window (MW).
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

/// The keys of a new MR. The verb that creates the MR sets them.
#[derive(Clone, Copy, Default)]
pub struct Keys {
    /// The key by which this device's work requests name the MR.
    pub lkey: u32,
    /// The key by which peers name the MR.
    pub rkey: u32,
}

c_enum! {
    /// How an MW is bound to an MR: `enum ib_mw_type`.
    MwType {
        /// The MW is bound by a verb, and every QP of its PD can use it.
        Type1 = ib_mw_type_IB_MW_TYPE_1,
        /// The MW is bound by a work request, and only the QP of that request can use it.
        Type2 = ib_mw_type_IB_MW_TYPE_2,
    }
}
