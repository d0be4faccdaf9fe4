// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A NIC's table of MRs, and the check of every access through an lkey or an rkey. An MR's lkey and
//! rkey are the same number.
//!
//! An EFA and the RoCE device divide a key into fields differently, but on both, one field is the
//! MR's index in the table. The *page budget*, `--set page-budget`, limits the pages of all MRs
//! together.

mod on_demand;
mod registration;
mod translation;

use super::use_counts::UseCounts;
use crate::{
    config::{Config, Model},
    error::{AdminError, KeyError},
    memory::{DmaDirection, DmaRange},
    table::{SlotId, Table},
};
use ferry_abi::{
    admin::{DeregMr, Key, PdId, access},
    io::Sge,
    roce,
};
use translation::Translation;

/// The access flags that a local read needs. There are none, since every MR allows local reads.
pub(crate) const LOCAL_READ: u8 = 0;
/// The access flags under which the device writes to an MR.
const WRITE_ACCESS: u8 = access::LOCAL_WRITE | access::REMOTE_WRITE | roce::access::REMOTE_ATOMIC;
/// For each device, the highest value of the part of a key that changes when an index is reused.
/// EFA calls that part the generation, and the RoCE device the variant.
const MAX_EFA_KEY_GENERATION: u32 = 15;
const MAX_ROCE_KEY_VARIANT: u32 = 255;

/// Identifies one MR among all that a NIC has had. A key does not, since keys are reused.
pub(crate) type MrId = SlotId;

pub(crate) struct Mr {
    pub(crate) pd: PdId,
    pub(crate) key: Key,
    id: MrId,
    /// `None` while a fast-registration MR is invalid.
    translation: Option<Translation>,
    /// How many pages the MR takes of the page budget.
    charged_pages: u32,
    /// Whether WRs register and invalidate the MR, as for one from `ib_alloc_mr()`.
    is_fast_reg: bool,
    /// The number of MWs that are bound to the MR.
    pub(crate) bound_mws: u32,
}

/// The MR that a key has given access to.
pub(crate) struct MrAccess {
    pub(crate) id: MrId,
    /// All access flags of the MR.
    pub(crate) access: u8,
}

/// A NIC's MRs.
pub(crate) struct MrTable {
    config: Config,
    table: Table<Mr>,
    /// The sum of the MRs' charged pages.
    total_pages: u64,
}

impl MrTable {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            config: config.clone(),
            table: Table::new("MR", config.max_mr),
            total_pages: 0,
        }
    }

    /// Returns the index in the table that `key` refers to.
    fn index_of(&self, key: Key) -> u32 {
        match self.config.model {
            Model::Efa => Key::INDEX.get(key.0),
            // The bit that marks an MW's key stays in the index, so that such a key finds no MR.
            Model::Roce => key.0 >> roce::key::INDEX.mask().trailing_zeros(),
        }
    }

    /// Returns the key of a new MR. It is never 0, so a key that a program has left unset is
    /// invalid.
    fn key_of(&self, MrId { index, generation }: MrId) -> Key {
        Key(match self.config.model {
            Model::Efa => {
                Key::INDEX.put(index) | Key::GENERATION.put(generation % MAX_EFA_KEY_GENERATION + 1)
            }
            Model::Roce => {
                roce::key::INDEX.put(index)
                    | roce::key::VARIANT.put(generation % MAX_ROCE_KEY_VARIANT + 1)
            }
        })
    }

    /// Destroys an MR, unless `is_busy` returns true for it.
    pub(super) fn deregister(
        &mut self,
        &DeregMr { lkey }: &DeregMr,
        pds: &mut UseCounts,
        is_busy: impl FnOnce(&Mr) -> bool,
    ) -> Result<(), AdminError> {
        let index = self.index_of(lkey);
        let mr = self.table.get(index)?;
        // A WR can change the key of a fast-registration MR without the driver's knowledge, so for
        // such an MR only the index has to match.
        if mr.key != lkey && !mr.is_fast_reg {
            return Err(AdminError::NotFound("MR", lkey.0));
        }
        if is_busy(mr) {
            return Err(AdminError::Busy("MR"));
        }
        let mr = self.table.remove(index)?;
        self.total_pages -= u64::from(mr.charged_pages);
        pds.add_users(mr.pd.0, -1)
    }

    /// Returns the MR of `pd` that has the index of `key`, even if the rest of its key differs.
    fn find_by_index(&self, pd: PdId, key: Key) -> Result<&Mr, KeyError> {
        let Ok(mr) = self.table.get(self.index_of(key)) else {
            return Err(KeyError::Unknown);
        };
        if mr.pd != pd {
            return Err(KeyError::WrongPd);
        }
        Ok(mr)
    }

    /// Returns the valid MR of `pd` that has exactly `key`, and all the access flags `required`.
    fn find_valid(
        &self,
        pd: PdId,
        key: Key,
        required: u8,
    ) -> Result<(MrId, &Translation), KeyError> {
        let mr = self.find_by_index(pd, key)?;
        if mr.key != key {
            return Err(KeyError::Stale(mr.key));
        }
        let translation = mr.translation.as_ref().ok_or(KeyError::NotRegistered)?;
        let missing = required & !translation.access;
        if missing != 0 {
            return Err(KeyError::missing_access(missing));
        }
        Ok((mr.id, translation))
    }

    /// Checks that `key` is that of a valid MR of `pd`, with the access flags `required`.
    pub(crate) fn check_key(&self, pd: PdId, key: Key, required: u8) -> Result<MrAccess, KeyError> {
        let (id, translation) = self.find_valid(pd, key, required)?;
        Ok(MrAccess {
            id,
            access: translation.access,
        })
    }

    /// Makes the checks of [`Self::check_key`], and checks that the MR has the `length` bytes at
    /// `address`.
    pub(crate) fn check_range(
        &self,
        pd: PdId,
        key: Key,
        required: u8,
        address: u64,
        length: u64,
    ) -> Result<MrId, KeyError> {
        let (id, translation) = self.find_valid(pd, key, required)?;
        translation.check_range(address, length)?;
        Ok(id)
    }

    /// Checks the whole of `sge` for the access flags `required`. Then appends to `dma_ranges` the
    /// memory of `length` bytes of the SGE, from `offset`. An SGE of 0 bytes needs no valid key.
    pub(crate) fn translate(
        &self,
        pd: PdId,
        sge: &Sge,
        required: u8,
        offset: u32,
        length: u32,
        dma_ranges: &mut Vec<DmaRange>,
    ) -> Result<(), KeyError> {
        if sge.length == 0 {
            return Ok(());
        }
        let (_, translation) = self.find_valid(pd, sge.key, required)?;
        let start = sge.addr.get();
        translation.check_range(start, sge.length.into())?;
        if length == 0 {
            return Ok(());
        }
        let direction = if required & WRITE_ACCESS != 0 {
            DmaDirection::Write
        } else {
            DmaDirection::Read
        };
        translation
            .translate(
                start + u64::from(offset),
                length as usize,
                direction,
                dma_ranges,
            )
            .map_err(|address| KeyError::PageNotPresent {
                key: sge.key,
                address,
                length: sge.length - (address - start) as u32,
                direction,
            })
    }

    /// Adds `change`, which is 1 or -1, to the number of MWs that are bound to an MR. Does nothing
    /// if the MR has been deregistered.
    pub(crate) fn add_bound_mws(&mut self, id: MrId, change: i32) {
        if let Ok(mr) = self.table.get_mut(id.index) {
            if mr.id == id {
                mr.bound_mws = mr.bound_mws.wrapping_add_signed(change);
            }
        }
    }

    pub(super) fn len(&self) -> usize {
        self.table.len()
    }

    pub(super) fn total_pages(&self) -> u64 {
        self.total_pages
    }

    pub(crate) fn describe(&self) -> impl Iterator<Item = String> {
        self.table.iter().map(|(_, mr)| mr.describe())
    }
}

impl Mr {
    fn describe(&self) -> String {
        let summary = format!(
            "mr {:?} pd={:?} pages={}",
            self.key, self.pd, self.charged_pages
        );
        let Some(Translation {
            iova,
            length,
            page_shift,
            access,
            ..
        }) = &self.translation
        else {
            return summary;
        };
        format!(
            "{summary} iova={iova:#x} length={length} page_shift={page_shift} access={access:#x}"
        )
    }
}
