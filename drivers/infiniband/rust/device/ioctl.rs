// SPDX-License-Identifier: GPL-2.0

//! Describes what a driver adds to the uverbs ioctl interface, for `ib_device.driver_def`.
//!
//! A C driver declares these tables statically, with `DECLARE_UVERBS_NAMED_METHOD` and its like.
//! Here they are built when the device is.
//!
//! C header: [`include/rdma/uverbs_ioctl.h`](srctree/include/rdma/uverbs_ioctl.h)

use crate::{bindings, values::ioctl::OutputAttr};
use core::{mem, ptr};
use kernel::prelude::*;

/// The function that serves a method.
pub(super) type Handler = unsafe extern "C" fn(*mut bindings::uverbs_attr_bundle) -> c_int;

/// Returns whether `id` lies in the drivers' namespace, which is number 1. The RDMA core's is 0.
fn is_driver_id(id: u16) -> bool {
    id >> bindings::UVERBS_ID_NS_SHIFT == 1
}

/// Describes a mandatory attribute, except for the details that depend on its type.
fn mandatory_attr(id: u16, attr_type: bindings::uverbs_attr_type) -> bindings::uverbs_attr_def {
    // SAFETY: `uverbs_attr_def` holds only integers and raw pointers.
    let mut def: bindings::uverbs_attr_def = unsafe { mem::zeroed() };
    def.id = id;
    def.attr.type_ = attr_type as u8;
    def.attr.set_mandatory(1);
    def
}

/// Describes an attribute that carries a value to the process.
pub(super) fn output_attr(attr: OutputAttr) -> bindings::uverbs_attr_def {
    let mut def = mandatory_attr(attr.id, bindings::uverbs_attr_type_UVERBS_ATTR_TYPE_PTR_OUT);
    def.attr.u.ptr.len = attr.len;
    def.attr.u.ptr.min_len = attr.len;
    def
}

/// Describes an attribute that holds a `struct ib_uverbs_buffer_desc`.
pub(super) fn buffer_desc_attr(id: u16) -> bindings::uverbs_attr_def {
    let len = size_of::<bindings::ib_uverbs_buffer_desc>() as u16;
    let mut def = mandatory_attr(id, bindings::uverbs_attr_type_UVERBS_ATTR_TYPE_PTR_IN);
    def.attr.u.ptr.len = len;
    def.attr.u.ptr.min_len = len;
    // A process may pass a longer structure, if the excess is all zeros.
    def.attr.set_zero_trailing(1);
    def
}

/// Describes an attribute that holds the handle of an MR, which the method only reads.
pub(super) fn mr_handle_attr(id: u16) -> bindings::uverbs_attr_def {
    let mut def = mandatory_attr(id, bindings::uverbs_attr_type_UVERBS_ATTR_TYPE_IDR);
    def.attr.u.obj.obj_type = bindings::uverbs_default_objects_UVERBS_OBJECT_MR as u16;
    def.attr.u.obj.access = bindings::uverbs_obj_access_UVERBS_ACCESS_READ as u8;
    def
}

/// The description of one method of one of the core's objects.
///
/// The fields form a chain of pointers, from `object` through `_method_pointer`, `_method` and
/// `_attr_pointers` to `_attrs`. Each pointer leads to a heap allocation, so the `Method` itself
/// may move.
pub(super) struct Method {
    _attrs: KVec<bindings::uverbs_attr_def>,
    _attr_pointers: KVec<*const bindings::uverbs_attr_def>,
    _method: KBox<bindings::uverbs_method_def>,
    _method_pointer: KBox<*const bindings::uverbs_method_def>,
    object: KBox<bindings::uverbs_object_def>,
}

impl Method {
    /// Describes a new method or, without a handler, adds attributes to one of the core's.
    ///
    /// Fails with `EINVAL` if a new method or an attribute has an ID outside the drivers'
    /// namespace. Such an ID could collide with one of the core's, which would make the core warn.
    pub(super) fn new(
        object_id: u32,
        method_id: u16,
        handler: Option<Handler>,
        attr_defs: impl IntoIterator<Item = bindings::uverbs_attr_def>,
    ) -> Result<Self> {
        if handler.is_some() && !is_driver_id(method_id) {
            return Err(EINVAL);
        }
        let mut attrs = KVec::new();
        for attr in attr_defs {
            if !is_driver_id(attr.id) {
                return Err(EINVAL);
            }
            attrs.push(attr, GFP_KERNEL)?;
        }
        let mut attr_pointers = KVec::new();
        for attr in &attrs {
            attr_pointers.push(ptr::from_ref(attr), GFP_KERNEL)?;
        }

        let method = bindings::uverbs_method_def {
            id: method_id,
            flags: 0,
            num_attrs: attr_pointers.len(),
            attrs: attr_pointers.as_ptr().cast(),
            handler,
        };
        let method = KBox::new(method, GFP_KERNEL)?;
        let method_pointer = KBox::new(&raw const *method, GFP_KERNEL)?;
        let object = bindings::uverbs_object_def {
            id: object_id as u16,
            type_attrs: ptr::null(),
            num_methods: 1,
            methods: (&raw const *method_pointer).cast(),
        };
        Ok(Self {
            object: KBox::new(object, GFP_KERNEL)?,
            _attrs: attrs,
            _attr_pointers: attr_pointers,
            _method: method,
            _method_pointer: method_pointer,
        })
    }
}

fn zeroed_definition() -> bindings::uapi_definition {
    // SAFETY: `uapi_definition` holds only integers, raw pointers and optional functions.
    unsafe { mem::zeroed() }
}

/// All the methods that a driver adds, and the array of `struct uapi_definition` that lists them.
#[derive(Default)]
pub(super) struct DriverDef {
    methods: KVec<Method>,
    definitions: KVec<bindings::uapi_definition>,
}

// SAFETY: The pointers lead only to allocations that the same value owns.
unsafe impl Send for DriverDef {}
// SAFETY: The tables change only through `&mut self`.
unsafe impl Sync for DriverDef {}

impl DriverDef {
    /// Adds a method. Fails with `EEXIST` if another method has been added to the same uverbs
    /// object.
    ///
    /// No two features of this crate add to the same object, so `EEXIST` means that a driver has
    /// enabled one feature twice.
    pub(super) fn add(&mut self, method: Method) -> Result {
        let object_id = method.object.id;
        if self
            .methods
            .iter()
            .any(|other| other.object.id == object_id)
        {
            return Err(EEXIST);
        }
        self.methods.push(method, GFP_KERNEL)?;
        Ok(())
    }

    /// Lists the methods, and returns the value for `ib_device.driver_def`.
    ///
    /// The result is valid until `self` is next changed, or dropped. It is null without methods.
    pub(super) fn finish(&mut self) -> Result<*const bindings::uapi_definition> {
        if self.methods.is_empty() {
            return Ok(ptr::null());
        }
        self.definitions.clear();
        for Method { object, .. } in &self.methods {
            let mut definition = zeroed_definition();
            definition.kind = bindings::uapi_definition_kind_UAPI_DEF_CHAIN_OBJ_TREE as u8;
            definition.__bindgen_anon_1.object_start.object_id = object.id;
            definition.__bindgen_anon_2.chain_obj_tree = &raw const **object;
            self.definitions.push(definition, GFP_KERNEL)?;
        }
        // A zeroed element is `UAPI_DEF_END`.
        self.definitions.push(zeroed_definition(), GFP_KERNEL)?;
        Ok(self.definitions.as_ptr())
    }
}
