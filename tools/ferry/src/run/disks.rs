// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The guests' read-only disks: the images of the kernel's modules, and of the root file system
//! unless that is a directory.

use crate::qemu_options::QemuOptions;
use ferry_protocol::wire::{MODULES_VARIABLE, ROOT_VARIABLE};
use ferry_setup::{GuestRoot, boot::BootKernel};
use std::path::PathBuf;

/// The disks are the functions of this PCI slot, so the guest names them `vda`, `vdb`... in order.
const PCI_SLOT: &str = "01";

/// The disks that every guest of a run has.
pub(super) struct Disks {
    /// The images of the modules, and then the image of the root file system if there is one.
    pub(super) images: Vec<PathBuf>,
    module_image_count: usize,
}

/// Returns the name that the guest gives the disk at `index`.
fn device_name(index: usize) -> String {
    format!("vd{}", char::from(b'a' + index as u8))
}

impl Disks {
    pub(super) fn new(kernel: &BootKernel, root: &GuestRoot) -> Self {
        let mut images = kernel.module_images();
        let module_image_count = images.len();
        if let GuestRoot::Image(image) = root {
            images.push(image.clone());
        }
        Self {
            images,
            module_image_count,
        }
    }

    /// Returns the kernel parameters that tell init which disk holds what.
    /// `tools/guest/src/mounts.rs` reads them.
    pub(super) fn kernel_arguments(&self) -> Vec<String> {
        let module_disks: Vec<String> = (0..self.module_image_count).map(device_name).collect();
        let mut arguments = vec![format!("{MODULES_VARIABLE}={}", module_disks.join(","))];
        if self.images.len() > self.module_image_count {
            let root_disk = device_name(self.module_image_count);
            arguments.push(format!("{ROOT_VARIABLE}={root_disk}"));
        }
        arguments
    }
}

/// Adds QEMU's options for the disk at `index`, whose image QEMU opens as `path`.
pub(super) fn add_disk(options: &mut QemuOptions, index: usize, path: &str) {
    let name = device_name(index);
    // An image never changes, and may lie on a file system that has no locks.
    options.add(
        "-blockdev",
        format!("driver=file,node-name={name},filename={path},read-only=on,locking=off"),
    );
    options.add(
        "-device",
        format!(
            "virtio-blk-pci,drive={name},num-queues=1,addr={PCI_SLOT}.{index},multifunction=on"
        ),
    );
}
