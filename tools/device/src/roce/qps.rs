// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The table of queue pairs: their creation and destruction.

use super::{
    adapter::Adapter,
    qp::{Qp, SendQueue},
    queue::{INDEX, Queue, check_shape, number_of},
    receives::Source,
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

pub(super) struct Qps {
    table: Table<Qp>,
    gsi: Option<u32>,
}

fn queues_of(
    command: &CreateQp,
    transport: QpType,
    flags: u8,
    Adapter {
        nic,
        cqs,
        srqs,
        queue_pages,
        ..
    }: &mut Adapter,
) -> Result<(Option<SendQueue>, Source), AdminError> {
    let CreateQp {
        sq: send,
        rq: recv,
        srqn: srq,
        pd,
        uar,
        xrcd,
        ..
    } = *command;
    if transport == QpType::XrcTarget {
        let transport = command.qp_type;
        check_reserved(
            *command
                == CreateQp {
                    xrcd,
                    qp_type: transport,
                    ..Default::default()
                },
        )?;
        return srqs
            .xrcds
            .check_exists(xrcd.0)
            .map(|()| (None, Source::Xrc(xrcd)));
    }
    nic.pds
        .check_exists(pd.0)
        .and(nic.uars.check_exists(uar.0))?;
    let recv_sink = || cqs.sink(command.recv_cq, command.recv_cookie);
    let has_own = transport != QpType::XrcInitiator && srq.0 == 0;
    check_shape::<SendWqe>(send, nic.config.max_sq_depth)?;
    match has_own {
        true => check_shape::<RecvWqe>(recv, nic.config.max_rq_depth)?,
        false => check_reserved(recv == RingLayout::default())?,
    }
    let pages = queue_pages.read(
        command.memory,
        flags,
        send.queue_size() + recv.queue_size(),
        nic,
    )?;
    let source = match transport {
        QpType::XrcInitiator => Source::None,
        _ if has_own => Source::Own(
            Queue::new(pages.clone(), send.queue_size(), recv),
            pd,
            recv_sink()?,
        ),
        _ if srqs.find(srq)?.xrc.is_none() => Source::Shared(srq, recv_sink()?),
        _ => return Err(AdminError::Illegal("the SRQ is for XRC")),
    };
    let sink = cqs.sink(command.send_cq, command.send_cookie)?;
    Ok((
        Some(SendQueue::new(Queue::new(pages, 0, send), sink, pd, uar)),
        source,
    ))
}

/// Changes the counts of all that a QP uses.
fn count_users(qp: &Qp, change: i32, adapter: &mut Adapter) -> Result<(), AdminError> {
    let Adapter {
        nic,
        cqs,
        srqs,
        queue_pages,
        ..
    } = adapter;
    if let Some(send) = &qp.send {
        nic.pds
            .add_users(send.pd.0, change)
            .and(nic.uars.add_users(send.uar.0, change))?;
        cqs.count(send.sink, change)?;
        queue_pages.count(&send.queue, change);
    }
    match qp.receives.source {
        Source::None => Ok(()),
        Source::Own(_, _, sink) => cqs.count(sink, change),
        Source::Shared(number, sink) => {
            let srq = srqs.find(number)?;
            srq.users = srq.users.wrapping_add_signed(change);
            cqs.count(sink, change)
        }
        Source::Xrc(xrcd) => srqs.xrcds.add_users(xrcd.0, change),
    }
}

impl Qps {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            table: Table::new("QP", config.max_qp),
            gsi: None,
        }
    }

    pub(super) fn create(
        &mut self,
        command: &CreateQp,
        flags: u8,
        adapter: &mut Adapter,
    ) -> Result<QpNumber, AdminError> {
        check_reserved(command.reserved == 0)?;
        let transport = QpType::from_raw(command.qp_type).ok_or(AdminError::BadValue(
            "the transport",
            command.qp_type.into(),
        ))?;
        let (send, source) = queues_of(command, transport, flags, adapter)?;
        let vacancy = self.table.next_slot()?;
        let number = match transport {
            QpType::Gsi if self.gsi.is_some() => return Err(AdminError::Busy("GSI QP")),
            QpType::Gsi => {
                self.gsi = Some(vacancy.index);
                QpNumber(GSI_QPN)
            }
            _ => QpNumber(number_of(vacancy)),
        };
        let qp = Qp::new(vacancy.index, number, transport, send, source);
        count_users(&qp, 1, adapter)?;
        self.table.insert(qp).map(|_| number)
    }

    pub(super) fn destroy(
        &mut self,
        command: &DestroyQp,
        adapter: &mut Adapter,
    ) -> Result<(), AdminError> {
        use ObjectEvent::*;
        let index = self.find(QpNumber(command.qp_handle.0))?.index;
        let mut qp = self.table.remove(index)?;
        qp.abandon_work(adapter);
        self.gsi.take_if(|gsi| *gsi == index);
        let events = [
            QpFatal,
            QpReqErr,
            QpAccessErr,
            CommEst,
            SqDrained,
            QpLastWqeReached,
        ];
        adapter.notices.forget(qp.number.0, &events);
        if qp.transport == QpType::Ud {
            adapter.port.leave(None, qp.number);
        }
        count_users(&qp, -1, adapter)
    }

    pub(super) fn find(&mut self, number: QpNumber) -> Result<&mut Qp, AdminError> {
        let index = if number.0 == GSI_QPN {
            self.gsi
        } else {
            Some(INDEX.get(number.0))
        };
        let found = index.and_then(|index| self.at(index));
        found
            .filter(|qp| qp.number == number)
            .ok_or(AdminError::NotFound("QP", number.0))
    }

    /// The QP that is in a place of the table now.
    pub(super) fn at(&mut self, index: u32) -> Option<&mut Qp> {
        self.table.get_mut(index).ok()
    }

    pub(super) fn len(&self) -> usize {
        self.table.len()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Qp> {
        self.table.iter().map(|(_, qp)| qp)
    }

    pub(super) fn describe(&self) -> impl Iterator<Item = String> {
        self.iter().map(Qp::describe)
    }
}
