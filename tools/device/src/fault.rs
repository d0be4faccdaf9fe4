// SPDX-License-Identifier: GPL-2.0

//! Injected faults: what they are, and when they strike.

mod spec;

use ferry_abi::{admin::Opcode, io::Outcome};
pub use spec::FaultError;
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    AdminFail,
    AdminDelay,
    AdminDrop,
    AdminRepeat,
    AdminCorrupt,
    AdminWrongId,
    AdminWild,
    ReadDrop,
    CompletionWild,
    RequestFail,
    Rnr,
    UdLoss,
    Delay,
    EventWild,
    Warning,
    LinkDown,
    LinkUp,
    Unreachable,
    Fatal,
    Clear,
}

/// Where a fault can strike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Site {
    Admin(Option<Opcode>),
    /// A register is read through memory.
    RegisterRead,
    /// A send descriptor is taken up.
    Request,
    /// A message reaches its receiver.
    Arrival,
    /// A datagram is on the wire.
    Datagram,
    Completion,
}

/// A fault, as `KIND[,KEY=VALUE...]` describes it.
#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    pub(crate) kind: Kind,
    pub(crate) guest: Option<usize>,
    pub(crate) peer: usize,
    pub(crate) delay: Duration,
    pub(crate) outcome: Outcome,
    opcode: Option<Opcode>,
    /// The first occasion to strike at, from 1.
    nth: Option<u64>,
    /// How often to strike; `None` is without end.
    count: Option<u64>,
    percent: f64,
}

impl Fault {
    /// Whether the fault happens when it is injected, and does not wait for an occasion.
    pub fn is_immediate(&self) -> bool {
        self.kind.is_event() && self.nth.is_none()
    }

    fn strikes_at(&self, site: Site) -> bool {
        match (self.kind, site) {
            (kind, Site::Admin(opcode)) => {
                kind.is_admin() && self.opcode.is_none_or(|wanted| opcode == Some(wanted))
            }
            (Kind::RequestFail | Kind::Delay, Site::Request)
            | (Kind::ReadDrop, Site::RegisterRead)
            | (Kind::Rnr, Site::Arrival)
            | (Kind::UdLoss, Site::Datagram)
            | (Kind::CompletionWild, Site::Completion) => true,
            (kind, Site::Request) => kind.is_event(),
            _ => false,
        }
    }
}

impl Kind {
    pub(crate) fn is_admin(self) -> bool {
        use Kind::*;
        matches!(
            self,
            AdminFail
                | AdminDelay
                | AdminDrop
                | AdminRepeat
                | AdminCorrupt
                | AdminWrongId
                | AdminWild
        )
    }

    /// Whether it happens to the NIC as a whole, not to one command or request.
    pub(crate) fn is_event(self) -> bool {
        use Kind::*;
        matches!(self, EventWild | Warning | LinkDown | LinkUp | Unreachable | Fatal | Clear)
    }
}

/// A fault that waits for occasions on one NIC.
struct Armed {
    nic: usize,
    fault: Fault,
    seen: u64,
}

pub(crate) struct Faults {
    /// Apart from the fabric's, so that a fault does not change the order of deliveries.
    rng: fastrand::Rng,
    armed: Vec<Armed>,
    struck: Vec<u64>,
    /// Events that requests have set off, for the network to carry out.
    pub(crate) due: Vec<(usize, Fault)>,
}

impl Faults {
    pub(crate) fn new(seed: u64, nics: usize) -> Self {
        let rng = fastrand::Rng::with_seed(!seed);
        Self { rng, armed: Vec::new(), struck: vec![0; nics], due: Vec::new() }
    }

    pub(crate) fn arm(&mut self, nic: usize, fault: Fault) {
        self.armed.push(Armed { nic, fault, seen: 0 });
    }

    pub(crate) fn disarm(&mut self, nic: usize) {
        self.armed.retain(|armed| armed.nic != nic);
    }

    /// How often waiting faults have struck a NIC.
    pub(crate) fn struck(&self, nic: usize) -> u64 {
        self.struck[nic]
    }

    /// Counts an occasion, and returns the fault that strikes at it. Of several, the oldest does.
    pub(crate) fn strike(&mut self, nic: usize, site: Site) -> Option<Fault> {
        let mut chosen = None;
        for armed in &mut self.armed {
            if armed.nic != nic || !armed.fault.strikes_at(site) {
                continue;
            }
            armed.seen += 1;
            let fault = &mut armed.fault;
            let event = fault.kind.is_event();
            if armed.seen < fault.nth.unwrap_or(1)
                || (chosen.is_some() && !event)
                || self.rng.f64() * 100.0 >= fault.percent
            {
                continue;
            }
            fault.count = fault.count.map(|left| left - 1);
            self.struck[nic] += 1;
            if event {
                self.due.push((nic, fault.clone()));
            } else {
                chosen = Some(fault.clone());
            }
        }
        self.armed.retain(|armed| armed.fault.count != Some(0));
        chosen
    }

    /// Overwrites a field of `bytes` with a value that a careless driver would trip on.
    pub(crate) fn scramble(&mut self, bytes: &mut [u8]) {
        let width = (1 << self.rng.usize(0..3)).min(bytes.len());
        if width > 0 {
            let at = self.rng.usize(0..bytes.len() / width) * width;
            let field = &mut bytes[at..at + width];
            match self.rng.u8(0..4) {
                0 => field.fill(0),
                1 => field.fill(0xff),
                _ => field.fill_with(|| self.rng.u8(..)),
            }
        }
    }

    pub(crate) fn random<const N: usize>(&mut self) -> [u8; N] {
        std::array::from_fn(|_| self.rng.u8(..))
    }
}
