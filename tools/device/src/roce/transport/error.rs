// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The errors with which the transport ends a request.
//!
//! The errors' texts go to the requester's log, so "the peer" is the responder, and "it" is the
//! request.
//!
//! "IBA" is volume 1 of the InfiniBand Architecture Specification.

use ferry_abi::roce::io::WcStatus;

/// What an RNR NAK tells the requester.
pub(crate) const RNR_REASON: &str = "the peer has no receive posted";

/// A NAK that ends the connection. The requester must not retry the request (IBA 9.9.2.2).
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum FatalNak {
    /// The request is malformed, or the responder's QP cannot take it. The text is only for the
    /// log, and no packet carries it.
    #[error("the peer finds it invalid: {0}")]
    InvalidRequest(&'static str),
    /// The rkey does not allow the access.
    #[error("the peer denies access")]
    RemoteAccess,
    /// The responder has failed for a reason of its own, such as a malformed receive WQE.
    #[error("the peer's receive or memory is faulty")]
    RemoteOperation,
}

/// The reason why a requester gives up a message.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum RequestError {
    #[error(transparent)]
    Nak(FatalNak),
    #[error("the response does not suit the request, or the path's MTU")]
    BadResponse,
    /// The QP's `rnr_retry` is used up.
    #[error("{RNR_REASON}")]
    RnrRetryExceeded,
    /// The QP's `retry_cnt` is used up. The text gives the likely reason.
    #[error("no answer came: {0}")]
    RetryExceeded(&'static str),
}

impl RequestError {
    /// Returns the status with which the message's WR completes.
    pub(crate) fn status(self) -> WcStatus {
        match self {
            Self::Nak(FatalNak::InvalidRequest(_)) => WcStatus::RemInvReqErr,
            Self::Nak(FatalNak::RemoteAccess) => WcStatus::RemAccessErr,
            Self::Nak(FatalNak::RemoteOperation) => WcStatus::RemOpErr,
            Self::BadResponse => WcStatus::BadRespErr,
            Self::RnrRetryExceeded => WcStatus::RnrRetryExcErr,
            Self::RetryExceeded(_) => WcStatus::RetryExcErr,
        }
    }
}
