// SPDX-License-Identifier: GPL-2.0

//! Memory regions: their registration, and the checks of every access through a key.

use super::{Nic, pages};
use crate::{
    error::{KeyError, Refusal, check, check_reserved},
    memory::Span,
};
use ferry_abi::{
    admin::{AllocMr, DeregMr, Key, MrCreated, PdId, RegMr, Submission, access, caps},
    io::{Registration, Sge},
    page_list::{ADDRESS_SIZE, INLINE_PAGES},
};

pub(super) struct Mr {
    pub(super) pd: PdId,
    pub(super) key: Key,
    /// `None` while a fast-registration region is invalid.
    pub(super) contents: Option<Contents>,
    /// What it takes of the page budget.
    pub(super) charge: u32,
    pub(super) fast: bool,
}

pub(super) struct Contents {
    pub(super) access: u8,
    pub(super) iova: u64,
    pub(super) length: u64,
    /// 0 if the region's addresses are DMA addresses.
    pub(super) page_shift: u32,
    pages: Vec<u64>,
}

impl Contents {
    /// Appends the DMA ranges of a range that lies in the region, merging those that touch.
    fn translate(&self, address: u64, mut length: usize, spans: &mut Vec<Span>) {
        if self.page_shift == 0 {
            return spans.push(Span { address, length });
        }
        let size = 1 << self.page_shift;
        let mut within = (address % size) as usize;
        let first = (address >> self.page_shift) - (self.iova >> self.page_shift);
        for &page in self.pages.iter().skip(first as usize) {
            let span =
                Span { address: page + within as u64, length: length.min(size as usize - within) };
            match spans.last_mut() {
                Some(last)
                    if last.address.checked_add(last.length as u64) == Some(span.address) =>
                {
                    last.length += span.length;
                }
                _ => spans.push(span),
            }
            (within, length) = (0, length - span.length);
            if length == 0 {
                break;
            }
        }
    }
}

impl Nic {
    fn check_access(&self, bits: u8) -> Result<(), Refusal> {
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
        // Generations start at 1, so that a key left at zero is at first no key.
        let key = Key(Key::INDEX.put(index) | Key::GENERATION.put(generation % 15 + 1));
        self.state.mrs.insert(Mr { pd, key, fast: contents.is_none(), contents, charge })?;
        self.state.pds.get_mut(pd.0)?.users += 1;
        self.state.mr_pages += u64::from(charge);
        // All memory is behind one interconnect, number 0.
        Ok(MrCreated { lkey: key, rkey: key, validity: 0b111, interconnects: [0; 3] })
    }

    pub(super) fn reg_mr(&mut self, command: &RegMr, flags: u8) -> Result<MrCreated, Refusal> {
        check_reserved(command.reserved == 0 && command.reserved2 == 0)?;
        self.check_access(command.access)?;
        let (iova, length) = (command.iova.get(), command.length.get());
        let page_shift = command.page_shift.into();
        let contents =
            |pages| Some(Contents { access: command.access, iova, length, page_shift, pages });
        if page_shift == 0 {
            check("the length", length, length > 0 && iova.checked_add(length - 1).is_some())?;
            return self.add_mr(command.pd, 0, |_| Ok(contents(Vec::new())));
        }

        let count = pages::count(iova, length, page_shift, self.config.max_mr_pages)?;
        let stated = command.page_count;
        check("the page count", stated, stated == 0 || stated as usize == count)?;
        self.add_mr(command.pd, count as u32, |nic| {
            let buffer = command.buffer();
            let pages = if flags & Submission::BUFFER == 0 {
                check("an inline list's length", count as u64, count <= INLINE_PAGES)?;
                command.pages[..count].iter().map(|page| page.get()).collect()
            } else if flags & Submission::INDIRECT == 0 {
                check(
                    "the list's length",
                    buffer.length,
                    buffer.length as usize == count * ADDRESS_SIZE,
                )?;
                pages::read_direct(&nic.memory, buffer.address.get(), count)?
            } else {
                pages::read_indirect(&nic.memory, buffer, count)?
            };
            pages::check_aligned(&pages, page_shift)?;
            Ok(contents(pages))
        })
    }

    pub(super) fn alloc_mr(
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

    pub(super) fn dereg_mr(&mut self, &DeregMr { lkey }: &DeregMr) -> Result<(), Refusal> {
        let index = Key::INDEX.get(lkey.0);
        let mr = self.state.mrs.get(index)?;
        // Fast registration changes a key's generation without the driver's control path.
        if mr.key != lkey && !mr.fast {
            return Err(Refusal::Missing("MR", lkey.0));
        }
        let mr = self.state.mrs.remove(index)?;
        self.state.mr_pages -= u64::from(mr.charge);
        self.state.pds.get_mut(mr.pd.0)?.users -= 1;
        Ok(())
    }

    fn mr_of(&self, pd: PdId, key: Key) -> Result<&Mr, KeyError> {
        let mr = self.state.mrs.get(Key::INDEX.get(key.0)).map_err(|_| KeyError::Unknown)?;
        if mr.pd == pd { Ok(mr) } else { Err(KeyError::ForeignPd) }
    }

    /// Checks all of `sge` for the access `needed`, and appends the DMA ranges of `length` bytes of
    /// it from `offset`. An empty buffer needs no key.
    pub(super) fn translate(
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
        let mr = self.mr_of(pd, sge.key)?;
        if mr.key != sge.key {
            return Err(KeyError::Stale(mr.key));
        }
        let contents = mr.contents.as_ref().ok_or(KeyError::Empty)?;
        if contents.access & needed != needed {
            return Err(KeyError::Access(match needed {
                access::LOCAL_WRITE => "local writes",
                access::REMOTE_WRITE => "remote writes",
                _ => "remote reads",
            }));
        }
        let (start, size, address) = (contents.iova, contents.length, sge.address.get());
        let end = address.checked_sub(start).and_then(|skip| skip.checked_add(sge.length.into()));
        if end.is_none_or(|end| end > size) {
            return Err(KeyError::Range { start, size, address, length: sge.length.into() });
        }
        if length > 0 {
            contents.translate(address + u64::from(offset), length as usize, spans);
        }
        Ok(())
    }

    pub(super) fn fast_register(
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
            request.reserved == 0 && request.flags & !known == 0 && request.key.0 >> 24 == 0,
        )?;
        self.check_access(request.access)?;
        if mr.contents.is_some() {
            return Err(Refusal::Illegal("it has not been invalidated"));
        }
        let (iova, length) = (request.iova.get(), request.length.get());
        let page_shift = Registration::PAGE_SHIFT.get(request.flags);
        let direct = request.flags & Registration::DIRECT != 0;
        let count = pages::count(iova, length, page_shift, if direct { mr.charge } else { 1 })?;
        let pages = match direct {
            true => pages::read_direct(&self.memory, request.pages.get(), count)?,
            false => vec![request.pages.get()],
        };
        pages::check_aligned(&pages, page_shift)?;
        Ok(Contents { access: request.access, iova, length, page_shift, pages })
    }

    pub(super) fn invalidate(&mut self, pd: PdId, key: Key) -> Result<(), KeyError> {
        match self.mr_of(pd, key)? {
            mr if !mr.fast => return Err(KeyError::NotFast),
            mr if mr.key != key => return Err(KeyError::Stale(mr.key)),
            _ => self.set_contents(key, None),
        }
        Ok(())
    }

    fn set_contents(&mut self, key: Key, contents: Option<Contents>) {
        if let Ok(mr) = self.state.mrs.get_mut(Key::INDEX.get(key.0)) {
            (mr.key, mr.contents) = (key, contents);
        }
    }
}
