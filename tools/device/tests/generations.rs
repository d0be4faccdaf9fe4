// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What later generations of EFA have added: wide descriptors and ids, counters, and order.

use ferry_abi::{Split64, admin::*, io::*};
use ferry_rig::{DEPTH, End, Rig, part, widen};
use zerocopy::IntoBytes;

/// An inline request, with a write's bytes after its remote buffer.
fn inline(from: &End, remote: Option<Sge>, bytes: &[u8]) -> TxWqe128 {
    let operation = if remote.is_some() {
        SendOpType::RdmaWrite
    } else {
        SendOpType::Send
    };
    let mut head = from.request(operation, remote.as_slice());
    (head.ctrl, head.length) = (head.ctrl | TxWqe::INLINE_MSG, bytes.len() as u16);
    let mut whole = TxWqe128 {
        head,
        ..Default::default()
    };
    let start = 32 + size_of_val(remote.as_slice());
    whole.as_mut_bytes()[start..]
        .iter_mut()
        .zip(bytes)
        .for_each(|(to, from)| *to = *from);
    whole
}

#[test]
fn wide_descriptors_carry_80_bytes_on_every_lap() {
    let mut rig = Rig::new("");
    let (a, b) = rig.pair_with(1, |_, qp| widen(qp));
    for round in 0..3 * DEPTH {
        let length = [0, 1, 32, 33, 79, 80, 81][round as usize % 7];
        let (bytes, place) = (
            vec![round as u8 + 1; length as usize],
            part(b.buffer, 0, length),
        );
        let is_write = round % 2 == 0;
        if !is_write && length <= 80 {
            rig.receive(&b, 0);
        }
        rig.post(&a, inline(&a, is_write.then_some(place), &bytes));
        let outcome = CompStatus::from_raw(rig.wait(&a).status);
        assert_eq!(
            outcome,
            Some(if length > 80 {
                CompStatus::LocalErrorBadLength
            } else {
                CompStatus::Ok
            })
        );
        assert_eq!(rig.bytes(&b, place) == bytes, length <= 80, "round {round}");
    }
    rig.post(&a, inline(&a, Some(part(b.buffer, 0, 9)), &[1; 8]));
    assert_eq!(
        rig.wait(&a).status,
        CompStatus::LocalErrorQpInternalError as u8
    );
}

#[test]
fn wide_descriptors_are_refused_or_count_twice() {
    let ring = |settings, sq_depth| {
        let mut rig = Rig::new(settings);
        let made = rig.open(0, |_, _| {}).made.1;
        let cq = CreateQp {
            send_queue_depth: sq_depth,
            send_queue_ring_size: 128 * sq_depth,
            ..made
        };
        rig.command(0, cq, 0).err()
    };
    assert_eq!(
        ring("wide-descriptors=off", 16),
        Some(Status::UnsupportedOpcode)
    );
    assert_eq!(ring("", 2048), None);
    assert_eq!(ring("", 4096), Some(Status::IllegalParameter));

    for (count, state) in [(2, QpState::Rts), (3, QpState::Error)] {
        let mut rig = Rig::new("max-tx-batch=4");
        let (a, _) = rig.pair_with(1, |_, qp| widen(qp));
        let doorbell = (0..count)
            .map(|_| rig.stage(&a, a.message(8)))
            .max()
            .unwrap();
        rig.ring(0, a.qp.sq_db_offset, doorbell);
        assert_eq!(
            rig.admin(
                0,
                QueryQp {
                    qp_handle: a.qp.qp_handle
                }
            )
            .qp_state,
            state as u32
        );
    }
}

#[test]
fn wide_ids_come_back_only_where_both_queues_have_them() {
    let wide = |cq: &mut CreateCq, qp: &mut CreateQp| {
        (cq.cq_caps_2, qp.flags) = (
            cq.cq_caps_2 | CreateCq::SQ_COMP_64_BIT_REQ_ID,
            CreateQp::SQ_64_BIT_REQ_ID,
        );
    };
    let request = |end: &End| TxWqe {
        req_id: 1,
        req_id_ex: [2, 3, 4],
        ..end.message(8)
    };
    let mut rig = Rig::new("wide-ids=on");
    let (a, b) = rig.pair_with(1, wide);
    rig.receive(&b, 0);
    rig.post(&a, request(&a));
    let entry = rig.wait(&a);
    assert_eq!((entry.req_id, entry.status), (1, 0));
    assert_eq!(entry.as_bytes()[6..16], [2, 0, 3, 0, 4, 0, 0, 0, 0, 0]);

    let (narrow, _) = rig.pair();
    assert_eq!(
        rig.perform(&narrow, request(&narrow)),
        CompStatus::LocalErrorQpInternalError
    );
    let mismatch = CreateQp {
        flags: CreateQp::SQ_64_BIT_REQ_ID,
        ..narrow.made.1
    };
    assert_eq!(rig.refusal(0, mismatch), Status::IllegalParameter);

    let mut rig = Rig::new("");
    let (mut cq, mut qp) = rig.open(0, |_, _| {}).made;
    wide(&mut cq, &mut qp);
    assert_eq!(
        [rig.refusal(0, cq), rig.refusal(0, qp)],
        [Status::MalformedRequest; 2]
    );
}

/// Gives each event of `end` a counter of its own, and returns their memory.
fn count_all(rig: &mut Rig, end: &End) -> (Sge, Vec<CounterAttachment>) {
    let memory = rig.region(end, 8 * CounterEvent::ALL.len() as u32, 0);
    let [reset, rest @ ..] = rig.restart(end);
    rig.admin(end.nic, reset);
    let attach = |&event: &CounterEvent| {
        let address = Split64::new(memory.addr.get() + 8 * event as u64);
        let counter = rig.admin(
            end.nic,
            CreateEventCounter {
                uar: end.made.1.uar,
                reserved: 0,
                paddr: address,
            },
        );
        let (qp, events) = (end.qp.qp_handle, event.bit());
        let attachment = CounterAttachment {
            cntr_handle: counter,
            qp_handle: qp,
            events,
            ..Default::default()
        };
        rig.admin(end.nic, AttachEventCounter { attachment });
        attachment
    };
    let attachments = CounterEvent::ALL.iter().map(attach).collect();
    rest.into_iter()
        .for_each(|command| rig.admin(end.nic, command));
    (memory, attachments)
}

fn values(rig: &Rig, end: &End, memory: Sge) -> Vec<u64> {
    rig.bytes(end, memory)
        .chunks(8)
        .map(|it| u64::from_le_bytes(it.try_into().unwrap()))
        .collect()
}

#[test]
fn each_event_is_counted_once() {
    let mut rig = Rig::new("write-twice=1");
    let (a, b) = rig.pair();
    let ((near, _), (far, _)) = (count_all(&mut rig, &a), count_all(&mut rig, &b));
    // Long enough to take several turns.
    let buffers = [
        rig.region(&b, 600_000, access::ALL),
        rig.region(&a, 600_000, access::ALL),
    ];
    for (operation, times) in [(SendOpType::RdmaRead, 2), (SendOpType::RdmaWrite, 3)] {
        for _ in 0..times {
            assert_eq!(
                rig.perform(&a, a.request(operation, &buffers)),
                CompStatus::Ok
            );
        }
        let keyless = [
            Sge {
                key: Key(0),
                ..buffers[0]
            },
            buffers[1],
        ];
        assert_eq!(
            rig.perform(&a, a.request(operation, &keyless)),
            CompStatus::RemoteErrorBadAddress
        );
    }
    (0..3).for_each(|id| rig.receive(&b, id));
    let mut unsignaled = a.message(8);
    unsignaled.ctrl &= !TxWqe::COMP_REQ;
    rig.post(&a, unsignaled);
    rig.wait(&b);
    rig.admin(1, b.transition(QpState::Error));
    assert_eq!(
        rig.perform(&a, a.message(8)),
        CompStatus::RemoteErrorBadDestQpn
    );
    assert_eq!(values(&rig, &a, near), [1, 1, 0, 0, 2, 1, 3, 1, 0, 0]);
    assert_eq!(values(&rig, &b, far), [0, 0, 1, 2, 0, 0, 0, 0, 2, 3]);
}

#[test]
fn counters_wrap_and_stay_while_attached() {
    let mut rig = Rig::new("");
    let (a, b) = rig.pair();
    let (memory, all) = count_all(&mut rig, &a);
    let (attachment, counter) = (all[0], all[0].cntr_handle);
    let most = rig
        .admin(0, GetFeature::<QueueAttrDesc2>::default())
        .event_counter_max_val;
    let modify = |change: CounterModifyOp, value| ModifyEventCounter {
        cntr_handle: counter,
        operation: change as u8,
        reserved: [0; 7],
        value: Split64::new(value),
    };
    rig.admin(0, modify(CounterModifyOp::Set, most - 2));
    rig.admin(0, modify(CounterModifyOp::Add, 2));
    assert_eq!(values(&rig, &a, memory)[0], most);
    rig.receive(&b, 0);
    rig.perform(&a, a.message(8));
    assert_eq!(values(&rig, &a, memory)[0], 0);
    assert_eq!(
        rig.refusal(0, modify(CounterModifyOp::Add, u64::MAX)),
        Status::IllegalParameter
    );

    assert_eq!(
        rig.refusal(
            0,
            DestroyEventCounter {
                cntr_handle: counter
            }
        ),
        Status::ResourceBusy
    );
    rig.admin(0, DetachEventCounter { attachment });
    assert_eq!(
        rig.refusal(0, DetachEventCounter { attachment }),
        Status::IllegalParameter
    );
    // The QP is past init.
    assert_eq!(
        rig.refusal(0, AttachEventCounter { attachment }),
        Status::IllegalParameter
    );
    rig.admin(0, a.transition(QpState::Reset));
    let foreign = rig.open(0, |_, _| {});
    rig.admin(0, foreign.transition(QpState::Reset));
    for attachment in [
        all[1],
        CounterAttachment {
            qp_handle: foreign.qp.qp_handle,
            ..attachment
        },
    ] {
        assert_eq!(
            rig.refusal(0, AttachEventCounter { attachment }),
            Status::IllegalParameter
        );
    }
    rig.admin(
        0,
        DestroyQp {
            qp_handle: a.qp.qp_handle,
        },
    );
    all.iter().for_each(|it| {
        rig.admin(
            0,
            DestroyEventCounter {
                cntr_handle: it.cntr_handle,
            },
        )
    });
}

#[test]
fn a_device_with_order_places_every_shape_once() {
    let mut rig = Rig::new("in-order-128=on write-twice=1");
    let (a, b) = rig.pair();
    let source = rig.region(&a, 20_000, access::ALL);
    let bytes = rig.fill(&a, source);
    for (offset, length) in [(0, 128), (1, 7), (3, 2048), (5, 2049), (7, 12_345)] {
        let target = rig.region(&b, 20_000, access::ALL);
        let buffers = [part(target, offset, length), part(source, 0, length)];
        assert_eq!(
            rig.perform(&a, a.request(SendOpType::RdmaWrite, &buffers)),
            CompStatus::Ok
        );
        let mut expected = vec![0; 20_000];
        expected[offset as usize..][..length as usize].copy_from_slice(&bytes[..length as usize]);
        assert_eq!(rig.bytes(&b, target), expected);
    }
    assert_eq!(rig.count(0, "retrans_pkts"), 0);
}
