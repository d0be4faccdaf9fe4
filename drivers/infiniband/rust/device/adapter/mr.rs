// SPDX-License-Identifier: GPL-2.0

//! The operations on memory regions (MRs), both those of processes and those of kernel clients.
//!
//! The RDMA core calls these functions, and they call the driver `T`. A *device of `T`* is one that
//! this driver registers. An object is *live* while the Rust part that follows its C structure is
//! initialized. That part holds this crate's data (`extra`) and the driver's (`data`), which
//! `place.fill` builds. `ask_to_destroy` lets the driver refuse a process's call to destroy an
//! object.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use super::{copy_to_attr, to_err_ptr, to_status, Adapter};
use crate::{
    bindings,
    device::operations::Operations,
    objects::{
        driver_attrs::DriverAttrs,
        mr::{self, Extra},
        udata::Udata,
        umem::{Source, UserMemory}, //
    },
    values::access::AccessFlags,
};
use core::ptr;
use kernel::{error::from_result, prelude::*, sync::atomic::Relaxed};

const IB_ACCESS_ON_DEMAND: c_int = bindings::ib_access_flags_IB_ACCESS_ON_DEMAND as c_int;

const IB_MR_REREG_TRANS: c_int = bindings::ib_mr_rereg_flags_IB_MR_REREG_TRANS as c_int;
const IB_MR_REREG_PD: c_int = bindings::ib_mr_rereg_flags_IB_MR_REREG_PD as c_int;
const IB_MR_REREG_ACCESS: c_int = bindings::ib_mr_rereg_flags_IB_MR_REREG_ACCESS as c_int;

/// What a process asks to have registered.
#[derive(Clone, Copy)]
struct RegRequest {
    source: Source,
    length: u64,
    iova: u64,
    access: c_int,
}

/// Returns whether an MR with these access flags needs pages that are pinned for writing.
fn is_writable(access: c_int) -> bool {
    // SAFETY: `ib_access_writable` only tests bits of its argument.
    unsafe { bindings::ib_access_writable(access) }
}

/// Returns whether an MR can keep its pages through a reregistration with `flags` and `access`.
fn can_rereg_in_place(extra: &Extra, flags: c_int, access: c_int) -> bool {
    if flags & IB_MR_REREG_TRANS != 0 {
        return false;
    }
    if is_writable(access) && !is_writable(extra.initial_access) {
        return false;
    }
    let was_on_demand = extra.initial_access & IB_ACCESS_ON_DEMAND != 0;
    let is_on_demand = access & IB_ACCESS_ON_DEMAND != 0;
    if is_on_demand != was_on_demand {
        return false;
    }
    // An on-demand paging MR checks prefetches against the PD that it was created in, so it cannot
    // move to another.
    !is_on_demand || flags & IB_MR_REREG_PD == 0
}

impl<T: Operations> Adapter<T> {
    /// Creates a process's MR, whose pages are either pinned or paged on demand.
    ///
    /// # Safety
    ///
    /// `pd` is a live PD of a device of `T`, and `current` owns the memory. `udata` belongs to the
    /// running system call, or is null for a kernel client's `ib_reg_user_mr()`.
    unsafe fn register(
        pd: *mut bindings::ib_pd,
        request: RegRequest,
        udata: *mut bindings::ib_udata,
    ) -> Result<*mut bindings::ib_mr> {
        // SAFETY: `udata` is null, or belongs to the running system call.
        let udata = unsafe { Udata::from_raw(udata) };
        let mr = match request.source {
            #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
            Source::Address(start)
                if T::HAS_REG_ODP_MR && request.access & IB_ACCESS_ON_DEMAND != 0 =>
            {
                // `reg_odp_mr` is not shown the udata, so the process must not send driver data.
                if let Some(udata) = udata {
                    udata.no_request()?;
                }
                let RegRequest {
                    length,
                    iova,
                    access,
                    ..
                } = request;
                // SAFETY: The PD is live and of `T`, and this is the process's system call.
                unsafe { Self::register_on_demand(pd, start, length, iova, access) }?
            }
            _ => {
                // A kernel client may register a process's memory only on demand.
                let udata = udata.ok_or(EINVAL)?;
                // SAFETY: The PD is live and of `T`, and this is the process's system call.
                unsafe { Self::register_pinned(pd, request, udata) }?
            }
        };
        // SAFETY: The MR is new, and nothing else uses its C part yet.
        let core_part = unsafe { &mut *mr };
        core_part.iova = request.iova;
        core_part.length = request.length;
        Ok(mr)
    }

    /// Creates a process's MR whose pages the driver pins.
    ///
    /// # Safety
    ///
    /// `pd` is a live PD of a device of `T`, and this is the system call of the MR's process.
    unsafe fn register_pinned(
        pd: *mut bindings::ib_pd,
        request: RegRequest,
        udata: &Udata,
    ) -> Result<*mut bindings::ib_mr> {
        // SAFETY: The PD is valid, and its device does not change.
        let device = unsafe { (*pd).device };
        // SAFETY: The PD belongs to a device of `T`, and one of its verbs is running.
        let driver = unsafe { Self::driver(pd) };
        // SAFETY: The PD is live during the call.
        let pd = unsafe { Self::data(pd) };
        // SAFETY: The core keeps the device registered until the system call ends.
        let memory =
            unsafe { UserMemory::new(device, request.source, request.length, request.access) };

        let start = match request.source {
            Source::Address(start) => Some(start),
            Source::DmaBuf { .. } => None,
        };
        // Only a reregistration needs to know the address and the access flags later.
        let extra = T::HAS_REREG_USER_MR.then(|| Extra::new(start, request.access));
        let access = AccessFlags::from_c_int(request.access);
        mr::create::<T::Mr>(extra, |keys, place| {
            place.fill(driver.reg_user_mr(pd, memory, request.iova, access, keys, udata))
        })
    }

    /// # Safety
    ///
    /// `pd` is a live PD of a device of `T`, and `current` owns the memory. `udata` is null, or
    /// belongs to the running system call.
    pub(super) unsafe extern "C" fn reg_user_mr(
        pd: *mut bindings::ib_pd,
        start: u64,
        length: u64,
        iova: u64,
        access: c_int,
        _dmah: *mut bindings::ib_dmah,
        udata: *mut bindings::ib_udata,
    ) -> *mut bindings::ib_mr {
        let request = RegRequest {
            source: Source::Address(start),
            length,
            iova,
            access,
        };
        // SAFETY: The PD is live and of `T`, and `udata` belongs to the running system call.
        to_err_ptr(unsafe { Self::register(pd, request, udata) })
    }

    /// # Safety
    ///
    /// `pd` is a live PD of a device of `T`, and `attrs` belongs to the running system call.
    pub(super) unsafe extern "C" fn reg_user_mr_dmabuf(
        pd: *mut bindings::ib_pd,
        offset: u64,
        length: u64,
        iova: u64,
        fd: c_int,
        access: c_int,
        _dmah: *mut bindings::ib_dmah,
        attrs: *mut bindings::uverbs_attr_bundle,
    ) -> *mut bindings::ib_mr {
        let request = RegRequest {
            source: Source::DmaBuf { fd, offset },
            length,
            iova,
            access,
        };
        // SAFETY: `attrs` belongs to the running system call.
        let udata = unsafe { bindings::uverbs_attr_bundle_udata(attrs) };
        // SAFETY: The PD is live and of `T`, and `udata` belongs to the running system call.
        to_err_ptr(unsafe { Self::register(pd, request, udata) })
    }

    /// Changes an MR and returns null, or returns a new MR that the core puts in the old one's
    /// place.
    ///
    /// # Safety
    ///
    /// `mr` is a live MR of a device of `T`, which the core has locked for writing. `pd` is the
    /// live PD of that device which the MR is to have. `udata` belongs to the running system call.
    pub(super) unsafe extern "C" fn rereg_user_mr(
        mr: *mut bindings::ib_mr,
        flags: c_int,
        start: u64,
        length: u64,
        iova: u64,
        access: c_int,
        pd: *mut bindings::ib_pd,
        udata: *mut bindings::ib_udata,
    ) -> *mut bindings::ib_mr {
        let rereg = || {
            // SAFETY: The MR belongs to a device of `T`, and the core keeps the device's state
            // until this callback has returned.
            let driver = unsafe { Self::driver(mr) };
            // SAFETY: The MR is live during the call.
            let old_mr = unsafe { Self::object(mr) };
            let extra = old_mr.extra.as_deref().ok_or(EINVAL)?;
            let access = match flags & IB_MR_REREG_ACCESS {
                0 => extra.access.load(Relaxed),
                _ => access,
            };

            if can_rereg_in_place(extra, flags, access) {
                // The driver is not shown the udata, so the process must not send driver data.
                // SAFETY: `udata` belongs to the running system call.
                unsafe { Udata::refuse_request(udata) }?;
                // SAFETY: The PD belongs to the same device, and is live during the call.
                let pd = unsafe { Self::data(pd) };
                let driver_access = AccessFlags::from_c_int(access & !IB_ACCESS_ON_DEMAND);
                driver.rereg_user_mr(&old_mr.data, pd, driver_access)?;
                extra.access.store(access, Relaxed);
                return Ok(ptr::null_mut());
            }

            let request = if flags & IB_MR_REREG_TRANS != 0 {
                RegRequest {
                    source: Source::Address(start),
                    length,
                    iova,
                    access,
                }
            } else {
                RegRequest {
                    // The file of a dma-buf is not kept, so its pages cannot be pinned again.
                    source: Source::Address(extra.start.ok_or(EOPNOTSUPP)?),
                    // SAFETY: The MR is valid, and the core's lock keeps its length from changing.
                    length: unsafe { (*mr).length },
                    // SAFETY: The MR is valid, and the core's lock keeps its iova from changing.
                    iova: unsafe { (*mr).iova },
                    access,
                }
            };
            // SAFETY: The PD is live and of `T`, and `udata` belongs to the running system call.
            let new_mr = unsafe { Self::register(pd, request, udata) }?;

            // The core deregisters the old MR next, but would report success even if that failed.
            // So the driver is asked here, while its refusal can still reach the process.
            if let Err(error) = driver.try_dereg_mr(&old_mr.data) {
                // SAFETY: `register` has just made the MR, and the core has not been given it.
                unsafe { mr::destroy::<T::Mr>(new_mr) };
                return Err(error);
            }
            extra.is_replaced.store(true, Relaxed);
            Ok(new_mr)
        };
        to_err_ptr(rereg())
    }

    /// The handler of the ioctl method [`Operations::QUERY_MR_METHOD`], by which a driver's
    /// provider asks about an MR.
    ///
    /// # Safety
    ///
    /// `attrs` belongs to a running call of that method, on a device of `T`.
    pub(in crate::device) unsafe extern "C" fn query_mr(
        attrs: *mut bindings::uverbs_attr_bundle,
    ) -> c_int {
        from_result(|| {
            let method = T::QUERY_MR_METHOD.ok_or(EOPNOTSUPP)?;
            // SAFETY: The bundle is valid, and has the handle, which is mandatory.
            let mr = unsafe { bindings::uverbs_attr_get_obj(attrs, method.handle_attr_id) };
            let mr = mr.cast::<bindings::ib_mr>();
            // SAFETY: The core has looked the handle up as an MR of this device, which is of `T`.
            let driver = unsafe { Self::driver(mr) };
            // SAFETY: The core holds the MR's uobject, which keeps the MR live during the call.
            let mr = unsafe { Self::data(mr) };
            for &attr_id in method.response_attr_ids {
                let value = driver.query_mr(mr, attr_id)?;
                // SAFETY: `attrs` belongs to the running system call.
                unsafe { copy_to_attr(attrs, attr_id, &value) }?;
            }
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// `pd` is a live PD of a device of `T`.
    pub(super) unsafe extern "C" fn get_dma_mr(
        pd: *mut bindings::ib_pd,
        access: c_int,
    ) -> *mut bindings::ib_mr {
        // SAFETY: The PD belongs to a device of `T`, and the core keeps the device's state until
        // this callback has returned.
        let driver = unsafe { Self::driver(pd) };
        // SAFETY: The PD is live during the call.
        let pd = unsafe { Self::data(pd) };
        let access = AccessFlags::from_c_int(access);
        to_err_ptr(mr::create::<T::Mr>(None, |keys, place| {
            place.fill(driver.get_dma_mr(pd, access, keys))
        }))
    }

    /// # Safety
    ///
    /// `pd` is a live PD of a device of `T`.
    pub(super) unsafe extern "C" fn alloc_mr(
        pd: *mut bindings::ib_pd,
        mr_type: bindings::ib_mr_type,
        max_num_sg: u32,
    ) -> *mut bindings::ib_mr {
        if mr_type != bindings::ib_mr_type::IB_MR_TYPE_MEM_REG {
            return EOPNOTSUPP.to_ptr();
        }
        // SAFETY: The PD belongs to a device of `T`, and the core keeps the device's state until
        // this callback has returned.
        let driver = unsafe { Self::driver(pd) };
        // SAFETY: The PD is live during the call.
        let pd = unsafe { Self::data(pd) };
        // The MR has neither an address nor access flags until a WR registers it.
        let extra = Extra::new(None, 0);
        to_err_ptr(mr::create::<T::Mr>(Some(extra), |keys, place| {
            place.fill(driver.alloc_mr(pd, max_num_sg, keys))
        }))
    }

    /// # Safety
    ///
    /// `mr` is a live MR of a device of `T`, which no other thread is mapping. `sg` has `sg_nents`
    /// mapped entries, and `sg_offset` is null or valid.
    pub(super) unsafe extern "C" fn map_mr_sg(
        mr: *mut bindings::ib_mr,
        sg: *mut bindings::scatterlist,
        sg_nents: c_int,
        sg_offset: *mut c_uint,
    ) -> c_int {
        // SAFETY: The MR is live during the call.
        let object = unsafe { Self::object(mr) };
        if let Some(extra) = &object.extra {
            // Start a new list of pages, which `set_page` appends to.
            extra.npages.store(0, Relaxed);
        }
        // SAFETY: The MR is ours to map, and the scatterlist and the offset are valid. The function
        // calls `set_page` only with this MR.
        unsafe { bindings::ib_sg_to_pages(mr, sg, sg_nents, sg_offset, Some(Self::set_page)) }
    }

    /// The callback of `ib_sg_to_pages`: appends a page to an MR's next fast registration.
    ///
    /// # Safety
    ///
    /// `mr` is a live MR of a device of `T`.
    unsafe extern "C" fn set_page(mr: *mut bindings::ib_mr, address: u64) -> c_int {
        from_result(|| {
            // SAFETY: The MR is live during the call.
            let mr = unsafe { Self::object(mr) };
            let extra = mr.extra.as_deref().ok_or(EINVAL)?;
            let index = extra.npages.load(Relaxed);
            T::set_page(&mr.data, index, address)?;
            extra.npages.store(index + 1, Relaxed);
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// `mr` is a live MR of a device of `T`. `message` is valid, and nothing else uses it.
    pub(super) unsafe extern "C" fn fill_res_mr_entry(
        message: *mut bindings::sk_buff,
        mr: *mut bindings::ib_mr,
    ) -> c_int {
        // SAFETY: The MR belongs to a device of `T`, and the core keeps the device's state until
        // this callback has returned.
        let driver = unsafe { Self::driver(mr) };
        // SAFETY: The core holds the MR's restrack entry, which keeps the MR live.
        let mr = unsafe { Self::data(mr) };
        let put_attrs = |attrs: &mut DriverAttrs| driver.fill_res_mr_entry(mr, attrs);
        // SAFETY: `message` is valid, and nothing else uses it.
        to_status(unsafe { DriverAttrs::fill(message, put_attrs) })
    }

    /// # Safety
    ///
    /// `mr` is a live MR of a device of `T`. Nothing uses it after this has succeeded. `udata` is
    /// null, or belongs to the running system call.
    pub(super) unsafe extern "C" fn dereg_mr(
        mr: *mut bindings::ib_mr,
        udata: *mut bindings::ib_udata,
    ) -> c_int {
        from_result(|| {
            // SAFETY: The MR is live until it is destroyed below, after the last use of `extra`.
            let extra = unsafe { Self::object(mr) }.extra.as_deref();
            // `rereg_user_mr` has already asked the driver about an MR that it has replaced.
            let is_replaced = extra.is_some_and(|extra| extra.is_replaced.load(Relaxed));
            if !is_replaced {
                // SAFETY: `udata` is null, or belongs to the running system call.
                let context = unsafe { Udata::context_of(udata) };
                // SAFETY: The MR is live. `context` is null or the MR's own, which outlives it.
                unsafe { Self::ask_to_destroy(mr, context, T::try_dereg_mr) }?;
            }
            // SAFETY: Every MR of `T` is from `mr::create`, and nothing uses it once this verb
            // succeeds.
            unsafe { mr::destroy::<T::Mr>(mr) };
            Ok(0)
        })
    }
}
