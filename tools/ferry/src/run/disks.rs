// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The guests' read-only disks: the images of their modules, and of their root if that is one.

use ferry_protocol::wire::{MODULES_VARIABLE, ROOT_VARIABLE};
use ferry_setup::{GuestRoot, boot::BootKernel};
use std::path::PathBuf;

/// They are the functions of this PCI slot, so the guest names them in their order.
const SLOT: &str = "01";

pub(super) struct Disks {
    pub(super) images: Vec<PathBuf>,
    /// How many of the first images hold modules. The root's comes after those.
    modules: usize,
}

fn device_name(index: usize) -> String {
    format!("vd{}", char::from(b'a' + index as u8))
}

impl Disks {
    pub(super) fn new(kernel: &BootKernel, root: &GuestRoot) -> Self {
        let mut images = kernel.module_images();
        let modules = images.len();
        if let GuestRoot::Image(image) = root {
            images.push(image.clone());
        }
        Self { images, modules }
    }

    /// The words of the kernel's command line that tell init which disk is which.
    pub(super) fn kernel_arguments(&self) -> String {
        let modules = Vec::from_iter((0..self.modules).map(device_name));
        let mut words = format!("{MODULES_VARIABLE}={}", modules.join(","));
        if self.images.len() > self.modules {
            words += &format!(" {ROOT_VARIABLE}={}", device_name(self.modules));
        }
        words
    }

    /// QEMU's options for the disk at `index`, whose image QEMU opens as `path`.
    pub(super) fn options(index: usize, path: &str) -> [(&'static str, String); 2] {
        let name = device_name(index);
        // An image never changes, and may lie on a file system that has no locks.
        let file = format!("driver=file,node-name={name},filename={path},read-only=on,locking=off");
        let place = format!("addr={SLOT}.{index},multifunction=on");
        [
            ("-blockdev", file),
            (
                "-device",
                format!("virtio-blk-pci,drive={name},num-queues=1,{place}"),
            ),
        ]
    }
}
