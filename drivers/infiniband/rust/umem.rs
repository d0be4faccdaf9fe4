// SPDX-License-Identifier: GPL-2.0

//! A process's memory, pinned and mapped for a device.

use crate::{binding::Binding, bindings, device};
use core::{marker::PhantomData, ptr::NonNull};
use kernel::{
    dma::DmaAddress,
    error::from_err_ptr,
    page::PAGE_SIZE,
    prelude::*,
    sync::{Arc, ArcBorrow},
};

pub(crate) enum Source {
    Address(u64),
    DmaBuf { fd: c_int, offset: u64 },
}

/// The memory that a process wants registered: a range of its addresses, or of a dma-buf.
///
/// # Invariants
///
/// `device` is registered for `'a`, and this stays on the thread of the process's system call.
pub struct UserMemory<'a> {
    device: *mut bindings::ib_device,
    source: Source,
    length: u64,
    access: c_int,
    _call: PhantomData<&'a ()>,
}

impl UserMemory<'_> {
    /// # Safety
    ///
    /// `device` is registered for as long as the result lives, which is within a system call.
    pub(crate) unsafe fn new(
        device: *mut bindings::ib_device,
        source: Source,
        length: u64,
        access: c_int,
    ) -> Self {
        // INVARIANT: The caller vouches for it, and the raw pointer keeps it on this thread.
        Self {
            device,
            source,
            length,
            access,
            _call: PhantomData,
        }
    }

    /// Pins the memory for the access that the process asked for, and charges it to the process.
    pub fn pin(self) -> Result<Umem> {
        let (device, length, access) = (self.device, self.length.try_into()?, self.access);
        let raw = match self.source {
            // SAFETY: By the type's invariant. The function checks the range.
            Source::Address(start) => unsafe {
                bindings::ib_umem_get_va(device, start.try_into()?, length, access)
            },
            // SAFETY: Likewise. An `ib_umem_dmabuf` starts with its `ib_umem`.
            Source::DmaBuf { fd, offset } => unsafe {
                bindings::ib_umem_dmabuf_get_pinned(device, offset.try_into()?, length, fd, access)
                    .cast()
            },
        };
        // SAFETY: It is new, and by the type's invariant its device is registered.
        unsafe { Umem::from_raw(raw) }
    }

    /// Like [`Self::pin`], for a device that allows regions of no bytes. Those give `None`.
    pub fn pin_unless_empty(mut self) -> Result<Option<Umem>> {
        if self.length > 0 {
            return self.pin().map(Some);
        }
        if let Source::DmaBuf { offset, .. } = &mut self.source {
            // The file must still be a dma-buf, which pinning its first byte for a moment shows.
            *offset = 0;
            self.length = 1;
            self.pin()?;
        }
        Ok(None)
    }
}

/// Memory that a process offers for the device to write to, such as a queue's or a counter's.
///
/// # Invariants
///
/// `attrs` belong to the running system call, which outlasts `'a` and has a context. The call's
/// method declares `attribute` as a buffer's description. Without one, the call makes a CQ.
pub struct UserBuffer<'a> {
    attrs: *mut bindings::uverbs_attr_bundle,
    attribute: Option<u16>,
    _call: PhantomData<&'a ()>,
}

impl UserBuffer<'_> {
    /// # Safety
    ///
    /// The arguments meet the type's invariants.
    pub(crate) unsafe fn new(
        attrs: *mut bindings::uverbs_attr_bundle,
        attribute: Option<u16>,
    ) -> Self {
        // INVARIANT: The caller vouches for it, and the raw pointer keeps it on this thread.
        Self {
            attrs,
            attribute,
            _call: PhantomData,
        }
    }

    /// Pins all of it. `EINVAL` if it has fewer than `least` bytes.
    pub fn pin(self, least: usize) -> Result<Umem> {
        let (attrs, access) = (
            self.attrs,
            bindings::ib_access_flags_IB_ACCESS_LOCAL_WRITE as c_int,
        );
        // SAFETY: By the type's invariants. A context's device is registered while a call runs.
        unsafe {
            let context = bindings::ib_udata_context(bindings::uverbs_attr_bundle_udata(attrs));
            let device = (*context).device;
            Umem::from_raw(match self.attribute {
                Some(id) => bindings::ib_umem_get_attr(device, attrs, id, least, access),
                None => bindings::ib_umem_get_cq_buf(device, attrs, least, access),
            })
        }
    }
}

/// Pinned memory. Dropping it unpins at once, so the device must be done with it by then.
///
/// If it is dropped after the device's parent has been unbound, it is leaked. The parent may be in
/// another IOMMU domain by then, where its addresses are those of someone else's mapping.
///
/// # Invariants
///
/// `raw` is an `ib_umem` of our own, and this holds a reference to each of its `devices`. It also
/// holds one to the binding of its `ib_device`, whose address it need not keep a second time.
///
/// # Examples
///
/// ```
/// use kernel::dma::DmaAddress;
/// use rdma::{Umem, UserMemory};
///
/// /// Pins a region for a device with pages of 4 KiB and 2 MiB, and lists the largest that fit.
/// fn pin(memory: UserMemory<'_>, iova: u64) -> Result<(Umem, KVVec<DmaAddress>)> {
///     let (mut umem, mut pages) = (memory.pin()?, KVVec::new());
///     for page in umem.blocks(1 << 12 | 1 << 21, iova).ok_or(EINVAL)? {
///         pages.push(page, GFP_KERNEL)?;
///     }
///     Ok((umem, pages))
/// }
/// ```
pub struct Umem {
    raw: NonNull<bindings::ib_umem>,
}

// SAFETY: A umem can be released by any thread.
unsafe impl Send for Umem {}
// SAFETY: A shared reference only reads what does not change.
unsafe impl Sync for Umem {}

impl Umem {
    /// # Safety
    ///
    /// `raw` is null, an error, or a new umem of a registered device that no one else owns.
    unsafe fn from_raw(raw: *mut bindings::ib_umem) -> Result<Self> {
        let raw = NonNull::new(from_err_ptr(raw)?).ok_or(EINVAL)?;
        let umem = Self { raw };
        // SAFETY: The device is registered, so its state has a reference to the binding.
        let binding = unsafe { ArcBorrow::from_raw(umem.binding()) };
        core::mem::forget(Arc::from(binding));
        for device in umem.devices() {
            // SAFETY: The `ib_device` is registered, so both are valid.
            unsafe { bindings::get_device(device) };
        }
        // INVARIANT: The umem is ours, and the references have been taken.
        Ok(umem)
    }

    fn binding(&self) -> *const Binding {
        // SAFETY: The umem and its `ib_device` are valid, and that has been registered.
        unsafe { device::binding_of((*self.raw.as_ptr()).ibdev) }
    }

    /// What releasing it needs: the `ib_device`, and the parent that it is mapped for.
    fn devices(&self) -> [*mut bindings::device; 2] {
        // SAFETY: The umem and its `ib_device` are valid, and neither field changes.
        unsafe {
            let device = (*self.raw.as_ptr()).ibdev;
            [bindings::ib_device_dev(device), (*device).dma_device]
        }
    }

    /// The length in bytes.
    pub fn length(&self) -> u64 {
        // SAFETY: By the type's invariant.
        unsafe { (*self.raw.as_ptr()).length as u64 }
    }

    /// The DMA address of the first byte. Only the rest of its page is sure to follow it.
    pub fn start(&self) -> DmaAddress {
        // SAFETY: By the type's invariant. A pinned umem has at least one mapped entry.
        unsafe { bindings::ib_umem_start_dma_addr(self.raw.as_ptr()) }
    }

    /// Whether all of it follows [`Self::start`].
    pub fn is_contiguous(&mut self) -> bool {
        // SAFETY: By the type's invariant, and `&mut self` allows it to store an `iova`.
        unsafe { bindings::ib_umem_is_contiguous(self.raw.as_ptr()) }
    }

    /// Cuts the memory into the largest blocks that suit a region which starts at `iova`.
    ///
    /// `sizes` has a bit for each size that the device can use. `None` if none of them will do.
    pub fn blocks(&mut self, sizes: u64, iova: u64) -> Option<Blocks<'_>> {
        let raw = self.raw.as_ptr();
        // The core rounds the region's end up to a block, and warns of a set without small sizes.
        let small = (sizes as usize).trailing_zeros() <= PAGE_SIZE.ilog2();
        iova.checked_add(self.length()).filter(|_| small)?;
        // SAFETY: By the type's invariant, and `&mut self` allows it to store `iova`.
        let size = unsafe { bindings::ib_umem_find_best_pgsz(raw, sizes as c_ulong, iova) };
        let shift = size.checked_ilog2()?;
        // SAFETY: By the type's invariant. The size is one that suits the umem.
        let (table, start, left) = unsafe {
            (
                &(*raw).sgt_append.sgt,
                (*raw).address % PAGE_SIZE,
                bindings::ib_umem_num_dma_blocks(raw, size),
            )
        };
        let skip = (start >> shift << shift) as u64;
        Some(Blocks {
            // INVARIANT: A umem's table is mapped, and stays as it is while the umem is borrowed.
            ranges: Ranges {
                entry: table.sgl,
                unread: table.nents as usize,
                batch: [[0; 2]; BATCH],
                next: BATCH,
                _umem: PhantomData,
            },
            address: 0,
            rest: 0,
            skip,
            left,
            shift,
        })
    }
}

impl Drop for Umem {
    fn drop(&mut self) {
        // SAFETY: By the type's invariant we hold a reference, which is given up here.
        let binding = unsafe { Arc::from_raw(self.binding()) };
        let Some(_bound) = binding.hold() else {
            return;
        };
        let devices = self.devices();
        // SAFETY: By the type's invariant the umem and the references are ours. The parent that it
        // is mapped for is still bound.
        unsafe {
            bindings::ib_umem_release(self.raw.as_ptr());
            devices
                .into_iter()
                .for_each(|device| bindings::put_device(device));
        }
    }
}

/// How many entries of a scatterlist one call into C reads.
const BATCH: usize = 16;

/// The DMA address and length of each entry of a scatterlist.
///
/// # Invariants
///
/// `entry` is the first of `unread` mapped entries, which do not change for `'a`.
struct Ranges<'a> {
    entry: *mut bindings::scatterlist,
    unread: usize,
    /// From `next` on, those that have been read but not given out.
    batch: [[u64; 2]; BATCH],
    next: usize,
    _umem: PhantomData<&'a Umem>,
}

impl Iterator for Ranges<'_> {
    type Item = [u64; 2];

    #[inline(always)]
    fn next(&mut self) -> Option<[u64; 2]> {
        if self.next == BATCH {
            let count = self.unread.min(BATCH);
            self.next -= count;
            let room = self.batch[self.next..].as_mut_ptr();
            // SAFETY: By the type's invariant there are `count` entries, and `room` holds as many.
            // INVARIANT: It returns the entry after those.
            self.entry = unsafe { bindings::rdma_sg_read(self.entry, count, room) };
            self.unread -= count;
        }
        let range = *self.batch.get(self.next)?;
        self.next += 1;
        Some(range)
    }
}

/// The DMA addresses of a [`Umem`]'s blocks, in order.
///
/// The core's iterator costs a call for each block and the `kernel` crate's three for each entry,
/// which shows in a large region.
pub struct Blocks<'a> {
    ranges: Ranges<'a>,
    /// Where the walk is, and how many bytes its entry has from there on.
    address: u64,
    rest: u64,
    /// How far it is to the next block.
    skip: u64,
    left: usize,
    shift: u32,
}

impl Blocks<'_> {
    /// The logarithm of the blocks' size.
    pub fn shift(&self) -> u32 {
        self.shift
    }
}

impl Iterator for Blocks<'_> {
    type Item = DmaAddress;

    #[inline(always)]
    fn next(&mut self) -> Option<DmaAddress> {
        self.left = self.left.checked_sub(1)?;
        while self.skip >= self.rest {
            self.skip -= self.rest;
            [self.address, self.rest] = self.ranges.next()?;
        }
        self.address += self.skip;
        self.rest -= self.skip;
        let block = self.address >> self.shift << self.shift;
        self.skip = (1 << self.shift) - (self.address - block);
        Some(block)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.left, Some(self.left))
    }
}

impl ExactSizeIterator for Blocks<'_> {}
