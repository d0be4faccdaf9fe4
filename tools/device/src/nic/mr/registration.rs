// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The admin commands that create and modify MRs, and the WRs that register and invalidate
//! fast-registration MRs.
//!
//! The *page budget*, `--set page-budget`, limits the pages of all MRs together.

use super::{
    Mr, MrTable,
    translation::{OnDemandPages, PageTable, Translation},
};
use crate::{
    config::Model,
    error::{AdminError, KeyError, check_reserved, check_value},
    memory::GuestMemory,
    nic::{pages, use_counts::UseCounts},
};
use ferry_abi::{
    admin::{AllocMr, AqEntry, Key, PdId, RegMr, RegMrResp, access, caps},
    io::{self, FastMrRegReq},
    roce::{
        access::{FLUSH_PERSISTENT, ON_DEMAND},
        admin::ModifyMr,
    },
};

/// Marks all three interconnect IDs in a reply as valid. They name the interconnect by which the
/// device reaches the MR for receives, for RDMA reads and for RDMA writes.
const ALL_IC_IDS_VALID: u8 = 0b111;

impl MrTable {
    /// Checks that the device supports the access flags `flags`.
    fn check_access_flags(&self, flags: u8) -> Result<(), AdminError> {
        let config = &self.config;
        if config.model == Model::Roce && flags & FLUSH_PERSISTENT != 0 {
            return Err(AdminError::Unsupported("persistent memory"));
        }
        if config.model == Model::Efa {
            check_reserved(flags & !access::ALL == 0)?;
        }
        if flags & access::REMOTE_READ != 0 && !config.has_cap(caps::RDMA_READ) {
            return Err(AdminError::Unsupported("remote reads"));
        }
        if flags & access::REMOTE_WRITE != 0 && !config.has_cap(caps::RDMA_WRITE) {
            return Err(AdminError::Unsupported("remote writes"));
        }
        Ok(())
    }

    /// Creates an MR that takes `charged_pages` of the page budget.
    ///
    /// `translate` is called only once the MR is known to fit, since it may read a long page list.
    /// It returns `None` for a fast-registration MR.
    fn create(
        &mut self,
        pd: PdId,
        pds: &mut UseCounts,
        charged_pages: u32,
        translate: impl FnOnce() -> Result<Option<Translation>, AdminError>,
    ) -> Result<RegMrResp, AdminError> {
        pds.check_exists(pd.0)?;
        let id = self.table.next_slot()?;
        if self.total_pages + u64::from(charged_pages) > self.config.page_budget.into() {
            return Err(AdminError::Exhausted("room in the page budget"));
        }
        let translation = translate()?;
        let key = self.key_of(id);
        self.table.insert(Mr {
            pd,
            key,
            id,
            is_fast_reg: translation.is_none(),
            translation,
            charged_pages,
            bound_mws: 0,
        })?;
        self.total_pages += u64::from(charged_pages);
        pds.add_users(pd.0, 1)?;
        Ok(RegMrResp {
            lkey: key,
            rkey: key,
            validity: ALL_IC_IDS_VALID,
            // All memory is behind one interconnect, number 0.
            ic_ids: [0; 3],
        })
    }

    /// Executes `RegMr`. `flags` are those of the command's header.
    pub(in crate::nic) fn register(
        &mut self,
        command: &RegMr,
        flags: u8,
        pds: &mut UseCounts,
        memory: &GuestMemory,
    ) -> Result<RegMrResp, AdminError> {
        check_reserved(command.reserved == 0 && command.reserved2 == 0)?;
        self.check_access_flags(command.permissions)?;
        let iova = command.iova.get();
        let length = command.mr_length.get();
        let page_shift = command.phys_page_size_shift.into();
        let mut translation = Translation {
            access: command.permissions,
            iova,
            length,
            page_shift,
            pages: PageTable::Pinned(Vec::new()),
        };

        // A DMA MR, an on-demand MR and an empty MR come without a page list. A page shift of 0
        // marks a DMA MR, whose addresses are DMA addresses.
        let is_dma_mr = page_shift == 0;
        let is_on_demand = command.permissions & ON_DEMAND != 0;
        let is_empty = length == 0 && self.config.model == Model::Roce;
        if is_dma_mr || is_on_demand || is_empty {
            let has_last_byte = length > 0 && iova.checked_add(length - 1).is_some();
            check_value("the length", length, has_last_byte || is_empty)?;
            if is_on_demand {
                pages::check_shift(&self.config, page_shift)?;
                translation.pages = PageTable::OnDemand(OnDemandPages::new());
            }
            // Such an MR starts with 0 pages of the page budget.
            return self.create(command.pd, pds, 0, || Ok(Some(translation)));
        }

        let count = pages::count(
            &self.config,
            iova,
            length,
            page_shift,
            self.config.max_mr_pages,
        )?;
        // A driver may leave the number of pages at 0, for the device to work out.
        let page_num = command.page_num;
        check_value(
            "the page count",
            page_num,
            page_num == 0 || page_num as usize == count,
        )?;
        self.create(command.pd, pds, count as u32, || {
            // `pbl` is the page list, if the list is inline in the command. `CTRL_DATA` says that
            // the list is in a separate buffer instead.
            let pbl = command.pbl.map(|page| page.get());
            let is_inline = flags & AqEntry::CTRL_DATA == 0;
            let inline = is_inline.then_some(pbl.as_slice());
            let pages = pages::read(
                memory,
                inline,
                command.control_buffer(),
                flags,
                count,
                page_shift,
            )?;
            translation.pages = PageTable::Pinned(pages);
            Ok(Some(translation))
        })
    }

    /// Executes `AllocMr`, which creates a fast-registration MR in the invalid state.
    pub(in crate::nic) fn alloc(
        &mut self,
        command: &AllocMr,
        pds: &mut UseCounts,
    ) -> Result<RegMrResp, AdminError> {
        check_reserved(command.reserved == 0)?;
        let fits = (1..=self.config.max_mr_pages).contains(&command.max_pages);
        check_value("the number of pages", command.max_pages, fits)?;
        self.create(command.pd, pds, command.max_pages, || Ok(None))
    }

    /// Changes an MR's PD and access flags, unless `is_busy` returns true for the MR.
    pub(crate) fn modify(
        &mut self,
        command: &ModifyMr,
        pds: &mut UseCounts,
        is_busy: impl FnOnce(&Mr) -> bool,
    ) -> Result<(), AdminError> {
        let ModifyMr {
            lkey,
            pd,
            access,
            reserved,
        } = *command;
        check_reserved(reserved == 0 && access & ON_DEMAND == 0)?;
        self.check_access_flags(access)?;
        let mr = self.table.get_mut(self.index_of(lkey))?;
        let is_busy = is_busy(mr);
        let translation = match &mut mr.translation {
            Some(translation) if mr.key == lkey && !mr.is_fast_reg => translation,
            _ => return Err(AdminError::NotFound("MR", lkey.0)),
        };
        if is_busy {
            return Err(AdminError::Busy("MR"));
        }
        pds.add_users(pd.0, 1)?;
        translation.access = access | (translation.access & ON_DEMAND);
        let old_pd = mr.pd;
        mr.pd = pd;
        pds.add_users(old_pd.0, -1)
    }

    /// Executes a fast-registration WR of a QP in `pd`. The MR gets the key that the WR gives.
    pub(crate) fn fast_register(
        &mut self,
        pd: PdId,
        wr: &FastMrRegReq,
        memory: &GuestMemory,
    ) -> Result<(), KeyError> {
        let mr = self.find_by_index(pd, wr.lkey)?;
        if !mr.is_fast_reg {
            return Err(KeyError::NotFastReg);
        }
        let translation = self
            .read_fast_reg_wr(wr, mr, memory)
            .map_err(KeyError::BadRegistration)?;
        self.set_translation(wr.lkey, Some(translation));
        Ok(())
    }

    /// Checks a fast-registration WR for `mr`, and reads its page list.
    fn read_fast_reg_wr(
        &self,
        wr: &FastMrRegReq,
        mr: &Mr,
        memory: &GuestMemory,
    ) -> Result<Translation, AdminError> {
        let known_flags =
            FastMrRegReq::PHYS_PAGE_SIZE_SHIFT.mask() as u8 | FastMrRegReq::DIRECT_PBL;
        check_reserved(
            wr.reserved == 0 && wr.flags & !known_flags == 0 && wr.permissions & ON_DEMAND == 0,
        )?;
        if self.config.model == Model::Efa {
            check_reserved(wr.lkey.0 & !io::LKEY.mask() == 0)?;
        }
        self.check_access_flags(wr.permissions)?;
        if mr.translation.is_some() {
            return Err(AdminError::Illegal("it has not been invalidated"));
        }

        let iova = wr.iova.get();
        let length = wr.mr_length.get();
        let page_shift = FastMrRegReq::PHYS_PAGE_SIZE_SHIFT.get(wr.flags);
        // The field `pbl` has the address of a page list, or else the address of the only page.
        let has_list = wr.flags & FastMrRegReq::DIRECT_PBL != 0;
        let max_pages = if has_list { mr.charged_pages } else { 1 };
        let count = pages::count(&self.config, iova, length, page_shift, max_pages)?;
        let pages = if has_list {
            pages::read_direct(memory, wr.pbl.get(), count)?
        } else {
            vec![wr.pbl.get()]
        };
        pages::check_aligned(&pages, page_shift)?;
        Ok(Translation {
            access: wr.permissions,
            iova,
            length,
            page_shift,
            pages: PageTable::Pinned(pages),
        })
    }

    /// Invalidates a fast-registration MR of `pd`, and waits for the copies that may be using it.
    pub(crate) fn invalidate(
        &mut self,
        pd: PdId,
        key: Key,
        memory: &GuestMemory,
    ) -> Result<(), KeyError> {
        let mr = self.find_by_index(pd, key)?;
        if !mr.is_fast_reg {
            return Err(KeyError::NotFastReg);
        }
        if mr.key != key {
            return Err(KeyError::Stale(mr.key));
        }
        self.set_translation(key, None);
        memory.revoke_grants();
        Ok(())
    }

    fn set_translation(&mut self, key: Key, translation: Option<Translation>) {
        if let Ok(mr) = self.table.get_mut(self.index_of(key)) {
            mr.key = key;
            mr.translation = translation;
        }
    }
}
