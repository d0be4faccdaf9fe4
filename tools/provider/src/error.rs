// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Error numbers, and their conversion from and to the return values of C functions.

use ferry_abi::roce::wqe::InvalidWr;
use std::{collections::TryReserveError, ffi::c_int, ptr};

/// A positive error number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Errno(pub(crate) c_int);

pub(crate) type Result<T = ()> = std::result::Result<T, Errno>;

pub(crate) const EBUSY: Errno = Errno(libc::EBUSY);
pub(crate) const EINVAL: Errno = Errno(libc::EINVAL);
pub(crate) const ENOENT: Errno = Errno(libc::ENOENT);
pub(crate) const ENOMEM: Errno = Errno(libc::ENOMEM);
pub(crate) const EOPNOTSUPP: Errno = Errno(libc::EOPNOTSUPP);
pub(crate) const EPROTO: Errno = Errno(libc::EPROTO);

impl Errno {
    /// Reads this thread's `errno`.
    pub(crate) fn last() -> Self {
        let error = std::io::Error::last_os_error();
        error.raw_os_error().map_or(EINVAL, Self)
    }

    /// Writes this thread's `errno`.
    fn set(self) {
        // SAFETY: `__errno_location` has no preconditions.
        let errno = unsafe { libc::__errno_location() };
        // SAFETY: `errno` points to a variable that only this thread uses.
        unsafe { *errno = self.0 };
    }
}

impl From<TryReserveError> for Errno {
    fn from(_: TryReserveError) -> Self {
        ENOMEM
    }
}

impl From<InvalidWr> for Errno {
    #[inline]
    fn from(_: InvalidWr) -> Self {
        EINVAL
    }
}

/// Fails with `error` unless `condition` holds.
#[inline]
pub(crate) fn ensure(condition: bool, error: Errno) -> Result {
    if condition { Ok(()) } else { Err(error) }
}

/// Converts the status of a function that returns 0 or an error number, as `ibv_cmd_*()` do.
pub(crate) fn to_result(status: c_int) -> Result {
    ensure(status == 0, Errno(status))
}

/// Converts the status of a destroy command. `EIO` counts as success: that error means that the
/// device has been removed, and that the kernel has destroyed the object already.
pub(crate) fn destroy_result(status: c_int) -> Result {
    ensure(status == 0 || status == libc::EIO, Errno(status))
}

/// Runs the body of a verb that returns 0 or an error number. An error also goes to `errno`, where
/// some programs look for it.
#[inline]
pub(crate) fn return_status(body: impl FnOnce() -> Result) -> c_int {
    match body() {
        Ok(()) => 0,
        Err(error) => {
            error.set();
            error.0
        }
    }
}

/// Runs the body of a verb that returns an object, or null with the error in `errno`.
pub(crate) fn return_pointer<T>(body: impl FnOnce() -> Result<*mut T>) -> *mut T {
    match body() {
        Ok(object) => object,
        Err(error) => {
            error.set();
            ptr::null_mut()
        }
    }
}
