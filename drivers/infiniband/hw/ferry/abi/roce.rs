// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Ferry's RoCE device: what it adds to the registers, the admin queue and the page lists that it
//! shares with EFA.
//!
//! The device's specification is `Documentation/reference/roce-device.rst` in Ferry's source.

pub mod admin;
pub mod event;
pub mod io;
pub mod queue;
pub mod stats;
pub mod user;
pub mod wqe;

/// Red Hat's PCI vendor ID, under which QEMU sets a range of device IDs aside for experiments.
pub const VENDOR_ID: u16 = 0x1af4;
/// The PCI device ID, which is the first of QEMU's experimental range, 0x10f0 to 0x10ff.
pub const DEVICE_ID: u16 = 0x10f0;

/// The version of the interface that this module describes.
///
/// The device, the driver and the libibverbs provider `libferry` must all be built for the same
/// version. The device reports its version in [`admin::RoceAttrDesc`], the driver in
/// [`HostInfo`](crate::admin::HostInfo), and `libferry` in [`user::AllocUcontextCmd`].
pub const VERSION: u8 = 2;

/// The number of bytes that each user access region (UAR) has in the doorbell BAR. A UAR belongs to
/// one process, or to all kernel clients, and its first 32 bits are the doorbell of all their QPs.
pub const UAR_SIZE: u32 = 64 << 10;
/// The offset in a UAR of the device's clock, which must be read as one 64-bit word.
pub const CLOCK_OFFSET: usize = 8;
/// The frequency of the device's clock, which counts nanoseconds.
pub const CLOCK_KHZ: u64 = 1_000_000;
/// The number of the GSI QP, which takes management datagrams.
pub const GSI_QPN: u32 = 1;
/// The destination QP number of a datagram to a multicast group.
pub const MULTICAST_QPN: u32 = 0xff_ffff;
/// The size of the longest message, in bytes.
pub const MAX_MSG_SIZE: u32 = 1 << 30;

/// The fields of an lkey or an rkey.
pub mod key {
    use crate::Field;

    /// The bits that software may change with each fast registration of an MR or bind of a memory
    /// window (MW), as `ib_inc_rkey()` does.
    pub const VARIANT: Field = Field::new(7, 0);
    /// The bits that identify the MR or the MW.
    pub const INDEX: Field = Field::new(30, 8);
    /// The key belongs to an MW.
    pub const IS_MW: u32 = 1 << 31;

    /// Returns `key` with its [`VARIANT`] replaced by the lowest bits of `variant`.
    #[inline]
    pub const fn with_variant(key: u32, variant: u32) -> u32 {
        (key & !VARIANT.mask()) | (variant & VARIANT.mask())
    }
}

/// The access flags of MRs, MWs and QPs, which extend [EFA's](crate::admin::access).
pub mod access {
    pub use crate::admin::access::{LOCAL_WRITE, REMOTE_READ, REMOTE_WRITE};

    /// Peers may run atomic operations.
    pub const REMOTE_ATOMIC: u8 = 1 << 3;
    /// MWs may be bound to the MR.
    pub const MW_BIND: u8 = 1 << 4;
    /// Peers may flush their RDMA writes to global visibility.
    pub const FLUSH_GLOBAL: u8 = 1 << 5;
    /// Peers may flush their RDMA writes to persistence.
    pub const FLUSH_PERSISTENT: u8 = 1 << 6;
    /// The MR starts without pages, and the device raises a page fault when it needs one.
    pub const ON_DEMAND: u8 = 1 << 7;
    /// All the flags that an MW or a QP can have.
    pub const REMOTE: u8 =
        REMOTE_READ | REMOTE_WRITE | REMOTE_ATOMIC | FLUSH_GLOBAL | FLUSH_PERSISTENT;
}
