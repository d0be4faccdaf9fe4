// SPDX-License-Identifier: GPL-2.0

//! A process's memory, pinned and mapped for a device's DMA.
//!
//! C header: [`include/rdma/ib_umem.h`](srctree/include/rdma/ib_umem.h)

mod dma_blocks;

pub use dma_blocks::DmaBlocks;

use super::binding::{Binding, DeviceHeader};
use crate::bindings;
use core::{marker::PhantomData, ptr::NonNull};
use kernel::{
    dma::DmaAddress,
    error::from_err_ptr,
    page::PAGE_SIZE,
    prelude::*,
    sync::{Arc, ArcBorrow}, //
};

/// Where the memory starts that a process wants to register.
#[derive(Clone, Copy)]
pub(crate) enum Source {
    /// At a virtual address of the process.
    Address(u64),
    /// At an offset in the dma-buf that a file descriptor of the process names.
    DmaBuf { fd: c_int, offset: u64 },
}

/// The memory that a process wants to register: a range of its addresses, or of a dma-buf.
///
/// # Invariants
///
/// `device` is one of this crate's devices, and is registered for `'a`. The value stays on the
/// thread of the process's system call.
pub struct UserMemory<'a> {
    device: *mut bindings::ib_device,
    source: Source,
    length: u64,
    access: c_int,
    _system_call: PhantomData<&'a ()>,
}

impl UserMemory<'_> {
    /// # Safety
    ///
    /// `device` is one of this crate's devices. It stays registered for as long as the result
    /// lives, which is no longer than the running system call.
    pub(crate) unsafe fn new(
        device: *mut bindings::ib_device,
        source: Source,
        length: u64,
        access: c_int,
    ) -> Self {
        // INVARIANT: The device is registered, and the raw pointer keeps the value on this thread.
        Self {
            device,
            source,
            length,
            access,
            _system_call: PhantomData,
        }
    }

    /// Pins the memory for the access that the process has asked for, and counts pages that are not
    /// a dma-buf's against the process's `RLIMIT_MEMLOCK`.
    #[doc(alias = "ib_umem_get_va", alias = "ib_umem_dmabuf_get_pinned")]
    pub fn pin(self) -> Result<Umem> {
        let length = self.length.try_into()?;
        let raw = match self.source {
            Source::Address(start) => {
                let start = start.try_into()?;
                // SAFETY: By the type's invariant the device is registered, and this is the
                // process's thread. The function checks the range.
                unsafe { bindings::ib_umem_get_va(self.device, start, length, self.access) }
            }
            Source::DmaBuf { fd, offset } => {
                let offset = offset.try_into()?;
                // SAFETY: By the type's invariant the device is registered, and this is the
                // process's thread. The function checks the file and the range.
                let dmabuf = unsafe {
                    bindings::ib_umem_dmabuf_get_pinned(
                        self.device,
                        offset,
                        length,
                        fd,
                        self.access,
                    )
                };
                // An `ib_umem_dmabuf` starts with its `ib_umem`.
                dmabuf.cast()
            }
        };
        // SAFETY: `raw` is an error or a new umem. By the type's invariant, its device is one of
        // this crate's and is registered.
        unsafe { Umem::from_raw(raw) }
    }

    /// Like [`Self::pin`], but returns `None` for a length of 0, which the RDMA core would refuse.
    pub fn pin_unless_empty(mut self) -> Result<Option<Umem>> {
        if self.length > 0 {
            return Ok(Some(self.pin()?));
        }
        if let Source::DmaBuf { fd, .. } = self.source {
            // Even for a length of 0, the file must be a dma-buf. Pinning its first byte checks
            // that.
            self.source = Source::DmaBuf { fd, offset: 0 };
            self.length = 1;
            drop(self.pin()?);
        }
        Ok(None)
    }
}

/// The ioctl attributes that describe a [`UserBuffer`].
#[derive(Clone, Copy)]
pub(crate) enum BufferAttr {
    /// The core's attributes for the ring of a new CQ.
    CqRing,
    /// The attribute with this ID, which holds a `struct ib_uverbs_buffer_desc`.
    Desc(u16),
}

/// Memory that a process offers for the device to write, such as a CQ's ring or a counter.
///
/// # Invariants
///
/// `attrs` belongs to the running system call, which outlasts `'a` and has a context of one of this
/// crate's devices. That system call's ioctl method declares the attributes of `attr`.
pub struct UserBuffer<'a> {
    attrs: *mut bindings::uverbs_attr_bundle,
    attr: BufferAttr,
    _system_call: PhantomData<&'a ()>,
}

impl UserBuffer<'_> {
    /// # Safety
    ///
    /// `attrs` belongs to the running system call, which outlasts the result and has a context of
    /// one of this crate's devices. That system call's ioctl method declares the attributes of
    /// `attr`.
    pub(crate) unsafe fn new(attrs: *mut bindings::uverbs_attr_bundle, attr: BufferAttr) -> Self {
        // INVARIANT: The safety requirements are the invariants.
        Self {
            attrs,
            attr,
            _system_call: PhantomData,
        }
    }

    /// Pins the whole buffer. Fails with `EINVAL` if it has fewer than `min_size` bytes.
    #[doc(alias = "ib_umem_get_attr", alias = "ib_umem_get_cq_buf")]
    pub fn pin(self, min_size: usize) -> Result<Umem> {
        let attrs = self.attrs;
        // SAFETY: By the type's invariant, the bundle is valid.
        let udata = unsafe { bindings::uverbs_attr_bundle_udata(attrs) };
        // SAFETY: The udata is part of a bundle.
        let context = unsafe { bindings::ib_udata_context(udata) };
        // SAFETY: By the type's invariant the call has a context, whose device does not change.
        let device = unsafe { (*context).device };

        let access = bindings::ib_access_flags_IB_ACCESS_LOCAL_WRITE as c_int;
        let raw = match self.attr {
            // SAFETY: By the type's invariant, the running call's method declares the attribute.
            BufferAttr::Desc(id) => unsafe {
                bindings::ib_umem_get_attr(device, attrs, id, min_size, access)
            },
            // SAFETY: By the type's invariant, the running call creates a CQ.
            BufferAttr::CqRing => unsafe {
                bindings::ib_umem_get_cq_buf(device, attrs, min_size, access)
            },
        };
        // SAFETY: `raw` is null, an error or a new umem. Its device is one of this crate's, and the
        // core keeps it registered until the system call ends.
        unsafe { Umem::from_raw(raw) }
    }
}

/// Pinned memory of a process: `struct ib_umem`.
///
/// Dropping it unpins the memory at once, so the device must be done with the memory by then.
///
/// If the `Umem` is dropped after the device's parent (its PCI function, say) has been unbound, the
/// memory is leaked. The parent may be in another IOMMU domain by then, where the same addresses
/// belong to another mapping.
///
/// # Invariants
///
/// This value owns the `ib_umem` at `raw`, which belongs to one of this crate's devices. It holds a
/// reference to the `ib_device`, to its DMA device and to the `Binding` that tracks whether the
/// parent is bound. It reaches all three through `raw`, so that it takes no more room than a
/// pointer.
///
/// # Examples
///
/// ```
/// use kernel::{dma::DmaAddress, sizes::{SZ_2M, SZ_4K}};
/// use rdma::{Umem, UserMemory};
///
/// /// Pins an MR for a device with pages of 4 KiB and 2 MiB, and lists the largest that fit.
/// fn pin(memory: UserMemory<'_>, iova: u64) -> Result<(Umem, KVVec<DmaAddress>)> {
///     let mut umem = memory.pin()?;
///     let mut pages = KVVec::new();
///     for page in umem.dma_blocks((SZ_4K | SZ_2M) as u64, iova).ok_or(EINVAL)? {
///         pages.push(page, GFP_KERNEL)?;
///     }
///     Ok((umem, pages))
/// }
/// ```
pub struct Umem {
    raw: NonNull<bindings::ib_umem>,
}

// SAFETY: Any thread can release a umem.
unsafe impl Send for Umem {}
// SAFETY: The methods that take `&self` read only fields that do not change.
unsafe impl Sync for Umem {}

impl Umem {
    /// Takes over the result of one of the `ib_umem_get` functions.
    ///
    /// # Safety
    ///
    /// `raw` is null, an error pointer, or a new umem that nothing else owns. The umem's device is
    /// one of this crate's, and is registered.
    unsafe fn from_raw(raw: *mut bindings::ib_umem) -> Result<Self> {
        let raw = NonNull::new(from_err_ptr(raw)?).ok_or(EINVAL)?;
        // INVARIANT: The umem is ours. Nothing below can fail before the references are taken.
        let umem = Self { raw };
        // SAFETY: The pointer is from `Arc::as_ptr`, and the state of the registered device holds
        // a reference.
        let binding = unsafe { ArcBorrow::from_raw(umem.binding()) };
        // Take a reference to the binding without storing it. `drop` gives it up.
        core::mem::forget(Arc::from(binding));
        for device in umem.devices() {
            // SAFETY: The `ib_device` is registered, so both it and its parent are alive.
            unsafe { bindings::get_device(device) };
        }
        Ok(umem)
    }

    fn ib_device(&self) -> *mut bindings::ib_device {
        // SAFETY: By the type's invariant the umem is valid, and its device does not change.
        unsafe { (*self.raw.as_ptr()).ibdev }
    }

    fn binding(&self) -> *const Binding {
        // SAFETY: By the type's invariant, the device is one of this crate's and is allocated. It
        // was registered when the umem was made.
        unsafe { DeviceHeader::binding(self.ib_device()) }
    }

    /// Returns the devices that releasing the umem uses: the `ib_device`, and its DMA device.
    fn devices(&self) -> [*mut bindings::device; 2] {
        let ib_device = self.ib_device();
        // SAFETY: By the type's invariant, the `ib_device` is allocated.
        let device = unsafe { bindings::ib_device_dev(ib_device) };
        // SAFETY: The `ib_device` is allocated, and its DMA device is constant after registration.
        let dma_device = unsafe { (*ib_device).dma_device };
        [device, dma_device]
    }

    /// Returns the length of the memory, in bytes.
    pub fn length(&self) -> u64 {
        // SAFETY: By the type's invariant the umem is valid, and its length does not change.
        let length = unsafe { (*self.raw.as_ptr()).length };
        length as u64
    }

    /// Returns the DMA address of the first byte. Only the rest of that byte's page is sure to be
    /// contiguous with it.
    pub fn start_dma_addr(&self) -> DmaAddress {
        // SAFETY: By the type's invariant the umem is valid. A pinned umem has a mapped entry.
        unsafe { bindings::ib_umem_start_dma_addr(self.raw.as_ptr()) }
    }

    /// Returns whether the memory is one range of DMA addresses.
    pub fn is_contiguous(&mut self) -> bool {
        // SAFETY: By the type's invariant the umem is valid. The function writes the umem's `iova`,
        // which `&mut self` allows.
        unsafe { bindings::ib_umem_is_contiguous(self.raw.as_ptr()) }
    }

    /// Divides the memory into the largest blocks that suit an MR which starts at `iova`.
    ///
    /// `pgsz_bitmap` has a bit set for each page size that the device supports. Returns `None` if
    /// none of those sizes will do, or if all of them are larger than the CPU's pages.
    #[doc(
        alias = "ib_umem_find_best_pgsz",
        alias = "rdma_umem_for_each_dma_block"
    )]
    pub fn dma_blocks(&mut self, pgsz_bitmap: u64, iova: u64) -> Option<DmaBlocks<'_>> {
        // `ib_umem_num_dma_blocks`, which counts the blocks, does not check `iova + length` for
        // overflow, so that is checked here.
        let smallest_shift = pgsz_bitmap.trailing_zeros();
        if smallest_shift > PAGE_SIZE.ilog2() || iova.checked_add(self.length()).is_none() {
            return None;
        }
        let raw = self.raw.as_ptr();
        // SAFETY: By the type's invariant the umem is valid. The function writes the umem's `iova`,
        // which `&mut self` allows.
        let page_size =
            unsafe { bindings::ib_umem_find_best_pgsz(raw, pgsz_bitmap as c_ulong, iova) };
        if page_size == 0 {
            return None;
        }
        // SAFETY: `ib_umem_find_best_pgsz` has just chosen the size for this umem.
        Some(unsafe { DmaBlocks::new(self, page_size) })
    }
}

impl Drop for Umem {
    fn drop(&mut self) {
        // SAFETY: By the type's invariant `self` holds a reference, which is given up here.
        let binding = unsafe { Arc::from_raw(self.binding()) };
        // If the parent has been unbound, the umem is leaked on purpose.
        let Some(_bound) = binding.try_keep_bound() else {
            return;
        };
        let devices = self.devices();
        // SAFETY: By the type's invariant `self` owns the umem. The parent that it is mapped for
        // stays bound while `_bound` lives.
        unsafe { bindings::ib_umem_release(self.raw.as_ptr()) };
        for device in devices {
            // SAFETY: By the type's invariant `self` holds a reference, which is given up here.
            unsafe { bindings::put_device(device) };
        }
    }
}
