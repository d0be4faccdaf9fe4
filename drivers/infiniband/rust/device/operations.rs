// SPDX-License-Identifier: GPL-2.0

//! The traits that a driver implements.
//!
//! [`Operations`] has every verb that needs no further type from the driver. Each kind of object
//! that only some devices have is a trait of its own, in a child of this module.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

pub(crate) mod comp_cntr;
pub(crate) mod mw;
pub(crate) mod qp_init;
pub(crate) mod srq;
pub(crate) mod user;
pub(crate) mod xrc;

#[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
use crate::objects::odp;
use crate::{
    objects::{
        cq::CqInit,
        driver_attrs::DriverAttrs,
        poller::Completions,
        udata::{Caller, Udata},
        umem::{UserBuffer, UserMemory}, //
    },
    values::{
        self,
        access::AccessFlags,
        ah_attr::AhAttr,
        device_attr::DeviceAttr,
        gid::{Gid, GidAttr},
        ioctl::{OutputAttr, QueryMrMethod},
        mr::Keys,
        pma::PortCounters,
        port_attr::PortAttr,
        qp_attr::{Attr, Mask},
        wc::CqNotify,
        wr::{RecvWr, SendWr}, //
    },
};
use core::{fmt, iter, marker::PhantomData};
use kernel::{dma::DmaAddress, prelude::*};
use qp_init::Init;
use user::User;
use zerocopy::Immutable;

/// A marker that makes a type invariant in the driver's type `T`.
///
/// `Driver<'long>` is a subtype of `Driver<'short>`, but can have other verbs, or objects that
/// borrow for longer. So a value that was made for one must not be coerced to stand for the other.
pub(crate) type Invariant<T> = PhantomData<fn(T) -> T>;

/// The state of one device, and its verbs: `struct ib_device_ops`.
///
/// Only `query_device`, `query_port` and `query_pkey` are required. A verb that the driver leaves
/// out is either not offered to the RDMA core, or fails with `EOPNOTSUPP`. A kind of object that
/// the device does not have can be [`Infallible`](core::convert::Infallible).
///
/// Any number of methods may run at once, even on the same object, and some run while the device is
/// being registered or unregistered. A method that takes `&self` may sleep, unless it says that it
/// must not. Where a method takes an optional [`User`] (the calling process) or [`Udata`] (the
/// driver's own part of that process's request and response), `None` means that the caller is in
/// the kernel: a kernel client, the RDMA core or this crate.
///
/// # Kernel clients
///
/// To serve kernel clients, a driver implements [`post_send`](Self::post_send),
/// [`post_recv`](Self::post_recv), [`poll_cq`](Self::poll_cq),
/// [`req_notify_cq`](Self::req_notify_cq) and [`get_dma_mr`](Self::get_dma_mr). Processes cannot
/// reach these, because the core leaves the data path out of `uverbs_cmd_mask`.
///
/// All of these but `get_dma_mr` are the data path. The data path is called in any context, even
/// with interrupts off, and must not sleep. Each WR comes with a *token*, which stands for the
/// client's `wr_id`, and which the driver puts into the WR's completion. A post returns an error at
/// the first WR that it cannot take, and the client is told that the last WR which the iterator
/// gave has failed. A long list of WRs may come in several calls. All that a WR refers to stays
/// valid until the post returns, even if the driver has completed the WR by then: the client gets
/// that completion only afterwards.
///
/// A client drains a QP by posting a WR in the error state. So in that state `post_send` and
/// `post_recv` must take any WR, and flush it after all earlier ones.
///
/// # Examples
///
/// An object tells the device when it is destroyed, and a `Result` serves as its initializer:
///
/// ```
/// use rdma::{Operations, User};
///
/// struct Pd {
///     number: u32,
/// }
///
/// impl Drop for Pd {
///     fn drop(&mut self) {
///         pr_debug!("PD {} is free again\n", self.number);
///     }
/// }
///
/// /// The body of an `alloc_pd`.
/// fn alloc_pd<T: Operations>(user: Option<&mut User<'_, T>>) -> impl PinInit<Pd, Error> {
///     // The number is arbitrary. A real driver gets it from its device.
///     let pd = Pd { number: 7 };
///     if let Some(user) = user {
///         // If the response cannot be written, the PD is dropped.
///         user.udata().respond(&pd.number)?;
///     }
///     Ok(pd)
/// }
/// ```
///
/// A post stops at the first WR that it does not support:
///
/// ```
/// use rdma::wr::{Data, Op, SendWr, Sge};
///
/// /// The body of a `post_send`, for a device that can only send from MRs.
/// fn post_send<'a, A: 'a, M: 'a>(
///     wrs: impl Iterator<Item = SendWr<'a, A, M>>,
///     mut write_wqe: impl FnMut(u64, &[Sge]),
/// ) -> Result {
///     for wr in wrs {
///         let (Op::Send { imm_data: None }, Data::SgList(sg_list)) = (wr.op, wr.data) else {
///             return Err(EINVAL);
///         };
///         write_wqe(wr.token, sg_list);
///     }
///     Ok(())
/// }
///
/// let sg_list = [Sge::default()];
/// let ops = [
///     Op::Send { imm_data: None },
///     Op::LocalInv { invalidate_rkey: 1 },
///     Op::Send { imm_data: None },
/// ];
/// // The token of each WR and the rkey, all 1, are arbitrary.
/// let wrs = ops.map(|op| SendWr::<(), ()>::new(1, op, Data::SgList(&sg_list)));
/// let mut wqe_count = 0;
/// assert_eq!(post_send(wrs.into_iter(), |_, _| wqe_count += 1), Err(EINVAL));
/// // Only the send before the unsupported `LocalInv` has been posted.
/// assert_eq!(wqe_count, 1);
/// ```
#[vtable]
pub trait Operations: Send + Sync + Sized {
    /// The `RDMA_DRIVER_*` number by which libibverbs picks a provider.
    const DRIVER_ID: u32;

    /// The version of the structures that the driver exchanges with its provider.
    #[doc(alias = "uverbs_abi_ver")]
    const ABI_VERSION: u32;

    /// Whether creating or dropping an AH may sleep.
    ///
    /// If so, a kernel client that cannot sleep gets `EOPNOTSUPP` for both. If not, both also
    /// happen in atomic context. The connection manager creates AHs in atomic context, so a RoCE
    /// driver must set this to `false`.
    const AH_MAY_SLEEP: bool = true;

    /// Whether processes can register dma-bufs, which then reach [`Self::reg_user_mr`] too.
    #[doc(alias = "reg_user_mr_dmabuf")]
    const SUPPORTS_DMABUF: bool = false;

    /// The ioctl method that [`Self::query_mr`] serves. A driver sets this constant if and only if
    /// it implements `query_mr`.
    const QUERY_MR_METHOD: Option<QueryMrMethod> = None;

    /// The attribute that carries the response of [`Self::query_ucontext`]. A driver sets this
    /// constant if and only if it implements `query_ucontext`.
    const QUERY_UCONTEXT_ATTR: Option<OutputAttr> = None;

    /// The driver's part of a user context, which stands for an open uverbs file.
    #[doc(alias = "ib_ucontext")]
    type Context: Send + Sync;
    /// The driver's part of a protection domain (PD).
    type Pd: Send + Sync;
    /// The driver's part of an address handle (AH).
    type Ah: Send + Sync;
    /// The driver's part of a completion queue (CQ).
    type Cq: Send + Sync;
    /// The driver's part of a queue pair (QP).
    type Qp: Send + Sync;
    /// The driver's part of a memory region (MR).
    type Mr: Send + Sync;

    // The device and its ports.

    /// Returns the device's limits.
    fn query_device(&self, udata: Option<&Udata>) -> Result<DeviceAttr>;

    /// Returns a port's attributes. Ports are numbered from 1, and the core has checked the number.
    fn query_port(&self, port_num: u32) -> Result<PortAttr>;

    /// Returns an entry of a port's P_Key table.
    fn query_pkey(&self, port_num: u32, index: u16) -> Result<u16>;

    /// Returns an entry of a port's GID table. The core keeps the table of a RoCE port itself.
    fn query_gid(&self, _port_num: u32, _index: u32) -> Result<Gid> {
        Err(EOPNOTSUPP)
    }

    /// Writes the firmware's version, for `fw_ver` in sysfs and for `rdma dev`.
    ///
    /// A write that would take the text beyond 31 bytes (`IB_FW_VERSION_NAME_MAX`, less the NUL)
    /// fails, and the text ends before that write.
    fn get_dev_fw_str(&self, _out: &mut dyn fmt::Write) -> fmt::Result {
        Ok(())
    }

    /// Returns whether the device still works. This crate calls it twice a second.
    ///
    /// After the first `false` it is not called again, and every kernel client and process gets
    /// `IB_EVENT_DEVICE_FATAL`. This crate flushes no WRs, and a kernel client may wait for them.
    /// So the driver must flush them once it has stopped the device.
    fn is_alive(&self) -> bool {
        true
    }

    /// Tells the driver that this crate has refused a call on the driver's behalf, so that the
    /// driver can count the error.
    fn note_refusal(&self, _call: Refused) {}

    // A RoCE port. A driver that implements `add_gid` or `set_mtu` calls `Builder::roce`.

    /// Sets an entry of a RoCE port's GID table. It goes with [`Self::del_gid`].
    fn add_gid(&self, _index: u16, _attr: &GidAttr) -> Result {
        Err(EOPNOTSUPP)
    }

    /// Clears an entry of a RoCE port's GID table.
    fn del_gid(&self, _index: u16) -> Result {
        Err(EOPNOTSUPP)
    }

    /// Tells the driver how many bytes of payload fit into a frame of a RoCE port's netdev.
    ///
    /// `mtu` is one of InfiniBand's MTUs. The RTNL lock is held during the call.
    fn set_mtu(&self, _mtu: u32) {}

    // Statistics.

    /// Returns the names of the device's counters, for `hw_counters` and `rdma statistic`.
    #[doc(alias = "alloc_hw_device_stats")]
    fn hw_device_stats_names(&self) -> impl Iterator<Item = &'static CStr> {
        iter::empty()
    }

    /// Returns the names of the counters that each port has.
    #[doc(alias = "alloc_hw_port_stats")]
    fn hw_port_stats_names(&self) -> impl Iterator<Item = &'static CStr> {
        iter::empty()
    }

    /// Reads the counters of `scope` into `values`, which has an element for each counter, in the
    /// order of `hw_device_stats_names` or `hw_port_stats_names`.
    fn get_hw_stats(&self, _scope: StatsScope, _values: &mut [u64]) -> Result {
        Err(EOPNOTSUPP)
    }

    /// Reads InfiniBand's standard counters of a port, for `counters` in sysfs.
    ///
    /// Only local queries get here. Performance management queries from the network are ignored.
    #[doc(alias = "process_mad")]
    fn query_port_counters(&self, _port_num: u32) -> Result<PortCounters> {
        Err(EOPNOTSUPP)
    }

    // User contexts.

    /// Creates the user context of a process that has opened the device.
    #[doc(alias = "alloc_ucontext")]
    fn alloc_context(&self, _caller: &mut Caller<'_>) -> impl PinInit<Self::Context, Error> {
        Err(EOPNOTSUPP)
    }

    /// Describes a context to the provider of another process, which is importing it.
    ///
    /// That process can then import the context's PDs and MRs too.
    fn query_ucontext(&self, _context: &Self::Context) -> Result<impl IntoBytes + Immutable> {
        Err::<(), _>(EOPNOTSUPP)
    }

    // Protection domains.

    /// Creates a PD.
    fn alloc_pd(&self, _user: Option<&mut User<'_, Self>>) -> impl PinInit<Self::Pd, Error> {
        Err(EOPNOTSUPP)
    }

    /// [May refuse](crate#destroying-objects) a process's call to destroy a PD.
    fn try_dealloc_pd(&self, _pd: &Self::Pd) -> Result {
        Ok(())
    }

    // Address handles.

    /// Creates an AH. [`Self::AH_MAY_SLEEP`] decides whether this may sleep.
    fn create_ah(
        &self,
        _pd: &Self::Pd,
        _attr: &AhAttr,
        _user: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Self::Ah, Error> {
        Err(EOPNOTSUPP)
    }

    /// Returns the attributes that an AH of a RoCE port was created with. It must not sleep.
    ///
    /// The MAD layer calls it, with interrupts off, to match a response with its request.
    fn query_ah(&self, _ah: &Self::Ah) -> Result<AhAttr> {
        Err(EOPNOTSUPP)
    }

    /// [May refuse](crate#destroying-objects) a process's call to destroy an AH.
    fn try_destroy_ah(&self, _ah: &Self::Ah) -> Result {
        Ok(())
    }

    // Completion queues.

    /// Creates a CQ.
    fn create_cq(
        &self,
        _init: &mut CqInit,
        _user: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Self::Cq, Error> {
        Err(EOPNOTSUPP)
    }

    /// Creates a CQ whose ring is in memory that the process offers, such as a GPU's.
    fn create_cq_with_buffer(
        &self,
        _buffer: UserBuffer<'_>,
        _init: &mut CqInit,
        _user: &mut User<'_, Self>,
    ) -> impl PinInit<Self::Cq, Error> {
        Err(EOPNOTSUPP)
    }

    /// Gives a process's CQ at least `cqe` entries, which is not 0, and returns how many it has.
    fn resize_user_cq(&self, _cq: &Self::Cq, _cqe: u32, _udata: &Udata) -> Result<u32> {
        Err(EOPNOTSUPP)
    }

    /// Makes a CQ's events wait for `cq_count` completions, but at most `cq_period` microseconds.
    ///
    /// The core has not checked either against the device's [limits](DeviceAttr::cq_caps).
    fn modify_cq(&self, _cq: &Self::Cq, _cq_count: u16, _cq_period: u16) -> Result {
        Err(EOPNOTSUPP)
    }

    /// Adds the driver's own attributes to a CQ's line in `rdma -dd resource show`.
    fn fill_res_cq_entry(&self, _cq: &Self::Cq, _attrs: &mut DriverAttrs) -> Result {
        Ok(())
    }

    /// [May refuse](crate#destroying-objects) a process's call to destroy a CQ.
    fn try_destroy_cq(&self, _cq: &Self::Cq) -> Result {
        Ok(())
    }

    // Queue pairs.

    /// Creates a QP that has a receive queue of its own, or none.
    fn create_qp(
        &self,
        _init: &mut Init<'_, Self>,
        _user: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Self::Qp, Error> {
        Err(EOPNOTSUPP)
    }

    /// Changes the attributes of a QP that `mask` selects.
    ///
    /// The driver checks the transition, for instance with
    /// [`modify_qp_is_ok`](crate::qp::modify_qp_is_ok).
    fn modify_qp(
        &self,
        _qp: &Self::Qp,
        _attr: &Attr,
        _mask: Mask,
        _udata: Option<&Udata>,
    ) -> Result {
        Err(EOPNOTSUPP)
    }

    /// Returns at least the attributes of a QP that `mask` selects.
    fn query_qp(&self, _qp: &Self::Qp, _mask: Mask) -> Result<Attr> {
        Err(EOPNOTSUPP)
    }

    /// Adds a UD QP to a multicast group. It goes with [`Self::detach_mcast`].
    ///
    /// The core has checked the type of the QP, and that `gid` is a multicast address.
    fn attach_mcast(&self, _qp: &Self::Qp, _gid: Gid) -> Result {
        Err(EOPNOTSUPP)
    }

    /// Removes a QP from a multicast group.
    ///
    /// This cannot fail, because the core would never destroy a QP that is still in a group.
    fn detach_mcast(&self, _qp: &Self::Qp, _gid: Gid) {}

    /// Adds the driver's own attributes to a QP's line in `rdma -dd resource show`.
    fn fill_res_qp_entry(&self, _qp: &Self::Qp, _attrs: &mut DriverAttrs) -> Result {
        Ok(())
    }

    /// [May refuse](crate#destroying-objects) a process's call to destroy a QP.
    fn try_destroy_qp(&self, _qp: &Self::Qp) -> Result {
        Ok(())
    }

    // Memory regions.

    /// Registers a process's memory, which WRs will address from `iova` on, and sets `keys`.
    fn reg_user_mr(
        &self,
        _pd: &Self::Pd,
        _memory: UserMemory<'_>,
        _iova: u64,
        _access: AccessFlags,
        _keys: &mut Keys,
        _udata: &Udata,
    ) -> impl PinInit<Self::Mr, Error> {
        Err(EOPNOTSUPP)
    }

    /// Moves an MR to `pd`, which may be the PD that it has, and sets its access flags. Its keys
    /// stay.
    ///
    /// A reregistration does not get here if it changes the range, makes an MR writable that was
    /// created read-only, turns on-demand paging on or off, or sets the PD of an on-demand paging
    /// MR. This crate then registers a new MR, with new keys, and calls [`Self::try_dereg_mr`] for
    /// the old one. If that fails, the new MR is dropped, and the old one stays.
    fn rereg_user_mr(&self, _mr: &Self::Mr, _pd: &Self::Pd, _access: AccessFlags) -> Result {
        Err(EOPNOTSUPP)
    }

    /// Returns the value of `attr_id`, one of the response attributes of [`Self::QUERY_MR_METHOD`].
    fn query_mr(&self, _mr: &Self::Mr, _attr_id: u16) -> Result<u16> {
        Err(EOPNOTSUPP)
    }

    /// Adds the driver's own attributes to an MR's line in `rdma -dd resource show`.
    fn fill_res_mr_entry(&self, _mr: &Self::Mr, _attrs: &mut DriverAttrs) -> Result {
        Ok(())
    }

    /// [May refuse](crate#destroying-objects) a process's call to deregister an MR.
    fn try_dereg_mr(&self, _mr: &Self::Mr) -> Result {
        Ok(())
    }

    // On-demand paging. A driver that implements `reg_odp_mr` calls `Builder::odp`.

    /// Creates an on-demand paging MR that has no pages yet, and sets `keys`.
    ///
    /// `length` can have any value: an implicit MR covers all addresses, and an explicit one may be
    /// empty.
    ///
    /// Memory reclaim waits for [`Self::unmap_pages`], which in turn waits for [`Self::map_pages`].
    /// Those two methods may sleep, but neither may allocate with `GFP_KERNEL`, nor wait for a lock
    /// whose holder does. Both can be called until the MR is dropped, even during and after a
    /// successful [`Self::try_dereg_mr`].
    #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
    fn reg_odp_mr(
        &self,
        _pd: &Self::Pd,
        _iova: u64,
        _length: u64,
        _access: AccessFlags,
        _keys: &mut Keys,
    ) -> impl PinInit<Self::Mr, Error> {
        Err(EOPNOTSUPP)
    }

    /// Puts consecutive pages, from `iova` on, into the device's page table of an MR.
    ///
    /// A page that is `None` stays absent. This never runs twice at once for one MR.
    #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
    fn map_pages(
        _mr: &Self::Mr,
        _iova: u64,
        _pages: &mut dyn Iterator<Item = Option<odp::Page>>,
    ) -> Result {
        Err(EOPNOTSUPP)
    }

    /// Removes the pages that a range touches from the device's page table of an MR.
    ///
    /// It returns only when the device can no longer reach those pages.
    #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
    fn unmap_pages(_mr: &Self::Mr, _iova: u64, _length: u64) {}

    /// Tells the device whether the [`Fault`](odp::Fault) with this token has been served.
    ///
    /// On `Ok` the device repeats its access, and may have to fault again. On an error the access
    /// fails.
    #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
    fn resolve_fault(_mr: &Self::Mr, _token: u32, _result: Result) {}

    // Kernel clients.

    /// Posts a [kernel client](Self#kernel-clients)'s send WRs.
    fn post_send<'a>(
        _qp: &Self::Qp,
        _wrs: impl Iterator<Item = SendWr<'a, Self::Ah, Self::Mr>>,
    ) -> Result
    where
        Self: 'a,
    {
        Err(EOPNOTSUPP)
    }

    /// Posts a [kernel client](Self#kernel-clients)'s receive WRs.
    fn post_recv<'a>(_qp: &Self::Qp, _wrs: impl Iterator<Item = RecvWr<'a>>) -> Result {
        Err(EOPNOTSUPP)
    }

    /// Moves completions from a CQ to `completions`, until the CQ is empty or `completions` is
    /// full.
    fn poll_cq(_cq: &Self::Cq, _completions: &mut Completions<'_>) -> Result {
        Err(EOPNOTSUPP)
    }

    /// Arms a CQ, so that the next completion of the kind that `notify` names raises an event.
    ///
    /// Returns whether, after the arming, the CQ holds completions that have not been polled.
    fn req_notify_cq(_cq: &Self::Cq, _notify: CqNotify) -> Result<bool> {
        Err(EOPNOTSUPP)
    }

    /// Creates an MR whose addresses are DMA addresses, and sets `keys`.
    fn get_dma_mr(
        &self,
        _pd: &Self::Pd,
        _access: AccessFlags,
        _keys: &mut Keys,
    ) -> impl PinInit<Self::Mr, Error> {
        Err(EOPNOTSUPP)
    }

    /// Creates an MR for fast registrations of up to `max_num_sg` pages, and sets `keys`.
    ///
    /// It goes with [`Self::set_page`].
    fn alloc_mr(
        &self,
        _pd: &Self::Pd,
        _max_num_sg: u32,
        _keys: &mut Keys,
    ) -> impl PinInit<Self::Mr, Error> {
        Err(EOPNOTSUPP)
    }

    /// Sets a page of an MR's next fast registration. It must not sleep.
    ///
    /// Fails with `ENOMEM` if the MR has no room for `index`.
    #[doc(alias = "map_mr_sg")]
    fn set_page(_mr: &Self::Mr, _index: usize, _address: DmaAddress) -> Result {
        Err(EOPNOTSUPP)
    }

    // Completion counters. A driver that implements `query_comp_cntr_caps` calls
    // `Builder::comp_cntr`.

    /// Returns the limits of the device's completion counters, whose verbs are in
    /// [`CompCntrOperations`](comp_cntr::CompCntrOperations).
    fn query_comp_cntr_caps(&self) -> Result<values::comp_cntr::Caps> {
        Err(EOPNOTSUPP)
    }
}

/// Fails the build if a driver implements only some of the methods that work together.
///
/// The core would not complain of a partial set. It would, for instance, silently keep kernel
/// clients off a device that lacks one of their verbs.
pub(super) const fn assert_consistent<T: Operations>() {
    /// Asserts that the conditions are all true or all false.
    macro_rules! all_or_none {
        ($message:literal, $first:expr, $($other:expr),+) => {
            assert!($($first == $other)&&+, $message)
        };
    }

    all_or_none!(
        "implement all or none of post_send, post_recv, poll_cq, req_notify_cq and get_dma_mr",
        T::HAS_POST_SEND,
        T::HAS_POST_RECV,
        T::HAS_POLL_CQ,
        T::HAS_REQ_NOTIFY_CQ,
        T::HAS_GET_DMA_MR
    );
    all_or_none!(
        "implement both or neither of alloc_mr and set_page",
        T::HAS_ALLOC_MR,
        T::HAS_SET_PAGE
    );
    all_or_none!(
        "implement both or neither of add_gid and del_gid",
        T::HAS_ADD_GID,
        T::HAS_DEL_GID
    );
    all_or_none!(
        "implement both or neither of attach_mcast and detach_mcast",
        T::HAS_ATTACH_MCAST,
        T::HAS_DETACH_MCAST
    );
    all_or_none!(
        "implement get_hw_stats together with the names of the counters",
        T::HAS_GET_HW_STATS,
        T::HAS_HW_DEVICE_STATS_NAMES || T::HAS_HW_PORT_STATS_NAMES
    );
    all_or_none!(
        "implement query_mr together with QUERY_MR_METHOD",
        T::HAS_QUERY_MR,
        T::QUERY_MR_METHOD.is_some()
    );
    all_or_none!(
        "implement query_ucontext together with QUERY_UCONTEXT_ATTR",
        T::HAS_QUERY_UCONTEXT,
        T::QUERY_UCONTEXT_ATTR.is_some()
    );
    #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
    all_or_none!(
        "implement all or none of reg_odp_mr, map_pages, unmap_pages and resolve_fault",
        T::HAS_REG_ODP_MR,
        T::HAS_MAP_PAGES,
        T::HAS_UNMAP_PAGES,
        T::HAS_RESOLVE_FAULT
    );
}

/// The counters that [`Operations::get_hw_stats`] is asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StatsScope {
    /// The counters of the device as a whole.
    Device,
    /// The counters of the port with this number.
    Port(u32),
}

/// A call that this crate can refuse without asking the driver. See [`Operations::note_refusal`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refused {
    /// A process's `mmap`.
    Mmap,
    /// The creation of a QP with creation flags, an indirection table or rings that the process
    /// offers, of an unknown type, or that needs XRC or SRQs from a driver without them.
    CreateQp,
}
