// SPDX-License-Identifier: GPL-2.0

//! The mmap entries by which a process maps a driver's memory and a device's BAR pages.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use crate::{
    bindings,
    support::{BarPages, Caching, SharedPages}, //
};
use core::ptr::NonNull;
use kernel::{
    error::to_result,
    page::{PAGE_SHIFT, PAGE_SIZE},
    prelude::*,
    sync::Arc,
    types::Opaque, //
};

/// Pages that a process can map. See [`mmap_entry_insert`](crate::Caller::mmap_entry_insert).
pub enum Mappable<'a> {
    /// Memory that the device reaches by DMA, such as a ring.
    Memory(Arc<SharedPages>),
    /// Pages of one of the device's BARs, such as a doorbell's.
    Bar(BarPages<'a>),
}

impl From<Arc<SharedPages>> for Mappable<'_> {
    fn from(pages: Arc<SharedPages>) -> Self {
        Self::Memory(pages)
    }
}

impl<'a> From<BarPages<'a>> for Mappable<'a> {
    fn from(pages: BarPages<'a>) -> Self {
        Self::Bar(pages)
    }
}

/// What an [`Entry`] maps.
enum Backing {
    Memory(Arc<SharedPages>),
    /// Pages of a BAR of the device's parent, which stays bound for as long as there are contexts.
    Bar {
        pfn: c_ulong,
        caching: Caching,
    },
}

/// A `struct rdma_user_mmap_entry`. The RDMA core counts its references, and calls [`mmap_free`]
/// when the last one is gone.
#[repr(C)]
struct Entry {
    core: Opaque<bindings::rdma_user_mmap_entry>,
    backing: Backing,
    /// The entry that was inserted before this one, for the same object.
    next: Option<NonNull<Entry>>,
}

/// The mmap entries of one object, as a linked list. Dropping the list removes the entries from
/// their context.
///
/// # Invariants
///
/// Each entry of the list is inserted in a live context (one that has not been destroyed), and the
/// list holds a reference to the entry.
#[derive(Default)]
pub(crate) struct Mappings {
    first: Option<NonNull<Entry>>,
}

impl Mappings {
    /// Inserts an entry for `pages` in `context`, and returns its offset for `mmap`.
    ///
    /// # Safety
    ///
    /// `context` is a context of one of this crate's devices, and outlives `self`.
    pub(crate) unsafe fn insert(
        &mut self,
        context: *mut bindings::ib_ucontext,
        pages: Mappable<'_>,
    ) -> Result<u64> {
        let (length, backing) = match pages {
            Mappable::Memory(pages) => (pages.size(), Backing::Memory(pages)),
            Mappable::Bar(pages) => {
                // SAFETY: The context is valid.
                let parent = unsafe { parent_of(context) };
                if !pages.belongs_to(parent) {
                    return Err(EINVAL);
                }
                let backing = Backing::Bar {
                    pfn: (pages.start >> PAGE_SHIFT) as c_ulong,
                    caching: pages.caching,
                };
                (pages.size, backing)
            }
        };
        let entry = Entry {
            core: Opaque::zeroed(),
            backing,
            next: self.first,
        };
        let entry = NonNull::from(KBox::leak(KBox::new(entry, GFP_KERNEL)?));
        let raw = entry.as_ptr().cast::<bindings::rdma_user_mmap_entry>();

        // SAFETY: The context is valid, and the entry does not move until `mmap_free` frees it.
        let status = unsafe { bindings::rdma_user_mmap_entry_insert(context, raw, length) };
        if let Err(error) = to_result(status) {
            // SAFETY: The core has not taken the entry, so nothing else refers to it.
            unsafe { mmap_free(raw) };
            return Err(error);
        }
        // INVARIANT: The entry is inserted, and the list takes over its first reference.
        self.first = Some(entry);

        // SAFETY: The list holds a reference to the entry, whose offset is constant once inserted.
        let start_pgoff = unsafe { (*raw).start_pgoff };
        Ok((start_pgoff as u64) << PAGE_SHIFT)
    }
}

impl Drop for Mappings {
    fn drop(&mut self) {
        while let Some(entry) = self.first {
            // SAFETY: By the type's invariant, the list holds a reference to the entry.
            self.first = unsafe { (*entry.as_ptr()).next };
            // SAFETY: By the type's invariant, the entry is inserted in a live context. This gives
            // up the list's reference, and the list no longer leads to the entry.
            unsafe { bindings::rdma_user_mmap_entry_remove(entry.as_ptr().cast()) };
        }
    }
}

/// Returns the parent of a context's device.
///
/// # Safety
///
/// `context` is valid.
unsafe fn parent_of(context: *mut bindings::ib_ucontext) -> *mut bindings::device {
    // SAFETY: The context is valid, and its device does not change.
    let ib_device = unsafe { (*context).device };
    // SAFETY: A device outlives its contexts.
    let device = unsafe { bindings::ib_device_dev(ib_device) };
    // SAFETY: `device` is part of the `ib_device`, and its parent is constant after registration.
    unsafe { (*device).parent }
}

/// The `mmap_free` operation: frees an entry.
///
/// # Safety
///
/// `entry` is an [`Entry`] from [`Mappings::insert`] that nothing refers to any more.
pub(crate) unsafe extern "C" fn mmap_free(entry: *mut bindings::rdma_user_mmap_entry) {
    // SAFETY: `Mappings::insert` has leaked the entry from a `KBox`, and nothing refers to it.
    drop(unsafe { KBox::from_raw(entry.cast::<Entry>()) });
}

/// Maps the entry that the offset of `vma` names. Fails with `EINVAL` if there is no such entry, or
/// its size is not that of `vma`.
///
/// # Safety
///
/// `context` is a live context of one of this crate's devices, and `mmap` is setting up `vma` on
/// the context's file.
pub(crate) unsafe fn mmap(
    context: *mut bindings::ib_ucontext,
    vma: *mut bindings::vm_area_struct,
) -> Result {
    // SAFETY: The context and the VMA are valid.
    let entry = unsafe { bindings::rdma_user_mmap_entry_get(context, vma) };
    if entry.is_null() {
        return Err(EINVAL);
    }
    // SAFETY: The lookup has taken a reference to the entry, and checked the length of the VMA.
    let result = unsafe { map_entry(context, vma, entry) };
    // SAFETY: This gives up the reference that the lookup has taken.
    unsafe { bindings::rdma_user_mmap_entry_put(entry) };
    result
}

/// Maps the pages of `entry` into `vma`.
///
/// # Safety
///
/// `mmap` is setting up `vma` on the file of `context`, a live context of one of this crate's
/// devices. The caller holds a reference to `entry`, which is in `context` and has the length of
/// `vma`.
unsafe fn map_entry(
    context: *mut bindings::ib_ucontext,
    vma: *mut bindings::vm_area_struct,
    entry: *mut bindings::rdma_user_mmap_entry,
) -> Result {
    // SAFETY: Every entry in one of this crate's contexts is an `Entry`, and this one is alive.
    let backing = unsafe { &(*entry.cast::<Entry>()).backing };
    match backing {
        Backing::Bar { pfn, caching } => {
            let write_combining = *caching == Caching::WriteCombining;
            // SAFETY: The pages lie in a BAR of the parent. The core unmaps them when the device is
            // unregistered, which is before the parent is unbound.
            to_result(unsafe {
                bindings::rdma_user_mmap_entry_io(context, vma, *pfn, write_combining, entry)
            })
        }
        Backing::Memory(pages) => {
            // SAFETY: The VMA is valid, and nothing else changes it while `mmap` sets it up.
            let range = unsafe { &(*vma).__bindgen_anon_1 };
            // SAFETY: The union holds the VMA's range until the VMA is freed.
            let vm_start = unsafe { range.__bindgen_anon_1.vm_start };
            for (index, page) in pages.pages().enumerate() {
                let address = vm_start + index * PAGE_SIZE;
                // SAFETY: The address lies in the VMA, which has the length of the pages. The
                // mapping takes its own reference to the page, which holds only what the process
                // may see.
                to_result(unsafe { bindings::vm_insert_page(vma, address, page) })?;
            }
            Ok(())
        }
    }
}
