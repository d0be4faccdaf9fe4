// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Booting, and what is tried when that fails.

use super::{Action, End, Guest, Phase, Supervisor};
use std::time::Duration;

const BOOT_TIMEOUT: Duration = Duration::from_secs(600);
/// Under KVM an init runs within a second or two. This allows for a busy host, and for each guest.
const KVM_TIMEOUT: Duration = Duration::from_secs(20);
const KVM_TIMEOUT_EACH: Duration = Duration::from_secs(1);
/// How often a guest is booted in all, if it keeps dying before its init has run.
const BOOTS: usize = 3;

impl Supervisor {
    pub(super) fn boot_all(&mut self) {
        self.guests.fill(Guest {
            boots: Some(0),
            ..Default::default()
        });
        let limit = match self.plan.may_leave_kvm {
            true => KVM_TIMEOUT + KVM_TIMEOUT_EACH * self.guests.len() as u32,
            false => BOOT_TIMEOUT,
        };
        self.enter(Phase::Booting, Some(limit));
        (0..self.plan.boots_at_once.unwrap_or(self.guests.len())).for_each(|_| self.boot_next());
    }

    /// Boots the first guest that is still waiting for its turn.
    pub(super) fn boot_next(&mut self) {
        if let Some(guest) = self.guests.iter().position(|guest| guest.boots == Some(0)) {
            self.guests[guest] = Guest {
                boots: Some(1),
                is_awaited: true,
                ..Default::default()
            };
            self.actions.push(Action::Boot(guest));
        }
    }

    pub(super) fn leave_kvm(&mut self, cause: &str) {
        self.say(format!(
            "no guest starts under KVM ({cause}); going on without it, as --accel tcg does"
        ));
        self.plan.may_leave_kvm = false;
        self.actions.push(Action::LeaveKvm);
        self.boot_all();
    }

    pub(super) fn greet(&mut self, guest: usize) {
        if std::mem::take(&mut self.plan.may_leave_kvm) {
            self.enter(Phase::Booting, Some(BOOT_TIMEOUT));
        }
        self.guests[guest].boots = None;
        match self.guests[guest].report {
            Some(_) => self.blame_kernel(guest),
            None => self.actions.push(Action::Configure(guest)),
        }
    }

    /// For a guest that has died before its init has run.
    pub(super) fn boot_again(&mut self, guest: usize, end: End) {
        let Guest { boots, report, .. } = self.guests[guest].clone();
        let cause = match end {
            End::Clean => report.unwrap_or("it reset itself".into()),
            End::Status(_) => "QEMU could not run it".into(),
            End::Signal(_) => "a signal ended QEMU".into(),
        };
        if self.plan.may_leave_kvm {
            self.leave_kvm(&cause);
        } else if let End::Status(_) = end {
            self.blame(guest, &cause);
        } else if boots == Some(BOOTS) {
            self.blame(guest, &format!("it died {BOOTS} times before its init ran"));
        } else {
            let name = &self.plan.names[guest];
            self.say(format!(
                "{name} died before its init ran ({cause}); booting it again"
            ));
            let boots = boots.map(|count| count + 1);
            self.guests[guest] = Guest {
                boots,
                is_awaited: true,
                ..Default::default()
            };
            self.actions.push(Action::Boot(guest));
        }
    }
}
