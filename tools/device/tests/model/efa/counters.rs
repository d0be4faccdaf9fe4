// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! EFA's event counters, which count a QP's completions in guest memory.
//!
//! `rig` is the test bench: two emulated NICs and a simulated clock. A method that acts on one NIC
//! takes its index, 0 or 1, first, as in `rig.admin(0, command)`. `local` is a QP on NIC 0 with its
//! CQ and buffer, and `peer` is the QP that it sends to. Lengths, IDs and waiting times are
//! arbitrary unless a name or a comment explains them.
//!
//! - The string that a rig is made with has settings as for `ferry run --set`.
//! - `send(length)` builds a send WQE.
//! - `execute` posts a WQE, and returns the status of its CQE.
//! - `post_recv(qp, req_id)` posts a receive, whose CQE will carry `req_id`.
//! - `reg_mr(qp, length, access)` registers new memory.

use super::srd_rig;
use ferry_abi::{Split64, admin::*, io::*};
use ferry_rig::{Rig, efa::Endpoint};

/// One counter for each [`CounterEvent`] of a QP.
struct Counters {
    nic: usize,
    /// The counters' values, 8 bytes each, in the order of the events.
    memory: Sge,
    attachments: Vec<CounterAttachment>,
}

impl Counters {
    /// Creates the counters, and attaches them to the QP. The QP is taken through the reset state
    /// for this, because a QP in RTS takes no new counters.
    fn attach_to(rig: &mut Rig, endpoint: &Endpoint) -> Self {
        let nic = endpoint.nic;
        // The MR only provides memory, so it needs no access flags.
        let memory = rig.reg_mr(endpoint, 8 * CounterEvent::ALL.len() as u32, 0);
        let [to_reset, to_rts @ ..] = rig.prepare_restart(endpoint);
        rig.admin(nic, to_reset);
        let mut attachments = Vec::new();
        for &event in CounterEvent::ALL {
            let create = CreateEventCounter {
                uar: endpoint.create_qp.uar,
                reserved: 0,
                paddr: Split64::new(memory.addr.get() + 8 * event as u64),
            };
            let attachment = CounterAttachment {
                cntr_handle: rig.admin(nic, create),
                qp_handle: endpoint.qp.qp_handle,
                events: event.bit(),
                ..Default::default()
            };
            rig.admin(nic, AttachEventCounter { attachment });
            attachments.push(attachment);
        }
        for command in to_rts {
            rig.admin(nic, command);
        }
        Self {
            nic,
            memory,
            attachments,
        }
    }

    fn value(&self, rig: &Rig, event: CounterEvent) -> u64 {
        rig.ram[self.nic].read_value(self.memory.addr.get() + 8 * event as u64)
    }

    /// Returns the counters that are not 0.
    fn nonzero(&self, rig: &Rig) -> Vec<(CounterEvent, u64)> {
        let all = CounterEvent::ALL
            .iter()
            .map(|&event| (event, self.value(rig, event)));
        all.filter(|&(_, value)| value != 0).collect()
    }
}

#[test]
fn each_event_is_counted_once() {
    use CounterEvent::*;
    // With `write-twice=1` the NIC places every RDMA write twice, and must still count it once.
    let (mut rig, local, peer) = srd_rig("write-twice=1");
    let local_counters = Counters::attach_to(&mut rig, &local);
    let peer_counters = Counters::attach_to(&mut rig, &peer);

    // Two RDMA reads and three RDMA writes succeed, and one of each fails. Each is long enough for
    // the NIC to move it in several steps of 256 KiB.
    let remote_mr = rig.reg_mr(&peer, 600_000, access::ALL);
    let local_mr = rig.reg_mr(&local, 600_000, access::ALL);
    let with_wrong_rkey = Sge {
        key: Key(0),
        ..remote_mr
    };
    for (op_type, successes) in [(SendOpType::RdmaRead, 2), (SendOpType::RdmaWrite, 3)] {
        for _ in 0..successes {
            assert_eq!(
                rig.execute(&local, local.rdma(op_type, remote_mr, local_mr)),
                CompStatus::Ok
            );
        }
        let failing = local.rdma(op_type, with_wrong_rkey, local_mr);
        assert_eq!(
            rig.execute(&local, failing),
            CompStatus::RemoteErrorBadAddress
        );
    }

    // An unsignaled send takes one of three receives. Moving `peer` to the error state flushes the
    // other two, and makes the next send fail.
    for req_id in 0..3 {
        rig.post_recv(&peer, req_id);
    }
    let mut unsignaled = local.send(8);
    unsignaled.ctrl &= !TxWqe::COMP_REQ;
    rig.post_send(&local, unsignaled);
    rig.wait_for_cqe(&peer);
    rig.set_qp_state(&peer, QpState::Error);
    assert_eq!(
        rig.execute(&local, local.send(8)),
        CompStatus::RemoteErrorBadDestQpn
    );

    assert_eq!(
        local_counters.nonzero(&rig),
        [
            (SendComp, 1),
            (SendCompErr, 1),
            (ReadComp, 2),
            (ReadCompErr, 1),
            (WriteComp, 3),
            (WriteCompErr, 1)
        ]
    );
    assert_eq!(
        peer_counters.nonzero(&rig),
        [
            (RecvComp, 1),
            (RecvCompErr, 2),
            (RemoteReadComp, 2),
            (RemoteWriteComp, 3)
        ]
    );
}

#[test]
fn a_counter_wraps_at_its_largest_value() {
    let (mut rig, local, peer) = srd_rig("");
    let counters = Counters::attach_to(&mut rig, &local);
    let max_value = rig
        .admin(0, GetFeature::<QueueAttrDesc2>::default())
        .event_counter_max_val;
    let modify = |operation: CounterModifyOp, value| ModifyEventCounter {
        cntr_handle: counters.attachments[CounterEvent::SendComp as usize].cntr_handle,
        operation: operation as u8,
        reserved: [0; 7],
        value: Split64::new(value),
    };
    rig.admin(0, modify(CounterModifyOp::Set, max_value - 2));
    rig.admin(0, modify(CounterModifyOp::Add, 2));
    assert_eq!(counters.value(&rig, CounterEvent::SendComp), max_value);
    rig.post_recv(&peer, 0);
    rig.execute(&local, local.send(8));
    assert_eq!(counters.value(&rig, CounterEvent::SendComp), 0);
    assert_eq!(
        rig.admin_error(0, modify(CounterModifyOp::Add, u64::MAX)),
        Status::IllegalParameter
    );
}

#[test]
fn attaching_and_detaching_are_checked_and_an_attached_counter_is_busy() {
    let (mut rig, local, _) = srd_rig("");
    let attachments = Counters::attach_to(&mut rig, &local).attachments;
    let attachment = attachments[0];
    let destroy = |attachment: CounterAttachment| DestroyEventCounter {
        cntr_handle: attachment.cntr_handle,
    };
    assert_eq!(
        rig.admin_error(0, destroy(attachment)),
        Status::ResourceBusy
    );
    rig.admin(0, DetachEventCounter { attachment });
    assert_eq!(
        rig.admin_error(0, DetachEventCounter { attachment }),
        Status::IllegalParameter
    );
    // Attaching fails, because the QP is past the init state.
    assert_eq!(
        rig.admin_error(0, AttachEventCounter { attachment }),
        Status::IllegalParameter
    );

    rig.set_qp_state(&local, QpState::Reset);
    let other = rig.create_endpoint(0);
    rig.set_qp_state(&other, QpState::Reset);
    // Neither can a counter be attached twice, nor to a QP of another UAR (doorbell page).
    let still_attached = attachments[1];
    let for_other_uar = CounterAttachment {
        qp_handle: other.qp.qp_handle,
        ..attachment
    };
    for attachment in [still_attached, for_other_uar] {
        assert_eq!(
            rig.admin_error(0, AttachEventCounter { attachment }),
            Status::IllegalParameter
        );
    }

    // Destroying a QP detaches its counters.
    rig.destroy_qp(&local);
    for attachment in attachments {
        rig.admin(0, destroy(attachment));
    }
}
