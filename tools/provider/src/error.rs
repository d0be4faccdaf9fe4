// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Error numbers, and the ways in which verbs report them.

use std::{collections::TryReserveError, ffi::c_int, ptr};

/// A positive error number.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Errno(pub(crate) c_int);

pub(crate) type Result<T = ()> = std::result::Result<T, Errno>;

pub(crate) const EBUSY: Errno = Errno(libc::EBUSY);
pub(crate) const EINVAL: Errno = Errno(libc::EINVAL);
pub(crate) const ENOENT: Errno = Errno(libc::ENOENT);
pub(crate) const ENOMEM: Errno = Errno(libc::ENOMEM);
pub(crate) const EOPNOTSUPP: Errno = Errno(libc::EOPNOTSUPP);

impl Errno {
    /// What `errno` holds.
    pub(crate) fn last() -> Self {
        std::io::Error::last_os_error()
            .raw_os_error()
            .map_or(EINVAL, Self)
    }

    fn set(self) {
        // SAFETY: The location is this thread's own.
        unsafe { *libc::__errno_location() = self.0 };
    }
}

impl From<TryReserveError> for Errno {
    fn from(_: TryReserveError) -> Self {
        ENOMEM
    }
}

#[inline]
pub(crate) fn ensure(condition: bool, error: Errno) -> Result {
    if condition { Ok(()) } else { Err(error) }
}

/// Reads what an `ibv_cmd_*` function returned.
pub(crate) fn check(status: c_int) -> Result {
    ensure(status == 0, Errno(status))
}

/// The same for a destroy command. A device that has been removed took the object with it.
pub(crate) fn check_destroyed(status: c_int) -> Result {
    ensure(status == 0 || status == libc::EIO, Errno(status))
}

/// Runs a verb that returns 0 or an error number. Some programs look for that in `errno` too.
#[inline]
pub(crate) fn status(verb: impl FnOnce() -> Result) -> c_int {
    verb()
        .inspect_err(|error| error.set())
        .err()
        .map_or(0, |error| error.0)
}

/// Runs a verb that returns an object, or else null with `errno` set.
pub(crate) fn pointer<T>(verb: impl FnOnce() -> Result<*mut T>) -> *mut T {
    verb()
        .inspect_err(|error| error.set())
        .unwrap_or(ptr::null_mut())
}
