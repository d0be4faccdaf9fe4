// SPDX-License-Identifier: GPL-2.0

//! Memory windows.

use super::Nic;
use crate::error::{KeyError, Refusal, check};
use ferry_abi::{
    Split64,
    admin::{Key, PdId},
    roce::{
        access,
        admin::{AllocMw, DeallocMw, QpNumber},
        io::{Binding, Sge},
        key,
    },
};

pub(super) struct Window {
    pub(super) pd: PdId,
    pub(super) key: Key,
    pub(super) kind: u8,
    pub(super) bound: Option<Bound>,
}

pub(super) struct Bound {
    pub(super) binding: Binding,
    /// The region's, since its key can come round again.
    serial: u64,
    /// A window of type 2 serves only the QP that bound it.
    qp: QpNumber,
}

/// What the region must allow for a window to allow `remote`.
fn beneath(remote: u8) -> u8 {
    let writes = remote & (access::REMOTE_WRITE | access::REMOTE_ATOMIC) != 0;
    access::BIND | if writes { access::LOCAL_WRITE } else { 0 }
}

impl Nic {
    pub(super) fn alloc_mw(&mut self, &AllocMw { pd, kind }: &AllocMw) -> Result<Key, Refusal> {
        check("the window's type", kind, kind == 1 || kind == 2)?;
        let (domain, windows) = (self.state.pds.get_mut(pd.0)?, &mut self.state.roce.windows);
        let (index, generation) = windows.vacancy()?;
        let key = Key(key::WINDOW | key::INDEX.put(index) | key::VARIANT.put(generation));
        windows.insert(Window { pd, key, kind: kind as u8, bound: None })?;
        domain.users += 1;
        Ok(key)
    }

    pub(super) fn dealloc_mw(&mut self, &DeallocMw { key }: &DeallocMw) -> Result<(), Refusal> {
        check("a window's key", key.0, key.0 & key::WINDOW != 0)?;
        let window = self.state.roce.windows.remove(key::INDEX.get(key.0))?;
        self.state.pds.get_mut(window.pd.0).map(|pd| pd.users -= 1)
    }

    /// The window that `key` names, whatever its variant.
    fn window(&self, pd: PdId, key: Key) -> Result<&Window, KeyError> {
        let found = self.state.roce.windows.get(key::INDEX.get(key.0)).ok();
        let window = found.filter(|_| key.0 & key::WINDOW != 0).ok_or(KeyError::Unknown)?;
        if window.pd == pd { Ok(window) } else { Err(KeyError::ForeignPd) }
    }

    fn set_window(&mut self, key: Key, bound: Option<Bound>) {
        if let Ok(window) = self.state.roce.windows.get_mut(key::INDEX.get(key.0)) {
            (window.key, window.bound) = (key, bound);
        }
    }

    pub(super) fn bind_window(
        &mut self,
        pd: PdId,
        qp: QpNumber,
        binding: &Binding,
    ) -> Result<(), KeyError> {
        let (window, length) = (self.window(pd, binding.window)?, binding.length.get());
        let faults = [
            (
                binding.reserved != [0; 13] || binding.access & !access::REMOTE != 0,
                "a reserved bit is set",
            ),
            (binding.kind != window.kind, "it is of the other type"),
            (binding.zero_based >= window.kind, "it cannot be zero-based"),
            (window.kind == 2 && window.bound.is_some(), "it has not been invalidated"),
            (window.kind == 2 && length == 0, "the range is empty"),
        ];
        if let Some((_, why)) = faults.into_iter().find(|fault| fault.0) {
            return Err(KeyError::Pages(Refusal::Illegal(why)));
        }
        let mut bound = None;
        if length > 0 {
            let (mr, contents) = self.region(pd, binding.region, beneath(binding.access))?;
            contents.check_range(binding.address.get(), length)?;
            bound = Some(Bound { binding: *binding, serial: mr.serial, qp });
        }
        self.set_window(binding.window, bound);
        Ok(())
    }

    /// What the window `key` is bound to, if a peer of `qp` may use it as `needed`.
    fn open_window(
        &self,
        pd: PdId,
        qp: QpNumber,
        key: Key,
        needed: u8,
    ) -> Result<&Binding, KeyError> {
        let window = self.window(pd, key)?;
        match &window.bound {
            _ if window.key != key => Err(KeyError::Stale(window.key)),
            Some(bound) if window.kind == 2 && bound.qp != qp => Err(KeyError::ForeignQp),
            Some(bound) if bound.binding.access & needed != needed => Err(KeyError::lacks(needed)),
            Some(bound) if self.region(pd, bound.binding.region, 0)?.0.serial == bound.serial => {
                Ok(&bound.binding)
            }
            _ => Err(KeyError::Empty),
        }
    }

    /// Checks a remote key, without a range.
    pub(super) fn allows(
        &self,
        pd: PdId,
        qp: QpNumber,
        key: Key,
        needed: u8,
    ) -> Result<(), KeyError> {
        match key.0 & key::WINDOW {
            0 => self.region(pd, key, needed).map(drop),
            _ => self.open_window(pd, qp, key, needed).map(drop),
        }
    }

    /// A peer's range as one of a region, with what that region must allow.
    pub(super) fn through_window(
        &self,
        pd: PdId,
        qp: QpNumber,
        range: Sge,
        needed: u8,
    ) -> Result<(Sge, u8), KeyError> {
        if range.key.0 & key::WINDOW == 0 || range.length == 0 {
            return Ok((range, needed));
        }
        let binding = self.open_window(pd, qp, range.key, needed)?;
        let start = if binding.zero_based == 0 { binding.address.get() } else { 0 };
        let skip = KeyError::check_range(
            start,
            binding.length.get(),
            range.address.get(),
            range.length.into(),
        )?;
        let address = Split64::new(binding.address.get() + skip);
        Ok((Sge { address, key: binding.region, ..range }, beneath(needed)))
    }

    /// Empties a fast-registration region or a window of type 2, perhaps for the peer of a QP.
    pub(super) fn invalidate_key(
        &mut self,
        pd: PdId,
        key: Key,
        peer_of: Option<QpNumber>,
    ) -> Result<(), KeyError> {
        if key.0 & key::WINDOW == 0 {
            // A peer may take away only what it was given.
            let remote = |bits: u8| bits & access::REMOTE != 0;
            if peer_of.is_some() && self.region(pd, key, 0).is_ok_and(|(_, it)| !remote(it.access))
            {
                return Err(KeyError::Access("remote access"));
            }
            return self.invalidate(pd, key);
        }
        let window = self.window(pd, key)?;
        match (&window.bound, peer_of) {
            _ if window.kind != 2 => return Err(KeyError::NotFast),
            _ if window.key != key => return Err(KeyError::Stale(window.key)),
            (Some(bound), Some(qp)) if bound.qp != qp => return Err(KeyError::ForeignQp),
            _ => self.set_window(key, None),
        }
        Ok(())
    }
}
