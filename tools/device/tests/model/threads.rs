// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Traffic while each NIC runs on a thread of its own, as under `ferry run`, and a third thread
//! submits admin commands.
//!
//! Large payloads are copied while no NIC is locked. An admin command can take access to memory
//! away, so each command cancels its NIC's pending copies, and the sender has to try again.
//!
//! `rig` is the test bench: two emulated NICs and a simulated clock. A method that acts on one NIC
//! takes its index, 0 or 1, first, as in `rig.admin(0, command)`. `local` is a QP on NIC 0 with its
//! CQ and buffer, and `peer` is the QP that it sends to. Lengths, IDs and waiting times are
//! arbitrary unless a name or a comment explains them.
//!
//! - The string that a rig is made with has settings as for `ferry run --set`.
//! - `sub_sge(sge, offset, length)` is a part of `sge`.
//! - `reg_mr(qp, length, access)` registers new memory.
//! - `roce_pair(qp_type, buffer_size)` creates two connected QPs.
//! - `roce_endpoint(nic, qp_type, buffer_size)` creates one QP.

use ferry_abi::{
    admin::{AllocPd, DeallocPd, DeregMr, access},
    io::{CompStatus, Sge},
    roce::{
        admin::QpType,
        io::{WcStatus, WqeOpcode},
    },
};
use ferry_rig::{
    NICS, PAGE_SIZE, Rig,
    roce::{ALL_ACCESS, Endpoint, wqe},
    sub_sge,
};
use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

const LENGTH: u32 = 512 << 10;
/// How long a thread sleeps between two tries, so that the others get to run on few cores.
const PAUSE: Duration = Duration::from_micros(20);

/// Runs `test` while a thread for each NIC runs that NIC again and again.
fn with_nic_threads(mut rig: Rig, test: impl FnOnce(&mut Rig) + Send) {
    let network = &rig.network.clone();
    let is_finished = &AtomicBool::new(false);
    thread::scope(|scope| {
        for nic in NICS {
            scope.spawn(move || {
                while !is_finished.load(Ordering::Relaxed) {
                    network.run_nic(nic);
                    thread::sleep(PAUSE);
                }
            });
        }
        // The test has its own thread, so that the NICs' threads are stopped even if it panics.
        let result = scope.spawn(|| test(&mut rig)).join();
        is_finished.store(true, Ordering::Relaxed);
        result.unwrap();
    });
}

/// Runs admin commands on both NICs until `poll` returns something.
fn poll_amid_commands<T>(rig: &mut Rig, mut poll: impl FnMut(&mut Rig) -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(result) = poll(rig) {
            return result;
        }
        assert!(
            start.elapsed() < Duration::from_secs(60),
            "the transfer hangs"
        );
        for nic in NICS {
            let pd = rig.admin(nic, AllocPd {});
            rig.admin(nic, DeallocPd { pd });
        }
        thread::sleep(PAUSE);
    }
}

/// Waits for an endpoint's next CQE while admin commands run, and returns its status.
fn roce_status(rig: &mut Rig, endpoint: &mut Endpoint) -> WcStatus {
    let cqe = poll_amid_commands(rig, |rig| rig.roce_poll_cq(endpoint).pop());
    WcStatus::from_raw(cqe.status).unwrap()
}

/// Returns [`LENGTH`] bytes that count up from `first_byte`, with a period that divides no page.
fn pattern(first_byte: u8) -> Vec<u8> {
    (0..=250)
        .cycle()
        .skip(first_byte.into())
        .take(LENGTH as usize)
        .collect()
}

#[test]
fn roce_transfers_in_both_directions_survive_commands() {
    let mut rig = Rig::roce("");
    let mut endpoints = rig.roce_pair(QpType::Rc, 2 * LENGTH);
    let sources = endpoints.map(|endpoint| sub_sge(endpoint.buffer, 0, LENGTH));
    let targets = endpoints.map(|endpoint| sub_sge(endpoint.buffer, LENGTH.into(), LENGTH));
    with_nic_threads(rig, |rig| {
        for round in 0..60 {
            // Each NIC's source goes to the other's target, by RDMA writes and reads in turn.
            let data = [pattern(round), pattern(round + 100)];
            for nic in NICS {
                rig.write(nic, sources[nic], &data[nic]);
            }
            for endpoint in &mut endpoints {
                let nic = endpoint.nic;
                let peer_nic = 1 - nic;
                if round % 2 == 0 {
                    rig.roce_post_send(
                        endpoint,
                        wqe(WqeOpcode::RdmaWrite, targets[peer_nic]),
                        &[sources[nic]],
                    );
                } else {
                    rig.roce_post_send(
                        endpoint,
                        wqe(WqeOpcode::RdmaRead, sources[peer_nic]),
                        &[targets[nic]],
                    );
                }
            }
            for endpoint in &mut endpoints {
                assert_eq!(roce_status(rig, endpoint), WcStatus::Success);
            }
            assert!(rig.read(0, targets[0]) == data[1]);
            assert!(rig.read(1, targets[1]) == data[0]);
        }
    });
}

#[test]
fn efa_rdma_writes_survive_commands() {
    let mut rig = Rig::new("reorder=off write-twice=0");
    let (local, peer) = rig.srd_pair();
    let target = rig.reg_mr(&peer, LENGTH, access::ALL);
    let source = rig.reg_mr(&local, LENGTH, access::ALL);
    with_nic_threads(rig, |rig| {
        for round in 0..60 {
            let data = pattern(round);
            rig.write(0, source, &data);
            rig.post_send(&local, local.rdma_write(target, source));
            let cqe = poll_amid_commands(rig, |rig| rig.poll_cq(&local).pop());
            assert_eq!(cqe.status, CompStatus::Ok as u8);
            assert!(rig.read(1, target) == data);
        }
    });
}

/// `target` is on NIC 1, and is being filled with bytes of the value 1. Returns how many pages at
/// its end have not had their last byte written, or `None` if no page has. The search starts at the
/// end, where a copy that is still running would be seen.
fn unwritten_pages(rig: &Rig, target: Sge) -> Option<usize> {
    let mut last_bytes = (0..u64::from(target.length))
        .rev()
        .step_by(PAGE_SIZE as usize);
    last_bytes.position(|offset| rig.read(1, sub_sge(target, offset, 1)) == [1])
}

#[test]
fn no_copy_outlasts_the_deregistration_of_its_mr() {
    const MR_SIZE: u32 = 2 << 20;
    with_nic_threads(Rig::roce(""), |rig| {
        let [source_owner, _] = rig.roce_pair(QpType::Rc, MR_SIZE);
        let source = source_owner.buffer;
        rig.write(0, source, &vec![1; MR_SIZE as usize]);
        for _ in 0..12 {
            // A failed WR breaks the connection, so each round has new QPs. The sender shares the
            // PD of `source`.
            let mut local =
                rig.roce_endpoint_with(0, QpType::Rc, 4096, |_, qp| qp.pd = source_owner.pd);
            let peer = rig.roce_endpoint(1, QpType::Rc, 4096);
            rig.connect_endpoints(&local, &peer);
            let target = rig.roce_reg_mr(1, peer.pd, MR_SIZE, ALL_ACCESS);
            rig.roce_post_send(&mut local, wqe(WqeOpcode::RdmaWrite, target), &[source]);
            // Deregister the target as soon as the copy has begun.
            while rig.read(1, sub_sge(target, 0, 1)) == [0] {
                thread::yield_now();
            }
            rig.admin(1, DeregMr { lkey: target.key });

            let unwritten = unwritten_pages(rig, target);
            // The write succeeds only if it was complete before the deregistration.
            let expected = if unwritten == Some(0) {
                WcStatus::Success
            } else {
                WcStatus::RemAccessErr
            };
            assert_eq!(roce_status(rig, &mut local), expected);
            assert_eq!(unwritten_pages(rig, target), unwritten);
        }
    });
}
