// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Taking receives from a QP's own queue or a shared one, and ending them.

use super::{
    adapter::Adapter,
    cq::{Origin, Sink},
    failure::Failure,
    queue::Queue,
};
use crate::{memory::GuestMemory, nic::Counter};
use ferry_abi::{
    admin::PdId,
    roce::{
        admin::{QpNumber, SrqNumber, XrcdId},
        event::ObjectEvent,
        io::{Cqe, RecvWqe, Sge},
    },
};
use zerocopy::IntoBytes;

/// Where a QP's receives come from.
pub(super) enum Source {
    None,
    Own(Queue, PdId, Sink),
    Shared(SrqNumber, Sink),
    /// Each request names a shared queue of this domain.
    Xrc(XrcdId),
}

/// The receive that a QP has taken last. It is held until its message has arrived in full.
#[derive(Default)]
pub(super) struct Receive {
    is_held: bool,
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
    fn read(&mut self, queue: &Queue, count: u32, memory: &GuestMemory) -> Result<(), Failure> {
        let mut descriptor = RecvWqe::default();
        queue.read(memory, (count, 0), descriptor.as_mut_bytes())?;
        self.tag = descriptor.tag;
        if descriptor.reserved != 0 || descriptor.num_sge > queue.shape.max_recv_sge() {
            return Err(Failure::Malformed(
                "a reserved bit is set, or it has too many buffers",
            ));
        }
        self.buffers
            .resize(descriptor.num_sge as usize, Sge::default());
        Ok(queue.read(
            memory,
            (count, size_of::<RecvWqe>()),
            self.buffers.as_mut_bytes(),
        )?)
    }

    /// Takes the next receive if there is one, and returns how many there were.
    fn take(&mut self, queue: &mut Queue, memory: &GuestMemory) -> Result<u32, Failure> {
        let posted = queue.posted(memory)?;
        if posted > 0 {
            self.flaw = self.read(queue, queue.count, memory).err();
            self.is_held = true;
            queue.advance();
        }
        Ok(posted)
    }
}

pub(super) struct Receives {
    qp: QpNumber,
    pub(super) source: Source,
    pub(super) current: Receive,
}

impl Receives {
    pub(super) fn new(qp: QpNumber, source: Source) -> Self {
        Self {
            qp,
            source,
            current: Receive::default(),
        }
    }

    /// Holds a receive, and says whether there was one. An XRC target takes it from `named`.
    pub(super) fn hold(
        &mut self,
        named: SrqNumber,
        adapter: &mut Adapter,
    ) -> Result<bool, Failure> {
        if matches!(self.source, Source::Xrc(_)) && self.current.srq != named {
            self.fail(Failure::Flushed, adapter);
        }
        let (receive, memory) = (&mut self.current, &adapter.nic.host.memory);
        let (number, sink) = match &mut self.source {
            _ if receive.is_held => return Ok(true),
            Source::None => return Ok(false),
            Source::Own(queue, pd, sink) => {
                (receive.pd, receive.sink) = (*pd, *sink);
                return Ok(receive.take(queue, memory)? > 0);
            }
            Source::Shared(number, sink) => (*number, Some(*sink)),
            Source::Xrc(_) => (named, None),
        };
        let srq = adapter.srqs.find(number).map_err(|_| Failure::Flushed)?;
        if srq.broken {
            return Err(Failure::Malformed("its shared queue is broken"));
        }
        (receive.pd, receive.srq) = (srq.pd, number);
        receive.sink = sink.or(srq.xrc.map(|(_, sink)| sink)).unwrap_or_default();
        let posted = receive.take(&mut srq.queue, memory).inspect_err(|_| {
            srq.broken = true;
            adapter.notices.notify(ObjectEvent::SrqErr, number.0);
        })?;
        if (1..=srq.limit).contains(&posted) {
            srq.limit = 0;
            adapter
                .notices
                .notify(ObjectEvent::SrqLimitReached, number.0);
        }
        Ok(posted > 0)
    }

    /// Completes the receive that is held, if any. Says whether its CQ could take that.
    pub(super) fn complete(&mut self, entry: Cqe, solicited: bool, adapter: &mut Adapter) -> bool {
        let (&Receive { tag, sink, srq, .. }, qp) = (&self.current, self.qp);
        let Adapter {
            nic,
            cqs,
            srqs,
            notices,
            ..
        } = adapter;
        // An XRC queue, and then its CQ, can be destroyed in the middle of a message.
        if !std::mem::take(&mut self.current.is_held) || (srq.0 != 0 && srqs.find(srq).is_err()) {
            return true;
        }
        nic.counters.add(
            if entry.status == 0 {
                Counter::RECV_WRS
            } else {
                Counter::FAILED_WRS
            },
            1,
        );
        if entry.status == 0 {
            trace!(nic.host, "qp {qp:?} receive {tag} completed");
        }
        cqs.complete(
            sink,
            Cqe {
                tag,
                qp_num: qp,
                ..entry
            },
            Origin::Receive { solicited },
            nic,
            notices,
        )
    }

    /// Likewise, with an error.
    pub(super) fn fail(&mut self, why: Failure, adapter: &mut Adapter) -> bool {
        let (host, qp, tag) = (&adapter.nic.host, self.qp, self.current.tag);
        if let (Failure::Lkey(key, error), Some(checker)) = (why, &adapter.nic.checker) {
            checker.on_bad_receive_lkey(qp.0, key.0, error);
        }
        match why {
            _ if !self.current.is_held => {}
            Failure::Flushed => trace!(host, "qp {qp:?} receive {tag} failed: {why}"),
            _ => failure!(host, "qp {qp:?} receive {tag} failed: {why}"),
        }
        self.complete(
            Cqe {
                status: why.status(),
                ..Default::default()
            },
            false,
            adapter,
        )
    }

    /// Flushes the receive that is held, and those that the QP's own queue has now.
    pub(super) fn flush(&mut self, adapter: &mut Adapter) {
        let posted = match &self.source {
            Source::Own(queue, ..) => queue.posted(&adapter.nic.host.memory).unwrap_or(0),
            _ => 0,
        };
        self.fail(Failure::Flushed, adapter);
        for _ in 0..posted {
            let _ = self.hold(SrqNumber(0), adapter);
            self.fail(Failure::Flushed, adapter);
        }
    }

    /// Lets go of the receive that is held, with no completion if it is from the QP's own queue.
    pub(super) fn abandon(&mut self, adapter: &mut Adapter) {
        match self.source {
            Source::Own(..) => self.current.is_held = false,
            // A shared queue's owner needs the receive's tag back.
            _ => drop(self.fail(Failure::Flushed, adapter)),
        }
    }
}
