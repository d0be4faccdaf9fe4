// SPDX-License-Identifier: GPL-2.0

//! A driver's own netlink attributes of an object, which `rdma -dd resource show` prints.
//!
//! C header: [`include/rdma/restrack.h`](srctree/include/rdma/restrack.h)

use crate::bindings;
use core::ptr::NonNull;
use kernel::{error::to_result, prelude::*};

/// The `RDMA_NLDEV_ATTR_DRIVER` table of one object, in a netlink message that any user can read.
///
/// A method fails if the message is full. The driver returns that error, and the RDMA core then
/// asks the driver again with a new message.
///
/// # Invariants
///
/// `message` is valid, and nothing else uses it. `table`, if set, is an open nest (a nested
/// attribute that has not been ended) in `message`.
///
/// # Examples
///
/// ```
/// /// `rdma` prints this as `drv_sq_depth 256 drv_doorbell mapped`.
/// fn fill_res_qp_entry(attrs: &mut rdma::DriverAttrs) -> Result {
///     attrs.put_u64(c"sq_depth", 256)?;
///     attrs.put_string(c"doorbell", c"mapped")
/// }
/// ```
pub struct DriverAttrs {
    message: *mut bindings::sk_buff,
    /// The table is opened only for the first attribute, so that an object without attributes gets
    /// no empty table.
    table: Option<NonNull<bindings::nlattr>>,
}

impl DriverAttrs {
    /// Has `put_attrs` add a driver's attributes to `message`.
    ///
    /// # Safety
    ///
    /// `message` is valid, and nothing else uses it during the call.
    pub(crate) unsafe fn fill(
        message: *mut bindings::sk_buff,
        put_attrs: impl FnOnce(&mut Self) -> Result,
    ) -> Result {
        // INVARIANT: The message is valid and ours, and no table is open.
        let mut attrs = Self {
            message,
            table: None,
        };
        let result = put_attrs(&mut attrs);
        // After an error the core drops the object's whole entry, so closing the table is harmless.
        if let Some(table) = attrs.table {
            // SAFETY: By the type's invariant, `table` is an open nest in the valid message.
            unsafe { bindings::nla_nest_end(attrs.message, table.as_ptr()) };
        }
        result
    }

    /// Opens the table, unless it is open.
    fn open_table(&mut self) -> Result {
        if self.table.is_none() {
            let attr_type = bindings::rdma_nldev_attr_RDMA_NLDEV_ATTR_DRIVER as c_int;
            // SAFETY: By the type's invariant, the message is valid and ours.
            let table = unsafe { bindings::nla_nest_start(self.message, attr_type) };
            // INVARIANT: The nest has just been opened.
            self.table = Some(NonNull::new(table).ok_or(EMSGSIZE)?);
        }
        Ok(())
    }

    /// Adds a number, which is printed in decimal.
    #[doc(alias = "rdma_nl_put_driver_u64")]
    pub fn put_u64(&mut self, name: &CStr, value: u64) -> Result {
        self.open_table()?;
        // SAFETY: By the type's invariant the message is valid and ours. The name is copied.
        to_result(unsafe {
            bindings::rdma_nl_put_driver_u64(self.message, name.as_char_ptr(), value)
        })
    }

    /// Adds a string.
    #[doc(alias = "rdma_nl_put_driver_string")]
    pub fn put_string(&mut self, name: &CStr, value: &CStr) -> Result {
        self.open_table()?;
        let name = name.as_char_ptr();
        let value = value.as_char_ptr();
        // SAFETY: By the type's invariant the message is valid and ours. Both strings are copied.
        to_result(unsafe { bindings::rdma_nl_put_driver_string(self.message, name, value) })
    }
}
