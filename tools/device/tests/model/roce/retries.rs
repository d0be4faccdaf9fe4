// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The exact times of retransmissions. The rig's QPs have a `retry_cnt` and an `rnr_retry` of 2.
//!
//! The RoCE device has two *links*. The *packet link* (the setting `packets`) carries real RoCE v2
//! frames through an emulated Ethernet switch. The *direct link* (the default) hands data straight
//! from one NIC to the other.
//!
//! `rig` is the test bench: two emulated NICs and a simulated clock. A method that acts on one NIC
//! takes its index, 0 or 1, first, as in `rig.admin(0, command)`. `local` is a QP on NIC 0 with its
//! CQ and buffer, and `peer` is the QP that it sends to.
//!
//! - `expect_trace(text)` asserts that the NICs have logged `text`.
//! - `statuses_after_us(qp, micros)` lets `micros` microseconds pass, and polls the QP's CQ.
//! - `inject(fault)` takes a fault as for `ferry run --fault`.

use super::{LINKS, connected, post_small_write};
use ferry_abi::roce::{
    admin::{QpAttr, QpType},
    io::{WcStatus, WqeOpcode},
};
use ferry_rig::roce::wqe;

#[test]
fn rnr_retries_wait_exactly_for_min_rnr_timer() {
    let (mut rig, mut local, peer) = connected("", QpType::Rc);
    rig.roce_post_send(&mut local, wqe(WqeOpcode::Send, peer.buffer), &[]);
    // The rig's `min_rnr_timer` stands for 1280 µs. The WR fails after two such waits, at 2560 µs.
    assert_eq!(rig.statuses_after_us(&mut local, 2559), []);
    assert_eq!(
        rig.statuses_after_us(&mut local, 1),
        [WcStatus::RnrRetryExcErr]
    );
}

#[test]
fn retries_wait_exactly_for_the_ack_timeout() {
    let (mut rig, mut local, peer) = connected("", QpType::Rc);
    rig.inject("link-down,guest=1");
    post_small_write(&mut rig, &mut local, peer.buffer);
    post_small_write(&mut rig, &mut local, peer.buffer);
    // Three tries, each with the rig's timeout of 4.096 µs × 2¹⁰, take just under 12,583 µs.
    assert_eq!(rig.statuses_after_us(&mut local, 12_582), []);
    assert_eq!(
        rig.statuses_after_us(&mut local, 1),
        [WcStatus::RetryExcErr, WcStatus::WrFlushErr]
    );
    rig.expect_trace("no answer came: its destination cannot be reached");
}

#[test]
fn a_timeout_of_zero_turns_the_timer_off() {
    for link in LINKS {
        let (mut rig, mut local, peer) = connected(link, QpType::Rc);
        let no_timeout = QpAttr {
            attr_mask: QpAttr::TIMEOUT,
            timeout: 0,
            ..Default::default()
        };
        rig.roce_modify_qp(&local, no_timeout);
        rig.inject("link-down,guest=1");
        post_small_write(&mut rig, &mut local, peer.buffer);
        rig.run_for_us(1);
        rig.inject("link-up,guest=1");
        assert_eq!(rig.statuses_after_us(&mut local, 10_000_000), [], "{link}");
        assert_eq!(rig.counter(0, "retrans_pkts"), 0);

        // The next request shows the responder the gap, and a NAK needs no timer.
        post_small_write(&mut rig, &mut local, peer.buffer);
        assert_eq!(
            rig.statuses_after_us(&mut local, 1),
            [WcStatus::Success; 2],
            "{link}"
        );
    }
}
