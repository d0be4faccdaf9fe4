// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The entries of the admin queue (AQ) and the admin completion queue (ACQ), in each version of
//! the admin interface.
//!
//! C header: [`efa_admin_defs.h`](srctree/drivers/infiniband/hw/efa/efa_admin_defs.h)

use super::{Command, Opcode};
use crate::ring::Phased;
use core::{mem::size_of, ops::Range};
use zerocopy::{FromZeros, IntoBytes};

/// The bits of [`AqEntry::command_id`] and [`AcqEntry::command_id`] that hold the id.
pub const COMMAND_ID_MASK: u16 = 0xfff;
/// The size of an AQ entry in the version that has the largest ones.
pub const MAX_AQ_ENTRY_SIZE: usize = 128;

/// The size of the largest command.
const PAYLOAD_SIZE: usize = 60;
/// The size of the largest reply, in 64-bit words.
const REPLY_WORDS: usize = 7;

// The bytes of an AQ entry's header: `struct efa_admin_aq_common_desc` and its `_v2`.
const COMMAND_ID_BYTES: Range<usize> = 0..2;
const OPCODE_BYTE: usize = 2;
const FLAGS_BYTE: usize = 3;
const CHECKSUM_BYTES: Range<usize> = 4..6;

/// A version of the admin interface, which determines the format of AQ and ACQ entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum AdminApiVersion {
    /// AQ entries have 64 bytes, and nothing has a checksum.
    V1 = 1,
    /// ACQ entries have a checksum.
    V2 = 2,
    /// AQ entries have a checksum too, and 128 bytes: `struct efa_admin_aq_entry_v2`.
    V3 = 3,
}

impl AdminApiVersion {
    /// Returns the version to use with a device whose [`VERSION`](crate::regs::VERSION) register
    /// holds `version`, or `None` if the device is too old. A device that is newer than version 3
    /// is used as version 3.
    pub fn from_register(version: u32) -> Option<Self> {
        match version {
            0 => None,
            1 => Some(Self::V1),
            2 => Some(Self::V2),
            _ => Some(Self::V3),
        }
    }

    /// Returns the size of an AQ entry in bytes.
    pub fn aq_entry_size(self) -> usize {
        match self {
            Self::V1 | Self::V2 => 64,
            Self::V3 => MAX_AQ_ENTRY_SIZE,
        }
    }

    /// Returns the bytes of an AQ entry that hold the command, which follows the header.
    fn payload_bytes(self) -> Range<usize> {
        // These are the sizes of `struct efa_admin_aq_common_desc` and of its `_v2`.
        let header_size = match self {
            Self::V1 | Self::V2 => 4,
            Self::V3 => 12,
        };
        header_size..header_size + PAYLOAD_SIZE
    }
}

/// The CRC of each possible byte, for [`checksum`].
const CRC_TABLE: [u16; 256] = {
    /// The polynomial 0x8005 with its bits reversed.
    const POLYNOMIAL: u16 = 0xa001;

    // A constant cannot be computed with `for` loops.
    let mut table = [0; 256];
    let mut byte = 0;
    while byte < table.len() {
        let mut crc = byte as u16;
        let mut bit = 0;
        while bit < u8::BITS {
            let carries = crc & 1 != 0;
            crc >>= 1;
            if carries {
                crc ^= POLYNOMIAL;
            }
            bit += 1;
        }
        table[byte] = crc;
        byte += 1;
    }
    table
};

/// Computes the checksum of an AQ or ACQ entry: a reflected CRC-16 with the polynomial 0x8005,
/// which starts from all ones and is inverted at the end.
pub fn checksum(bytes: &[u8]) -> u16 {
    let mut crc = u16::MAX;
    for &byte in bytes {
        crc = (crc >> 8) ^ CRC_TABLE[usize::from(crc as u8 ^ byte)];
    }
    !crc
}

/// The reason why an AQ entry is malformed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BadEntry {
    /// The checksum does not match.
    Checksum,
    /// A reserved bit of the header, or a byte after the command, is not zero.
    Reserved,
}

/// The contents of an AQ entry, independent of the [`AdminApiVersion`] that lays them out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AqEntry {
    /// The driver's id for the command, which the [`AcqEntry`] repeats.
    pub command_id: u16,
    /// An [`Opcode`].
    pub opcode: u8,
    /// [`AqEntry::PHASE`], [`AqEntry::CTRL_DATA`] and [`AqEntry::CTRL_DATA_INDIRECT`].
    pub flags: u8,
    /// A [`Command`], padded with zeros.
    pub payload: [u8; PAYLOAD_SIZE],
}

impl AqEntry {
    /// The [phase bit](crate::ring::Cursor).
    pub const PHASE: u8 = 1 << 0;
    /// The command's [control buffer](super::CtrlBuffInfo) is valid.
    pub const CTRL_DATA: u8 = 1 << 1;
    /// The control buffer is the first chunk of an indirect [page list](crate::page_list).
    pub const CTRL_DATA_INDIRECT: u8 = 1 << 2;

    /// The `flags` of a command that has no control buffer.
    pub const NO_FLAGS: u8 = 0;

    /// Creates the entry for `command`. The admin queue sets the id and the phase when it submits
    /// the entry.
    pub fn new<C: Command>(command: &C, flags: u8) -> Self {
        const { assert!(size_of::<C>() <= PAYLOAD_SIZE) };
        let mut payload = [0; PAYLOAD_SIZE];
        payload[..size_of::<C>()].copy_from_slice(command.as_bytes());
        Self {
            command_id: 0,
            opcode: C::OPCODE as u8,
            flags,
            payload,
        }
    }

    /// Reads the payload as a command of type `C`. Fails if the padding after the command is not
    /// zero.
    pub fn command<C: Command>(&self) -> Result<C, BadEntry> {
        match C::read_from_prefix(&self.payload) {
            Ok((command, padding)) if padding.iter().all(|&byte| byte == 0) => Ok(command),
            _ => Err(BadEntry::Reserved),
        }
    }

    /// Returns the opcode, if it is a known one.
    pub fn opcode(&self) -> Option<Opcode> {
        Opcode::from_raw(self.opcode)
    }

    /// Lays the entry out for `version`. Only the first [`AdminApiVersion::aq_entry_size`] bytes of
    /// the result belong in the queue.
    pub fn encode(&self, version: AdminApiVersion) -> [u8; MAX_AQ_ENTRY_SIZE] {
        let mut bytes = [0; MAX_AQ_ENTRY_SIZE];
        bytes[COMMAND_ID_BYTES].copy_from_slice(&self.command_id.to_le_bytes());
        bytes[OPCODE_BYTE] = self.opcode;
        bytes[FLAGS_BYTE] = self.flags;
        bytes[version.payload_bytes()].copy_from_slice(&self.payload);
        if version == AdminApiVersion::V3 {
            let crc = checksum(&bytes);
            bytes[CHECKSUM_BYTES].copy_from_slice(&crc.to_le_bytes());
        }
        bytes
    }

    /// Parses the `bytes` of an entry, padded with zeros, and checks that they are well formed.
    ///
    /// The entry is returned even if it is malformed, because the device needs its id to answer.
    pub fn decode(
        bytes: &[u8; MAX_AQ_ENTRY_SIZE],
        version: AdminApiVersion,
    ) -> (Self, Result<(), BadEntry>) {
        let mut command_id = [0; size_of::<u16>()];
        command_id.copy_from_slice(&bytes[COMMAND_ID_BYTES]);
        let mut payload = [0; PAYLOAD_SIZE];
        payload.copy_from_slice(&bytes[version.payload_bytes()]);
        let entry = Self {
            command_id: u16::from_le_bytes(command_id) & COMMAND_ID_MASK,
            opcode: bytes[OPCODE_BYTE],
            flags: bytes[FLAGS_BYTE] & (Self::PHASE | Self::CTRL_DATA | Self::CTRL_DATA_INDIRECT),
            payload,
        };

        // Parsing drops every reserved bit, so only a well-formed entry encodes to the same bytes.
        let validity = if entry.encode(version) == *bytes {
            Ok(())
        } else if version == AdminApiVersion::V3 && !has_valid_checksum(bytes) {
            Err(BadEntry::Checksum)
        } else {
            Err(BadEntry::Reserved)
        };
        (entry, validity)
    }
}

/// Checks the checksum of an AQ entry, which is computed with its own field set to zero.
fn has_valid_checksum(bytes: &[u8; MAX_AQ_ENTRY_SIZE]) -> bool {
    let mut without_checksum = *bytes;
    without_checksum[CHECKSUM_BYTES].fill(0);
    checksum(&without_checksum).to_le_bytes() == bytes[CHECKSUM_BYTES]
}

// The number in brackets is the structure's size in bytes.
layout! {
    /// The device's answer to an admin command: `struct efa_admin_acq_entry`.
    AcqEntry[64] {
        command_id: u16,
        /// A [`Status`](super::Status).
        status: u8,
        /// Bit 0 is the [phase bit](crate::ring::Cursor).
        phase: u8,
        checksum: u16,
        reserved: u16,
        /// The command's [reply](Command::Reply), padded with zeros.
        payload: [u64; REPLY_WORDS],
    }
}

impl Phased for AcqEntry {
    const PHASE_BYTE: usize = core::mem::offset_of!(Self, phase);
}

impl AcqEntry {
    /// Returns the value that the `checksum` field should have in `version`. In a version without
    /// checksums any value is right.
    pub fn expected_checksum(&self, version: AdminApiVersion) -> u16 {
        if version == AdminApiVersion::V1 {
            return self.checksum;
        }
        let without_checksum = Self {
            checksum: 0,
            ..*self
        };
        checksum(without_checksum.as_bytes())
    }

    /// Reads the payload as the reply to a command of type `C`.
    pub fn reply<C: Command>(&self) -> C::Reply {
        const { assert!(size_of::<C::Reply>() <= size_of::<[u64; REPLY_WORDS]>()) };
        let bytes = &self.payload.as_bytes()[..size_of::<C::Reply>()];
        let mut reply = C::Reply::new_zeroed();
        reply.as_mut_bytes().copy_from_slice(bytes);
        reply
    }
}
