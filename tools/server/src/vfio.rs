// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Presents one NIC of the model to QEMU, over vfio-user.

use super::{backlog::Backlog, engine::Engine, sharing::Sharing};
use anyhow::{Context, Result};
use ferry_device::{Config, Region};
use ferry_protocol::run_dir;
use parking_lot::Mutex;
use rustix::fs::{MemfdFlags, memfd_create};
use std::{
    collections::HashMap,
    fs::{self, File},
    io::{self, Write},
    net::Shutdown,
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd, RawFd},
        unix::{
            fs::MetadataExt,
            net::{SocketAddr, UnixStream},
        },
    },
    path::Path,
    sync::Arc,
    thread,
    time::Instant,
};
use vfio_bindings::bindings::vfio::*;
use vfio_user::{
    DmaMapFlags, DmaUnmapFlags, IrqInfo, Server, ServerBackend, ServerRegion, SparseArea,
};
use vm_memory::{FileOffset, MmapRegion};

#[derive(Default)]
struct Vector {
    event: Option<File>,
    /// Raised while QEMU had given no eventfd, as it does for a moment when it adds a vector.
    pending: bool,
}

impl Vector {
    fn raise(&mut self) {
        self.pending = self
            .event
            .as_mut()
            .is_none_or(|event| event.write(&1u64.to_ne_bytes()).is_err());
    }
}

/// A NIC's MSI-X vectors.
#[derive(Clone)]
pub(super) struct Vectors(Arc<Mutex<Vec<Vector>>>);

impl Vectors {
    pub(super) fn new(config: &Config) -> Self {
        Self(Arc::new(Mutex::new(
            (0..config.vectors()).map(|_| Vector::default()).collect(),
        )))
    }

    pub(super) fn raise(&self, vector: u32) {
        self.0.lock().get_mut(vector as usize).map(Vector::raise);
    }
}

fn region_of(index: u32) -> Option<Region> {
    let config = (VFIO_PCI_CONFIG_REGION_INDEX, Region::Config);
    Region::BARS
        .into_iter()
        .chain([config])
        .find_map(|(its, region)| (its == index).then_some(region))
}

struct Backend {
    engine: Arc<Engine>,
    nic: usize,
    vectors: Vectors,
    /// The guest's RAM, by file. Behind an IOMMU it comes a page at a time.
    files: HashMap<(u64, u64), Arc<MmapRegion>>,
    backlog: Backlog,
    polls: bool,
    sharing: Sharing,
}

impl ServerBackend for Backend {
    fn region_read(&mut self, index: u32, offset: u64, data: &mut [u8]) -> io::Result<()> {
        if let Some(region) = region_of(index) {
            self.engine.network.read(self.nic, region, offset, data);
        }
        Ok(())
    }

    /// Never fails: QEMU expects no answer to a posted write.
    fn region_write(&mut self, index: u32, offset: u64, data: &[u8]) -> io::Result<()> {
        let Some(region) = region_of(index) else {
            return Ok(());
        };
        if region == Region::Registers {
            self.sharing
                .note_driver(|| self.engine.network.name(self.nic));
        }
        // Told before the write, whose own time is no pause.
        let is_behind = region != Region::SendQueues && !self.polls && self.backlog.is_behind();
        self.engine.network.write(self.nic, region, offset, data);
        match region {
            Region::SendQueues => {}
            // Polled doorbells are not queued, and their poller must not be held up.
            _ if is_behind => self.engine.run_later(),
            _ => self.engine.run(self.nic),
        }
        self.backlog.last_done = Some(Instant::now());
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
        if address == 0 {
            self.sharing
                .note_ram(file.as_ref(), offset, || self.engine.network.name(self.nic));
        }
        // ROMs and BARs come without a file.
        let Some(file) = file else { return Ok(()) };
        let about = file.metadata()?;
        let region = match self.files.get(&(about.dev(), about.ino())) {
            Some(region) => region.clone(),
            None => {
                let whole = MmapRegion::from_file(FileOffset::new(file, 0), about.len() as usize);
                let region = Arc::new(whole.map_err(io::Error::other)?);
                self.files
                    .insert((about.dev(), about.ino()), region.clone());
                region
            }
        };
        let writable = if flags.contains(DmaMapFlags::WRITE) {
            ferry_device::Protection::ReadWrite
        } else {
            ferry_device::Protection::ReadOnly
        };
        let mut memory = self.engine.network.memory(self.nic);
        memory.map(address, region, offset as usize, size as usize, writable);
        Ok(())
    }

    fn dma_unmap(&mut self, flags: DmaUnmapFlags, address: u64, size: u64) -> io::Result<()> {
        let (address, size) = if flags.contains(DmaUnmapFlags::UNMAP_ALL) {
            (0, u64::MAX)
        } else {
            (address, size)
        };
        self.engine.network.memory(self.nic).unmap(address, size);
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
        files: Vec<File>,
    ) -> io::Result<()> {
        if index != VFIO_PCI_MSIX_IRQ_INDEX || flags & VFIO_IRQ_SET_ACTION_TRIGGER == 0 {
            return Ok(());
        }
        // A count of 0 turns all vectors off.
        let count = if count == 0 {
            usize::MAX
        } else {
            count as usize
        };
        let mut files = files.into_iter();
        for vector in self
            .vectors
            .0
            .lock()
            .iter_mut()
            .skip(start as usize)
            .take(count)
        {
            vector.event = files.next();
            if vector.pending {
                vector.raise();
            }
        }
        Ok(())
    }
}

impl Backend {
    /// The machine is gone, and the next QEMU finds a new NIC.
    fn unplug(&mut self) {
        self.files.clear();
        self.sharing = Sharing::default();
        self.vectors.0.lock().fill_with(Vector::default);
        self.engine.network.power_cycle(self.nic);
        self.engine.network.memory(self.nic).unmap(0, u64::MAX);
    }
}

/// A copy of a descriptor, if that is still open. Containers refuse `pidfd_getfd`, which is safe.
#[expect(unsafe_code)]
fn duplicate(number: RawFd) -> Option<OwnedFd> {
    // SAFETY: The call takes no pointer, and leaves the original as it is.
    let copy = unsafe { libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 0) };
    // SAFETY: The copy has just been opened, and has no other owner.
    (copy >= 0).then(|| unsafe { OwnedFd::from_raw_fd(copy) })
}

/// Ends every NIC's connection in good order.
///
/// QEMU 11.1 aborts if a connection is reset, which is what happens when a process ends with
/// writes unread. The server does not hand out its sockets, so they are looked for.
pub(super) fn hang_up() -> io::Result<()> {
    for entry in fs::read_dir("/proc/self/fd")?.flatten() {
        let number = entry
            .file_name()
            .to_string_lossy()
            .parse()
            .map_err(io::Error::other)?;
        let Some(file) = duplicate(number) else {
            continue;
        };
        let stream = UnixStream::from(file);
        let is_nic =
            |address: SocketAddr| address.as_pathname().is_some_and(run_dir::is_nic_socket);
        if stream.peer_addr().is_ok() && stream.local_addr().is_ok_and(is_nic) {
            stream.shutdown(Shutdown::Both)?;
        }
    }
    Ok(())
}

/// Makes the first `size` bytes of a BAR memory that QEMU maps too. The result keeps its file open.
fn share(served: &mut ServerRegion, size: u64) -> Result<Arc<MmapRegion>> {
    let file = File::from(memfd_create("ferry-bar", MemfdFlags::CLOEXEC)?);
    file.set_len(size)?;
    served.region_info.flags |= VFIO_REGION_INFO_FLAG_MMAP;
    served.sparse_areas.push(SparseArea {
        area: vfio_region_sparse_mmap_area { offset: 0, size },
    });
    served.mmap_fd = Some(file.as_raw_fd());
    Ok(Arc::new(MmapRegion::from_file(
        FileOffset::new(file, 0),
        size as usize,
    )?))
}

pub(super) fn serve(
    socket: &Path,
    config: &Config,
    engine: Arc<Engine>,
    nic: usize,
    vectors: Vectors,
    polls: bool,
) -> Result<()> {
    let irqs = (0..VFIO_PCI_NUM_IRQS).map(|index| IrqInfo {
        index,
        flags: VFIO_IRQ_INFO_EVENTFD,
        count: if index == VFIO_PCI_MSIX_IRQ_INDEX {
            config.vectors()
        } else {
            0
        },
    });
    let mut regions = Vec::new();
    for index in 0..VFIO_PCI_NUM_REGIONS {
        let size = region_of(index).map_or(0, |region| region.size(config).into());
        let flags = if size > 0 {
            VFIO_REGION_INFO_FLAG_READ | VFIO_REGION_INFO_FLAG_WRITE
        } else {
            0
        };
        let argsz = size_of::<vfio_region_info>() as u32;
        let region_info = vfio_region_info {
            argsz,
            flags,
            index,
            size,
            ..Default::default()
        };
        let mut served = ServerRegion {
            region_info,
            sparse_areas: Vec::new(),
            mmap_fd: None,
        };
        // A descriptor is read only after its doorbell, so its own writes need not trap.
        let is_shared = |region: &Region| polls || *region == Region::SendQueues;
        if let Some(region) =
            region_of(index).filter(|it| is_shared(it) && it.shareable_size(config) > 0)
        {
            let memory = share(&mut served, region.shareable_size(config).into())?;
            engine.network.share_bar(nic, region, memory);
        }
        regions.push(served);
    }
    let server = Server::new(socket, true, irqs.collect(), regions)
        .with_context(|| format!("cannot listen at {}", socket.display()))?;
    let mut backend = Backend {
        engine,
        nic,
        vectors,
        files: HashMap::new(),
        backlog: Backlog::default(),
        polls,
        sharing: Sharing::default(),
    };
    thread::spawn(move || {
        loop {
            // A QEMU that is killed breaks the connection, which is no news.
            if let Err(why @ vfio_user::Error::SocketAccept(_)) = server.run(&mut backend) {
                return print_notice!(
                    "{} has no device any more: {why}",
                    backend.engine.network.name(nic)
                );
            }
            backend.unplug();
        }
    });
    Ok(())
}
