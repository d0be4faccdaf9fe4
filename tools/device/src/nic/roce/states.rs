// SPDX-License-Identifier: GPL-2.0

//! A queue pair's attributes and states.

use super::{
    Failure, Nic,
    port::{GIDS, MAX_RD_ATOMIC},
    qp::Receives,
};
use crate::{
    error::{Refusal, check, check_reserved},
    fabric::{Fabric, Source},
    nic::may_go,
    world::World,
};
use ferry_abi::{
    admin::QpState,
    roce::{
        access,
        admin::{ModifyQp, QpAttributes, QueryQp},
        event::ObjectEvent,
        queue::header,
    },
};
use std::sync::atomic::{Ordering, fence};

/// The bits of a QP number and of a packet sequence number.
pub(super) const BITS_24: u32 = (1 << 24) - 1;

/// `present` with what `given` names, if all of that is valid.
fn merge(mut present: QpAttributes, given: &QpAttributes) -> Result<QpAttributes, Refusal> {
    macro_rules! take {
        ($($bit:ident $field:ident $range:expr;)*) => {$(
            if given.mask & QpAttributes::$bit != 0 {
                check(stringify!($field), given.$field, $range.contains(&given.$field))?;
                present.$field = given.$field;
            }
        )*};
    }
    take! {
        QKEY qkey 0..=u32::MAX;
        SQ_PSN sq_psn 0..=BITS_24;
        RQ_PSN rq_psn 0..=BITS_24;
        ACCESS access 0..=u8::MAX;
        MTU mtu 1..=5;
        TIMEOUT timeout 0..=31;
        RETRY retry 0..=7;
        RNR_RETRY rnr_retry 0..=7;
        RNR_TIMER rnr_timer 0..=31;
        MAX_RD_ATOMIC max_rd_atomic 0..=MAX_RD_ATOMIC;
        MAX_DEST_RD_ATOMIC max_dest_rd_atomic 0..=MAX_RD_ATOMIC;
        DRAINING draining 0..=1;
    }
    if given.mask & QpAttributes::PEER != 0 {
        check("the peer", given.peer.0, given.peer.0 <= BITS_24)?;
        present.peer = given.peer;
    }
    if given.mask & QpAttributes::PATH != 0 {
        let index = given.path.source_index;
        check("the source GID's index", index, u16::from(index) < GIDS)?;
        present.path = given.path;
    }
    check_reserved(
        given.mask < QpAttributes::DRAINING << 1 && present.access & !access::REMOTE == 0,
    )?;
    Ok(present)
}

impl Nic {
    pub(super) fn read_qp(&self, command: &QueryQp) -> Result<QpAttributes, Refusal> {
        let qp = self.state.roce.qps.get(self.state.roce.find_qp(command.qp)?)?;
        let busy = qp.send.as_ref().is_some_and(|send| send.is_busy());
        let draining = (qp.state == QpState::Sqd && busy).into();
        Ok(QpAttributes { state: qp.state as u8, draining, ..qp.attributes })
    }

    pub(super) fn change_qp(
        &mut self,
        ModifyQp { qp, attributes: given }: &ModifyQp,
        world: &mut World,
        fabric: &mut Fabric,
    ) -> Result<(), Refusal> {
        let index = self.state.roce.find_qp(*qp)?;
        let qp = self.state.roce.qps.get_mut(index)?;
        let merged = merge(qp.attributes, given)?;
        if given.mask & QpAttributes::STATE == 0 {
            qp.attributes = merged;
            return Ok(());
        }
        let to = QpState::from_raw(given.state.into())
            .ok_or(Refusal::Value("a QP's state", given.state.into()))?;
        if !may_go(qp.state, to) {
            return Err(Refusal::Transition(qp.state, to));
        }
        qp.attributes = merged;
        self.enter_state(index, to, world, fabric);
        // The driver is promised that nothing is outstanding once it has the reply.
        if to == QpState::Error {
            self.flush_requests(index, world, fabric);
        }
        Ok(())
    }

    /// Stops all that a QP is doing, without completions for its own queues.
    pub(super) fn abandon_work(&mut self, index: u32, world: &mut World, fabric: &mut Fabric) {
        let Ok(qp) = self.state.roce.qps.get_mut(index) else { return };
        if qp.send.as_mut().is_some_and(|send| send.abandon()) {
            fabric.cancel(|source| source == Source { nic: self.index, qp: index });
        }
        (qp.arrived, qp.established) = (0, false);
        match qp.receives {
            Receives::Own(..) => qp.receive.held = false,
            // A shared queue's owner needs the receive's tag back.
            _ => drop(self.fail_receive_held(index, Failure::Flushed, world)),
        }
    }

    /// Moves a QP to `state`. Its send queue is flushed in its next turn, since one may be running.
    pub(super) fn enter_state(
        &mut self,
        index: u32,
        state: QpState,
        world: &mut World,
        fabric: &mut Fabric,
    ) {
        let (memory, Ok(qp)) = (&self.memory, self.state.roce.qps.get_mut(index)) else { return };
        let before = std::mem::replace(&mut qp.state, state);
        let mut recv = match &mut qp.receives {
            Receives::Own(queue, _) => Some(queue),
            _ => None,
        };
        if let Some(queue) = &mut recv {
            queue.set(memory, header::WATCHED, (state != QpState::Error).into());
        }
        for queue in qp.send.as_mut().map(|send| &mut send.queue).into_iter().chain(recv) {
            if before == QpState::Reset {
                queue.count = queue.get(memory, header::COUNT).unwrap_or(queue.count);
                queue.set(memory, header::SUCCEEDED, queue.count);
            }
            queue.set(memory, header::STATE, state as u32);
        }
        match state {
            QpState::Reset => {
                qp.attributes = QpAttributes::default();
                qp.send.iter().for_each(|send| send.queue.set(memory, header::WATCHED, 0));
                self.abandon_work(index, world, fabric);
            }
            QpState::Error if before != QpState::Error => {
                let (number, shared) = (qp.number, matches!(qp.receives, Receives::Shared(..)));
                // Posters that still saw the queue watched have stored their count by now.
                fence(Ordering::SeqCst);
                self.flush_receive_queue(index, world);
                if shared {
                    self.state.roce.notify(ObjectEvent::QpLastReceive, number.0);
                }
                self.hurry(index, world, fabric);
            }
            QpState::Rts => self.wake(index, world, fabric),
            QpState::Sqd => self.note_drained(index),
            _ => {}
        }
    }

    /// Raises the event that was asked for, if a QP in SQD has nothing under way.
    pub(super) fn note_drained(&mut self, index: u32) {
        let roce = &mut self.state.roce;
        let Ok(qp) = roce.qps.get_mut(index) else { return };
        if !qp.send.as_ref().is_some_and(|send| send.is_busy())
            && std::mem::take(&mut qp.attributes.draining) != 0
        {
            let number = qp.number.0;
            roce.notify(ObjectEvent::QpDrained, number);
        }
    }

    /// Puts a QP into the error state, with an event because no completion says so.
    pub(super) fn break_down(
        &mut self,
        index: u32,
        event: ObjectEvent,
        why: &dyn std::fmt::Display,
        world: &mut World,
        fabric: &mut Fabric,
    ) {
        let Ok(qp) = self.state.roce.qps.get(index) else { return };
        if qp.state != QpState::Error {
            let number = qp.number;
            trace!(world, self.index, "qp {number:?} enters the error state: {why}");
            self.state.roce.notify(event, number.0);
            self.enter_state(index, QpState::Error, world, fabric);
        }
    }
}
