// SPDX-License-Identifier: GPL-2.0

//! What this crate keeps for a shared receive queue (SRQ).
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use super::{
    link::{Link, LinkOwner},
    object::impl_core_object,
    outstanding::Outstanding, //
};
use crate::{bindings, values::srq::Event};
use kernel::sync::Arc;

/// The outstanding WRs of an SRQ. A process's SRQ has none, since its WRs bypass the kernel.
pub(crate) type KernelWrs = Option<Arc<Outstanding>>;

/// This crate's part of an SRQ: its end of the driver's [`Ref`]s.
pub(crate) type Extra = LinkOwner<bindings::ib_srq, KernelWrs>;

impl_core_object!(ib_srq, Extra = Extra);

/// Names an SRQ in events.
///
/// It does not keep the SRQ alive. Once the SRQ is destroyed, its events are dropped.
#[derive(Clone)]
pub struct Ref(pub(crate) Arc<Link<bindings::ib_srq, KernelWrs>>);

impl Ref {
    /// Delivers an event to the SRQ's event handler. This works in any context.
    ///
    /// The events of a kernel client's SRQ are held back until the client modifies the SRQ or
    /// creates a QP on it. Until then the client may not have stored the SRQ where its handler
    /// looks for it. Held events of the same type are delivered as one.
    pub fn report(&self, event: Event) {
        self.0.report(event as u32);
    }
}
