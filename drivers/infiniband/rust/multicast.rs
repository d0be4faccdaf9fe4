// SPDX-License-Identifier: GPL-2.0

//! Multicast groups.

use crate::{bindings, object::status, qp, Builder, Gid, Operations};
use kernel::prelude::*;

/// A driver whose UD queue pairs can join groups. The core has checked the type and the address.
pub trait Multicast: Operations {
    /// Has `qp` receive the group's datagrams.
    fn attach(&self, qp: &Self::Qp, group: Gid) -> Result;

    /// Undoes that. It cannot fail, because the core destroys no QP that is in a group.
    fn detach(&self, qp: &Self::Qp, group: Gid);
}

impl<T: Multicast> Builder<'_, T> {
    /// Offers multicast.
    pub fn multicast(self) -> Self {
        self.with(ops! {
            attach_mcast: Some(attach_mcast::<T>),
            detach_mcast: Some(detach_mcast::<T>),
        })
    }
}

/// # Safety
///
/// Only for the core to call, as the operation of this name of a device of `T`.
unsafe extern "C" fn attach_mcast<T: Multicast>(
    qp: *mut bindings::ib_qp,
    gid: *mut bindings::ib_gid,
    _: u16,
) -> c_int {
    // SAFETY: The core passes a live QP and an address.
    let ((driver, qp), group) = unsafe { (qp::parts::<T>(qp), Gid::read(gid)) };
    status(driver.attach(qp, group))
}

/// # Safety
///
/// `qp` is a live QP of a device of `T`, and `gid` is valid for reads.
unsafe extern "C" fn detach_mcast<T: Multicast>(
    qp: *mut bindings::ib_qp,
    gid: *mut bindings::ib_gid,
    _: u16,
) -> c_int {
    // SAFETY: The core passes a live QP and an address.
    let ((driver, qp), group) = unsafe { (qp::parts::<T>(qp), Gid::read(gid)) };
    driver.detach(qp, group);
    0
}
