// SPDX-License-Identifier: GPL-2.0

//! On-demand paging: regions that pin nothing, and whose pages the device asks for.
//!
//! A driver implements [`OnDemand`], which is only about its device's page table, and passes the
//! device's faults to [`Regions::fault`]. The MMU notifiers, their locks and the work that serves
//! faults are all here. Implicit and explicit regions differ only in their range.

mod chunk;
mod region;

pub(crate) use region::Attachment;

use crate::{
    bindings,
    device::Device,
    mr::{self, MrObject},
    object::status,
    AccessFlags,
    Builder,
    Keys,
    Operations, //
};
use kernel::{
    dma::DmaAddress,
    prelude::*,
    rbtree::RBTree,
    sync::{atomic::Relaxed, new_spinlock_irq, Arc, SpinLockIrq}, //
};
use region::{Job, Need, Region, Table};

/// The most pages in one call of [`OnDemand::map_pages`].
pub const MAX_PAGES: usize = 512;

/// A page of the kernel's size that the device may use.
#[derive(Clone, Copy)]
pub struct Page {
    /// Where the device finds it.
    pub address: DmaAddress,
    /// Whether the device may write to it.
    pub writable: bool,
}

/// A driver whose device has page tables that can change under running transfers.
///
/// The kernel calls [`Self::unmap_pages`] to reclaim memory, and that waits for
/// [`Self::map_pages`]. Both may sleep, but neither may allocate with `GFP_KERNEL`, nor wait for a
/// lock under which anyone does.
///
/// Both can be called until the region is dropped: also during [`Operations::try_dereg_mr`], and
/// after that has succeeded.
pub trait OnDemand: Operations {
    /// Makes a region that has no pages yet, and sets `keys`. An implicit one covers all addresses,
    /// and an explicit one may have no bytes.
    fn reg_on_demand(
        &self,
        pd: &Self::Pd,
        iova: u64,
        length: u64,
        access: AccessFlags,
        keys: &mut Keys,
    ) -> impl PinInit<Self::Mr, Error>;

    /// Gives the device the pages from `iova` on, but for those that are `None`. It is never called
    /// twice at once for one region.
    fn map_pages(mr: &Self::Mr, iova: u64, pages: &mut dyn Iterator<Item = Option<Page>>)
        -> Result;

    /// Returns once the device can no longer reach the pages that a range of the region touches.
    fn unmap_pages(mr: &Self::Mr, iova: u64, length: u64);

    /// Tells the device how the [`Fault`] with this token has ended.
    fn resolve_fault(mr: &Self::Mr, token: u32, result: Result);
}

/// A range that the device waits for. None of its fields is trusted.
#[derive(Clone, Copy)]
pub struct Fault {
    /// For [`OnDemand::resolve_fault`].
    pub token: u32,
    /// The region's local key.
    pub key: u32,
    /// The first address that is needed.
    pub iova: u64,
    /// The number of bytes.
    pub length: u32,
    /// Whether the device wants to write.
    pub write: bool,
}

/// A device's on-demand regions, by their local keys.
#[pin_data]
pub struct Regions {
    #[pin]
    all: SpinLockIrq<RBTree<u32, Arc<Region>>>,
}

impl Regions {
    /// An empty set, for [`Builder::on_demand`].
    pub fn new() -> Result<Arc<Self>> {
        Arc::pin_init(
            pin_init!(Self { all <- new_spinlock_irq!(RBTree::new()) }),
            GFP_KERNEL,
        )
    }

    /// Has a fault served soon, apart from those of other regions. This works in any context.
    ///
    /// It is never answered if its region is gone, or if there is no memory to note it in. So the
    /// device must look again after a while.
    pub fn fault(&self, fault: Fault) {
        if let Some(region) = self.all.lock().get(&fault.key) {
            let need = if fault.write { Need::Write } else { Need::Read };
            let job = Job {
                token: Some(fault.token),
                iova: fault.iova,
                length: fault.length,
                need,
            };
            let _ = region.submit(job);
        }
    }
}

/// Makes an on-demand region. The arguments are a PD, `start`, `length`, `iova` and `access`.
pub(crate) type Maker =
    unsafe fn(*mut bindings::ib_pd, u64, u64, u64, c_int) -> Result<*mut bindings::ib_mr>;

impl<T: OnDemand> Builder<'_, T> {
    /// Offers on-demand regions, prefetching, and their counters in `rdma statistic`.
    pub fn on_demand(mut self, regions: &Arc<Regions>) -> Self {
        self.makers().on_demand = Some((register::<T>, regions.clone()));
        self.with(ops! {
            advise_mr: Some(advise_mr::<T>),
            fill_stat_mr_entry: Some(fill_stat_mr_entry::<T>),
        })
    }
}

/// # Safety
///
/// `pd` is a live PD of a device of `T`, and this is a process's system call.
unsafe fn register<T: OnDemand>(
    pd: *mut bindings::ib_pd,
    start: u64,
    length: u64,
    iova: u64,
    access: c_int,
) -> Result<*mut bindings::ib_mr> {
    let fits = |first: u64| first.checked_add(length).is_some();
    if !fits(start) || !fits(iova) {
        return Err(EINVAL);
    }
    let extra = Some(mr::Extra::new(Some(start), access));
    // The core's own handling of huge pages is not needed: they are mapped page by page.
    let access = access & !(bindings::ib_access_flags_IB_ACCESS_HUGETLB as c_int);
    let flags =
        AccessFlags::from_verb(access & !(bindings::ib_access_flags_IB_ACCESS_ON_DEMAND as c_int));
    // SAFETY: The caller vouches for the PD, and so for its device.
    let (state, mr) = unsafe {
        let mr = mr::create(pd, extra, |driver: &T, pd, keys, place| {
            place.fill(driver.reg_on_demand(pd, iova, length, flags, keys))
        });
        (Device::<T>::state((*pd).device), mr?)
    };
    // SAFETY: The region is new and live, and no one else knows of it. Its attachment is dropped
    // before the driver's part, and the device outlives both.
    unsafe {
        let attach = |(_, regions): &(_, Arc<Regions>)| {
            Attachment::new(
                regions,
                pd,
                Table::new::<T>(mr),
                (*mr).lkey,
                (start, iova, length),
                access,
            )
        };
        let attachment = state
            .makers
            .on_demand
            .as_ref()
            .ok_or(EOPNOTSUPP)
            .and_then(attach);
        let attachment = attachment.inspect_err(|_| mr::destroy::<T>(mr))?;
        if let Some(extra) = &mut *MrObject::<T>::extra_mut(mr) {
            extra.attachment = Some(attachment);
        }
    }
    Ok(mr)
}

/// # Safety
///
/// Only for the core to call, as the operation of this name of a device of `T`.
unsafe extern "C" fn advise_mr<T: OnDemand>(
    pd: *mut bindings::ib_pd,
    advice: bindings::ib_uverbs_advise_mr_advice,
    flags: u32,
    list: *mut bindings::ib_sge,
    count: u32,
    _: *mut bindings::uverbs_attr_bundle,
) -> c_int {
    let need = match advice {
        bindings::ib_uverbs_advise_mr_advice::IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH => Need::Read,
        bindings::ib_uverbs_advise_mr_advice::IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_WRITE => {
            Need::Write
        }
        bindings::ib_uverbs_advise_mr_advice::IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT => {
            Need::Resident
        }
        _ => return EOPNOTSUPP.to_errno(),
    };
    // SAFETY: The core passes a live PD, and its own copy of so many buffers.
    let (state, list) = unsafe {
        (
            Device::<T>::state((*pd).device),
            crate::wr::buffers(list, count as c_int),
        )
    };
    let Some(list) = list else {
        return EINVAL.to_errno();
    };
    status(list.iter().try_for_each(|range| {
        let (_, regions) = state.makers.on_demand.as_ref().ok_or(EOPNOTSUPP)?;
        let region = regions.all.lock().get(&range.key).cloned().ok_or(ENOENT)?;
        let job = Job {
            token: None,
            iova: range.address,
            length: range.length,
            need,
        };
        if region.pd != pd.addr() {
            return Err(EPERM);
        }
        region.check(&job)?;
        match flags & bindings::ib_uverbs_advise_mr_flag_IB_UVERBS_ADVISE_MR_FLAG_FLUSH {
            0 => region.submit(job),
            _ => region.serve(&job),
        }
    }))
}

/// # Safety
///
/// `mr` is a live region of a device of `T`, and `message` is a netlink message that the caller is
/// filling.
unsafe extern "C" fn fill_stat_mr_entry<T: OnDemand>(
    message: *mut bindings::sk_buff,
    mr: *mut bindings::ib_mr,
) -> c_int {
    // SAFETY: The core passes a live region.
    let extra = unsafe { MrObject::<T>::get(mr) }.extra.as_deref();
    let Some(Attachment { region, .. }) = extra.and_then(|extra| extra.attachment.as_ref()) else {
        return 0;
    };
    let counters = [
        (c"page_faults", &region.faulted),
        (c"page_invalidations", &region.invalidated),
        (c"page_prefetch", &region.prefetched),
    ];
    // SAFETY: The core passes a message that it is building, and takes back all of it on failure.
    unsafe {
        let table = bindings::nla_nest_start(
            message,
            bindings::rdma_nldev_attr_RDMA_NLDEV_ATTR_STAT_HWCOUNTERS as c_int,
        );
        let fits = !table.is_null()
            && counters.iter().all(|(name, pages)| {
                bindings::rdma_nl_stat_hwcounter_entry(
                    message,
                    name.as_char_ptr(),
                    pages.load(Relaxed),
                ) == 0
            });
        if !fits {
            return EMSGSIZE.to_errno();
        }
        bindings::nla_nest_end(message, table);
    }
    0
}
