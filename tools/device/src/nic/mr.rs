// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Memory regions: their registration, and the checks of every access through a key.

mod contents;
mod registration;

use super::UseCounts;
use crate::{
    config::{Config, Model},
    error::{KeyError, Refusal},
    memory::Span,
    table::Table,
};
use contents::Contents;
use ferry_abi::{
    admin::{DeregMr, Key, PdId, access},
    io::Sge,
    roce,
};

pub(crate) struct Mr {
    pub(crate) pd: PdId,
    pub(crate) key: Key,
    /// `None` while a fast-registration region is invalid.
    contents: Option<Contents>,
    /// What it takes of the page budget.
    charge: u32,
    fast: bool,
    id: RegionId,
    /// How many windows are bound to it.
    pub(crate) windows: u32,
}

/// Tells a region from all others of its NIC, which a key does not: it comes round again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct RegionId {
    index: u32,
    generation: u32,
}

pub(crate) struct Mrs {
    config: Config,
    table: Table<Mr>,
    /// What all take of the page budget.
    pages: u64,
}

impl Mrs {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            config: config.clone(),
            table: Table::new("MR", config.max_mr),
            pages: 0,
        }
    }

    /// The place in the table of the region that `key` names.
    fn index_of(&self, key: Key) -> u32 {
        match self.config.model {
            Model::Efa => Key::INDEX.get(key.0),
            // With the bit of windows, so that a window's key names no region.
            Model::Roce => key.0 >> roce::key::INDEX.mask().trailing_zeros(),
        }
    }

    /// Generations start at 1, so that a key left at zero is at first no key.
    fn key_of(&self, RegionId { index, generation }: RegionId) -> Key {
        Key(match self.config.model {
            Model::Efa => Key::INDEX.put(index) | Key::GENERATION.put(generation % 15 + 1),
            Model::Roce => {
                roce::key::INDEX.put(index) | roce::key::VARIANT.put(generation % 255 + 1)
            }
        })
    }

    pub(crate) fn deregister(
        &mut self,
        &DeregMr { lkey }: &DeregMr,
        pds: &mut UseCounts,
        is_busy: impl FnOnce(&Mr) -> bool,
    ) -> Result<(), Refusal> {
        let index = self.index_of(lkey);
        let mr = self.table.get(index)?;
        // Fast registration changes a key's generation without the driver's control path.
        if mr.key != lkey && !mr.fast {
            return Err(Refusal::Missing("MR", lkey.0));
        }
        if is_busy(mr) {
            return Err(Refusal::Busy("MR"));
        }
        let mr = self.table.remove(index)?;
        self.pages -= u64::from(mr.charge);
        pds.count(mr.pd.0, -1)
    }

    /// The region that `key` names, whatever its generation.
    fn find(&self, pd: PdId, key: Key) -> Result<&Mr, KeyError> {
        let mr = self
            .table
            .get(self.index_of(key))
            .map_err(|_| KeyError::Unknown)?;
        if mr.pd == pd {
            Ok(mr)
        } else {
            Err(KeyError::ForeignPd)
        }
    }

    fn open(&self, pd: PdId, key: Key, needed: u8) -> Result<(&Mr, &Contents), KeyError> {
        let mr = self.find(pd, key)?;
        match &mr.contents {
            _ if mr.key != key => Err(KeyError::Stale(mr.key)),
            None => Err(KeyError::Empty),
            Some(contents) if contents.access & needed != needed => {
                Err(KeyError::lacks(needed & !contents.access))
            }
            Some(contents) => Ok((mr, contents)),
        }
    }

    /// The region that `key` names and all that it allows, if that includes what is `needed`.
    pub(crate) fn check(&self, pd: PdId, key: Key, needed: u8) -> Result<(RegionId, u8), KeyError> {
        self.open(pd, key, needed)
            .map(|(mr, contents)| (mr.id, contents.access))
    }

    /// The region that `key` names, if it has a range and allows what is `needed`.
    pub(crate) fn check_range(
        &self,
        pd: PdId,
        key: Key,
        needed: u8,
        (address, length): (u64, u64),
    ) -> Result<RegionId, KeyError> {
        let (mr, contents) = self.open(pd, key, needed)?;
        contents.check_range(address, length).map(|()| mr.id)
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
        const WRITES: u8 = access::LOCAL_WRITE | access::REMOTE_WRITE | roce::access::REMOTE_ATOMIC;
        if sge.length == 0 {
            return Ok(());
        }
        let ((_, contents), start) = (self.open(pd, sge.key, needed)?, sge.addr.get());
        contents.check_range(start, sge.length.into())?;
        if length == 0 {
            return Ok(());
        }
        let write = needed & WRITES != 0;
        contents
            .translate(start + u64::from(offset), length as usize, write, spans)
            .map_err(|address| KeyError::Absent {
                key: sge.key,
                address,
                length: sge.length - (address - start) as u32,
                write,
            })
    }

    /// Counts a window that is bound to a region, or no longer is. The region may be gone.
    pub(crate) fn count_window(&mut self, id: RegionId, change: i32) {
        if let Some(mr) = self.table.get_mut(id.index).ok().filter(|mr| mr.id == id) {
            mr.windows = mr.windows.wrapping_add_signed(change);
        }
    }

    pub(super) fn len(&self) -> usize {
        self.table.len()
    }

    pub(super) fn pages(&self) -> u64 {
        self.pages
    }

    pub(crate) fn describe(&self) -> impl Iterator<Item = String> {
        self.table.iter().map(|(_, mr)| {
            let range = mr.contents.as_ref().map_or(String::new(), |contents| {
                format!(
                    " iova={:#x} length={} page_shift={} access={:#x}",
                    contents.iova, contents.length, contents.page_shift, contents.access
                )
            });
            format!("mr {:?} pd={:?} pages={}{range}", mr.key, mr.pd, mr.charge)
        })
    }
}
