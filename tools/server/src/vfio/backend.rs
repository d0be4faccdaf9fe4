// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Passes QEMU's vfio-user requests to one emulated NIC: MMIO, DMA mappings, resets and the setup
//! of interrupts.

use super::{region_of, vectors::Vectors};
use crate::{backlog::WriteBacklog, engine::Engine, sharing::RamSharingCheck};
use ferry_device::{Protection, Region};
use std::{collections::HashMap, fs::File, io, os::unix::fs::MetadataExt, sync::Arc};
use vfio_bindings::bindings::vfio::{VFIO_IRQ_SET_ACTION_TRIGGER, VFIO_PCI_MSIX_IRQ_INDEX};
use vfio_user::{DmaMapFlags, DmaUnmapFlags, ServerBackend};
use vm_memory::{FileOffset, MmapRegion};

pub(super) struct Backend {
    /// Holds the emulated NICs, and decides which thread does their work.
    engine: Arc<Engine>,
    nic: usize,
    vectors: Vectors,
    /// The files with the guest's RAM, by device and inode number. Each is mapped whole and once,
    /// since behind an IOMMU QEMU passes the same file for every page.
    ram_files: HashMap<(u64, u64), Arc<MmapRegion>>,
    /// Notices when MMIO writes queue up in the socket.
    backlog: WriteBacklog,
    /// Warns if QEMU does not share the guest's RAM with this process.
    sharing_check: RamSharingCheck,
}

impl Backend {
    pub(super) fn new(engine: Arc<Engine>, nic: usize, vectors: Vectors) -> Self {
        Self {
            sharing_check: RamSharingCheck::new(engine.network.name(nic)),
            engine,
            nic,
            vectors,
            ram_files: HashMap::new(),
            backlog: WriteBacklog::default(),
        }
    }

    /// Forgets a QEMU that has disconnected, so that the next one finds a new NIC.
    pub(super) fn unplug(&mut self) {
        self.ram_files.clear();
        self.sharing_check.restart();
        self.vectors.reset();
        self.engine.network.power_cycle(self.nic);
        self.unmap_all();
    }

    fn unmap_all(&self) {
        self.engine.network.memory(self.nic).unmap(0, u64::MAX);
    }

    /// Returns the server's mapping of the whole of `file`.
    fn map_ram_file(&mut self, file: File) -> io::Result<Arc<MmapRegion>> {
        let metadata = file.metadata()?;
        let key = (metadata.dev(), metadata.ino());
        if let Some(mapping) = self.ram_files.get(&key) {
            return Ok(mapping.clone());
        }
        let mapping = MmapRegion::from_file(FileOffset::new(file, 0), metadata.len() as usize);
        let mapping = Arc::new(mapping.map_err(io::Error::other)?);
        self.ram_files.insert(key, mapping.clone());
        Ok(mapping)
    }

    /// Passes on a write that may give the NIC work, and has that work done.
    fn write_and_run(&mut self, region: Region, offset: u64, data: &[u8]) {
        // Polled doorbells do not pass through the socket, so they cannot queue up there. And
        // `run_later` would slow down the thread that polls them. So with polling, no write counts
        // as a backlog.
        let has_backlog = if self.engine.polls_doorbells() {
            false
        } else {
            self.backlog.write_arrived()
        };
        self.engine.network.write(self.nic, region, offset, data);
        if has_backlog {
            self.engine.run_later();
        } else {
            self.engine.run_now(self.nic);
        }
    }
}

impl ServerBackend for Backend {
    fn region_read(&mut self, index: u32, offset: u64, data: &mut [u8]) -> io::Result<()> {
        if let Some(region) = region_of(index) {
            self.engine.network.read(self.nic, region, offset, data);
        }
        Ok(())
    }

    /// Handles a guest's write. This never fails, since QEMU expects no answer to a posted write.
    fn region_write(&mut self, index: u32, offset: u64, data: &[u8]) -> io::Result<()> {
        let Some(region) = region_of(index) else {
            return Ok(());
        };
        if region == Region::Registers {
            self.sharing_check.on_register_write();
        }
        if region == Region::SendQueues {
            // The NIC does not look at a WQE before its doorbell, so the NIC is not run.
            self.engine.network.write(self.nic, region, offset, data);
        } else {
            self.write_and_run(region, offset, data);
        }
        self.backlog.write_handled();
        Ok(())
    }

    fn dma_map(
        &mut self,
        flags: DmaMapFlags,
        offset: u64,
        address: u64,
        size: u64,
        file: Option<File>,
    ) -> io::Result<()> {
        // The mapping at address 0 is the start of the guest's RAM.
        if address == 0 {
            self.sharing_check.on_ram_mapped(file.as_ref(), offset);
        }
        // ROMs and BARs come without a file, and the device does no DMA to them.
        let Some(file) = file else {
            return Ok(());
        };
        let backing = self.map_ram_file(file)?;
        let protection = if flags.contains(DmaMapFlags::WRITE) {
            Protection::ReadWrite
        } else {
            Protection::ReadOnly
        };
        let mut memory = self.engine.network.memory(self.nic);
        memory.map(address, backing, offset as usize, size as usize, protection);
        Ok(())
    }

    fn dma_unmap(&mut self, flags: DmaUnmapFlags, address: u64, size: u64) -> io::Result<()> {
        if flags.contains(DmaUnmapFlags::UNMAP_ALL) {
            self.unmap_all();
        } else {
            self.engine.network.memory(self.nic).unmap(address, size);
        }
        Ok(())
    }

    fn reset(&mut self) -> io::Result<()> {
        self.engine.network.power_cycle(self.nic);
        Ok(())
    }

    fn set_irqs(
        &mut self,
        index: u32,
        flags: u32,
        start: u32,
        count: u32,
        eventfds: Vec<File>,
    ) -> io::Result<()> {
        if index != VFIO_PCI_MSIX_IRQ_INDEX || flags & VFIO_IRQ_SET_ACTION_TRIGGER == 0 {
            return Ok(());
        }
        // A count of 0, which comes without eventfds, turns all vectors off.
        let count = if count == 0 {
            usize::MAX
        } else {
            count as usize
        };
        self.vectors.set_eventfds(start as usize, count, eventfds);
        Ok(())
    }
}
