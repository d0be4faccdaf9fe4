// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The parts of a NIC that a guest can reach, and their sizes.

use crate::config::{Config, Model, PAGE_SIZE};
use ferry_abi::{regs, roce};

/// A part of a NIC that a guest can read and write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Region {
    /// Configuration space.
    Config,
    /// Registers and the MSI-X table.
    Registers,
    /// Send descriptors.
    Descriptors,
    /// Doorbells.
    Doorbells,
}

pub(crate) const DOORBELL_BAR: u16 = 4;

/// The bytes of an EFA's doorbell BAR that one UAR has for its QPs, and for its CQs.
pub(crate) fn doorbell_strides(config: &Config) -> [u32; 2] {
    [config.max_qp * 8, config.max_cq * 4].map(|bytes| bytes.next_multiple_of(PAGE_SIZE))
}

impl Region {
    /// The regions that are BARs, with their numbers.
    pub const BARS: [(u32, Self); 3] = [
        (regs::REG_BAR, Self::Registers),
        (regs::MEM_BAR, Self::Descriptors),
        (DOORBELL_BAR as u32, Self::Doorbells),
    ];

    /// The region's size in bytes; 0 if the device does not have it.
    pub fn size(self, config: &Config) -> u32 {
        let for_each_uar = |bytes: u32| (bytes * config.max_uar).next_power_of_two();
        match (self, config.model) {
            (Self::Config, _) => 256,
            (Self::Registers, _) => 16 << 10,
            (Self::Descriptors, Model::Efa) => 128 << 20,
            (Self::Descriptors, Model::Roce) => 0,
            (Self::Doorbells, Model::Efa) => for_each_uar(doorbell_strides(config).iter().sum()),
            (Self::Doorbells, Model::Roce) => for_each_uar(roce::UAR_SIZE),
        }
    }

    /// How many of the region's first bytes can be [shared](crate::Network::share_bar).
    pub fn shareable(self, config: &Config) -> u32 {
        match (config.model, self) {
            (Model::Efa, Self::Descriptors) => self.size(config),
            (Model::Efa, Self::Doorbells) => doorbell_strides(config)[0] * config.max_uar,
            _ => 0,
        }
    }
}
