// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Event queues (EQs). An EQ tells the driver which CQs have new completions, and interrupts on the
//! MSI-X vector that the driver has chosen for it.

use super::{host::Host, ring::Ring};
use crate::{
    config::Config,
    error::{AdminError, check_value},
    table::Table,
};
use ferry_abi::{
    admin::{CqId, CreateEq, DestroyEq, EqId},
    event::Eqe,
};
use std::collections::BTreeSet;

/// An EQ of this depth holds an event from every CQ, since an emulated EFA has at most 4096 CQs.
/// The RoCE device can have more, and so defers its events; see `Eq::deferred`.
pub(super) const MAX_EQ_DEPTH: u32 = 4096;

struct Eq {
    ring: Ring,
    msix_vector: u32,
    /// Whether the driver waits for an interrupt. Raising one disarms the EQ.
    is_armed: bool,
    /// The CQs whose events are written when the EQ is next armed. The driver has emptied the ring
    /// by then, so these events cannot overflow the ring.
    deferred: BTreeSet<CqId>,
    /// Whether events have been written since the last interrupt.
    needs_interrupt: bool,
    /// The number of CQs that use the EQ.
    users: u32,
}

impl Eq {
    /// Writes an event to the ring. `eqn` is the EQ's number, for the log of `--trace`.
    fn push(&mut self, eqn: u32, eqe: Eqe, host: &Host) -> Result<(), ()> {
        if let Err(error) = self.ring.push(&host.memory, eqe) {
            trace!(host, "cannot write to EQ {eqn}: {error}");
            return Err(());
        }
        self.needs_interrupt = true;
        Ok(())
    }
}

/// A NIC's EQs.
pub(crate) struct EqTable(Table<Eq>);

fn completion_event(cqn: CqId) -> Eqe {
    Eqe {
        common: Eqe::EVENT_TYPE.put(Eqe::EVENT_TYPE_COMPLETION),
        cqn,
        ..Default::default()
    }
}

impl EqTable {
    pub(super) fn new(config: &Config) -> Self {
        Self(Table::new("EQ", config.max_eq))
    }

    pub(super) fn create(
        &mut self,
        command: &CreateEq,
        config: &Config,
    ) -> Result<EqId, AdminError> {
        let CreateEq {
            depth,
            msix_vec,
            entry_size_words,
            base_addr,
            event_bitmask,
        } = *command;
        let entry_size = usize::from(entry_size_words) * size_of::<u32>();
        check_value(
            "the entry size",
            entry_size_words,
            entry_size == size_of::<Eqe>(),
        )?;
        check_value(
            "the events",
            event_bitmask,
            event_bitmask == CreateEq::COMPLETION_EVENTS,
        )?;
        check_value(
            "the vector",
            msix_vec,
            u32::from(msix_vec) < config.vectors(),
        )?;
        check_value("the depth", depth, u32::from(depth) <= MAX_EQ_DEPTH)?;
        let eqn = self.0.insert(Eq {
            ring: Ring::new(base_addr.get(), depth.into(), entry_size)?,
            msix_vector: msix_vec.into(),
            is_armed: false,
            deferred: BTreeSet::new(),
            needs_interrupt: false,
            users: 0,
        })?;
        Ok(EqId(eqn as u16))
    }

    pub(super) fn destroy(&mut self, command: &DestroyEq) -> Result<(), AdminError> {
        if self.0.get(command.eqn.0)?.users > 0 {
            return Err(AdminError::Busy("EQ"));
        }
        self.0.remove(command.eqn.0)?;
        Ok(())
    }

    pub(crate) fn check_exists(&self, eqn: EqId) -> Result<(), AdminError> {
        self.0.get(eqn.0)?;
        Ok(())
    }

    /// Counts a new CQ as a user of the EQ `eqn`.
    pub(crate) fn attach_cq(&mut self, eqn: EqId) -> Result<(), AdminError> {
        self.0.get_mut(eqn.0)?.users += 1;
        Ok(())
    }

    /// Undoes [`Self::attach_cq`] for a CQ that is destroyed, and drops the CQ's deferred event.
    pub(crate) fn detach_cq(&mut self, eqn: EqId, cqn: CqId) -> Result<(), AdminError> {
        let eq = self.0.get_mut(eqn.0)?;
        eq.users -= 1;
        eq.deferred.remove(&cqn);
        Ok(())
    }

    /// Writes a CQ's completion event at once.
    pub(crate) fn report_completion(&mut self, eqn: EqId, cqn: CqId, host: &Host) {
        self.write(eqn.0.into(), completion_event(cqn), host);
    }

    /// Keeps a CQ's completion event until the next [`Self::arm`]. Returns whether the EQ is armed
    /// already, in which case the caller has to call [`Self::arm`] itself.
    pub(crate) fn defer(&mut self, eqn: EqId, cqn: CqId) -> bool {
        let Ok(eq) = self.0.get_mut(eqn.0) else {
            return false;
        };
        eq.deferred.insert(cqn);
        eq.is_armed
    }

    /// Writes an event, and raises the interrupt if the EQ is armed.
    pub(super) fn write(&mut self, eqn: u32, eqe: Eqe, host: &Host) {
        let Ok(eq) = self.0.get_mut(eqn) else {
            return;
        };
        let written = eq.push(eqn, eqe, host);
        if written.is_ok() && eq.is_armed {
            self.arm(eqn, host);
        }
    }

    /// Writes an EQ's deferred events. Then raises the interrupt if the EQ has new events, and
    /// otherwise leaves the EQ armed for the next one.
    pub(crate) fn arm(&mut self, eqn: u32, host: &Host) {
        let Ok(eq) = self.0.get_mut(eqn) else {
            return;
        };
        // Events that do not fit in the ring stay deferred.
        for _ in 0..eq.ring.cursor.depth() {
            let Some(cqn) = eq.deferred.pop_first() else {
                break;
            };
            // An event that cannot be written is lost, and the trace has the reason.
            let _ = eq.push(eqn, completion_event(cqn), host);
        }
        if eq.needs_interrupt {
            eq.needs_interrupt = false;
            eq.is_armed = false;
            (host.interrupt)(eq.msix_vector);
        } else {
            eq.is_armed = true;
        }
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn describe(&self) -> impl Iterator<Item = String> {
        self.0
            .iter()
            .map(|(eqn, eq)| format!("eq {eqn:#x} vector={}", eq.msix_vector))
    }
}
