// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Address handles (AHs).
//!
//! The device has no AH objects. The kernel resolves the route to an address vector, and the
//! provider copies that into the WQE of each datagram.

use crate::{
    bindings as c,
    command::UverbsBuffer,
    error::{destroy_result, return_pointer, return_status, to_result},
    object::{HeapBox, VerbsObject},
};
use ferry_abi::roce::{io::AddressVector, user::CreateAhResp};
use std::{
    cell::{Cell, UnsafeCell},
    ffi::c_int,
};

/// An address handle.
#[repr(C)]
#[derive(Default)]
pub(crate) struct Ah {
    verbs: UnsafeCell<c::ibv_ah>,
    /// The address vector. `create_ah` sets it once, before the program gets the AH.
    av: Cell<AddressVector>,
}

// SAFETY: `Ah` is `repr(C)`, and its first field is an `ibv_ah` in an `UnsafeCell`.
unsafe impl VerbsObject for Ah {
    type Verbs = c::ibv_ah;
}

impl Ah {
    /// Returns the address vector that the kernel has resolved.
    #[inline]
    pub(crate) fn av(&self) -> AddressVector {
        self.av.get()
    }
}

/// Implements `ibv_create_ah()`.
///
/// # Safety
///
/// `pd` must be a live PD of this provider, and `attr` must be readable.
pub(crate) unsafe extern "C" fn create_ah(
    pd: *mut c::ibv_pd,
    attr: *mut c::ibv_ah_attr,
) -> *mut c::ibv_ah {
    return_pointer(|| {
        let ah = HeapBox::new(Ah::default())?;
        let mut resp = UverbsBuffer::new(CreateAhResp::default());
        // SAFETY: `pd` is live, `attr` is readable, `ah` is new, and `resp` is passed with its
        // size.
        to_result(unsafe {
            c::ibv_cmd_create_ah(pd, ah.verbs_ptr(), attr, resp.as_mut_ptr(), resp.size())
        })?;
        ah.av.set(resp.driver.av);
        Ok(ah.into_verbs())
    })
}

/// Implements `ibv_destroy_ah()`.
///
/// # Safety
///
/// `ah` must come from [`create_ah`], and must not be used again if this succeeds.
pub(crate) unsafe extern "C" fn destroy_ah(ah: *mut c::ibv_ah) -> c_int {
    return_status(|| {
        // SAFETY: `ah` is live.
        destroy_result(unsafe { c::ibv_cmd_destroy_ah(ah) })?;
        // SAFETY: `create_ah` got `ah` from `into_verbs`, and the program does not use it again.
        unsafe { Ah::free(ah) };
        Ok(())
    })
}
