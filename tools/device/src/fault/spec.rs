// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The words that describe a fault.

use super::{Fault, Kind};
use ferry_abi::{admin::Opcode, io::CompStatus};
use std::{fmt::Write, ops::Range, time::Duration};

/// What is wrong with a fault's description.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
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

/// Each kind's name, the key that it cannot do without, and its meaning.
const KINDS: &[(&str, Kind, Option<&str>, &str)] = &[
    (
        "admin-fail",
        Kind::AdminFail,
        None,
        "an admin command fails, and does nothing",
    ),
    (
        "admin-delay",
        Kind::AdminDelay,
        Some("ms"),
        "its completion comes late",
    ),
    (
        "admin-drop",
        Kind::AdminDrop,
        None,
        "it is neither carried out nor completed",
    ),
    (
        "admin-repeat",
        Kind::AdminRepeat,
        None,
        "its completion comes twice",
    ),
    (
        "admin-corrupt",
        Kind::AdminCorrupt,
        None,
        "its completion has a bad checksum",
    ),
    (
        "admin-wrong-id",
        Kind::AdminWrongId,
        None,
        "its completion names another command",
    ),
    (
        "admin-wild",
        Kind::AdminWild,
        None,
        "a field of its reply holds a wild value",
    ),
    (
        "read-drop",
        Kind::ReadDrop,
        None,
        "a register read is not answered",
    ),
    (
        "completion-wild",
        Kind::CompletionWild,
        None,
        "a field of a CQ entry holds a wild value",
    ),
    (
        "request-fail",
        Kind::RequestFail,
        Some("err"),
        "a send request fails",
    ),
    (
        "delay",
        Kind::Delay,
        Some("ms"),
        "a send request is held back",
    ),
    (
        "rnr",
        Kind::Rnr,
        None,
        "an arriving reliable message finds the receiver not ready",
    ),
    ("ud-loss", Kind::UdLoss, None, "a UD message is lost"),
    (
        "packet-loss",
        Kind::PacketLoss,
        None,
        "a RoCE packet that the guest sends is lost",
    ),
    (
        "packet-duplicate",
        Kind::PacketDuplicate,
        None,
        "it arrives twice",
    ),
    (
        "packet-reorder",
        Kind::PacketReorder,
        None,
        "it arrives after the next one",
    ),
    (
        "packet-corrupt",
        Kind::PacketCorrupt,
        None,
        "it arrives with a bit flipped",
    ),
    (
        "event-wild",
        Kind::EventWild,
        None,
        "the device reports events that make no sense",
    ),
    (
        "warning",
        Kind::Warning,
        None,
        "the device reports a warning and a notification",
    ),
    (
        "link-down",
        Kind::LinkDown,
        None,
        "the guest can reach no one",
    ),
    (
        "unreachable",
        Kind::Unreachable,
        Some("peer"),
        "the guest and one peer lose each other",
    ),
    (
        "link-up",
        Kind::LinkUp,
        None,
        "ends link-down and unreachable",
    ),
    (
        "fatal",
        Kind::Fatal,
        None,
        "the device fails, until it is reset",
    ),
    (
        "clear",
        Kind::Clear,
        None,
        "drops the faults that are waiting",
    ),
];

const KEYS: &[(&str, &str)] = &[
    ("guest", "a guest's number; by default every guest"),
    ("nic", "a NIC's number in its guest; by default every NIC"),
    ("nth", "the first occasion to strike at, counted from 1"),
    (
        "count",
        "how often to strike, or 'all'; by default once, or all with percent",
    ),
    (
        "percent",
        "the chance of striking at an occasion, above 0 and up to 100",
    ),
    ("op", "an admin command's name, such as create-qp"),
    ("ms", "milliseconds, up to an hour"),
    (
        "err",
        "1 to 15: a vendor_err on efa, an ibv_wc_status on roce",
    ),
    ("peer", "a guest's number"),
];

/// The name that `op=` has for an admin command: `create-qp` for `CreateQp`.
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

impl Fault {
    /// Lists the kinds and the keys.
    pub fn help() -> String {
        let mut text = String::from("A fault is KIND[,KEY=VALUE...].\n");
        let headings = [
            (false, "Kinds that wait for an occasion:"),
            (
                true,
                "Kinds that happen at once, or with nth= at that send request:",
            ),
        ];
        for (event, heading) in headings {
            let _ = writeln!(text, "\n{heading}");
            for (name, _, needs, help) in KINDS.iter().filter(|kind| kind.1.is_event() == event) {
                let usage = needs.map_or(name.to_string(), |key| format!("{name},{key}=N"));
                let _ = writeln!(text, "  {usage:20}{help}");
            }
        }
        text.push_str("\nKeys:\n");
        for (key, help) in KEYS {
            let _ = writeln!(text, "  {key:20}{help}");
        }
        text.push_str("\nAdmin commands:\n");
        for line in Opcode::ALL.chunks(7) {
            let names: Vec<String> = line.iter().copied().map(opcode_name).collect();
            let _ = writeln!(text, "  {}", names.join(" "));
        }
        text
    }

    fn set(&mut self, key: &str, value: &str) -> Option<()> {
        let positive = || value.parse().ok().filter(|&number: &u64| number > 0);
        match key {
            "guest" => self.guest = Some(value.parse().ok()?),
            "nic" => self.unit = Some(value.parse().ok()?),
            "peer" => self.peer = value.parse().ok()?,
            "nth" => self.nth = Some(positive()?),
            "count" if value == "all" => self.count = None,
            "count" => self.count = Some(positive()?),
            "percent" => self.percent = value.parse().ok().filter(|p| *p > 0.0 && *p <= 100.0)?,
            "ms" => self.delay = Duration::from_millis(positive().filter(|&ms| ms <= 3_600_000)?),
            "err" => {
                self.outcome = CompStatus::from_raw(positive().filter(|&err| err <= 15)? as u8)?
            }
            _ => self.opcode = Some(*Opcode::ALL.iter().find(|&&op| opcode_name(op) == value)?),
        }
        Some(())
    }

    /// Reads a fault for a network whose NICs belong to `guests`.
    pub fn parse(text: &str, guests: Range<usize>) -> Result<Self, FaultError> {
        let text = text.to_lowercase();
        let mut words = text.split(',').map(str::trim);
        let first = words.next().unwrap_or_default();
        let &(name, kind, needs, _) = (KINDS.iter().find(|kind| kind.0 == first))
            .ok_or_else(|| FaultError::Kind(first.into()))?;
        let mut allowed = vec!["guest", "nic", "nth"];
        allowed.extend(
            (!kind.is_event())
                .then_some(["count", "percent"])
                .into_iter()
                .flatten(),
        );
        allowed.extend(kind.is_admin().then_some("op").into_iter().chain(needs));

        let mut fault = Self {
            kind,
            guest: None,
            unit: None,
            peer: guests.start,
            delay: Duration::ZERO,
            outcome: CompStatus::LocalErrorQpInternalError,
            opcode: None,
            nth: None,
            count: Some(1),
            percent: 100.0,
        };
        let mut given = Vec::new();
        for word in words {
            let (key, value) = word
                .split_once('=')
                .ok_or_else(|| FaultError::Form(word.into()))?;
            let &(key, expected) = (KEYS.iter().find(|k| k.0 == key && allowed.contains(&key)))
                .ok_or_else(|| FaultError::Key(name, key.into(), allowed.join(", ")))?;
            (fault.set(key, value)).ok_or_else(|| FaultError::Value {
                key,
                value: value.into(),
                expected,
            })?;
            given.push(key);
        }
        if given.contains(&"percent") && !given.contains(&"count") {
            fault.count = None;
        }
        let nic = |guest| {
            guests
                .contains(&guest)
                .then(|| guest - guests.start)
                .ok_or(FaultError::Guest(guest))
        };
        (fault.guest, fault.peer) = (fault.guest.map(nic).transpose()?, nic(fault.peer)?);
        match needs {
            Some(key) if !given.contains(&key) => Err(FaultError::Missing(name, key)),
            _ => Ok(fault),
        }
    }
}
