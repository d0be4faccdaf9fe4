// SPDX-License-Identifier: GPL-2.0

//! The C functions in a device's `struct ib_device_ops`, which call a driver's Rust methods.
//!
//! This file has the tables, and what all the functions share. Each child module has the functions
//! for one kind of object.
//!
//! The safety comments use two terms. A *device of `T`* is a [`Device<T>`] that the RDMA core is
//! registering, has registered or is unregistering. An object is the core's C structure, followed
//! by a *Rust part*: what this crate keeps (`extra`), and what the driver keeps (`data`). The
//! object is *live* while its Rust part is initialized; see [`Object`].
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

mod ah;
mod comp_cntr;
mod cq;
mod data_path;
mod mr;
mod mw;
mod node;
#[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
mod odp;
mod pd;
mod port;
mod qp;
mod srq;
mod stats;
mod ucontext;
mod xrc;

use super::{
    operations::{
        comp_cntr::CompCntrOperations,
        mw::MwOperations,
        srq::SrqOperations,
        user::User,
        xrc::XrcOperations,
        Operations, //
    },
    state::{Device, State},
};
use crate::{
    bindings,
    objects::{
        mmap,
        object::{CoreObject, Filled, Object, Place},
        udata::Caller,
        wr_list::SendWrObjects, //
    },
};
use core::marker::PhantomData;
use kernel::{error::to_result, prelude::*};
use zerocopy::Immutable;

/// Makes a static `struct ib_device_ops` whose other fields are all zero.
macro_rules! ops {
    ($($name:ident: $value:expr,)*) => {
        &const {
            bindings::ib_device_ops {
                $($name: $value,)*
                // SAFETY: The table holds only integers, raw pointers and optional functions.
                ..unsafe { core::mem::zeroed() }
            }
        }
    };
}

/// The entry of [`ops!`] for an operation that a driver may or may not have. `#[vtable]` sets
/// `T::HAS_FOO` if the driver implements the method `foo`.
macro_rules! optional {
    ($is_offered:expr, $function:expr) => {
        if $is_offered {
            Some($function)
        } else {
            None
        }
    };
}

/// Names the part that the driver `T` keeps for one kind of the core's objects.
trait DriverData<T>: CoreObject {
    type Data;
}

/// Implements [`DriverData`] with an associated type of one of the driver's traits.
macro_rules! impl_driver_data {
    ($($name:ident: $trait:ident::$data:ident,)*) => {
        $(impl<T: $trait> DriverData<T> for bindings::$name {
            type Data = T::$data;
        })*
    };
}

impl_driver_data! {
    ib_ah: Operations::Ah,
    ib_comp_cntr: CompCntrOperations::CompCntr,
    ib_cq: Operations::Cq,
    ib_mr: Operations::Mr,
    ib_mw: MwOperations::Mw,
    ib_pd: Operations::Pd,
    ib_qp: Operations::Qp,
    ib_srq: SrqOperations::Srq,
    ib_ucontext: Operations::Context,
    ib_xrcd: XrcOperations::Xrcd,
}

impl<T: Operations> SendWrObjects for T {
    type Ah = <T as Operations>::Ah;
    type Mr = <T as Operations>::Mr;
}

/// The C operations of the driver `T`.
pub(super) struct Adapter<T>(PhantomData<T>);

// The tables.
impl<T: Operations> Adapter<T> {
    /// Returns the operations that depend on nothing but what `T` implements of [`Operations`].
    pub(super) fn ops() -> &'static bindings::ib_device_ops {
        ops! {
            driver_id: T::DRIVER_ID,
            uverbs_abi_ver: T::ABI_VERSION,

            query_device: Some(Self::query_device),
            get_dev_fw_str: optional!(T::HAS_GET_DEV_FW_STR, Self::get_dev_fw_str),

            query_port: Some(Self::query_port),
            query_port_speed: Some(Self::query_port_speed),
            get_port_immutable: Some(Self::get_port_immutable),
            get_link_layer: Some(Self::get_link_layer),
            query_gid: Some(Self::query_gid),
            query_pkey: Some(Self::query_pkey),
            process_mad: optional!(T::HAS_QUERY_PORT_COUNTERS, Self::process_mad),

            size_ib_ucontext: size_of::<Object<bindings::ib_ucontext, T::Context>>(),
            alloc_ucontext: Some(Self::alloc_ucontext),
            query_ucontext: optional!(T::HAS_QUERY_UCONTEXT, Self::query_ucontext),
            ufile_hw_cleanup: Some(Self::ufile_hw_cleanup),
            disassociate_ucontext: Some(Self::disassociate_ucontext),
            dealloc_ucontext: Some(Self::dealloc_ucontext),
            mmap: Some(Self::mmap),
            mmap_free: Some(mmap::mmap_free),

            size_ib_pd: size_of::<Object<bindings::ib_pd, T::Pd>>(),
            alloc_pd: Some(Self::alloc_pd),
            dealloc_pd: Some(Self::dealloc_pd),

            size_ib_ah: size_of::<Object<bindings::ib_ah, T::Ah>>(),
            create_user_ah: Some(Self::create_ah),
            query_ah: optional!(T::HAS_QUERY_AH, Self::query_ah),
            destroy_ah: Some(Self::destroy_ah),

            size_ib_cq: size_of::<Object<bindings::ib_cq, T::Cq>>(),
            create_user_cq: Some(Self::create_cq),
            resize_user_cq: optional!(T::HAS_RESIZE_USER_CQ, Self::resize_user_cq),
            modify_cq: optional!(T::HAS_MODIFY_CQ, Self::modify_cq),
            fill_res_cq_entry: optional!(T::HAS_FILL_RES_CQ_ENTRY, Self::fill_res_cq_entry),
            pre_destroy_cq: Some(Self::pre_destroy_cq),
            destroy_cq: Some(Self::destroy_cq),

            size_ib_qp: size_of::<Object<bindings::ib_qp, T::Qp>>(),
            create_qp: Some(Self::create_qp),
            modify_qp: Some(Self::modify_qp),
            query_qp: Some(Self::query_qp),
            attach_mcast: optional!(T::HAS_ATTACH_MCAST, Self::attach_mcast),
            detach_mcast: optional!(T::HAS_DETACH_MCAST, Self::detach_mcast),
            fill_res_qp_entry: optional!(T::HAS_FILL_RES_QP_ENTRY, Self::fill_res_qp_entry),
            destroy_qp: Some(Self::destroy_qp),

            reg_user_mr: Some(Self::reg_user_mr),
            reg_user_mr_dmabuf: optional!(T::SUPPORTS_DMABUF, Self::reg_user_mr_dmabuf),
            rereg_user_mr: optional!(T::HAS_REREG_USER_MR, Self::rereg_user_mr),
            fill_res_mr_entry: optional!(T::HAS_FILL_RES_MR_ENTRY, Self::fill_res_mr_entry),
            dereg_mr: Some(Self::dereg_mr),

            // Only kernel clients use the operations below. A driver serves kernel clients if it
            // implements `post_send`.
            create_ah: optional!(T::HAS_POST_SEND, Self::create_ah),
            create_cq: optional!(T::HAS_POST_SEND, Self::create_cq),
            post_send: optional!(T::HAS_POST_SEND, Self::post_send),
            post_recv: optional!(T::HAS_POST_RECV, Self::post_recv),
            poll_cq: optional!(T::HAS_POLL_CQ, Self::poll_cq),
            req_notify_cq: optional!(T::HAS_REQ_NOTIFY_CQ, Self::req_notify_cq),
            get_dma_mr: optional!(T::HAS_GET_DMA_MR, Self::get_dma_mr),
            alloc_mr: optional!(T::HAS_ALLOC_MR, Self::alloc_mr),
            map_mr_sg: optional!(T::HAS_SET_PAGE, Self::map_mr_sg),
        }
    }

    /// Returns the operations of a device that has a node description (`node_desc`).
    pub(super) fn node_desc_ops() -> &'static bindings::ib_device_ops {
        ops! {
            modify_device: Some(Self::modify_device),
        }
    }

    /// Returns the operations of a device that has `hw_counters` apart from those of its ports.
    pub(super) fn device_stats_ops() -> &'static bindings::ib_device_ops {
        ops! {
            alloc_hw_device_stats: Some(Self::alloc_hw_device_stats),
            // This is not `optional!`: the core calls it without a check for null, and `#[vtable]`
            // does not see a method that a macro generates.
            get_hw_stats: Some(Self::get_hw_stats),
        }
    }

    /// Returns the operations of a device whose ports have `hw_counters`.
    pub(super) fn port_stats_ops() -> &'static bindings::ib_device_ops {
        ops! {
            alloc_hw_port_stats: Some(Self::alloc_hw_port_stats),
            get_hw_stats: Some(Self::get_hw_stats),
        }
    }

    /// Returns the operations of a device that has a RoCE port.
    pub(super) fn roce_ops() -> &'static bindings::ib_device_ops {
        ops! {
            add_gid: Some(Self::add_gid),
            del_gid: Some(Self::del_gid),
            modify_port: Some(Self::modify_port),
            report_port_event: Some(Self::report_port_event),
        }
    }

    #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
    pub(super) fn odp_ops() -> &'static bindings::ib_device_ops {
        ops! {
            advise_mr: Some(Self::advise_mr),
            fill_stat_mr_entry: Some(Self::fill_stat_mr_entry),
        }
    }

    pub(super) fn srq_ops() -> &'static bindings::ib_device_ops
    where
        T: SrqOperations,
    {
        ops! {
            size_ib_srq: size_of::<Object<bindings::ib_srq, T::Srq>>(),
            create_srq: Some(Self::create_srq),
            modify_srq: Some(Self::modify_srq),
            query_srq: Some(Self::query_srq),
            post_srq_recv: Some(Self::post_srq_recv),
            fill_res_srq_entry: optional!(T::HAS_FILL_RES_SRQ_ENTRY, Self::fill_res_srq_entry),
            destroy_srq: Some(Self::destroy_srq),
        }
    }

    pub(super) fn xrc_ops() -> &'static bindings::ib_device_ops
    where
        T: XrcOperations,
    {
        ops! {
            size_ib_xrcd: size_of::<Object<bindings::ib_xrcd, T::Xrcd>>(),
            alloc_xrcd: Some(Self::alloc_xrcd),
            dealloc_xrcd: Some(Self::dealloc_xrcd),
        }
    }

    pub(super) fn mw_ops() -> &'static bindings::ib_device_ops
    where
        T: MwOperations,
    {
        ops! {
            size_ib_mw: size_of::<Object<bindings::ib_mw, T::Mw>>(),
            alloc_mw: Some(Self::alloc_mw),
            dealloc_mw: Some(Self::dealloc_mw),
        }
    }

    pub(super) fn comp_cntr_ops() -> &'static bindings::ib_device_ops
    where
        T: CompCntrOperations,
    {
        ops! {
            size_ib_comp_cntr: size_of::<Object<bindings::ib_comp_cntr, T::CompCntr>>(),
            query_comp_cntr_caps: Some(Self::query_comp_cntr_caps),
            create_comp_cntr: Some(Self::create_comp_cntr),
            qp_attach_comp_cntr: Some(Self::qp_attach_comp_cntr),
            modify_comp_cntr: Some(Self::modify_comp_cntr),
            destroy_comp_cntr: Some(Self::destroy_comp_cntr),
        }
    }
}

// What the operations share.
impl<T: Operations> Adapter<T> {
    /// Borrows the state of the device that an object belongs to.
    ///
    /// # Safety
    ///
    /// The core has set the device of `raw` to a device of `T`, and a verb runs for all of `'a`.
    unsafe fn state<'a, C: CoreObject>(raw: *const C) -> &'a State<T> {
        // SAFETY: The core has set the object's device.
        let device = unsafe { C::device(raw) };
        // SAFETY: It is a device of `T`, and one of its verbs runs for all of `'a`.
        unsafe { Device::state(device) }
    }

    /// Borrows the driver of the device that an object belongs to.
    ///
    /// # Safety
    ///
    /// The core has set the device of `raw` to a device of `T`, and a verb runs for all of `'a`.
    unsafe fn driver<'a, C: CoreObject>(raw: *const C) -> &'a T {
        // SAFETY: The object's device is a device of `T`, and a verb runs for all of `'a`.
        &unsafe { Self::state(raw) }.driver
    }

    /// Borrows a whole object.
    ///
    /// # Safety
    ///
    /// `raw` is an object of a device of `T`, and is live for `'a`.
    unsafe fn object<'a, C: DriverData<T>>(raw: *const C) -> &'a Object<C, C::Data> {
        // SAFETY: The object is live, and the driver's part of such an object of `T` is a
        // `C::Data`.
        unsafe { Object::from_raw(raw) }
    }

    /// Borrows the driver's part of an object.
    ///
    /// # Safety
    ///
    /// `raw` is an object of a device of `T`, and is live for `'a`.
    unsafe fn data<'a, C: DriverData<T>>(raw: *const C) -> &'a C::Data {
        // SAFETY: The object is live, and the driver's part of such an object of `T` is a
        // `C::Data`.
        unsafe { Object::data(raw) }
    }

    /// Makes an object live that the core has allocated. `extra` becomes this crate's part of the
    /// object, and `init_data` makes the driver's part: it gets the driver, the calling process if
    /// there is one, and the uninitialized [`Place`] to fill.
    ///
    /// # Safety
    ///
    /// - The core has allocated `raw`, with the size that `T`'s table names, for a device of `T`,
    ///   and has set its device. It is calling the verb that creates the object.
    /// - `udata` is null, or belongs to the running system call. In that case the call has a live
    ///   context of the same device, and the context outlives the object.
    unsafe fn create<C: DriverData<T>>(
        raw: *mut C,
        udata: *mut bindings::ib_udata,
        extra: C::Extra,
        init_data: impl FnOnce(&T, Option<&mut User<'_, T>>, Place<'_, C::Data>) -> Result<Filled>,
    ) -> Result {
        // SAFETY: The core has set the object's device, and a verb is running.
        let driver = unsafe { Self::driver(raw) };
        let init_data = |caller: Option<Caller<'_>>, place: Place<'_, C::Data>| {
            let mut user = caller.map(|caller| {
                // SAFETY: The context of `udata` is live, and belongs to a device of `T`.
                unsafe { User::new(caller) }
            });
            init_data(driver, user.as_mut(), place)
        };
        // SAFETY: The allocation is new and has the size of this `Object`. `udata` is null, or has
        // a context that outlives the object.
        unsafe { Object::create(raw, udata, extra, init_data) }
    }

    /// Asks the driver, through `try_destroy`, whether an object may be destroyed. The driver is
    /// asked only if a process has called the destroy verb itself.
    ///
    /// A kernel client's destroy, or the cleanup after a process, must not fail: the core would
    /// warn, and leak the object.
    ///
    /// # Safety
    ///
    /// `raw` is a live object of a device of `T`, and the core is calling the verb that destroys
    /// it. `context` is null, or a live context of that device.
    unsafe fn ask_to_destroy<C: DriverData<T>>(
        raw: *mut C,
        context: *mut bindings::ib_ucontext,
        try_destroy: impl FnOnce(&T, &C::Data) -> Result,
    ) -> Result {
        if context.is_null() {
            return Ok(());
        }
        // SAFETY: `context` is a live context of a device of `T`.
        let context = unsafe { Self::object(context) };
        if context.extra.is_closing() {
            return Ok(());
        }
        // SAFETY: The object belongs to a device of `T`, and a verb is running.
        let driver = unsafe { Self::driver(raw) };
        // SAFETY: The object is live, and belongs to a device of `T`.
        let data = unsafe { Self::data(raw) };
        try_destroy(driver, data)
    }

    /// Drops the Rust part of an object that the core frees next.
    ///
    /// # Safety
    ///
    /// `raw` is a live object of a device of `T`, and nothing uses it any more.
    unsafe fn destroy<C: DriverData<T>>(raw: *mut C) {
        // SAFETY: The object is live and unused, and the driver's part of it is a `C::Data`.
        unsafe { Object::<C, C::Data>::destroy(raw) };
    }
}

/// Returns the user context that owns a uobject, or null if `uobject` is null, as it is for a
/// kernel client's object.
///
/// # Safety
///
/// `uobject` is null or valid.
unsafe fn uobject_context(uobject: *mut bindings::ib_uobject) -> *mut bindings::ib_ucontext {
    if uobject.is_null() {
        return core::ptr::null_mut();
    }
    // SAFETY: `uobject` is valid, and the core clears its context only after destroying its object.
    unsafe { (*uobject).context }
}

/// Writes `value` to the output attribute `attr_id` of an ioctl.
///
/// # Safety
///
/// `attrs` belongs to the running system call.
unsafe fn copy_to_attr(
    attrs: *mut bindings::uverbs_attr_bundle,
    attr_id: u16,
    value: &(impl IntoBytes + Immutable),
) -> Result {
    let bytes = value.as_bytes();
    // SAFETY: The bundle is valid. `bytes` is valid for reads of its length, and `IntoBytes` rules
    // out uninitialized padding.
    to_result(unsafe {
        bindings::uverbs_copy_to(attrs, attr_id.into(), bytes.as_ptr().cast(), bytes.len())
    })
}

/// Converts a result to what a verb returns in C: 0, or a negative errno.
fn to_status(result: Result) -> c_int {
    match result {
        Ok(()) => 0,
        Err(error) => error.to_errno(),
    }
}

/// Converts a result to what a verb that creates an MR returns in C: the MR, or an error pointer.
fn to_err_ptr(result: Result<*mut bindings::ib_mr>) -> *mut bindings::ib_mr {
    result.unwrap_or_else(Error::to_ptr)
}
