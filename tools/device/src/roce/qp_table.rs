// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The QPs of a NIC: their creation, lookup and destruction.
//!
//! An `Adapter` is the device without its QPs. It contains the `Nic`, which is the part that an EFA
//! and the RoCE device have in common.

use super::{
    adapter::Adapter,
    qp::{Qp, SendQueue},
    queue::{NUMBER_INDEX, Queue, check_layout, object_number},
    recv_queue::{NO_SRQ, RecvSource},
};
use crate::{
    config::Config,
    error::{AdminError, check_reserved},
    table::Table,
};
use ferry_abi::{
    admin::DestroyQp,
    roce::{
        GSI_QPN,
        admin::{CreateQp, QpNumber, QpType},
        event::ObjectEvent,
        io::{RecvWqe, SendWqe},
        queue::RingLayout,
    },
};

/// All the asynchronous events that a QP can have.
const QP_EVENTS: [ObjectEvent; 6] = [
    ObjectEvent::QpFatal,
    ObjectEvent::QpReqErr,
    ObjectEvent::QpAccessErr,
    ObjectEvent::CommEst,
    ObjectEvent::SqDrained,
    ObjectEvent::QpLastWqeReached,
];

/// Checks the command for an XRC target, which has no queues and belongs only to an XRCD.
fn check_xrc_target(command: &CreateQp, adapter: &Adapter) -> Result<(), AdminError> {
    let expected = CreateQp {
        xrcd: command.xrcd,
        qp_type: command.qp_type,
        ..Default::default()
    };
    check_reserved(*command == expected)?;
    adapter.srqs.xrcds.check_exists(command.xrcd.0)
}

/// Checks the command for any QP but an XRC target, and sets up the QP's queues. Both queues are in
/// one list of pages: the send queue at offset 0, and the receive queue behind it. `flags` are
/// those of the admin queue's entry, and tell the form of that list.
fn open_queues(
    command: &CreateQp,
    qp_type: QpType,
    flags: u8,
    adapter: &mut Adapter,
) -> Result<(SendQueue, RecvSource), AdminError> {
    let nic = &adapter.nic;
    nic.pds.check_exists(command.pd.0)?;
    nic.uars.check_exists(command.uar.0)?;
    check_layout::<SendWqe>(command.sq, nic.config.max_sq_depth)?;
    let has_rq = qp_type != QpType::XrcInitiator && command.srqn == NO_SRQ;
    if has_rq {
        check_layout::<RecvWqe>(command.rq, nic.config.max_rq_depth)?;
    } else {
        check_reserved(command.rq == RingLayout::default())?;
    }
    let sq_size = command.sq.queue_size();
    let total_size = sq_size + command.rq.queue_size();
    let pages = adapter
        .queue_pages
        .read_page_list(command.memory, flags, total_size, nic)?;

    let recv_source = if qp_type == QpType::XrcInitiator {
        RecvSource::None
    } else if has_rq {
        RecvSource::Rq {
            queue: Queue::new(pages.clone(), sq_size, command.rq),
            pd: command.pd,
            cq: adapter.cqs.binding(command.recv_cq, command.recv_cookie)?,
        }
    } else {
        if adapter.srqs.find(command.srqn)?.xrc.is_some() {
            return Err(AdminError::Illegal("the SRQ is for XRC"));
        }
        RecvSource::Srq {
            srqn: command.srqn,
            cq: adapter.cqs.binding(command.recv_cq, command.recv_cookie)?,
        }
    };
    let send_cq = adapter.cqs.binding(command.send_cq, command.send_cookie)?;
    let sq = SendQueue::new(
        Queue::new(pages, 0, command.sq),
        send_cq,
        command.pd,
        command.uar,
    );
    Ok((sq, recv_source))
}

/// Adds `change`, which is 1 or -1, to the use counts of everything that `qp` refers to.
fn update_use_counts(qp: &Qp, change: i32, adapter: &mut Adapter) -> Result<(), AdminError> {
    if let Some(sq) = &qp.sq {
        adapter.nic.pds.add_users(sq.pd.0, change)?;
        adapter.nic.uars.add_users(sq.uar.0, change)?;
        adapter.cqs.add_users(sq.cq, change)?;
        // The send queue's page list includes the receive queue.
        adapter.queue_pages.charge(&sq.queue, change);
    }
    match qp.rq.source {
        RecvSource::None => Ok(()),
        RecvSource::Rq { cq, .. } => adapter.cqs.add_users(cq, change),
        RecvSource::Srq { srqn, cq } => {
            let srq = adapter.srqs.find(srqn)?;
            srq.users = srq.users.wrapping_add_signed(change);
            adapter.cqs.add_users(cq, change)
        }
        RecvSource::Xrc(xrcd) => adapter.srqs.xrcds.add_users(xrcd.0, change),
    }
}

pub(crate) struct QpTable {
    table: Table<Qp>,
    /// The index of the GSI QP. Its number is fixed, and so does not contain its index.
    gsi_index: Option<u32>,
}

impl QpTable {
    pub(crate) fn new(config: &Config) -> Self {
        Self {
            table: Table::new("QP", config.max_qp),
            gsi_index: None,
        }
    }

    pub(crate) fn create(
        &mut self,
        command: &CreateQp,
        flags: u8,
        adapter: &mut Adapter,
    ) -> Result<QpNumber, AdminError> {
        check_reserved(command.reserved == 0)?;
        let Some(qp_type) = command.qp_type() else {
            return Err(AdminError::BadValue(
                "the QP's type",
                command.qp_type.into(),
            ));
        };
        let (sq, recv_source) = if qp_type == QpType::XrcTarget {
            check_xrc_target(command, adapter)?;
            (None, RecvSource::Xrc(command.xrcd))
        } else {
            let (sq, recv_source) = open_queues(command, qp_type, flags, adapter)?;
            (Some(sq), recv_source)
        };
        let slot = self.table.next_slot()?;
        let qp_num = if qp_type == QpType::Gsi {
            if self.gsi_index.is_some() {
                return Err(AdminError::Busy("GSI QP"));
            }
            self.gsi_index = Some(slot.index);
            QpNumber(GSI_QPN)
        } else {
            // The number combines the QP's index with a count of the earlier QPs at that index.
            QpNumber(object_number(slot))
        };
        let qp = Qp::new(slot.index, qp_num, qp_type, sq, recv_source);
        update_use_counts(&qp, 1, adapter)?;
        self.table.insert(qp)?;
        Ok(qp_num)
    }

    pub(crate) fn destroy(
        &mut self,
        command: &DestroyQp,
        adapter: &mut Adapter,
    ) -> Result<(), AdminError> {
        let qp_num = QpNumber(command.qp_handle.0);
        let index = self.find(qp_num)?.index;
        let mut qp = self.table.remove(index)?;
        qp.abandon_work(adapter);
        if self.gsi_index == Some(index) {
            self.gsi_index = None;
        }
        adapter.events.discard_for_object(qp_num.0, &QP_EVENTS);
        if qp.qp_type == QpType::Ud {
            adapter.port.detach_from_all_groups(qp_num);
        }
        update_use_counts(&qp, -1, adapter)
    }

    pub(crate) fn find(&mut self, qp_num: QpNumber) -> Result<&mut Qp, AdminError> {
        let index = if qp_num.0 == GSI_QPN {
            self.gsi_index
        } else {
            Some(NUMBER_INDEX.get(qp_num.0))
        };
        match index.and_then(|index| self.by_index(index)) {
            Some(qp) if qp.qp_num == qp_num => Ok(qp),
            _ => Err(AdminError::NotFound("QP", qp_num.0)),
        }
    }

    /// Returns the QP that has `index` now. If the NIC has been unlocked since the caller got the
    /// index, a new QP may have taken the old one's place.
    pub(crate) fn by_index(&mut self, index: u32) -> Option<&mut Qp> {
        self.table.get_mut(index).ok()
    }

    pub(crate) fn len(&self) -> usize {
        self.table.len()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Qp> {
        self.table.iter().map(|(_, qp)| qp)
    }
}
