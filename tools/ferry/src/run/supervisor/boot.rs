// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The supervisor's `Booting` phase, with its two ways to recover: it boots a guest again that dies
//! early, and it falls back to emulation if no guest starts under KVM.
//!
//! The *supervisor* is the state machine that decides what a run does next. The *agent* is Ferry's
//! process in each guest; its first message shows that the kernel has booted.

use super::{
    GuestState, Phase, Supervisor,
    event::{Action, ProcessEnd},
};
use std::time::Duration;

/// How long all guests together may take to boot.
const BOOT_TIMEOUT: Duration = Duration::from_secs(600);
/// Under KVM, an agent starts within a second or two. If no agent has started after this time,
/// which allows for a busy host, KVM does not work on the host.
const KVM_TIMEOUT: Duration = Duration::from_secs(20);
/// Added to `KVM_TIMEOUT` for each guest.
const KVM_TIMEOUT_PER_GUEST: Duration = Duration::from_secs(1);
const MAX_BOOT_ATTEMPTS: usize = 3;

impl Supervisor {
    /// Enters `Booting`, and starts as many guests as may boot at the same time.
    pub(super) fn boot_all(&mut self) {
        self.guests.fill(GuestState::default());
        let guest_count = self.guests.len();
        let timeout = if self.plan.can_fall_back_to_tcg {
            KVM_TIMEOUT + KVM_TIMEOUT_PER_GUEST * guest_count as u32
        } else {
            BOOT_TIMEOUT
        };
        self.enter(Phase::Booting, Some(timeout));
        for _ in 0..self.plan.max_parallel_boots.unwrap_or(guest_count) {
            self.boot_next();
        }
    }

    /// Starts the first guest that has not been started yet, if there is one.
    pub(super) fn boot_next(&mut self) {
        let is_queued = |guest: &GuestState| guest.boot_attempts == 0 && !guest.has_agent_started;
        if let Some(guest) = self.guests.iter().position(is_queued) {
            self.boot(guest);
        }
    }

    fn boot(&mut self, guest: usize) {
        self.guests[guest] = GuestState {
            boot_attempts: self.guests[guest].boot_attempts + 1,
            // The boot phase waits until this guest reports that it is ready.
            is_awaited: true,
            ..Default::default()
        };
        self.actions.push(Action::Boot(guest));
    }

    /// Starts all guests again, on emulated CPUs.
    pub(super) fn fall_back_to_tcg(&mut self, cause: &str) {
        self.print(format!(
            "no guest starts under KVM ({cause}); going on without it, as --accel tcg does"
        ));
        self.plan.can_fall_back_to_tcg = false;
        self.actions.push(Action::FallBackToTcg);
        self.boot_all();
    }

    /// Sends the guest's settings to an agent that has just started. Fails the run instead if the
    /// guest's kernel has printed a warning or an oops while it booted.
    pub(super) fn configure(&mut self, guest: usize) {
        if self.plan.can_fall_back_to_tcg {
            // KVM works, so its short timeout no longer applies.
            self.plan.can_fall_back_to_tcg = false;
            self.enter(Phase::Booting, Some(BOOT_TIMEOUT));
        }
        self.guests[guest].has_agent_started = true;
        if self.guests[guest].kernel_report.is_some() {
            self.fail_guest_kernel(guest);
        } else {
            self.actions.push(Action::Configure(guest));
        }
    }

    /// Handles a guest whose QEMU has ended before the agent started.
    pub(super) fn handle_failed_boot(&mut self, guest: usize, end: ProcessEnd) {
        let state = self.guests[guest].clone();
        let cause = match end {
            ProcessEnd::Clean => state.kernel_report.unwrap_or("it reset itself".into()),
            ProcessEnd::Status(_) => "QEMU could not run it".into(),
            ProcessEnd::Signal(_) => "a signal ended QEMU".into(),
        };
        if self.plan.can_fall_back_to_tcg {
            self.fall_back_to_tcg(&cause);
        } else if let ProcessEnd::Status(_) = end {
            // QEMU has refused its options, and would do so again.
            self.fail_guest(guest, &cause);
        } else if state.boot_attempts == MAX_BOOT_ATTEMPTS {
            // Init itself sends nothing, but it starts the agent at once. So the user is told of
            // init, although it is the agent that has not been heard from.
            let reason = format!("it died {MAX_BOOT_ATTEMPTS} times before its init ran");
            self.fail_guest(guest, &reason);
        } else {
            let name = self.name(guest);
            self.print(format!(
                "{name} died before its init ran ({cause}); booting it again"
            ));
            self.boot(guest);
        }
    }
}
