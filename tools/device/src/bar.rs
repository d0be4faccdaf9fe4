// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A NIC's PCI regions, which are its configuration space and its BARs, and their sizes.
//!
//! A *UAR* (user access region) is one process's part of the doorbell BAR.

use crate::config::{Config, Model, PAGE_SIZE};
use ferry_abi::{regs, roce};

/// The number of the BAR with the doorbells. Drivers learn the number from an admin command.
pub(crate) const DOORBELL_BAR: u16 = 4;
/// The size of one of an EFA's doorbells.
pub(crate) const DOORBELL_SIZE: u32 = 4;
pub(crate) const CONFIG_SPACE_SIZE: usize = 256;
const REGISTER_BAR_SIZE: u32 = 16 << 10; // 16 KiB
const SEND_QUEUE_BAR_SIZE: u32 = 128 << 20; // 128 MiB

/// A part of a NIC that a guest can read and write. This is a region in VFIO's sense, not an MR.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Region {
    /// PCI configuration space.
    Config,
    /// The BAR with the registers and the MSI-X table.
    Registers,
    /// The BAR with the rings of send WQEs. Only an EFA has it.
    SendQueues,
    /// The BAR with the doorbells. Each process maps only its own UAR.
    Doorbells,
}

/// Returns how many bytes of an EFA's doorbell BAR each UAR has for its QPs. Each QP has a send
/// doorbell and a receive doorbell.
pub(crate) fn qp_doorbell_stride(config: &Config) -> u32 {
    (config.max_qp * 2 * DOORBELL_SIZE).next_multiple_of(PAGE_SIZE)
}

/// Returns how many bytes of an EFA's doorbell BAR each UAR has for its CQs.
pub(crate) fn cq_doorbell_stride(config: &Config) -> u32 {
    (config.max_cq * DOORBELL_SIZE).next_multiple_of(PAGE_SIZE)
}

impl Region {
    /// The regions that are BARs, each with its BAR number.
    pub const BARS: [(u32, Self); 3] = [
        (regs::REG_BAR, Self::Registers),
        (regs::MEM_BAR, Self::SendQueues),
        (DOORBELL_BAR as u32, Self::Doorbells),
    ];

    /// Returns the region's size in bytes, or 0 if the device does not have the region.
    pub fn size(self, config: &Config) -> u32 {
        match (self, config.model) {
            (Self::Config, _) => CONFIG_SPACE_SIZE as u32,
            (Self::Registers, _) => REGISTER_BAR_SIZE,
            (Self::SendQueues, Model::Efa) => SEND_QUEUE_BAR_SIZE,
            (Self::SendQueues, Model::Roce) => 0,
            (Self::Doorbells, model) => {
                let uar_size = match model {
                    Model::Efa => qp_doorbell_stride(config) + cq_doorbell_stride(config),
                    Model::Roce => roce::UAR_SIZE,
                };
                (uar_size * config.max_uar).next_power_of_two()
            }
        }
    }

    /// Returns how many bytes at the start of the region can be plain shared memory, whose writes
    /// do not trap. See [`Network::share_bar`](crate::Network::share_bar).
    pub fn shareable_size(self, config: &Config) -> u32 {
        match (config.model, self) {
            (Model::Efa, Self::SendQueues) => self.size(config),
            (Model::Efa, Self::Doorbells) => qp_doorbell_stride(config) * config.max_uar,
            _ => 0,
        }
    }
}
