// SPDX-License-Identifier: GPL-2.0

//! The verbs objects and queries that EFA and the RoCE device have in common.
//!
//! [`device::Ferry`] is the device on which every verb is called. The `efa` and `roce` modules add
//! the objects that differ between the two, such as CQs and QPs.

pub(crate) mod access;
pub(crate) mod counters;
pub(crate) mod device;
pub(crate) mod mr;
pub(crate) mod pd;
pub(crate) mod qp_handle;
pub(crate) mod query;
pub(crate) mod shared;
pub(crate) mod uar;

use crate::hw::eq::CqListener;
use kernel::prelude::*;
use rdma::{
    Notifier,
    Udata, //
};

/// The number of the port. Both devices have only one.
pub(crate) const PORT_NUM: u32 = 1;

/// Fails with `EOPNOTSUPP` if a provider has sent nonzero driver-specific data to a verb that takes
/// none.
///
/// `udata` is `None` if the caller is a kernel client.
pub(crate) fn check_no_request(udata: Option<&Udata>) -> Result {
    match udata {
        Some(udata) => udata.no_request(),
        None => Ok(()),
    }
}

/// A process's CQ receives its completion events through a [`Notifier`], which only passes them on
/// to the RDMA core. The notifier need not handle a device reset, because the RDMA core tells
/// processes when a device has failed.
impl CqListener for Notifier {
    fn handle_event(&self) {
        self.notify();
    }
}
