// SPDX-License-Identifier: GPL-2.0

//! Memory and BAR pages that a process maps.

use crate::{
    bindings,
    device::Device,
    object::status,
    support::{BarPages, SharedPages},
    Operations,
    Refused, //
};
use core::ptr::NonNull;
use kernel::{
    error::to_result,
    page::{PAGE_SHIFT, PAGE_SIZE},
    prelude::*,
    sync::Arc,
    types::Opaque, //
};

/// Something that a process can map. See [`Caller::share`](crate::Caller::share).
#[non_exhaustive]
pub enum Mappable {
    /// Memory that the device reaches too.
    Memory(Arc<SharedPages>),
    /// Pages of the device.
    Bar(BarPages),
}

impl From<Arc<SharedPages>> for Mappable {
    fn from(pages: Arc<SharedPages>) -> Self {
        Self::Memory(pages)
    }
}

impl From<BarPages> for Mappable {
    fn from(pages: BarPages) -> Self {
        Self::Bar(pages)
    }
}

/// Counted by the core, which hands it to [`free`] at the end.
#[repr(C)]
struct Entry {
    core: Opaque<bindings::rdma_user_mmap_entry>,
    what: Mappable,
    /// The one that its object had before it.
    next: Option<NonNull<Entry>>,
}

/// The entries of one object, which are removed with it.
///
/// # Invariants
///
/// Each entry of the list is inserted in a live context, and this holds its first reference.
#[derive(Default)]
pub(crate) struct Mappings(Option<NonNull<Entry>>);

impl Mappings {
    /// # Safety
    ///
    /// `context` is a context of one of this crate's devices, and outlives `self`.
    pub(crate) unsafe fn add(
        &mut self,
        context: *mut bindings::ib_ucontext,
        what: Mappable,
    ) -> Result<u64> {
        let length = match &what {
            Mappable::Memory(pages) => pages.size(),
            Mappable::Bar(pages) => pages.size,
        };

        let entry = KBox::new(
            Entry {
                core: Opaque::zeroed(),
                what,
                next: self.0,
            },
            GFP_KERNEL,
        )?;
        let raw = NonNull::from(KBox::leak(entry)).cast();
        // SAFETY: The context is live, and the entry stays where it is until `free`.
        let inserted = to_result(unsafe {
            bindings::rdma_user_mmap_entry_insert(context, raw.as_ptr(), length)
        });
        // SAFETY: The core has not taken the entry.
        inserted.inspect_err(|_| unsafe { free(raw.as_ptr()) })?;
        // INVARIANT: The entry is inserted.
        self.0 = Some(raw.cast());
        // SAFETY: We hold a reference, and the field no longer changes.
        Ok((unsafe { (*raw.as_ptr()).start_pgoff } as u64) << PAGE_SHIFT)
    }
}

impl Drop for Mappings {
    fn drop(&mut self) {
        while let Some(entry) = self.0 {
            // SAFETY: By the type's invariant we read and then give up an entry that we hold a
            // reference to, in a live context.
            unsafe {
                self.0 = (*entry.as_ptr()).next;
                bindings::rdma_user_mmap_entry_remove(entry.as_ptr().cast());
            }
        }
    }
}

/// # Safety
///
/// `entry` is an [`Entry`] from [`Mappings::add`] that nothing refers to any more.
pub(crate) unsafe extern "C" fn free(entry: *mut bindings::rdma_user_mmap_entry) {
    // SAFETY: The entry was leaked from a `KBox`.
    drop(unsafe { KBox::from_raw(entry.cast::<Entry>()) });
}

/// # Safety
///
/// `vma` is being set up by `mmap` on `context`, and is exactly as long as `entry`, to which the
/// caller holds a reference.
unsafe fn map(
    context: *mut bindings::ib_ucontext,
    vma: *mut bindings::vm_area_struct,
    entry: *mut bindings::rdma_user_mmap_entry,
) -> Result {
    // SAFETY: All entries of this crate's contexts are `Entry`s.
    match unsafe { &(*entry.cast::<Entry>()).what } {
        Mappable::Bar(pages) => {
            let frame = (pages.start >> PAGE_SHIFT) as c_ulong;
            // SAFETY: The frames lie in a BAR. The core unmaps them when the device is removed.
            to_result(unsafe {
                bindings::rdma_user_mmap_entry_io(context, vma, frame, pages.combine, entry)
            })
        }
        Mappable::Memory(pages) => {
            // SAFETY: The caller has the area to itself.
            let start = unsafe { (*vma).__bindgen_anon_1.__bindgen_anon_1.vm_start };
            pages.pages().enumerate().try_for_each(|(index, page)| {
                // SAFETY: The address is in the area. The mapping takes its own reference to the
                // page, which holds nothing but what the process may see.
                to_result(unsafe { bindings::vm_insert_page(vma, start + index * PAGE_SIZE, page) })
            })
        }
    }
}

/// # Safety
///
/// Only for the core to call, as the operation of this name of a [`Device<T>`].
pub(crate) unsafe extern "C" fn mmap<T: Operations>(
    context: *mut bindings::ib_ucontext,
    vma: *mut bindings::vm_area_struct,
) -> c_int {
    // SAFETY: The core passes a live context and the area that is being set up.
    let entry = unsafe { bindings::rdma_user_mmap_entry_get(context, vma) };
    let mut result = Err(EINVAL);
    if !entry.is_null() {
        // SAFETY: The look-up has checked the area's length and given us a reference.
        unsafe {
            result = map(context, vma, entry);
            bindings::rdma_user_mmap_entry_put(entry);
        }
    }
    status(result.inspect_err(|_| {
        // SAFETY: The context's device is the one whose operation is running.
        unsafe { Device::<T>::driver((*context).device) }.note_refusal(Refused::Mmap)
    }))
}
