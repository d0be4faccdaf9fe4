// SPDX-License-Identifier: GPL-2.0

//! What a driver adds to the core's ioctls.

use crate::{
    bindings,
    context::ContextObject,
    device::Device,
    mr::MrObject,
    object::status,
    Builder,
    Operations, //
};
use core::mem;
use kernel::{error::to_result, prelude::*};
use zerocopy::Immutable;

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

/// A driver whose contexts can be imported by another process, which then asks about them.
pub trait ContextQuery: Operations {
    /// The number of the answer's attribute, in the drivers' namespace.
    const ANSWER: u16;
    /// What the provider needs to know.
    type Answer: IntoBytes + Immutable;

    /// Describes a context.
    fn query_context(&self, context: &Self::Context) -> Self::Answer;
}

type Handler = Option<unsafe extern "C" fn(*mut bindings::uverbs_attr_bundle) -> c_int>;

/// A method's description. Each part points into the heap block of the one before it.
struct Method {
    _attributes: KVec<bindings::uverbs_attr_def>,
    _attribute_list: KVec<*const bindings::uverbs_attr_def>,
    _method: KBox<bindings::uverbs_method_def>,
    _method_list: KBox<*const bindings::uverbs_method_def>,
    object: KBox<bindings::uverbs_object_def>,
}

/// A device's methods, and the list of them that the core reads.
#[derive(Default)]
pub(crate) struct Tables {
    methods: KVec<Method>,
    definitions: KVec<bindings::uapi_definition>,
}

// SAFETY: The pointers lead only to parts of the same tables, which change only through `&mut`.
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
    [attribute.attr.u.ptr.len, attribute.attr.u.ptr.min_len] = shape;
    attribute
}

/// An answer that is an `A`.
fn answer<A>(id: u16) -> bindings::uverbs_attr_def {
    attribute(
        id,
        bindings::uverbs_attr_type_UVERBS_ATTR_TYPE_PTR_OUT,
        [size_of::<A>() as u16; 2],
    )
}

impl Method {
    /// Without a handler, it adds attributes to one of the core's methods.
    fn new(
        object: u32,
        id: u16,
        handler: Handler,
        all: impl Iterator<Item = bindings::uverbs_attr_def>,
    ) -> Result<Self> {
        // The core warns of a handler or an attribute that takes the place of one of its own.
        let is_drivers = |id: u16| id >> bindings::UVERBS_ID_NS_SHIFT == 1;
        if handler.is_some() && !is_drivers(id) {
            return Err(EINVAL);
        }
        let (mut attributes, mut attribute_list) = (KVec::new(), KVec::new());
        for attribute in all {
            if !is_drivers(attribute.id) {
                return Err(EINVAL);
            }
            attributes.push(attribute, GFP_KERNEL)?;
        }
        for attribute in &attributes {
            attribute_list.push(core::ptr::from_ref(attribute), GFP_KERNEL)?;
        }
        let method = bindings::uverbs_method_def {
            id,
            flags: 0,
            num_attrs: attribute_list.len(),
            attrs: attribute_list.as_ptr().cast(),
            handler,
        };
        let method = KBox::new(method, GFP_KERNEL)?;
        let method_list = KBox::new(&raw const *method, GFP_KERNEL)?;
        let object = bindings::uverbs_object_def {
            id: object as u16,
            type_attrs: core::ptr::null(),
            num_methods: 1,
            methods: (&raw const *method_list).cast(),
        };
        Ok(Self {
            object: KBox::new(object, GFP_KERNEL)?,
            _attributes: attributes,
            _attribute_list: attribute_list,
            _method: method,
            _method_list: method_list,
        })
    }
}

impl<T: Operations> Builder<'_, T> {
    fn with_method(mut self, method: Method) -> Result<Self> {
        let raw = self.raw();
        let Tables {
            methods,
            definitions,
        } = self.state.as_mut().project().ioctls;
        // Each family adds to an object of its own, so this one has been named twice.
        if methods
            .iter()
            .any(|other| other.object.id == method.object.id)
        {
            return Err(EEXIST);
        }
        methods.push(method, GFP_KERNEL)?;
        definitions.clear();
        for index in 0..=methods.len() {
            // SAFETY: It holds integers and raw pointers. The last stays zero, which ends the list.
            let mut definition: bindings::uapi_definition = unsafe { mem::zeroed() };
            if let Some(Method { object, .. }) = methods.get(index) {
                definition.kind = bindings::uapi_definition_kind_UAPI_DEF_CHAIN_OBJ_TREE as u8;
                definition.__bindgen_anon_1.object_start.object_id = object.id;
                definition.__bindgen_anon_2.chain_obj_tree = &raw const **object;
            }
            definitions.push(definition, GFP_KERNEL)?;
        }
        // SAFETY: The device is not registered yet, and the tables outlive its registration.
        unsafe { (*raw).driver_def = definitions.as_ptr() };
        Ok(self)
    }
}

impl<T: Operations> Builder<'_, T> {
    /// Adds mandatory descriptions of buffers to one of the core's methods.
    pub(crate) fn with_buffers(self, object: u32, method: u32, ids: &[u16]) -> Result<Self> {
        let size = size_of::<bindings::ib_uverbs_buffer_desc>() as u16;
        let attributes = ids.iter().map(|&id| {
            let mut buffer = attribute(
                id,
                bindings::uverbs_attr_type_UVERBS_ATTR_TYPE_PTR_IN,
                [size; 2],
            );
            buffer.attr.set_zero_trailing(1);
            buffer
        });
        self.with_method(Method::new(object, method as u16, None, attributes)?)
    }
}

impl<T: MrQuery> Builder<'_, T> {
    /// Offers the driver's method to processes.
    pub fn mr_query(self) -> Result<Self> {
        let reading = u16::from_ne_bytes([bindings::uverbs_obj_access_UVERBS_ACCESS_READ as u8, 0]);
        let handle = attribute(
            T::HANDLE,
            bindings::uverbs_attr_type_UVERBS_ATTR_TYPE_IDR,
            [
                bindings::uverbs_default_objects_UVERBS_OBJECT_MR as u16,
                reading,
            ],
        );
        let attributes = Iterator::chain(
            core::iter::once(handle),
            T::ANSWERS.iter().copied().map(answer::<u16>),
        );
        self.with_method(Method::new(
            bindings::uverbs_default_objects_UVERBS_OBJECT_MR,
            T::METHOD,
            Some(query_mr::<T>),
            attributes,
        )?)
    }
}

impl<T: ContextQuery> Builder<'_, T> {
    /// Lets processes import a context, and then its PDs and regions.
    pub fn context_query(self) -> Result<Self> {
        let (id, attributes) = (
            bindings::uverbs_methods_device_UVERBS_METHOD_QUERY_CONTEXT as u16,
            [answer::<T::Answer>(T::ANSWER)],
        );
        let method = Method::new(
            bindings::uverbs_default_objects_UVERBS_OBJECT_DEVICE,
            id,
            None,
            attributes.into_iter(),
        )?;
        Ok(self
            .with_method(method)?
            .with(ops! { query_ucontext: Some(query_ucontext::<T>), }))
    }
}

/// # Safety
///
/// `attrs` are the attributes of the running system call.
unsafe fn give(
    attrs: *mut bindings::uverbs_attr_bundle,
    id: u16,
    value: &(impl IntoBytes + Immutable),
) -> Result {
    let bytes = value.as_bytes();
    // SAFETY: The caller vouches for the attributes, and `bytes` are all initialised.
    to_result(unsafe {
        bindings::uverbs_copy_to(attrs, id.into(), bytes.as_ptr().cast(), bytes.len())
    })
}

/// # Safety
///
/// Only for the core to call, as the handler of the method that [`Builder::mr_query`] describes.
unsafe extern "C" fn query_mr<T: MrQuery>(attrs: *mut bindings::uverbs_attr_bundle) -> c_int {
    // SAFETY: The handle is mandatory, so the core has looked it up as a region of this device,
    // and keeps that live during the call.
    let (driver, mr) = unsafe {
        let mr = bindings::uverbs_attr_get_obj(attrs, T::HANDLE).cast::<bindings::ib_mr>();
        (Device::<T>::driver((*mr).device), MrObject::<T>::data(mr))
    };
    status(T::ANSWERS.iter().try_for_each(|&id| {
        let value = driver.query_mr(mr, id)?;
        // SAFETY: The attributes are this call's.
        unsafe { give(attrs, id, &value) }
    }))
}

/// # Safety
///
/// Only for the core to call, as the operation of this name of a device of `T`.
unsafe extern "C" fn query_ucontext<T: ContextQuery>(
    context: *mut bindings::ib_ucontext,
    attrs: *mut bindings::uverbs_attr_bundle,
) -> c_int {
    // SAFETY: The core passes a live context and this call's attributes.
    status(unsafe {
        let answer =
            Device::<T>::driver((*context).device).query_context(ContextObject::<T>::data(context));
        give(attrs, T::ANSWER, &answer)
    })
}
