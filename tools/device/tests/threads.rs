// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A thread for each NIC, as the device's process has, with commands from a third.

use ferry_abi::{
    admin::{AllocPd, DeallocPd, DeregMr},
    io,
    roce::{admin::QpType, io::WqeOpcode},
};
use ferry_rig::{
    Rig, part,
    roce::{ALL_ACCESS, End, request},
};
use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

const LENGTH: u32 = 512 << 10;

fn with_threads(mut rig: Rig, test: impl FnOnce(&mut Rig) + Send) {
    let (network, is_over) = (rig.network.clone(), AtomicBool::new(false));
    thread::scope(|scope| {
        for nic in 0..2 {
            let (network, is_over) = (&network, &is_over);
            scope.spawn(move || {
                while !is_over.load(Relaxed) {
                    network.run_nic(nic);
                    thread::sleep(Duration::from_micros(20));
                }
            });
        }
        let result = scope.spawn(|| test(&mut rig)).join();
        is_over.store(true, Relaxed);
        result.unwrap();
    });
}

/// Waits for `poll`, with commands that revoke both NICs' leases.
fn wait<T>(rig: &mut Rig, mut poll: impl FnMut(&mut Rig) -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = poll(rig) {
            return found;
        }
        assert!(start.elapsed() < Duration::from_secs(60), "it hangs");
        for nic in 0..2 {
            let pd = rig.admin(nic, AllocPd {});
            rig.admin(nic, DeallocPd { pd });
        }
        thread::sleep(Duration::from_micros(20));
    }
}

fn status(rig: &mut Rig, end: &mut End) -> u8 {
    wait(rig, |rig| rig.roce_poll(end).pop()).status
}

fn pattern(round: u8) -> Vec<u8> {
    (0..=250)
        .cycle()
        .skip(round.into())
        .take(LENGTH as usize)
        .collect()
}

#[test]
fn roce_transfers_both_ways_survive_commands() {
    let mut rig = Rig::roce("");
    let mut ends = rig.roce_pair(QpType::Rc, 2 * LENGTH);
    let halves = ends.map(|end| [0, LENGTH.into()].map(|offset| part(end.buffer, offset, LENGTH)));
    with_threads(rig, |rig| {
        for round in 0..60 {
            let data = [pattern(round), pattern(round + 100)];
            (0..2).for_each(|nic| rig.ram[nic].write(halves[nic][0].addr.get(), &data[nic]));
            for (nic, end) in ends.iter_mut().enumerate() {
                let ([source, target], [its_source, its_target]) = (halves[nic], halves[1 - nic]);
                match round % 2 {
                    0 => rig.roce_send(end, request(WqeOpcode::RdmaWrite, its_target), &[source]),
                    _ => rig.roce_send(end, request(WqeOpcode::RdmaRead, its_source), &[target]),
                };
            }
            assert_eq!(ends.each_mut().map(|end| status(rig, end)), [0, 0]);
            for nic in 0..2 {
                assert!(
                    rig.ram[nic].read(halves[nic][1].addr.get(), LENGTH as usize) == data[1 - nic]
                );
            }
        }
    });
}

#[test]
fn efa_writes_survive_commands() {
    let mut rig = Rig::new("reorder=off write-twice=0");
    let (a, b) = rig.pair();
    let buffers = [b, a].map(|end| rig.region(&end, LENGTH, ferry_abi::admin::access::ALL));
    with_threads(rig, |rig| {
        for round in 0..60 {
            rig.ram[0].write(buffers[1].addr.get(), &pattern(round));
            rig.post(&a, a.request(io::SendOpType::RdmaWrite, &buffers));
            assert_eq!(wait(rig, |rig| rig.poll(&a).pop()).status, 0);
            assert!(rig.ram[1].read(buffers[0].addr.get(), LENGTH as usize) == pattern(round));
        }
    });
}

#[test]
fn no_copy_outlasts_its_regions_deregistration() {
    const LONG: u32 = 2 << 20;
    with_threads(Rig::roce(""), |rig| {
        let source = rig.roce_pair(QpType::Rc, LONG)[0];
        rig.ram[0].write(source.buffer.addr.get(), &vec![1; LONG as usize]);
        for _ in 0..12 {
            let mut one = rig.roce_end(0, QpType::Rc, 4096, |_, qp| qp.pd = source.pd);
            let other = rig.roce_end(1, QpType::Rc, 4096, |_, _| {});
            rig.start_qp(0, one.qp, 1, other.qp);
            rig.start_qp(1, other.qp, 0, one.qp);
            let target = rig.roce_region(1, other.pd, LONG, ALL_ACCESS);
            let contents = |rig: &Rig, length| rig.ram[1].read(target.addr.get(), length);
            rig.roce_send(
                &mut one,
                request(WqeOpcode::RdmaWrite, target),
                &[source.buffer],
            );
            while contents(rig, 1) == [0] {
                thread::yield_now();
            }
            rig.admin(1, DeregMr { lkey: target.key });
            // From the end, since a copy that ran on would be ahead of the reader.
            let ends = (0..u64::from(LONG)).rev().step_by(4096);
            let placed = |rig: &Rig| {
                ends.clone()
                    .position(|at| rig.ram[1].read(target.addr.get() + at, 1) == [1])
            };
            let before = placed(rig);
            assert_eq!(
                status(rig, &mut one),
                if before == Some(0) { 0 } else { 10 }
            );
            assert_eq!(placed(rig), before);
        }
    });
}
