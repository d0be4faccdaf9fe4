// SPDX-License-Identifier: GPL-2.0

//! A driver's own ioctl method on memory regions.

use crate::{
    bindings,
    device::Device,
    mr::MrObject,
    object::status,
    Builder,
    Operations, //
};
use core::mem;
use kernel::{error::to_result, prelude::*};

/// A driver whose provider can ask about a region, with a method of `UVERBS_OBJECT_MR`.
///
/// All the numbers must be in the drivers' namespace, which starts at `1 << 12`.
pub trait MrQuery: Operations {
    /// The method's number.
    const METHOD: u16;
    /// The number of the attribute that names the region.
    const HANDLE: u16;
    /// The numbers of the answer's attributes. Each is a `u16`, and each is mandatory.
    const ANSWERS: &'static [u16];

    /// The value of one of [`Self::ANSWERS`].
    fn query_mr(&self, mr: &Self::Mr, attribute: u16) -> Result<u16>;
}

/// The method's description. Each part points into the heap block of the one before it.
pub(crate) struct Tables {
    _attributes: KVec<bindings::uverbs_attr_def>,
    _attribute_list: KVec<*const bindings::uverbs_attr_def>,
    _method: KBox<bindings::uverbs_method_def>,
    _method_list: KBox<*const bindings::uverbs_method_def>,
    _object: KBox<bindings::uverbs_object_def>,
    definitions: KBox<[bindings::uapi_definition; 2]>,
}

// SAFETY: The pointers lead only to parts of the same tables, which do not change.
unsafe impl Send for Tables {}
// SAFETY: Likewise.
unsafe impl Sync for Tables {}

/// A mandatory attribute. `shape` is what C's union `u` holds for its `kind`.
fn attribute(
    id: u16,
    kind: bindings::uverbs_attr_type,
    shape: [u16; 2],
) -> bindings::uverbs_attr_def {
    // SAFETY: It holds integers and raw pointers.
    let mut attribute: bindings::uverbs_attr_def = unsafe { mem::zeroed() };
    attribute.id = id;
    attribute.attr.type_ = kind as u8;
    attribute.attr.set_mandatory(1);
    attribute.attr.u.bindgen_union_field = shape;
    attribute
}

impl Tables {
    fn new<T: MrQuery>() -> Result<Self> {
        const OBJECT: u16 = bindings::UVERBS_OBJECT_MR as u16;
        const SIZE: u16 = size_of::<u16>() as u16;
        let reading = u16::from_ne_bytes([bindings::UVERBS_ACCESS_READ as u8, 0]);
        let mut attributes = KVec::new();
        attributes.push(
            attribute(T::HANDLE, bindings::UVERBS_ATTR_TYPE_IDR, [OBJECT, reading]),
            GFP_KERNEL,
        )?;
        for &id in T::ANSWERS {
            attributes.push(
                attribute(id, bindings::UVERBS_ATTR_TYPE_PTR_OUT, [SIZE, SIZE]),
                GFP_KERNEL,
            )?;
        }
        let mut attribute_list = KVec::new();
        for attribute in &attributes {
            attribute_list.push(core::ptr::from_ref(attribute), GFP_KERNEL)?;
        }

        let method = bindings::uverbs_method_def {
            id: T::METHOD,
            flags: 0,
            num_attrs: attribute_list.len(),
            attrs: attribute_list.as_ptr().cast(),
            handler: Some(handler::<T>),
        };
        let method = KBox::new(method, GFP_KERNEL)?;
        let method_list = KBox::new(&raw const *method, GFP_KERNEL)?;
        let object = bindings::uverbs_object_def {
            id: OBJECT,
            type_attrs: core::ptr::null(),
            num_methods: 1,
            methods: (&raw const *method_list).cast(),
        };
        let object = KBox::new(object, GFP_KERNEL)?;

        // SAFETY: They hold integers and raw pointers. The second stays zero, which ends the list.
        let definitions: [bindings::uapi_definition; 2] = unsafe { mem::zeroed() };
        let mut definitions = KBox::new(definitions, GFP_KERNEL)?;
        definitions[0].kind = bindings::UAPI_DEF_CHAIN_OBJ_TREE as u8;
        definitions[0].__bindgen_anon_1.bindgen_union_field[0] = OBJECT;
        definitions[0].__bindgen_anon_2.chain_obj_tree = &raw const *object;
        Ok(Self {
            _attributes: attributes,
            _attribute_list: attribute_list,
            _method: method,
            _method_list: method_list,
            _object: object,
            definitions,
        })
    }
}

impl<T: MrQuery> Builder<'_, T> {
    /// Offers the driver's method to processes.
    pub fn mr_query(mut self) -> Result<Self> {
        let raw = self.raw();
        let tables = self
            .state
            .as_mut()
            .project()
            .mr_query
            .insert(Tables::new::<T>()?);
        // SAFETY: The device is not registered yet, and the tables outlive its registration.
        unsafe { (*raw).driver_def = tables.definitions.as_ptr() };
        Ok(self)
    }
}

/// # Safety
///
/// Only for the core to call, as the handler of the method that [`Tables::new`] describes.
unsafe extern "C" fn handler<T: MrQuery>(attrs: *mut bindings::uverbs_attr_bundle) -> c_int {
    // SAFETY: The handle is mandatory, so the core has looked it up as a region of this device,
    // and keeps that live during the call.
    let (driver, mr) = unsafe {
        let mr = bindings::rdma_rs_attr_get_obj(attrs, T::HANDLE).cast::<bindings::ib_mr>();
        (Device::<T>::driver((*mr).device), MrObject::<T>::data(mr))
    };
    status(T::ANSWERS.iter().try_for_each(|&id| {
        let value = driver.query_mr(mr, id)?;
        // SAFETY: The attributes are this call's, and `value` has that many bytes.
        to_result(unsafe {
            bindings::uverbs_copy_to(
                attrs,
                id.into(),
                (&raw const value).cast(),
                size_of_val(&value),
            )
        })
    }))
}
