// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Tests of a requester against a responder, with no NIC, over a link that loses, duplicates and
//! reorders bursts.
//!
//! A *burst* is a run of consecutive packets of one message, or one acknowledgement.
//!
//! `Connection::new(seed, requester_attr, responder_attr, faults)` simulates a connection, and its
//! `run` returns the statuses of the WRs. `identical_wrs(opcode, length, count)` and
//! `Wr::new(id, opcode, length, rng)` make WRs. Seeds, and numbers of seeds, are arbitrary.

mod connection;
mod workload;

use super::{attr::TransportAttr, error::RequestError};
use connection::{Connection, FaultRates, TICK};
use fastrand::Rng;
use ferry_abi::roce::io::{SendWqe, WcStatus, WqeOpcode};
use std::time::Duration;
use workload::{MEMORY_SIZE, RANDOM_WRS, Wr, identical_wrs, random_wrs};

const ACK_TIMEOUT: Duration = Duration::from_millis(2);
/// The delay that `RC.min_rnr_timer` stands for.
const RNR_DELAY: Duration = Duration::from_micros(320);

/// An RC QP that practically never runs out of retries.
const RC: TransportAttr = TransportAttr {
    is_reliable: true,
    path_mtu: 256,
    ack_timeout: Some(ACK_TIMEOUT),
    retry_cnt: u8::MAX,
    rnr_retry: None,
    min_rnr_timer: 10,
    max_rd_atomic: 4,
    max_dest_rd_atomic: 4,
    always_fence: true,
    max_unacked_packets: 4096,
    max_timeout_doublings: 0,
    remote_page_wait: Duration::from_millis(50),
};

const ALL_OPCODES: &[WqeOpcode] = &[
    WqeOpcode::Send,
    WqeOpcode::RdmaWrite,
    WqeOpcode::RdmaRead,
    WqeOpcode::FetchAdd,
    WqeOpcode::Flush,
];

/// The rates in `NO_FAULTS` and `ALL_FAULTS` are percentages.
const NO_FAULTS: FaultRates = FaultRates {
    loss: 0,
    duplicate: 0,
    reorder: 0,
    rnr: 0,
    page_fault: 0,
};

const ALL_FAULTS: FaultRates = FaultRates {
    loss: 10,
    duplicate: 10,
    reorder: 10,
    rnr: 10,
    page_fault: 2,
};

/// Turns the result of a message into the status of its completion.
fn status_of(result: Result<(), RequestError>) -> WcStatus {
    match result {
        Ok(()) => WcStatus::Success,
        Err(error) => error.status(),
    }
}

#[test]
fn every_message_arrives_once_in_order_and_intact() {
    for seed in 0..300 {
        // The seeds take turns at limits of 1, 2, 4 and 8.
        let rd_atomic = 1 << (seed % 4);
        let attr = TransportAttr {
            max_rd_atomic: rd_atomic,
            max_dest_rd_atomic: rd_atomic,
            ..RC
        };
        let mut connection = Connection::new(seed, attr, attr, ALL_FAULTS);
        let wrs = random_wrs(&mut connection.rng, ALL_OPCODES);
        assert_eq!(
            connection.run(wrs),
            [WcStatus::Success; RANDOM_WRS],
            "seed {seed}"
        );
        connection.check_successful_wrs(seed);
        // The PSNs start just below 2²⁴, so a small final PSN shows that they have wrapped. The
        // bound of 1000 is above the number of packets that the WRs take.
        let final_psn = connection.responder.expected_psn();
        assert!(
            final_psn.get() < 1000,
            "the PSN has not wrapped with seed {seed}"
        );
    }
}

#[test]
fn with_few_retries_a_message_arrives_or_fails_with_a_retry_error() {
    let mut final_statuses = Vec::new();
    for seed in 0..300 {
        let attr = TransportAttr {
            retry_cnt: seed as u8 % 4,
            rnr_retry: Some(seed as u8 % 3),
            ..RC
        };
        let mut connection = Connection::new(seed, attr, attr, ALL_FAULTS);
        let wrs = random_wrs(&mut connection.rng, ALL_OPCODES);
        let statuses = connection.run(wrs);
        final_statuses.extend(statuses.last().copied());
        connection.check_successful_wrs(seed);
    }
    // Over all seeds, each of the three possible endings must occur, and no other.
    final_statuses.sort_by_key(|&status| status as u8);
    final_statuses.dedup();
    assert_eq!(
        final_statuses,
        [
            WcStatus::Success,
            WcStatus::RetryExcErr,
            WcStatus::RnrRetryExcErr
        ]
    );
}

#[test]
fn a_write_overtakes_a_read_only_without_a_fence() {
    let attr = TransportAttr {
        always_fence: false,
        ..RC
    };
    let mut overtakes = 0;
    for seed in 0..200 {
        let is_fenced = seed % 2 == 0;
        let mut connection = Connection::new(seed, attr, attr, ALL_FAULTS);
        // The read and the write both cover all of the responder's memory, which starts as zeros.
        let read = Wr::new(
            0,
            WqeOpcode::RdmaRead,
            MEMORY_SIZE as u32,
            &mut connection.rng,
        );
        let mut write = Wr::new(
            1,
            WqeOpcode::RdmaWrite,
            MEMORY_SIZE as u32,
            &mut connection.rng,
        );
        if is_fenced {
            write.message.flags = SendWqe::FENCE;
        }
        assert_eq!(connection.run(vec![read, write]), [WcStatus::Success; 2]);
        let read_saw_write = connection.completions[0].wr.data != [0; MEMORY_SIZE];
        if read_saw_write {
            assert!(!is_fenced, "seed {seed}");
            overtakes += 1;
        }
    }
    assert!(overtakes > 0);
}

#[test]
fn an_unreliable_message_arrives_whole_or_not_at_all() {
    let attr = TransportAttr {
        is_reliable: false,
        ack_timeout: None,
        ..RC
    };
    // There are no page faults, since an unreliable QP relies on its link to offer the burst again
    // after one, and the simulated link does not.
    let faults = FaultRates {
        page_fault: 0,
        ..ALL_FAULTS
    };
    let mut lost_messages = 0;
    for seed in 0..100 {
        let mut connection = Connection::new(seed, attr, attr, faults);
        let wrs = random_wrs(&mut connection.rng, &[WqeOpcode::Send]);
        assert_eq!(connection.run(wrs), [WcStatus::Success; RANDOM_WRS]);
        for executed in &connection.executed {
            let sent = &connection.completions[executed.id as usize].wr;
            assert!(executed.payload == sent.data, "seed {seed}");
        }
        for id in 0..RANDOM_WRS as u32 {
            if connection.executed.iter().all(|executed| executed.id != id) {
                lost_messages += 1;
            }
        }
    }
    // Of the 4000 messages (100 seeds of `RANDOM_WRS`), many must be lost and many must arrive, or
    // the test shows nothing. The exact bounds are arbitrary.
    assert!((400..3000).contains(&lost_messages), "{lost_messages}");
}

#[test]
fn many_writes_are_in_flight_and_reads_keep_to_max_rd_atomic() {
    // Each case posts 100 WRs of 8 bytes, and gives the least number that must be in flight at
    // once. All writes can be. Of the reads, the requester holds one more than it may send.
    let held_reads = usize::from(RC.max_rd_atomic) + 1;
    for (opcode, expected) in [
        (WqeOpcode::RdmaWrite, 100),
        (WqeOpcode::RdmaRead, held_reads),
    ] {
        let mut connection = Connection::new(1, RC, RC, NO_FAULTS);
        assert_eq!(
            connection.run(identical_wrs(opcode, 8, 100)),
            [WcStatus::Success; 100]
        );
        let max_in_flight = connection.max_in_flight;
        assert!(
            (expected..2 * expected).contains(&max_in_flight),
            "{max_in_flight}"
        );
    }
}

#[test]
fn retries_are_counted_exactly() {
    let attr = TransportAttr {
        retry_cnt: 3,
        rnr_retry: Some(2),
        ..RC
    };

    // The first try and three retries each time out. Only the first of the two WRs gets a status,
    // since `run` stops at an error.
    let total_loss = FaultRates {
        loss: 100,
        ..NO_FAULTS
    };
    let mut connection = Connection::new(1, attr, attr, total_loss);
    let statuses = connection.run(identical_wrs(WqeOpcode::Send, 8, 2));
    assert_eq!(statuses, [WcStatus::RetryExcErr]);
    assert_eq!(connection.now, ACK_TIMEOUT * 4 + TICK);

    // Two RNR NAKs each cost a round trip and the delay. The third NAK ends the WR. A round trip is
    // two `TICK`s.
    let never_ready = FaultRates {
        rnr: 100,
        ..NO_FAULTS
    };
    let mut connection = Connection::new(1, attr, attr, never_ready);
    let statuses = connection.run(identical_wrs(WqeOpcode::Send, 8, 2));
    assert_eq!(statuses, [WcStatus::RnrRetryExcErr]);
    assert_eq!(connection.now, (RNR_DELAY + 2 * TICK) * 2 + 3 * TICK);
}

#[test]
fn page_faults_cost_no_retry() {
    let attr = TransportAttr {
        retry_cnt: 0,
        rnr_retry: Some(0),
        ..RC
    };
    let faults = FaultRates {
        page_fault: 50,
        ..NO_FAULTS
    };
    let wrs = random_wrs(&mut Rng::with_seed(1), ALL_OPCODES);
    let statuses = Connection::new(1, attr, attr, faults).run(wrs);
    assert_eq!(statuses, [WcStatus::Success; RANDOM_WRS]);
}

#[test]
fn different_path_mtus_fail_a_message_as_they_would_with_real_packets() {
    use WcStatus::{BadRespErr, RemInvReqErr, Success};
    use WqeOpcode::{RdmaRead, RdmaWrite, Send};

    let with_mtu = |path_mtu| TransportAttr { path_mtu, ..RC };
    for (requester_mtu, responder_mtu, opcode, length, expected) in [
        (1024, 256, Send, 256, Success),
        (1024, 256, Send, 257, RemInvReqErr),
        (1024, 256, RdmaWrite, 2048, RemInvReqErr),
        (256, 1024, RdmaWrite, 256, Success),
        (256, 1024, RdmaWrite, 257, RemInvReqErr),
        (1024, 256, RdmaRead, 256, Success),
        (1024, 256, RdmaRead, 257, BadRespErr),
        (256, 1024, RdmaRead, 257, BadRespErr),
    ] {
        let mut connection = Connection::new(
            1,
            with_mtu(requester_mtu),
            with_mtu(responder_mtu),
            NO_FAULTS,
        );
        assert_eq!(
            connection.run(identical_wrs(opcode, length, 1)),
            [expected],
            "{opcode:?} of {length} bytes, from MTU {requester_mtu} to {responder_mtu}"
        );
    }
}

#[test]
fn more_reads_than_max_dest_rd_atomic_are_an_invalid_request() {
    // With `always_fence`, each fetch-and-add would wait for the one before it, and so only one
    // would ever be outstanding.
    let requester_attr = TransportAttr {
        always_fence: false,
        ..RC
    };
    for opcode in [WqeOpcode::RdmaRead, WqeOpcode::FetchAdd] {
        for max_dest_rd_atomic in 0..RC.max_rd_atomic {
            let responder_attr = TransportAttr {
                max_dest_rd_atomic,
                ..RC
            };
            let mut connection = Connection::new(1, requester_attr, responder_attr, NO_FAULTS);
            // The responder takes as many of the 8 WRs as it has room for, and refuses the next.
            let mut expected = vec![WcStatus::Success; max_dest_rd_atomic.into()];
            expected.push(WcStatus::RemInvReqErr);
            assert_eq!(connection.run(identical_wrs(opcode, 8, 8)), expected);
        }
    }
}
