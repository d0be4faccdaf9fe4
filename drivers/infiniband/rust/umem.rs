// SPDX-License-Identifier: GPL-2.0

//! A process's memory, pinned and mapped for a device.

use crate::bindings;
use core::{marker::PhantomData, ptr::NonNull};
use kernel::{
    device,
    dma::DmaAddress,
    error::from_err_ptr,
    page::PAGE_SIZE,
    prelude::*,
    sync::aref::ARef, //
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
                bindings::rdma_rs_umem_get_va(device, start.try_into()?, length, access)
            },
            // SAFETY: Likewise. An `ib_umem_dmabuf` starts with its `ib_umem`.
            Source::DmaBuf { fd, offset } => unsafe {
                bindings::ib_umem_dmabuf_get_pinned(device, offset.try_into()?, length, fd, access)
                    .cast()
            },
        };
        let raw = NonNull::new(from_err_ptr(raw)?).ok_or(ENOMEM)?;
        // SAFETY: By the type's invariant the device is registered, so it and the one that does its
        // DMA are valid. `Builder::register` never leaves the second null.
        let devices = unsafe {
            [bindings::rdma_rs_device_of(device), (*device).dma_device]
                .map(|raw| device::Device::get_device(raw))
        };
        // INVARIANT: The memory has just been pinned, for that device.
        Ok(Umem {
            raw,
            _devices: devices,
        })
    }
}

/// Pinned memory. Dropping it unpins at once, so the device must be done with it by then.
///
/// # Invariants
///
/// `raw` is an `ib_umem` of our own, and `_devices` keep the `ib_device` that it points to and the
/// device that it is mapped for.
pub struct Umem {
    raw: NonNull<bindings::ib_umem>,
    _devices: [ARef<device::Device>; 2],
}

// SAFETY: A umem can be released by any thread.
unsafe impl Send for Umem {}
// SAFETY: A shared reference only reads what does not change.
unsafe impl Sync for Umem {}

impl Umem {
    /// The length in bytes.
    pub fn length(&self) -> u64 {
        // SAFETY: By the type's invariant.
        unsafe { (*self.raw.as_ptr()).length as u64 }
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
        // SAFETY: An iterator holds integers and a pointer. The size is one that suits the umem.
        let (iter, left) = unsafe {
            let mut iter = core::mem::zeroed();
            bindings::rdma_rs_block_iter_start(&mut iter, raw, size);
            (iter, bindings::rdma_rs_umem_num_dma_blocks(raw, size))
        };
        // INVARIANT: The iterator has just been started, and the umem is borrowed.
        Some(Blocks {
            iter,
            left,
            shift,
            _umem: PhantomData,
        })
    }
}

impl Drop for Umem {
    fn drop(&mut self) {
        // SAFETY: By the type's invariant.
        unsafe { bindings::ib_umem_release(self.raw.as_ptr()) };
    }
}

/// The DMA addresses of a [`Umem`]'s blocks, in order.
///
/// # Invariants
///
/// `iter` walks the scatterlist of a umem that lives for `'a`.
pub struct Blocks<'a> {
    iter: bindings::ib_block_iter,
    left: usize,
    shift: u32,
    _umem: PhantomData<&'a Umem>,
}

impl Blocks<'_> {
    /// The logarithm of the blocks' size.
    pub fn shift(&self) -> u32 {
        self.shift
    }
}

impl Iterator for Blocks<'_> {
    type Item = DmaAddress;

    fn next(&mut self) -> Option<DmaAddress> {
        self.left = self.left.checked_sub(1)?;
        let iter = &raw mut self.iter;
        // SAFETY: By the type's invariant.
        unsafe {
            bindings::rdma_rs_block_iter_next(iter)
                .then(|| bindings::rdma_rs_block_iter_address(iter))
        }
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.left, Some(self.left))
    }
}

impl ExactSizeIterator for Blocks<'_> {}
