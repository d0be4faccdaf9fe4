// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The checker's timing and counting. Guests' programs test what it finds.

use ferry_abi::{admin::*, io::*};
use ferry_device::{Call, Check, Participant};
use ferry_rig::{End, Rig, part};
use std::time::Duration;

/// Posts a message, with a change to its buffer on the way if `is_wrong`.
fn post(rig: &mut Rig, (a, b): (End, End), is_wrong: bool) {
    rig.receive(&b, 0);
    rig.post(&a, a.message(8));
    if is_wrong {
        let byte = rig.bytes(&a, a.buffer)[0].wrapping_add(1);
        rig.ram[0].write(a.buffer.addr.get(), &[byte]);
    }
}

fn send(rig: &mut Rig, (a, b): (End, End), is_wrong: bool) {
    post(rig, (a, b), is_wrong);
    rig.wait(&a);
    rig.poll(&b);
}

#[test]
fn holds_take_their_share_of_steady_traffic_and_are_long_after_a_pause() {
    // 32 % of all time where requests can overtake, and else 10 %.
    for (settings, micros) in [("check", 135..=147), ("check reorder=off", 30..=37)] {
        let mut rig = Rig::new(settings);
        let (ends, work) = (rig.pair(), Duration::from_micros(300));
        let mut held = |count: u32, work| {
            let start = rig.now();
            for _ in 0..count {
                rig.skip(work);
                send(&mut rig, ends, false);
            }
            (rig.now() - start) / count - work
        };
        held(200, work);
        assert!(micros.contains(&held(100, work).as_micros()), "{settings}");
        assert_eq!(held(1, Duration::from_secs(1)), Duration::from_millis(20));
    }
}

/// The model cannot tell which occurrences come from one place in a program.
#[test]
fn every_occurrence_is_reported() {
    let mut rig = Rig::new("check");
    let ends = rig.pair();
    for turn in 0..100 {
        send(&mut rig, ends, turn % 2 == 0);
    }
    let found = rig.findings();
    assert!(
        found
            .iter()
            .all(|finding| finding.mistake.check == Check::BufferChanged)
    );
    assert_eq!(found.len(), 50);
}

#[test]
fn a_request_is_reported_with_each_that_it_races_with() {
    let mut rig = Rig::new("check");
    let (a, b) = rig.pair();
    rig.ram[0].write(a.buffer.addr.get(), &[1, 2, 3]);
    for offset in 0..3 {
        let buffers = [part(b.buffer, 0, 1), part(a.buffer, offset, 1)];
        rig.post(&a, a.request(SendOpType::RdmaWrite, &buffers));
    }
    rig.pass(1_000_000);
    let ordinal = |party: &Participant| match party.call {
        Call::PostSend { ordinal, .. } => ordinal,
        call => panic!("{call:?} is no post"),
    };
    let found = rig.findings();
    let pairs = found
        .iter()
        .map(|finding| Vec::from_iter(finding.participants.iter().map(ordinal)));
    assert_eq!(Vec::from_iter(pairs), [[1, 0], [2, 1], [2, 0]]);
}

#[test]
fn requests_are_held_while_many_findings_are_unacknowledged() {
    let mut rig = Rig::new("check");
    let (a, b) = rig.pair();
    // Unlike the rig's own ways to run the model, this acknowledges nothing.
    let completes = |rig: &mut Rig| {
        for _ in 0..3 {
            rig.skip(Duration::from_secs(1));
            rig.network.run();
        }
        rig.poll(&b);
        !rig.poll(&a).is_empty()
    };
    let mut sent = 0;
    while sent < 2000 {
        post(&mut rig, (a, b), true);
        if !completes(&mut rig) {
            break;
        }
        sent += 1;
    }
    assert_eq!(sent, 1025);
    rig.network.acknowledge_findings(1);
    assert!(completes(&mut rig));
}

#[test]
fn what_the_nic_writes_to_a_buffer_is_not_the_programs_change() {
    let mut rig = Rig::new("check");
    let (a, b) = rig.pair();
    rig.fill(&b, b.buffer);
    // It finds no receive, and so reads its buffer again and again.
    rig.post(&a, a.message(8));
    rig.pass(100_000);
    let write = b.request(
        SendOpType::RdmaWrite,
        &[part(a.buffer, 0, 8), part(b.buffer, 0, 8)],
    );
    assert_eq!(rig.perform(&b, write), CompStatus::Ok);
    rig.pass(100_000);
    assert!(rig.findings().is_empty());
}

#[test]
fn messages_whose_ends_go_first_arrive_whole() {
    let (mut rig, mut random) = (Rig::new("check"), fastrand::Rng::with_seed(1));
    let (a, b) = rig.pair();
    let [far, near] = [b, a].map(|end| rig.region(&end, 1 << 20, access::ALL));
    for turn in 0..40 {
        let most = 1 << random.u32(..=20);
        let length = random.u32(1..=most);
        let (far, near) = (part(far, 0, length), part(near, 0, length));
        let (operation, (from, source), (to, target)) = match turn % 2 {
            0 => (SendOpType::RdmaWrite, (a, near), (b, far)),
            _ => (SendOpType::RdmaRead, (b, far), (a, near)),
        };
        rig.ram[to.nic].write(target.addr.get(), &vec![0; length as usize]);
        let bytes = rig.fill(&from, source);
        assert_eq!(
            rig.perform(&a, a.request(operation, &[far, near])),
            CompStatus::Ok
        );
        assert!(
            rig.bytes(&to, target) == bytes,
            "{operation:?} of {length} bytes"
        );
    }
    assert!(rig.findings().is_empty());
}
