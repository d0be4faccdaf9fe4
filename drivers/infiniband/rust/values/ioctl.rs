// SPDX-License-Identifier: GPL-2.0

//! The IDs of the methods and attributes that a driver adds to the uverbs ioctl interface.
//!
//! Every ID must lie in the drivers' namespace, which starts at `1 << UVERBS_ID_NS_SHIFT`.
//!
//! C header: [`include/rdma/uverbs_ioctl.h`](srctree/include/rdma/uverbs_ioctl.h)

/// A mandatory attribute that carries a value to the process, as `UVERBS_ATTR_PTR_OUT` declares.
#[derive(Clone, Copy)]
pub struct OutputAttr {
    pub(crate) id: u16,
    /// The size of the value, in bytes.
    pub(crate) len: u16,
}

impl OutputAttr {
    /// Describes the attribute `id`, whose value is a `V`.
    pub const fn new<V>(id: u16) -> Self {
        Self {
            id,
            len: size_of::<V>() as u16,
        }
    }
}

/// A driver's own method of `UVERBS_OBJECT_MR`, by which its provider asks about an MR.
#[derive(Clone, Copy)]
pub struct QueryMrMethod {
    /// The ID of the method.
    pub method_id: u16,
    /// The ID of the attribute that carries the MR's handle.
    pub handle_attr_id: u16,
    /// The IDs of the attributes of the response. Each of them is mandatory, and holds a `u16`.
    pub response_attr_ids: &'static [u16],
}
