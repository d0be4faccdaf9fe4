// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A NIC's PCI configuration space. Most constants are named as in Linux's `pci_regs.h`.

use crate::{
    bar::{CONFIG_SPACE_SIZE, Region},
    config::Config,
};

// The header. Each offset is that of a 32-bit word, named after the first register in the word.
const PCI_VENDOR_ID: usize = 0x00;
const PCI_COMMAND: usize = 0x04;
const PCI_CLASS_REVISION: usize = 0x08;
const PCI_BASE_ADDRESS_0: usize = 0x10;
const PCI_SUBSYSTEM_VENDOR_ID: usize = 0x2c;
const PCI_CAPABILITY_LIST: usize = 0x34;

const PCI_COMMAND_MASTER: u8 = 1 << 2;
/// The writable bits of the command register: memory space, bus master, parity error response, SERR
/// and INTx disable.
const COMMAND_WRITABLE: u32 = 0x0546;
const PCI_STATUS_CAP_LIST: u32 = 1 << 4;
const PCI_CLASS_NETWORK_ETHERNET: u32 = 0x0200;
const PCI_BASE_ADDRESS_MEM_TYPE_64: u32 = 1 << 2;
const PCI_BASE_ADDRESS_MEM_PREFETCH: u32 = 1 << 3;

// The MSI-X capability.
const MSIX_CAP: usize = 0x40;
const PCI_CAP_ID_MSIX: u32 = 0x11;
const PCI_MSIX_TABLE: usize = 4;
const PCI_MSIX_PBA: usize = 8;
/// The writable bits of MSI-X's message control register: the function mask and the enable bit.
const MSIX_FLAGS_WRITABLE: u32 = 0xc000;
/// Where the table of vectors and the array of pending bits are in BAR 0. QEMU emulates both.
const MSIX_TABLE_OFFSET: u32 = 0x2000;
const MSIX_PBA_OFFSET: u32 = 0x3000;

// The PCI Express capability.
const EXPRESS_CAP: usize = 0x70;
const PCI_CAP_ID_EXP: u32 = 0x10;
const PCI_EXP_DEVCAP: usize = 0x04;
const PCI_EXP_DEVCTL: usize = 0x08;
const PCI_EXP_LNKCAP: usize = 0x0c;
const PCI_EXP_LNKCTL: usize = 0x10;
const PCI_EXP_LNKCAP2: usize = 0x2c;
/// An endpoint, with version 2 of the capability.
const EXPRESS_FLAGS: u32 = 2;
const PCI_EXP_DEVCAP_RBER: u32 = 1 << 15;
const PCI_EXP_DEVCAP_FLR: u32 = 1 << 28;
const PCI_EXP_DEVCTL_BCR_FLR: u16 = 1 << 15;
/// The device control register after power-on: relaxed ordering, no snoop, and read requests of up
/// to 512 bytes.
const DEVCTL_DEFAULT: u32 = 0x2810;
/// The writable bits of the device control register: all but extended tags, phantom functions,
/// auxiliary power and the reset bit.
const DEVCTL_WRITABLE: u32 = 0x78ff;
/// The writable bits of the link control register: ASPM control, common clock and extended synch.
const LNKCTL_WRITABLE: u32 = 0x00c3;
/// 16 lanes, and speed code 4, which is 16 GT/s.
const LINK_WIDTH_AND_SPEED: u32 = (16 << 4) | 4;
/// 2.5, 5, 8 and 16 GT/s.
const SUPPORTED_LINK_SPEEDS: u32 = 0x1e;

const READ_ONLY: u32 = 0;

/// Makes a 32-bit word of two 16-bit registers.
fn halves(low: u32, high: u32) -> u32 {
    (high << 16) | low
}

pub(super) struct ConfigSpace {
    bytes: [u8; CONFIG_SPACE_SIZE],
    /// For each byte, the bits that a guest can change.
    writable: [u8; CONFIG_SPACE_SIZE],
}

impl ConfigSpace {
    /// Returns the configuration space as it is after power-on.
    pub(super) fn new(config: &Config) -> Self {
        let mut space = Self {
            bytes: [0; CONFIG_SPACE_SIZE],
            writable: [0; CONFIG_SPACE_SIZE],
        };
        let ids = halves(config.pci_vendor_id().into(), config.pci_device_id().into());
        // The arguments of `define` are a word's offset, its initial value and its writable bits.
        space.define(PCI_VENDOR_ID, ids, READ_ONLY);
        space.define(
            PCI_COMMAND,
            halves(0, PCI_STATUS_CAP_LIST),
            COMMAND_WRITABLE,
        );
        space.define(
            PCI_CLASS_REVISION,
            halves(0, PCI_CLASS_NETWORK_ETHERNET),
            READ_ONLY,
        );
        space.define(PCI_SUBSYSTEM_VENDOR_ID, ids, READ_ONLY);
        space.define(PCI_CAPABILITY_LIST, MSIX_CAP as u32, READ_ONLY);
        space.define_bars(config);
        space.define_msix_capability(config);
        if config.is_express() {
            space.define_express_capability();
        }
        space
    }

    /// Gives the 32-bit word at `offset` its initial value, and the mask of its writable bits.
    fn define(&mut self, offset: usize, value: u32, writable: u32) {
        let word = offset..offset + size_of::<u32>();
        self.bytes[word.clone()].copy_from_slice(&value.to_le_bytes());
        self.writable[word].copy_from_slice(&writable.to_le_bytes());
    }

    fn define_bars(&mut self, config: &Config) {
        for (bar, region) in Region::BARS {
            let size = region.size(config);
            if size == 0 {
                continue;
            }
            let mut flags = PCI_BASE_ADDRESS_MEM_TYPE_64;
            if region == Region::SendQueues {
                flags |= PCI_BASE_ADDRESS_MEM_PREFETCH;
            }
            let low_word = PCI_BASE_ADDRESS_0 + bar as usize * size_of::<u32>();
            // A guest learns a BAR's size from the low address bits that it cannot set.
            self.define(low_word, flags, !(size - 1));
            self.define(low_word + size_of::<u32>(), 0, u32::MAX);
        }
    }

    fn define_msix_capability(&mut self, config: &Config) {
        let next_capability = if config.is_express() {
            EXPRESS_CAP as u32
        } else {
            0
        };
        // A capability's first byte is its ID, and its second the offset of the next one, or 0.
        let header = (next_capability << 8) | PCI_CAP_ID_MSIX;
        let last_vector = config.vectors() - 1;
        self.define(
            MSIX_CAP,
            halves(header, last_vector),
            halves(0, MSIX_FLAGS_WRITABLE),
        );
        self.define(MSIX_CAP + PCI_MSIX_TABLE, MSIX_TABLE_OFFSET, READ_ONLY);
        self.define(MSIX_CAP + PCI_MSIX_PBA, MSIX_PBA_OFFSET, READ_ONLY);
    }

    fn define_express_capability(&mut self) {
        let device_caps = PCI_EXP_DEVCAP_FLR | PCI_EXP_DEVCAP_RBER;
        // The link status register is the upper half of the link control word.
        let link_status = halves(0, LINK_WIDTH_AND_SPEED);
        self.define(
            EXPRESS_CAP,
            halves(PCI_CAP_ID_EXP, EXPRESS_FLAGS),
            READ_ONLY,
        );
        self.define(EXPRESS_CAP + PCI_EXP_DEVCAP, device_caps, READ_ONLY);
        self.define(
            EXPRESS_CAP + PCI_EXP_DEVCTL,
            DEVCTL_DEFAULT,
            DEVCTL_WRITABLE,
        );
        self.define(
            EXPRESS_CAP + PCI_EXP_LNKCAP,
            LINK_WIDTH_AND_SPEED,
            READ_ONLY,
        );
        self.define(EXPRESS_CAP + PCI_EXP_LNKCTL, link_status, LNKCTL_WRITABLE);
        self.define(
            EXPRESS_CAP + PCI_EXP_LNKCAP2,
            SUPPORTED_LINK_SPEEDS,
            READ_ONLY,
        );
    }

    pub(super) fn read(&self, offset: usize, data: &mut [u8]) {
        for (byte, value) in data.iter_mut().zip(self.bytes.iter().skip(offset)) {
            *byte = *value;
        }
    }

    pub(super) fn write(&mut self, offset: usize, data: &[u8]) {
        let bytes = self.bytes.iter_mut().zip(self.writable).skip(offset);
        for ((byte, writable), value) in bytes.zip(data) {
            *byte = (*byte & !writable) | (value & writable);
        }
    }

    /// Returns whether a write of `data` at `offset` starts a function-level reset.
    pub(super) fn is_function_level_reset(&self, offset: usize, data: &[u8]) -> bool {
        // The reset bit is in the second byte of the device control register.
        const BYTE: usize = EXPRESS_CAP + PCI_EXP_DEVCTL + 1;
        const BIT: u8 = PCI_EXP_DEVCTL_BCR_FLR.to_le_bytes()[1];
        let is_express = self.bytes[EXPRESS_CAP] != 0;
        let written = BYTE.checked_sub(offset).and_then(|index| data.get(index));
        is_express && written.is_some_and(|byte| byte & BIT != 0)
    }

    pub(super) fn is_bus_master(&self) -> bool {
        self.bytes[PCI_COMMAND] & PCI_COMMAND_MASTER != 0
    }
}
