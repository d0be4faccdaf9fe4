// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Memory windows, and the checks of keys that may be a window's.

use crate::{
    config::Config,
    error::{AdminError, KeyError, check_value},
    nic::{MrId, MrTable, Nic},
    table::Table,
};
use ferry_abi::{
    Split64,
    admin::{Key, PdId},
    roce::{
        access,
        admin::{AllocMw, DeallocMw, QpNumber},
        io::{BindMwSegment, Sge},
        key,
    },
};

struct Window {
    pd: PdId,
    key: Key,
    kind: u8,
    bound: Option<Bound>,
}

struct Bound {
    binding: BindMwSegment,
    region: MrId,
    /// A window of type 2 serves only the QP that bound it.
    qp: QpNumber,
}

/// The QP that a key is used through, and the domain in which it is checked.
#[derive(Clone, Copy)]
pub(super) struct User {
    pub(super) pd: PdId,
    pub(super) qp: QpNumber,
}

pub(super) struct Mws(Table<Window>);

/// What the region must allow for a window to allow `remote`.
fn beneath(remote: u8) -> u8 {
    let writes = remote & (access::REMOTE_WRITE | access::REMOTE_ATOMIC) != 0;
    access::MW_BIND | if writes { access::LOCAL_WRITE } else { 0 }
}

fn is_window(key: Key) -> bool {
    key.0 & key::IS_MW != 0
}

impl Mws {
    pub(super) fn new(config: &Config) -> Self {
        Self(Table::new("MW", config.max_mw))
    }

    pub(super) fn alloc(
        &mut self,
        &AllocMw { pd, mw_type: kind }: &AllocMw,
        nic: &mut Nic,
    ) -> Result<Key, AdminError> {
        check_value("the window's type", kind, kind == 1 || kind == 2)?;
        nic.pds.check_exists(pd.0)?;
        let crate::table::SlotId { index, generation } = self.0.next_slot()?;
        let key = Key(key::IS_MW | key::INDEX.put(index) | key::VARIANT.put(generation));
        self.0.insert(Window {
            pd,
            key,
            kind: kind as u8,
            bound: None,
        })?;
        nic.pds.add_users(pd.0, 1).map(|()| key)
    }

    pub(super) fn dealloc(
        &mut self,
        &DeallocMw { rkey: key }: &DeallocMw,
        nic: &mut Nic,
    ) -> Result<(), AdminError> {
        check_value("a window's key", key.0, is_window(key))?;
        self.set(key, None, nic);
        let window = self.0.remove(key::INDEX.get(key.0))?;
        nic.pds.add_users(window.pd.0, -1)
    }

    /// The window that `key` names, whatever its variant.
    fn find(&self, pd: PdId, key: Key) -> Result<&Window, KeyError> {
        let found = self.0.get(key::INDEX.get(key.0)).ok();
        let window = found.filter(|_| is_window(key)).ok_or(KeyError::Unknown)?;
        if window.pd == pd {
            Ok(window)
        } else {
            Err(KeyError::WrongPd)
        }
    }

    fn set(&mut self, key: Key, bound: Option<Bound>, nic: &mut Nic) {
        let Ok(window) = self.0.get_mut(key::INDEX.get(key.0)) else {
            return;
        };
        bound
            .iter()
            .for_each(|bound| nic.mrs.add_bound_mws(bound.region, 1));
        window.key = key;
        if let Some(before) = std::mem::replace(&mut window.bound, bound) {
            nic.mrs.add_bound_mws(before.region, -1);
            nic.host.memory.revoke_grants();
        }
    }

    pub(super) fn bind(
        &mut self,
        User { pd, qp }: User,
        binding: &BindMwSegment,
        nic: &mut Nic,
    ) -> Result<(), KeyError> {
        let (window, length) = (self.find(pd, binding.mw_rkey)?, binding.length.get());
        let faults = [
            (
                binding.reserved != [0; 13] || binding.access & !access::REMOTE != 0,
                "a reserved bit is set",
            ),
            (binding.mw_type != window.kind, "it is of the other type"),
            (binding.zero_based >= window.kind, "it cannot be zero-based"),
            (
                window.kind == 2 && window.bound.is_some(),
                "it has not been invalidated",
            ),
            (window.kind == 2 && length == 0, "the range is empty"),
        ];
        if let Some((_, why)) = faults.into_iter().find(|fault| fault.0) {
            return Err(KeyError::BadRegistration(AdminError::Illegal(why)));
        }
        let (needed, range) = (beneath(binding.access), (binding.addr.get(), length));
        let region = (length > 0).then(|| {
            nic.mrs
                .check_range(pd, binding.mr_lkey, needed, range.0, range.1)
        });
        let bound = region.transpose()?.map(|region| Bound {
            binding: *binding,
            region,
            qp,
        });
        self.set(binding.mw_rkey, bound, nic);
        Ok(())
    }

    /// What the window `key` is bound to, if a peer may use it as `needed`.
    fn open(
        &self,
        user: User,
        key: Key,
        needed: u8,
        mrs: &MrTable,
    ) -> Result<&BindMwSegment, KeyError> {
        let window = self.find(user.pd, key)?;
        match &window.bound {
            _ if window.key != key => Err(KeyError::Stale(window.key)),
            Some(bound) if window.kind == 2 && bound.qp != user.qp => Err(KeyError::WrongQp),
            Some(bound) if bound.binding.access & needed != needed => {
                Err(KeyError::missing_access(needed))
            }
            Some(bound) if mrs.check_key(user.pd, bound.binding.mr_lkey, 0)?.id == bound.region => {
                Ok(&bound.binding)
            }
            _ => Err(KeyError::NotRegistered),
        }
    }

    /// Checks a remote key, without a range.
    pub(super) fn allows(
        &self,
        user: User,
        key: Key,
        needed: u8,
        mrs: &MrTable,
    ) -> Result<(), KeyError> {
        match is_window(key) {
            true => self.open(user, key, needed, mrs).map(drop),
            false => mrs.check_key(user.pd, key, needed).map(drop),
        }
    }

    /// A peer's range as one of a region, with what that region must allow.
    pub(super) fn resolve(
        &self,
        user: User,
        range: Sge,
        needed: u8,
        mrs: &MrTable,
    ) -> Result<(Sge, u8), KeyError> {
        if !is_window(range.key) || range.length == 0 {
            return Ok((range, needed));
        }
        let binding = self.open(user, range.key, needed, mrs)?;
        let start = if binding.zero_based == 0 {
            binding.addr.get()
        } else {
            0
        };
        let skip = KeyError::check_range(
            start,
            binding.length.get(),
            range.addr.get(),
            range.length.into(),
        )?;
        let address = Split64::new(binding.addr.get() + skip);
        Ok((
            Sge {
                addr: address,
                key: binding.mr_lkey,
                ..range
            },
            beneath(needed),
        ))
    }

    /// Empties a fast-registration region or a window of type 2, perhaps `for_peer`.
    pub(super) fn invalidate(
        &mut self,
        User { pd, qp }: User,
        key: Key,
        for_peer: bool,
        nic: &mut Nic,
    ) -> Result<(), KeyError> {
        if !is_window(key) {
            // A peer may take away only what it was given.
            if for_peer
                && nic
                    .mrs
                    .check_key(pd, key, 0)
                    .is_ok_and(|mr| mr.access & access::REMOTE == 0)
            {
                return Err(KeyError::Access("remote access"));
            }
            return nic.mrs.invalidate(pd, key, &nic.host.memory);
        }
        let window = self.find(pd, key)?;
        match &window.bound {
            _ if window.kind != 2 => return Err(KeyError::NotFastReg),
            _ if window.key != key => return Err(KeyError::Stale(window.key)),
            Some(bound) if bound.qp != qp => return Err(KeyError::WrongQp),
            _ => self.set(key, None, nic),
        }
        Ok(())
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn describe(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(
            |(
                _,
                Window {
                    pd,
                    key,
                    kind,
                    bound,
                },
            )| {
                let region = bound
                    .as_ref()
                    .map_or(String::new(), |it| format!(" mr={:?}", it.binding.mr_lkey));
                format!("mw {key:?} pd={pd:?} type={kind}{region}")
            },
        )
    }
}
