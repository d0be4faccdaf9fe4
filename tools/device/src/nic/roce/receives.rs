// SPDX-License-Identifier: GPL-2.0

//! Taking receives from a QP's own queue or a shared one, and ending them.

use super::{Counter, Failure, INDEX, Nic, cq::Sink, qp::Receives, queue::Queue};
use crate::{memory::GuestMemory, world::World};
use ferry_abi::{
    admin::PdId,
    roce::{
        admin::SrqNumber,
        event::ObjectEvent,
        io::{Cqe, RecvDescriptor, Sge},
    },
};
use zerocopy::IntoBytes;

/// A receive that a QP has taken. It is held until its message has arrived in full.
#[derive(Default)]
pub(super) struct Receive {
    pub(super) held: bool,
    pub(super) pd: PdId,
    pub(super) buffers: Vec<Sge>,
    /// What is wrong with its descriptor.
    pub(super) flaw: Option<Failure>,
    tag: u32,
    sink: Sink,
    /// The shared queue that it is from, or 0.
    srq: SrqNumber,
}

impl Receive {
    fn read(&mut self, queue: &Queue, memory: &GuestMemory) -> Result<(), Failure> {
        let mut descriptor = RecvDescriptor::default();
        queue.read(memory, 0, descriptor.as_mut_bytes())?;
        self.tag = descriptor.tag;
        if descriptor.reserved != 0 || descriptor.count > queue.shape.recv_buffers() {
            return Err(Failure::Malformed("a reserved bit is set, or it has too many buffers"));
        }
        self.buffers.resize(descriptor.count as usize, Sge::default());
        Ok(queue.read(memory, size_of::<RecvDescriptor>(), self.buffers.as_mut_bytes())?)
    }

    /// Takes the next receive if there is one, and returns how many there were.
    fn take(&mut self, queue: &mut Queue, memory: &GuestMemory) -> Result<u32, Failure> {
        let posted = queue.posted(memory)?;
        if posted > 0 {
            self.flaw = self.read(queue, memory).err();
            self.held = true;
            queue.advance();
        }
        Ok(posted)
    }
}

impl Nic {
    /// Has a QP hold a receive, and says whether there was one. An XRC target takes it from `named`.
    pub(super) fn hold_receive(
        &mut self,
        index: u32,
        named: SrqNumber,
        world: &mut World,
    ) -> Result<bool, Failure> {
        let qp = self.state.roce.qps.get(index).map_err(|_| Failure::Flushed)?;
        if qp.receive.held && matches!(qp.receives, Receives::Xrc(_)) && qp.receive.srq != named {
            self.fail_receive_held(index, Failure::Flushed, world);
        }
        let (memory, roce) = (&self.memory, &mut self.state.roce);
        let qp = roce.qps.get_mut(index).map_err(|_| Failure::Flushed)?;
        let receive = &mut qp.receive;
        let (number, sink) = match (&mut qp.receives, qp.owner) {
            _ if receive.held => return Ok(true),
            (Receives::Own(queue, sink), Some((pd, _))) => {
                (receive.pd, receive.sink) = (pd, *sink);
                return Ok(receive.take(queue, memory)? > 0);
            }
            (Receives::Shared(number, sink), _) => (*number, Some(*sink)),
            (Receives::Xrc(_), _) => (named, None),
            _ => return Ok(false),
        };
        let srq = roce.srqs.get_mut(INDEX.get(number.0)).map_err(|_| Failure::Flushed)?;
        (receive.pd, receive.srq) = (srq.pd, number);
        receive.sink = sink.or(srq.xrc.map(|(_, sink)| sink)).unwrap_or_default();
        let taken = match srq.broken {
            true => return Err(Failure::Malformed("its shared queue is broken")),
            false => receive.take(&mut srq.queue, memory),
        };
        match taken {
            Ok(posted) if (1..=srq.limit).contains(&posted) => {
                srq.limit = 0;
                roce.notify(ObjectEvent::SrqLimit, number.0);
            }
            Ok(_) => {}
            Err(_) => {
                srq.broken = true;
                roce.notify(ObjectEvent::SrqFatal, number.0);
            }
        }
        Ok(taken? > 0)
    }

    /// Completes the receive that a QP holds, if any. Says whether its CQ could take that.
    pub(super) fn end_receive(
        &mut self,
        index: u32,
        entry: Cqe,
        solicited: bool,
        world: &mut World,
    ) -> bool {
        let roce = &mut self.state.roce;
        let Ok(qp) = roce.qps.get_mut(index) else { return true };
        let (number, &Receive { tag, sink, srq, .. }) = (qp.number, &qp.receive);
        // An XRC queue, and then its CQ, can be destroyed in the middle of a message.
        if !std::mem::take(&mut qp.receive.held) || (srq.0 != 0 && roce.find_srq(srq).is_err()) {
            return true;
        }
        let counter = if entry.status == 0 { Counter::RECV_WRS } else { Counter::FAILED_WRS };
        self.counters.add(counter, 1);
        if entry.status == 0 {
            trace!(world, self.index, "qp {number:?} receive {tag} completed");
        }
        self.complete(sink, Cqe { tag, qp: number, ..entry }, solicited, world)
    }

    /// Likewise, with an error.
    pub(super) fn fail_receive_held(
        &mut self,
        index: u32,
        why: Failure,
        world: &mut World,
    ) -> bool {
        if let Some(qp) = self.state.roce.qps.get(index).ok().filter(|qp| qp.receive.held) {
            trace!(
                world,
                self.index, "qp {:?} receive {} failed: {why}", qp.number, qp.receive.tag
            );
        }
        self.end_receive(index, Cqe { status: why.status(), ..Default::default() }, false, world)
    }

    /// Flushes the receive that a QP holds, and those that its own queue has now.
    pub(super) fn flush_receive_queue(&mut self, index: u32, world: &mut World) {
        let posted = match self.state.roce.qps.get(index).map(|qp| &qp.receives) {
            Ok(Receives::Own(queue, _)) => queue.posted(&self.memory).unwrap_or(0),
            _ => 0,
        };
        self.fail_receive_held(index, Failure::Flushed, world);
        for _ in 0..posted {
            let _ = self.hold_receive(index, SrqNumber(0), world);
            self.fail_receive_held(index, Failure::Flushed, world);
        }
    }
}
