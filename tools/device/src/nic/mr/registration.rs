// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The commands and requests that give a region its pages and its permissions.

use super::{
    Mr, Mrs, RegionId,
    contents::{Contents, Pages},
};
use crate::{
    config::Model,
    error::{KeyError, Refusal, check, check_reserved},
    memory::GuestMemory,
    nic::{UseCounts, pages},
};
use ferry_abi::{
    admin::{AllocMr, AqEntry, Key, PdId, RegMr, RegMrResp, access, caps},
    io::FastMrRegReq,
    page_list::ADDRESS_SIZE,
    roce::{
        access::{FLUSH_PERSISTENT, ON_DEMAND},
        admin::{MapPages, ModifyMr, UnmapPages},
    },
};
use std::collections::BTreeMap;

impl Mrs {
    fn check_access(&self, bits: u8) -> Result<(), Refusal> {
        let lacks = |bit, cap| bits & bit != 0 && !self.config.has(cap);
        match self.config.model {
            Model::Roce if bits & FLUSH_PERSISTENT != 0 => {
                Err(Refusal::Unsupported("persistent memory"))
            }
            Model::Efa if bits & !access::ALL != 0 => Err(Refusal::Reserved),
            _ if lacks(access::REMOTE_READ, caps::RDMA_READ) => {
                Err(Refusal::Unsupported("remote reads"))
            }
            _ if lacks(access::REMOTE_WRITE, caps::RDMA_WRITE) => {
                Err(Refusal::Unsupported("remote writes"))
            }
            _ => Ok(()),
        }
    }

    /// Makes a region that takes `charge` pages of the budget, with what `fill` returns.
    fn add(
        &mut self,
        (pd, pds): (PdId, &mut UseCounts),
        charge: u32,
        fill: impl FnOnce() -> Result<Option<Contents>, Refusal>,
    ) -> Result<RegMrResp, Refusal> {
        pds.check(pd.0)?;
        let (index, generation) = self.table.vacancy()?;
        if self.pages + u64::from(charge) > self.config.page_budget.into() {
            return Err(Refusal::Exhausted("room in the page budget"));
        }
        let (id, contents) = (RegionId { index, generation }, fill()?);
        let (key, fast) = (self.key_of(id), contents.is_none());
        self.table.insert(Mr {
            pd,
            key,
            contents,
            charge,
            fast,
            id,
            windows: 0,
        })?;
        self.pages += u64::from(charge);
        pds.count(pd.0, 1)?;
        // All memory is behind one interconnect, number 0.
        Ok(RegMrResp {
            lkey: key,
            rkey: key,
            validity: 0b111,
            ic_ids: [0; 3],
        })
    }

    pub(in crate::nic) fn register(
        &mut self,
        command: &RegMr,
        flags: u8,
        pds: &mut UseCounts,
        memory: &GuestMemory,
    ) -> Result<RegMrResp, Refusal> {
        check_reserved(command.reserved == 0 && command.reserved2 == 0)?;
        self.check_access(command.permissions)?;
        let (iova, length) = (command.iova.get(), command.mr_length.get());
        let page_shift = command.phys_page_size_shift.into();
        let contents = |pages| {
            Some(Contents {
                access: command.permissions,
                iova,
                length,
                page_shift,
                pages,
            })
        };
        let on_demand = command.permissions & ON_DEMAND != 0;
        let is_empty = length == 0 && self.config.model == Model::Roce;
        if page_shift == 0 || on_demand || is_empty {
            let fits = length
                .checked_sub(1)
                .and_then(|last| iova.checked_add(last))
                .is_some();
            check("the length", length, fits || is_empty)?;
            let pages = match on_demand {
                true => pages::check_shift(&self.config, page_shift)
                    .map(|()| Pages::OnDemand(BTreeMap::new()))?,
                false => Pages::Listed(Vec::new()),
            };
            return self.add((command.pd, pds), 0, || Ok(contents(pages)));
        }
        let count = pages::count(
            &self.config,
            iova,
            length,
            page_shift,
            self.config.max_mr_pages,
        )?;
        let stated = command.page_num;
        check(
            "the page count",
            stated,
            stated == 0 || stated as usize == count,
        )?;
        self.add((command.pd, pds), count as u32, || {
            let inline = command.pbl.map(|page| page.get());
            let inline = (flags & AqEntry::CTRL_DATA == 0).then_some(&inline[..]);
            let pages = pages::read(
                memory,
                inline,
                command.control_buffer(),
                flags,
                count,
                page_shift,
            )?;
            Ok(contents(Pages::Listed(pages)))
        })
    }

    pub(in crate::nic) fn alloc(
        &mut self,
        &AllocMr {
            pd,
            reserved,
            max_pages,
        }: &AllocMr,
        pds: &mut UseCounts,
    ) -> Result<RegMrResp, Refusal> {
        check_reserved(reserved == 0)?;
        let fits = (1..=self.config.max_mr_pages).contains(&max_pages);
        check("the number of pages", max_pages, fits)?;
        self.add((pd, pds), max_pages, || Ok(None))
    }

    pub(crate) fn modify(
        &mut self,
        &ModifyMr {
            lkey: key,
            pd,
            access,
            reserved,
        }: &ModifyMr,
        pds: &mut UseCounts,
        is_busy: impl FnOnce(&Mr) -> bool,
    ) -> Result<(), Refusal> {
        check_reserved(reserved == 0 && access & ON_DEMAND == 0)?;
        self.check_access(access)?;
        let mr = self.table.get_mut(self.index_of(key))?;
        let busy = is_busy(mr);
        let contents = mr.contents.as_mut().filter(|_| mr.key == key && !mr.fast);
        let contents = contents.ok_or(Refusal::Missing("MR", key.0))?;
        if busy {
            return Err(Refusal::Busy("MR"));
        }
        pds.count(pd.0, 1)?;
        contents.access = access | (contents.access & ON_DEMAND);
        pds.count(std::mem::replace(&mut mr.pd, pd).0, -1)
    }

    pub(crate) fn fast_register(
        &mut self,
        pd: PdId,
        request: &FastMrRegReq,
        memory: &GuestMemory,
    ) -> Result<(), KeyError> {
        let mr = Some(self.find(pd, request.lkey)?)
            .filter(|mr| mr.fast)
            .ok_or(KeyError::NotFast)?;
        let contents = self
            .read_registration(request, mr, memory)
            .map_err(KeyError::Pages)?;
        self.set_contents(request.lkey, Some(contents));
        Ok(())
    }

    fn read_registration(
        &self,
        request: &FastMrRegReq,
        mr: &Mr,
        memory: &GuestMemory,
    ) -> Result<Contents, Refusal> {
        let known = FastMrRegReq::PHYS_PAGE_SIZE_SHIFT.mask() as u8 | FastMrRegReq::DIRECT_PBL;
        check_reserved(
            request.reserved == 0
                && request.flags & !known == 0
                && request.permissions & ON_DEMAND == 0
                && (self.config.model == Model::Roce || request.lkey.0 >> 24 == 0),
        )?;
        self.check_access(request.permissions)?;
        if mr.contents.is_some() {
            return Err(Refusal::Illegal("it has not been invalidated"));
        }
        let (iova, length) = (request.iova.get(), request.mr_length.get());
        let page_shift = FastMrRegReq::PHYS_PAGE_SIZE_SHIFT.get(request.flags);
        let direct = request.flags & FastMrRegReq::DIRECT_PBL != 0;
        let most = if direct { mr.charge } else { 1 };
        let count = pages::count(&self.config, iova, length, page_shift, most)?;
        let pages = match direct {
            true => pages::read_direct(memory, request.pbl.get(), count)?,
            false => vec![request.pbl.get()],
        };
        pages::check_aligned(&pages, page_shift)?;
        let (access, pages) = (request.permissions, Pages::Listed(pages));
        Ok(Contents {
            access,
            iova,
            length,
            page_shift,
            pages,
        })
    }

    pub(crate) fn invalidate(
        &mut self,
        pd: PdId,
        key: Key,
        memory: &GuestMemory,
    ) -> Result<(), KeyError> {
        match self.find(pd, key)? {
            mr if !mr.fast => return Err(KeyError::NotFast),
            mr if mr.key != key => return Err(KeyError::Stale(mr.key)),
            _ => self.set_contents(key, None),
        }
        memory.revoke_leases();
        Ok(())
    }

    fn set_contents(&mut self, key: Key, contents: Option<Contents>) {
        if let Ok(mr) = self.table.get_mut(self.index_of(key)) {
            (mr.key, mr.contents) = (key, contents);
        }
    }

    /// Changes an on-demand region's table, which is given with its page shift.
    fn change_table(
        &mut self,
        key: Key,
        change: impl FnOnce(&mut BTreeMap<u64, u64>, u32) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let mr = self.table.get_mut(self.index_of(key))?;
        let contents = mr
            .contents
            .as_mut()
            .filter(|_| mr.key == key)
            .ok_or(Refusal::Missing("MR", key.0))?;
        let Pages::OnDemand(table) = &mut contents.pages else {
            return Err(Refusal::Illegal("the region is not on demand"));
        };
        change(table, contents.page_shift)?;
        self.pages = self.pages - u64::from(mr.charge) + table.len() as u64;
        mr.charge = table.len() as u32;
        Ok(())
    }

    pub(crate) fn map_pages(
        &mut self,
        &MapPages {
            list,
            lkey: key,
            iova: address,
        }: &MapPages,
        memory: &GuestMemory,
    ) -> Result<(), Refusal> {
        let count = list.length as usize / ADDRESS_SIZE;
        let is_valid = count * ADDRESS_SIZE == list.length as usize && count <= MapPages::MAX_PAGES;
        check("the list's length", list.length, is_valid)?;
        let entries = pages::read_direct(memory, list.address.get(), count)?;
        let room = u64::from(self.config.page_budget).saturating_sub(self.pages);
        self.change_table(key, |table, shift| {
            let stray = ((1 << shift) - 1) & !(MapPages::PRESENT | MapPages::WRITABLE);
            entries
                .iter()
                .try_for_each(|&entry| check("a page's entry", entry, entry & stray == 0))?;
            let present = (address.get() >> shift..)
                .zip(entries)
                .filter(|(_, entry)| entry & MapPages::PRESENT != 0);
            if present
                .clone()
                .filter(|(page, _)| !table.contains_key(page))
                .count() as u64
                > room
            {
                return Err(Refusal::Exhausted("room in the page budget"));
            }
            table.extend(present);
            Ok(())
        })
    }

    pub(crate) fn unmap_pages(&mut self, command: &UnmapPages) -> Result<(), Refusal> {
        let (address, length) = (command.iova.get(), command.length.get());
        check("the length", length, length > 0)?;
        self.change_table(command.lkey, |table, shift| {
            let pages = address >> shift..=address.saturating_add(length - 1) >> shift;
            while let Some((&page, _)) = table.range(pages.clone()).next() {
                table.remove(&page);
            }
            Ok(())
        })
    }
}
