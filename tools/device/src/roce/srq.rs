// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! SRQs and XRC domains (XRCDs): their tables and their admin commands.
//!
//! A QP takes WQEs from an SRQ in [`recv_queue`](super::recv_queue).
//!
//! A queue's *header* precedes its ring in guest memory. Software and the device exchange their
//! positions and flags there. `QueuePages` counts the pages in all of a NIC's queues, which
//! `--set page-budget` limits.

use super::{
    cq::{CqBinding, CqTable},
    events::PendingEvents,
    queue::{NUMBER_INDEX, Queue, QueuePages, check_layout, object_number},
};
use crate::{
    config::Config,
    error::{AdminError, check_reserved, check_value},
    nic::{Nic, UseCounts},
    table::Table,
};
use ferry_abi::{
    admin::{CtrlBuffInfo, PdId},
    roce::{
        admin::{CreateSrq, DestroySrq, ModifySrq, SrqNumber, XrcdId},
        event::ObjectEvent,
        io::RecvWqe,
        queue::{RingLayout, header},
    },
};

/// What an XRC SRQ has in addition to a plain one.
#[derive(Clone, Copy)]
pub(crate) struct XrcAttr {
    /// The XRCD whose target QPs may use the SRQ.
    pub(crate) xrcd: XrcdId,
    /// Where the SRQ's WQEs complete. Those of a plain SRQ complete on the CQ of their QP.
    pub(crate) cq: CqBinding,
}

pub(crate) struct Srq {
    srqn: SrqNumber,
    pub(crate) pd: PdId,
    pub(crate) queue: Queue,
    /// `None` for a plain SRQ.
    pub(crate) xrc: Option<XrcAttr>,
    /// An event is raised when fewer WQEs than this are left. 0 means that none is asked for.
    pub(crate) srq_limit: u32,
    /// The number of QPs that were created with the SRQ.
    pub(crate) users: u32,
    /// The SRQ's header was corrupt or unreadable, and no more WQEs are taken from it.
    pub(crate) is_broken: bool,
}

impl Srq {
    fn describe(&self) -> String {
        let mut line = format!(
            "srq {:?} pd={:?} depth={} limit={}",
            self.srqn, self.pd, self.queue.layout.depth, self.srq_limit
        );
        if let Some(xrc) = self.xrc {
            line += &format!(" xrcd={:?}", xrc.xrcd);
        }
        line
    }
}

/// Checks the ring that an admin command describes, and reads its page list from `memory`. The
/// command's `flags` tell the form of that list.
fn open_ring(
    memory: CtrlBuffInfo,
    flags: u8,
    layout: RingLayout,
    nic: &Nic,
    pages: &QueuePages,
) -> Result<Queue, AdminError> {
    check_layout::<RecvWqe>(layout, nic.config.max_rq_depth)?;
    let page_list = pages.read_page_list(memory, flags, layout.queue_size(), nic)?;
    // The SRQ starts at offset 0 of its pages.
    let queue = Queue::new(page_list, 0, layout);
    // The device reads the number of posted WQEs from the header whenever it needs a WQE. So it
    // tells software, with the value 1, that a post never needs a doorbell.
    queue.write_header(&nic.host.memory, header::DEVICE_POLLING, 1);
    Ok(queue)
}

/// The SRQs and the XRCDs of a NIC.
pub(crate) struct SrqTable {
    table: Table<Srq>,
    pub(crate) xrcds: UseCounts,
}

impl SrqTable {
    pub(crate) fn new(config: &Config) -> Self {
        Self {
            table: Table::new("SRQ", config.max_srq),
            xrcds: UseCounts::new("XRCD", config.max_xrcd),
        }
    }

    pub(crate) fn find(&mut self, srqn: SrqNumber) -> Result<&mut Srq, AdminError> {
        match self.table.get_mut(NUMBER_INDEX.get(srqn.0)) {
            Ok(srq) if srq.srqn == srqn => Ok(srq),
            _ => Err(AdminError::NotFound("SRQ", srqn.0)),
        }
    }

    pub(crate) fn create(
        &mut self,
        command: &CreateSrq,
        flags: u8,
        nic: &mut Nic,
        cqs: &mut CqTable,
        pages: &mut QueuePages,
    ) -> Result<SrqNumber, AdminError> {
        // `xrc` is a boolean, so its values above 1 are reserved.
        check_reserved(command.reserved == 0 && command.xrc <= 1)?;
        nic.pds.check_exists(command.pd.0)?;
        let mut xrc = None;
        if command.is_xrc() {
            self.xrcds.check_exists(command.xrcd.0)?;
            xrc = Some(XrcAttr {
                xrcd: command.xrcd,
                cq: cqs.binding(command.cqn, command.cookie)?,
            });
        }
        let srqn = SrqNumber(object_number(self.table.next_slot()?));
        let srq = Srq {
            srqn,
            pd: command.pd,
            queue: open_ring(command.memory, flags, command.layout, nic, pages)?,
            xrc,
            srq_limit: 0,
            users: 0,
            is_broken: false,
        };
        self.update_use_counts(&srq, 1, nic, cqs, pages)?;
        self.table.insert(srq)?;
        Ok(srqn)
    }

    /// Adds `change`, which is 1 or -1, to the use counts of everything that `srq` refers to.
    fn update_use_counts(
        &mut self,
        srq: &Srq,
        change: i32,
        nic: &mut Nic,
        cqs: &mut CqTable,
        pages: &mut QueuePages,
    ) -> Result<(), AdminError> {
        pages.charge(&srq.queue, change);
        if let Some(xrc) = srq.xrc {
            self.xrcds.add_users(xrc.xrcd.0, change)?;
            cqs.add_users(xrc.cq, change)?;
        }
        nic.pds.add_users(srq.pd.0, change)
    }

    pub(crate) fn modify(
        &mut self,
        command: &ModifySrq,
        flags: u8,
        nic: &Nic,
        pages: &mut QueuePages,
    ) -> Result<(), AdminError> {
        let srq = self.find(command.srqn)?;
        let old_layout = srq.queue.layout;
        // A depth of 0 leaves the ring as it is.
        let is_resize = command.depth != 0;
        let depth = if is_resize {
            command.depth
        } else {
            old_layout.depth
        };
        check_reserved(command.set_limit <= 1)?;
        check_value("the new depth", depth, depth >= old_layout.depth)?;
        check_value("the limit", command.srq_limit, command.srq_limit <= depth)?;
        if is_resize {
            let layout = RingLayout {
                depth,
                ..old_layout
            };
            let mut new_queue = open_ring(command.memory, flags, layout, nic, pages)?;
            // WQEs keep their sequence numbers in the new ring.
            new_queue.restart_at(srq.queue.count);
            pages.replace(&mut srq.queue, new_queue);
        }
        if command.sets_limit() {
            srq.srq_limit = command.srq_limit;
        }
        Ok(())
    }

    pub(crate) fn destroy(
        &mut self,
        command: &DestroySrq,
        nic: &mut Nic,
        cqs: &mut CqTable,
        pages: &mut QueuePages,
        events: &mut PendingEvents,
    ) -> Result<(), AdminError> {
        let srqn = command.srqn;
        if self.find(srqn)?.users > 0 {
            return Err(AdminError::Busy("SRQ"));
        }
        events.discard_for_object(srqn.0, &[ObjectEvent::SrqLimitReached, ObjectEvent::SrqErr]);
        let srq = self.table.remove(NUMBER_INDEX.get(srqn.0))?;
        self.update_use_counts(&srq, -1, nic, cqs, pages)
    }

    pub(crate) fn len(&self) -> usize {
        self.table.len()
    }

    /// Returns a line about each SRQ and each XRCD, for `ferry ctl objects`.
    pub(crate) fn describe(&self) -> impl Iterator<Item = String> {
        let srqs = self.table.iter().map(|(_, srq)| srq.describe());
        srqs.chain(self.xrcds.describe())
    }
}
