// SPDX-License-Identifier: GPL-2.0

//! One on-demand region: its chunks, and the work that serves its faults.
//!
//! Locks nest in this order: `chunks`, the process's address space, a chunk's mutex, `inbox`.
//! Reclaim starts at a chunk's mutex.

use super::{
    chunk::{self, Chunk, Root},
    OnDemand,
    Page,
    Regions, //
};
use crate::{bindings, mr::MrObject};
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNode, RBTreeNodeReservation},
    sync::{
        atomic::{Atomic, Relaxed},
        new_mutex,
        new_spinlock_irq,
        Arc,
        Mutex,
        SpinLockIrq, //
    },
    types::Opaque,
};

/// The most jobs that may wait. A process can submit them at will.
const MAX_JOBS: usize = 1 << 10;

/// What a page must allow.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Need {
    /// Nothing: it is taken only if it is in memory.
    Resident,
    Read,
    Write,
}

/// A fault, or without a token a prefetch.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Job {
    pub(super) token: Option<u32>,
    pub(super) iova: u64,
    pub(super) length: u32,
    pub(super) need: Need,
}

/// The driver's side of a region, without the driver's type.
///
/// # Invariants
///
/// The functions are for the type of `mr`, which is live while its region has [`Chunks`].
pub(super) struct Table {
    mr: *mut bindings::ib_mr,
    map: unsafe fn(*mut bindings::ib_mr, u64, &mut dyn Iterator<Item = Option<Page>>) -> Result,
    unmap: unsafe fn(*mut bindings::ib_mr, u64, u64),
    resolve: unsafe fn(*mut bindings::ib_mr, u32, Result),
}

impl Table {
    pub(super) fn new<T: OnDemand>(mr: *mut bindings::ib_mr) -> Self {
        Self {
            mr,
            map: |mr, iova, pages| {
                // SAFETY: By the type's invariant it is called with a live region of `T`.
                T::map_pages(unsafe { MrObject::<T>::data(mr) }, iova, pages)
            },
            unmap: |mr, iova, length| {
                // SAFETY: Likewise.
                T::unmap_pages(unsafe { MrObject::<T>::data(mr) }, iova, length)
            },
            resolve: |mr, token, result| {
                // SAFETY: Likewise.
                T::resolve_fault(unsafe { MrObject::<T>::data(mr) }, token, result)
            },
        }
    }
}

/// The chunks that have pages, by their first address. They go before their root.
struct Chunks {
    by_address: RBTree<u64, Chunk>,
    root: Root,
}

struct Inbox {
    /// Whether the work may be queued.
    open: bool,
    jobs: KVec<Job>,
    /// A chunk may have lost its last page.
    to_reap: bool,
}

#[pin_data]
#[repr(C)]
pub(super) struct Region {
    /// First, so that the work's address is the region's.
    #[pin]
    work: Opaque<bindings::work_struct>,
    #[pin]
    inbox: SpinLockIrq<Inbox>,
    /// `None` once the region is being destroyed. One job is served at a time.
    #[pin]
    chunks: Mutex<Option<Chunks>>,
    table: Table,
    /// The address of its PD, to be compared.
    pub(super) pd: usize,
    /// Where the process has what the device knows as `iova`.
    start: u64,
    iova: u64,
    length: u64,
    writable: bool,
    /// These three count pages.
    pub(super) faulted: Atomic<u64>,
    pub(super) invalidated: Atomic<u64>,
    pub(super) prefetched: Atomic<u64>,
}

// SAFETY: The workqueue's functions can be called from any thread, and a driver's region is `Sync`.
unsafe impl Send for Region {}
// SAFETY: Likewise, and the workqueue's functions do their own locking.
unsafe impl Sync for Region {}

impl Region {
    fn iova_of(&self, address: u64) -> u64 {
        address.wrapping_sub(self.start).wrapping_add(self.iova)
    }

    /// Gives the device the pages from the process's `address` on.
    pub(super) fn map(
        &self,
        _: &Chunk,
        address: u64,
        pages: &mut dyn Iterator<Item = Option<Page>>,
    ) -> Result {
        // SAFETY: There is a chunk, so by the invariant of `Table` the driver's region is live.
        unsafe { (self.table.map)(self.table.mr, self.iova_of(address), pages) }
    }

    /// Takes pages from the device. A chunk can reach beyond the region, where it has none.
    pub(super) fn unmap(&self, _: &Chunk, address: u64, length: u64) {
        let (start, end) = (
            address.max(self.start),
            (address + length).min(self.start + self.length),
        );
        if start < end {
            // SAFETY: There is a chunk, so by the invariant of `Table` the driver's region is live.
            unsafe { (self.table.unmap)(self.table.mr, self.iova_of(start), end - start) }
        }
    }

    /// Changes the inbox and has the work look at it, unless the region is being destroyed.
    fn post(&self, change: impl FnOnce(&mut Inbox) -> Result) -> Result {
        let mut inbox = self.inbox.lock();
        if inbox.open {
            change(&mut inbox)?;
            // SAFETY: The work is initialised. The attachment closes the inbox, cancels the work,
            // and holds a reference to `self` until then.
            unsafe { bindings::rdma_queue_fault_work(self.work.get()) };
        }
        Ok(())
    }

    /// Has a job served soon. This works in any context.
    pub(super) fn submit(&self, job: Job) -> Result {
        self.post(|Inbox { jobs, .. }| match jobs.contains(&job) {
            true => Ok(()),
            false if jobs.len() < MAX_JOBS => Ok(jobs.push(job, GFP_ATOMIC | __GFP_NOWARN)?),
            false => Err(ENOMEM),
        })
    }

    /// Has the chunks without pages freed. A notifier cannot remove itself.
    pub(super) fn reap_later(&self) {
        let _ = self.post(|inbox| {
            inbox.to_reap = true;
            Ok(())
        });
    }

    /// The process's addresses for a job, if the region allows it.
    pub(super) fn check(&self, job: &Job) -> Result<core::ops::Range<u64>> {
        let skip = job.iova.checked_sub(self.iova).ok_or(EFAULT)?;
        let end = skip
            .checked_add(job.length.into())
            .filter(|&end| end <= self.length)
            .ok_or(EFAULT)?;
        if job.need == Need::Write && !self.writable {
            return Err(EPERM);
        }
        Ok(self.start + skip..self.start + end)
    }

    fn fetch(&self, chunks: &mut Chunks, job: &Job) -> Result {
        let core::ops::Range {
            start: mut address,
            end,
        } = self.check(job)?;
        let counter = if job.token.is_some() {
            &self.faulted
        } else {
            &self.prefetched
        };
        while address < end {
            let first = address - address % chunk::SIZE;
            let stop = first.checked_add(chunk::SIZE).ok_or(EFAULT)?.min(end);
            if chunks.by_address.get(&first).is_none() {
                let node = RBTreeNodeReservation::new(GFP_KERNEL)?;
                // SAFETY: The region keeps the chunk, and drops it before the attachment lets go.
                let chunk = unsafe { chunks.root.chunk(first, self) }?;
                chunks.by_address.insert(node.into_node(first, chunk));
            }
            let chunk = chunks.by_address.get(&first).ok_or(EFAULT)?;
            let fetched = chunk.fetch(self, address..stop, job.need);
            if chunk.is_empty() {
                chunks.by_address.remove(&first);
            }
            counter.add(fetched?, Relaxed);
            address = stop;
        }
        Ok(())
    }

    /// Gets a job's pages to the device, and answers it if it is a fault.
    pub(super) fn serve(&self, job: &Job) -> Result {
        let mut chunks = self.chunks.lock();
        let result = self.fetch((*chunks).as_mut().ok_or(ENOENT)?, job);
        if let Some(token) = job.token {
            // SAFETY: The region has its chunks while the lock is held.
            unsafe { (self.table.resolve)(self.table.mr, token, result) };
        }
        result
    }

    fn reap(&self) {
        let mut chunks = self.chunks.lock();
        let mut next = (*chunks)
            .as_mut()
            .and_then(|chunks| chunks.by_address.cursor_front_mut());
        while let Some(cursor) = next {
            next = match cursor.current().1.is_empty() {
                // At the end this steps back to a chunk that has been looked at, which does no
                // harm.
                true => cursor.remove_current().0,
                false => cursor.move_next(),
            };
        }
    }

    /// # Safety
    ///
    /// Only for the workqueue to call, with the work of a [`Region`].
    unsafe extern "C" fn run(work: *mut bindings::work_struct) {
        // SAFETY: A region starts with its work, and lives until the work has been cancelled.
        let this = unsafe { &*work.cast::<Self>() };
        let (jobs, to_reap) = {
            let mut inbox = this.inbox.lock();
            (
                core::mem::take(&mut inbox.jobs),
                core::mem::take(&mut inbox.to_reap),
            )
        };
        for job in jobs.iter().take_while(|_| this.inbox.lock().open) {
            // The device has been told, and a prefetch that was not waited for may fail quietly.
            let _ = this.serve(job);
        }
        if to_reap {
            this.reap();
        }
    }
}

/// Ties a [`Region`] to the driver's. Once this is dropped the device has none of its pages.
pub(crate) struct Attachment {
    pub(super) region: Arc<Region>,
    regions: Arc<Regions>,
    key: u32,
}

impl Attachment {
    /// # Safety
    ///
    /// `pd` is live, and this is a process's system call. The PD's device and the table's region
    /// outlive the attachment. Neither range wraps around.
    pub(super) unsafe fn new(
        regions: &Arc<Regions>,
        pd: *mut bindings::ib_pd,
        table: Table,
        key: u32,
        (start, iova, length): (u64, u64, u64),
        access: c_int,
    ) -> Result<Self> {
        // SAFETY: The caller vouches for the PD, its device and the context.
        let root = unsafe { Root::new((*pd).device, access) }?;
        let region = pin_init!(Region {
            // SAFETY: The slot is valid for writes and pinned.
            work <- Opaque::ffi_init(|work| unsafe {
                bindings::rdma_init_fault_work(work, Some(Region::run))
            }),
            inbox <- new_spinlock_irq!(Inbox { open: true, jobs: KVec::new(), to_reap: false }),
            writable: root.is_writable(),
            // INVARIANT: `drop` takes the chunks before the table's region goes.
            chunks <- new_mutex!(Some(Chunks { by_address: RBTree::new(), root })),
            table,
            pd: pd.addr(),
            start,
            iova,
            length,
            faulted: Atomic::new(0),
            invalidated: Atomic::new(0),
            prefetched: Atomic::new(0),
        });
        let region = Arc::pin_init(region, GFP_KERNEL)?;
        let node = RBTreeNode::new(key, region.clone(), GFP_KERNEL)?;
        let mut all = regions.all.lock();
        if all.get(&key).is_some() {
            // The device has handed out one key twice. The lock goes before the node.
            drop(all);
            return Err(EIO);
        }
        all.insert(node);
        Ok(Self {
            region,
            regions: regions.clone(),
            key,
        })
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        let node = self.regions.all.lock().remove_node(&self.key);
        drop(node);
        let region = &*self.region;
        region.inbox.lock().open = false;
        // SAFETY: The work is initialised.
        unsafe { bindings::cancel_work_sync(region.work.get()) };
        let chunks = region.chunks.lock().take();
        if chunks
            .as_ref()
            .is_some_and(|chunks| !chunks.by_address.is_empty())
        {
            // SAFETY: The chunks are still there, so the driver's region is live.
            unsafe { (region.table.unmap)(region.table.mr, region.iova, region.length) };
        }
    }
}
