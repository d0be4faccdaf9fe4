// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The errors that a guest can cause on either emulated NIC, the EFA or the RoCE device: in an
//! admin command, or with an lkey or an rkey. Each error's text is what the log of `--trace` shows.

use crate::memory::{DmaDirection, DmaFault};
use ferry_abi::{
    admin::{Key, QpState, Status},
    roce::access,
};

/// Why an admin command fails.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum AdminError {
    #[error("there is no opcode {0}")]
    BadOpcode(u8),
    #[error("the command's checksum is wrong")]
    BadChecksum,
    #[error("the command's phase is wrong")]
    BadPhase,
    #[error("a reserved bit is set")]
    ReservedBitSet,
    #[error("the device does not support {0}")]
    Unsupported(&'static str),
    /// Holds the kind of object, and its number.
    #[error("{0} {1:#x} does not exist")]
    NotFound(&'static str, u32),
    #[error("no {0} is left")]
    Exhausted(&'static str),
    #[error("the {0} is still in use")]
    Busy(&'static str),
    /// Holds the name of a field, and its value.
    #[error("{0} cannot be {1}")]
    BadValue(&'static str, u64),
    #[error("{0}")]
    Illegal(&'static str),
    #[error("a QP cannot go from {0:?} to {1:?}")]
    BadTransition(QpState, QpState),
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

impl AdminError {
    /// Returns the status that the driver finds in the command's completion.
    pub(crate) fn status(self) -> Status {
        match self {
            Self::BadOpcode(_) => Status::BadOpcode,
            Self::BadChecksum | Self::BadPhase | Self::ReservedBitSet => Status::MalformedRequest,
            Self::Unsupported(_) | Self::DriverVersion => Status::UnsupportedOpcode,
            Self::Exhausted(_) => Status::ResourceAllocationFailure,
            Self::Busy(_) => Status::ResourceBusy,
            Self::NotFound(..)
            | Self::BadValue(..)
            | Self::Illegal(_)
            | Self::BadTransition(..) => Status::IllegalParameter,
            Self::Dma(_) | Self::Injected => Status::UnknownError,
        }
    }
}

/// Fails, if `is_valid` is false, with an error that names a command's `field` and its `value`.
pub(crate) fn check_value(
    field: &'static str,
    value: impl Into<u64>,
    is_valid: bool,
) -> Result<(), AdminError> {
    if is_valid {
        Ok(())
    } else {
        Err(AdminError::BadValue(field, value.into()))
    }
}

/// Fails unless a command's reserved fields `are_zero`.
pub(crate) fn check_reserved(are_zero: bool) -> Result<(), AdminError> {
    if are_zero {
        Ok(())
    } else {
        Err(AdminError::ReservedBitSet)
    }
}

/// Why an lkey or an rkey does not give access. Each text follows the key, as in "rkey 0x100
/// belongs to another PD".
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum KeyError {
    #[error("names no memory region")]
    Unknown,
    /// Some bits of a key are an index in the NIC's table. Holds the key that the MR or MW at that
    /// index has instead.
    #[error("is stale: the key with its index is {0:?}")]
    Stale(Key),
    #[error("belongs to another PD")]
    WrongPd,
    #[error("does not allow {0}")]
    Access(&'static str),
    /// The key covers `size` bytes from `start`, and the access is to `length` bytes at `address`.
    #[error("covers {start:#x}+{size:#x}, not {address:#x}+{length:#x}")]
    OutOfRange {
        start: u64,
        size: u64,
        address: u64,
        length: u64,
    },
    /// The key is that of a fast-registration MR that is invalid, or of an MW that is not bound.
    #[error("holds no registration")]
    NotRegistered,
    #[error("was not made for fast registration")]
    NotFastReg,
    /// A WR that registers an MR or binds an MW has a bad parameter.
    #[error("cannot be registered: {0}")]
    BadRegistration(AdminError),
    #[error("is bound to another QP")]
    WrongQp,
    /// An on-demand MR has no page for `address`. `length` is what remains of the SGE from there.
    #[error("has no page at {address:#x}, and the driver can get none")]
    PageNotPresent {
        key: Key,
        address: u64,
        length: u32,
        direction: DmaDirection,
    },
}

impl KeyError {
    /// Returns the error for a key that lacks the access flags `missing`.
    pub(crate) fn missing_access(missing: u8) -> Self {
        Self::Access(match missing {
            access::LOCAL_WRITE => "local writes",
            access::REMOTE_WRITE => "remote writes",
            access::REMOTE_READ => "remote reads",
            access::REMOTE_ATOMIC => "atomic operations",
            _ if missing & access::MW_BIND != 0 => "binding an MW",
            _ => "that kind of flush",
        })
    }

    /// Checks that the `length` bytes at `address` lie within the `size` bytes at `start`, and
    /// returns their offset from `start`.
    pub(crate) fn check_range(
        start: u64,
        size: u64,
        address: u64,
        length: u64,
    ) -> Result<u64, Self> {
        let error = Self::OutOfRange {
            start,
            size,
            address,
            length,
        };
        let offset = address.checked_sub(start).ok_or(error)?;
        let end = offset.checked_add(length).ok_or(error)?;
        if end > size {
            return Err(error);
        }
        Ok(offset)
    }
}
