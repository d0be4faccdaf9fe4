// SPDX-License-Identifier: GPL-2.0

//! What a verb exchanges with the process that has called it.
//!
//! C headers:
//! - [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)
//! - [`include/rdma/uverbs_ioctl.h`](srctree/include/rdma/uverbs_ioctl.h)

use super::{
    mmap::{Mappable, Mappings},
    umem::{Source, Umem, UserMemory}, //
};
use crate::bindings;
use core::ptr;
use kernel::{
    error::to_result,
    prelude::*,
    types::Opaque,
    uaccess::UserSlice, //
};
use zerocopy::Immutable;

/// The driver's own part of a verb's request and response: `struct ib_udata`.
///
/// The request and the response lie in the memory of the process, and the driver's provider (its
/// plug-in for libibverbs) defines their layout.
///
/// # Invariants
///
/// The `ib_udata` belongs to the running system call.
///
/// # Examples
///
/// ```
/// /// Reads a size and optional flags, and responds with the size that it has granted.
/// fn negotiate(udata: &rdma::Udata) -> Result<u32> {
///     // The argument is the request's minimum size, which covers only `size`.
///     let [size, flags]: [u32; 2] = udata.request(size_of::<u32>())?;
///     if flags != 0 {
///         return Err(EOPNOTSUPP);
///     }
///     let granted = size.checked_next_power_of_two().ok_or(EINVAL)?;
///     udata.respond(&granted)?;
///     Ok(granted)
/// }
/// ```
#[repr(transparent)]
pub struct Udata(Opaque<bindings::ib_udata>);

impl Udata {
    /// Borrows a verb's udata, or returns `None` for the null that a kernel client passes.
    ///
    /// # Safety
    ///
    /// `raw` is null, or belongs to the running system call, which outlasts `'a`.
    pub(crate) unsafe fn from_raw<'a>(raw: *mut bindings::ib_udata) -> Option<&'a Self> {
        // SAFETY: `raw` is null or valid for `'a`, and `Udata` is a transparent wrapper.
        // INVARIANT: `raw` belongs to the running system call.
        unsafe { raw.cast::<Self>().as_ref() }
    }

    /// Returns the user context of a verb's udata. The result is null if the udata is null, or has
    /// no context.
    ///
    /// # Safety
    ///
    /// `raw` is null, or belongs to the running system call.
    pub(crate) unsafe fn context_of(raw: *mut bindings::ib_udata) -> *mut bindings::ib_ucontext {
        if raw.is_null() {
            return ptr::null_mut();
        }
        // SAFETY: The udata of a system call is part of that call's `uverbs_attr_bundle`.
        unsafe { bindings::ib_udata_context(raw) }
    }

    /// Fails with `EOPNOTSUPP` if a process has sent a request to a verb whose driver is not shown
    /// the udata, and so would ignore the request.
    ///
    /// # Safety
    ///
    /// `raw` is null, or belongs to the running system call.
    pub(crate) unsafe fn refuse_request(raw: *mut bindings::ib_udata) -> Result {
        // SAFETY: `raw` is null or belongs to the running system call, which outlasts this
        // function.
        match unsafe { Self::from_raw(raw) } {
            Some(udata) => udata.no_request(),
            None => Ok(()),
        }
    }

    /// Returns whether a process has passed any of the ioctl attributes `attr_ids`.
    ///
    /// # Safety
    ///
    /// `raw` is null, or belongs to the running system call.
    pub(crate) unsafe fn has_any_attr(raw: *mut bindings::ib_udata, attr_ids: &[u32]) -> bool {
        if raw.is_null() {
            return false;
        }
        // SAFETY: The udata of a system call is part of that call's `uverbs_attr_bundle`.
        let attrs = unsafe { bindings::rdma_udata_to_uverbs_attr_bundle(raw) };
        attr_ids.iter().any(|&id| {
            // SAFETY: The bundle is valid while its system call runs.
            unsafe { bindings::uverbs_attr_is_valid(attrs, id as u16) }
        })
    }

    /// Reads the request. Read it only once, since the process can change it at any time.
    ///
    /// A request that is shorter than an `R` is padded with zeros, but one of fewer than `min_size`
    /// bytes fails with `EINVAL`. A longer request fails with `EOPNOTSUPP`, unless the excess is
    /// all zeros.
    #[doc(alias = "ib_copy_validate_udata_in")]
    pub fn request<R: FromBytes + IntoBytes>(&self, min_size: usize) -> Result<R> {
        let mut request = R::new_zeroed();
        let bytes = request.as_mut_bytes();
        // SAFETY: By the type's invariant the udata is valid. `bytes` is valid for writes of its
        // length, and any bytes are a valid `R`.
        to_result(unsafe {
            bindings::_ib_copy_validate_udata_in(
                self.0.get(),
                bytes.as_mut_ptr().cast(),
                bytes.len(),
                min_size,
            )
        })?;
        Ok(request)
    }

    /// Reads the request without checking its size: it is padded with zeros, or cut to an `R`.
    ///
    /// This is for verbs whose established ABI works that way. Prefer [`Self::request`].
    #[doc(alias = "ib_copy_from_udata")]
    pub fn request_prefix<R: FromBytes + IntoBytes>(&self) -> Result<R> {
        // SAFETY: By the type's invariant the udata is valid. The RDMA core does not change it
        // while a verb runs.
        let udata = unsafe { &*self.0.get() };
        let length = udata.inlen.min(size_of::<R>());
        let source = UserSlice::new(UserPtr::from_ptr(udata.inbuf.cast_mut()), length);

        let mut request = R::new_zeroed();
        let target = &mut request.as_mut_bytes()[..length];
        source.reader().read_slice(target)?;
        Ok(request)
    }

    /// Checks that there is no request. Fails with `EOPNOTSUPP` if the process has sent any byte
    /// that is not 0.
    pub fn no_request(&self) -> Result {
        // The expected request is empty, so all that the process has sent counts as excess.
        self.request::<()>(0)
    }

    /// Writes as much of `response` as the process has room for, and zeroes the rest of the room.
    ///
    /// This can fail after everything else has worked. The verb must then drop its new object.
    #[doc(alias = "ib_respond_udata")]
    pub fn respond<R: IntoBytes + Immutable>(&self, response: &R) -> Result {
        let bytes = response.as_bytes();
        // SAFETY: By the type's invariant the udata is valid. `bytes` is valid for reads of its
        // length, and `IntoBytes` rules out uninitialized padding.
        to_result(unsafe {
            bindings::_ib_respond_udata(self.0.get(), bytes.as_ptr().cast(), bytes.len())
        })
    }

    /// Pins memory of the process that the device will read and write, such as a queue's ring.
    #[doc(alias = "ib_umem_get_va")]
    pub fn pin(&self, address: u64, length: usize) -> Result<Umem> {
        // SAFETY: By the type's invariant, the udata belongs to the running system call.
        let context = unsafe { Self::context_of(self.0.get()) };
        if context.is_null() {
            return Err(EINVAL);
        }
        // SAFETY: The context of a running system call is valid, and its device does not change.
        let device = unsafe { (*context).device };
        let source = Source::Address(address);
        let access = bindings::ib_access_flags_IB_ACCESS_LOCAL_WRITE as c_int;
        // SAFETY: The core keeps a context's device registered until the system call ends.
        let memory = unsafe { UserMemory::new(device, source, length as u64, access) };
        memory.pin()
    }
}

/// The process that a user context or another object is being created for.
///
/// # Invariants
///
/// `context` is the user context of the running system call, and belongs to one of this crate's
/// devices. It outlives `mappings`, wherever that list of mmap entries is moved.
pub struct Caller<'a> {
    udata: &'a Udata,
    context: *mut bindings::ib_ucontext,
    /// The mmap entries of the object that is being created.
    mappings: &'a mut Mappings,
}

impl<'a> Caller<'a> {
    /// # Safety
    ///
    /// `udata` belongs to the running system call, which outlasts `'a`. The call has a context of
    /// one of this crate's devices, and the context outlives `mappings`, wherever they are moved.
    pub(crate) unsafe fn new(udata: *mut bindings::ib_udata, mappings: &'a mut Mappings) -> Self {
        // SAFETY: `udata` belongs to the running system call.
        let context = unsafe { Udata::context_of(udata) };
        // SAFETY: `udata` is valid for `'a`, and `Udata` is a transparent wrapper.
        let udata = unsafe { &*udata.cast::<Udata>() };
        // INVARIANT: The context is that of the running system call, and outlives `mappings`.
        Self {
            udata,
            context,
            mappings,
        }
    }

    /// Returns the user context of the running system call.
    pub(crate) fn raw_context(&self) -> *mut bindings::ib_ucontext {
        self.context
    }

    /// Returns the driver's part of the request and the response.
    pub fn udata(&self) -> &'a Udata {
        self.udata
    }

    /// Lets the process map `pages`, and returns the offset that it must pass to `mmap`.
    ///
    /// The offset is valid until the new object is destroyed, but a mapping that exists by then
    /// stays. Memory remains allocated for it, and a BAR's pages remain mapped until the context is
    /// destroyed. So the driver must not give those pages of a BAR to another context before then.
    ///
    /// Fails with `EINVAL` for a BAR of any device but the parent. No other device is sure to stay
    /// bound for as long as the mapping lasts.
    #[doc(alias = "rdma_user_mmap_entry_insert")]
    pub fn mmap_entry_insert<'bar>(&mut self, pages: impl Into<Mappable<'bar>>) -> Result<u64> {
        // SAFETY: By the type's invariant, the context is one of this crate's and outlives the
        // mappings.
        unsafe { self.mappings.insert(self.context, pages.into()) }
    }
}
