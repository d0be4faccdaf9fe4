// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The text that describes a fault, `KIND[,KEY=VALUE...]`: its parser and its help.

use super::{Fault, FaultKind};
use ferry_abi::{admin::Opcode, io::CompStatus};
use std::{
    fmt::{self, Write},
    ops::Range,
    time::Duration,
};

/// The highest value of the key `ms`: an hour.
const MAX_DELAY_MS: u64 = 3_600_000;
/// The highest value of the key `err`.
const MAX_STATUS: u64 = 15;
const OPCODES_PER_HELP_LINE: usize = 7;

/// What is wrong with the text that describes a fault.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum FaultError {
    #[error("there is no fault '{0}'; --fault help lists them")]
    Kind(String),
    #[error("'{0}' is not of the form KEY=VALUE")]
    Form(String),
    #[error("the fault {0} takes no '{1}'; it takes {2}")]
    Key(&'static str, String, String),
    #[error("'{value}' is no value for {key}: {expected}")]
    Value {
        key: &'static str,
        value: String,
        expected: &'static str,
    },
    #[error("the fault {0} needs {1}=")]
    Missing(&'static str, &'static str),
    #[error("there is no guest {0}")]
    Guest(usize),
    #[error("the guests have no NIC {0}")]
    Nic(usize),
}

/// A kind of fault, as users know it.
struct KindSpec {
    name: &'static str,
    kind: FaultKind,
    required_key: Option<&'static str>,
    help: &'static str,
}

const KINDS: &[KindSpec] = &[
    KindSpec {
        name: "admin-fail",
        kind: FaultKind::AdminFail,
        required_key: None,
        help: "an admin command fails, and has no effect",
    },
    KindSpec {
        name: "admin-delay",
        kind: FaultKind::AdminDelay,
        required_key: Some("ms"),
        help: "an admin command's completion is delayed",
    },
    KindSpec {
        name: "admin-drop",
        kind: FaultKind::AdminDrop,
        required_key: None,
        help: "an admin command is neither executed nor completed",
    },
    KindSpec {
        name: "admin-repeat",
        kind: FaultKind::AdminRepeat,
        required_key: None,
        help: "an admin command is completed twice",
    },
    KindSpec {
        name: "admin-corrupt",
        kind: FaultKind::AdminCorrupt,
        required_key: None,
        help: "an admin command's completion has a bad checksum",
    },
    KindSpec {
        name: "admin-wrong-id",
        kind: FaultKind::AdminWrongId,
        required_key: None,
        help: "an admin command's completion has the wrong command id",
    },
    KindSpec {
        name: "admin-wild",
        kind: FaultKind::GarbageReply,
        required_key: None,
        help: "a field of an admin command's reply is overwritten with garbage",
    },
    KindSpec {
        name: "read-drop",
        kind: FaultKind::ReadDrop,
        required_key: None,
        help: "a register read is not answered",
    },
    KindSpec {
        name: "completion-wild",
        kind: FaultKind::GarbageCqe,
        required_key: None,
        help: "a field of a CQE is overwritten with garbage",
    },
    KindSpec {
        name: "request-fail",
        kind: FaultKind::RequestFail,
        required_key: Some("err"),
        help: "a send WR completes with an error",
    },
    KindSpec {
        name: "delay",
        kind: FaultKind::Delay,
        required_key: Some("ms"),
        help: "a send WR is delayed",
    },
    KindSpec {
        name: "rnr",
        kind: FaultKind::Rnr,
        required_key: None,
        help: "an arriving reliable message finds the receiver not ready (RNR)",
    },
    KindSpec {
        name: "ud-loss",
        kind: FaultKind::UdLoss,
        required_key: None,
        help: "a UD message is lost",
    },
    KindSpec {
        name: "packet-loss",
        kind: FaultKind::PacketLoss,
        required_key: None,
        help: "a RoCE packet that the guest sends is lost",
    },
    KindSpec {
        name: "packet-duplicate",
        kind: FaultKind::PacketDuplicate,
        required_key: None,
        help: "a RoCE packet that the guest sends arrives twice",
    },
    KindSpec {
        name: "packet-reorder",
        kind: FaultKind::PacketReorder,
        required_key: None,
        help: "a RoCE packet that the guest sends arrives after the next one",
    },
    KindSpec {
        name: "packet-corrupt",
        kind: FaultKind::PacketCorrupt,
        required_key: None,
        help: "a RoCE packet that the guest sends arrives with a bit flipped",
    },
    KindSpec {
        name: "event-wild",
        kind: FaultKind::GarbageEvents,
        required_key: None,
        help: "the device reports events that are filled with garbage",
    },
    KindSpec {
        name: "warning",
        kind: FaultKind::Warning,
        required_key: None,
        help: "the device reports a warning event and a notification event",
    },
    KindSpec {
        name: "link-down",
        kind: FaultKind::LinkDown,
        required_key: None,
        help: "the guest's link goes down",
    },
    KindSpec {
        name: "unreachable",
        kind: FaultKind::Unreachable,
        required_key: Some("peer"),
        help: "the guest and one peer cannot reach each other",
    },
    KindSpec {
        name: "link-up",
        kind: FaultKind::LinkUp,
        required_key: None,
        help: "link-down and unreachable end",
    },
    KindSpec {
        name: "fatal",
        kind: FaultKind::Fatal,
        required_key: None,
        help: "the device reports a fatal error, and stops until it is reset",
    },
    KindSpec {
        name: "clear",
        kind: FaultKind::Clear,
        required_key: None,
        help: "all faults that are still armed are removed",
    },
];

/// A key that a fault can be given.
struct KeySpec {
    name: &'static str,
    help: &'static str,
}

const KEYS: &[KeySpec] = &[
    KeySpec {
        name: "guest",
        help: "the number of a guest; by default every guest",
    },
    KeySpec {
        name: "nic",
        help: "the number of a NIC within its guest; by default every NIC",
    },
    KeySpec {
        name: "nth",
        help: "the first matching operation to inject into, counted from 1",
    },
    KeySpec {
        name: "count",
        help: "how many times to inject, or 'all'; by default 1, or all with percent",
    },
    KeySpec {
        name: "percent",
        help: "the chance for each matching operation, above 0 and up to 100",
    },
    KeySpec {
        name: "op",
        help: "the name of an admin command, such as create-qp",
    },
    KeySpec {
        name: "ms",
        help: "milliseconds, up to an hour",
    },
    KeySpec {
        name: "err",
        help: "1 to 15: a vendor_err on efa, an ibv_wc_status on roce",
    },
    KeySpec {
        name: "peer",
        help: "the number of a guest",
    },
];

impl KindSpec {
    fn allowed_keys(&self) -> Vec<&'static str> {
        let mut keys = vec!["guest", "nic", "nth"];
        if !self.kind.is_device_wide() {
            keys.extend(["count", "percent"]);
        }
        if self.kind.is_admin() {
            keys.push("op");
        }
        keys.extend(self.required_key);
        keys
    }

    fn help_line(&self) -> String {
        let usage = match self.required_key {
            Some(key) => format!("{},{key}=N", self.name),
            None => self.name.into(),
        };
        format!("  {usage:20}{}\n", self.help)
    }
}

/// Prints the name that users type, such as `link-down`.
impl fmt::Display for FaultKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let spec = KINDS.iter().find(|spec| spec.kind == *self);
        f.write_str(spec.map_or("unnamed", |spec| spec.name))
    }
}

/// Returns the name that users type for an admin command: `create-qp` for `CreateQp`.
fn opcode_name(opcode: Opcode) -> String {
    // `op=` calls an event counter a counter, and a multicast group a group.
    let camel_case = format!("{opcode:?}")
        .replace("EventCounter", "Counter")
        .replace("Mcast", "Group");
    let mut name = String::new();
    for letter in camel_case.chars() {
        if letter.is_uppercase() && !name.is_empty() {
            name.push('-');
        }
        name.push(letter.to_ascii_lowercase());
    }
    name
}

/// Parses a whole number from 1 to `max`.
fn parse_positive(text: &str, max: u64) -> Option<u64> {
    let number = text.parse().ok()?;
    (1..=max).contains(&number).then_some(number)
}

fn parse_percent(text: &str) -> Option<f64> {
    let percent = text.parse().ok()?;
    (percent > 0.0 && percent <= 100.0).then_some(percent)
}

fn parse_opcode(text: &str) -> Option<Opcode> {
    let mut opcodes = Opcode::ALL.iter().copied();
    opcodes.find(|&opcode| opcode_name(opcode) == text)
}

/// Turns a guest's number, as users type it, into its index from 0. `guests` is the range of the
/// network's guest numbers, which need not start at 0.
fn guest_index(number: usize, guests: &Range<usize>) -> Result<usize, FaultError> {
    if !guests.contains(&number) {
        return Err(FaultError::Guest(number));
    }
    Ok(number - guests.start)
}

impl Fault {
    /// Returns the text of `--fault help`.
    pub fn help() -> String {
        let mut text = String::from("A fault is KIND[,KEY=VALUE...].\n");
        text.push_str("\nKinds that are armed, and then injected into a matching operation:\n");
        for spec in KINDS.iter().filter(|spec| !spec.kind.is_device_wide()) {
            text.push_str(&spec.help_line());
        }
        text.push_str("\nKinds that happen at once, or with nth=N at the Nth send WR:\n");
        for spec in KINDS.iter().filter(|spec| spec.kind.is_device_wide()) {
            text.push_str(&spec.help_line());
        }
        text.push_str("\nKeys:\n");
        for key in KEYS {
            let _ = writeln!(text, "  {:20}{}", key.name, key.help);
        }
        text.push_str("\nAdmin commands:\n");
        for line in Opcode::ALL.chunks(OPCODES_PER_HELP_LINE) {
            let names: Vec<String> = line.iter().copied().map(opcode_name).collect();
            let _ = writeln!(text, "  {}", names.join(" "));
        }
        text
    }

    /// Sets one of [`KEYS`]. Returns `None` if `value` is not valid for the key.
    fn set(&mut self, key: &str, value: &str) -> Option<()> {
        match key {
            "guest" => self.guest = Some(value.parse().ok()?),
            "nic" => self.unit = Some(value.parse().ok()?),
            "peer" => self.peer = value.parse().ok()?,
            "nth" => self.nth = Some(parse_positive(value, u64::MAX)?),
            "count" if value == "all" => self.count = None,
            "count" => self.count = Some(parse_positive(value, u64::MAX)?),
            "percent" => self.percent = parse_percent(value)?,
            "ms" => self.delay = Duration::from_millis(parse_positive(value, MAX_DELAY_MS)?),
            "err" => self.status = CompStatus::from_raw(parse_positive(value, MAX_STATUS)? as u8)?,
            "op" => self.opcode = Some(parse_opcode(value)?),
            _ => return None,
        }
        Some(())
    }

    /// Parses a fault for a network whose guests have the numbers `guests`.
    pub fn parse(text: &str, guests: Range<usize>) -> Result<Self, FaultError> {
        let text = text.to_lowercase();
        let mut fields = text.split(',').map(str::trim);
        let kind_name = fields.next().unwrap_or_default();
        let Some(spec) = KINDS.iter().find(|spec| spec.name == kind_name) else {
            return Err(FaultError::Kind(kind_name.into()));
        };
        // These are the defaults. `peer`, `delay` and `status` matter only to the kinds of fault
        // that require their keys.
        let mut fault = Self {
            kind: spec.kind,
            guest: None,
            unit: None,
            peer: guests.start,
            delay: Duration::ZERO,
            status: CompStatus::LocalErrorQpInternalError,
            opcode: None,
            nth: None,
            count: Some(1),
            percent: 100.0,
        };

        let allowed_keys = spec.allowed_keys();
        let mut given_keys = Vec::new();
        for assignment in fields {
            let Some((name, value)) = assignment.split_once('=') else {
                return Err(FaultError::Form(assignment.into()));
            };
            let known_key = KEYS.iter().find(|key| key.name == name);
            let Some(key) = known_key.filter(|key| allowed_keys.contains(&key.name)) else {
                let allowed = allowed_keys.join(", ");
                return Err(FaultError::Key(spec.name, name.into(), allowed));
            };
            fault
                .set(key.name, value)
                .ok_or_else(|| FaultError::Value {
                    key: key.name,
                    value: value.into(),
                    expected: key.help,
                })?;
            given_keys.push(key.name);
        }
        if given_keys.contains(&"percent") && !given_keys.contains(&"count") {
            fault.count = None;
        }
        if let Some(number) = fault.guest {
            fault.guest = Some(guest_index(number, &guests)?);
        }
        fault.peer = guest_index(fault.peer, &guests)?;
        match spec.required_key {
            Some(key) if !given_keys.contains(&key) => Err(FaultError::Missing(spec.name, key)),
            _ => Ok(fault),
        }
    }
}
