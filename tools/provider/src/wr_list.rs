// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Walks the linked lists of WRs that programs post, and the arrays of SGEs in them.

use crate::{bindings as c, error::Result};
use ferry_abi::{Split64, admin::Key, roce::io::Sge};
use std::ffi::c_int;

/// An `ibv_send_wr` or an `ibv_recv_wr`.
pub(crate) trait LinkedWr {
    /// Returns the next WR of the list, or null.
    fn next(&self) -> *mut Self;
}

impl LinkedWr for c::ibv_send_wr {
    #[inline]
    fn next(&self) -> *mut Self {
        self.next
    }
}

impl LinkedWr for c::ibv_recv_wr {
    #[inline]
    fn next(&self) -> *mut Self {
        self.next
    }
}

/// The arguments of a post verb: a list of WRs, and the place for the first WR that fails.
pub(crate) struct WrList<W> {
    first: *mut W,
    bad_wr: *mut *mut W,
}

impl<W: LinkedWr> WrList<W> {
    /// # Safety
    ///
    /// For as long as the result exists, `first` must be null or the start of a list of readable
    /// WRs, and `bad_wr` must be valid for writing.
    #[inline(always)]
    pub(crate) unsafe fn new(first: *mut W, bad_wr: *mut *mut W) -> Self {
        Self { first, bad_wr }
    }

    /// Calls `post` for each WR, until it fails. Returns the verb's status: 0, or the error number
    /// with the failed WR stored in `bad_wr`.
    #[inline(always)]
    pub(crate) fn post_each(self, mut post: impl FnMut(&W) -> Result) -> c_int {
        let mut current = self.first;
        // SAFETY: `new` requires each pointer of the list to be null or to point to a readable WR.
        while let Some(wr) = unsafe { current.as_ref() } {
            if let Err(error) = post(wr) {
                // SAFETY: `new` requires `bad_wr` to be valid for writing.
                unsafe { self.bad_wr.write(current) };
                return error.0;
            }
            current = wr.next();
        }
        0
    }
}

/// Creates an SGE in the device's layout.
#[inline]
pub(crate) fn sge(lkey: u32, addr: u64, length: u32) -> Sge {
    Sge {
        length,
        key: Key(lkey),
        addr: Split64::new(addr),
    }
}

/// Iterates over a C array without making a slice of it, because `length` may be anything and
/// `array` may be null. The code that writes a WQE refuses an excessive length before it reads any
/// element.
///
/// # Safety
///
/// Each element that the iterator is advanced to must be readable.
#[inline]
pub(crate) unsafe fn elements<T: Copy>(
    array: *const T,
    length: usize,
) -> impl ExactSizeIterator<Item = T> {
    (0..length).map(move |index| {
        // SAFETY: The element at `index` is readable, so it is within the array.
        let element = unsafe { array.add(index) };
        // SAFETY: The iterator has been advanced to this element, which is therefore readable.
        unsafe { element.read() }
    })
}

/// Converts a WR's SGEs to the device's layout. A negative `num_sge` that was cast to `usize` is
/// more than any WQE takes.
///
/// # Safety
///
/// Each element of `sg_list` that the iterator is advanced to must be readable.
#[inline]
pub(crate) unsafe fn sges(
    sg_list: *const c::ibv_sge,
    num_sge: usize,
) -> impl ExactSizeIterator<Item = Sge> {
    // SAFETY: `map` advances to no more elements than the result is advanced to.
    let entries = unsafe { elements(sg_list, num_sge) };
    entries.map(|entry| sge(entry.lkey, entry.addr, entry.length))
}
