// SPDX-License-Identifier: GPL-2.0

//! Shared receive queues, and the XRC domains that some belong to.

use super::{
    INDEX, Nic, State,
    cq::Sink,
    number_of,
    queue::{Queue, check_shape},
};
use crate::error::{Refusal, check, check_reserved};
use ferry_abi::{
    admin::{Buffer, PdId},
    roce::{
        admin::{CreateSrq, DeallocXrcd, DestroySrq, ModifySrq, QuerySrq, SrqNumber, XrcdId},
        event::ObjectEvent,
        io::RecvDescriptor,
        queue::{Shape, header},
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

impl State {
    pub(super) fn find_srq(&self, number: SrqNumber) -> Result<&Srq, Refusal> {
        let srq = self.srqs.get(INDEX.get(number.0)).ok();
        srq.filter(|srq| srq.number == number).ok_or(Refusal::Missing("SRQ", number.0))
    }
}

impl Nic {
    fn shared_ring(&self, memory: Buffer, flags: u8, shape: Shape) -> Result<Queue, Refusal> {
        check_shape::<RecvDescriptor>(shape, self.config.max_rq_depth)?;
        let queue = Queue::new(self.queue_pages(memory, flags, shape.bytes())?, 0, shape);
        queue.set(&self.memory, header::WATCHED, 1);
        Ok(queue)
    }

    pub(super) fn create_srq(
        &mut self,
        command: &CreateSrq,
        flags: u8,
    ) -> Result<SrqNumber, Refusal> {
        let CreateSrq { pd, cq, cookie, xrcd, .. } = *command;
        check_reserved(command.reserved == 0 && command.xrc <= 1)?;
        let xrc = (command.xrc == 1).then_some((xrcd, Sink { cq, cookie }));
        let roce = &self.state.roce;
        self.state.pds.get(pd.0)?;
        xrc.map(|_| roce.xrcds.get(xrcd.0).and(roce.cqs.get(cq.0))).transpose()?;
        let number = SrqNumber(number_of(roce.srqs.vacancy()?));
        let queue = self.shared_ring(command.memory, flags, command.shape)?;
        let srq = Srq { number, pd, queue, xrc, limit: 0, users: 0, broken: false };
        self.count_srq(&srq, 1)?;
        self.state.roce.srqs.insert(srq).map(|_| number)
    }

    /// Changes the counts of all that a shared queue uses.
    fn count_srq(&mut self, srq: &Srq, change: i32) -> Result<(), Refusal> {
        let count = |users: &mut u32| *users = users.wrapping_add_signed(change);
        count(&mut self.state.pds.get_mut(srq.pd.0)?.users);
        let (roce, pages) = (&mut self.state.roce, srq.queue.pages.len() as isize);
        roce.queue_pages = roce.queue_pages.wrapping_add_signed(pages * change as isize);
        if let Some((xrcd, sink)) = srq.xrc {
            count(roce.xrcds.get_mut(xrcd.0)?);
            count(&mut roce.cqs.get_mut(sink.cq.0)?.users);
        }
        Ok(())
    }

    pub(super) fn modify_srq(&mut self, command: &ModifySrq, flags: u8) -> Result<(), Refusal> {
        let ModifySrq { depth, limit, set_limit, .. } = *command;
        let shape = self.state.roce.find_srq(command.srq)?.queue.shape;
        check_reserved(set_limit <= 1)?;
        check("the new depth", depth, depth == 0 || depth >= shape.depth)?;
        check("the limit", limit, limit <= depth.max(shape.depth))?;
        let ring = (depth != 0)
            .then(|| self.shared_ring(command.memory, flags, Shape { depth, ..shape }))
            .transpose()?;
        let roce = &mut self.state.roce;
        let srq = roce.srqs.get_mut(INDEX.get(command.srq.0))?;
        if let Some(mut ring) = ring {
            ring.count = srq.queue.count;
            roce.queue_pages += ring.pages.len() - srq.queue.pages.len();
            srq.queue = ring;
        }
        srq.limit = if set_limit == 1 { limit } else { srq.limit };
        Ok(())
    }

    pub(super) fn query_srq(&self, command: &QuerySrq) -> Result<u32, Refusal> {
        Ok(self.state.roce.find_srq(command.srq)?.limit)
    }

    pub(super) fn destroy_srq(&mut self, &DestroySrq { srq }: &DestroySrq) -> Result<(), Refusal> {
        let roce = &mut self.state.roce;
        if roce.find_srq(srq)?.users > 0 {
            return Err(Refusal::Busy("SRQ"));
        }
        roce.forget_notices(srq.0, &[ObjectEvent::SrqLimit, ObjectEvent::SrqFatal]);
        let srq = roce.srqs.remove(INDEX.get(srq.0))?;
        self.count_srq(&srq, -1)
    }

    pub(super) fn alloc_xrcd(&mut self) -> Result<XrcdId, Refusal> {
        Ok(XrcdId(self.state.roce.xrcds.insert(0)? as u16))
    }

    pub(super) fn dealloc_xrcd(&mut self, command: &DeallocXrcd) -> Result<(), Refusal> {
        match self.state.roce.xrcds.get(command.xrcd.0)? {
            0 => self.state.roce.xrcds.remove(command.xrcd.0).map(drop),
            _ => Err(Refusal::Busy("XRCD")),
        }
    }
}
