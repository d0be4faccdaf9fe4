// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Reads the lists that programs post.

use crate::{bindings as c, error::Result};
use ferry_abi::{Split64, admin::Key, roce::io::Sge};
use std::ffi::c_int;

/// A work request that points to the next.
pub(crate) trait Linked {
    fn next(&self) -> *mut Self;
}

impl Linked for c::ibv_send_wr {
    #[inline]
    fn next(&self) -> *mut Self {
        self.next
    }
}

impl Linked for c::ibv_recv_wr {
    #[inline]
    fn next(&self) -> *mut Self {
        self.next
    }
}

/// Gives `post` each request up to one that it refuses, and reports that one as verbs do.
///
/// # Safety
///
/// `list` is a valid list, and `bad` is valid for writing.
#[inline(always)]
pub(crate) unsafe fn post_each<T: Linked>(
    mut list: *mut T,
    bad: *mut *mut T,
    mut post: impl FnMut(&T) -> Result,
) -> c_int {
    // SAFETY: By the caller's promise.
    while let Some(request) = unsafe { list.as_ref() } {
        if let Err(error) = post(request) {
            // SAFETY: By the caller's promise.
            unsafe { bad.write(list) };
            return error.0;
        }
        list = request.next();
    }
    0
}

#[inline]
pub(crate) fn buffer(key: u32, address: u64, length: u32) -> Sge {
    Sge {
        length,
        key: Key(key),
        addr: Split64::new(address),
    }
}

/// A scatter list as the device wants it. A negative count, cast, is more than any queue takes.
///
/// # Safety
///
/// Those of the first `count` entries that are asked for are valid.
#[inline]
pub(crate) unsafe fn buffers(
    list: *const c::ibv_sge,
    count: usize,
) -> impl ExactSizeIterator<Item = Sge> {
    (0..count).map(move |index| {
        // SAFETY: By the caller's promise.
        let entry = unsafe { &*list.add(index) };
        buffer(entry.lkey, entry.addr, entry.length)
    })
}
