// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! PCI identity, and the registers in BAR 0 as byte offsets with their fields.
//!
//! The layouts follow `drivers/infiniband/hw/efa/efa_regs_defs.h`.

use crate::Field;

/// Amazon's PCI vendor ID.
pub const VENDOR_ID: u16 = 0x1d0f;
/// The PCI device IDs of the EFA generations, oldest first.
pub const DEVICE_IDS: [u16; 5] = [0xefa0, 0xefa1, 0xefa2, 0xefa3, 0xefa4];
/// The BAR of the registers.
pub const REGISTER_BAR: u32 = 0;
/// The BAR that send descriptors are written to.
pub const DESCRIPTOR_BAR: u32 = 2;

/// The admin interface's version: major in the second byte, minor in the first.
pub const VERSION: usize = 0x00;
/// The controller's version, in the three low bytes.
pub const CONTROLLER_VERSION: usize = 0x04;

/// Timeouts and the DMA width.
pub const CAPS: usize = 0x08;
/// How long a reset may take, in [`CAPS_TIME_UNIT_MS`].
pub const CAPS_RESET_TIMEOUT: Field = Field::new(5, 1);
/// The number of address bits that the device drives.
pub const CAPS_DMA_WIDTH: Field = Field::new(15, 8);
/// How long an admin command may take, in [`CAPS_TIME_UNIT_MS`]; 0 leaves it to the driver.
pub const CAPS_ADMIN_TIMEOUT: Field = Field::new(19, 16);
/// The unit of the timeouts in [`CAPS`].
pub const CAPS_TIME_UNIT_MS: u32 = 100;

/// The admin submission queue's address. Like all addresses it takes two registers, low half first.
pub const AQ_BASE: usize = 0x10;
/// The admin submission queue's shape.
pub const AQ_CAPS: usize = 0x18;
/// The admin completion queue's address.
pub const ACQ_BASE: usize = 0x20;
/// The admin completion queue's shape.
pub const ACQ_CAPS: usize = 0x28;
/// The number of admin commands submitted so far.
pub const AQ_DOORBELL: usize = 0x2c;
/// The asynchronous event queue's shape.
pub const AENQ_CAPS: usize = 0x34;
/// The asynchronous event queue's address.
pub const AENQ_BASE: usize = 0x38;
/// The number of asynchronous events consumed so far, in all 32 bits.
pub const AENQ_DOORBELL: usize = 0x40;

/// A queue's number of entries, in any of the three shape registers.
pub const QUEUE_DEPTH: Field = Field::new(15, 0);
/// The entry size in [`AQ_CAPS`].
pub const AQ_ENTRY_SIZE: Field = Field::new(31, 16);
/// The entry size in [`ACQ_CAPS`] and [`AENQ_CAPS`].
pub const QUEUE_ENTRY_SIZE: Field = Field::new(23, 16);
/// The MSI-X vector in [`ACQ_CAPS`] and [`AENQ_CAPS`].
pub const QUEUE_VECTOR: Field = Field::new(31, 24);

/// Bit 0 masks the interrupt of admin completions and asynchronous events.
pub const INTERRUPT_MASK: usize = 0x4c;

/// Device control.
pub const CONTROL: usize = 0x54;
/// Holds the device in reset.
pub const CONTROL_RESET: u32 = 1 << 0;
/// A [`ResetReason`].
pub const CONTROL_RESET_REASON: Field = Field::new(31, 28);

/// Device status.
pub const STATUS: usize = 0x58;
/// The device takes commands.
pub const STATUS_READY: u32 = 1 << 0;
/// Follows [`CONTROL_RESET`].
pub const STATUS_RESETTING: u32 = 1 << 3;
/// The device has failed, and does nothing until it is reset.
pub const STATUS_FATAL: u32 = 1 << 5;

/// Asks the device to write a register's value to memory as a [`ReadResponse`].
pub const READ_REQUEST: usize = 0x5c;
/// A number that the response repeats.
pub const READ_REQUEST_ID: Field = Field::new(15, 0);
/// The register to read.
pub const READ_REQUEST_OFFSET: Field = Field::new(31, 16);
/// The address of the [`ReadResponse`].
pub const READ_RESPONSE_BASE: usize = 0x60;

/// Arms an event queue.
pub const EQ_DOORBELL: usize = 0x68;
/// The event queue's number.
pub const EQ_DOORBELL_NUMBER: Field = Field::new(15, 0);
/// Asks for an interrupt.
pub const EQ_DOORBELL_ARM: u32 = 1 << 31;

/// The size of the register file.
pub const SIZE: usize = 0x6c;

codes! {
    /// Why the driver resets the device.
    ResetReason(u8) {
        Normal = 0,
        KeepAliveTimeout = 1,
        AdminTimeout = 2,
        InitError = 3,
        InvalidState = 4,
        Os = 5,
        Shutdown = 6,
        User = 7,
        Generic = 8,
    }
}

layout! {
    /// The answer to a [`READ_REQUEST`].
    ReadResponse[8] {
        /// Written last.
        id: u16,
        offset: u16,
        value: u32,
    }
}
