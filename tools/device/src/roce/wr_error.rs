// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The ways in which a WR can fail or a burst can be dropped, with their texts for the trace.
//!
//! The texts are written from the sender's side: "it" is the WR or the burst, and "the peer" is its
//! receiver. When `ferry run` explains why a WR is still being retried, it replaces "the peer" with
//! the peer's NIC and QP.
//!
//! Terms:
//!
//! - A *burst* is a run of consecutive packets of one message, or one acknowledgement.
//! - The *trace* is the NIC's log.
//! - The *direct link* hands data straight from one NIC to another, without making frames of it.

use super::transport::{FatalNak, RNR_REASON, RequestError};
use crate::{error::KeyError, memory::DmaFault};
use ferry_abi::{admin::Key, roce::io::WcStatus};

/// The reason why a responder has refused an rkey.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("rkey {rkey:?} {reason}")]
pub(crate) struct RkeyViolation {
    pub(crate) rkey: Key,
    pub(crate) reason: KeyError,
}

/// The reason why a send WR or a receive WR completes with an error.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum WrError {
    #[error("its queue is being flushed")]
    Flushed,
    #[error("the WQE is malformed: {0}")]
    Malformed(&'static str),
    #[error(transparent)]
    Dma(#[from] DmaFault),
    #[error("lkey {0:?} {1}")]
    Lkey(Key, KeyError),
    /// A fast registration, the bind of an MW or an invalidation has failed.
    #[error("key {0:?} {1}")]
    KeyOperation(Key, KeyError),
    #[error("{length} bytes are more than the {limit} that fit")]
    TooLong { length: u64, limit: u64 },
    /// The transport has given up the WR's message.
    #[error(transparent)]
    Transport(#[from] RequestError),
    /// The peer has sent a remote access NAK, and the direct link has brought the reason with it.
    #[error(transparent)]
    RemoteRkey(RkeyViolation),
    /// The receive was taken by an RDMA write with immediate data whose rkey was refused.
    #[error("the write's {0}")]
    WriteRkey(RkeyViolation),
    #[error("its CQ is broken")]
    BrokenCq,
    /// An injected fault makes the WR complete with this status.
    #[error("a fault was injected")]
    Injected(u8),
}

impl WrError {
    /// Returns the [`WcStatus`] for the WR's CQE.
    pub(crate) fn status(self) -> u8 {
        let status = match self {
            Self::Flushed => WcStatus::WrFlushErr,
            Self::Malformed(_) | Self::Dma(_) | Self::BrokenCq => WcStatus::LocQpOpErr,
            Self::Lkey(..) => WcStatus::LocProtErr,
            Self::KeyOperation(..) => WcStatus::MwBindErr,
            Self::TooLong { .. } => WcStatus::LocLenErr,
            Self::Transport(error) => error.status(),
            Self::RemoteRkey(_) => WcStatus::RemAccessErr,
            Self::WriteRkey(_) => WcStatus::LocAccessErr,
            Self::Injected(status) => return status,
        };
        status as u8
    }
}

/// The reason why a burst has not been delivered or executed.
///
/// This serves the trace, and lets a link retry after a page fault. The requester's state machine
/// learns only what a NAK tells it.
#[derive(Clone, Copy, thiserror::Error, Debug)]
pub(crate) enum DropReason {
    /// The burst was dropped before it came to be executed.
    #[error("{0}")]
    Discarded(&'static str),
    #[error("{RNR_REASON}")]
    NoReceive,
    #[error("the peer waits for a page")]
    PageFault,
    #[error(transparent)]
    Rkey(RkeyViolation),
    #[error(transparent)]
    Refused(FatalNak),
}

impl DropReason {
    pub(crate) const NO_SUCH_QP: Self = Self::Discarded("the peer's QP does not exist");
    pub(crate) const EXCEEDS_MTU: Self =
        Self::Discarded("its packets are longer than the link's MTU");

    /// Returns the text for the receiver's trace instead of the sender's.
    pub(crate) fn text_for_receiver(self) -> String {
        self.to_string().replace("the peer", "the receiver")
    }
}
