// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What only the RoCE device's interface shows: doorbells, exact times, and events that must wait.
//! The guests' suites test its verbs.

use ferry_abi::{
    Split64,
    admin::{
        CreateAh, CtrlBuffInfo, DeregMr, DestroyQp, EqId, Key, QpHandle, QpState, RegMr, Status,
    },
    event::AenqGroup,
    roce::{
        access,
        admin::*,
        event::{ObjectEvent, PageFault},
        io::{self, BindMwSegment, DatagramSegment, RdmaSegment, SendWqe, Sge, WqeOpcode},
        queue::{CqeFormat, QueueMemory, RingLayout, header},
    },
};
use ferry_rig::{
    PAGE, Rig, gid, part,
    roce::{ALL_ACCESS, DEPTH, End, QKEY, Words, address_of, page, request},
};
use std::time::Duration;
use zerocopy::IntoBytes;

fn rc() -> (Rig, End, End) {
    let mut rig = Rig::roce("");
    let [one, other] = rig.roce_pair(QpType::Rc, 1 << 20);
    (rig, one, other)
}

/// Writes 8 bytes, and says whether that took a doorbell.
fn write(rig: &mut Rig, from: &mut End, to: &End) -> bool {
    rig.roce_send(
        from,
        request(WqeOpcode::RdmaWrite, to.buffer),
        &[part(from.buffer, 0, 8)],
    )
}

fn completion_interrupts(rig: &Rig, nic: usize) -> usize {
    rig.interrupts(nic)
        .iter()
        .filter(|&&vector| vector == 1)
        .count()
}

#[test]
fn each_device_refuses_the_others_commands() {
    let (mut rig, one, _) = rc();
    assert_eq!(
        rig.refusal(
            0,
            CreateAh {
                dest_addr: gid(1),
                pd: one.pd
            }
        ),
        Status::BadOpcode
    );
    assert_eq!(Rig::new("").refusal(0, AllocXrcd {}), Status::BadOpcode);
}

#[test]
fn only_a_queue_that_is_not_watched_needs_a_doorbell() {
    let (mut rig, mut one, other) = rc();
    rig.pass(1);
    assert!(write(&mut rig, &mut one, &other));
    assert!(!write(&mut rig, &mut one, &other));
    assert_eq!(rig.statuses(&mut one, 1), [0, 0]);
    rig.network.set_busy_poll_time(Duration::from_micros(100));
    assert!(write(&mut rig, &mut one, &other));
    rig.step();
    rig.skip(Duration::from_micros(99));
    assert!(
        rig.step()
            .is_some_and(|wait| wait < Duration::from_micros(1))
    );
    assert!(!write(&mut rig, &mut one, &other));
    for micros in [1, 101] {
        rig.skip(Duration::from_micros(micros));
        rig.step();
    }
    assert_eq!(rig.roce_poll(&mut one).len(), 2);
    assert_eq!(rig.step(), None);
    assert!(write(&mut rig, &mut one, &other));
}

#[test]
fn a_doorbell_reaches_only_its_own_uars_queues() {
    let (mut rig, mut one, other) = rc();
    rig.pass(1);
    one.uar.0 += 1;
    write(&mut rig, &mut one, &other);
    assert_eq!(rig.statuses(&mut one, 1000), []);
    rig.expect_trace("its UAR has no QP");
}

#[test]
fn retries_take_as_long_as_infiniband_says() {
    // Two retries, of 1.28 ms each when the receiver is not ready.
    let (mut rig, mut one, other) = rc();
    rig.roce_send(&mut one, request(WqeOpcode::Send, other.buffer), &[]);
    assert_eq!(rig.statuses(&mut one, 2559), []);
    assert_eq!(rig.statuses(&mut one, 1), [13]);
    // Three tries, each waited for 4.096 µs × 2¹⁰.
    let (mut rig, mut one, other) = rc();
    rig.inject("link-down,guest=1");
    write(&mut rig, &mut one, &other);
    write(&mut rig, &mut one, &other);
    assert_eq!(rig.statuses(&mut one, 12_582), []);
    assert_eq!(rig.statuses(&mut one, 1), [12, 5]);
    rig.expect_trace("no answer came: its destination cannot be reached");
}

#[test]
fn a_timeout_of_zero_retransmits_nothing() {
    for link in ["", "packets"] {
        let mut rig = Rig::roce(link);
        let [mut one, other] = rig.roce_pair(QpType::Rc, 4096);
        rig.modify_qp(
            &one,
            QpAttr {
                attr_mask: QpAttr::TIMEOUT,
                ..Default::default()
            },
        );
        rig.inject("link-down,guest=1");
        write(&mut rig, &mut one, &other);
        rig.pass(1);
        rig.inject("link-up,guest=1");
        assert_eq!(rig.statuses(&mut one, 10_000_000), [], "{link}");
        assert_eq!(rig.count(0, "retrans_pkts"), 0);
        // The next request shows the responder the gap, and its NAK needs no timer.
        write(&mut rig, &mut one, &other);
        assert_eq!(rig.statuses(&mut one, 1), [0, 0], "{link}");
    }
}

#[test]
fn a_long_message_lets_other_queues_have_their_turns() {
    const LENGTH: usize = 8 << 20;
    let mut rig = Rig::roce("");
    let [mut long, mut far] = rig.roce_pair(QpType::Rc, LENGTH as _);
    let [mut short, near] = rig.roce_pair(QpType::Rc, 4096);
    let data: Vec<u8> = (0..LENGTH).map(|n| (n % 251) as u8).collect();
    rig.ram[0].write(long.buffer.addr.get(), &data);
    let rest = part(far.buffer, 300_001, (LENGTH - 300_001) as _);
    let halves = [part(far.buffer, 0, 300_001), rest];
    rig.roce_receive(&mut far, &halves);
    let all = long.buffer;
    rig.roce_send(&mut long, request(WqeOpcode::Send, all), &[all]);
    rig.step();
    rig.expect_trace("Send of 8388608 bytes");
    write(&mut rig, &mut short, &near);
    rig.step();
    rig.step();
    assert_eq!(
        (
            rig.roce_poll(&mut short).len(),
            rig.roce_poll(&mut long).len()
        ),
        (1, 0)
    );
    rig.pass(1);
    assert_eq!(rig.roce_poll(&mut long).len(), 1);
    assert!(rig.ram[1].read(far.buffer.addr.get(), data.len()) == data);
}

#[test]
fn counts_wrap_and_run_on_through_a_reset() {
    let mut rig = Rig::roce("");
    let [mut one, other] = [0, 1].map(|nic| rig.roce_end(nic, QpType::Rc, 4096, |_, _| {}));
    one.sends.rewind_to(u32::MAX - 2);
    one.sends.reset(&Words(&rig.ram[0], one.qp_page));
    rig.start_qp(0, one.qp, 1, other.qp);
    rig.start_qp(1, other.qp, 0, one.qp);
    for count in (0..3 * DEPTH).map(|n| n.wrapping_sub(3)) {
        write(&mut rig, &mut one, &other);
        rig.pass(1);
        let tags: Vec<_> = rig
            .roce_poll(&mut one)
            .iter()
            .map(|entry| (entry.tag, entry.status))
            .collect();
        assert_eq!(tags, [(count, 0)]);
        assert!(one.sends.retire(count).is_some() && one.sends.retire(count).is_none());
    }
}

#[test]
fn a_count_beyond_the_ring_ends_only_its_own_qp() {
    let (mut rig, one, _) = rc();
    rig.pass(1);
    Words(&rig.ram[0], one.qp_page).set(header::COUNT, (DEPTH + 1).into());
    rig.ring(0, 0, one.qp.0);
    rig.step();
    assert_eq!(rig.object_events(0), [(ObjectEvent::QpFatal, one.qp.0)]);
    rig.expect_trace("enters the error state");
}

#[test]
fn arming_gives_one_event_for_entries_that_come_after_it() {
    let (mut rig, mut one, other) = rc();
    let mut events = |arm: Option<bool>, rig: &mut Rig| {
        arm.inspect(|&solicited| {
            one.completions
                .arm(&Words(&rig.ram[0], one.cq_page), solicited)
        });
        write(rig, &mut one, &other);
        rig.pass(1);
        rig.arm_eq(0, EqId(0));
        completion_interrupts(rig, 0)
    };
    let arms = [None, Some(false), None, Some(true), Some(false), None];
    assert_eq!(arms.map(|arm| events(arm, &mut rig)), [0, 1, 0, 0, 1, 0]);
}

#[test]
fn no_event_is_lost_while_its_queue_is_full_and_none_follows_a_destroy() {
    let mut rig = Rig::roce("");
    let ends: Vec<End> = (0..40)
        .map(|_| rig.roce_pair(QpType::Rc, 4096)[0])
        .collect();
    for end in &ends {
        let (mask, state) = (
            QpAttr::STATE | QpAttr::EN_SQD_ASYNC_NOTIFY,
            QpState::Sqd as u8,
        );
        rig.admin(
            0,
            ModifyQp {
                qp_num: end.qp,
                attr: QpAttr {
                    attr_mask: mask,
                    qp_state: state,
                    sq_draining: 1,
                    ..Default::default()
                },
            },
        );
        rig.step();
    }
    rig.admin(
        0,
        DestroyQp {
            qp_handle: QpHandle(ends[39].qp.0),
        },
    );
    let events = [rig.object_events(0), rig.object_events(0)].concat();
    let expected: Vec<_> = ends[..39]
        .iter()
        .map(|end| (ObjectEvent::SqDrained, end.qp.0))
        .collect();
    assert_eq!(events, expected);
}

#[test]
fn a_resize_moves_the_unread_entries_of_a_wrapped_ring() {
    let (mut rig, mut one, other) = rc();
    for count in 0..2 * DEPTH + 3 {
        write(&mut rig, &mut one, &other);
        rig.pass(1);
        if count < 2 * DEPTH - 2 {
            rig.roce_poll(&mut one);
        }
    }
    let new = rig.ram[0].alloc(PAGE);
    let resize = |depth| ResizeCq {
        memory: page(new),
        depth,
        cqn: one.cq,
        reserved: 0,
    };
    assert_eq!(rig.refusal(0, resize(4)), Status::IllegalParameter);
    let ring = one.completions.prepare_resize(
        &Words(&rig.ram[0], new),
        RingLayout::for_cq(8, CqeFormat::Plain).unwrap(),
    );
    rig.admin(0, resize(8));
    (one.completions, one.cq_page) = (ring, new);
    write(&mut rig, &mut one, &other);
    rig.pass(1);
    let tags: Vec<u32> = rig
        .roce_poll(&mut one)
        .iter()
        .map(|entry| entry.tag)
        .collect();
    assert_eq!(tags, [14, 15, 16, 17, 18, 19]);
}

#[test]
fn a_datagram_has_the_header_that_it_would_have_on_a_wire() {
    let mut rig = Rig::roce("");
    let [mut one, mut other] = rig.roce_pair(QpType::Ud, 4096);
    let ipv4 = |host| {
        std::net::Ipv4Addr::new(192, 0, 2, host)
            .to_ipv6_mapped()
            .octets()
    };
    (0..2).for_each(|nic| {
        rig.admin(
            nic,
            SetGid {
                gid: ipv4(nic as u8 + 1),
                index: 1,
                mac: ferry_device::mac_address(nic),
                vlan_id: 0,
            },
        )
    });
    let mut address = address_of(1);
    (
        address.dgid,
        address.sgid_index,
        address.sl_tclass_flowlabel,
    ) = (ipv4(2), 1, 0x28 << 20);
    let mut descriptor = request(WqeOpcode::Send, other.buffer);
    descriptor.set_segment(&DatagramSegment {
        av: address,
        remote_qpn: other.qp,
        remote_qkey: QKEY,
        reserved: 0,
    });
    let (from, to) = (part(one.buffer, 0, 5), other.buffer);
    rig.roce_receive(&mut other, &[to]);
    rig.roce_send(&mut one, descriptor, &[from]);
    rig.pass(1);
    let header = [
        0x45, 0x28, 0, 60, 0, 0, 0x40, 0, 64, 17, 0xb6, 0x85, 192, 0, 2, 1, 192, 0, 2, 2,
    ];
    assert_eq!(rig.ram[1].read(to.addr.get() + 20, 20), header);
    let [entry] = rig.roce_poll(&mut other)[..] else {
        panic!("no completion")
    };
    assert_eq!(
        (entry.byte_len, entry.src_qp, entry.flags),
        (45, one.qp, 0b11001)
    );
}

fn page_faults(rig: &mut Rig, micros: u64) -> Vec<PageFault> {
    rig.pass(micros);
    let events = rig
        .take_events(1)
        .into_iter()
        .filter(|event| event.group == AenqGroup::PageFault as u16);
    events
        .map(|event| zerocopy::transmute!(event.data))
        .collect()
}

#[test]
fn a_page_fault_stalls_only_its_qp_until_it_is_answered() {
    let (mut rig, mut one, other) = rc();
    let [mut bystander, far] = rig.roce_pair(QpType::Rc, 4096);
    let key = implicit_region(&mut rig, &other);
    let (target, address) = (other.buffer.addr.get(), Split64::new(0x7000_0ffc));
    let paged = End {
        buffer: Sge {
            key,
            addr: address,
            length: 8,
        },
        ..other
    };
    rig.ram[0].write(one.buffer.addr.get(), b"together");
    write(&mut rig, &mut one, &paged);
    write(&mut rig, &mut bystander, &far);
    let [fault] = page_faults(&mut rig, 1)[..] else {
        panic!("no fault")
    };
    assert_eq!(
        (fault.lkey, fault.iova, fault.length, fault.write),
        (key, address, 8, 1)
    );
    assert_eq!(rig.statuses(&mut bystander, 0), [0]);
    assert_eq!(
        page_faults(&mut rig, 300_000),
        [fault],
        "it is reported again"
    );

    let entries = [target + PAGE + 3, target + 3];
    let list = CtrlBuffInfo {
        length: 16,
        address: Split64::new(rig.ram[1].place(entries.as_bytes())),
    };
    rig.admin(
        1,
        MapPages {
            list,
            lkey: key,
            iova: address,
        },
    );
    rig.admin(
        1,
        ResolveFault {
            token: fault.token,
            failed: 0,
        },
    );
    assert_eq!(rig.statuses(&mut one, 0), [0]);
    assert_eq!(
        [target + 2 * PAGE - 4, target]
            .map(|at| rig.ram[1].read(at, 4))
            .concat(),
        b"together"
    );

    let pages = rig.count(1, "mr_pages");
    rig.admin(
        1,
        UnmapPages {
            lkey: key,
            iova: Split64::new(0x7000_1000),
            length: Split64::new(1),
        },
    );
    assert_eq!(rig.count(1, "mr_pages"), pages - 1);
    write(&mut rig, &mut one, &paged);
    let [fault] = page_faults(&mut rig, 1)[..] else {
        panic!("no fault")
    };
    assert_eq!((fault.iova.get(), fault.length), (0x7000_1000, 4));
    rig.admin(
        1,
        ResolveFault {
            token: fault.token,
            failed: 1,
        },
    );
    assert_eq!(rig.statuses(&mut one, 0), [10]);
}

#[test]
fn a_dma_fault_ends_only_the_qps_that_the_protocol_tells() {
    // Whose page is gone, and the request's status. Only a responder's fault ends the responder.
    let rows = [
        (WqeOpcode::Send, 0, 2),
        (WqeOpcode::RdmaWrite, 0, 2),
        (WqeOpcode::RdmaRead, 0, 2),
    ];
    let remote = rows.map(|(operation, ..)| (operation, 1, 11));
    for ((operation, nic, status), length) in rows
        .into_iter()
        .chain(remote)
        .flat_map(|row| [(row, 8), (row, 1 << 16)])
    {
        let (mut rig, mut one, mut other) = rc();
        let buffers = [one.buffer, other.buffer].map(|all| part(all, 0, length));
        rig.withhold(nic, buffers[nic].addr.get() + u64::from(length) - 1, false);
        rig.roce_receive(&mut other, &buffers[1..]);
        rig.roce_send(&mut one, request(operation, buffers[1]), &buffers[..1]);
        assert_eq!(
            rig.statuses(&mut one, 1),
            [status],
            "{operation:?} of {length} bytes"
        );
        let state = if nic == 0 {
            QpState::Rts
        } else {
            QpState::Error
        };
        assert_eq!(
            rig.admin(1, QueryQp { qp_num: other.qp }).qp_state,
            state as u8
        );
        assert_eq!(rig.roce_poll(&mut other).len(), nic);
    }
}

#[test]
fn requests_overlap_but_pass_a_read_only_if_that_is_allowed() {
    for (settings, flags, passes) in [
        ("", 0, false),
        ("always-fence=off", SendWqe::FENCE, false),
        ("always-fence=off", 0, true),
    ] {
        let mut rig = Rig::roce(settings);
        let [mut one, other] = rig.roce_pair(QpType::Rc, 4096);
        let [read, written] = [0, 8].map(|offset| part(one.buffer, offset, 8));
        rig.ram[0].write(written.addr.get(), b"too soon");
        let write = request(WqeOpcode::RdmaWrite, other.buffer);
        rig.roce_send(
            &mut one,
            request(WqeOpcode::RdmaRead, other.buffer),
            &[read],
        );
        rig.roce_send(
            &mut one,
            SendWqe {
                flags: write.flags | flags,
                ..write
            },
            &[written],
        );
        assert_eq!(rig.statuses(&mut one, 1), [0, 0]);
        assert_eq!(rig.ram[0].read(read.addr.get(), 8) == b"too soon", passes);
    }
}

/// The ways to make a responder refuse a read.
#[derive(Clone, Copy, Debug)]
enum BadRead {
    WrongKey,
    BeyondTheRegion,
    QpForbidsIt,
    DmaFault,
    FailedPageFault,
}

impl BadRead {
    /// Returns the range to read, and the status that the read must get.
    fn prepare(self, rig: &mut Rig, responder: &End) -> (Sge, io::WcStatus) {
        let region = rig.roce_region(1, responder.pd, 2 * PAGE as u32, ALL_ACCESS);
        match self {
            Self::WrongKey => (
                Sge {
                    key: Key(region.key.0 ^ 1),
                    ..region
                },
                io::WcStatus::RemAccessErr,
            ),
            Self::BeyondTheRegion => (part(region, 1, region.length), io::WcStatus::RemAccessErr),
            Self::QpForbidsIt => {
                let access = access::REMOTE & !access::REMOTE_READ;
                let mask = QpAttr::ACCESS_FLAGS;
                rig.modify_qp(
                    responder,
                    QpAttr {
                        attr_mask: mask,
                        qp_access_flags: access,
                        ..Default::default()
                    },
                );
                (region, io::WcStatus::RemInvReqErr)
            }
            Self::DmaFault => {
                rig.withhold(1, region.addr.get() + PAGE, false);
                (region, io::WcStatus::RemOpErr)
            }
            Self::FailedPageFault => (
                Sge {
                    key: implicit_region(rig, responder),
                    ..region
                },
                io::WcStatus::RemAccessErr,
            ),
        }
    }
}

/// An on-demand region of all addresses, with no page yet.
fn implicit_region(rig: &mut Rig, end: &End) -> Key {
    let command = RegMr {
        pd: end.pd,
        permissions: ALL_ACCESS | access::ON_DEMAND,
        phys_page_size_shift: 12,
        mr_length: Split64::new(u64::MAX),
        ..Default::default()
    };
    rig.admin(end.nic, command).lkey
}

/// A connection on which a request may pass a read, and whose requester's memory holds ones.
fn unfenced_pair(link: &str) -> (Rig, End, End) {
    let mut rig = Rig::roce(&format!("always-fence=off {link}"));
    let [one, other] = rig.roce_pair(QpType::Rc, 4 * PAGE as u32);
    let two_reads = QpAttr {
        attr_mask: QpAttr::MAX_RD_ATOMIC | QpAttr::MAX_DEST_RD_ATOMIC,
        max_rd_atomic: 2,
        max_dest_rd_atomic: 2,
        ..Default::default()
    };
    rig.modify_qp(&one, two_reads);
    rig.modify_qp(&other, two_reads);
    rig.ram[0].write(one.buffer.addr.get(), &[1; 8]);
    (rig, one, other)
}

fn read(rig: &mut Rig, end: &mut End, range: Sge) {
    let into = part(end.buffer, PAGE, range.length);
    rig.roce_send(end, request(WqeOpcode::RdmaRead, range), &[into]);
}

#[test]
fn nothing_is_carried_out_behind_a_refused_read() {
    use {BadRead::*, WqeOpcode::*};
    for link in ["", "packets"] {
        for fault in [
            WrongKey,
            BeyondTheRegion,
            QpForbidsIt,
            DmaFault,
            FailedPageFault,
        ] {
            for operation in [RdmaWrite, Send, FetchAdd, AtomicWrite] {
                let case = format!("{operation:?} behind {fault:?} {link}");
                let (mut rig, mut one, mut other) = unfenced_pair(link);
                let source = [part(one.buffer, 0, 8)];
                let target = part(other.buffer, 0, 8);
                let (range, status) = fault.prepare(&mut rig, &other);
                rig.roce_receive(&mut other, &[target]);
                read(&mut rig, &mut one, range);
                let mut behind = request(operation, target);
                let address = target.addr.get();
                behind.set_segment(&RdmaSegment {
                    remote_addr: address,
                    rkey: target.key,
                    operand: 1,
                    ..Default::default()
                });
                rig.roce_send(
                    &mut one,
                    behind,
                    if operation == AtomicWrite {
                        &[]
                    } else {
                        &source
                    },
                );
                for fault in page_faults(&mut rig, 1) {
                    rig.admin(
                        1,
                        ResolveFault {
                            token: fault.token,
                            failed: 1,
                        },
                    );
                }
                let statuses = [status as u8, io::WcStatus::WrFlushErr as u8];
                assert_eq!(rig.statuses(&mut one, 100_000), statuses, "{case}");
                assert_eq!(rig.ram[1].read(address, 8), [0; 8], "{case}");
            }
        }
    }
}

#[test]
fn a_write_behind_a_read_waits_for_the_page_of_that_read() {
    for link in ["", "packets"] {
        let (mut rig, mut one, other) = unfenced_pair(link);
        let key = implicit_region(&mut rig, &other);
        let address = Split64::new(0x7000_0000);
        read(
            &mut rig,
            &mut one,
            Sge {
                key,
                addr: address,
                length: 8,
            },
        );
        write(&mut rig, &mut one, &other);
        let [fault] = page_faults(&mut rig, 10_000)[..] else {
            panic!("no fault")
        };
        assert_eq!(
            rig.ram[1].read(other.buffer.addr.get(), 8),
            [0; 8],
            "{link}"
        );

        let entry = rig.ram[1].place(b"the page") + 3;
        let list = CtrlBuffInfo {
            length: 8,
            address: Split64::new(rig.ram[1].place(entry.as_bytes())),
        };
        rig.admin(
            1,
            MapPages {
                list,
                lkey: key,
                iova: address,
            },
        );
        rig.admin(
            1,
            ResolveFault {
                token: fault.token,
                failed: 0,
            },
        );
        assert_eq!(rig.statuses(&mut one, 10_000), [0, 0], "{link}");
        assert_eq!(
            rig.ram[0].read(one.buffer.addr.get() + PAGE, 8),
            b"the page"
        );
        assert_eq!(rig.ram[1].read(other.buffer.addr.get(), 8), [1; 8]);
    }
}

#[test]
fn an_mr_cannot_be_deregistered_while_an_mw_is_bound_to_it() {
    let (mut rig, mut one, _) = rc();
    let (
        window,
        Sge {
            key, addr: address, ..
        },
    ) = (
        rig.admin(
            0,
            AllocMw {
                pd: one.pd,
                mw_type: 2,
            },
        ),
        one.buffer,
    );
    let mut bind = request(WqeOpcode::BindMw, one.buffer);
    bind.set_segment(&BindMwSegment {
        mw_rkey: window,
        mr_lkey: key,
        addr: address,
        length: Split64::new(8),
        mw_type: 2,
        ..Default::default()
    });
    rig.roce_send(&mut one, bind, &[]);
    assert_eq!(rig.statuses(&mut one, 1), [0]);
    assert_eq!(
        rig.command(0, DeregMr { lkey: key }, 0),
        Err(Status::ResourceBusy)
    );
    rig.admin(0, DeallocMw { rkey: window });
    assert_eq!(rig.command(0, DeregMr { lkey: key }, 0), Ok(()));
}
