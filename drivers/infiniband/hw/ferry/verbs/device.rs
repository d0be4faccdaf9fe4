// SPDX-License-Identifier: GPL-2.0

//! What both devices have, as their verbs need it.

use super::uar::{KernelUar, KernelUarLease, Uar};
use crate::hw::{
    bars::Bar, counters::Counter, eq::EventQueue, features::Features, hardware::Hardware,
};
use ferry_abi::admin::UarId;
use kernel::{prelude::*, sync::Arc};
use rdma::CqInit;

/// The default partition, with full membership.
const PKEY: u16 = 0xffff;

/// A device, whose `specific` part only its kind has.
pub(crate) struct Ferry<'a, O> {
    pub(crate) hardware: Arc<Hardware<'a>>,
    pub(crate) features: Features,
    pub(crate) specific: O,
    pub(crate) doorbells: Bar<'a>,
    /// One for each completion vector.
    pub(crate) eqs: KVec<Arc<EventQueue<'a>>>,
    kernel_uar: KernelUar<'a>,
}

impl<'a, O> Ferry<'a, O> {
    pub(crate) fn new(
        hardware: Arc<Hardware<'a>>,
        features: Features,
        eqs: KVec<Arc<EventQueue<'a>>>,
        specific: O,
    ) -> Result<Self> {
        Ok(Self {
            doorbells: Bar::doorbells(&hardware, features.device.db_bar.into())?,
            kernel_uar: KernelUar::new()?,
            hardware,
            features,
            eqs,
            specific,
        })
    }

    /// Starts the device's registration.
    pub(crate) fn builder(
        self,
        node_type: rdma::NodeType,
        node_desc: Option<&'static CStr>,
    ) -> Result<rdma::Builder<'a, Self>>
    where
        Self: rdma::Operations,
    {
        let mut identity = rdma::Identity::new(node_type, self.features.device.guid);
        identity.node_desc = node_desc;
        identity.num_comp_vectors = self.eqs.len().max(1).try_into()?;
        rdma::Builder::new(self.hardware.pci.as_ref(), &identity, Ok(self))
    }

    /// Looks for signs that the device has died, and returns whether it still works.
    pub(crate) fn check_health(&self) -> bool {
        self.hardware.check_health();
        !self.hardware.admin.is_closed()
    }

    pub(crate) fn kernel_uar(&self) -> Result<(KernelUarLease<'a>, UarId)> {
        self.kernel_uar
            .lease((), || Uar::new(&self.hardware), |uar| Ok(uar.id()))
    }

    /// Counts a verb that has failed.
    pub(crate) fn tally<T>(&self, counter: Counter, result: Result<T>) -> Result<T> {
        result.inspect_err(|_| self.hardware.counters.add(counter, 1))
    }

    pub(crate) fn count_refusal(&self, call: rdma::Refused) {
        match call {
            rdma::Refused::Mmap => self.hardware.counters.add(Counter::MmapErr, 1),
            rdma::Refused::CreateQp => self.hardware.counters.add(Counter::CreateQpErr, 1),
        }
    }

    pub(crate) fn pkey(index: u16) -> Result<u16> {
        (index == 0).then_some(PKEY).ok_or(EINVAL)
    }

    /// The event queue that a new CQ asks for.
    pub(crate) fn event_queue(&self, init: &CqInit) -> Result<&Arc<EventQueue<'a>>> {
        self.eqs
            .get(init.comp_vector as usize)
            .ok_or(if self.eqs.is_empty() {
                EOPNOTSUPP
            } else {
                EINVAL
            })
    }
}
