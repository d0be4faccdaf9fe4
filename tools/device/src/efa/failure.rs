// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The ways in which a WR can fail on an EFA. Each has a text for the log of `--trace`, and a CQE
//! status, which programs see as `vendor_err`.

use crate::{error::KeyError, memory::DmaFault};
use ferry_abi::{
    admin::{AhId, Key, QpState, Qpn},
    io::CompStatus,
};

/// Why a WR fails.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("the QP is in the error state")]
    Flushed,
    #[error("its AH was destroyed")]
    AhDestroyed,
    #[error("the WQE is malformed: {0}")]
    Malformed(&'static str),
    #[error("the QP is in state {0:?}, not ready to send")]
    BadState(QpState),
    #[error(transparent)]
    Dma(#[from] DmaFault),
    #[error("the QP does not support {0}")]
    Unsupported(&'static str),
    #[error("AH {0:?} does not exist in the QP's PD")]
    BadAh(AhId),
    #[error("lkey {0:?} {1}")]
    BadLkey(Key, KeyError),
    #[error("{length} bytes are more than the {limit} that fit")]
    TooLong { length: u64, limit: u32 },
    #[error("rkey {0:?} {1}")]
    BadRkey(Key, KeyError),
    #[error("the peer's device was reset")]
    PeerReset,
    /// Holds the destination QP's number, and what is wrong with that QP.
    #[error("the peer's QP {0:?} {1}")]
    BadDestQp(Qpn, &'static str),
    #[error("the peer has no receive posted")]
    ReceiverNotReady,
    #[error("{length} bytes are more than the {limit} of the peer's receive")]
    ReceiveTooShort { length: u64, limit: u32 },
    #[error("the peer's receive is faulty")]
    BadReceive,
    #[error("the peer stopped answering")]
    Unresponsive,
    #[error("the peer has no AH that points back, in the PD of its QP")]
    UnknownPeer,
    #[error("the peer never answered")]
    Unreachable,
    /// An unsolicited write is an RDMA write with immediate data that consumes no receive WR.
    #[error("only one of the two QPs has unsolicited writes")]
    FeatureMismatch,
    #[error("a fault was injected")]
    Injected(CompStatus),
}

impl Failure {
    /// Returns the status in the WR's CQE.
    pub(super) fn status(self) -> CompStatus {
        match self {
            Self::Flushed | Self::AhDestroyed => CompStatus::Flushed,
            Self::Malformed(_) | Self::BadState(_) | Self::Dma(_) => {
                CompStatus::LocalErrorQpInternalError
            }
            Self::Unsupported(_) => CompStatus::LocalErrorUnsupportedOp,
            Self::BadAh(_) => CompStatus::LocalErrorInvalidAh,
            Self::BadLkey(..) => CompStatus::LocalErrorInvalidLkey,
            Self::TooLong { .. } => CompStatus::LocalErrorBadLength,
            Self::BadRkey(..) => CompStatus::RemoteErrorBadAddress,
            Self::PeerReset => CompStatus::RemoteErrorAbort,
            Self::BadDestQp(..) => CompStatus::RemoteErrorBadDestQpn,
            Self::ReceiverNotReady => CompStatus::RemoteErrorRnr,
            Self::ReceiveTooShort { .. } => CompStatus::RemoteErrorBadLength,
            Self::BadReceive => CompStatus::RemoteErrorBadStatus,
            Self::Unresponsive => CompStatus::LocalErrorUnrespRemote,
            Self::UnknownPeer => CompStatus::RemoteErrorUnknownPeer,
            Self::Unreachable => CompStatus::LocalErrorUnreachRemote,
            Self::FeatureMismatch => CompStatus::RemoteErrorFeatureMismatch,
            Self::Injected(status) => status,
        }
    }
}
