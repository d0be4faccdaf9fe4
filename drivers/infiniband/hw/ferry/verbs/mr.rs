// SPDX-License-Identifier: GPL-2.0

//! Memory regions.

#[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
mod on_demand;

use super::{
    device::Ferry,
    pd::Pd, //
};
use crate::hw::{
    counters::Counter,
    handle::{Create, Handle, Parents},
    hardware::{ObjectId, ParentIds},
    page_list::PageList,
    ring::{self, Dma, Memory},
};
use ferry_abi::{
    admin::{AllocMr, Command, DeallocPd, DeregMr, Key, PdId, RegMr, RegMrResp},
    page_list::ADDRESS_SIZE,
    roce::access,
    Split64, //
};
use kernel::{
    dma::DmaAddress,
    prelude::*,
    sync::atomic::{Atomic, Relaxed}, //
};
use rdma::{Access, AccessFlags, Keys, Umem};

/// The most pages in a fast registration, whose list has to be contiguous.
pub(crate) const MAX_FAST_PAGES: u32 = 1 << 14;

/// What the device reaches through a region.
enum Backing {
    User {
        _pinned: Umem,
        /// A bit for each valid interconnect, and the three.
        interconnects: (u8, [u8; 3]),
    },
    /// A process's region of no bytes.
    Empty,
    /// Whatever the kernel has mapped for it.
    Dma,
    /// The list that the next fast registration reads, and whether it has ever been filled.
    Fast(KBox<Dma>, Atomic<bool>),
    #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
    Paged(Pin<KBox<on_demand::Paging>>),
}

/// A region's domain, which can change.
struct Domain(Atomic<i16>);

impl Parents for Domain {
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

pub(crate) struct Mr<'a> {
    handle: Handle<'a, DeregMr, Backing, Domain>,
}

// So much is left beside an `ib_mr` in a slab object of 256 bytes.
static_assert!(size_of::<Mr<'_>>() <= 32);

/// A new region, and its keys.
type Made<'a> = Result<(Mr<'a>, Keys)>;

/// A region that descriptors can fill. The functions fail for any other.
pub(crate) trait FastRegion {
    fn key(&self) -> Key;
    fn first_page(&self) -> Result<u64>;
    fn list_address(&self) -> Result<u64>;
}

/// Those of `flags` that a device can be told of, and their bits.
pub(crate) fn known_access(flags: AccessFlags) -> (AccessFlags, u8) {
    let table = [
        (Access::LocalWrite, access::LOCAL_WRITE),
        (Access::RemoteWrite, access::REMOTE_WRITE),
        (Access::RemoteRead, access::REMOTE_READ),
        (Access::RemoteAtomic, access::REMOTE_ATOMIC),
        (Access::MwBind, access::MW_BIND),
        (Access::FlushGlobal, access::FLUSH_GLOBAL),
        (Access::FlushPersistent, access::FLUSH_PERSISTENT),
    ];
    let given = table.into_iter().filter(|&(flag, _)| flags.contains(flag));
    given.fold((AccessFlags::empty(), 0), |(known, bits), (flag, bit)| {
        (known | flag, bits | bit)
    })
}

/// `flags` as the device's bits; `EOPNOTSUPP` unless all are among the `possible` ones.
pub(crate) fn access_bits(flags: AccessFlags, possible: u8) -> Result<u8> {
    match known_access(flags) {
        (known, bits) if flags.is_within(known) && bits & !possible == 0 => Ok(bits),
        _ => Err(EOPNOTSUPP),
    }
}

impl<'a, O> Ferry<'a, O> {
    /// Ends a verb that makes a region: gives its `keys`, or counts the failure.
    pub(crate) fn keyed(&self, made: Made<'a>, keys: &mut Keys) -> Result<Mr<'a>> {
        let mr;
        (mr, *keys) = self.tally(Counter::RegMrErr, made)?;
        Ok(mr)
    }
}

impl<'a> Mr<'a> {
    /// A word for the memory that it has.
    pub(crate) fn kind(&self) -> Result<&'static CStr> {
        Ok(match self.handle.memory()? {
            Backing::User { .. } | Backing::Empty => c"pinned",
            Backing::Dma => c"dma",
            Backing::Fast(..) => c"fast",
            #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
            Backing::Paged(_) => c"on-demand",
        })
    }

    fn create<O>(
        ferry: &Ferry<'a, O>,
        pd: PdId,
        command: &impl Create<Reply = RegMrResp, Destroy = DeregMr>,
        list: (impl Send + 'static, u8),
        backing: Backing,
    ) -> Made<'a> {
        let domain = Domain(Atomic::new(pd.0 as i16));
        let (mut handle, reply) = Handle::create_with_page_list(
            &ferry.hardware,
            command,
            list.0,
            list.1,
            backing,
            domain,
        )?;
        if let Backing::User { interconnects, .. } = handle.memory_mut()? {
            *interconnects = (reply.validity & 0b111, reply.ic_ids);
        }
        Ok((
            Self { handle },
            Keys {
                lkey: reply.lkey.0,
                rkey: reply.rkey.0,
            },
        ))
    }

    pub(crate) fn for_user<O>(
        ferry: &Ferry<'a, O>,
        pd: PdId,
        mut umem: Umem,
        iova: u64,
        access: u8,
    ) -> Made<'a> {
        let (length, iova_field) = (Split64::new(umem.length()), Split64::new(iova));
        // A page shift of 0 would ask for a region of DMA addresses.
        let pages = umem
            .dma_blocks(ferry.features.device.page_size_cap & !1, iova)
            .ok_or(EOPNOTSUPP)?;
        let page_shift = pages.page_shift() as u8;
        let mut command = RegMr {
            pd,
            mr_length: length,
            phys_page_size_shift: page_shift,
            permissions: access,
            iova: iova_field,
            ..Default::default()
        };

        let list = PageList::write(&mut command, pages, || ferry.hardware.allocate_page())?;
        let backing = Backing::User {
            _pinned: umem,
            interconnects: Default::default(),
        };
        Self::create(ferry, pd, &command, list, backing)
    }

    /// A process's region of no bytes. It has keys, and no pages.
    pub(crate) fn empty<O>(ferry: &Ferry<'a, O>, pd: PdId, iova: u64, access: u8) -> Made<'a> {
        let command = RegMr {
            pd,
            phys_page_size_shift: kernel::page::PAGE_SHIFT as u8,
            permissions: access,
            iova: Split64::new(iova),
            ..Default::default()
        };
        Self::create(ferry, pd, &command, ((), 0), Backing::Empty)
    }

    /// Peers get no such key: it would open all that the device has mapped.
    pub(crate) fn for_dma<O, P>(
        ferry: &Ferry<'a, O>,
        pd: &Pd<'a, P>,
        flags: AccessFlags,
    ) -> Made<'a> {
        let length = Split64::new(
            1u64.checked_shl(ferry.features.dma_width)
                .unwrap_or(u64::MAX),
        );
        let command = RegMr {
            pd: pd.kernel_id()?,
            mr_length: length,
            permissions: access_bits(flags, access::LOCAL_WRITE)?,
            ..Default::default()
        };
        Self::create(ferry, command.pd, &command, ((), 0), Backing::Dma)
    }

    pub(crate) fn for_fast_registration<O, P>(
        ferry: &Ferry<'a, O>,
        pd: &Pd<'a, P>,
        max_pages: u32,
    ) -> Made<'a> {
        if !(1..=MAX_FAST_PAGES).contains(&max_pages) {
            return Err(EINVAL);
        }
        let command = AllocMr {
            pd: pd.kernel_id()?,
            reserved: 0,
            max_pages,
        };
        let list = ring::allocate(
            ferry.hardware.pci.as_ref(),
            max_pages as usize * ADDRESS_SIZE,
        )?;
        let backing = Backing::Fast(KBox::new(list, GFP_KERNEL)?, Atomic::new(false));
        Self::create(ferry, command.pd, &command, ((), 0), backing)
    }

    /// A bit for each valid interconnect, and the three.
    pub(crate) fn interconnects(&self) -> (u8, [u8; 3]) {
        match self.handle.memory() {
            Ok(Backing::User { interconnects, .. }) => *interconnects,
            _ => Default::default(),
        }
    }

    fn list(&self) -> Result<&Dma> {
        match self.handle.memory()? {
            Backing::Fast(list, _) => Ok(list),
            #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
            Backing::Paged(paging) => Ok(&paging.list),
            _ => Err(EINVAL),
        }
    }

    pub(crate) fn set_page(&self, index: usize, address: DmaAddress) -> Result {
        if let Backing::Fast(_, filled) = self.handle.memory()? {
            filled.store(true, Relaxed);
        }
        self.list()?.set_word(index, address).map_err(|_| ENOMEM)
    }

    /// Has `run` send the command that moves the region, whose key it gets, to `pd`.
    pub(crate) fn change(&self, pd: PdId, run: impl FnOnce(Key) -> Result) -> Result {
        let result = run(self.handle.live()?.lkey);
        // A late change is most likely made. If not, the device refuses to destroy the old domain.
        if matches!(result, Ok(()) | Err(ETIME)) {
            self.handle.parents.0.store(pd.0 as i16, Relaxed);
        }
        result
    }

    /// The error is `busy` if the device says that the region is in use.
    pub(crate) fn try_destroy(&self, busy: Error) -> Result {
        #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
        let _key = self.lock_key();
        self.handle.try_destroy_or(busy)
    }
}

/// A key that may have been registered opens a kernel client's pages, which cannot be parked.
impl Drop for Mr<'_> {
    fn drop(&mut self) {
        let valid =
            matches!(self.handle.memory(), Ok(Backing::Fast(_, filled)) if filled.load(Relaxed));
        if valid && !self.handle.confirm_destroy() {
            self.handle
                .hardware
                .reset_after_unconfirmed(DeregMr::OPCODE as u8);
        }
    }
}

impl FastRegion for Mr<'_> {
    fn key(&self) -> Key {
        self.handle.destroy.lkey
    }

    fn first_page(&self) -> Result<u64> {
        self.list()?.word(0)
    }

    fn list_address(&self) -> Result<u64> {
        Ok(self.list()?.dma_address())
    }
}
