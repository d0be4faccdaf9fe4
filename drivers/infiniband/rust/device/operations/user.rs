// SPDX-License-Identifier: GPL-2.0

//! The process that an object is being created for, together with the driver's part of its context.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use super::{Invariant, Operations};
use crate::{
    bindings,
    objects::{object::Object, udata::Caller}, //
};
use core::{
    marker::PhantomData,
    ops::{Deref, DerefMut}, //
};

/// A calling process ([`Caller`]) whose user context already exists, as it does when any object but
/// the context itself is created.
///
/// # Invariants
///
/// `context` is the user context of the running system call. It is live (its Rust part is
/// initialized) for `'a`, and belongs to a device of `T`.
pub struct User<'a, T: Operations> {
    caller: Caller<'a>,
    /// A copy of the caller's context. `caller` cannot be relied on for the context, because safe
    /// code can swap `caller` with that of another driver through `DerefMut`.
    context: *mut bindings::ib_ucontext,
    _driver: Invariant<T>,
}

impl<'a, T: Operations> User<'a, T> {
    /// # Safety
    ///
    /// The context of `caller` is live for `'a`, and belongs to a device of `T`.
    pub(crate) unsafe fn new(caller: Caller<'a>) -> Self {
        // INVARIANT: A caller's context is that of the running system call.
        Self {
            context: caller.raw_context(),
            caller,
            _driver: PhantomData,
        }
    }

    /// Returns the driver's part of the process's user context.
    pub fn context(&self) -> &'a T::Context {
        // SAFETY: By the type's invariant, the context is live for `'a` and is one of `T`'s.
        unsafe { Object::data(self.context) }
    }
}

impl<'a, T: Operations> Deref for User<'a, T> {
    type Target = Caller<'a>;

    fn deref(&self) -> &Caller<'a> {
        &self.caller
    }
}

impl<'a, T: Operations> DerefMut for User<'a, T> {
    fn deref_mut(&mut self) -> &mut Caller<'a> {
        &mut self.caller
    }
}
