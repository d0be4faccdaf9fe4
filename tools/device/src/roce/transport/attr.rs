// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A QP's attributes, decoded for the transport, and the transport's fixed times.
//!
//! "IBA" is volume 1 of the InfiniBand Architecture Specification.

use ferry_abi::roce::admin::{QpAttr, QpType};
use std::time::Duration;

/// How long a requester waits for a page before it tries again, unless it is woken earlier.
pub(super) const PAGE_WAIT: Duration = Duration::from_millis(50);
/// How long an unreliable message waits for its receiver's pages before it is lost.
pub(crate) const UNRELIABLE_PAGE_WAIT: Duration = Duration::from_secs(10);

/// The shortest ACK timeout. A device may raise shorter ones to a minimum of its own (IBA C9-140).
const MIN_ACK_TIMEOUT: Duration = Duration::from_millis(1);
/// The value of `rnr_retry` that allows any number of retries (IBA C9-132).
const RNR_RETRY_UNLIMITED: u8 = 7;
/// The largest MTU. A datagram QP has no path MTU: each message is one packet, and only the port's
/// MTU limits it.
const MAX_MTU: u32 = 4096;

/// The parameters of a QP's requester and responder.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TransportAttr {
    pub(crate) is_reliable: bool,
    /// The path MTU in bytes.
    pub(crate) path_mtu: u32,
    /// How long the requester waits for a response before it retransmits. With `None` it has no
    /// retransmission timer.
    pub(crate) ack_timeout: Option<Duration>,
    /// How often the requester retransmits after a timeout or a PSN sequence error.
    pub(crate) retry_cnt: u8,
    /// How often the requester retransmits after an RNR NAK. `None` means without limit.
    pub(crate) rnr_retry: Option<u8>,
    /// The code for the delay that the responder asks for in an RNR NAK; see [`rnr_delay`].
    pub(crate) min_rnr_timer: u8,
    /// The most RDMA reads and atomic operations that the requester has outstanding.
    pub(crate) max_rd_atomic: u8,
    /// The most RDMA reads and atomic operations that the responder takes at once.
    pub(crate) max_dest_rd_atomic: u8,
    /// Every request but an RDMA read waits as if it had the fence flag.
    pub(crate) always_fence: bool,
    /// The requester sends nothing more while this many packets are unacknowledged.
    pub(crate) max_unacked_packets: u32,
    /// How many times the ACK timeout doubles while no response comes.
    pub(crate) max_timeout_doublings: u8,
    /// How long the requester waits after the responder has reported a page fault.
    pub(crate) remote_page_wait: Duration,
}

/// Returns the delay that the timer field of an RNR NAK stands for (IBA 9.7.5.2.8).
pub(super) fn rnr_delay(timer: u8) -> Duration {
    // The delays run 10, 20, 30, 40, 60, 80, 120 µs and so on: from code 2 on, each is twice that
    // of the code two before. Code 0 is the longest, as if it were 32.
    let code = if timer == 0 { 32 } else { timer };
    let micros = if code == 1 {
        10
    } else if code % 2 == 0 {
        10 << (code / 2)
    } else {
        15 << (code / 2)
    };
    Duration::from_micros(micros)
}

/// Decodes the attribute `timeout`. The attribute stands for 4.096 µs times 2^`timeout`, and 0
/// turns the timer off (IBA C9-140).
fn ack_timeout(timeout: u8) -> Option<Duration> {
    if timeout == 0 {
        return None;
    }
    Some(Duration::from_nanos(4096 << timeout).max(MIN_ACK_TIMEOUT))
}

impl TransportAttr {
    /// Returns the parameters for a link that loses no packets, with `always_fence` set.
    pub(crate) fn new(qp_type: QpType, attr: &QpAttr) -> Self {
        let is_reliable = qp_type.is_reliable();
        let path_mtu = if qp_type.is_datagram() {
            MAX_MTU
        } else {
            // As in `enum ib_mtu`, 1 stands for 256 bytes. The attribute is 0 until it is set.
            128 << attr.path_mtu.max(1)
        };
        Self {
            is_reliable,
            path_mtu,
            ack_timeout: if is_reliable {
                ack_timeout(attr.timeout)
            } else {
                None
            },
            retry_cnt: attr.retry_cnt,
            rnr_retry: (attr.rnr_retry != RNR_RETRY_UNLIMITED).then_some(attr.rnr_retry),
            min_rnr_timer: attr.min_rnr_timer,
            // 0 acts as 1, as on hardware that stores this attribute as a logarithm.
            max_rd_atomic: attr.max_rd_atomic.max(1),
            max_dest_rd_atomic: attr.max_dest_rd_atomic,
            always_fence: true,
            max_unacked_packets: 4096,
            max_timeout_doublings: 0,
            remote_page_wait: PAGE_WAIT,
        }
    }

    /// Adapts the parameters to a link that can lose packets. On such a link the responder cannot
    /// wake the requester when a page has come, so the requester tries again sooner.
    pub(crate) fn for_lossy_link(self) -> Self {
        Self {
            max_unacked_packets: 128,
            // A timeout may take up to four times as long as its nominal value (IBA C9-141).
            max_timeout_doublings: 2,
            remote_page_wait: Duration::from_millis(2),
            ..self
        }
    }
}
