// SPDX-License-Identifier: GPL-2.0

//! Memory regions.

use crate::{
    bindings,
    device::Device,
    object::{status, Filled, Object, Place},
    pd::PdObject,
    umem::Source,
    Builder,
    Operations,
    Udata,
    UserMemory, //
};
use core::{mem::MaybeUninit, ptr};
use kernel::{
    error::from_err_ptr,
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
};

const PAGED: c_int = bindings::ib_access_flags_IB_ACCESS_ON_DEMAND as c_int;

/// Programs have regions by the thousand, so the rarely needed part is apart.
pub(crate) type MrObject<T> =
    Object<bindings::ib_mr, <T as Operations>::Mr, Option<KBox<Extra>>, ()>;

/// What is kept for a region that can be filled, paged or changed.
pub(crate) struct Extra {
    /// The number of pages that `map_mr_sg` has set.
    pub(crate) pages: Atomic<usize>,
    /// Where a process has the memory, unless it is a dma-buf's.
    start: Option<u64>,
    /// The access that the memory was pinned for.
    pinned_for: c_int,
    /// The access as it has last been changed.
    access: Atomic<c_int>,
    /// The driver has agreed to deregister the region, for a new one that takes its place.
    replaced: Atomic<bool>,
    #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
    pub(crate) attachment: Option<crate::odp::Attachment>,
}

impl Extra {
    pub(crate) fn new(start: Option<u64>, access: c_int) -> Self {
        Self {
            pages: Atomic::new(0),
            start,
            pinned_for: access,
            access: Atomic::new(access),
            replaced: Atomic::new(false),
            #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
            attachment: None,
        }
    }
}

c_flags! {
    /// What a region allows. Hints that a driver may ignore have been removed.
    ///
    /// # Examples
    ///
    /// ```
    /// use rdma::Access;
    ///
    /// let wanted = Access::LocalWrite | Access::RemoteAtomic;
    /// assert!(wanted.contains(Access::LocalWrite));
    /// // A device without atomic operations refuses these, and any flag that is newer than it.
    /// assert!(!wanted.is_within(Access::LocalWrite | Access::RemoteRead | Access::RemoteWrite));
    /// ```
    AccessFlags(u32);
    /// A way to use a region, beside reading it locally.
    Access {
        /// The device writes for a receive or a read.
        LocalWrite = ib_access_flags_IB_ACCESS_LOCAL_WRITE,
        /// A peer writes.
        RemoteWrite = ib_access_flags_IB_ACCESS_REMOTE_WRITE,
        /// A peer reads.
        RemoteRead = ib_access_flags_IB_ACCESS_REMOTE_READ,
        /// A peer runs atomic operations.
        RemoteAtomic = ib_access_flags_IB_ACCESS_REMOTE_ATOMIC,
        /// Windows are bound to it.
        Bind = ib_access_flags_IB_ACCESS_MW_BIND,
        /// A peer flushes its writes to global visibility.
        FlushGlobal = ib_access_flags_IB_ACCESS_FLUSH_GLOBAL,
        /// A peer flushes its writes to persistence.
        FlushPersistent = ib_access_flags_IB_ACCESS_FLUSH_PERSISTENT,
        /// Not a use, but a promise that the memory is made of huge pages.
        HugePages = ib_access_flags_IB_ACCESS_HUGETLB,
    }
}

impl AccessFlags {
    pub(crate) fn from_verb(raw: c_int) -> Self {
        Self::from_raw(raw as u32 & !bindings::ib_access_flags_IB_ACCESS_OPTIONAL)
    }

    pub(crate) fn to_verb(self) -> c_int {
        self.0 as c_int
    }
}

/// The keys of a new region, for the driver to set.
#[derive(Clone, Copy, Default)]
pub struct Keys {
    /// For work requests of this device.
    pub local: u32,
    /// For peers.
    pub remote: u32,
}

/// Allocates a region in `pd` and has `build` make the driver's part.
///
/// # Safety
///
/// `pd` is a live PD of a device of `T`.
pub(crate) unsafe fn create<T: Operations>(
    pd: *mut bindings::ib_pd,
    extra: Option<Extra>,
    build: impl FnOnce(&T, &T::Pd, &mut Keys, Place<'_, T::Mr>) -> Result<Filled>,
) -> Result<*mut bindings::ib_mr> {
    let mut memory = KBox::<MrObject<T>>::new_uninit(GFP_KERNEL | __GFP_ZERO)?;
    let extra = extra
        .map(|extra| KBox::new(extra, GFP_KERNEL))
        .transpose()?;
    let mr = memory.as_mut_ptr().cast::<bindings::ib_mr>();
    let mut keys = Keys::default();
    // SAFETY: The caller vouches for the PD, and so for its device. The allocation is new, and on
    // success is kept until `dereg_mr`.
    unsafe {
        let domain = PdObject::<T>::data(pd);
        MrObject::<T>::create(
            mr,
            (*pd).device,
            ptr::null_mut(),
            extra,
            |driver: &T, _, place| build(driver, domain, &mut keys, place),
        )
    }?;
    let mr = KBox::into_raw(memory).cast::<bindings::ib_mr>();
    // SAFETY: The C part is zeroed, and no one else knows of it yet.
    unsafe { ((*mr).lkey, (*mr).rkey) = (keys.local, keys.remote) };
    Ok(mr)
}

/// # Safety
///
/// `mr` is a live region from [`create`] that nothing uses any more.
pub(crate) unsafe fn destroy<T: Operations>(mr: *mut bindings::ib_mr) {
    // SAFETY: The caller vouches for it, and its memory was leaked from a `KBox`.
    unsafe {
        MrObject::<T>::destroy(mr);
        drop(KBox::from_raw(mr.cast::<MaybeUninit<MrObject<T>>>()));
    }
}

/// What the core expects of a verb that makes a region.
pub(crate) fn pointer(result: Result<*mut bindings::ib_mr>) -> *mut bindings::ib_mr {
    result.unwrap_or_else(Error::to_ptr)
}

pub(crate) fn ops<T: Operations>() -> &'static bindings::ib_device_ops {
    ops! {
        reg_user_mr: Some(reg_user_mr::<T>),
        dereg_mr: Some(dereg_mr::<T>),
    }
}

impl<T: Operations> Builder<'_, T> {
    /// Lets processes register dma-bufs. They reach [`Operations::reg_user_mr`] as any memory does.
    pub fn dma_buf(self) -> Self {
        self.with(ops! {
            reg_user_mr_dmabuf: Some(reg_user_mr_dmabuf::<T>),
        })
    }
}

/// # Safety
///
/// `pd` is a live PD of a device of `T`, and `udata` belongs to the running system call.
unsafe fn register<T: Operations>(
    pd: *mut bindings::ib_pd,
    source: Source,
    length: u64,
    iova: u64,
    access: c_int,
    udata: *mut bindings::ib_udata,
) -> *mut bindings::ib_mr {
    // SAFETY: The caller vouches for the PD, and so for its device.
    let (device, makers) = unsafe { ((*pd).device, &Device::<T>::state((*pd).device).makers) };
    let start = match source {
        Source::Address(start) => Some(start),
        Source::DmaBuf { .. } => None,
    };
    let made = match (start, &makers.on_demand) {
        #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
        (Some(start), Some((make, _)))
            if access as u32 & bindings::ib_access_flags_IB_ACCESS_ON_DEMAND != 0 =>
        {
            // SAFETY: The caller vouches for the PD and the call, and the maker is for this driver.
            unsafe {
                Udata::refuse_request(udata).and_then(|()| make(pd, start, length, iova, access))
            }
        }
        // SAFETY: The caller vouches for both, and the device is registered while its verb runs.
        _ => unsafe {
            let (memory, udata) = (
                UserMemory::new(device, source, length, access),
                Udata::from_raw(udata),
            );
            let extra = (*device)
                .ops
                .rereg_user_mr
                .map(|_| Extra::new(start, access));
            create(pd, extra, |driver: &T, pd, keys, place| {
                place.fill(driver.reg_user_mr(
                    pd,
                    memory,
                    iova,
                    AccessFlags::from_verb(access),
                    keys,
                    udata.ok_or(EINVAL)?,
                ))
            })
        },
    };
    // SAFETY: The region is new and live, and no one else knows of it yet.
    pointer(made.inspect(|&mr| unsafe { ((*mr).iova, (*mr).length) = (iova, length) }))
}

/// # Safety
///
/// Only for the core to call, as the operation of this name of a device of `T`.
unsafe extern "C" fn reg_user_mr<T: Operations>(
    pd: *mut bindings::ib_pd,
    start: u64,
    length: u64,
    iova: u64,
    access: c_int,
    _: *mut bindings::ib_dmah,
    udata: *mut bindings::ib_udata,
) -> *mut bindings::ib_mr {
    // SAFETY: The core passes a live PD and this call's udata.
    unsafe { register::<T>(pd, Source::Address(start), length, iova, access, udata) }
}

/// # Safety
///
/// `pd` is a live PD of a device of `T`, and `attrs` belongs to the running system call.
unsafe extern "C" fn reg_user_mr_dmabuf<T: Operations>(
    pd: *mut bindings::ib_pd,
    offset: u64,
    length: u64,
    iova: u64,
    fd: c_int,
    access: c_int,
    _: *mut bindings::ib_dmah,
    attrs: *mut bindings::uverbs_attr_bundle,
) -> *mut bindings::ib_mr {
    // SAFETY: The core passes a live PD and this call's attributes.
    unsafe {
        register::<T>(
            pd,
            Source::DmaBuf { fd, offset },
            length,
            iova,
            access,
            bindings::uverbs_attr_bundle_udata(attrs),
        )
    }
}

/// # Safety
///
/// `mr` is a live region of a device of `T`, and `udata` is null or belongs to the running system
/// call. Once this succeeds, the core does not use it again.
unsafe extern "C" fn dereg_mr<T: Operations>(
    mr: *mut bindings::ib_mr,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes a live region from `create`.
    let extra = unsafe { MrObject::<T>::get(mr) }.extra.as_deref();
    let replaced = extra.is_some_and(|extra| extra.replaced.load(Relaxed));
    let udata = if replaced { ptr::null_mut() } else { udata };
    // SAFETY: Nothing uses the region, and the core forgets it unless this fails.
    status(unsafe {
        MrObject::<T>::ask(mr, (*mr).device, udata, T::try_dereg_mr).map(|()| destroy::<T>(mr))
    })
}

/// A driver whose processes can change their regions.
///
/// A change that needs other pages, or pages that are pinned for writing, does not come here: a new
/// region is registered, with new keys, and [`Operations::try_dereg_mr`] is called for the old one.
/// If that fails, the new region is dropped and the old one stays.
pub trait Reregistration: Operations {
    /// Moves `mr` to `pd`, which may be its own, and sets what it allows. Its keys stay.
    fn change_mr(&self, mr: &Self::Mr, pd: &Self::Pd, access: AccessFlags) -> Result;
}

impl<T: Reregistration> Builder<'_, T> {
    /// Offers `ibv_rereg_mr`.
    pub fn reregistration(self) -> Self {
        self.with(ops! { rereg_user_mr: Some(rereg_user_mr::<T>), })
    }
}

/// # Safety
///
/// `mr` is a live region of a device of `T` that the core has locked for writing. `pd` is a live PD
/// of that device if `flags` names it, and `udata` belongs to the running system call.
unsafe extern "C" fn rereg_user_mr<T: Reregistration>(
    mr: *mut bindings::ib_mr,
    flags: c_int,
    start: u64,
    length: u64,
    iova: u64,
    access: c_int,
    pd: *mut bindings::ib_pd,
    udata: *mut bindings::ib_udata,
) -> *mut bindings::ib_mr {
    // SAFETY: The core passes a live region, which it keeps from changing, and the live PD that it
    // is to have.
    let (driver, old, old_range, domain) = unsafe {
        (
            Device::<T>::driver((*mr).device),
            MrObject::<T>::get(mr),
            ((*mr).length, (*mr).iova),
            PdObject::<T>::data(pd),
        )
    };
    let changes = |what: bindings::ib_mr_rereg_flags| flags as u32 & what != 0;
    let Some(extra) = &old.extra else {
        return EINVAL.to_ptr();
    };
    let paged = extra.pinned_for & PAGED;
    let access = if changes(bindings::ib_mr_rereg_flags_IB_MR_REREG_ACCESS) {
        access
    } else {
        extra.access.load(Relaxed)
    };
    // SAFETY: The function only tests bits.
    let writes = |access| unsafe { bindings::ib_access_writable(access) };
    // An on-demand region remembers its PD, for prefetches.
    let stays = access & PAGED == paged
        && (writes(extra.pinned_for) || !writes(access))
        && (paged == 0 || !changes(bindings::ib_mr_rereg_flags_IB_MR_REREG_PD));
    let (start, (length, iova)) = match extra.start {
        _ if changes(bindings::ib_mr_rereg_flags_IB_MR_REREG_TRANS) => (start, (length, iova)),
        _ if stays => {
            // SAFETY: The udata is this call's.
            let changed = unsafe { Udata::refuse_request(udata) }.and_then(|()| {
                driver.change_mr(&old.data, domain, AccessFlags::from_verb(access & !PAGED))
            });
            return pointer(changed.map(|()| {
                extra.access.store(access, Relaxed);
                ptr::null_mut()
            }));
        }
        Some(start) => (start, old_range),
        None => return EOPNOTSUPP.to_ptr(),
    };
    // SAFETY: The PD is live, and the udata is this call's.
    let new = unsafe { register::<T>(pd, Source::Address(start), length, iova, access, udata) };
    if from_err_ptr(new).is_err() {
        return new;
    }
    // The core deregisters the old region next, but would report success even if that failed.
    if let Err(why) = driver.try_dereg_mr(&old.data) {
        // SAFETY: `register` has just made the region, and the core has not been given it.
        unsafe { destroy::<T>(new) };
        return why.to_ptr();
    }
    extra.replaced.store(true, Relaxed);
    new
}
