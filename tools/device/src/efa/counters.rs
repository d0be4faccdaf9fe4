// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The event counters of an EFA, from which drivers make the completion counters of
//! `ibv_create_comp_cntr()`.
//!
//! A counter is attached to some events of a QP, such as successful sends. For each such event the
//! device increments the counter, and writes its value to a 64-bit word in the program's memory.
//!
//! Each counter and each QP belongs to a *UAR* (user access region), which stands for one process's
//! device context.

use crate::{
    config::{Config, MAX_EVENT_COUNT},
    error::{AdminError, check_reserved, check_value},
    nic::Nic,
    table::Table,
};
use ferry_abi::admin::*;

struct EventCounter {
    uar: UarId,
    /// The DMA address of the word that shows the value.
    address: u64,
    /// The device never reads the word back, so a program cannot change the value by writing it.
    value: u64,
    /// The number of events, over all QPs, that the counter is attached to.
    users: u32,
}

impl EventCounter {
    fn set(&mut self, value: u64, nic: &Nic) {
        self.value = value & MAX_EVENT_COUNT;
        if let Err(error) = nic.host.memory.update(self.address, |_| self.value) {
            trace!(nic.host, "cannot write a counter: {error}");
        }
    }
}

/// The counter that is attached to each [`CounterEvent`] of one QP.
#[derive(Default)]
pub(super) struct AttachedCounters([Option<CounterId>; CounterEvent::ALL.len()]);

impl AttachedCounters {
    /// Returns whether each event in the mask `events` has exactly `counter`.
    fn all_are(&self, events: u32, counter: Option<CounterId>) -> bool {
        events_in(events).all(|event| self.0[event as usize] == counter)
    }

    fn set(&mut self, events: u32, counter: Option<CounterId>) {
        for event in events_in(events) {
            self.0[event as usize] = counter;
        }
    }
}

fn events_in(mask: u32) -> impl Iterator<Item = CounterEvent> {
    CounterEvent::ALL
        .iter()
        .copied()
        .filter(move |event| mask & event.bit() != 0)
}

/// An EFA's event counters.
pub(super) struct EventCounters(Table<EventCounter>);

impl EventCounters {
    pub(super) fn new(config: &Config) -> Self {
        Self(Table::new("counter", config.max_event_counters()))
    }

    pub(super) fn create(
        &mut self,
        command: &CreateEventCounter,
        nic: &mut Nic,
    ) -> Result<CounterId, AdminError> {
        let uar = command.uar;
        let address = command.paddr.get();
        check_reserved(command.reserved == 0)?;
        check_value(
            "a counter's address",
            address,
            address % size_of::<u64>() as u64 == 0,
        )?;
        nic.uars.check_exists(uar.0)?;
        let index = self.0.insert(EventCounter {
            uar,
            address,
            value: 0,
            users: 0,
        })?;
        nic.uars.add_users(uar.0, 1)?;
        Ok(CounterId(index))
    }

    pub(super) fn destroy(
        &mut self,
        command: &DestroyEventCounter,
        nic: &mut Nic,
    ) -> Result<(), AdminError> {
        if self.0.get(command.cntr_handle.0)?.users > 0 {
            return Err(AdminError::Busy("counter"));
        }
        let counter = self.0.remove(command.cntr_handle.0)?;
        nic.uars.add_users(counter.uar.0, -1)
    }

    pub(super) fn modify(
        &mut self,
        command: &ModifyEventCounter,
        nic: &Nic,
    ) -> Result<(), AdminError> {
        check_reserved(command.reserved == [0; 7])?;
        let counter = self.0.get_mut(command.cntr_handle.0)?;
        let value = command.value.get();
        check_value("a counter's value", value, value <= MAX_EVENT_COUNT)?;
        match CounterModifyOp::from_raw(command.operation) {
            Some(CounterModifyOp::Set) => counter.set(value, nic),
            Some(CounterModifyOp::Add) => counter.set(counter.value + value, nic),
            None => {
                return Err(AdminError::BadValue(
                    "a counter's operation",
                    command.operation.into(),
                ));
            }
        }
        Ok(())
    }

    /// Checks a command that attaches a counter to, or detaches one from, a QP of `qp_uar`, and
    /// returns that counter.
    fn counter_of(
        &mut self,
        attachment: &CounterAttachment,
        qp_uar: UarId,
    ) -> Result<&mut EventCounter, AdminError> {
        check_reserved(
            attachment.reserved == [0; 3] && attachment.events & !CounterEvent::ALL_BITS == 0,
        )?;
        check_value(
            // Type 0, for a QP's events, is the only type.
            "the type of attachment",
            attachment.attach_type,
            attachment.attach_type == 0,
        )?;
        let counter = self.0.get_mut(attachment.cntr_handle.0)?;
        if counter.uar != qp_uar {
            return Err(AdminError::Illegal("the counter belongs to another UAR"));
        }
        Ok(counter)
    }

    /// Attaches a counter to events of a QP. `qp_uar` is the QP's UAR, and `attached` its counters.
    pub(super) fn attach(
        &mut self,
        attachment: &CounterAttachment,
        qp_uar: UarId,
        attached: &mut AttachedCounters,
    ) -> Result<(), AdminError> {
        let counter = self.counter_of(attachment, qp_uar)?;
        if !attached.all_are(attachment.events, None) {
            return Err(AdminError::Illegal("one of the events has a counter"));
        }
        attached.set(attachment.events, Some(attachment.cntr_handle));
        counter.users += attachment.events.count_ones();
        Ok(())
    }

    /// Detaches a counter from events of a QP. `qp_uar` is the QP's UAR, and `attached` its
    /// counters.
    pub(super) fn detach(
        &mut self,
        attachment: &CounterAttachment,
        qp_uar: UarId,
        attached: &mut AttachedCounters,
    ) -> Result<(), AdminError> {
        let counter = self.counter_of(attachment, qp_uar)?;
        if !attached.all_are(attachment.events, Some(attachment.cntr_handle)) {
            return Err(AdminError::Illegal(
                "one of the events does not have that counter",
            ));
        }
        attached.set(attachment.events, None);
        counter.users -= attachment.events.count_ones();
        Ok(())
    }

    /// Releases the counters of a QP that is being destroyed.
    pub(super) fn detach_all(&mut self, attached: &AttachedCounters) -> Result<(), AdminError> {
        for id in attached.0.iter().flatten() {
            self.0.get_mut(id.0)?.users -= 1;
        }
        Ok(())
    }

    /// Increments the counter that is attached to a QP's `event`, if there is one.
    pub(super) fn increment(
        &mut self,
        attached: &AttachedCounters,
        event: CounterEvent,
        nic: &Nic,
    ) {
        let Some(id) = attached.0[event as usize] else {
            return;
        };
        if let Ok(counter) = self.0.get_mut(id.0) {
            counter.set(counter.value + 1, nic);
        }
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn describe(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|(id, counter)| {
            format!(
                "counter {id:#x} uar={:?} value={}",
                counter.uar, counter.value
            )
        })
    }
}
