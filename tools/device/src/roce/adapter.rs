// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! All of a RoCE NIC that its QPs work with.

use super::{
    cq::Cqs, mw::Mws, notices::Notices, paging::PageFaults, port::Port, queue::QueuePages,
    srq::Srqs,
};
use crate::nic::Nic;
use ferry_abi::roce::io::Sge;
use std::sync::Arc;

pub(super) struct Adapter {
    pub(super) nic: Nic,
    pub(super) port: Port,
    pub(super) cqs: Cqs,
    pub(super) srqs: Srqs,
    pub(super) mws: Mws,
    pub(super) queue_pages: QueuePages,
    pub(super) page_faults: PageFaults,
    pub(super) notices: Notices,
    /// The lists of requests that have ended, so that the next need not allocate.
    pub(super) spare_lists: Vec<Vec<Sge>>,
    /// Each frame that a QP holds has a reference, so that they can be counted.
    pub(super) held_frames: Arc<()>,
}

impl Adapter {
    pub(super) fn new(mut nic: Nic) -> Self {
        nic.host
            .memory
            .set_write_order(crate::memory::WriteOrder::LastByteLast);
        Self {
            port: Port::new(&nic.config),
            cqs: Cqs::new(&nic.config),
            srqs: Srqs::new(&nic.config),
            mws: Mws::new(&nic.config),
            queue_pages: QueuePages::default(),
            page_faults: PageFaults::default(),
            notices: Notices::default(),
            spare_lists: Vec::new(),
            held_frames: Arc::default(),
            nic,
        }
    }

    pub(super) fn reset(&mut self) {
        let config = &self.nic.config;
        self.port.reset(config);
        (self.cqs, self.srqs, self.mws) = (Cqs::new(config), Srqs::new(config), Mws::new(config));
        (self.queue_pages, self.page_faults, self.notices) = Default::default();
    }
}
