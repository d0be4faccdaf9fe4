// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What a QP shows the checker.

use super::Qp;
use crate::{
    check::{
        ConnectionAttr, MAX_CHECKED_BYTES, Mistake, PostedWr, QpAddress, WrHandle, WrKind,
        WrOrdering,
    },
    nic::Nic,
    roce::{
        adapter::Adapter,
        envelope::Route,
        mw::User,
        transport::Psn,
        work::{Task, Work, list_buffers},
    },
};
use ferry_abi::{
    Split64,
    admin::QpState,
    roce::{
        admin::QpType,
        io::{SendWqe, Sge, WqeOpcode},
    },
};

impl Qp {
    pub(super) fn request_id(&self, tag: u32) -> WrHandle {
        WrHandle {
            qp_num: self.number.0,
            serial: tag.into(),
        }
    }

    /// The kernel's management traffic is left alone.
    fn is_checked(&self, nic: &Nic) -> bool {
        nic.checker.is_some() && self.transport != QpType::Gsi
    }

    /// Shows the requests that have been posted since the last call, without taking them.
    pub(super) fn check_posts(&mut self, adapter: &mut Adapter) {
        while self.is_checked(&adapter.nic) && self.state >= QpState::Rts {
            let (Some(send), memory) = (&mut self.send, &adapter.nic.host.memory) else {
                return;
            };
            let Some(tag) = send.queue.next_unseen(memory) else {
                return;
            };
            let (mut work, depth) = (Work::new(tag, Vec::new()), send.queue.shape.depth);
            let operation = work.read(&send.queue, memory);
            let verb = match WqeOpcode::from_raw(work.descriptor.opcode) {
                Some(WqeOpcode::Send) => Some(WrKind::Send),
                Some(WqeOpcode::RdmaWrite) => Some(WrKind::Write),
                Some(WqeOpcode::RdmaRead) => Some(WrKind::Read),
                Some(operation) if operation.is_atomic() => Some(WrKind::Atomic),
                _ => None,
            };
            let ordinal = send.checked;
            send.checked += u64::from(verb.is_some());
            // What is flushed needs neither its buffers nor a signal.
            if self.is_flushing() {
                continue;
            }
            let task = operation.and_then(|it| work.decode(it, self.transport, adapter.port.mtu));
            if let (Some(verb), Ok(Task::Transmit(message))) = (verb, task) {
                let (key, address) = (
                    message.remote.rkey,
                    Split64::new(message.remote.remote_addr),
                );
                let remote = (verb != WrKind::Send).then_some(Sge {
                    length: work.length,
                    key,
                    addr: address,
                });
                self.check_post(&work, (verb, ordinal), remote, adapter);
            }
            if let Some(checker) = &mut adapter.nic.checker {
                // One that changes a key waits for all before it, as if it had a fence.
                let is_fence = work.has(SendWqe::FENCE) || matches!(task, Ok(Task::Local(_)));
                if verb.is_none() && is_fence {
                    checker.on_fence(self.number.0);
                }
                checker.check_signaling(self.request_id(tag), work.has(SendWqe::SIGNALED), depth);
            }
        }
    }

    fn check_post(
        &self,
        work: &Work,
        (verb, ordinal): (WrKind, u64),
        remote: Option<Sge>,
        adapter: &mut Adapter,
    ) {
        let (to, path) = (
            work.destination(self.transport, &self.attributes),
            self.path(adapter),
        );
        let (Some(send), nic) = (&self.send, &mut adapter.nic) else {
            return;
        };
        let buffers = if work.inline().is_some() {
            Vec::new()
        } else {
            work.body.clone()
        };
        let (whole, mut spans) = (
            (0, work.length.min(MAX_CHECKED_BYTES), work.length),
            Vec::new(),
        );
        if list_buffers((send.pd, &nic.mrs), &buffers, 0, whole, &mut spans).is_err() {
            spans.clear();
        }
        let post = PostedWr {
            handle: self.request_id(work.tag),
            ordinal,
            kind: verb,
            length: work.length,
            ordering: WrOrdering::InOrder {
                is_fenced: work.has(SendWqe::FENCE),
            },
            sg_list: buffers,
            remote,
            peer: QpAddress {
                gid: to.av.dgid,
                qp_num: to.remote_qpn.0,
            },
            connection: path,
            ah: None,
        };
        if let Some(checker) = &mut nic.checker {
            checker.on_post_send(post, work.inline(), &spans, &nic.host.memory, nic.host.now);
        }
    }

    /// What it has been told, if it is connected.
    pub(in crate::roce) fn path(&self, adapter: &Adapter) -> Option<ConnectionAttr> {
        let own = &self.attributes;
        let is_connected =
            !self.transport.is_datagram() && (QpState::Rtr..QpState::Error).contains(&self.state);
        is_connected.then(|| ConnectionAttr {
            local: QpAddress {
                gid: adapter.port.source(own.av.sgid_index).gid,
                qp_num: self.number.0,
            },
            remote: QpAddress {
                gid: own.av.dgid,
                qp_num: own.dest_qp_num.0,
            },
            is_reliable: self.limits.reliable,
            path_mtu: self.limits.mtu,
            sq_psn: own.sq_psn,
            rq_psn: own.rq_psn,
            max_rd_atomic: own.max_rd_atomic,
            max_dest_rd_atomic: own.max_dest_rd_atomic,
        })
    }

    /// What a peer's request names. The target of XRC has no PD of its own, and is left out.
    pub(in crate::roce) fn locate_range(
        &self,
        range: Sge,
        adapter: &Adapter,
    ) -> Option<crate::check::RemoteBuffer> {
        let (user, mrs) = (
            User {
                pd: self.send.as_ref()?.pd,
                qp: self.number,
            },
            &adapter.nic.mrs,
        );
        let ((range, _), mut spans) = (adapter.mws.resolve(user, range, 0, mrs).ok()?, Vec::new());
        mrs.translate(
            user.pd,
            &range,
            0,
            0,
            range.length.min(MAX_CHECKED_BYTES),
            &mut spans,
        )
        .ok()?;
        Some(crate::check::RemoteBuffer {
            sge: range,
            dma_ranges: spans,
        })
    }

    /// It has dropped an unreliable message. Members of a group are free to.
    pub(super) fn check_drop(
        &self,
        mistake: &'static Mistake,
        (route, psn): (&Route, Psn),
        detail: String,
        nic: &Nic,
    ) {
        let is_own =
            !self.limits.reliable && self.is_checked(nic) && route.destination == self.number;
        if let Some(checker) = nic.checker.as_ref().filter(|_| is_own) {
            let from = if self.transport.is_datagram() {
                route.source
            } else {
                self.attributes.dest_qp_num
            };
            checker.report_lost_message(mistake, self.number.0, from.0, Some(psn.get()), detail);
        }
    }
}
