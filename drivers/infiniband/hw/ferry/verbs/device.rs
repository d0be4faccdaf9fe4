// SPDX-License-Identifier: GPL-2.0

//! [`Ferry`], the driver's data for a device that is registered with the RDMA core.

use super::uar::{
    KernelUar,
    KernelUarRef,
    Uar, //
};
use crate::hw::{
    bars::Bar,
    counters::Counter,
    eq::EventQueue,
    features::Features,
    hardware::Hardware, //
};
use ferry_abi::admin::UarId;
use kernel::{
    prelude::*,
    sync::Arc, //
};
use rdma::CqInit;

/// The P_Key of the default partition, with full membership.
const DEFAULT_PKEY: u16 = 0xffff;

/// A device as its verbs see it. `S` is the part that only EFA or only the RoCE device has.
pub(crate) struct Ferry<'a, S> {
    pub(crate) hardware: Arc<Hardware<'a>>,
    pub(crate) features: Features,
    pub(crate) specific: S,
    /// The BAR that holds the queues' doorbells.
    pub(crate) doorbells: Bar<'a>,
    /// The event queues, one for each completion vector.
    pub(crate) eqs: KVec<Arc<EventQueue<'a>>>,
    /// The user access region (UAR): the pages with the doorbells of all kernel clients.
    kernel_uar: KernelUar<'a>,
}

impl<'a, S> Ferry<'a, S> {
    pub(crate) fn new(
        hardware: Arc<Hardware<'a>>,
        features: Features,
        eqs: KVec<Arc<EventQueue<'a>>>,
        specific: S,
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

    /// Starts to register the device with the RDMA core.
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
        // Programs create CQs on vector 0 even if the device has no event queue, so at least one
        // vector is reported.
        identity.num_comp_vectors = self.eqs.len().max(1).try_into()?;
        rdma::Builder::new(self.hardware.pci.as_ref(), &identity, Ok(self))
    }

    /// Looks for signs that the device has failed, and returns whether it still takes commands.
    pub(crate) fn check_health(&self) -> bool {
        self.hardware.check_health();
        !self.hardware.admin.is_closed()
    }

    /// Returns a reference that keeps the user access region (UAR) with the kernel clients'
    /// doorbells allocated, and that UAR's number.
    pub(crate) fn kernel_uar(&self) -> Result<(KernelUarRef<'a>, UarId)> {
        // There is only one such UAR, so its key in the table of shared objects is `()`.
        self.kernel_uar
            .get_or_create((), || Uar::new(&self.hardware), |uar| Ok(uar.id()))
    }

    /// Passes on the `result` of a verb, and increments `counter` if it is an error.
    pub(crate) fn count_failure<T>(&self, counter: Counter, result: Result<T>) -> Result<T> {
        if result.is_err() {
            self.hardware.counters.add(counter, 1);
        }
        result
    }

    /// Counts a call that the `rdma` crate has refused before it reached the driver.
    pub(crate) fn count_refusal(&self, call: rdma::Refused) {
        let counter = match call {
            rdma::Refused::Mmap => Counter::MmapErr,
            rdma::Refused::CreateQp => Counter::CreateQpErr,
        };
        self.hardware.counters.add(counter, 1);
    }

    /// Returns an entry of the P_Key table, which holds only the default partition.
    pub(crate) fn pkey(index: u16) -> Result<u16> {
        match index {
            0 => Ok(DEFAULT_PKEY),
            _ => Err(EINVAL),
        }
    }

    /// Returns the event queue of the completion vector that a new CQ asks for.
    pub(crate) fn event_queue(&self, init: &CqInit) -> Result<&Arc<EventQueue<'a>>> {
        if self.eqs.is_empty() {
            return Err(EOPNOTSUPP);
        }
        self.eqs.get(init.comp_vector as usize).ok_or(EINVAL)
    }
}
