// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Address handles.

use crate::{
    bindings as c,
    command::Message,
    error::{check, check_destroyed, pointer, status},
    object::{Heap, Object},
};
use ferry_abi::roce::{io::AddressVector, user::CreateAhResp};
use std::{
    cell::{Cell, UnsafeCell},
    ffi::c_int,
};

#[repr(C)]
#[derive(Default)]
pub(crate) struct Ah {
    verbs: UnsafeCell<c::ibv_ah>,
    /// Set once, before the program has the handle.
    address: Cell<AddressVector>,
}

// SAFETY: See its definition.
unsafe impl Object for Ah {
    type Verbs = c::ibv_ah;
}

impl Ah {
    /// The route that the kernel found, which each datagram's descriptor repeats.
    #[inline]
    pub(crate) fn address(&self) -> AddressVector {
        self.address.get()
    }
}

pub(crate) unsafe extern "C" fn create(
    pd: *mut c::ibv_pd,
    route: *mut c::ibv_ah_attr,
) -> *mut c::ibv_ah {
    pointer(|| {
        let ah = Heap::new(Ah::default())?;
        let mut response = Message::new(CreateAhResp::default());
        let room = response.size();
        // SAFETY: The verbs' contract, and the buffer has this size.
        check(unsafe { c::ibv_cmd_create_ah(pd, ah.verbs(), route, response.as_ptr(), room) })?;
        ah.address.set(response.driver.av);
        Ok(ah.into_verbs())
    })
}

pub(crate) unsafe extern "C" fn destroy(ah: *mut c::ibv_ah) -> c_int {
    // SAFETY: The verbs' contract.
    status(|| unsafe { check_destroyed(c::ibv_cmd_destroy_ah(ah)).map(|()| Ah::free(ah)) })
}
