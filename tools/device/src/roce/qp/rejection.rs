// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The reasons why a responder does not execute a valid request, and what each side is told.
//!
//! "IBA" is volume 1 of the InfiniBand Architecture Specification.

use crate::{
    memory::DmaFault,
    roce::{
        transport::{FatalNak, Nak},
        wr_error::{DropReason, RkeyViolation, WrError},
    },
};

#[derive(Clone, Copy)]
pub(super) enum Rejection {
    /// No receive WQE is posted.
    NoReceive,
    /// A page of an on-demand paging MR is missing.
    PageFault,
    /// The QP cannot execute such a request, for the reason given.
    InvalidRequest(&'static str),
    Rkey(RkeyViolation),
    /// The receive WR that the QP holds completes with this error.
    ReceiveFails(WrError),
    /// The QP itself has failed, and reports that with a "QP fatal" event.
    QpFails(WrError),
}

impl From<DmaFault> for Rejection {
    fn from(fault: DmaFault) -> Self {
        Self::QpFails(fault.into())
    }
}

impl Rejection {
    /// Returns the rejection as the sender of the request sees it.
    pub(super) fn drop_reason(self) -> DropReason {
        match self {
            Self::NoReceive => DropReason::NoReceive,
            Self::PageFault => DropReason::PageFault,
            Self::InvalidRequest(reason) => DropReason::Refused(FatalNak::InvalidRequest(reason)),
            // IBA C9-91.
            Self::ReceiveFails(WrError::TooLong { .. }) => {
                DropReason::Refused(FatalNak::InvalidRequest("it is longer than the receive"))
            }
            Self::Rkey(violation) | Self::ReceiveFails(WrError::WriteRkey(violation)) => {
                DropReason::Rkey(violation)
            }
            // A send with invalidate has named a key that cannot be invalidated.
            Self::ReceiveFails(WrError::KeyOperation(rkey, reason)) => {
                DropReason::Rkey(RkeyViolation { rkey, reason })
            }
            // IBA 9.7.4.1.7.
            Self::ReceiveFails(_) | Self::QpFails(_) => {
                DropReason::Refused(FatalNak::RemoteOperation)
            }
        }
    }

    /// Returns the NAK with which a reliable responder answers.
    pub(super) fn nak(self, min_rnr_timer: u8) -> Nak {
        match self.drop_reason() {
            DropReason::NoReceive => Nak::Rnr {
                timer: min_rnr_timer,
            },
            DropReason::PageFault => Nak::PageFault,
            // IBA 9.7.5.2.4.
            DropReason::Rkey(_) => Nak::Fatal(FatalNak::RemoteAccess),
            DropReason::Refused(fatal) => Nak::Fatal(fatal),
            DropReason::Discarded(reason) => Nak::Fatal(FatalNak::InvalidRequest(reason)),
        }
    }
}
