// SPDX-License-Identifier: GPL-2.0

//! Memory regions.

use crate::{
    data::FastRegion,
    device::Ferry,
    handle::Handle,
    page_list::PageList,
    pd::Pd,
    ring::{self, Dma, Memory}, //
};
use ferry_abi::{
    admin::{access, caps, AllocMr, Command, DeregMr, Key, MrCreated, RegMr},
    page_list::ADDRESS_SIZE,
    Split64, //
};
use kernel::{dma::DmaAddress, page::PAGE_SIZE, prelude::*};
use rdma::{support::Leakable, Access, AccessFlags, Keys, Umem, UserMemory};

/// The most pages in a fast registration, whose list has to be contiguous.
pub(crate) const MAX_FAST_PAGES: u32 = 1 << 14;

/// What the device reaches through a region.
enum Backing {
    User(#[expect(dead_code, reason = "it is kept to keep the pages pinned")] Umem),
    /// Whatever the kernel has mapped for it.
    Dma,
    /// The list that the next fast registration reads.
    List(Dma),
}

pub(crate) struct Mr<'a> {
    handle: Handle<'a, DeregMr, Backing>,
    reply: MrCreated,
}

/// `flags` as the device's bits; `EOPNOTSUPP` if a device with `device_caps` cannot allow them.
pub(crate) fn access_bits(flags: AccessFlags, device_caps: u32) -> Result<u8> {
    let table = [
        (Access::LocalWrite, access::LOCAL_WRITE, true),
        (
            Access::RemoteWrite,
            access::REMOTE_WRITE,
            device_caps & caps::RDMA_WRITE != 0,
        ),
        (
            Access::RemoteRead,
            access::REMOTE_READ,
            device_caps & caps::RDMA_READ != 0,
        ),
    ];
    let granted = table
        .into_iter()
        .filter(|&(flag, _, possible)| possible && flags.contains(flag));
    let (known, bits) = granted.fold(
        (AccessFlags::empty(), 0),
        |(known, bits), (flag, bit, _)| (known | flag, bits | bit),
    );
    if flags.is_within(known) {
        Ok(bits)
    } else {
        Err(EOPNOTSUPP)
    }
}

impl<'a> Mr<'a> {
    fn create(
        ferry: &Ferry<'a>,
        command: &impl Command<Reply = MrCreated>,
        flags: u8,
        backing: Backing,
    ) -> Result<Self> {
        let (handle, reply) = Handle::create(&ferry.hardware, command, flags, backing, |reply| {
            DeregMr { lkey: reply.lkey }
        })?;
        Ok(Self { handle, reply })
    }

    pub(crate) fn for_user(
        ferry: &Ferry<'a>,
        pd: &Pd<'a>,
        memory: UserMemory<'_>,
        iova: u64,
        flags: AccessFlags,
    ) -> Result<Self> {
        let access = access_bits(flags, ferry.features.device.caps)?;
        let mut umem = memory.pin()?;
        let (length, iova_field) = (Split64::new(umem.length()), Split64::new(iova));
        // A page shift of 0 would ask for a region of DMA addresses.
        let pages = umem
            .blocks(ferry.features.device.page_sizes & !1, iova)
            .ok_or(EOPNOTSUPP)?;
        let page_shift = pages.shift() as u8;
        let mut command = RegMr {
            pd: pd.id(),
            length,
            page_shift,
            access,
            iova: iova_field,
            ..Default::default()
        };

        let allocate = || {
            ring::allocate(ferry.hardware.pci.as_ref(), PAGE_SIZE).map(|page| {
                let address = page.dma_address();
                (page, address)
            })
        };
        let (list, flags) = PageList::write(&mut command, pages, allocate)?;
        ferry.hardware.take_back(
            &mut Leakable::new(list),
            Self::create(ferry, &command, flags, Backing::User(umem)),
        )
    }

    /// Peers get no such key: it would open all that the device has mapped.
    pub(crate) fn for_dma(ferry: &Ferry<'a>, pd: &Pd<'a>, flags: AccessFlags) -> Result<Self> {
        let length = Split64::new(
            1u64.checked_shl(ferry.features.dma_width)
                .unwrap_or(u64::MAX),
        );
        let command = RegMr {
            pd: pd.kernel_id()?,
            length,
            access: access_bits(flags, 0)?,
            ..Default::default()
        };
        Self::create(ferry, &command, 0, Backing::Dma)
    }

    pub(crate) fn for_fast_registration(
        ferry: &Ferry<'a>,
        pd: &Pd<'a>,
        max_pages: u32,
    ) -> Result<Self> {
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
        Self::create(ferry, &command, 0, Backing::List(list))
    }

    pub(crate) fn keys(&self) -> Keys {
        Keys {
            local: self.reply.lkey.0,
            remote: self.reply.rkey.0,
        }
    }

    /// A bit for each valid interconnect, and the three.
    pub(crate) fn interconnects(&self) -> (u8, [u8; 3]) {
        (self.reply.validity & 0b111, self.reply.interconnects)
    }

    fn list(&self) -> Result<&Dma> {
        match &*self.handle.memory {
            Backing::List(list) => Ok(list),
            _ => Err(EINVAL),
        }
    }

    pub(crate) fn set_page(&self, index: usize, address: DmaAddress) -> Result {
        self.list()?.set_word(index, address).map_err(|_| ENOMEM)
    }
}

impl FastRegion for Mr<'_> {
    fn key(&self) -> Key {
        self.reply.lkey
    }

    fn first_page(&self) -> Result<u64> {
        self.list()?.word(0)
    }

    fn list_address(&self) -> Result<u64> {
        Ok(self.list()?.dma_address())
    }
}
