// SPDX-License-Identifier: GPL-2.0

//! Every mistake that a guest can make, in the words that the trace uses.

use crate::memory::DmaFault;
use ferry_abi::{
    admin::{AhId, Key, QpState, Qpn, Status},
    io::Outcome,
    roce::access,
};

/// Why an admin command fails.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("there is no opcode {0}")]
    Opcode(u8),
    #[error("the command's checksum is wrong")]
    Checksum,
    #[error("the command's phase is wrong")]
    Phase,
    #[error("a reserved bit is set")]
    Reserved,
    #[error("the device does not support {0}")]
    Unsupported(&'static str),
    #[error("{0} {1:#x} does not exist")]
    Missing(&'static str, u32),
    #[error("no {0} is left")]
    Exhausted(&'static str),
    #[error("the {0} is still in use")]
    Busy(&'static str),
    #[error("{0} cannot be {1}")]
    Value(&'static str, u64),
    #[error("{0}")]
    Illegal(&'static str),
    #[error("a QP cannot go from {0:?} to {1:?}")]
    Transition(QpState, QpState),
    #[error(transparent)]
    Dma(#[from] DmaFault),
    #[error("a fault was injected")]
    Injected,
}

impl Refusal {
    pub(crate) fn status(self) -> Status {
        match self {
            Self::Opcode(_) => Status::BadOpcode,
            Self::Checksum | Self::Phase | Self::Reserved => Status::Malformed,
            Self::Unsupported(_) => Status::Unsupported,
            Self::Exhausted(_) => Status::NoResources,
            Self::Busy(_) => Status::Busy,
            Self::Missing(..) | Self::Value(..) | Self::Illegal(_) | Self::Transition(..) => {
                Status::IllegalParameter
            }
            Self::Dma(_) | Self::Injected => Status::Unknown,
        }
    }
}

/// Refuses `value` for the field `name` unless it is `allowed`.
pub(crate) fn check(
    name: &'static str,
    value: impl Into<u64>,
    allowed: bool,
) -> Result<(), Refusal> {
    if allowed { Ok(()) } else { Err(Refusal::Value(name, value.into())) }
}

/// Refuses a command unless its reserved fields are `clear`.
pub(crate) fn check_reserved(clear: bool) -> Result<(), Refusal> {
    if clear { Ok(()) } else { Err(Refusal::Reserved) }
}

/// Why a key does not give access.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum KeyError {
    #[error("names no memory region")]
    Unknown,
    #[error("is stale: its region is now {0:?}")]
    Stale(Key),
    #[error("belongs to another PD")]
    ForeignPd,
    #[error("does not allow {0}")]
    Access(&'static str),
    #[error("covers {start:#x}+{size:#x}, not {address:#x}+{length:#x}")]
    Range { start: u64, size: u64, address: u64, length: u64 },
    #[error("holds no registration")]
    Empty,
    #[error("was not made for fast registration")]
    NotFast,
    #[error("cannot be registered: {0}")]
    Pages(Refusal),
    #[error("is bound to another QP")]
    ForeignQp,
    #[error("has no page at {address:#x}, and the driver can get none")]
    Absent { key: Key, address: u64, length: u32, write: bool },
}

impl KeyError {
    /// The error for a key that does not have the permissions `missing`.
    pub(crate) fn lacks(missing: u8) -> Self {
        Self::Access(match missing {
            access::LOCAL_WRITE => "local writes",
            access::REMOTE_WRITE => "remote writes",
            access::REMOTE_READ => "remote reads",
            access::REMOTE_ATOMIC => "atomic operations",
            _ if missing & access::BIND != 0 => "windows",
            _ => "that kind of flush",
        })
    }

    /// How far a range starts into one of `size` bytes at `start`, if it lies within that.
    pub(crate) fn check_range(
        start: u64,
        size: u64,
        address: u64,
        length: u64,
    ) -> Result<u64, Self> {
        let inside = |skip: &u64| skip.checked_add(length).is_some_and(|end| end <= size);
        address.checked_sub(start).filter(inside).ok_or(Self::Range {
            start,
            size,
            address,
            length,
        })
    }
}

/// Why a work request fails.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error("the QP is in the error state")]
    Flushed,
    #[error("its AH was destroyed")]
    AhDestroyed,
    #[error("the descriptor is malformed: {0}")]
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
    Injected(Outcome),
}

impl Failure {
    pub(crate) fn outcome(self) -> Outcome {
        match self {
            Self::Flushed | Self::AhDestroyed => Outcome::Flushed,
            Self::Malformed(_) | Self::State(_) | Self::Dma(_) => Outcome::Internal,
            Self::Unsupported(_) => Outcome::Unsupported,
            Self::Ah(_) => Outcome::BadAh,
            Self::Lkey(..) => Outcome::BadLkey,
            Self::TooLong(..) => Outcome::TooLong,
            Self::Rkey(..) => Outcome::BadRkey,
            Self::PeerReset => Outcome::RemoteReset,
            Self::Destination(..) => Outcome::BadDestination,
            Self::NotReady => Outcome::ReceiverNotReady,
            Self::ReceiveTooShort(..) => Outcome::ReceiveTooShort,
            Self::BadReceive => Outcome::BadResponse,
            Self::Unresponsive => Outcome::Unresponsive,
            Self::UnknownPeer => Outcome::UnknownPeer,
            Self::Unreachable => Outcome::Unreachable,
            Self::FeatureMismatch => Outcome::FeatureMismatch,
            Self::Injected(outcome) => outcome,
        }
    }
}
