// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! EFA's PCI ids, and the 32-bit registers that both EFA and Ferry's RoCE device have in BAR 0.
//!
//! Except for `SIZE`, a constant of type `usize` is the byte offset of a register. Its fields
//! follow it, except that those of the queues' `_CAPS` registers are listed together. A DMA address
//! takes two registers, with the low half first. AQ is the admin queue, ACQ the admin completion
//! queue, and AENQ the asynchronous event notification queue.
//!
//! C header: [`efa_regs_defs.h`](srctree/drivers/infiniband/hw/efa/efa_regs_defs.h)

use crate::Field;

/// Amazon's PCI vendor ID.
pub const VENDOR_ID: u16 = 0x1d0f;
/// The PCI device IDs of the generations of EFA, oldest first.
pub const DEVICE_IDS: [u16; 5] = [0xefa0, 0xefa1, 0xefa2, 0xefa3, 0xefa4];
/// The BAR that holds the registers.
pub const REG_BAR: u32 = 0;
/// The BAR of device memory that holds EFA's send queues.
pub const MEM_BAR: u32 = 2;

/// The version of the admin interface, with the major number in bits 15:8 and the minor in 7:0.
pub const VERSION: usize = 0x00;
/// The version of the controller, in bits 23:0.
pub const CONTROLLER_VERSION: usize = 0x04;

/// The device's timeouts and its DMA address width.
pub const CAPS: usize = 0x08;
/// How long a reset may take, in units of [`CAPS_TIME_UNIT_MS`].
pub const CAPS_RESET_TIMEOUT: Field = Field::new(5, 1);
/// The number of bits in a DMA address.
pub const CAPS_DMA_ADDR_WIDTH: Field = Field::new(15, 8);
/// The timeout of an admin command, in units of [`CAPS_TIME_UNIT_MS`]. 0 leaves it to the driver.
pub const CAPS_ADMIN_CMD_TO: Field = Field::new(19, 16);
/// The unit of the timeouts in [`CAPS`], in milliseconds.
pub const CAPS_TIME_UNIT_MS: u32 = 100;

/// The DMA address of the AQ.
pub const AQ_BASE: usize = 0x10;
/// The AQ's [`QUEUE_DEPTH`] and [`AQ_ENTRY_SIZE`].
pub const AQ_CAPS: usize = 0x18;
/// The DMA address of the ACQ.
pub const ACQ_BASE: usize = 0x20;
/// The ACQ's [`QUEUE_DEPTH`], [`QUEUE_ENTRY_SIZE`] and [`QUEUE_MSIX_VECTOR`].
pub const ACQ_CAPS: usize = 0x28;
/// The AQ's producer doorbell: the number of commands submitted so far, modulo 2^16.
pub const AQ_PROD_DB: usize = 0x2c;
/// The AENQ's [`QUEUE_DEPTH`], [`QUEUE_ENTRY_SIZE`] and [`QUEUE_MSIX_VECTOR`].
pub const AENQ_CAPS: usize = 0x34;
/// The DMA address of the AENQ.
pub const AENQ_BASE: usize = 0x38;
/// The AENQ's consumer doorbell: the number of events consumed so far, in all 32 bits.
pub const AENQ_CONS_DB: usize = 0x40;

/// The number of entries, in [`AQ_CAPS`], [`ACQ_CAPS`] and [`AENQ_CAPS`].
pub const QUEUE_DEPTH: Field = Field::new(15, 0);
/// The size of an entry, in [`AQ_CAPS`].
pub const AQ_ENTRY_SIZE: Field = Field::new(31, 16);
/// The size of an entry, in [`ACQ_CAPS`] and [`AENQ_CAPS`].
pub const QUEUE_ENTRY_SIZE: Field = Field::new(23, 16);
/// The MSI-X vector, in [`ACQ_CAPS`] and [`AENQ_CAPS`].
pub const QUEUE_MSIX_VECTOR: Field = Field::new(31, 24);

/// Bit 0 masks the interrupt of the ACQ and the AENQ.
pub const INTR_MASK: usize = 0x4c;

/// Device control.
pub const DEV_CTL: usize = 0x54;
/// Holds the device in reset.
pub const DEV_CTL_DEV_RESET: u32 = 1 << 0;
/// A [`ResetReason`].
pub const DEV_CTL_RESET_REASON: Field = Field::new(31, 28);

/// Device status.
pub const DEV_STS: usize = 0x58;
/// The device accepts commands.
pub const DEV_STS_READY: u32 = 1 << 0;
/// The device has seen [`DEV_CTL_DEV_RESET`] set, and has not yet seen it cleared.
pub const DEV_STS_RESET_IN_PROGRESS: u32 = 1 << 3;
/// The device has failed, and does nothing until it is reset.
pub const DEV_STS_FATAL_ERROR: u32 = 1 << 5;

/// Writing this register reads another one, without an MMIO read: the device writes the value to
/// system RAM, as an [`MmioReadResp`].
pub const MMIO_REG_READ: usize = 0x5c;
/// A number that the response repeats.
pub const MMIO_REG_READ_REQ_ID: Field = Field::new(15, 0);
/// The offset of the register to read.
pub const MMIO_REG_READ_REG_OFF: Field = Field::new(31, 16);
/// The DMA address of the [`MmioReadResp`].
pub const MMIO_RESP: usize = 0x60;

/// The doorbell of all event queues (EQs), on which armed CQs report new completions.
pub const EQ_DB: usize = 0x68;
/// The number of the EQ.
pub const EQ_DB_EQN: Field = Field::new(15, 0);
/// Asks for an interrupt at the EQ's next event.
pub const EQ_DB_ARM: u32 = 1 << 31;

/// The number of bytes that the registers take up.
pub const SIZE: usize = 0x6c;

codes! {
    /// The driver's reason for resetting the device: `enum efa_regs_reset_reason_types`.
    ResetReason(u8) {
        Normal = 0,
        KeepAliveTimeout = 1,
        AdminTimeout = 2,
        InitError = 3,
        DriverInvalidState = 4,
        OsTrigger = 5,
        Shutdown = 6,
        UserTrigger = 7,
        Generic = 8,
    }
}

// The number in brackets is the structure's size in bytes.
layout! {
    /// The answer to a write of [`MMIO_REG_READ`]: `struct efa_admin_mmio_req_read_less_resp`.
    MmioReadResp[8] {
        /// The device writes this last, so the driver can poll it.
        req_id: u16,
        reg_off: u16,
        reg_val: u32,
    }
}
