// SPDX-License-Identifier: GPL-2.0

//! The operations on on-demand paging (ODP) memory regions (MRs).
//!
//! The RDMA core calls these functions, and they call the driver `T`. A *device of `T`* is one that
//! this driver registers. An object is *live* while the Rust part that follows its C structure is
//! initialized. That part holds this crate's data (`extra`) and the driver's (`data`), which
//! `place.fill` builds.
//!
//! C headers:
//! - [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)
//! - [`include/rdma/ib_umem_odp.h`](srctree/include/rdma/ib_umem_odp.h)

use super::{to_status, Adapter};
use crate::{
    bindings::{self, ib_uverbs_advise_mr_advice as Advice},
    device::operations::Operations,
    objects::{
        mr::{self, Extra},
        object::Object,
        odp::{Attachment, MrRange, Page, PageAccess, PageTableOps, PrefetchMode}, //
    },
    values::{access::AccessFlags, wr::Sge},
};
use kernel::{error::from_result, prelude::*};

const IB_ACCESS_HUGETLB: c_int = bindings::ib_access_flags_IB_ACCESS_HUGETLB as c_int;
const IB_ACCESS_ON_DEMAND: c_int = bindings::ib_access_flags_IB_ACCESS_ON_DEMAND as c_int;

impl<T: Operations> Adapter<T> {
    /// Creates an ODP MR of `length` bytes, at `start` in the process and at `iova` in WRs.
    ///
    /// # Safety
    ///
    /// `pd` is a live PD of a device of `T`, and this is the system call of the MR's process.
    pub(super) unsafe fn register_on_demand(
        pd: *mut bindings::ib_pd,
        start: u64,
        length: u64,
        iova: u64,
        access: c_int,
    ) -> Result<*mut bindings::ib_mr> {
        let range = MrRange::new(start, iova, length)?;
        // SAFETY: The PD belongs to a device of `T`, and one of its verbs is running.
        let state = unsafe { Self::state(pd) };
        // SAFETY: The PD is live during the call.
        let pd_data = unsafe { Self::data(pd) };
        let table = state.features.odp_mrs.as_ref().ok_or(EOPNOTSUPP)?;

        let extra = Extra::new(Some(start), access);
        // Huge pages are mapped one small page at a time, so the flag for them is cleared.
        let umem_access = access & !IB_ACCESS_HUGETLB;
        let driver_access = AccessFlags::from_c_int(umem_access & !IB_ACCESS_ON_DEMAND);
        let driver = &state.driver;
        let mr = mr::create::<T::Mr>(Some(extra), |keys, place| {
            place.fill(driver.reg_odp_mr(pd_data, iova, length, driver_access, keys))
        })?;

        // SAFETY: `mr::create` has just made the MR, and has set its keys.
        let lkey = unsafe { (*mr).lkey };
        let page_table = PageTableOps {
            mr,
            map_pages: Self::map_pages,
            unmap_pages: Self::unmap_pages,
            resolve_fault: Self::resolve_fault,
        };
        // The attachment is the MR's paging state, and its entry in the device's table of ODP MRs.
        // SAFETY: The PD is valid, and this is the process's system call. The attachment goes into
        // the MR's `extra`, which is dropped before the driver's part and before the device.
        let attached = unsafe { Attachment::new(table, pd, page_table, lkey, range, umem_access) };
        let attachment = match attached {
            Ok(attachment) => attachment,
            Err(error) => {
                // SAFETY: The MR is new, and neither the core nor the table has been given it.
                unsafe { mr::destroy::<T::Mr>(mr) };
                return Err(error);
            }
        };
        // SAFETY: The MR is live, and the core has not been given it. A fault can already be
        // served, but that borrows only the driver's part.
        let extra = unsafe { &mut *Object::<_, T::Mr>::extra_ptr(mr) };
        if let Some(extra) = extra {
            extra.odp = Some(attachment);
        }
        Ok(mr)
    }

    /// # Safety
    ///
    /// `mr` is an MR of a device of `T`, and the driver's part of it has not been dropped.
    unsafe fn map_pages(
        mr: *mut bindings::ib_mr,
        iova: u64,
        pages: &mut dyn Iterator<Item = Option<Page>>,
    ) -> Result {
        // SAFETY: The MR belongs to a device of `T`, and the driver's part of it is still there.
        T::map_pages(unsafe { Self::data(mr) }, iova, pages)
    }

    /// # Safety
    ///
    /// `mr` is an MR of a device of `T`, and the driver's part of it has not been dropped.
    unsafe fn unmap_pages(mr: *mut bindings::ib_mr, iova: u64, length: u64) {
        // SAFETY: The MR belongs to a device of `T`, and the driver's part of it is still there.
        T::unmap_pages(unsafe { Self::data(mr) }, iova, length);
    }

    /// # Safety
    ///
    /// `mr` is an MR of a device of `T`, and the driver's part of it has not been dropped.
    unsafe fn resolve_fault(mr: *mut bindings::ib_mr, token: u32, result: Result) {
        // SAFETY: The MR belongs to a device of `T`, and the driver's part of it is still there.
        T::resolve_fault(unsafe { Self::data(mr) }, token, result);
    }

    /// Prefetches the pages of each SGE.
    ///
    /// # Safety
    ///
    /// `pd` is a live PD of a device of `T`. `sg_list` has `num_sge` SGEs, which do not change
    /// during the call.
    pub(super) unsafe extern "C" fn advise_mr(
        pd: *mut bindings::ib_pd,
        advice: Advice,
        flags: u32,
        sg_list: *mut bindings::ib_sge,
        num_sge: u32,
        _attrs: *mut bindings::uverbs_attr_bundle,
    ) -> c_int {
        from_result(|| {
            let access = match advice {
                Advice::IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH => PageAccess::Read,
                Advice::IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_WRITE => PageAccess::Write,
                Advice::IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT => PageAccess::NoFault,
                _ => return Err(EOPNOTSUPP),
            };
            let flush = bindings::ib_uverbs_advise_mr_flag_IB_UVERBS_ADVISE_MR_FLAG_FLUSH;
            let mode = if flags & flush != 0 {
                PrefetchMode::Wait
            } else {
                PrefetchMode::Background
            };
            // SAFETY: The PD belongs to a device of `T`, and the core keeps the device's state
            // until this callback has returned.
            let state = unsafe { Self::state(pd) };
            let table = state.features.odp_mrs.as_ref().ok_or(EOPNOTSUPP)?;
            // SAFETY: `sg_list` has `num_sge` SGEs, which do not change during the call.
            let sg_list = unsafe { Sge::borrow_list(sg_list, num_sge as c_int) }.ok_or(EINVAL)?;
            for sge in sg_list {
                table.prefetch(pd, sge, access, mode)?;
            }
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// `mr` is a live MR of a device of `T`. `message` is valid, and nothing else uses it.
    pub(super) unsafe extern "C" fn fill_stat_mr_entry(
        message: *mut bindings::sk_buff,
        mr: *mut bindings::ib_mr,
    ) -> c_int {
        // SAFETY: The core holds the MR's restrack entry, which keeps the MR live.
        let extra = unsafe { Self::object(mr) }.extra.as_deref();
        let Some(attachment) = extra.and_then(|extra| extra.odp.as_ref()) else {
            return 0;
        };
        // SAFETY: `message` is valid, and nothing else uses it.
        to_status(unsafe { attachment.put_stats(message) })
    }
}
