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
pub enum Mappable<'a> {
    /// Memory that the device reaches too.
    Memory(Arc<SharedPages>),
    /// Pages of the device.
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

/// What an entry maps.
enum Backing {
    Memory(Arc<SharedPages>),
    /// Pages of a BAR of the device's parent, which stays bound for as long as there are contexts.
    Bar {
        first_frame: c_ulong,
        combine: bool,
    },
}

/// Counted by the core, which hands it to [`free`] at the end.
#[repr(C)]
struct Entry {
    core: Opaque<bindings::rdma_user_mmap_entry>,
    backing: Backing,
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
        what: Mappable<'_>,
    ) -> Result<u64> {
        let (length, backing) = match what {
            Mappable::Memory(pages) => (pages.size(), Backing::Memory(pages)),
            Mappable::Bar(pages) => {
                // SAFETY: The context is live, and so is its device, whose parent does not change.
                let parent = unsafe { (*bindings::ib_device_dev((*context).device)).parent };
                if !pages.belongs_to(parent) {
                    return Err(EINVAL);
                }
                let backing = Backing::Bar {
                    first_frame: (pages.start >> PAGE_SHIFT) as c_ulong,
                    combine: pages.combine,
                };
                (pages.size, backing)
            }
        };

        let entry = KBox::new(
            Entry {
                core: Opaque::zeroed(),
                backing,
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
    match unsafe { &(*entry.cast::<Entry>()).backing } {
        &Backing::Bar {
            first_frame,
            combine,
        } => {
            // SAFETY: The frames lie in a BAR of the parent. The core unmaps them when the device
            // is unregistered, which is before the parent is unbound.
            to_result(unsafe {
                bindings::rdma_user_mmap_entry_io(context, vma, first_frame, combine, entry)
            })
        }
        Backing::Memory(pages) => {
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
