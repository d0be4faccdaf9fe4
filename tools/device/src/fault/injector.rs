// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! One NIC's armed faults, and the decision when to inject each.
//!
//! A fault of `--fault` is *armed* while it waits for an operation, such as an admin command or a
//! send WR, to be injected into.

use super::{Fault, FaultKind, InjectionPoint};
use crate::random::Seed;
use fastrand::Rng;
use ferry_abi::io::CompStatus;
use std::{collections::BTreeMap, time::Duration};

/// Selects the faults' random streams among those of a NIC. Any number would do that no other call
/// of `Seed::branch` on the NIC's seed uses.
const SEED_BRANCH: u64 = 0;

/// One occurrence of a fault, for the caller to carry out. `kind`, `peer`, `delay` and `status` are
/// copied from the [`Fault`].
pub(crate) struct Injection {
    pub(crate) kind: FaultKind,
    pub(crate) peer: usize,
    pub(crate) delay: Duration,
    pub(crate) status: CompStatus,
    rng: Rng,
}

impl Injection {
    fn new(fault: &Fault, rng: Rng) -> Self {
        Self {
            kind: fault.kind,
            peer: fault.peer,
            delay: fault.delay,
            status: fault.status,
            rng,
        }
    }

    /// Overwrites a random aligned field of 1, 2 or 4 bytes in `bytes`. The new value is often all
    /// zeros or all ones, since those are the likeliest to trip a driver that does not check.
    pub(crate) fn corrupt_field(&mut self, bytes: &mut [u8]) {
        let width = (1 << self.rng.usize(0..3)).min(bytes.len());
        if width == 0 {
            return;
        }
        let offset = self.rng.usize(0..bytes.len() / width) * width;
        let field = &mut bytes[offset..offset + width];
        // All zeros and all ones each have a chance of one in four.
        match self.rng.u8(0..4) {
            0 => field.fill(0),
            1 => field.fill(0xff),
            _ => field.fill_with(|| self.rng.u8(..)),
        }
    }

    pub(crate) fn random_bytes<const N: usize>(&mut self) -> [u8; N] {
        std::array::from_fn(|_| self.rng.u8(..))
    }
}

/// A fault that waits for operations to be injected into.
struct ArmedFault {
    fault: Fault,
    /// The number of operations so far that the fault applies to.
    matches: u64,
    rng: Rng,
}

/// The faults of one NIC.
pub(crate) struct FaultInjector {
    seed: Seed,
    /// How many faults the NIC has been given, by kind and admin opcode.
    given: BTreeMap<(FaultKind, u8), u64>,
    /// Oldest first.
    armed: Vec<ArmedFault>,
    injection_count: u64,
    /// Faults of the whole device, such as `link-down`, that a send WR has triggered.
    /// `Network::apply_deferred_faults` carries them out, since some reach beyond this NIC.
    pub(crate) deferred: Vec<Injection>,
}

impl FaultInjector {
    pub(crate) fn new(seed: Seed) -> Self {
        Self {
            seed: seed.branch(SEED_BRANCH),
            given: BTreeMap::new(),
            armed: Vec::new(),
            injection_count: 0,
            deferred: Vec::new(),
        }
    }

    /// Returns a random stream for a new fault. The stream does not depend on faults of other
    /// kinds, so an extra fault leaves the decisions for the others as they are.
    fn stream_for(&mut self, fault: &Fault) -> Rng {
        // 0 stands for a fault that names no admin command.
        let opcode = fault.opcode.map_or(0, |opcode| opcode as u8);
        let ordinal = self.given.entry((fault.kind, opcode)).or_default();
        *ordinal += 1;
        self.seed
            .branch(fault.kind as u64)
            .branch(opcode.into())
            .branch(*ordinal)
            .stream()
    }

    pub(crate) fn arm(&mut self, fault: Fault) {
        let rng = self.stream_for(&fault);
        self.armed.push(ArmedFault {
            fault,
            matches: 0,
            rng,
        });
    }

    pub(crate) fn disarm_all(&mut self) {
        self.armed.clear();
    }

    /// Returns the injection for a fault that happens at once.
    pub(crate) fn inject_now(&mut self, fault: &Fault) -> Injection {
        Injection::new(fault, self.stream_for(fault))
    }

    /// Drops all faults. Later ones draw their random numbers as on a new NIC with `seed`.
    pub(crate) fn reseed(&mut self, seed: Seed) {
        *self = Self {
            injection_count: self.injection_count,
            ..Self::new(seed)
        };
    }

    /// Returns how many times an armed fault has been injected.
    pub(crate) fn injection_count(&self) -> u64 {
        self.injection_count
    }

    /// Counts one operation at `point`, and returns the fault to inject into it, if any.
    ///
    /// If several faults are due, the oldest is injected, and the others stay armed. Device-wide
    /// faults that are due are all added to [`Self::deferred`] instead.
    pub(crate) fn inject_at(&mut self, point: InjectionPoint) -> Option<Injection> {
        let mut chosen = None;
        for armed in &mut self.armed {
            let fault = &mut armed.fault;
            if !fault.applies_at(point) {
                continue;
            }
            armed.matches += 1;
            // Forking the generator for every operation makes each draw depend only on the
            // operation's number.
            let mut rng = armed.rng.fork();
            if armed.matches < fault.nth.unwrap_or(1) {
                continue;
            }
            let drawn_percent = rng.f64() * 100.0;
            if drawn_percent >= fault.percent {
                continue;
            }
            if fault.kind.is_device_wide() {
                self.deferred.push(Injection::new(fault, rng));
            } else if chosen.is_none() {
                chosen = Some(Injection::new(fault, rng));
            } else {
                continue;
            }
            self.injection_count += 1;
            if let Some(remaining) = &mut fault.count {
                *remaining -= 1;
            }
        }
        self.armed.retain(|armed| armed.fault.count != Some(0));
        chosen
    }
}
