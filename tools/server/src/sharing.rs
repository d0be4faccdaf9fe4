// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Notices a QEMU whose RAM the device cannot see.

use ferry_device::NicName;
use std::{fs::File, os::unix::fs::FileExt};

/// By the time that a driver runs, firmware and kernel have written to this much of low memory.
const LOW_MEMORY: usize = 640 << 10;

/// What is known of one QEMU.
#[derive(Default)]
pub(super) struct Sharing {
    is_known: bool,
    /// The file that has the guest's address 0, and where.
    low_memory: Option<(File, u64)>,
}

fn complain(name: NicName) {
    print_notice!(
        "the device cannot reach the RAM of guest{}: its QEMU needs -machine memory-backend=ram \
         -object memory-backend-memfd,id=ram,size=SIZE,share=on",
        name.guest
    );
}

impl Sharing {
    /// QEMU has mapped address 0, which is RAM. Plain memory comes without a file.
    pub(super) fn note_ram(
        &mut self,
        file: Option<&File>,
        offset: u64,
        name: impl Fn() -> NicName,
    ) {
        match file {
            _ if self.is_known || self.low_memory.is_some() => {}
            Some(file) => self.low_memory = file.try_clone().ok().map(|file| (file, offset)),
            None => self.conclude(false, name),
        }
    }

    /// A driver has written a register. A file that QEMU has mapped privately is still empty.
    pub(super) fn note_driver(&mut self, name: impl Fn() -> NicName) {
        if let Some((file, offset)) = self.low_memory.take() {
            let mut bytes = vec![0; LOW_MEMORY];
            let is_read = file.read_exact_at(&mut bytes, offset).is_ok();
            self.conclude(!is_read || bytes.iter().any(|&byte| byte != 0), name);
        }
    }

    fn conclude(&mut self, is_shared: bool, name: impl Fn() -> NicName) {
        self.is_known = true;
        // One line for a guest, however many NICs it has.
        if !is_shared && name().unit.unwrap_or(0) == 0 {
            complain(name());
        }
    }
}
