// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Event counters, of which drivers make completion counters.

use crate::{
    config::{Config, MAX_EVENT_COUNT},
    error::{AdminError, check_reserved, check_value},
    nic::Nic,
    table::Table,
};
use ferry_abi::admin::*;

struct EventCounter {
    uar: UarId,
    address: u64,
    /// What a program writes to `address` does not change it.
    value: u64,
    /// The events that it counts, in all QPs.
    users: u32,
}

/// A QP's counter for each event.
#[derive(Default)]
pub(super) struct Attachments([Option<CounterId>; CounterEvent::ALL.len()]);

pub(super) struct EventCounters(Table<EventCounter>);

impl EventCounter {
    fn set(&mut self, value: u64, nic: &Nic) {
        self.value = value & MAX_EVENT_COUNT;
        if let Err(why) = nic.host.memory.update(self.address, |_| self.value) {
            trace!(nic.host, "cannot write a counter: {why}");
        }
    }
}

impl Attachments {
    fn select(&mut self, events: u32) -> impl Iterator<Item = &mut Option<CounterId>> {
        let all = self.0.iter_mut().zip(CounterEvent::ALL);
        all.filter_map(move |(place, event)| (events & event.bit() != 0).then_some(place))
    }
}

impl EventCounters {
    pub(super) fn new(config: &Config) -> Self {
        Self(Table::new("counter", config.max_event_counters()))
    }

    pub(super) fn create(
        &mut self,
        command: &CreateEventCounter,
        nic: &mut Nic,
    ) -> Result<CounterId, AdminError> {
        let (uar, address) = (command.uar, command.paddr.get());
        check_reserved(command.reserved == 0)?;
        check_value("a counter's address", address, address % 8 == 0)?;
        nic.uars.check_exists(uar.0)?;
        let id = self.0.insert(EventCounter {
            uar,
            address,
            value: 0,
            users: 0,
        })?;
        nic.uars.add_users(uar.0, 1).map(|()| CounterId(id))
    }

    pub(super) fn destroy(
        &mut self,
        command: &DestroyEventCounter,
        nic: &mut Nic,
    ) -> Result<(), AdminError> {
        if self.0.get(command.cntr_handle.0)?.users > 0 {
            return Err(AdminError::Busy("counter"));
        }
        nic.uars
            .add_users(self.0.remove(command.cntr_handle.0)?.uar.0, -1)
    }

    pub(super) fn modify(
        &mut self,
        command: &ModifyEventCounter,
        nic: &Nic,
    ) -> Result<(), AdminError> {
        check_reserved(command.reserved == [0; 7])?;
        let (counter, value) = (self.0.get_mut(command.cntr_handle.0)?, command.value.get());
        check_value("a counter's value", value, value <= MAX_EVENT_COUNT)?;
        match CounterModifyOp::from_raw(command.operation) {
            Some(CounterModifyOp::Set) => counter.set(value, nic),
            Some(CounterModifyOp::Add) => counter.set(counter.value + value, nic),
            None => {
                return Err(AdminError::BadValue(
                    "a counter's change",
                    command.operation.into(),
                ));
            }
        }
        Ok(())
    }

    /// The counter of an attachment to a QP of `uar`.
    fn find(
        &mut self,
        attachment: &CounterAttachment,
        uar: UarId,
    ) -> Result<&mut EventCounter, AdminError> {
        let CounterAttachment {
            cntr_handle: counter,
            attach_type: kind,
            reserved,
            events,
            ..
        } = *attachment;
        check_reserved(reserved == [0; 3] && events & !CounterEvent::ALL_BITS == 0)?;
        check_value("the kind of attachment", kind, kind == 0)?;
        let counter = self.0.get_mut(counter.0)?;
        if counter.uar != uar {
            return Err(AdminError::Illegal("the counter belongs to another UAR"));
        }
        Ok(counter)
    }

    pub(super) fn attach(
        &mut self,
        attachment: &CounterAttachment,
        uar: UarId,
        attached: &mut Attachments,
    ) -> Result<(), AdminError> {
        let counter = self.find(attachment, uar)?;
        if attached
            .select(attachment.events)
            .any(|place| place.is_some())
        {
            return Err(AdminError::Illegal("one of the events has a counter"));
        }
        attached
            .select(attachment.events)
            .for_each(|place| *place = Some(attachment.cntr_handle));
        counter.users += attachment.events.count_ones();
        Ok(())
    }

    pub(super) fn detach(
        &mut self,
        attachment: &CounterAttachment,
        uar: UarId,
        attached: &mut Attachments,
    ) -> Result<(), AdminError> {
        let counter = self.find(attachment, uar)?;
        if attached
            .select(attachment.events)
            .any(|place| *place != Some(attachment.cntr_handle))
        {
            return Err(AdminError::Illegal(
                "one of the events does not have that counter",
            ));
        }
        attached
            .select(attachment.events)
            .for_each(|place| *place = None);
        counter.users -= attachment.events.count_ones();
        Ok(())
    }

    pub(super) fn detach_all(&mut self, attached: &Attachments) -> Result<(), AdminError> {
        attached
            .0
            .iter()
            .flatten()
            .try_for_each(|id| self.0.get_mut(id.0).map(|it| it.users -= 1))
    }

    pub(super) fn count(&mut self, attached: &Attachments, event: CounterEvent, nic: &Nic) {
        if let Some(Ok(counter)) = attached.0[event as usize].map(|id| self.0.get_mut(id.0)) {
            counter.set(counter.value + 1, nic);
        }
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn describe(&self) -> impl Iterator<Item = String> {
        self.0
            .iter()
            .map(|(id, it)| format!("counter {id:#x} uar={:?} value={}", it.uar, it.value))
    }
}
