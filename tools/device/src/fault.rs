// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Fault injection: the faults that `--fault` and `ferry ctl fault` can cause.
//!
//! Most faults are *armed* first. The emulated device asks a NIC's [`FaultInjector`] at each
//! [`InjectionPoint`] that it passes, such as an admin command or a send WR, and an armed fault is
//! then injected as its parameters `nth=`, `count=` and `percent=` decide. A *device-wide* fault,
//! such as `link-down`, happens at once, unless `nth` ties it to a send WR.

mod injector;
mod spec;

pub(crate) use injector::{FaultInjector, Injection};
pub use spec::FaultError;

use ferry_abi::{admin::Opcode, io::CompStatus};
use std::time::Duration;

/// A kind of fault. `tools/device/src/fault/spec.rs` has the name and the help text of each.
///
/// A kind's position in this list selects its stream of random numbers. New kinds go at the end, so
/// that a seed keeps giving the same results.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum FaultKind {
    AdminFail,
    AdminDelay,
    AdminDrop,
    AdminRepeat,
    AdminCorrupt,
    AdminWrongId,
    /// The fault `admin-wild`.
    GarbageReply,
    ReadDrop,
    /// The fault `completion-wild`.
    GarbageCqe,
    RequestFail,
    Rnr,
    UdLoss,
    Delay,
    /// The fault `event-wild`.
    GarbageEvents,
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

impl FaultKind {
    /// Returns whether the fault applies to an admin command.
    fn is_admin(self) -> bool {
        matches!(
            self,
            Self::AdminFail
                | Self::AdminDelay
                | Self::AdminDrop
                | Self::AdminRepeat
                | Self::AdminCorrupt
                | Self::AdminWrongId
                | Self::GarbageReply
        )
    }

    /// Returns whether the fault applies to the NIC as a whole, and not to one command or WR.
    pub(crate) fn is_device_wide(self) -> bool {
        matches!(
            self,
            Self::GarbageEvents
                | Self::Warning
                | Self::LinkDown
                | Self::LinkUp
                | Self::Unreachable
                | Self::Fatal
                | Self::Clear
        )
    }
}

/// A place in the emulated NIC where an armed fault can be injected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum InjectionPoint {
    /// An admin command is fetched. The opcode is `None` if the device does not know it.
    AdminCommand(Option<Opcode>),
    /// The driver asks the device to write a register's value to memory.
    RegisterRead,
    /// A send WQE is fetched.
    SendWr,
    /// A reliable message reaches its receiver.
    MessageArrival,
    /// A UD message leaves its sender.
    Datagram,
    /// A RoCE packet from a guest enters the switch.
    Packet,
    /// A CQE is written.
    Cqe,
}

/// A fault, as the text `KIND[,KEY=VALUE...]` describes it.
#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    pub(crate) kind: FaultKind,
    /// The index of the affected guest, where the network's first guest is 0 whatever its number.
    /// `None` means every guest.
    pub(crate) guest: Option<usize>,
    /// The affected NIC within each guest. `None` means every NIC.
    pub(crate) unit: Option<usize>,
    /// The index, counted like `guest`, of the guest that `unreachable` cuts off.
    peer: usize,
    /// How long `delay` and `admin-delay` wait.
    delay: Duration,
    /// The status with which `request-fail` completes a WR.
    status: CompStatus,
    /// The only admin command that the fault applies to, if `op=` has named one.
    opcode: Option<Opcode>,
    /// The number of the first matching operation to inject the fault into, counted from 1.
    nth: Option<u64>,
    /// How many more times to inject the fault. `None` means without end.
    count: Option<u64>,
    /// The chance that a matching operation gets the fault.
    percent: f64,
}

impl Fault {
    /// Returns whether the fault happens at once, instead of being armed.
    pub fn is_immediate(&self) -> bool {
        self.kind.is_device_wide() && self.nth.is_none()
    }

    /// Returns whether the fault applies to packets, which exist only with `--link packets`.
    pub fn needs_packets(&self) -> bool {
        matches!(
            self.kind,
            FaultKind::PacketLoss
                | FaultKind::PacketDuplicate
                | FaultKind::PacketReorder
                | FaultKind::PacketCorrupt
        )
    }

    /// Fails if the fault names a NIC that a guest with `nics_per_guest` NICs does not have.
    pub fn check_nics(self, nics_per_guest: usize) -> Result<Self, FaultError> {
        match self.unit {
            Some(unit) if unit >= nics_per_guest => Err(FaultError::Nic(unit)),
            _ => Ok(self),
        }
    }

    fn applies_at(&self, point: InjectionPoint) -> bool {
        match point {
            InjectionPoint::AdminCommand(opcode) => {
                self.kind.is_admin() && (self.opcode.is_none() || self.opcode == opcode)
            }
            InjectionPoint::RegisterRead => self.kind == FaultKind::ReadDrop,
            InjectionPoint::SendWr => {
                matches!(self.kind, FaultKind::RequestFail | FaultKind::Delay)
                    || self.kind.is_device_wide()
            }
            InjectionPoint::MessageArrival => self.kind == FaultKind::Rnr,
            InjectionPoint::Datagram => self.kind == FaultKind::UdLoss,
            InjectionPoint::Packet => self.needs_packets(),
            InjectionPoint::Cqe => self.kind == FaultKind::GarbageCqe,
        }
    }
}
