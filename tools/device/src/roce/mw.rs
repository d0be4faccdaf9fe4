// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! MWs, and the checks of an rkey, which can belong to an MW or to an MR.
//!
//! "IBA" is volume 1 of the InfiniBand Architecture Specification. Numbers such as C10-73 and
//! o10-37.2.30 are its compliance statements.

use crate::{
    config::Config,
    error::{AdminError, KeyError, check_value},
    nic::{LOCAL_READ, MrId, MrTable, Nic},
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

/// The type of an MW, numbered as in `enum ib_mw_type`.
#[derive(Clone, Copy, PartialEq)]
enum MwType {
    /// Serves every QP of its PD. A new bind replaces the previous one.
    Type1 = 1,
    /// Serves only the QP that has bound it, and must be invalidated before the next bind.
    Type2 = 2,
}

struct Mw {
    pd: PdId,
    /// The present rkey. Each bind can change its *variant bits*, the part of a key that does not
    /// select the MW.
    rkey: Key,
    mw_type: MwType,
    /// `None` while the MW is not bound, and so grants no access.
    binding: Option<Binding>,
}

/// The range of an MR that an MW is bound to.
struct Binding {
    wqe: BindMwSegment,
    mr: MrId,
    /// The QP on which the bind was posted.
    qp_num: QpNumber,
}

/// The QP through which a key is used, and the PD that the key must be in.
#[derive(Clone, Copy)]
pub(crate) struct KeyScope {
    pub(crate) pd: PdId,
    pub(crate) qp_num: QpNumber,
}

/// A range of an MR, with the access flags that the MR must have for a remote access to it.
pub(crate) struct MrRange {
    pub(crate) sge: Sge,
    pub(crate) required_access: u8,
}

fn is_mw(key: Key) -> bool {
    key.0 & key::IS_MW != 0
}

/// Returns the access flags that an MR needs if an MW in it is to allow `remote_access`
/// (IBA C10-73 and C10-74).
fn mr_access_for_mw(remote_access: u8) -> u8 {
    if remote_access & (access::REMOTE_WRITE | access::REMOTE_ATOMIC) != 0 {
        access::MW_BIND | access::LOCAL_WRITE
    } else {
        access::MW_BIND
    }
}

impl Mw {
    /// Makes those checks of a bind that do not depend on the MR. The error is the reason for the
    /// NIC's log, and "it" there is the MW.
    fn check_bind(&self, wqe: &BindMwSegment) -> Result<(), &'static str> {
        if wqe.reserved != [0; 13] || wqe.access & !access::REMOTE != 0 {
            return Err("a reserved bit is set");
        }
        if wqe.mw_type != self.mw_type as u8 {
            return Err("it is of the other type");
        }
        // Only an MW of type 2 can be zero-based (IBA o10-36.2.2).
        if wqe.zero_based > 1 || (wqe.is_zero_based() && self.mw_type == MwType::Type1) {
            return Err("it cannot be zero-based");
        }
        if self.mw_type == MwType::Type2 {
            // IBA o10-37.2.30.
            if self.binding.is_some() {
                return Err("it has not been invalidated");
            }
            // IBA o10-37.2.40.
            if wqe.length.get() == 0 {
                return Err("the range is empty");
            }
        }
        Ok(())
    }

    /// Checks that `rkey` is the MW's present key, and that the QP `qp_num` may use it.
    fn check_rkey(&self, rkey: Key, qp_num: QpNumber) -> Result<(), KeyError> {
        if self.rkey != rkey {
            return Err(KeyError::Stale(self.rkey));
        }
        let is_for_other_qp = self
            .binding
            .as_ref()
            .is_some_and(|binding| binding.qp_num != qp_num);
        if self.mw_type == MwType::Type2 && is_for_other_qp {
            return Err(KeyError::WrongQp);
        }
        Ok(())
    }

    fn describe(&self) -> String {
        let mut line = format!(
            "mw {:?} pd={:?} type={}",
            self.rkey, self.pd, self.mw_type as u8
        );
        if let Some(binding) = &self.binding {
            line += &format!(" mr={:?}", binding.wqe.mr_lkey);
        }
        line
    }
}

/// The MWs of a NIC.
pub(crate) struct MwTable(Table<Mw>);

impl MwTable {
    pub(crate) fn new(config: &Config) -> Self {
        Self(Table::new("MW", config.max_mw))
    }

    pub(crate) fn alloc(&mut self, command: &AllocMw, nic: &mut Nic) -> Result<Key, AdminError> {
        let mw_type = match command.mw_type {
            1 => MwType::Type1,
            2 => MwType::Type2,
            other => return Err(AdminError::BadValue("the MW's type", other.into())),
        };
        let pd = command.pd;
        nic.pds.check_exists(pd.0)?;
        let slot = self.0.next_slot()?;
        let rkey = Key(key::IS_MW | key::INDEX.put(slot.index) | key::VARIANT.put(slot.generation));
        self.0.insert(Mw {
            pd,
            rkey,
            mw_type,
            binding: None,
        })?;
        nic.pds.add_users(pd.0, 1)?;
        Ok(rkey)
    }

    pub(crate) fn dealloc(&mut self, command: &DeallocMw, nic: &mut Nic) -> Result<(), AdminError> {
        let rkey = command.rkey;
        check_value("an MW's rkey", rkey.0, is_mw(rkey))?;
        self.set_binding(rkey, None, nic);
        let mw = self.0.remove(key::INDEX.get(rkey.0))?;
        nic.pds.add_users(mw.pd.0, -1)
    }

    /// Returns the MW of `rkey`, whatever the key's variant bits are, if that MW is in `pd`.
    fn find(&self, pd: PdId, rkey: Key) -> Result<&Mw, KeyError> {
        if !is_mw(rkey) {
            return Err(KeyError::Unknown);
        }
        let mw = self
            .0
            .get(key::INDEX.get(rkey.0))
            .map_err(|_| KeyError::Unknown)?;
        if mw.pd != pd {
            return Err(KeyError::WrongPd);
        }
        Ok(mw)
    }

    /// Gives an MW the key `rkey` and a new binding, and ends all access through its old binding.
    fn set_binding(&mut self, rkey: Key, binding: Option<Binding>, nic: &mut Nic) {
        let Ok(mw) = self.0.get_mut(key::INDEX.get(rkey.0)) else {
            return;
        };
        if let Some(new) = &binding {
            nic.mrs.add_bound_mws(new.mr, 1);
        }
        if let Some(old) = &mw.binding {
            nic.mrs.add_bound_mws(old.mr, -1);
            // No copy may go through the old binding any more. This cancels all of the NIC's copies
            // that have not run yet, and their senders retry them.
            nic.host.memory.revoke_grants();
        }
        mw.rkey = rkey;
        mw.binding = binding;
    }

    /// Executes a WR that binds an MW. A length of 0 unbinds an MW of type 1.
    pub(crate) fn bind(
        &mut self,
        scope: KeyScope,
        wqe: &BindMwSegment,
        nic: &mut Nic,
    ) -> Result<(), KeyError> {
        let mw = self.find(scope.pd, wqe.mw_rkey)?;
        mw.check_bind(wqe)
            .map_err(|reason| KeyError::BadRegistration(AdminError::Illegal(reason)))?;
        let length = wqe.length.get();
        let mut binding = None;
        if length > 0 {
            let mr_access = mr_access_for_mw(wqe.access);
            let mr =
                nic.mrs
                    .check_range(scope.pd, wqe.mr_lkey, mr_access, wqe.addr.get(), length)?;
            binding = Some(Binding {
                wqe: *wqe,
                mr,
                qp_num: scope.qp_num,
            });
        }
        self.set_binding(wqe.mw_rkey, binding, nic);
        Ok(())
    }

    /// Returns the range that the MW of `rkey` is bound to, if a peer has `required_access` to it.
    fn bound_range(
        &self,
        scope: KeyScope,
        rkey: Key,
        required_access: u8,
        mrs: &MrTable,
    ) -> Result<&BindMwSegment, KeyError> {
        let mw = self.find(scope.pd, rkey)?;
        mw.check_rkey(rkey, scope.qp_num)?;
        let binding = mw.binding.as_ref().ok_or(KeyError::NotRegistered)?;
        if binding.wqe.access & required_access != required_access {
            return Err(KeyError::missing_access(required_access));
        }
        // `LOCAL_READ` demands no access flag. The MR only has to be valid, and to be the same MR
        // as at the bind.
        let mr = mrs.check_key(scope.pd, binding.wqe.mr_lkey, LOCAL_READ)?;
        if mr.id != binding.mr {
            return Err(KeyError::NotRegistered);
        }
        Ok(&binding.wqe)
    }

    /// Checks that the rkey of an MW or an MR allows `required_access`, without regard to a range.
    pub(crate) fn check_rkey(
        &self,
        scope: KeyScope,
        rkey: Key,
        required_access: u8,
        mrs: &MrTable,
    ) -> Result<(), KeyError> {
        if is_mw(rkey) {
            self.bound_range(scope, rkey, required_access, mrs)?;
        } else {
            mrs.check_key(scope.pd, rkey, required_access)?;
        }
        Ok(())
    }

    /// Turns the range that a peer accesses into a range of an MR, which the caller has yet to
    /// check. If `remote` has the rkey of an MW, this checks the access against that MW.
    pub(crate) fn resolve(
        &self,
        scope: KeyScope,
        remote: Sge,
        required_access: u8,
        mrs: &MrTable,
    ) -> Result<MrRange, KeyError> {
        // The rkey of an empty range is not checked (IBA C9-88).
        if !is_mw(remote.key) || remote.length == 0 {
            return Ok(MrRange {
                sge: remote,
                required_access,
            });
        }
        let bound = self.bound_range(scope, remote.key, required_access, mrs)?;
        let mw_start = if bound.is_zero_based() {
            0
        } else {
            bound.addr.get()
        };
        let offset = KeyError::check_range(
            mw_start,
            bound.length.get(),
            remote.addr.get(),
            remote.length.into(),
        )?;
        Ok(MrRange {
            sge: Sge {
                addr: Split64::new(bound.addr.get() + offset),
                key: bound.mr_lkey,
                length: remote.length,
            },
            required_access: mr_access_for_mw(required_access),
        })
    }

    /// Invalidates a fast-registration MR or an MW of type 2.
    pub(crate) fn invalidate(
        &mut self,
        scope: KeyScope,
        key: Key,
        nic: &mut Nic,
    ) -> Result<(), KeyError> {
        if !is_mw(key) {
            return nic.mrs.invalidate(scope.pd, key, &nic.host.memory);
        }
        let mw = self.find(scope.pd, key)?;
        // IBA o10-37.2.26.
        if mw.mw_type == MwType::Type1 {
            return Err(KeyError::NotFastReg);
        }
        mw.check_rkey(key, scope.qp_num)?;
        self.set_binding(key, None, nic);
        Ok(())
    }

    /// Invalidates `rkey` for a peer's send with invalidate. A peer cannot invalidate an MR that
    /// allows no remote access.
    pub(crate) fn invalidate_for_peer(
        &mut self,
        scope: KeyScope,
        rkey: Key,
        nic: &mut Nic,
    ) -> Result<(), KeyError> {
        if !is_mw(rkey) {
            let mr = nic.mrs.check_key(scope.pd, rkey, LOCAL_READ);
            if mr.is_ok_and(|mr| mr.access & access::REMOTE == 0) {
                return Err(KeyError::Access("remote access"));
            }
        }
        self.invalidate(scope, rkey, nic)
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// Returns a line about each MW, for `ferry ctl objects`.
    pub(crate) fn describe(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|(_, mw)| mw.describe())
    }
}
