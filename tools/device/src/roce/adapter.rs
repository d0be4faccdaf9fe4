// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The `Adapter`: the RoCE device without its QPs.
//!
//! The QPs are kept apart, so that the method of a QP can borrow all the rest as one argument.

use super::{
    cq::CqTable,
    events::PendingEvents,
    mw::MwTable,
    paging::{FaultSource, PageFaults},
    port::Port,
    queue::QueuePages,
    srq::SrqTable,
};
use crate::{error::KeyError, memory::WriteOrder, nic::Nic};
use ferry_abi::roce::io::Sge;
use std::sync::Arc;

pub(crate) struct Adapter {
    /// What the RoCE device has in common with EFA, such as the admin queue, PDs and MRs.
    pub(crate) nic: Nic,
    pub(crate) port: Port,
    pub(crate) cqs: CqTable,
    pub(crate) srqs: SrqTable,
    pub(crate) mws: MwTable,
    /// The number of pages in all queues, which `--set page-budget` limits.
    pub(crate) queue_pages: QueuePages,
    pub(crate) page_faults: PageFaults,
    pub(crate) events: PendingEvents,
    /// The SGE lists of completed send WRs, which new WRs reuse to save an allocation.
    pub(crate) spare_sg_lists: Vec<Vec<Sge>>,
    /// Counts the frames that QPs hold back for page faults. Each such frame has a clone of this
    /// `Arc`, so the reference count is one more than the number of frames.
    pub(crate) held_frame_counter: Arc<()>,
}

impl Adapter {
    pub(crate) fn new(mut nic: Nic) -> Self {
        // Many programs poll a message's last byte to learn that the whole message has arrived.
        nic.host.memory.set_write_order(WriteOrder::LastByteLast);
        Self {
            port: Port::new(&nic.config),
            cqs: CqTable::new(&nic.config),
            srqs: SrqTable::new(&nic.config),
            mws: MwTable::new(&nic.config),
            queue_pages: QueuePages::default(),
            page_faults: PageFaults::default(),
            events: PendingEvents::default(),
            spare_sg_lists: Vec::new(),
            held_frame_counter: Arc::default(),
            nic,
        }
    }

    /// Destroys all objects but those of the [`Nic`], which resets itself.
    pub(crate) fn reset(&mut self) {
        let config = &self.nic.config;
        self.port.reset(config);
        self.cqs = CqTable::new(config);
        self.srqs = SrqTable::new(config);
        self.mws = MwTable::new(config);
        self.queue_pages = QueuePages::default();
        self.page_faults = PageFaults::default();
        self.events = PendingEvents::default();
    }

    /// Raises a page fault if `error` is a missing page, and returns whether the access should be
    /// tried again later.
    pub(crate) fn raise_page_fault(&mut self, error: KeyError, source: FaultSource) -> bool {
        self.page_faults
            .raise(error, source, &mut self.nic, &mut self.events)
    }
}
