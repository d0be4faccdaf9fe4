// SPDX-License-Identifier: GPL-2.0

//! MRs, for processes and for kernel clients.
//!
//! [`Backing`] lists the kinds of MR. EFA and the RoCE device register them with the same admin
//! commands.
//!
//! A `Handle<D, M>` owns an object in the device, the admin command `D` that destroys the object,
//! and the memory `M` that the object uses. `Handle::live` returns that command, which holds the
//! object's number, unless the object may have been destroyed.

#[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
mod odp;

use super::{
    access::access_bits,
    device::Ferry,
    pd::Pd, //
};
use crate::hw::{
    counters::Counter,
    handle::{
        Create,
        Handle,
        Parents, //
    },
    hardware::{
        ObjectId,
        ParentIds, //
    },
    page_list::PageList,
    ring::{
        self,
        Dma,
        Memory, //
    }, //
};
use ferry_abi::{
    admin::{
        access,
        AllocMr,
        Command,
        DeallocPd,
        DeregMr,
        Key,
        PdId,
        RegMr,
        RegMrResp, //
    },
    page_list::ADDRESS_SIZE,
    Split64, //
};
use kernel::{
    dma::DmaAddress,
    page::PAGE_SHIFT,
    prelude::*,
    sync::atomic::{
        Atomic,
        Relaxed, //
    }, //
};
use rdma::{
    AccessFlags,
    Keys,
    Umem, //
};

/// The most pages in a fast registration. The limit keeps the page list, which has to be contiguous
/// memory, easy to allocate.
pub(crate) const MAX_FAST_REG_PAGES: u32 = 1 << 14;

/// The interconnects by which an EFA reaches an MR's memory, as `efadv_query_mr` reports them.
#[derive(Clone, Copy, Default)]
pub(crate) struct Interconnects {
    /// Bit `n` is set if `ic_ids[n]` is valid.
    pub(crate) validity: u8,
    /// C's `recv_ic_id`, `rdma_read_ic_id` and `rdma_recv_ic_id`.
    pub(crate) ic_ids: [u8; 3],
}

impl Interconnects {
    /// The bits of `validity` that have a meaning: one for each entry of `ic_ids`.
    const VALIDITY_MASK: u8 = 0b111;
}

/// The memory that the device reaches through an MR.
enum Backing {
    /// A process's pinned pages, or a dma-buf.
    User {
        _umem: Umem,
        interconnects: Interconnects,
    },
    /// No memory, because a process has registered zero bytes.
    Empty,
    /// Everything that the kernel has mapped for the device, as for `get_dma_mr`.
    Dma,
    /// The pages that a kernel client registers with `IB_WR_REG_MR`.
    FastReg {
        /// The page list that the next such WR makes the device read.
        page_list: KBox<Dma>,
        /// The list has been written at least once, so the MR may be registered over a client's
        /// pages. Its destroy must then not be deferred.
        has_had_pages: Atomic<bool>,
    },
    /// A process's pages, which are mapped when the device faults on them.
    #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
    Odp(Pin<KBox<odp::OdpBacking>>),
}

/// The number of an MR's PD, which a reregistration can change. The 16 bits of the `PdId` are
/// stored as an `i16`.
struct ParentPd(Atomic<i16>);

impl ParentPd {
    fn new(pd: PdId) -> Self {
        Self(Atomic::new(pd.0 as i16))
    }

    fn set(&self, pd: PdId) {
        self.0.store(pd.0 as i16, Relaxed);
    }
}

impl Parents for ParentPd {
    fn ids(&self) -> ParentIds {
        let pd = PdId(self.0.load(Relaxed) as u16);
        ObjectId::list([ObjectId::of(&DeallocPd { pd })])
    }
}

impl Create for RegMr {
    type Destroy = DeregMr;

    fn destroy_command(&self, reply: &RegMrResp) -> DeregMr {
        DeregMr { lkey: reply.lkey }
    }
}

impl Create for AllocMr {
    type Destroy = DeregMr;

    fn destroy_command(&self, reply: &RegMrResp) -> DeregMr {
        DeregMr { lkey: reply.lkey }
    }
}

/// An MR of any kind.
pub(crate) struct Mr<'a> {
    handle: Handle<'a, DeregMr, Backing, ParentPd>,
}

// There can be very many MRs. An `Mr` of up to 32 bytes fits with its `ib_mr` in a 256-byte slab
// object.
static_assert!(size_of::<Mr<'_>>() <= 32);

/// An MR that has just been created, with its `lkey` and `rkey`.
pub(crate) type NewMr<'a> = (Mr<'a>, Keys);

/// What the WQE of an `IB_WR_REG_MR` needs to know of its MR.
///
/// This is a trait so that KUnit tests can encode such WQEs without a device.
pub(crate) trait FastRegMr {
    /// Returns the lkey that the device gave the MR when it was created.
    fn lkey(&self) -> Key;

    /// Returns the first entry of the MR's page list. This fails if the MR has no list.
    fn first_page(&self) -> Result<u64>;

    /// Returns the DMA address of the MR's page list. This fails if the MR has no list.
    fn page_list_address(&self) -> Result<u64>;
}

impl<'a, S> Ferry<'a, S> {
    /// Ends a verb that creates an MR: stores the MR's keys in `keys`, or counts the failure.
    pub(crate) fn finish_reg_mr(
        &self,
        result: Result<NewMr<'a>>,
        keys: &mut Keys,
    ) -> Result<Mr<'a>> {
        let (mr, new_keys) = self.count_failure(Counter::RegMrErr, result)?;
        *keys = new_keys;
        Ok(mr)
    }
}

impl<'a> Mr<'a> {
    /// Runs a `command` that creates an MR in `pd`, and that points to no page list.
    fn create<S>(
        ferry: &Ferry<'a, S>,
        pd: PdId,
        command: &impl Create<Reply = RegMrResp, Destroy = DeregMr>,
        backing: Backing,
    ) -> Result<NewMr<'a>> {
        // There is no page list, and so the command has no flags.
        Self::create_with_page_list(ferry, pd, command, (), 0, backing)
    }

    /// Runs a `command` that creates an MR in `pd`. `command_flags` give the form of `page_list`.
    fn create_with_page_list<S>(
        ferry: &Ferry<'a, S>,
        pd: PdId,
        command: &impl Create<Reply = RegMrResp, Destroy = DeregMr>,
        page_list: impl Send + 'static,
        command_flags: u8,
        backing: Backing,
    ) -> Result<NewMr<'a>> {
        let (mut handle, reply) = Handle::create_with_page_list(
            &ferry.hardware,
            command,
            page_list,
            command_flags,
            backing,
            ParentPd::new(pd),
        )?;
        if let Backing::User { interconnects, .. } = handle.memory_mut()? {
            interconnects.validity = reply.validity & Interconnects::VALIDITY_MASK;
            interconnects.ic_ids = reply.ic_ids;
        }
        let keys = Keys {
            lkey: reply.lkey.0,
            rkey: reply.rkey.0,
        };
        Ok((Self { handle }, keys))
    }

    /// Registers a process's pinned memory at `iova`. `permissions` are the device's access bits.
    pub(crate) fn new_user<S>(
        ferry: &Ferry<'a, S>,
        pd: PdId,
        mut umem: Umem,
        iova: u64,
        permissions: u8,
    ) -> Result<NewMr<'a>> {
        let length = umem.length();
        // Pages of one byte are ruled out, because a page shift of 0 asks for a DMA MR.
        let page_sizes = ferry.features.device.page_size_cap & !1;
        let pages = umem.dma_blocks(page_sizes, iova).ok_or(EOPNOTSUPP)?;
        let mut command = RegMr {
            pd,
            mr_length: Split64::new(length),
            phys_page_size_shift: pages.page_shift() as u8,
            permissions,
            iova: Split64::new(iova),
            ..Default::default()
        };
        let (page_list, command_flags) =
            PageList::write(&mut command, pages, || ferry.hardware.allocate_page())?;
        let backing = Backing::User {
            _umem: umem,
            interconnects: Interconnects::default(),
        };
        Self::create_with_page_list(ferry, pd, &command, page_list, command_flags, backing)
    }

    /// Registers zero bytes for a process. The MR has keys, but no pages.
    pub(crate) fn new_empty<S>(
        ferry: &Ferry<'a, S>,
        pd: PdId,
        iova: u64,
        permissions: u8,
    ) -> Result<NewMr<'a>> {
        let command = RegMr {
            pd,
            phys_page_size_shift: PAGE_SHIFT as u8,
            permissions,
            iova: Split64::new(iova),
            ..Default::default()
        };
        Self::create(ferry, pd, &command, Backing::Empty)
    }

    /// Creates an MR whose addresses are DMA addresses, for `get_dma_mr`.
    ///
    /// Remote access is refused, because it would expose everything that is mapped for the device.
    pub(crate) fn new_dma<S, P>(
        ferry: &Ferry<'a, S>,
        pd: &Pd<'a, P>,
        flags: AccessFlags,
    ) -> Result<NewMr<'a>> {
        let address_space_size = 1u64
            .checked_shl(ferry.features.dma_width)
            .unwrap_or(u64::MAX);
        // The page shift is left at 0, which asks for a DMA MR.
        let command = RegMr {
            pd: pd.kernel_id()?,
            mr_length: Split64::new(address_space_size),
            permissions: access_bits(flags, access::LOCAL_WRITE)?,
            ..Default::default()
        };
        Self::create(ferry, command.pd, &command, Backing::Dma)
    }

    /// Creates an MR for fast registrations of up to `max_pages` pages, for `alloc_mr`.
    pub(crate) fn new_fast_reg<S, P>(
        ferry: &Ferry<'a, S>,
        pd: &Pd<'a, P>,
        max_pages: u32,
    ) -> Result<NewMr<'a>> {
        if !(1..=MAX_FAST_REG_PAGES).contains(&max_pages) {
            return Err(EINVAL);
        }
        let command = AllocMr {
            pd: pd.kernel_id()?,
            reserved: 0,
            max_pages,
        };
        let list_size = max_pages as usize * ADDRESS_SIZE;
        let page_list = ring::allocate(ferry.hardware.pci.as_ref(), list_size)?;
        let backing = Backing::FastReg {
            page_list: KBox::new(page_list, GFP_KERNEL)?,
            has_had_pages: Atomic::new(false),
        };
        Self::create(ferry, command.pd, &command, backing)
    }

    /// Returns the name that `rdma -dd resource show mr` prints for this kind of MR.
    pub(crate) fn kind_name(&self) -> Result<&'static CStr> {
        Ok(match self.handle.memory()? {
            Backing::User { .. } | Backing::Empty => c"pinned",
            Backing::Dma => c"dma",
            Backing::FastReg { .. } => c"fast",
            #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
            Backing::Odp(_) => c"on-demand",
        })
    }

    /// Returns the MR's interconnects. Only an MR of a process's pinned pages or of a dma-buf can
    /// have valid ones.
    pub(crate) fn interconnects(&self) -> Interconnects {
        match self.handle.memory() {
            Ok(Backing::User { interconnects, .. }) => *interconnects,
            _ => Interconnects::default(),
        }
    }

    /// Returns the page list of a fast-registration or on-demand MR, and `EINVAL` for any other.
    fn page_list(&self) -> Result<&Dma> {
        match self.handle.memory()? {
            Backing::FastReg { page_list, .. } => Ok(page_list),
            #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
            Backing::Odp(odp) => Ok(&odp.page_list),
            _ => Err(EINVAL),
        }
    }

    /// Writes an entry of the MR's page list. Beyond the list's end this fails with `ENOMEM`.
    pub(crate) fn set_page(&self, index: usize, address: DmaAddress) -> Result {
        if let Backing::FastReg { has_had_pages, .. } = self.handle.memory()? {
            has_had_pages.store(true, Relaxed);
        }
        self.page_list()?
            .set_word(index, address)
            .map_err(|_| ENOMEM)
    }

    /// Moves the MR to `pd`. `run_command` gets the MR's `lkey`, and tells the device.
    pub(crate) fn reregister(&self, pd: PdId, run_command: impl FnOnce(Key) -> Result) -> Result {
        let result = run_command(self.handle.live()?.lkey);
        // A command that has timed out will most likely be carried out, so `pd` becomes the MR's
        // parent in that case too. If the command is never carried out, the MR stays in its old PD,
        // and the device refuses to deallocate that PD.
        if matches!(result, Ok(()) | Err(ETIME)) {
            self.handle.parents.set(pd);
        }
        result
    }

    /// Deregisters the MR for a process. This fails with `busy_error` if the MR is in use.
    pub(crate) fn try_destroy(&self, busy_error: Error) -> Result {
        // The lock keeps an on-demand MR's map and unmap commands from naming a freed `lkey`.
        #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
        let _lkey_guard = self.lock_lkey();
        self.handle.try_destroy_or(busy_error)
    }
}

impl Drop for Mr<'_> {
    fn drop(&mut self) {
        let Ok(Backing::FastReg { has_had_pages, .. }) = self.handle.memory() else {
            return;
        };
        if !has_had_pages.load(Relaxed) {
            return;
        }
        // The MR may give access to a kernel client's pages, which the client is about to free. So
        // a destroy that fails cannot be retried later, as those of other objects are. Only a
        // device reset then ends the access.
        let is_destroyed = self.handle.confirm_destroy();
        if !is_destroyed {
            self.handle
                .hardware
                .reset_after_unconfirmed(DeregMr::OPCODE as u8);
        }
    }
}

impl FastRegMr for Mr<'_> {
    fn lkey(&self) -> Key {
        self.handle.destroy.lkey
    }

    fn first_page(&self) -> Result<u64> {
        self.page_list()?.word(0)
    }

    fn page_list_address(&self) -> Result<u64> {
        Ok(self.page_list()?.dma_address())
    }
}
