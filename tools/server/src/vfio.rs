// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Presents one emulated NIC to QEMU as a PCI device, over the vfio-user protocol.

mod backend;
mod hang_up;
mod vectors;

pub(super) use hang_up::hang_up;
pub(super) use vectors::Vectors;

use super::engine::Engine;
use anyhow::{Context, Result};
use backend::Backend;
use ferry_device::{Config, Region};
use rustix::fs::{MemfdFlags, memfd_create};
use std::{fs::File, os::fd::AsRawFd, path::Path, sync::Arc, thread};
use vfio_bindings::bindings::vfio::*;
use vfio_user::{IrqInfo, Server, ServerRegion, SparseArea};
use vm_memory::{FileOffset, MmapRegion};

/// Returns the NIC's [`Region`] for VFIO's region `index`. A BAR's index is its number.
fn region_of(index: u32) -> Option<Region> {
    if index == VFIO_PCI_CONFIG_REGION_INDEX {
        return Some(Region::Config);
    }
    let (_, region) = Region::BARS.into_iter().find(|&(bar, _)| bar == index)?;
    Some(region)
}

/// Describes the NIC's interrupts to QEMU. The NIC has only MSI-X.
fn describe_irqs(config: &Config) -> Vec<IrqInfo> {
    let describe = |index| IrqInfo {
        index,
        flags: VFIO_IRQ_INFO_EVENTFD,
        count: if index == VFIO_PCI_MSIX_IRQ_INDEX {
            config.vectors()
        } else {
            0
        },
    };
    (0..VFIO_PCI_NUM_IRQS).map(describe).collect()
}

/// Describes VFIO's region `index` to QEMU, as one whose accesses all trap.
fn describe_region(index: u32, config: &Config) -> ServerRegion {
    let size = region_of(index).map_or(0, |region| region.size(config));
    let flags = if size > 0 {
        VFIO_REGION_INFO_FLAG_READ | VFIO_REGION_INFO_FLAG_WRITE
    } else {
        0
    };
    ServerRegion {
        region_info: vfio_region_info {
            argsz: size_of::<vfio_region_info>() as u32,
            flags,
            index,
            size: size.into(),
            ..Default::default()
        },
        sparse_areas: Vec::new(),
        mmap_fd: None,
    }
}

/// Turns the first `size` bytes of a BAR into memory that QEMU maps, so that accesses do not trap.
/// The result is the server's own mapping, and keeps the file descriptor in `bar` open.
fn share_with_qemu(bar: &mut ServerRegion, size: u64) -> Result<Arc<MmapRegion>> {
    let file = File::from(memfd_create("ferry-bar", MemfdFlags::CLOEXEC)?);
    file.set_len(size)?;
    bar.region_info.flags |= VFIO_REGION_INFO_FLAG_MMAP;
    bar.sparse_areas.push(SparseArea {
        area: vfio_region_sparse_mmap_area { offset: 0, size },
    });
    bar.mmap_fd = Some(file.as_raw_fd());
    let memory = MmapRegion::from_file(FileOffset::new(file, 0), size as usize)?;
    Ok(Arc::new(memory))
}

/// Listens at `socket`, and starts the thread that serves NIC `nic` to one QEMU after another.
/// `engine` runs the emulated NICs, and `vectors` are this NIC's MSI-X vectors.
pub(super) fn serve(
    socket: &Path,
    config: &Config,
    engine: Arc<Engine>,
    nic: usize,
    vectors: Vectors,
) -> Result<()> {
    let mut regions: Vec<ServerRegion> = (0..VFIO_PCI_NUM_REGIONS)
        .map(|index| describe_region(index, config))
        .collect();
    for (bar, region) in Region::BARS {
        // A shared BAR is plain memory, whose writes do not trap. The BAR of the send queues is
        // always shared, because the device reads a WQE only after its doorbell. The doorbells are
        // shared only if the device polls them. A BAR that cannot be shared, such as the RoCE
        // device's doorbells, has a `size` of 0 here.
        let is_shared = region == Region::SendQueues || engine.polls_doorbells();
        let size = region.shareable_size(config);
        if is_shared && size > 0 {
            let memory = share_with_qemu(&mut regions[bar as usize], size.into())?;
            engine.network.share_bar(nic, region, memory);
        }
    }
    let is_resettable = true;
    let server = Server::new(socket, is_resettable, describe_irqs(config), regions)
        .with_context(|| format!("cannot listen at {}", socket.display()))?;
    let name = engine.network.name(nic);
    let mut backend = Backend::new(engine, nic, vectors);
    thread::spawn(move || {
        loop {
            // Any error other than a failed `accept` is a broken connection, which is normal for a
            // QEMU that is killed.
            if let Err(error @ vfio_user::Error::SocketAccept(_)) = server.run(&mut backend) {
                print_notice!("{name} has no device any more: {error}");
                return;
            }
            backend.unplug();
        }
    });
    Ok(())
}
