// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The mistakes that a guest can make on either device, in the words that the trace uses.

use crate::memory::DmaFault;
use ferry_abi::{
    admin::{Key, QpState, Status},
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
    #[error(
        "the guest's driver is not built for version {} of the RoCE device's interface: \
         rebuild ferry.ko from this release of Ferry",
        ferry_abi::roce::VERSION
    )]
    DriverVersion,
}

impl Refusal {
    pub(crate) fn status(self) -> Status {
        match self {
            Self::Opcode(_) => Status::BadOpcode,
            Self::Checksum | Self::Phase | Self::Reserved => Status::MalformedRequest,
            Self::Unsupported(_) | Self::DriverVersion => Status::UnsupportedOpcode,
            Self::Exhausted(_) => Status::ResourceAllocationFailure,
            Self::Busy(_) => Status::ResourceBusy,
            Self::Missing(..) | Self::Value(..) | Self::Illegal(_) | Self::Transition(..) => {
                Status::IllegalParameter
            }
            Self::Dma(_) | Self::Injected => Status::UnknownError,
        }
    }
}

/// Refuses `value` for the field `name` unless it is `allowed`.
pub(crate) fn check(
    name: &'static str,
    value: impl Into<u64>,
    allowed: bool,
) -> Result<(), Refusal> {
    if allowed {
        Ok(())
    } else {
        Err(Refusal::Value(name, value.into()))
    }
}

/// Refuses a command unless its reserved fields are `clear`.
pub(crate) fn check_reserved(clear: bool) -> Result<(), Refusal> {
    if clear {
        Ok(())
    } else {
        Err(Refusal::Reserved)
    }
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
    Range {
        start: u64,
        size: u64,
        address: u64,
        length: u64,
    },
    #[error("holds no registration")]
    Empty,
    #[error("was not made for fast registration")]
    NotFast,
    #[error("cannot be registered: {0}")]
    Pages(Refusal),
    #[error("is bound to another QP")]
    ForeignQp,
    #[error("has no page at {address:#x}, and the driver can get none")]
    Absent {
        key: Key,
        address: u64,
        length: u32,
        write: bool,
    },
}

impl KeyError {
    /// The error for a key that does not have the permissions `missing`.
    pub(crate) fn lacks(missing: u8) -> Self {
        Self::Access(match missing {
            access::LOCAL_WRITE => "local writes",
            access::REMOTE_WRITE => "remote writes",
            access::REMOTE_READ => "remote reads",
            access::REMOTE_ATOMIC => "atomic operations",
            _ if missing & access::MW_BIND != 0 => "windows",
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
        address
            .checked_sub(start)
            .filter(inside)
            .ok_or(Self::Range {
                start,
                size,
                address,
                length,
            })
    }
}
