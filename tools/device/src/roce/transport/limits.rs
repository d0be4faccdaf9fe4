// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A QP's attributes, as the transport needs them.

use ferry_abi::roce::admin::{QpAttr, QpType};
use std::time::Duration;

/// The shortest wait for an answer, as on hardware.
const LEAST_TIMEOUT: Duration = Duration::from_millis(1);
/// How long a page is waited for before trying again, unless news of it comes first.
pub(super) const PAGE_WAIT: Duration = Duration::from_millis(50);
/// The count of retries for a receiver that is not ready which means for ever.
const RNR_FOREVER: u8 = 7;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub(crate) reliable: bool,
    pub(crate) mtu: u32,
    /// `None` if the QP has no retransmission timer, which a timeout of 0 asks for.
    pub(crate) timeout: Option<Duration>,
    pub(crate) retries: u8,
    /// `None` is for ever.
    pub(crate) rnr_retries: Option<u8>,
    /// What it has a peer wait for a receive.
    pub(crate) rnr_timer: u8,
    pub(crate) max_rd_atomic: u8,
    pub(crate) max_dest_rd_atomic: u8,
    /// Every request but a read waits as if it had a fence.
    pub(crate) always_fence: bool,
    /// Nothing more is sent while so many packets are unanswered.
    pub(crate) window: u32,
    /// How often a timeout doubles while no answer comes.
    pub(crate) backoff: u8,
    /// How long a peer's page is waited for before trying again.
    pub(crate) page_wait: Duration,
}

/// What InfiniBand's code for a receiver that is not ready stands for.
pub(super) fn rnr_delay(code: u8) -> Duration {
    // From 20 µs on, each pair of codes doubles it; 0 comes after 31.
    Duration::from_micros(match if code == 0 { 32 } else { code } {
        1 => 10,
        code => (if code % 2 == 0 { 10 } else { 15 }) << (code / 2),
    })
}

impl Limits {
    /// A datagram is one packet, which only the port limits.
    const DATAGRAM_MTU: u32 = 4096;

    pub(crate) fn new(transport: QpType, attributes: &QpAttr, always_fence: bool) -> Self {
        let QpAttr {
            timeout,
            retry_cnt: retry,
            rnr_retry,
            ..
        } = *attributes;
        Self {
            reliable: transport.is_reliable(),
            mtu: if transport.is_datagram() {
                Self::DATAGRAM_MTU
            } else {
                128 << attributes.path_mtu.max(1)
            },
            timeout: (transport.is_reliable() && timeout != 0)
                .then(|| Duration::from_nanos(4096 << timeout).max(LEAST_TIMEOUT)),
            retries: retry,
            rnr_retries: (rnr_retry != RNR_FOREVER).then_some(rnr_retry),
            rnr_timer: attributes.min_rnr_timer,
            // Hardware keeps it as a power of two.
            max_rd_atomic: attributes.max_rd_atomic.max(1),
            max_dest_rd_atomic: attributes.max_dest_rd_atomic,
            always_fence,
            window: 4096,
            backoff: 0,
            page_wait: PAGE_WAIT,
        }
    }

    /// The same for a link that loses packets, and on which a peer cannot tell that its page has come.
    pub(crate) fn on_a_wire(self) -> Self {
        // InfiniBand allows a timeout to be four times as long as asked for.
        Self {
            window: 128,
            backoff: 2,
            page_wait: Duration::from_millis(2),
            ..self
        }
    }
}
