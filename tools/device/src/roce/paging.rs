// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! On-demand paging: the faults that the driver has been told of, and who waits for each.

use super::notices::{Notice, Notices};
use crate::{
    error::{AdminError, KeyError, check_value},
    nic::{Counter, Nic},
};
use ferry_abi::{
    Field, Split64,
    roce::{admin::ResolveFault, event::PageFault},
};
use std::{collections::BTreeMap, time::Duration};

/// A token names the half of one of this NIC's QPs that needs the page, and tells its faults apart.
const TOKEN_SLOT: Field = Field::new(16, 0);
const TOKEN_SEQUENCE: Field = Field::new(31, 17);

/// A fault that has had no answer for so long is reported again, so a driver may drop one.
const REMINDER: Duration = Duration::from_millis(200);

/// A half of a QP.
#[derive(Clone, Copy)]
pub(super) enum Role {
    Requester,
    Responder,
}

/// The send queue that has to try again, on this NIC or another.
#[derive(Clone, Copy)]
pub(super) struct Waiter {
    pub(super) nic: usize,
    /// Its place in its table.
    pub(super) qp: u32,
}

struct Wait {
    fault: PageFault,
    waiter: Waiter,
    has_failed: bool,
    reported: Duration,
}

#[derive(Default)]
pub(super) struct PageFaults {
    /// The latest of each slot, unless its pages have come.
    waits: BTreeMap<u32, Wait>,
    sequence: u32,
    /// Those whose faults have been answered.
    pub(super) wakeups: Vec<Waiter>,
}

fn slot(qp: u32, role: Role) -> u32 {
    2 * qp + role as u32
}

impl PageFaults {
    /// Whether `why` is a missing page that may yet come. If it is news, the driver is told.
    pub(super) fn awaits(
        &mut self,
        why: KeyError,
        (qp, role): (u32, Role),
        waiter: Waiter,
        nic: &mut Nic,
        notices: &mut Notices,
    ) -> bool {
        let KeyError::PageNotPresent {
            key,
            address,
            length,
            direction,
        } = why
        else {
            return false;
        };
        let write = direction == crate::memory::DmaDirection::Write;
        let (slot, now) = (slot(qp, role), nic.host.now);
        let covers = |PageFault {
                          lkey: its_key,
                          iova: start,
                          length,
                          write: writes,
                          ..
                      }| {
            (its_key, writes) == (key, write.into())
                && address.wrapping_sub(start.get()) < length.into()
        };
        match self.waits.get_mut(&slot).filter(|wait| covers(wait.fault)) {
            Some(wait) if wait.has_failed => return self.waits.remove(&slot).is_none(),
            Some(wait) => {
                wait.waiter = waiter;
                if now - wait.reported <= REMINDER {
                    return true;
                }
                wait.reported = now;
            }
            None => {
                self.sequence = self.sequence.wrapping_add(1);
                let token = slot | TOKEN_SEQUENCE.put(self.sequence);
                trace!(
                    nic.host,
                    "page fault {token:#x}: key {key:?} at {address:#x}+{length:#x}"
                );
                let (address, write) = (Split64::new(address), write.into());
                let fault = PageFault {
                    token,
                    lkey: key,
                    iova: address,
                    length,
                    write,
                    ..Default::default()
                };
                self.waits.insert(
                    slot,
                    Wait {
                        fault,
                        waiter,
                        has_failed: false,
                        reported: now,
                    },
                );
                nic.counters.add(Counter::PAGE_FAULTS, 1);
            }
        }
        notices.add(Notice::PageFault(slot));
        true
    }

    pub(super) fn unanswered(&self, slot: u32) -> Option<PageFault> {
        self.waits
            .get(&slot)
            .filter(|wait| !wait.has_failed)
            .map(|wait| wait.fault)
    }

    /// An answer to a fault that is no longer the latest is ignored.
    pub(super) fn resolve(
        &mut self,
        &ResolveFault { token, failed }: &ResolveFault,
    ) -> Result<(), AdminError> {
        check_value("failed", failed, failed <= 1)?;
        let slot = TOKEN_SLOT.get(token);
        if let Some(wait) = self
            .waits
            .get_mut(&slot)
            .filter(|it| it.fault.token == token && !it.has_failed)
        {
            self.wakeups.push(wait.waiter);
            wait.has_failed = failed == 1;
            if failed == 0 {
                self.waits.remove(&slot);
            }
        }
        Ok(())
    }

    pub(super) fn forget(&mut self, qp: u32) {
        for role in [Role::Requester, Role::Responder] {
            self.waits.remove(&slot(qp, role));
        }
    }
}
