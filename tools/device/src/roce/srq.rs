// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Shared receive queues, and the XRC domains that some belong to.

use super::{
    cq::{Cqs, Sink},
    notices::Notices,
    queue::{INDEX, Queue, QueuePages, check_shape, number_of},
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

pub(super) struct Srq {
    pub(super) number: SrqNumber,
    pub(super) pd: PdId,
    pub(super) queue: Queue,
    pub(super) xrc: Option<(XrcdId, Sink)>,
    pub(super) limit: u32,
    /// The number of its QPs.
    pub(super) users: u32,
    pub(super) broken: bool,
}

pub(super) struct Srqs {
    table: Table<Srq>,
    pub(super) xrcds: UseCounts,
}

fn read_ring(
    memory: CtrlBuffInfo,
    flags: u8,
    shape: RingLayout,
    nic: &Nic,
    pages: &QueuePages,
) -> Result<Queue, AdminError> {
    check_shape::<RecvWqe>(shape, nic.config.max_rq_depth)?;
    let queue = Queue::new(
        pages.read(memory, flags, shape.queue_size(), nic)?,
        0,
        shape,
    );
    queue.set(&nic.host.memory, header::DEVICE_POLLING, 1);
    Ok(queue)
}

/// What a shared queue uses.
type Used<'a> = (&'a mut Nic, &'a mut Cqs, &'a mut QueuePages);

impl Srqs {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            table: Table::new("SRQ", config.max_srq),
            xrcds: UseCounts::new("XRCD", config.max_xrcd),
        }
    }

    pub(super) fn find(&mut self, number: SrqNumber) -> Result<&mut Srq, AdminError> {
        let srq = self.table.get_mut(INDEX.get(number.0)).ok();
        srq.filter(|srq| srq.number == number)
            .ok_or(AdminError::NotFound("SRQ", number.0))
    }

    pub(super) fn create(
        &mut self,
        command: &CreateSrq,
        flags: u8,
        (nic, cqs, pages): Used<'_>,
    ) -> Result<SrqNumber, AdminError> {
        let CreateSrq {
            pd,
            cqn: cq,
            cookie,
            xrcd,
            ..
        } = *command;
        check_reserved(command.reserved == 0 && command.xrc <= 1)?;
        nic.pds.check_exists(pd.0)?;
        let xrc =
            (command.xrc == 1).then(|| self.xrcds.check_exists(xrcd.0).and(cqs.sink(cq, cookie)));
        let xrc = xrc.transpose()?.map(|sink| (xrcd, sink));
        let number = SrqNumber(number_of(self.table.next_slot()?));
        let queue = read_ring(command.memory, flags, command.layout, nic, pages)?;
        let srq = Srq {
            number,
            pd,
            queue,
            xrc,
            limit: 0,
            users: 0,
            broken: false,
        };
        self.count(&srq, 1, (nic, cqs, pages))?;
        self.table.insert(srq).map(|_| number)
    }

    fn count(
        &mut self,
        srq: &Srq,
        change: i32,
        (nic, cqs, pages): Used<'_>,
    ) -> Result<(), AdminError> {
        pages.count(&srq.queue, change);
        if let Some((xrcd, sink)) = srq.xrc {
            self.xrcds
                .add_users(xrcd.0, change)
                .and(cqs.count(sink, change))?;
        }
        nic.pds.add_users(srq.pd.0, change)
    }

    pub(super) fn modify(
        &mut self,
        command: &ModifySrq,
        flags: u8,
        nic: &Nic,
        pages: &mut QueuePages,
    ) -> Result<(), AdminError> {
        let ModifySrq {
            depth,
            srq_limit: limit,
            set_limit,
            ..
        } = *command;
        let srq = self.find(command.srqn)?;
        let shape = srq.queue.shape;
        check_reserved(set_limit <= 1)?;
        check_value("the new depth", depth, depth == 0 || depth >= shape.depth)?;
        check_value("the limit", limit, limit <= depth.max(shape.depth))?;
        if depth != 0 {
            let mut ring = read_ring(
                command.memory,
                flags,
                RingLayout { depth, ..shape },
                nic,
                pages,
            )?;
            ring.restart(srq.queue.count);
            pages.count(&ring, 1);
            pages.count(&std::mem::replace(&mut srq.queue, ring), -1);
        }
        srq.limit = if set_limit == 1 { limit } else { srq.limit };
        Ok(())
    }

    pub(super) fn destroy(
        &mut self,
        &DestroySrq { srqn: srq }: &DestroySrq,
        used: Used<'_>,
        notices: &mut Notices,
    ) -> Result<(), AdminError> {
        if self.find(srq)?.users > 0 {
            return Err(AdminError::Busy("SRQ"));
        }
        notices.forget(srq.0, &[ObjectEvent::SrqLimitReached, ObjectEvent::SrqErr]);
        let srq = self.table.remove(INDEX.get(srq.0))?;
        self.count(&srq, -1, used)
    }

    pub(super) fn len(&self) -> usize {
        self.table.len()
    }

    pub(super) fn describe(&self) -> impl Iterator<Item = String> {
        let srqs = self.table.iter().map(
            |(
                _,
                Srq {
                    number,
                    pd,
                    queue,
                    xrc,
                    limit,
                    ..
                },
            )| {
                let xrcd = xrc.map_or(String::new(), |(xrcd, _)| format!(" xrcd={xrcd:?}"));
                format!(
                    "srq {number:?} pd={pd:?} depth={} limit={limit}{xrcd}",
                    queue.shape.depth
                )
            },
        );
        srqs.chain(self.xrcds.describe())
    }
}
