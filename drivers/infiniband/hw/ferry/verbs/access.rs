// SPDX-License-Identifier: GPL-2.0

//! Translates the access flags of MRs and QPs into the bits that admin commands and WQEs use.
//!
//! EFA has only the bits for local write, remote write and remote read, and numbers them as the
//! RoCE device does.

use ferry_abi::roce::access;
use kernel::prelude::*;
use rdma::{
    Access,
    AccessFlags, //
};

/// Each flag that a device can be told of, with the device's bit for it.
const DEVICE_BITS: [(Access, u8); 7] = [
    (Access::LocalWrite, access::LOCAL_WRITE),
    (Access::RemoteWrite, access::REMOTE_WRITE),
    (Access::RemoteRead, access::REMOTE_READ),
    (Access::RemoteAtomic, access::REMOTE_ATOMIC),
    (Access::MwBind, access::MW_BIND),
    (Access::FlushGlobal, access::FLUSH_GLOBAL),
    (Access::FlushPersistent, access::FLUSH_PERSISTENT),
];

/// Returns the device's bits for `flags`, and ignores the flags that have no bit.
pub(crate) fn known_access_bits(flags: AccessFlags) -> u8 {
    let mut bits = 0;
    for (flag, bit) in DEVICE_BITS {
        if flags.contains(flag) {
            bits |= bit;
        }
    }
    bits
}

/// Returns the device's bits for `flags`.
///
/// This fails with `EOPNOTSUPP` if a flag has no bit, or its bit is not in `supported_bits`.
pub(crate) fn access_bits(flags: AccessFlags, supported_bits: u8) -> Result<u8> {
    let mut supported_flags = AccessFlags::empty();
    for (flag, bit) in DEVICE_BITS {
        if supported_bits & bit != 0 {
            supported_flags |= flag;
        }
    }
    if !flags.is_within(supported_flags) {
        return Err(EOPNOTSUPP);
    }
    Ok(known_access_bits(flags))
}
