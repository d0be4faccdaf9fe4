// SPDX-License-Identifier: GPL-2.0

//! What this crate keeps for a completion queue (CQ), and the attributes of a new one.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use super::{
    notifier::{Notifier, Subscription},
    object::impl_core_object,
    poller::Poller, //
};
use crate::bindings;
use kernel::{prelude::*, sync::Arc};

impl_core_object!(ib_cq, Extra = Extra);

/// What this crate keeps for a CQ, beside the `struct ib_cq` and the driver's own data.
pub(crate) struct Extra {
    /// Connects the driver's [`Notifier`] to the CQ's handlers, until the CQ is destroyed.
    pub(crate) subscription: Subscription,
    /// Checks the completions that the driver gives to a kernel client. `None` for a process's CQ,
    /// which the kernel never polls.
    pub(crate) poller: Option<Pin<KBox<Poller>>>,
}

impl Extra {
    pub(crate) fn for_process() -> Result<Self> {
        let subscription = Subscription::new()?;
        // A process arms its CQ without the kernel, so the CQ may be armed at any time. The
        // notifier would drop the completion events of a CQ that it took to be unarmed.
        subscription.set_armed();
        Ok(Self {
            subscription,
            poller: None,
        })
    }

    pub(crate) fn for_kernel_client(cq: *mut bindings::ib_cq) -> Result<Self> {
        let subscription = Subscription::new()?;
        let poller = Poller::new(cq, subscription.notifier())?;
        Ok(Self {
            subscription,
            poller: Some(poller),
        })
    }
}

/// The attributes of a new CQ: `struct ib_cq_init_attr`.
#[doc(alias = "ib_cq_init_attr")]
pub struct CqInit {
    /// The minimum number of CQEs, which is not 0. The driver sets it to the number that the CQ
    /// has.
    pub cqe: u32,
    /// The completion vector. The RDMA core checks its range for a process, but not for a kernel
    /// client.
    pub comp_vector: u32,
    /// Whether completions must have timestamps. Only a process asks for them, and only if the
    /// device has a [`timestamp_mask`](crate::DeviceAttr::timestamp_mask).
    pub timestamp_completion: bool,
    /// Calls the CQ's handlers. The driver keeps a reference for its interrupt handler.
    pub notifier: Arc<Notifier>,
}
