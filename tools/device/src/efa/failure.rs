// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! How a request on an EFA can go wrong, in the words that the trace uses.

use crate::{error::KeyError, memory::DmaFault};
use ferry_abi::{
    admin::{AhId, Key, QpState, Qpn},
    io::CompStatus,
};

/// Why a work request fails.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("the QP is in the error state")]
    Flushed,
    #[error("its AH was destroyed")]
    AhDestroyed,
    #[error("the WQE is malformed: {0}")]
    Malformed(&'static str),
    #[error("the QP is in state {0:?}, not ready to send")]
    State(QpState),
    #[error(transparent)]
    Dma(#[from] DmaFault),
    #[error("the QP does not support {0}")]
    Unsupported(&'static str),
    #[error("AH {0:?} does not exist in the QP's PD")]
    Ah(AhId),
    #[error("lkey {0:?} {1}")]
    Lkey(Key, KeyError),
    #[error("{0} bytes are more than the {1} that fit")]
    TooLong(u64, u32),
    #[error("rkey {0:?} {1}")]
    Rkey(Key, KeyError),
    #[error("the peer's device was reset")]
    PeerReset,
    #[error("the peer's QP {0:?} {1}")]
    Destination(Qpn, &'static str),
    #[error("the peer has no receive posted")]
    NotReady,
    #[error("{0} bytes are more than the {1} of the peer's receive")]
    ReceiveTooShort(u64, u32),
    #[error("the peer's receive is faulty")]
    BadReceive,
    #[error("the peer stopped answering")]
    Unresponsive,
    #[error("the peer has no AH that points back, in the PD of its QP")]
    UnknownPeer,
    #[error("the peer never answered")]
    Unreachable,
    #[error("only one of the two QPs has unsolicited writes")]
    FeatureMismatch,
    #[error("a fault was injected")]
    Injected(CompStatus),
}

impl Failure {
    pub(super) fn outcome(self) -> CompStatus {
        match self {
            Self::Flushed | Self::AhDestroyed => CompStatus::Flushed,
            Self::Malformed(_) | Self::State(_) | Self::Dma(_) => {
                CompStatus::LocalErrorQpInternalError
            }
            Self::Unsupported(_) => CompStatus::LocalErrorUnsupportedOp,
            Self::Ah(_) => CompStatus::LocalErrorInvalidAh,
            Self::Lkey(..) => CompStatus::LocalErrorInvalidLkey,
            Self::TooLong(..) => CompStatus::LocalErrorBadLength,
            Self::Rkey(..) => CompStatus::RemoteErrorBadAddress,
            Self::PeerReset => CompStatus::RemoteErrorAbort,
            Self::Destination(..) => CompStatus::RemoteErrorBadDestQpn,
            Self::NotReady => CompStatus::RemoteErrorRnr,
            Self::ReceiveTooShort(..) => CompStatus::RemoteErrorBadLength,
            Self::BadReceive => CompStatus::RemoteErrorBadStatus,
            Self::Unresponsive => CompStatus::LocalErrorUnrespRemote,
            Self::UnknownPeer => CompStatus::RemoteErrorUnknownPeer,
            Self::Unreachable => CompStatus::LocalErrorUnreachRemote,
            Self::FeatureMismatch => CompStatus::RemoteErrorFeatureMismatch,
            Self::Injected(outcome) => outcome,
        }
    }
}
