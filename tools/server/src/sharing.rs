// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Warns of a QEMU whose RAM the device server cannot reach.
//!
//! The server does DMA by mapping the file that backs the guest's RAM. A user who starts QEMU by
//! hand may give it RAM without a file, or a file without `share=on`. The driver would then only
//! time out, so the server looks for both mistakes.

use ferry_device::NicName;
use std::{fs::File, os::unix::fs::FileExt};

/// By the time that a driver runs, the firmware and the kernel have written somewhere in the first
/// 640 KiB of RAM. So only that much has to be read to see whether their writes reach the file.
const LOW_MEMORY_SIZE: usize = 640 << 10;

/// How far the check of one QEMU has got.
#[derive(Default)]
enum State {
    #[default]
    AwaitingRam,
    /// The guest's address 0 is at `offset` in `file`.
    AwaitingDriver {
        file: File,
        offset: u64,
    },
    Done,
}

/// The check of the QEMU that is connected to one NIC.
pub(super) struct RamSharingCheck {
    nic: NicName,
    state: State,
}

impl RamSharingCheck {
    pub(super) fn new(nic: NicName) -> Self {
        Self {
            nic,
            state: State::default(),
        }
    }

    /// Starts the check again, for the next QEMU.
    pub(super) fn restart(&mut self) {
        self.state = State::default();
    }

    /// Handles QEMU's DMA mapping of address 0, which is RAM at `offset` in `file`.
    pub(super) fn on_ram_mapped(&mut self, file: Option<&File>, offset: u64) {
        if !matches!(self.state, State::AwaitingRam) {
            return;
        }
        let Some(file) = file else {
            self.state = State::Done;
            self.warn();
            return;
        };
        if let Ok(file) = file.try_clone() {
            self.state = State::AwaitingDriver { file, offset };
        }
    }

    /// Handles a write to a register, which shows that a driver is running. If the RAM's file is
    /// still all zeros, QEMU has mapped the file privately.
    pub(super) fn on_register_write(&mut self) {
        let State::AwaitingDriver { file, offset } = &self.state else {
            return;
        };
        let mut low_memory = vec![0; LOW_MEMORY_SIZE];
        let read = file.read_exact_at(&mut low_memory, *offset);
        self.state = State::Done;
        if read.is_ok() && low_memory.iter().all(|&byte| byte == 0) {
            self.warn();
        }
    }

    fn warn(&self) {
        // Only a guest's first NIC warns, so that each guest gets one line.
        if self.nic.unit.unwrap_or(0) == 0 {
            print_notice!(
                "the device cannot reach the RAM of guest{}: its QEMU needs -machine memory-backend=ram \
                 -object memory-backend-memfd,id=ram,size=SIZE,share=on",
                self.nic.guest
            );
        }
    }
}
