// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! How a request on the RoCE device can go wrong, in the words that the trace uses.

use crate::{error::KeyError, memory::DmaFault};
use ferry_abi::{admin::Key, roce::io::WcStatus};

/// Why a request or a receive fails.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error("its queue is being flushed")]
    Flushed,
    #[error("the descriptor is malformed: {0}")]
    Malformed(&'static str),
    #[error(transparent)]
    Dma(#[from] DmaFault),
    #[error("lkey {0:?} {1}")]
    Lkey(Key, KeyError),
    #[error("key {0:?} {1}")]
    Management(Key, KeyError),
    #[error("{0} bytes are more than the {1} that fit")]
    TooLong(u64, u64),
    #[error("rkey {0:?} {1}")]
    Rkey(Key, KeyError),
    #[error("the peer denies access")]
    Denied,
    #[error("the write's rkey {0:?} {1}")]
    Access(Key, KeyError),
    #[error("the response does not suit the request, or the path's MTU")]
    BadResponse,
    #[error("the peer finds it invalid: {0}")]
    Invalid(&'static str),
    #[error("the peer's receive or memory is faulty")]
    BadReceive,
    #[error("its CQ is broken")]
    BrokenCq,
    #[error("the peer has no receive posted")]
    NotReady,
    #[error("no answer came: {0}")]
    Unanswered(&'static str),
    #[error("a fault was injected")]
    Injected(u8),
}

impl Failure {
    /// A [`Status`].
    pub(super) fn status(self) -> u8 {
        (match self {
            Self::Flushed => WcStatus::WrFlushErr,
            Self::Malformed(_) | Self::Dma(_) | Self::BrokenCq => WcStatus::LocQpOpErr,
            Self::Lkey(..) => WcStatus::LocProtErr,
            Self::Management(..) => WcStatus::MwBindErr,
            Self::TooLong(..) => WcStatus::LocLenErr,
            Self::Rkey(..) | Self::Denied => WcStatus::RemAccessErr,
            Self::Access(..) => WcStatus::LocAccessErr,
            Self::BadResponse => WcStatus::BadRespErr,
            Self::Invalid(_) => WcStatus::RemInvReqErr,
            Self::BadReceive => WcStatus::RemOpErr,
            Self::NotReady => WcStatus::RnrRetryExcErr,
            Self::Unanswered(_) => WcStatus::RetryExcErr,
            Self::Injected(status) => return status,
        }) as u8
    }
}
