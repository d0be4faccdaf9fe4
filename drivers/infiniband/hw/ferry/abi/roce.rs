// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The RoCE device: what it adds to the registers, admin queue and page lists that it shares with
//! EFA. `Documentation/reference/roce-device.rst` is its specification.

pub mod admin;
pub mod event;
pub mod io;
pub mod queue;
pub mod stats;
pub mod user;

/// Red Hat's PCI vendor ID, in which QEMU sets a range aside for experiments.
pub const VENDOR_ID: u16 = 0x1af4;
/// The PCI device ID.
pub const DEVICE_ID: u16 = 0x10f0;
/// The interface's major version. A driver refuses any other; additions raise the minor one.
pub const MAJOR_VERSION: u8 = 1;
/// The newest minor version.
pub const MINOR_VERSION: u8 = MASKS_VERSION;
/// The minor version that adds [`admin::SetOptions`] and [`admin::SetMtu`].
pub const OPTIONS_VERSION: u8 = 1;
/// The minor version that adds [`admin::SetSource`], [`stats`] and the clock.
pub const SOURCES_VERSION: u8 = 2;
/// The minor version that adds masked atomic operations and [`admin::ModerateCq`].
pub const MASKS_VERSION: u8 = 3;
/// The bytes of the doorbell BAR that each UAR has. Its doorbell is their first word.
pub const UAR_SIZE: u32 = 64 << 10;
/// Where in a UAR the clock is, which is read as 8 bytes.
pub const CLOCK_OFFSET: usize = 8;
/// The clock's ticks in a millisecond.
pub const CLOCK_KHZ: u64 = 1_000_000;
/// The number of the QP that takes management datagrams.
pub const GSI_QPN: u32 = 1;
/// The QP number in a datagram to a multicast group.
pub const MULTICAST_QPN: u32 = 0xff_ffff;
/// The longest message, in bytes.
pub const MAX_MESSAGE: u32 = 1 << 30;

/// The parts of a key.
pub mod key {
    use crate::Field;

    /// Tells a region's registrations, or a window's bindings, apart. Software may choose it.
    pub const VARIANT: Field = Field::new(7, 0);
    /// Names the region or the window.
    pub const INDEX: Field = Field::new(30, 8);
    /// The key is a window's.
    pub const WINDOW: u32 = 1 << 31;
}

/// The bits of permissions, beside [EFA's](crate::admin::access).
pub mod access {
    pub use crate::admin::access::{LOCAL_WRITE, REMOTE_READ, REMOTE_WRITE};

    /// Peers may run atomic operations.
    pub const REMOTE_ATOMIC: u8 = 1 << 3;
    /// Windows may be bound to the region.
    pub const BIND: u8 = 1 << 4;
    /// Peers may flush their writes to global visibility.
    pub const FLUSH_GLOBAL: u8 = 1 << 5;
    /// Peers may flush their writes to persistence.
    pub const FLUSH_PERSISTENT: u8 = 1 << 6;
    /// The region starts with no pages, and the device asks for them.
    pub const ON_DEMAND: u8 = 1 << 7;
    /// What a window or a QP can allow.
    pub const REMOTE: u8 =
        REMOTE_READ | REMOTE_WRITE | REMOTE_ATOMIC | FLUSH_GLOBAL | FLUSH_PERSISTENT;
}
