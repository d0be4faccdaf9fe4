// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Protection domains, and the parent and thread domains that only this library knows of.

use crate::{
    bindings as c,
    command::Message,
    error::{EINVAL, ENOMEM, EOPNOTSUPP, Result, check, check_destroyed, ensure, pointer, status},
    memory::Purpose,
    object::{Counted, Heap, Held, Object, Users},
};
use std::{
    cell::UnsafeCell,
    ffi::{c_int, c_void},
    ptr,
};

/// `IBV_ALLOCATOR_USE_DEFAULT`.
const USE_DEFAULT: usize = usize::MAX;

/// A protection domain, or a parent domain that stands for one.
#[repr(C)]
pub(crate) struct Pd {
    verbs: UnsafeCell<c::ibv_pd>,
    users: Users,
    parent: Option<Parent>,
}

struct Parent {
    _pd: Held<Pd>,
    td: Option<Held<Td>>,
    allocator: Option<Allocator>,
}

struct Allocator {
    alloc: unsafe extern "C" fn(*mut c::ibv_pd, *mut c_void, usize, usize, u64) -> *mut c_void,
    free: unsafe extern "C" fn(*mut c::ibv_pd, *mut c_void, *mut c_void, u64),
    context: *mut c_void,
}

#[repr(C)]
struct Td {
    verbs: UnsafeCell<c::ibv_td>,
    users: Users,
}

// SAFETY: See its definition.
unsafe impl Object for Pd {
    type Verbs = c::ibv_pd;
}

// SAFETY: See its definition.
unsafe impl Object for Td {
    type Verbs = c::ibv_td;
}

// SAFETY: It is on the heap, and `dealloc` and `unimport` check.
unsafe impl Counted for Pd {
    fn users(&self) -> &Users {
        &self.users
    }
}

// SAFETY: It is on the heap, and `dealloc_td` checks.
unsafe impl Counted for Td {
    fn users(&self) -> &Users {
        &self.users
    }
}

impl Pd {
    fn new(context: *mut c::ibv_context, handle: u32, parent: Option<Parent>) -> Result<Heap<Pd>> {
        let verbs = UnsafeCell::new(c::ibv_pd { context, handle });
        Heap::new(Self {
            verbs,
            users: Users::default(),
            parent,
        })
    }

    /// The domain that an argument names, which must be of `context`.
    ///
    /// # Safety
    ///
    /// `context` is this provider's, and `pd` is null or lives for `'a`.
    pub(crate) unsafe fn of<'a>(
        context: *mut c::ibv_context,
        pd: *mut c::ibv_pd,
    ) -> Result<&'a Pd> {
        // SAFETY: By the caller's promise; and what is of our context is ours.
        unsafe {
            ensure(!pd.is_null() && (*pd).context == context, EINVAL)?;
            Ok(Self::from_verbs(pd))
        }
    }

    /// Whether the program has promised to use its objects from one thread at a time.
    pub(crate) fn has_thread_domain(&self) -> bool {
        self.parent
            .as_ref()
            .is_some_and(|parent| parent.td.is_some())
    }

    fn allocator(&self) -> Option<&Allocator> {
        self.parent.as_ref()?.allocator.as_ref()
    }

    /// Asks the program's allocator for memory. `None` leaves it to us.
    pub(crate) fn allocate(
        &self,
        size: usize,
        alignment: usize,
        purpose: Purpose,
    ) -> Result<Option<*mut c_void>> {
        let Some(&Allocator { alloc, context, .. }) = self.allocator() else {
            return Ok(None);
        };
        // SAFETY: The program gave us the function to be called so.
        let start = unsafe { alloc(self.head(), context, size, alignment, purpose as u64) };
        ensure(!start.is_null(), ENOMEM)?;
        Ok((start.addr() != USE_DEFAULT).then_some(start))
    }

    /// # Safety
    ///
    /// `start` came from [`Self::allocate`] for `purpose`, and is not used again.
    pub(crate) unsafe fn release(&self, start: *mut c_void, purpose: Purpose) {
        if let Some(&Allocator { free, context, .. }) = self.allocator() {
            // SAFETY: The program gave us the function to be called so.
            unsafe { free(self.head(), context, start, purpose as u64) };
        }
    }
}

pub(crate) unsafe extern "C" fn alloc(context: *mut c::ibv_context) -> *mut c::ibv_pd {
    pointer(|| {
        let pd = Pd::new(context, 0, None)?;
        let (mut command, mut response) = (Message::new(()), Message::new(()));
        let (size, room) = (command.size(), response.size());
        // SAFETY: The verbs' contract, and the buffers have these sizes.
        check(unsafe {
            c::ibv_cmd_alloc_pd(
                context,
                pd.verbs(),
                command.as_ptr(),
                size,
                response.as_ptr(),
                room,
            )
        })?;
        Ok(pd.into_verbs())
    })
}

pub(crate) unsafe extern "C" fn alloc_parent(
    context: *mut c::ibv_context,
    init: *mut c::ibv_parent_domain_init_attr,
) -> *mut c::ibv_pd {
    const ALLOCATORS: u32 = c::IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS;
    const PD_CONTEXT: u32 = c::IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT;
    pointer(|| {
        // SAFETY: The verbs' contract.
        let (init, pd) = unsafe { (&*init, Pd::of(context, (*init).pd)?) };
        ensure(init.comp_mask & !(ALLOCATORS | PD_CONTEXT) == 0, EOPNOTSUPP)?;
        // SAFETY: The verbs' contract.
        let td = match unsafe { init.td.as_ref() } {
            Some(td) if td.context != context => return Err(EINVAL),
            // SAFETY: What is of our context is ours.
            Some(_) => Some(Held::new(unsafe { Td::from_verbs(init.td) })),
            None => None,
        };
        let has = |field| init.comp_mask & field != 0;
        let allocator = match has(ALLOCATORS) {
            true => Some(Allocator {
                alloc: init.alloc.ok_or(EINVAL)?,
                free: init.free.ok_or(EINVAL)?,
                context: if has(PD_CONTEXT) {
                    init.pd_context
                } else {
                    ptr::null_mut()
                },
            }),
            false => None,
        };
        // SAFETY: A live domain's handle does not change.
        let handle = unsafe { (*init.pd).handle };
        let parent = Parent {
            _pd: Held::new(pd),
            td,
            allocator,
        };
        Ok(Pd::new(context, handle, Some(parent))?.into_verbs())
    })
}

pub(crate) unsafe extern "C" fn dealloc(verbs: *mut c::ibv_pd) -> c_int {
    // SAFETY: The verbs' contract. It is freed once neither we nor the kernel have a use for it.
    status(|| unsafe {
        let pd = Pd::from_verbs(verbs);
        pd.users.ensure_none()?;
        if pd.parent.is_none() {
            check_destroyed(c::ibv_cmd_dealloc_pd(verbs))?;
        }
        Pd::free(verbs);
        Ok(())
    })
}

/// The kernel has no query for a domain, so a wrong handle shows only when it is used.
pub(crate) extern "C" fn import(context: *mut c::ibv_context, handle: u32) -> *mut c::ibv_pd {
    pointer(|| Ok(Pd::new(context, handle, None)?.into_verbs()))
}

/// This verb cannot fail, so a domain that is still in use is leaked.
pub(crate) unsafe extern "C" fn unimport(pd: *mut c::ibv_pd) {
    // SAFETY: The verbs' contract.
    unsafe {
        if Pd::from_verbs(pd).users.ensure_none().is_ok() {
            Pd::free(pd);
        }
    }
}

pub(crate) unsafe extern "C" fn alloc_td(
    context: *mut c::ibv_context,
    init: *mut c::ibv_td_init_attr,
) -> *mut c::ibv_td {
    pointer(|| {
        // SAFETY: The verbs' contract.
        ensure(unsafe { (*init).comp_mask } == 0, EOPNOTSUPP)?;
        let verbs = UnsafeCell::new(c::ibv_td { context });
        Ok(Heap::new(Td {
            verbs,
            users: Users::default(),
        })?
        .into_verbs())
    })
}

pub(crate) unsafe extern "C" fn dealloc_td(td: *mut c::ibv_td) -> c_int {
    // SAFETY: The verbs' contract.
    status(|| unsafe {
        Td::from_verbs(td)
            .users
            .ensure_none()
            .map(|()| Td::free(td))
    })
}
