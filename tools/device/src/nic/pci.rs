// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! PCI configuration space.

use crate::{bar::Region, config::Config};

const COMMAND: usize = 0x04;
const BUS_MASTER: u8 = 1 << 2;
const MSIX: usize = 0x40;
const MSIX_TABLE: u32 = 0x2000;
const MSIX_PENDING: u32 = 0x3000;
const EXPRESS: usize = 0x70;
/// The byte of the device control register, and the bit in it, that start a function-level reset.
const RESET_CONTROL: (usize, u8) = (EXPRESS + 0x09, 1 << 7);

pub(super) struct ConfigSpace {
    bytes: [u8; 256],
    writable: [u8; 256],
}

impl ConfigSpace {
    pub(super) fn new(config: &Config) -> Self {
        const HAS_CAPABILITIES: u32 = 1 << 20;
        const ETHERNET_CONTROLLER: u32 = 0x0200_0000;
        const BAR_64: u32 = 1 << 2;
        const PREFETCHABLE: u32 = 1 << 3;
        const MSIX_ID: u32 = 0x11;

        let mut space = Self {
            bytes: [0; 256],
            writable: [0; 256],
        };
        let mut word = |at: usize, value: u32, writable: u32| {
            space.bytes[at..at + 4].copy_from_slice(&value.to_le_bytes());
            space.writable[at..at + 4].copy_from_slice(&writable.to_le_bytes());
        };
        let (vendor, device) = config.pci_id();
        let identity = (u32::from(device) << 16) | u32::from(vendor);
        word(0x00, identity, 0);
        word(COMMAND, HAS_CAPABILITIES, 0x0546);
        word(0x08, ETHERNET_CONTROLLER, 0);
        for (bar, region) in Region::BARS
            .into_iter()
            .filter(|(_, region)| region.size(config) > 0)
        {
            let at = 0x10 + 4 * bar as usize;
            let kind = if region == Region::Descriptors {
                PREFETCHABLE
            } else {
                0
            };
            word(at, BAR_64 | kind, !(region.size(config) - 1));
            word(at + 4, 0, !0);
        }
        word(0x2c, identity, 0);
        word(0x34, MSIX as u32, 0);
        let next = if config.is_express() {
            EXPRESS as u32
        } else {
            0
        };
        word(
            MSIX,
            ((config.vectors() - 1) << 16) | (next << 8) | MSIX_ID,
            0xc000_0000,
        );
        word(MSIX + 4, MSIX_TABLE, 0);
        word(MSIX + 8, MSIX_PENDING, 0);
        if config.is_express() {
            const ENDPOINT_OF_VERSION_2: u32 = 0x0002_0010;
            const HAS_RESET: u32 = 1 << 28;
            const ROLE_BASED_ERRORS: u32 = 1 << 15;
            // 16 lanes of 16 GT/s.
            const LINK: u32 = (16 << 4) | 4;
            const SPEEDS_TO_16_GT: u32 = 0x1e;
            word(EXPRESS, ENDPOINT_OF_VERSION_2, 0);
            word(EXPRESS + 0x04, HAS_RESET | ROLE_BASED_ERRORS, 0);
            word(EXPRESS + 0x08, 0x2810, 0x78ff);
            word(EXPRESS + 0x0c, LINK, 0);
            word(EXPRESS + 0x10, LINK << 16, 0x00c3);
            word(EXPRESS + 0x2c, SPEEDS_TO_16_GT, 0);
        }
        space
    }

    pub(super) fn read(&self, offset: usize, data: &mut [u8]) {
        for (byte, value) in data.iter_mut().zip(self.bytes.iter().skip(offset)) {
            *byte = *value;
        }
    }

    pub(super) fn write(&mut self, offset: usize, data: &[u8]) {
        let bytes = self.bytes.iter_mut().zip(self.writable).skip(offset);
        for ((byte, mask), value) in bytes.zip(data) {
            *byte = *byte & !mask | value & mask;
        }
    }

    /// Whether a write asks for a function-level reset.
    pub(super) fn starts_reset(&self, offset: usize, data: &[u8]) -> bool {
        let (at, bit) = RESET_CONTROL;
        let written = at.checked_sub(offset).and_then(|index| data.get(index));
        self.bytes[EXPRESS] != 0 && written.is_some_and(|byte| byte & bit != 0)
    }

    pub(super) fn is_bus_master(&self) -> bool {
        self.bytes[COMMAND] & BUS_MASTER != 0
    }
}
