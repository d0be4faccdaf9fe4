// SPDX-License-Identifier: GPL-2.0

//! What a verb exchanges with the process that called it.

use crate::{
    bindings,
    context::ContextObject,
    device::Exactly,
    mmap::{Mappable, Mappings},
    umem::Source,
    Operations,
    Umem,
    UserMemory, //
};
use core::{
    marker::PhantomData,
    ops::{Deref, DerefMut},
};
use kernel::{
    error::to_result,
    prelude::*,
    types::Opaque,
    uaccess::UserSlice, //
};
use zerocopy::Immutable;

/// The driver's own request and response, in a process's memory.
///
/// # Invariants
///
/// It belongs to the system call that is running.
///
/// # Examples
///
/// ```
/// /// Takes a size, and from newer providers also flags, and answers with what it has granted.
/// fn negotiate(udata: &rdma::Udata) -> Result<u32> {
///     let [size, flags]: [u32; 2] = udata.request(size_of::<u32>())?;
///     if flags != 0 {
///         return Err(EOPNOTSUPP);
///     }
///     let granted = size.checked_next_power_of_two().ok_or(EINVAL)?;
///     udata.respond(&granted).map(|()| granted)
/// }
/// ```
#[repr(transparent)]
pub struct Udata(Opaque<bindings::ib_udata>);

impl Udata {
    /// # Safety
    ///
    /// `raw` is null, or belongs to the running system call, which outlasts `'a`.
    pub(crate) unsafe fn from_raw<'a>(raw: *mut bindings::ib_udata) -> Option<&'a Self> {
        // SAFETY: `Udata` is transparent, and the caller vouches for the rest.
        unsafe { raw.cast::<Self>().as_ref() }
    }

    /// For a verb whose driver is not shown the udata: refuses what that would ignore.
    ///
    /// # Safety
    ///
    /// `raw` is null, or belongs to the running system call.
    pub(crate) unsafe fn refuse_request(raw: *mut bindings::ib_udata) -> Result {
        // SAFETY: The caller vouches for it, and the reference ends here.
        unsafe { Self::from_raw(raw) }.map_or(Ok(()), Self::no_request)
    }

    /// Refuses a call that has one of the attributes `ids`, by which a process offers memory of its
    /// own for a queue. A driver is not told of them.
    ///
    /// # Safety
    ///
    /// `raw` is null, or belongs to the running system call.
    pub(crate) unsafe fn refuse_attributes(raw: *mut bindings::ib_udata, ids: &[u32]) -> Result {
        // SAFETY: The udata of a system call is part of that call's attributes.
        let given = |&id: &u32| unsafe {
            bindings::uverbs_attr_is_valid(
                bindings::rdma_udata_to_uverbs_attr_bundle(raw),
                id as u16,
            )
        };
        if !raw.is_null() && ids.iter().any(given) {
            return Err(EOPNOTSUPP);
        }
        Ok(())
    }

    /// Reads the request. Read it once: the process can change it at any time.
    ///
    /// An older provider's shorter request is filled up with zeros; one of fewer than `minimum`
    /// bytes is `EINVAL`. A longer one is `EOPNOTSUPP`, unless the rest is zero.
    pub fn request<R: FromBytes + IntoBytes>(&self, minimum: usize) -> Result<R> {
        let mut request = R::new_zeroed();
        let bytes = request.as_mut_bytes();
        // SAFETY: The udata is valid, and `bytes` takes as many bytes of any value as are named.
        to_result(unsafe {
            bindings::_ib_copy_validate_udata_in(
                self.0.get(),
                bytes.as_mut_ptr().cast(),
                bytes.len(),
                minimum,
            )
        })?;
        Ok(request)
    }

    /// Reads as much of the request as there is, and ignores what follows an `R`.
    ///
    /// This is for verbs that have always worked that way. Prefer [`Self::request`].
    pub fn request_prefix<R: FromBytes + IntoBytes>(&self) -> Result<R> {
        // SAFETY: The udata is valid, and nothing changes it while the verb runs.
        let udata = unsafe { &*self.0.get() };
        let mut request = R::new_zeroed();
        let length = udata.inlen.min(size_of::<R>());
        let source = UserSlice::new(UserPtr::from_ptr(udata.inbuf.cast_mut()), length);
        source
            .reader()
            .read_slice(&mut request.as_mut_bytes()[..length])?;
        Ok(request)
    }

    /// For a verb that has no request: `EOPNOTSUPP` if the process sent more than zeros.
    pub fn no_request(&self) -> Result {
        self.request::<()>(0)
    }

    /// Pins memory of the process for the device to read and write, such as a queue's.
    pub fn pin(&self, address: u64, length: usize) -> Result<Umem> {
        // SAFETY: The udata is part of the running call's attributes, whose context is null or
        // live. Its device is registered until the call ends.
        let memory = unsafe {
            let context = bindings::ib_udata_context(self.0.get());
            let device = (!context.is_null())
                .then(|| (*context).device)
                .ok_or(EINVAL)?;
            UserMemory::new(
                device,
                Source::Address(address),
                length as u64,
                bindings::ib_access_flags_IB_ACCESS_LOCAL_WRITE as c_int,
            )
        };
        memory.pin()
    }

    /// Writes as much of `response` as the process has room for, and zeros in the rest of that
    /// room.
    ///
    /// This can fail after all else has worked, and then the new object must be dropped.
    pub fn respond<R: IntoBytes + Immutable>(&self, response: &R) -> Result {
        let bytes = response.as_bytes();
        // SAFETY: The udata is valid, and `bytes` are all initialised.
        to_result(unsafe {
            bindings::_ib_respond_udata(self.0.get(), bytes.as_ptr().cast(), bytes.len())
        })
    }
}

/// The process for which a context or an object is being made.
///
/// # Invariants
///
/// `context` is that of the running system call, and outlives what is being made.
pub struct Caller<'a> {
    udata: &'a Udata,
    context: *mut bindings::ib_ucontext,
    mappings: &'a mut Mappings,
}

/// A [`Caller`] that has its context.
///
/// # Invariants
///
/// `context` is the live context of the running system call, of a device of `T`.
pub struct User<'a, T: Operations> {
    caller: Caller<'a>,
    context: *mut bindings::ib_ucontext,
    _driver: Exactly<T>,
}

impl<'a, T: Operations> User<'a, T> {
    /// # Safety
    ///
    /// `udata` belongs to the running system call, which outlasts `'a` and has a context of a
    /// device of `T`. That context outlives `mappings`, wherever they are moved. If it is not live
    /// yet, only the [`Caller`] is used.
    pub(crate) unsafe fn new(udata: *mut bindings::ib_udata, mappings: &'a mut Mappings) -> Self {
        // SAFETY: The caller vouches for `udata`, which is part of the call's attributes.
        let (udata, context) = unsafe { (&*udata.cast(), bindings::ib_udata_context(udata)) };
        // INVARIANT: The caller vouches for the context.
        Self {
            caller: Caller {
                udata,
                context,
                mappings,
            },
            context,
            _driver: PhantomData,
        }
    }

    /// The driver's part of the process's context.
    pub fn context(&self) -> &'a T::Context {
        // SAFETY: By the type's invariant.
        unsafe { ContextObject::<T>::data(self.context) }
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

impl<'a> Caller<'a> {
    /// The request and the response.
    pub fn udata(&self) -> &'a Udata {
        self.udata
    }

    /// Lets the process map `what`, and returns the offset to give to `mmap`.
    ///
    /// The offset is valid until the new object is destroyed. A mapping that has been made lasts
    /// beyond that: memory stays allocated for it, and a BAR's pages stay mapped until the context
    /// goes. So such pages must not go to another context before then.
    ///
    /// `EINVAL` for the pages of a BAR that is not of the device's parent. No other device is sure
    /// to stay bound for as long as the mapping lasts.
    pub fn share<'bar>(&mut self, what: impl Into<Mappable<'bar>>) -> Result<u64> {
        // SAFETY: By the type's invariant the context outlives the mappings.
        unsafe { self.mappings.add(self.context, what.into()) }
    }
}
