// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Injected faults: what they are, and when they strike.

mod spec;

use crate::random::Seed;
use fastrand::Rng;
use ferry_abi::{admin::Opcode, io::CompStatus};
pub use spec::FaultError;
use std::{collections::BTreeMap, time::Duration};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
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
    PacketLoss,
    PacketDuplicate,
    PacketReorder,
    PacketCorrupt,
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
    /// A guest has put a RoCE packet on the wire.
    Packet,
    Completion,
}

/// A fault, as `KIND[,KEY=VALUE...]` describes it.
#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    pub(crate) kind: Kind,
    pub(crate) guest: Option<usize>,
    /// Which of a guest's NICs; `None` is all.
    pub(crate) unit: Option<usize>,
    pub(crate) peer: usize,
    pub(crate) delay: Duration,
    pub(crate) outcome: CompStatus,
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

    /// Whether it strikes only on the packet link.
    pub fn needs_packets(&self) -> bool {
        use Kind::*;
        matches!(
            self.kind,
            PacketLoss | PacketDuplicate | PacketReorder | PacketCorrupt
        )
    }

    /// Refuses a fault that names a NIC which guests with so many do not have.
    pub fn check_nics(self, nics: usize) -> Result<Self, FaultError> {
        self.unit
            .filter(|&unit| unit >= nics)
            .map_or(Ok(self), |unit| Err(FaultError::Nic(unit)))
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
            (_, Site::Packet) => self.needs_packets(),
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
        matches!(
            self,
            EventWild | Warning | LinkDown | LinkUp | Unreachable | Fatal | Clear
        )
    }
}

/// A fault that has struck.
pub(crate) struct Strike {
    pub(crate) kind: Kind,
    pub(crate) peer: usize,
    pub(crate) delay: Duration,
    pub(crate) outcome: CompStatus,
    rng: Rng,
}

impl Strike {
    fn new(
        &Fault {
            kind,
            peer,
            delay,
            outcome,
            ..
        }: &Fault,
        rng: Rng,
    ) -> Self {
        Self {
            kind,
            peer,
            delay,
            outcome,
            rng,
        }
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

/// A fault that waits for occasions.
struct Armed {
    fault: Fault,
    seen: u64,
    rng: Rng,
}

/// One NIC's faults.
pub(crate) struct Faults {
    seed: Seed,
    /// How many have been injected of each kind, for each command.
    injected: BTreeMap<(Kind, u8), u64>,
    armed: Vec<Armed>,
    struck: u64,
    /// Events that requests have set off, for the network to carry out.
    pub(crate) due: Vec<Strike>,
}

impl Faults {
    pub(crate) fn new(seed: Seed) -> Self {
        let (injected, armed, due) = Default::default();
        Self {
            seed: seed.branch(0),
            injected,
            armed,
            struck: 0,
            due,
        }
    }

    /// A stream that depends neither on other kinds of fault nor on what they have drawn.
    fn stream_for(&mut self, fault: &Fault) -> Rng {
        let opcode = fault.opcode.map_or(0, |opcode| opcode as u8);
        let count = self.injected.entry((fault.kind, opcode)).or_default();
        *count += 1;
        self.seed
            .branch(fault.kind as u64)
            .branch(opcode.into())
            .branch(*count)
            .stream()
    }

    pub(crate) fn arm(&mut self, fault: Fault) {
        let rng = self.stream_for(&fault);
        self.armed.push(Armed {
            fault,
            seen: 0,
            rng,
        });
    }

    pub(crate) fn strike_now(&mut self, fault: &Fault) -> Strike {
        Strike::new(fault, self.stream_for(fault))
    }

    /// Drops the faults that wait, and draws for later ones as a new NIC with `seed` would.
    pub(crate) fn reseed(&mut self, seed: Seed) {
        self.injected.values_mut().for_each(|count| *count = 0);
        (self.seed, self.armed, self.due) = (seed.branch(0), Vec::new(), Vec::new());
    }

    pub(crate) fn disarm(&mut self) {
        self.armed.clear();
    }

    /// How often waiting faults have struck.
    pub(crate) fn struck(&self) -> u64 {
        self.struck
    }

    pub(crate) fn has_had_admin_faults(&self) -> bool {
        self.injected.keys().any(|(kind, _)| kind.is_admin())
    }

    /// Counts an occasion, and returns the fault that strikes at it. Of several, the oldest does.
    pub(crate) fn strike(&mut self, site: Site) -> Option<Strike> {
        let mut chosen = None;
        for Armed { fault, seen, rng } in &mut self.armed {
            if !fault.strikes_at(site) {
                continue;
            }
            *seen += 1;
            // At every occasion, so that a draw belongs to the occasion's number alone.
            let (mut drawn, event) = (rng.fork(), fault.kind.is_event());
            let is_due = *seen >= fault.nth.unwrap_or(1) && drawn.f64() * 100.0 < fault.percent;
            if is_due && (event || chosen.is_none()) {
                fault.count = fault.count.map(|left| left - 1);
                self.struck += 1;
                match Strike::new(fault, drawn) {
                    strike if event => self.due.push(strike),
                    strike => chosen = Some(strike),
                }
            }
        }
        self.armed.retain(|armed| armed.fault.count != Some(0));
        chosen
    }
}
