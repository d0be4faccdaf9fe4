// SPDX-License-Identifier: GPL-2.0

//! The allocation of a memory region (MR), and what this crate keeps for one.
//!
//! The RDMA core allocates every other kind of object. It leaves MRs to the driver, so this module
//! allocates and frees them.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use super::object::{impl_core_object, Filled, Object, Place};
use crate::{bindings, values::mr::Keys};
use core::{mem::MaybeUninit, ptr};
use kernel::{prelude::*, sync::atomic::Atomic};

// Programs have thousands of MRs. So this crate's part, which many MRs do not need, is allocated
// apart. `Mappings = ()` saves the room for mmap entries, which an MR never has.
impl_core_object!(ib_mr, Extra = Option<KBox<Extra>>, Mappings = ());

/// This crate's part of an MR that is for fast registration, is paged on demand, or can be
/// reregistered.
pub(crate) struct Extra {
    /// The number of pages that `map_mr_sg` has set for the next fast registration.
    pub(crate) npages: Atomic<usize>,
    /// The address of the memory in the process. `None` for a dma-buf and for fast registration.
    pub(crate) start: Option<u64>,
    /// The access flags that the MR was registered with, which decided whether its pages were
    /// pinned for writing.
    pub(crate) initial_access: c_int,
    /// The access flags after the last reregistration.
    pub(crate) access: Atomic<c_int>,
    /// Whether a reregistration has replaced the MR. The driver has then agreed to deregister it.
    pub(crate) is_replaced: Atomic<bool>,
    /// The paging state of an on-demand paging MR.
    #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
    pub(crate) odp: Option<super::odp::Attachment>,
}

impl Extra {
    pub(crate) fn new(start: Option<u64>, access: c_int) -> Self {
        Self {
            npages: Atomic::new(0),
            start,
            initial_access: access,
            access: Atomic::new(access),
            is_replaced: Atomic::new(false),
            #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
            odp: None,
        }
    }
}

/// Allocates an MR, and has `init_data` set its keys and make the driver's part, which is an `M`.
///
/// The result is *live*, which means that its Rust part (`extra` and the `M`) is initialized, until
/// it is given to [`destroy`]. Its C part, the `struct ib_mr`, is zeroed but for the keys.
pub(crate) fn create<M>(
    extra: Option<Extra>,
    init_data: impl FnOnce(&mut Keys, Place<'_, M>) -> Result<Filled>,
) -> Result<*mut bindings::ib_mr> {
    let mut allocation = KBox::<Object<bindings::ib_mr, M>>::new_uninit(GFP_KERNEL | __GFP_ZERO)?;
    let extra = match extra {
        Some(extra) => Some(KBox::new(extra, GFP_KERNEL)?),
        None => None,
    };
    let mr = allocation.as_mut_ptr().cast::<bindings::ib_mr>();
    let mut keys = Keys::default();
    // SAFETY: The allocation is new. On success it is leaked below, and so does not move.
    unsafe {
        Object::create(mr, ptr::null_mut(), extra, |_, place| {
            init_data(&mut keys, place)
        })
    }?;

    let mr = KBox::into_raw(allocation).cast::<bindings::ib_mr>();
    // SAFETY: The C part is zeroed, which is valid for an `ib_mr`, and nothing else refers to it.
    let core_part = unsafe { &mut *mr };
    core_part.lkey = keys.lkey;
    core_part.rkey = keys.rkey;
    Ok(mr)
}

/// Drops an MR, and frees it.
///
/// # Safety
///
/// `mr` is a live MR from [`create`] with the same `M`, and nothing uses it any more.
pub(crate) unsafe fn destroy<M>(mr: *mut bindings::ib_mr) {
    // SAFETY: The MR is live, and nothing uses it any more.
    unsafe { Object::<_, M>::destroy(mr) };
    let allocation = mr.cast::<MaybeUninit<Object<bindings::ib_mr, M>>>();
    // SAFETY: `create` has leaked the allocation from a `KBox` of this type.
    drop(unsafe { KBox::from_raw(allocation) });
}
