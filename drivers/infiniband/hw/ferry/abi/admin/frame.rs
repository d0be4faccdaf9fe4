// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The entries of the admin queues, in each version of the interface.
//!
//! The layouts follow `drivers/infiniband/hw/efa/efa_admin_defs.h`.

use super::{Command, Opcode};
use crate::ring::Phased;
use zerocopy::IntoBytes;

/// The bits of a command's id.
pub const ID_MASK: u16 = 0xfff;
/// The size of the largest submission entry.
pub const MAX_ENTRY_SIZE: usize = 128;

const PAYLOAD_SIZE: usize = 60;
const CHECKSUM_AT: usize = 4;

/// A version of the admin interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Format {
    /// 64-byte entries.
    V1 = 1,
    /// Adds a checksum to completions.
    V2 = 2,
    /// Adds 128-byte commands with a checksum.
    V3 = 3,
}

impl Format {
    /// The format of a device whose version register reads `version`.
    pub fn from_version(version: u32) -> Option<Self> {
        match version {
            0 => None,
            1 => Some(Self::V1),
            2 => Some(Self::V2),
            _ => Some(Self::V3),
        }
    }

    /// The size of a submission entry.
    pub fn entry_size(self) -> usize {
        match self {
            Self::V1 | Self::V2 => 64,
            Self::V3 => MAX_ENTRY_SIZE,
        }
    }

    fn payload_at(self) -> usize {
        match self {
            Self::V1 | Self::V2 => 4,
            Self::V3 => 12,
        }
    }
}

/// CRC-16 with the polynomial 0x8005, reflected, starting from and ending with all ones.
pub fn checksum(bytes: &[u8]) -> u16 {
    const TABLE: [u16; 256] = {
        let mut table = [0; 256];
        let mut byte = 0;
        while byte < 256 {
            let (mut crc, mut bit) = (byte as u16, 0);
            while bit < 8 {
                crc = (crc >> 1) ^ ((crc & 1) * 0xa001);
                bit += 1;
            }
            table[byte] = crc;
            byte += 1;
        }
        table
    };

    !bytes.iter().fold(u16::MAX, |crc, &byte| {
        (crc >> 8) ^ TABLE[usize::from(crc as u8 ^ byte)]
    })
}

/// What is wrong with a submission entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BadEntry {
    /// Its checksum does not match.
    Checksum,
    /// A reserved bit of the header, or a byte after the payload, is set.
    Reserved,
}

/// A command, apart from its framing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Submission {
    /// Repeated by the completion.
    pub id: u16,
    /// An [`Opcode`].
    pub opcode: u8,
    /// The phase and the flags below.
    pub flags: u8,
    /// A [`Command`], then zeros.
    pub payload: [u8; PAYLOAD_SIZE],
}

impl Submission {
    /// The phase of the queue's lap.
    pub const PHASE: u8 = 1 << 0;
    /// The command's [`Buffer`](super::Buffer) is in use.
    pub const BUFFER: u8 = 1 << 1;
    /// That buffer is the first chunk of an indirect [list](crate::page_list).
    pub const INDIRECT: u8 = 1 << 2;

    /// Wraps `command`. The id and the phase are left for the queue to set.
    pub fn new<C: Command>(command: &C, flags: u8) -> Self {
        const { assert!(core::mem::size_of::<C>() <= PAYLOAD_SIZE) };
        let mut payload = [0; PAYLOAD_SIZE];
        payload[..core::mem::size_of::<C>()].copy_from_slice(command.as_bytes());
        Self {
            id: 0,
            opcode: C::OPCODE as u8,
            flags,
            payload,
        }
    }

    /// The payload as a `C`, unless bytes after it are set.
    pub fn command<C: Command>(&self) -> Result<C, BadEntry> {
        match C::read_from_prefix(&self.payload) {
            Ok((command, rest)) if rest.iter().all(|&byte| byte == 0) => Ok(command),
            _ => Err(BadEntry::Reserved),
        }
    }

    /// The opcode, if it is a known one.
    pub fn opcode(&self) -> Option<Opcode> {
        Opcode::from_raw(self.opcode)
    }

    /// Frames the command. The entry is the first [`Format::entry_size`] bytes.
    pub fn encode(&self, format: Format) -> [u8; MAX_ENTRY_SIZE] {
        let mut entry = [0; MAX_ENTRY_SIZE];
        entry[..2].copy_from_slice(&self.id.to_le_bytes());
        entry[2] = self.opcode;
        entry[3] = self.flags;
        entry[format.payload_at()..][..PAYLOAD_SIZE].copy_from_slice(&self.payload);
        if format == Format::V3 {
            let sum = checksum(&entry);
            entry[CHECKSUM_AT..][..2].copy_from_slice(&sum.to_le_bytes());
        }
        entry
    }

    /// Reads an entry that is padded with zeros, and says whether it is well formed.
    pub fn decode(entry: &[u8; MAX_ENTRY_SIZE], format: Format) -> (Self, Result<(), BadEntry>) {
        let mut this = Self {
            id: u16::from_le_bytes([entry[0], entry[1]]) & ID_MASK,
            opcode: entry[2],
            flags: entry[3] & (Self::PHASE | Self::BUFFER | Self::INDIRECT),
            payload: [0; PAYLOAD_SIZE],
        };
        this.payload
            .copy_from_slice(&entry[format.payload_at()..][..PAYLOAD_SIZE]);

        let mut unsummed = *entry;
        unsummed[CHECKSUM_AT..][..2].fill(0);
        let verdict = if this.encode(format) == *entry {
            Ok(())
        } else if format == Format::V3
            && checksum(&unsummed).to_le_bytes() != entry[CHECKSUM_AT..][..2]
        {
            Err(BadEntry::Checksum)
        } else {
            Err(BadEntry::Reserved)
        };
        (this, verdict)
    }
}

layout! {
    /// An entry of the admin completion queue.
    Completion[64] {
        id: u16,
        /// A [`Status`](super::Status).
        status: u8,
        phase: u8,
        checksum: u16,
        reserved: u16,
        /// The command's reply, then zeros.
        payload: [u64; 7],
    }
}

impl Phased for Completion {
    const PHASE_BYTE: usize = 3;
}

impl Completion {
    /// The checksum that the entry should carry in `format`.
    pub fn expected_checksum(&self, format: Format) -> u16 {
        match format {
            Format::V1 => self.checksum,
            _ => checksum(
                Self {
                    checksum: 0,
                    ..*self
                }
                .as_bytes(),
            ),
        }
    }

    /// The payload as the reply to a `C`.
    pub fn reply<C: Command>(&self) -> C::Reply {
        let mut reply = <C::Reply as zerocopy::FromZeros>::new_zeroed();
        let size = const {
            assert!(core::mem::size_of::<C::Reply>() <= core::mem::size_of::<[u64; 7]>());
            core::mem::size_of::<C::Reply>()
        };
        reply
            .as_mut_bytes()
            .copy_from_slice(&self.payload.as_bytes()[..size]);
        reply
    }
}
