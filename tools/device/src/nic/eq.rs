// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Event queues, which say which CQs have news.

use super::{Host, Ring};
use crate::{
    config::Config,
    error::{Refusal, check},
    table::Table,
};
use ferry_abi::{
    admin::{CqId, CreateEq, DestroyEq, EqId},
    event::Eqe,
};
use std::collections::BTreeSet;

/// Holds an event from every CQ that an EFA can be configured with.
pub(super) const MAX_EQ_DEPTH: u32 = 4096;

struct Eq {
    ring: Ring,
    vector: u32,
    armed: bool,
    /// Events that are written only while the queue is armed, so that they cannot overflow it.
    deferred: BTreeSet<CqId>,
    /// Events were written that no interrupt has announced.
    unannounced: bool,
    users: u32,
}

pub(crate) struct Eqs(Table<Eq>);

fn completion_event(cq: CqId) -> Eqe {
    Eqe {
        common: Eqe::EVENT_TYPE.put(Eqe::EVENT_TYPE_COMPLETION),
        cqn: cq,
        ..Default::default()
    }
}

impl Eqs {
    pub(super) fn new(config: &Config) -> Self {
        Self(Table::new("EQ", config.max_eq))
    }

    pub(super) fn create(&mut self, command: &CreateEq, config: &Config) -> Result<EqId, Refusal> {
        let CreateEq {
            depth,
            msix_vec: vector,
            entry_size_words: entry_words,
            base_addr: base,
            event_bitmask: events,
        } = *command;
        check(
            "the entry size",
            entry_words,
            usize::from(entry_words) * 4 == size_of::<Eqe>(),
        )?;
        check("the events", events, events == CreateEq::COMPLETION_EVENTS)?;
        check("the vector", vector, u32::from(vector) < config.vectors())?;
        check("the depth", depth, u32::from(depth) <= MAX_EQ_DEPTH)?;
        let eq = Eq {
            ring: Ring::new(base.get(), depth.into(), size_of::<Eqe>())?,
            vector: vector.into(),
            armed: false,
            deferred: BTreeSet::new(),
            unannounced: false,
            users: 0,
        };
        Ok(EqId(self.0.insert(eq)? as u16))
    }

    pub(super) fn destroy(&mut self, command: &DestroyEq) -> Result<(), Refusal> {
        if self.0.get(command.eqn.0)?.users > 0 {
            return Err(Refusal::Busy("EQ"));
        }
        self.0.remove(command.eqn.0).map(drop)
    }

    pub(crate) fn check(&self, eq: EqId) -> Result<(), Refusal> {
        self.0.get(eq.0).map(drop)
    }

    pub(crate) fn attach_cq(&mut self, eq: EqId) -> Result<(), Refusal> {
        self.0.get_mut(eq.0).map(|eq| eq.users += 1)
    }

    pub(crate) fn detach_cq(&mut self, eq: EqId, cq: CqId) -> Result<(), Refusal> {
        let eq = self.0.get_mut(eq.0)?;
        eq.users -= 1;
        eq.deferred.remove(&cq);
        Ok(())
    }

    /// Writes a CQ's event now.
    pub(crate) fn report(&mut self, eq: EqId, cq: CqId, host: &Host) {
        self.write(eq.0.into(), completion_event(cq), host);
    }

    /// Keeps a CQ's event until the next [`Self::arm`], and says whether the queue is armed already.
    pub(crate) fn defer(&mut self, eq: EqId, cq: CqId) -> bool {
        self.0.get_mut(eq.0).is_ok_and(|eq| {
            eq.deferred.insert(cq);
            eq.armed
        })
    }

    pub(super) fn write(&mut self, number: u32, event: Eqe, host: &Host) {
        let Ok(eq) = self.0.get_mut(number) else {
            return;
        };
        if let Err(why) = eq.ring.push(&host.memory, event) {
            return trace!(host, "cannot write to EQ {number}: {why}");
        }
        eq.unannounced = true;
        if eq.armed {
            self.arm(number, host);
        }
    }

    /// Raises an EQ's interrupt now if it has news, or else when it next does.
    pub(crate) fn arm(&mut self, number: u32, host: &Host) {
        let Ok(eq) = self.0.get_mut(number) else {
            return;
        };
        for cq in std::iter::from_fn(|| eq.deferred.pop_first()).take(eq.ring.cursor.depth()) {
            match eq.ring.push(&host.memory, completion_event(cq)) {
                Ok(()) => eq.unannounced = true,
                Err(why) => trace!(host, "cannot write to EQ {number}: {why}"),
            }
        }
        eq.armed = !std::mem::take(&mut eq.unannounced);
        if !eq.armed {
            (host.interrupt)(eq.vector);
        }
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn describe(&self) -> impl Iterator<Item = String> {
        self.0
            .iter()
            .map(|(id, eq)| format!("eq {id:#x} vector={}", eq.vector))
    }
}
