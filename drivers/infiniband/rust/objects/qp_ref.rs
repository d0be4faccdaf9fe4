// SPDX-License-Identifier: GPL-2.0

//! The weak reference by which a driver names a queue pair (QP) in completions and events.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use super::{link::Link, work_queues::WorkQueues};
use crate::{bindings, values::qp::Event};
use kernel::{prelude::*, sync::Arc};

/// The outstanding WRs of a QP. A process's QP has none, since its WRs bypass the kernel.
pub(crate) type KernelQueues = Option<KBox<WorkQueues>>;

/// Names a QP in [completions](crate::wc::Completions::push) and events.
///
/// It does not keep the QP alive. Once the QP is destroyed, its completions and events are dropped.
#[derive(Clone)]
pub struct Ref(pub(crate) Arc<Link<bindings::ib_qp, KernelQueues>>);

impl Ref {
    /// Delivers an event to the QP's event handler. This works in any context.
    ///
    /// Events are held back until the QP is first modified. Until then the RDMA core may still be
    /// setting the QP up, and its creator may not have stored the QP where the handler expects.
    /// Held events of the same type are delivered as one.
    pub fn report(&self, event: Event) {
        self.0.report(event as u32);
    }
}
