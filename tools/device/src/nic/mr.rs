// SPDX-License-Identifier: GPL-2.0

//! Memory regions: their registration, and the checks of every access through a key.

use super::{Nic, pages};
use crate::{
    config::Model,
    error::{KeyError, Refusal, check, check_reserved},
    memory::Span,
};
use ferry_abi::{
    admin::{AllocMr, DeregMr, Key, MrCreated, PdId, RegMr, Submission, access, caps},
    io::{Registration, Sge},
    roce::{
        self,
        admin::{MapPages, ModifyMr},
    },
};
use std::collections::BTreeMap;

pub(crate) struct Mr {
    pub(crate) pd: PdId,
    pub(crate) key: Key,
    /// `None` while a fast-registration region is invalid.
    pub(crate) contents: Option<Contents>,
    /// What it takes of the page budget.
    pub(crate) charge: u32,
    pub(crate) fast: bool,
    /// Tells it from all other regions of its NIC.
    pub(crate) serial: u64,
}

pub(crate) struct Contents {
    pub(crate) access: u8,
    pub(crate) iova: u64,
    pub(crate) length: u64,
    /// 0 if the region's addresses are DMA addresses.
    pub(crate) page_shift: u32,
    pub(crate) pages: Pages,
}

pub(crate) enum Pages {
    Listed(Vec<u64>),
    /// Entries as [`MapPages`] gives them, by the page's number in the region's addresses.
    OnDemand(BTreeMap<u64, u64>),
}

impl Contents {
    pub(crate) fn check_range(&self, address: u64, length: u64) -> Result<(), KeyError> {
        KeyError::check_range(self.iova, self.length, address, length).map(drop)
    }

    /// Appends the DMA ranges of a range that lies in the region, merging those that touch. The
    /// error is the address of the first page that is missing.
    fn translate(
        &self,
        address: u64,
        length: usize,
        write: bool,
        spans: &mut Vec<Span>,
    ) -> Result<(), u64> {
        if self.page_shift == 0 {
            spans.push(Span { address, length });
            return Ok(());
        }
        let (size, first) = (1 << self.page_shift, address >> self.page_shift);
        let (mut within, mut left) = ((address % size) as usize, length);
        let mut add = |page: u64| {
            let span =
                Span { address: page + within as u64, length: left.min(size as usize - within) };
            match spans.last_mut() {
                Some(last)
                    if last.address.checked_add(last.length as u64) == Some(span.address) =>
                {
                    last.length += span.length
                }
                _ => spans.push(span),
            }
            (within, left) = (0, left - span.length);
            left == 0
        };
        let whole = match &self.pages {
            Pages::Listed(pages) => pages
                .iter()
                .skip((first - (self.iova >> self.page_shift)) as usize)
                .any(|&page| add(page)),
            Pages::OnDemand(table) => (table.range(first..).zip(first..))
                .take_while(|((page, entry), wanted)| {
                    *page == wanted && (!write || *entry & MapPages::WRITABLE != 0)
                })
                .any(|((_, entry), _)| add(entry & !(size - 1))),
        };
        if whole { Ok(()) } else { Err(address + (length - left) as u64) }
    }
}

impl Model {
    /// The place in the table of the region that `key` names.
    pub(crate) fn key_index(self, key: Key) -> u32 {
        match self {
            Self::Efa => Key::INDEX.get(key.0),
            // With the bit of windows, so that a window's key names no region.
            Self::Roce => key.0 >> roce::key::INDEX.mask().trailing_zeros(),
        }
    }

    /// Generations start at 1, so that a key left at zero is at first no key.
    fn key(self, index: u32, generation: u32) -> Key {
        Key(match self {
            Self::Efa => Key::INDEX.put(index) | Key::GENERATION.put(generation % 15 + 1),
            Self::Roce => {
                roce::key::INDEX.put(index) | roce::key::VARIANT.put(generation % 255 + 1)
            }
        })
    }
}

impl Nic {
    fn check_access(&self, bits: u8) -> Result<(), Refusal> {
        if self.config.model == Model::Roce {
            return match bits & roce::access::FLUSH_PERSISTENT {
                0 => Ok(()),
                _ => Err(Refusal::Unsupported("persistent memory")),
            };
        }
        check_reserved(bits & !access::ALL == 0)?;
        if bits & access::REMOTE_READ != 0 && !self.config.has(caps::RDMA_READ) {
            return Err(Refusal::Unsupported("remote reads"));
        }
        if bits & access::REMOTE_WRITE != 0 && !self.config.has(caps::RDMA_WRITE) {
            return Err(Refusal::Unsupported("remote writes"));
        }
        Ok(())
    }

    /// Makes a region that takes `charge` pages of the budget, with what `fill` returns.
    fn add_mr(
        &mut self,
        pd: PdId,
        charge: u32,
        fill: impl FnOnce(&Self) -> Result<Option<Contents>, Refusal>,
    ) -> Result<MrCreated, Refusal> {
        self.state.pds.get(pd.0)?;
        let (index, generation) = self.state.mrs.vacancy()?;
        if self.state.mr_pages + u64::from(charge) > self.config.page_budget.into() {
            return Err(Refusal::Exhausted("room in the page budget"));
        }
        let contents = fill(self)?;
        let key = self.config.model.key(index, generation);
        self.serial += 1;
        self.state.mrs.insert(Mr {
            pd,
            key,
            fast: contents.is_none(),
            contents,
            charge,
            serial: self.serial,
        })?;
        self.state.pds.get_mut(pd.0)?.users += 1;
        self.state.mr_pages += u64::from(charge);
        // All memory is behind one interconnect, number 0.
        Ok(MrCreated { lkey: key, rkey: key, validity: 0b111, interconnects: [0; 3] })
    }

    pub(crate) fn reg_mr(&mut self, command: &RegMr, flags: u8) -> Result<MrCreated, Refusal> {
        check_reserved(command.reserved == 0 && command.reserved2 == 0)?;
        self.check_access(command.access)?;
        let (iova, length) = (command.iova.get(), command.length.get());
        let page_shift = command.page_shift.into();
        let contents =
            |pages| Some(Contents { access: command.access, iova, length, page_shift, pages });
        let on_demand = command.access & roce::access::ON_DEMAND != 0;
        if page_shift == 0 || on_demand {
            check("the length", length, length > 0 && iova.checked_add(length - 1).is_some())?;
            let pages = match on_demand {
                true => pages::check_shift(&self.config, page_shift)
                    .map(|()| Pages::OnDemand(BTreeMap::new()))?,
                false => Pages::Listed(Vec::new()),
            };
            return self.add_mr(command.pd, 0, |_| Ok(contents(pages)));
        }
        let count = pages::count(&self.config, iova, length, page_shift, self.config.max_mr_pages)?;
        let stated = command.page_count;
        check("the page count", stated, stated == 0 || stated as usize == count)?;
        self.add_mr(command.pd, count as u32, |nic| {
            let inline = command.pages.map(|page| page.get());
            let inline = (flags & Submission::BUFFER == 0).then_some(&inline[..]);
            let pages =
                pages::read(&nic.memory, inline, command.buffer(), flags, count, page_shift)?;
            Ok(contents(Pages::Listed(pages)))
        })
    }

    pub(crate) fn alloc_mr(
        &mut self,
        &AllocMr { pd, reserved, max_pages }: &AllocMr,
    ) -> Result<MrCreated, Refusal> {
        check_reserved(reserved == 0)?;
        check(
            "the number of pages",
            max_pages,
            (1..=self.config.max_mr_pages).contains(&max_pages),
        )?;
        self.add_mr(pd, max_pages, |_| Ok(None))
    }

    pub(crate) fn dereg_mr(&mut self, &DeregMr { lkey }: &DeregMr) -> Result<(), Refusal> {
        let index = self.config.model.key_index(lkey);
        let mr = self.state.mrs.get(index)?;
        // Fast registration changes a key's generation without the driver's control path.
        if mr.key != lkey && !mr.fast {
            return Err(Refusal::Missing("MR", lkey.0));
        }
        if self.config.busy_mr != 0 && self.has_receive_in(mr.pd, mr.key) {
            return Err(Refusal::Busy("MR"));
        }
        let mr = self.state.mrs.remove(index)?;
        self.state.mr_pages -= u64::from(mr.charge);
        self.state.pds.get_mut(mr.pd.0)?.users -= 1;
        Ok(())
    }

    pub(crate) fn modify_mr(
        &mut self,
        &ModifyMr { key, pd, access, reserved }: &ModifyMr,
    ) -> Result<(), Refusal> {
        check_reserved(reserved == 0 && access & roce::access::ON_DEMAND == 0)?;
        self.check_access(access)?;
        let (mr, domain) = (
            self.state.mrs.get_mut(self.config.model.key_index(key))?,
            self.state.pds.get_mut(pd.0)?,
        );
        let contents = mr
            .contents
            .as_mut()
            .filter(|_| mr.key == key && !mr.fast)
            .ok_or(Refusal::Missing("MR", key.0))?;
        contents.access = access | (contents.access & roce::access::ON_DEMAND);
        domain.users += 1;
        let before = std::mem::replace(&mut mr.pd, pd);
        self.state.pds.get_mut(before.0).map(|domain| domain.users -= 1)
    }

    fn mr_of(&self, pd: PdId, key: Key) -> Result<&Mr, KeyError> {
        let mr =
            self.state.mrs.get(self.config.model.key_index(key)).map_err(|_| KeyError::Unknown)?;
        if mr.pd == pd { Ok(mr) } else { Err(KeyError::ForeignPd) }
    }

    /// The region that `key` names, if it allows what is `needed`.
    pub(crate) fn region(
        &self,
        pd: PdId,
        key: Key,
        needed: u8,
    ) -> Result<(&Mr, &Contents), KeyError> {
        let mr = self.mr_of(pd, key)?;
        match &mr.contents {
            _ if mr.key != key => Err(KeyError::Stale(mr.key)),
            None => Err(KeyError::Empty),
            Some(contents) if contents.access & needed != needed => {
                Err(KeyError::lacks(needed & !contents.access))
            }
            Some(contents) => Ok((mr, contents)),
        }
    }

    /// Checks all of `sge` for the access `needed`, and appends the DMA ranges of `length` bytes of
    /// it from `offset`. An empty buffer needs no key.
    pub(crate) fn translate(
        &self,
        pd: PdId,
        sge: &Sge,
        needed: u8,
        (offset, length): (u32, u32),
        spans: &mut Vec<Span>,
    ) -> Result<(), KeyError> {
        if sge.length == 0 {
            return Ok(());
        }
        let ((_, contents), start) = (self.region(pd, sge.key, needed)?, sge.address.get());
        contents.check_range(start, sge.length.into())?;
        if length == 0 {
            return Ok(());
        }
        let write = needed
            & (access::LOCAL_WRITE | access::REMOTE_WRITE | roce::access::REMOTE_ATOMIC)
            != 0;
        contents.translate(start + u64::from(offset), length as usize, write, spans).map_err(
            |address| KeyError::Absent {
                key: sge.key,
                address,
                length: sge.length - (address - start) as u32,
                write,
            },
        )
    }

    pub(crate) fn fast_register(
        &mut self,
        pd: PdId,
        request: &Registration,
    ) -> Result<(), KeyError> {
        let mr = self.mr_of(pd, request.key)?;
        if !mr.fast {
            return Err(KeyError::NotFast);
        }
        let contents = self.read_registration(request, mr).map_err(KeyError::Pages)?;
        self.set_contents(request.key, Some(contents));
        Ok(())
    }

    fn read_registration(&self, request: &Registration, mr: &Mr) -> Result<Contents, Refusal> {
        let known = Registration::PAGE_SHIFT.mask() as u8 | Registration::DIRECT;
        check_reserved(
            request.reserved == 0
                && request.flags & !known == 0
                && request.access & roce::access::ON_DEMAND == 0
                && (self.config.model == Model::Roce || request.key.0 >> 24 == 0),
        )?;
        self.check_access(request.access)?;
        if mr.contents.is_some() {
            return Err(Refusal::Illegal("it has not been invalidated"));
        }
        let (iova, length) = (request.iova.get(), request.length.get());
        let page_shift = Registration::PAGE_SHIFT.get(request.flags);
        let direct = request.flags & Registration::DIRECT != 0;
        let count = pages::count(
            &self.config,
            iova,
            length,
            page_shift,
            if direct { mr.charge } else { 1 },
        )?;
        let pages = match direct {
            true => pages::read_direct(&self.memory, request.pages.get(), count)?,
            false => vec![request.pages.get()],
        };
        pages::check_aligned(&pages, page_shift)?;
        Ok(Contents {
            access: request.access,
            iova,
            length,
            page_shift,
            pages: Pages::Listed(pages),
        })
    }

    pub(crate) fn invalidate(&mut self, pd: PdId, key: Key) -> Result<(), KeyError> {
        match self.mr_of(pd, key)? {
            mr if !mr.fast => return Err(KeyError::NotFast),
            mr if mr.key != key => return Err(KeyError::Stale(mr.key)),
            _ => self.set_contents(key, None),
        }
        Ok(())
    }

    fn set_contents(&mut self, key: Key, contents: Option<Contents>) {
        if let Ok(mr) = self.state.mrs.get_mut(self.config.model.key_index(key)) {
            (mr.key, mr.contents) = (key, contents);
        }
    }
}
