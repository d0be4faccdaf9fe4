// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Page faults of on-demand paging MRs: those that the driver has been told of, and who waits.
//!
//! Each QP has two *slots*, one for its requester and one for its responder. A slot holds only its
//! latest fault. The driver answers a fault with its *token*, which names the slot and the fault.
//!
//! The *direct link* hands data straight from one NIC to another, without making frames of it.

use super::events::{PendingEvent, PendingEvents};
use crate::{
    error::{AdminError, KeyError, check_value},
    memory::DmaDirection,
    nic::{Counter, Nic},
};
use ferry_abi::{
    Field, Split64,
    roce::{admin::ResolveFault, event::PageFault},
};
use std::{collections::BTreeMap, time::Duration};

/// A token has the fault's slot in bits 16 to 0, and a sequence number in bits 31 to 17.
const TOKEN_SLOT: Field = Field::new(16, 0);
const TOKEN_SEQUENCE: Field = Field::new(31, 17);

/// A fault that has had no answer for this long is reported again, so a driver may drop one.
const REPORT_AGAIN_AFTER: Duration = Duration::from_millis(200);

/// One of the two halves of a QP.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Requester,
    Responder,
}

/// The QP whose requester is woken when a fault has been resolved. On the direct link, the waiter
/// can be the peer of the QP that has faulted.
#[derive(Clone, Copy)]
pub(crate) struct Waiter {
    pub(crate) nic: usize,
    pub(crate) qp_index: u32,
}

/// The half of a QP that needs a page, and the QP to wake when the page has come.
pub(crate) struct FaultSource {
    pub(crate) qp_index: u32,
    pub(crate) role: Role,
    pub(crate) waiter: Waiter,
}

struct OutstandingFault {
    event: PageFault,
    waiter: Waiter,
    reported_at: Duration,
    /// The driver could not get the pages. The next access that needs them fails.
    has_failed: bool,
}

impl OutstandingFault {
    /// Returns whether resolving this fault would also resolve `other`'s first missing byte.
    fn covers(&self, other: &PageFault) -> bool {
        let offset = other.iova.get().wrapping_sub(self.event.iova.get());
        other.lkey == self.event.lkey
            && other.is_write() == self.event.is_write()
            && offset < self.event.length.into()
    }
}

fn slot_of(qp_index: u32, role: Role) -> u32 {
    2 * qp_index + role as u32
}

/// The outstanding page faults of a NIC.
#[derive(Default)]
pub(crate) struct PageFaults {
    by_slot: BTreeMap<u32, OutstandingFault>,
    /// The sequence number in the newest token.
    sequence: u32,
    /// The QPs whose faults have been answered, and that have not been woken yet.
    pub(crate) to_wake: Vec<Waiter>,
}

impl PageFaults {
    /// Raises a page fault if `error` is a missing page, unless that fault is outstanding already.
    ///
    /// Returns whether the access should be tried again later. Otherwise it fails with `error`.
    pub(crate) fn raise(
        &mut self,
        error: KeyError,
        source: FaultSource,
        nic: &mut Nic,
        events: &mut PendingEvents,
    ) -> bool {
        let KeyError::PageNotPresent {
            key,
            address,
            length,
            direction,
        } = error
        else {
            return false;
        };
        let mut event = PageFault {
            lkey: key,
            iova: Split64::new(address),
            length,
            write: (direction == DmaDirection::Write).into(),
            ..Default::default()
        };
        let slot = slot_of(source.qp_index, source.role);
        let now = nic.host.now;

        if let Some(outstanding) = self
            .by_slot
            .get_mut(&slot)
            .filter(|fault| fault.covers(&event))
        {
            if outstanding.has_failed {
                self.by_slot.remove(&slot);
                return false;
            }
            outstanding.waiter = source.waiter;
            if now - outstanding.reported_at > REPORT_AGAIN_AFTER {
                outstanding.reported_at = now;
                events.add(PendingEvent::PageFault(slot));
            }
            return true;
        }

        self.sequence = self.sequence.wrapping_add(1);
        event.token = slot | TOKEN_SEQUENCE.put(self.sequence);
        trace!(
            nic.host,
            "page fault {:#x}: key {key:?} at {address:#x}+{length:#x}", event.token
        );
        let fault = OutstandingFault {
            event,
            waiter: source.waiter,
            reported_at: now,
            has_failed: false,
        };
        self.by_slot.insert(slot, fault);
        nic.counters.add(Counter::PAGE_FAULTS, 1);
        events.add(PendingEvent::PageFault(slot));
        true
    }

    /// Returns the event for the fault in `slot`, unless the driver has answered that fault.
    pub(crate) fn unanswered_event(&self, slot: u32) -> Option<PageFault> {
        let fault = self.by_slot.get(&slot)?;
        (!fault.has_failed).then_some(fault.event)
    }

    /// Takes the driver's answer to a fault. It is ignored unless the fault is its slot's latest.
    pub(crate) fn resolve(&mut self, command: &ResolveFault) -> Result<(), AdminError> {
        // `failed` is a boolean: whether the driver could not get the pages.
        check_value("failed", command.failed, command.failed <= 1)?;
        let slot = TOKEN_SLOT.get(command.token);
        let Some(fault) = self.by_slot.get_mut(&slot) else {
            return Ok(());
        };
        if fault.event.token != command.token || fault.has_failed {
            return Ok(());
        }
        self.to_wake.push(fault.waiter);
        if command.has_failed() {
            fault.has_failed = true;
        } else {
            self.by_slot.remove(&slot);
        }
        Ok(())
    }

    /// Forgets the faults of a QP that is reset or destroyed.
    pub(crate) fn forget_qp(&mut self, qp_index: u32) {
        for role in [Role::Requester, Role::Responder] {
            self.by_slot.remove(&slot_of(qp_index, role));
        }
    }
}
