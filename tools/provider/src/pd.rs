// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Protection domains (PDs), parent domains and thread domains.
//!
//! The kernel knows only PDs. A *parent domain* can be used wherever its PD can, and adds two
//! optional things: an allocator for the memory of queues, and a *thread domain*, by which the
//! program promises to use the domain's objects from one thread at a time.

use crate::{
    bindings as c,
    command::UverbsBuffer,
    error::{
        EINVAL, ENOMEM, EOPNOTSUPP, Result, destroy_result, ensure, return_pointer, return_status,
        to_result,
    },
    object::{HeapBox, UseCount, UseCounted, UseRef, VerbsObject},
};
use std::{
    cell::UnsafeCell,
    ffi::{c_int, c_void},
    ptr,
};

/// What a parent domain's allocator returns to leave the allocation to the provider. bindgen cannot
/// translate the macro.
const IBV_ALLOCATOR_USE_DEFAULT: usize = usize::MAX;

/// The `resource_type` that tells a parent domain's allocator what the memory is for.
#[derive(Clone, Copy)]
#[repr(u64)]
pub(crate) enum ResourceType {
    Cq = c::FERRYDV_RES_TYPE_CQ,
    Qp = c::FERRYDV_RES_TYPE_QP,
    Srq = c::FERRYDV_RES_TYPE_SRQ,
}

/// A PD or a parent domain. A parent domain's `ibv_pd` has the kernel's handle of the underlying
/// PD.
#[repr(C)]
pub(crate) struct Pd {
    verbs: UnsafeCell<c::ibv_pd>,
    use_count: UseCount,
    /// `None` for a plain PD.
    parent_domain: Option<ParentDomain>,
}

/// What a parent domain has beyond a PD.
struct ParentDomain {
    /// Keeps the PD from being deallocated.
    _pd: UseRef<Pd>,
    td: Option<UseRef<Td>>,
    allocator: Option<Allocator>,
}

/// The program's callbacks from `struct ibv_parent_domain_init_attr`.
struct Allocator {
    alloc: unsafe extern "C" fn(
        pd: *mut c::ibv_pd,
        pd_context: *mut c_void,
        size: usize,
        alignment: usize,
        resource_type: u64,
    ) -> *mut c_void,
    free: unsafe extern "C" fn(
        pd: *mut c::ibv_pd,
        pd_context: *mut c_void,
        memory: *mut c_void,
        resource_type: u64,
    ),
    pd_context: *mut c_void,
}

/// A thread domain.
#[repr(C)]
struct Td {
    verbs: UnsafeCell<c::ibv_td>,
    use_count: UseCount,
}

// SAFETY: `Pd` is `repr(C)`, and its first field is an `ibv_pd` in an `UnsafeCell`.
unsafe impl VerbsObject for Pd {
    type Verbs = c::ibv_pd;
}

// SAFETY: `Td` is `repr(C)`, and its first field is an `ibv_td` in an `UnsafeCell`.
unsafe impl VerbsObject for Td {
    type Verbs = c::ibv_td;
}

// SAFETY: A `Pd` exists only in a `HeapBox`. `dealloc_pd` and `unimport_pd` check the count before
// they free it.
unsafe impl UseCounted for Pd {
    fn use_count(&self) -> &UseCount {
        &self.use_count
    }
}

// SAFETY: A `Td` exists only in a `HeapBox`, and `dealloc_td` checks the count before it frees it.
unsafe impl UseCounted for Td {
    fn use_count(&self) -> &UseCount {
        &self.use_count
    }
}

impl Pd {
    fn new(
        context: *mut c::ibv_context,
        handle: u32,
        parent_domain: Option<ParentDomain>,
    ) -> Result<HeapBox<Pd>> {
        HeapBox::new(Self {
            verbs: UnsafeCell::new(c::ibv_pd { context, handle }),
            use_count: UseCount::default(),
            parent_domain,
        })
    }

    /// Returns the PD that a verb's argument points to. Fails with `EINVAL` if `pd` is null or does
    /// not belong to `context`.
    ///
    /// # Safety
    ///
    /// `context` must belong to this provider, and `pd` must be null or a PD of any provider that
    /// is live for `'a`.
    pub(crate) unsafe fn in_context<'a>(
        context: *mut c::ibv_context,
        pd: *mut c::ibv_pd,
    ) -> Result<&'a Pd> {
        ensure(!pd.is_null(), EINVAL)?;
        // SAFETY: `pd` is not null, so it is live.
        ensure(unsafe { (*pd).context } == context, EINVAL)?;
        // SAFETY: `pd` is live, and belongs to a context of this provider.
        Ok(unsafe { Self::from_verbs(pd) })
    }

    /// Returns whether this is a parent domain with a thread domain.
    pub(crate) fn has_thread_domain(&self) -> bool {
        match &self.parent_domain {
            Some(parent_domain) => parent_domain.td.is_some(),
            None => false,
        }
    }

    fn allocator(&self) -> Option<&Allocator> {
        self.parent_domain.as_ref()?.allocator.as_ref()
    }

    /// Asks the program's allocator for memory. Returns `None` if there is no allocator, or if it
    /// leaves the allocation to the provider.
    pub(crate) fn allocate(
        &self,
        size: usize,
        alignment: usize,
        resource_type: ResourceType,
    ) -> Result<Option<*mut c_void>> {
        let Some(allocator) = self.allocator() else {
            return Ok(None);
        };
        let pd = self.as_verbs();
        let pd_context = allocator.pd_context;
        // SAFETY: The program has registered `alloc` to be called with this parent domain and its
        // `pd_context`.
        let memory =
            unsafe { (allocator.alloc)(pd, pd_context, size, alignment, resource_type as u64) };
        ensure(!memory.is_null(), ENOMEM)?;
        if memory.addr() == IBV_ALLOCATOR_USE_DEFAULT {
            return Ok(None);
        }
        Ok(Some(memory))
    }

    /// Gives memory back to the program's allocator.
    ///
    /// # Safety
    ///
    /// `memory` must come from [`Self::allocate`] on this PD for `resource_type`, and must not be
    /// used again.
    pub(crate) unsafe fn release(&self, memory: *mut c_void, resource_type: ResourceType) {
        let Some(allocator) = self.allocator() else {
            return;
        };
        let pd = self.as_verbs();
        // SAFETY: The program has registered `free` for the memory that its `alloc` returns, and
        // `memory` is such memory.
        unsafe { (allocator.free)(pd, allocator.pd_context, memory, resource_type as u64) };
    }
}

impl Allocator {
    /// Returns the allocator that `attr` asks for, if any.
    fn from_attr(attr: &c::ibv_parent_domain_init_attr) -> Result<Option<Self>> {
        if attr.comp_mask & c::IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS == 0 {
            return Ok(None);
        }
        let pd_context = if attr.comp_mask & c::IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT != 0 {
            attr.pd_context
        } else {
            ptr::null_mut()
        };
        Ok(Some(Self {
            alloc: attr.alloc.ok_or(EINVAL)?,
            free: attr.free.ok_or(EINVAL)?,
            pd_context,
        }))
    }
}

/// Implements `ibv_alloc_pd()`.
///
/// # Safety
///
/// `context` must be an open context of this provider.
pub(crate) unsafe extern "C" fn alloc_pd(context: *mut c::ibv_context) -> *mut c::ibv_pd {
    return_pointer(|| {
        // The handle is 0 until `ibv_cmd_alloc_pd()` fills it in.
        let pd = Pd::new(context, 0, None)?;
        let mut cmd = UverbsBuffer::core_only();
        let mut resp = UverbsBuffer::core_only();
        // SAFETY: `context` is open, `pd` is new, and each buffer is passed with its size.
        to_result(unsafe {
            c::ibv_cmd_alloc_pd(
                context,
                pd.verbs_ptr(),
                cmd.as_mut_ptr(),
                cmd.size(),
                resp.as_mut_ptr(),
                resp.size(),
            )
        })?;
        Ok(pd.into_verbs())
    })
}

/// Implements `ibv_alloc_parent_domain()`.
///
/// # Safety
///
/// `context` must be an open context of this provider. `attr` must be readable, and the PD and the
/// thread domain in it null or live.
pub(crate) unsafe extern "C" fn alloc_parent_domain(
    context: *mut c::ibv_context,
    attr: *mut c::ibv_parent_domain_init_attr,
) -> *mut c::ibv_pd {
    const SUPPORTED_COMP_MASK: u32 =
        c::IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | c::IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT;

    // SAFETY: `attr` is readable.
    let attr = unsafe { &*attr };
    return_pointer(|| {
        // SAFETY: `context` belongs to this provider, and `attr.pd` is null or live.
        let pd = unsafe { Pd::in_context(context, attr.pd) }?;
        ensure(attr.comp_mask & !SUPPORTED_COMP_MASK == 0, EOPNOTSUPP)?;
        let mut td = None;
        if !attr.td.is_null() {
            // SAFETY: `attr.td` is not null, so it is live.
            ensure(unsafe { (*attr.td).context } == context, EINVAL)?;
            // SAFETY: `attr.td` is live, and belongs to a context of this provider.
            td = Some(UseRef::new(unsafe { Td::from_verbs(attr.td) }));
        }
        let allocator = Allocator::from_attr(attr)?;
        // SAFETY: `attr.pd` is live, and its handle never changes.
        let handle = unsafe { (*attr.pd).handle };
        let parent_domain = ParentDomain {
            _pd: UseRef::new(pd),
            td,
            allocator,
        };
        Ok(Pd::new(context, handle, Some(parent_domain))?.into_verbs())
    })
}

/// Implements `ibv_dealloc_pd()`, for a PD or a parent domain.
///
/// # Safety
///
/// `ibv_pd` must be a live PD of this provider, and must not be used again if this succeeds.
pub(crate) unsafe extern "C" fn dealloc_pd(ibv_pd: *mut c::ibv_pd) -> c_int {
    return_status(|| {
        // SAFETY: `ibv_pd` is a live PD of this provider.
        let pd = unsafe { Pd::from_verbs(ibv_pd) };
        pd.use_count.ensure_unused()?;
        // A parent domain has no object of its own in the kernel.
        if pd.parent_domain.is_none() {
            // SAFETY: `ibv_pd` is live.
            destroy_result(unsafe { c::ibv_cmd_dealloc_pd(ibv_pd) })?;
        }
        // SAFETY: `ibv_pd` comes from `into_verbs`. No other object uses it, and the program does
        // not use it again.
        unsafe { Pd::free(ibv_pd) };
        Ok(())
    })
}

/// Implements `ibv_import_pd()`. The kernel has no command that queries a PD, so a wrong handle is
/// noticed only when the PD is used.
pub(crate) extern "C" fn import_pd(context: *mut c::ibv_context, pd_handle: u32) -> *mut c::ibv_pd {
    return_pointer(|| Ok(Pd::new(context, pd_handle, None)?.into_verbs()))
}

/// Implements `ibv_unimport_pd()`. That verb cannot fail, so a PD that is still in use is leaked.
///
/// # Safety
///
/// `ibv_pd` must be a live PD of this provider, and must not be used again.
pub(crate) unsafe extern "C" fn unimport_pd(ibv_pd: *mut c::ibv_pd) {
    // SAFETY: `ibv_pd` is a live PD of this provider.
    let pd = unsafe { Pd::from_verbs(ibv_pd) };
    if pd.use_count.ensure_unused().is_ok() {
        // SAFETY: `ibv_pd` comes from `into_verbs`. No other object uses it, and the program does
        // not use it again.
        unsafe { Pd::free(ibv_pd) };
    }
}

/// Implements `ibv_alloc_td()`.
///
/// # Safety
///
/// `attr` must be readable.
pub(crate) unsafe extern "C" fn alloc_td(
    context: *mut c::ibv_context,
    attr: *mut c::ibv_td_init_attr,
) -> *mut c::ibv_td {
    // SAFETY: `attr` is readable.
    let comp_mask = unsafe { (*attr).comp_mask };
    return_pointer(|| {
        ensure(comp_mask == 0, EOPNOTSUPP)?;
        let td = HeapBox::new(Td {
            verbs: UnsafeCell::new(c::ibv_td { context }),
            use_count: UseCount::default(),
        })?;
        Ok(td.into_verbs())
    })
}

/// Implements `ibv_dealloc_td()`.
///
/// # Safety
///
/// `ibv_td` must come from [`alloc_td`], and must not be used again if this succeeds.
pub(crate) unsafe extern "C" fn dealloc_td(ibv_td: *mut c::ibv_td) -> c_int {
    return_status(|| {
        // SAFETY: `ibv_td` is a live thread domain of this provider.
        let td = unsafe { Td::from_verbs(ibv_td) };
        td.use_count.ensure_unused()?;
        // SAFETY: `alloc_td` got `ibv_td` from `into_verbs`. No parent domain uses it, and the
        // program does not use it again.
        unsafe { Td::free(ibv_td) };
        Ok(())
    })
}
