// SPDX-License-Identifier: GPL-2.0

//! One on-demand paging MR, and the work that serves its faults and prefetches.
//!
//! An MR can span a whole address space. So it is divided into *chunks* of [`chunk::SIZE`] bytes,
//! each of which has its own MMU notifier and exists only while the device has pages of it.
//!
//! Locks nest in this order: `chunks`, the process's address space, a chunk's mutex, `pending`.
//! Memory reclaim calls a chunk's MMU notifier, and so takes the last two.
//!
//! A *job* is one fault or one prefetch. The device *has* a page while the page is in the device's
//! page table.
//!
//! C header: [`include/rdma/ib_umem_odp.h`](srctree/include/rdma/ib_umem_odp.h)

mod chunk;

use super::Page;
use crate::bindings;
use chunk::{Chunk, Root};
use core::{mem, ops::Range};
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNodeReservation},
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

/// The largest number of jobs that can wait for one MR. A process can submit jobs at will.
const MAX_PENDING_JOBS: usize = 1024;

/// What a job needs of each page.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum PageAccess {
    /// The page is not faulted in. The device gets it only if it is in memory already.
    NoFault,
    Read,
    Write,
}

/// A range of pages to give to the device, for a fault or a prefetch.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Job {
    /// The device's own name for a fault, or `None` for a prefetch.
    pub(super) fault_token: Option<u32>,
    pub(super) iova: u64,
    pub(super) length: u32,
    pub(super) access: PageAccess,
}

/// The addresses of an MR.
///
/// # Invariants
///
/// Neither `start + length` nor `iova + length` overflows.
#[derive(Clone, Copy)]
pub(crate) struct MrRange {
    /// The address of the first byte in the process.
    start: u64,
    /// The address of the first byte in work requests.
    iova: u64,
    length: u64,
}

impl MrRange {
    /// Fails with `EINVAL` if the range wraps around, at either address.
    pub(crate) fn new(start: u64, iova: u64, length: u64) -> Result<Self> {
        if start.checked_add(length).is_none() || iova.checked_add(length).is_none() {
            return Err(EINVAL);
        }
        // INVARIANT: Both sums have been checked.
        Ok(Self {
            start,
            iova,
            length,
        })
    }

    /// Translates an address of the process to the address that work requests use. The arithmetic
    /// wraps, because the MR's first page can begin before `start`.
    fn iova_of(&self, address: u64) -> u64 {
        address.wrapping_sub(self.start).wrapping_add(self.iova)
    }
}

/// The pages that one call of [`PageTableOps::map_pages`] maps. `None` leaves a page unmapped.
type Pages<'a> = &'a mut dyn Iterator<Item = Option<Page>>;

/// The driver's methods for the page table of one MR, with the driver's type erased.
///
/// Each function takes `mr`, followed by the arguments of the driver's method of the same name.
pub(crate) struct PageTableOps {
    pub(crate) mr: *mut bindings::ib_mr,
    pub(crate) map_pages: unsafe fn(*mut bindings::ib_mr, u64, Pages<'_>) -> Result,
    pub(crate) unmap_pages: unsafe fn(*mut bindings::ib_mr, u64, u64),
    pub(crate) resolve_fault: unsafe fn(*mut bindings::ib_mr, u32, Result),
}

/// The chunks of an MR. The fields are dropped in the order of their declaration, so the chunks go
/// before `root`.
struct Chunks {
    /// The chunks that have pages, by their first address in the process.
    by_address: RBTree<u64, Chunk>,
    /// The implicit ODP umem that is the parent of every chunk's umem.
    root: Root,
}

/// What the MR's work has to do when it next runs.
struct Pending {
    /// Whether the work may be queued. It is cleared when the MR is shut down.
    is_open: bool,
    jobs: KVec<Job>,
    /// Whether a chunk may have lost its last page, and so should be freed.
    has_empty_chunks: bool,
}

/// The paging state of an MR.
///
/// # Invariants
///
/// The functions of `page_table` may be called with its `mr` for as long as the [`Chunks`] exist.
#[pin_data]
#[repr(C)]
pub(super) struct OdpMr {
    /// The work that serves `pending`. It is the first field, so that `run` can cast its address to
    /// that of the `OdpMr`.
    #[pin]
    work: Opaque<bindings::work_struct>,
    #[pin]
    pending: SpinLockIrq<Pending>,
    /// `None` once the MR has been shut down. The lock makes jobs run one at a time.
    #[pin]
    chunks: Mutex<Option<Chunks>>,
    page_table: PageTableOps,
    /// The address of the MR's PD. It is never dereferenced, only compared with the PD of a
    /// prefetch.
    pub(super) pd: usize,
    range: MrRange,
    is_writable: bool,
    pub(super) faulted_pages: Atomic<u64>,
    pub(super) invalidated_pages: Atomic<u64>,
    pub(super) prefetched_pages: Atomic<u64>,
}

// SAFETY: Any thread can queue and cancel `work`. `page_table` leads only to the driver's part of
// the MR, which is `Sync`.
unsafe impl Send for OdpMr {}
// SAFETY: The workqueue's functions do their own locking. `page_table` leads only to the driver's
// part of the MR, which is `Sync`.
unsafe impl Sync for OdpMr {}

impl OdpMr {
    /// Makes the state of an MR that has no pages yet.
    ///
    /// # Safety
    ///
    /// - `pd` is valid, and this is the system call of the process that registers the MR.
    /// - Once a job has been submitted or served, [`Self::shut_down`] is called before the result
    ///   is dropped. Until then the device of `pd` is valid, and `page_table` may be used.
    pub(super) unsafe fn new(
        pd: *mut bindings::ib_pd,
        page_table: PageTableOps,
        range: MrRange,
        access: c_int,
    ) -> Result<Arc<Self>> {
        // SAFETY: The PD is valid, and its device does not change.
        let device = unsafe { (*pd).device };
        // SAFETY: The device is valid until `shut_down` drops the root and its chunks.
        let root = unsafe { Root::new(device, access) }?;
        let mr = pin_init!(Self {
            work <- Opaque::ffi_init(|work| {
                // SAFETY: The slot is valid for writes, and pinned.
                unsafe { bindings::rdma_init_fault_work(work, Some(Self::run)) }
            }),
            pending <- new_spinlock_irq!(Pending {
                is_open: true,
                jobs: KVec::new(),
                has_empty_chunks: false,
            }),
            is_writable: root.is_writable(),
            // INVARIANT: `page_table` may be used until `shut_down` has dropped the chunks.
            chunks <- new_mutex!(Some(Chunks { by_address: RBTree::new(), root })),
            page_table,
            pd: pd.addr(),
            range,
            faulted_pages: Atomic::new(0),
            invalidated_pages: Atomic::new(0),
            prefetched_pages: Atomic::new(0),
        });
        Arc::pin_init(mr, GFP_KERNEL)
    }

    /// Stops serving jobs, and takes all pages from the device.
    pub(super) fn shut_down(&self) {
        self.pending.lock().is_open = false;
        // SAFETY: `new` has initialized the work.
        unsafe { bindings::cancel_work_sync(self.work.get()) };

        let Some(chunks) = self.chunks.lock().take() else {
            return;
        };
        if !chunks.by_address.is_empty() {
            let ops = &self.page_table;
            // SAFETY: By the type's invariant the driver may be called, since `chunks` still
            // exists.
            unsafe { (ops.unmap_pages)(ops.mr, self.range.iova, self.range.length) };
        }
    }

    /// Gives the device `pages`, which start at the process's `address`.
    ///
    /// `_chunk` is one of this MR's chunks, and proves that the driver may still be called.
    fn map_pages(&self, _chunk: &Chunk, address: u64, pages: Pages<'_>) -> Result {
        let ops = &self.page_table;
        // SAFETY: By the type's invariant the driver may be called, since a chunk exists.
        unsafe { (ops.map_pages)(ops.mr, self.range.iova_of(address), pages) }
    }

    /// Takes the pages at the process's `addresses` from the device.
    ///
    /// `_chunk` is one of this MR's chunks, and proves that the driver may still be called.
    fn unmap_pages(&self, _chunk: &Chunk, addresses: Range<u64>) {
        // A chunk can reach beyond either end of the MR.
        let start = addresses.start.max(self.range.start);
        let end = addresses.end.min(self.range.start + self.range.length);
        if start < end {
            let ops = &self.page_table;
            // SAFETY: By the type's invariant the driver may be called, since a chunk exists.
            unsafe { (ops.unmap_pages)(ops.mr, self.range.iova_of(start), end - start) };
        }
    }

    /// Adds to what is pending and queues the work, unless the MR has been shut down.
    fn queue_work(&self, add_pending: impl FnOnce(&mut Pending) -> Result) -> Result {
        let mut pending = self.pending.lock();
        if pending.is_open {
            add_pending(&mut pending)?;
            // SAFETY: The work is initialized. `shut_down` clears `is_open` and then cancels the
            // work, and is called before `self` is dropped.
            unsafe { bindings::rdma_queue_fault_work(self.work.get()) };
        }
        Ok(())
    }

    /// Has the work serve a job. This works in any context.
    pub(super) fn submit(&self, job: Job) -> Result {
        self.queue_work(|pending| {
            if pending.jobs.contains(&job) {
                return Ok(());
            }
            if pending.jobs.len() >= MAX_PENDING_JOBS {
                return Err(ENOMEM);
            }
            pending.jobs.push(job, GFP_ATOMIC | __GFP_NOWARN)?;
            Ok(())
        })
    }

    /// Has the work free the chunks without pages, since a chunk's MMU notifier cannot: freeing a
    /// chunk waits for its notifier.
    fn free_empty_chunks_later(&self) {
        // This closure cannot fail.
        let _ = self.queue_work(|pending| {
            pending.has_empty_chunks = true;
            Ok(())
        });
    }

    /// Returns the process's addresses that a job covers.
    ///
    /// Fails with `EFAULT` if they are not all in the MR, and with `EPERM` if the job wants to
    /// write an MR that is read-only.
    pub(super) fn addresses_of(&self, job: &Job) -> Result<Range<u64>> {
        let start_offset = job.iova.checked_sub(self.range.iova).ok_or(EFAULT)?;
        let end_offset = start_offset.checked_add(job.length.into()).ok_or(EFAULT)?;
        if end_offset > self.range.length {
            return Err(EFAULT);
        }
        if job.access == PageAccess::Write && !self.is_writable {
            return Err(EPERM);
        }
        Ok(self.range.start + start_offset..self.range.start + end_offset)
    }

    /// Gives the device a job's pages, one chunk after the other.
    fn fault_in(&self, chunks: &mut Chunks, job: &Job) -> Result {
        let addresses = self.addresses_of(job)?;
        let counter = match job.fault_token {
            Some(_) => &self.faulted_pages,
            None => &self.prefetched_pages,
        };
        let mut address = addresses.start;
        while address < addresses.end {
            let chunk_start = address - address % chunk::SIZE;
            let chunk_end = chunk_start.checked_add(chunk::SIZE).ok_or(EFAULT)?;
            let end = chunk_end.min(addresses.end);

            if chunks.by_address.get(&chunk_start).is_none() {
                let node = RBTreeNodeReservation::new(GFP_KERNEL)?;
                // SAFETY: `self` owns the chunk from here on. It drops a chunk only when the chunk
                // is empty, or after `shut_down` has taken all pages from the device.
                let chunk = unsafe { chunks.root.new_chunk(chunk_start, self) }?;
                chunks.by_address.insert(node.into_node(chunk_start, chunk));
            }
            let chunk = chunks.by_address.get(&chunk_start).ok_or(EFAULT)?;
            // An error is returned only below, so that a chunk which has got no page is freed
            // first.
            let page_count = chunk.fault_in(self, address..end, job.access);
            if chunk.is_empty() {
                chunks.by_address.remove(&chunk_start);
            }
            counter.add(page_count?, Relaxed);
            address = end;
        }
        Ok(())
    }

    /// Gives the device a job's pages. If the job is a fault, this also tells the device the
    /// result.
    pub(super) fn serve(&self, job: &Job) -> Result {
        let mut guard = self.chunks.lock();
        let Some(chunks) = &mut *guard else {
            return Err(ENOENT);
        };
        let result = self.fault_in(chunks, job);
        if let Some(token) = job.fault_token {
            let ops = &self.page_table;
            // SAFETY: By the type's invariant the driver may be called, since the chunks exist
            // while the lock is held.
            unsafe { (ops.resolve_fault)(ops.mr, token, result) };
        }
        result
    }

    fn free_empty_chunks(&self) {
        let mut guard = self.chunks.lock();
        let Some(chunks) = &mut *guard else {
            return;
        };
        let mut next = chunks.by_address.cursor_front_mut();
        while let Some(cursor) = next {
            let (_, chunk) = cursor.current();
            if chunk.is_empty() {
                // After the last chunk the cursor steps back, and the chunk before is harmlessly
                // tested again.
                let (neighbor, _removed) = cursor.remove_current();
                next = neighbor;
            } else {
                next = cursor.move_next();
            }
        }
    }

    /// The function of `work`.
    ///
    /// # Safety
    ///
    /// `work` is the field of an [`OdpMr`], and a workqueue is running it.
    unsafe extern "C" fn run(work: *mut bindings::work_struct) {
        // SAFETY: An `OdpMr` starts with its work, and lives until the work has been canceled.
        let this = unsafe { &*work.cast::<Self>() };
        let mut pending = this.pending.lock();
        let jobs = mem::take(&mut pending.jobs);
        let has_empty_chunks = mem::take(&mut pending.has_empty_chunks);
        drop(pending);

        for job in &jobs {
            if !this.pending.lock().is_open {
                break;
            }
            // The result is not needed: `serve` tells the device how a fault has ended, and nobody
            // waits for a queued prefetch.
            let _ = this.serve(job);
        }
        if has_empty_chunks {
            this.free_empty_chunks();
        }
    }
}
