// SPDX-License-Identifier: GPL-2.0

//! A driver's own details of its objects, which `rdma -dd resource show` prints.

use crate::{
    bindings,
    cq::CqObject,
    device::Device,
    mr::MrObject,
    object::status,
    qp,
    srq::{SharedReceive, SrqObject},
    Builder,
    Operations, //
};
use core::ptr::NonNull;
use kernel::{error::to_result, prelude::*};

/// The part of a netlink message that is about one object.
///
/// A method fails if the message is full. The driver passes that error on, and is asked again.
///
/// # Invariants
///
/// `message` is valid and has no other user. `table` is its open nest of the driver's attributes.
///
/// # Examples
///
/// ```
/// /// Shows as `drv_sq_depth 256 drv_doorbell mapped`.
/// fn describe_qp(details: &mut rdma::Details) -> Result {
///     details.number(c"sq_depth", 256)?;
///     details.text(c"doorbell", c"mapped")
/// }
/// ```
pub struct Details {
    message: *mut bindings::sk_buff,
    /// It is opened with the first attribute.
    table: Option<NonNull<bindings::nlattr>>,
}

impl Details {
    /// Has `put` add an attribute to the message that it is given.
    fn add(&mut self, put: impl FnOnce(*mut bindings::sk_buff) -> c_int) -> Result {
        if self.table.is_none() {
            let kind = bindings::rdma_nldev_attr_RDMA_NLDEV_ATTR_DRIVER as c_int;
            // SAFETY: By the type's invariant.
            let table = unsafe { bindings::nla_nest_start(self.message, kind) };
            self.table = Some(NonNull::new(table).ok_or(EMSGSIZE)?);
        }
        to_result(put(self.message))
    }

    /// Adds a number that is shown in decimal.
    pub fn number(&mut self, name: &CStr, value: u64) -> Result {
        // SAFETY: By the type's invariant the message is valid, and the name is copied.
        self.add(|message| unsafe {
            bindings::rdma_nl_put_driver_u64(message, name.as_char_ptr(), value)
        })
    }

    /// Adds a word.
    pub fn text(&mut self, name: &CStr, value: &CStr) -> Result {
        // SAFETY: By the type's invariant the message is valid, and both strings are copied.
        self.add(|message| unsafe {
            bindings::rdma_nl_put_driver_string(message, name.as_char_ptr(), value.as_char_ptr())
        })
    }

    /// # Safety
    ///
    /// `message` is valid and has no other user.
    unsafe fn fill(
        message: *mut bindings::sk_buff,
        describe: impl FnOnce(&mut Self) -> Result,
    ) -> c_int {
        // INVARIANT: The caller vouches for the message.
        let mut details = Self {
            message,
            table: None,
        };
        let result = describe(&mut details);
        if let Some(table) = details.table {
            // SAFETY: By the type's invariant. After an error the core drops the whole entry.
            unsafe { bindings::nla_nest_end(message, table.as_ptr()) };
        }
        status(result)
    }
}

/// A driver that has more to say of its objects than the core knows. Any user can read it.
pub trait Resources: Operations {
    /// Describes a completion queue.
    fn describe_cq(&self, _cq: &Self::Cq, _details: &mut Details) -> Result {
        Ok(())
    }

    /// Describes a queue pair.
    fn describe_qp(&self, _qp: &Self::Qp, _details: &mut Details) -> Result {
        Ok(())
    }

    /// Describes a region.
    fn describe_mr(&self, _mr: &Self::Mr, _details: &mut Details) -> Result {
        Ok(())
    }
}

/// The same for shared receive queues.
pub trait SrqResources: SharedReceive {
    /// Describes one.
    fn describe_srq(&self, srq: &Self::Srq, details: &mut Details) -> Result;
}

impl<T: Resources> Builder<'_, T> {
    /// Shows the driver's details of CQs, QPs and regions.
    pub fn resources(self) -> Self {
        self.with(ops! {
            fill_res_cq_entry: Some(fill_cq::<T>),
            fill_res_qp_entry: Some(fill_qp::<T>),
            fill_res_mr_entry: Some(fill_mr::<T>),
        })
    }
}

impl<T: SrqResources> Builder<'_, T> {
    /// Shows those of shared receive queues.
    pub fn srq_resources(self) -> Self {
        self.with(ops! { fill_res_srq_entry: Some(fill_srq::<T>), })
    }
}

// The core tracks an object only once it has been made, and waits for those who hold its entry
// before it destroys the object. So each of these is given a live one.

/// # Safety
///
/// Only for the core to call, as `fill_res_cq_entry` of a device of `T`.
unsafe extern "C" fn fill_cq<T: Resources>(
    message: *mut bindings::sk_buff,
    cq: *mut bindings::ib_cq,
) -> c_int {
    // SAFETY: The core passes a message of its own, and a live CQ.
    unsafe {
        let (driver, cq) = (Device::<T>::driver((*cq).device), CqObject::<T>::data(cq));
        Details::fill(message, |details| driver.describe_cq(cq, details))
    }
}

/// # Safety
///
/// Only for the core to call, as `fill_res_qp_entry` of a device of `T`.
unsafe extern "C" fn fill_qp<T: Resources>(
    message: *mut bindings::sk_buff,
    qp: *mut bindings::ib_qp,
) -> c_int {
    // SAFETY: The core passes a message of its own, and a live QP that is no opened handle.
    unsafe {
        let (driver, qp) = qp::parts::<T>(qp);
        Details::fill(message, |details| driver.describe_qp(qp, details))
    }
}

/// # Safety
///
/// Only for the core to call, as `fill_res_mr_entry` of a device of `T`.
unsafe extern "C" fn fill_mr<T: Resources>(
    message: *mut bindings::sk_buff,
    mr: *mut bindings::ib_mr,
) -> c_int {
    // SAFETY: The core passes a message of its own, and a live region.
    unsafe {
        let (driver, mr) = (Device::<T>::driver((*mr).device), MrObject::<T>::data(mr));
        Details::fill(message, |details| driver.describe_mr(mr, details))
    }
}

/// # Safety
///
/// Only for the core to call, as `fill_res_srq_entry` of a device of `T`.
unsafe extern "C" fn fill_srq<T: SrqResources>(
    message: *mut bindings::sk_buff,
    srq: *mut bindings::ib_srq,
) -> c_int {
    // SAFETY: The core passes a message of its own, and a live queue.
    unsafe {
        let (driver, srq) = (
            Device::<T>::driver((*srq).device),
            SrqObject::<T>::data(srq),
        );
        Details::fill(message, |details| driver.describe_srq(srq, details))
    }
}
