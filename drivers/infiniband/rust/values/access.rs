// SPDX-License-Identifier: GPL-2.0

//! The access flags of memory regions (MRs) and queue pairs (QPs).
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use crate::bindings;
use kernel::prelude::*;

c_flags! {
    /// A set of [`Access`] flags: what an MR or a QP allows.
    ///
    /// The flags of `IB_ACCESS_OPTIONAL`, which are hints that a driver may ignore, are cleared
    /// before the driver sees the set.
    ///
    /// # Examples
    ///
    /// ```
    /// use rdma::Access;
    ///
    /// let wanted = Access::LocalWrite | Access::RemoteAtomic;
    /// assert!(wanted.contains(Access::LocalWrite));
    ///
    /// // A device without atomic operations refuses `wanted`, as it does any unknown flag.
    /// let supported = Access::LocalWrite | Access::RemoteRead | Access::RemoteWrite;
    /// assert!(!wanted.is_within(supported));
    /// ```
    AccessFlags(u32);
    /// A flag of `enum ib_access_flags`. Local reads are always allowed.
    Access {
        /// The device may write the memory, for a receive or for the result of an RDMA read.
        LocalWrite = ib_access_flags_IB_ACCESS_LOCAL_WRITE,
        /// Peers may write the memory.
        RemoteWrite = ib_access_flags_IB_ACCESS_REMOTE_WRITE,
        /// Peers may read the memory.
        RemoteRead = ib_access_flags_IB_ACCESS_REMOTE_READ,
        /// Peers may run atomic operations on the memory.
        RemoteAtomic = ib_access_flags_IB_ACCESS_REMOTE_ATOMIC,
        /// Memory windows may be bound to the MR.
        MwBind = ib_access_flags_IB_ACCESS_MW_BIND,
        /// Peers may flush their writes to global visibility.
        FlushGlobal = ib_access_flags_IB_ACCESS_FLUSH_GLOBAL,
        /// Peers may flush their writes to persistence.
        FlushPersistent = ib_access_flags_IB_ACCESS_FLUSH_PERSISTENT,
        /// The process promises that the memory consists of huge pages. This grants no access.
        Hugetlb = ib_access_flags_IB_ACCESS_HUGETLB,
    }
}

impl AccessFlags {
    /// Converts the `int` that a verb is given, and clears the optional hints.
    pub(crate) fn from_c_int(raw: c_int) -> Self {
        Self::from_raw(raw as u32 & !bindings::ib_access_flags_IB_ACCESS_OPTIONAL)
    }

    /// Returns the flags as the `int` that C's structures hold.
    pub(crate) fn to_c_int(self) -> c_int {
        self.0 as c_int
    }
}
