// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Writes the lines that a user reads about each mistake that `ferry run --check` finds, and merges
//! the occurrences of a mistake that come from the same place in a program.

use ferry_device::{Call, Mistake, NicName};
use ferry_protocol::check::{Caller, Finding, Identity, Place, Source, StaleUse};
use std::collections::{HashMap, hash_map::Entry};

/// A WR or an object that is involved in a mistake, with what its guest knows of it. Each
/// participant has one *call*: the program's call of a verb on that WR or object, which the report
/// names.
pub(super) struct Participant {
    nic: NicName,
    /// A description, such as "mr 0x100".
    text: String,
    /// `None` for an MR or an AH, and 0 for a WR of an SRQ.
    qp_num: Option<u32>,
    /// What the call has done to the WR or the object, such as "posted".
    action: &'static str,
    /// Who has made the call.
    pub(super) source: Source,
}

impl Participant {
    pub(super) fn new(participant: &ferry_device::Participant, source: Source) -> Self {
        let action = match participant.call {
            Call::PostSend { .. } => "posted",
            Call::ModifyQp(_) => "set up",
            Call::DeregMr(_) => "deregistered",
            Call::DestroyAh { .. } => "destroyed",
            Call::RegMr(_) => "registered",
        };
        let qp_num = match participant.call {
            Call::PostSend { qp_num, .. } | Call::ModifyQp(qp_num) => Some(qp_num),
            _ => None,
        };
        Self {
            nic: participant.nic,
            text: participant.text.clone(),
            qp_num,
            action,
            source,
        }
    }

    /// Returns the two participants, the WR and then the MR, of a use of a stale MR that the guest
    /// with the number `guest` has found. An MR is stale if its process has unmapped or replaced
    /// the registered pages.
    pub(super) fn of_stale_use(guest: usize, stale_use: StaleUse) -> [Self; 2] {
        // The guest does not report the NIC, so the name has no unit even if there are several.
        let nic = NicName { guest, unit: None };
        // QP number 0 stands for a WR that was posted to an SRQ.
        let queue = match stale_use.qp_num {
            0 => "srq".into(),
            qp_num => format!("qp {qp_num:#x}"),
        };
        let kind = if stale_use.is_receive {
            "a receive WR"
        } else {
            "a send WR"
        };
        let wr = Self {
            nic,
            text: format!("{queue}: {kind}"),
            qp_num: Some(stale_use.qp_num),
            action: "posted",
            source: Source::Known(stale_use.poster),
        };
        let mr = Self {
            nic,
            text: format!("mr {:#x}", stale_use.lkey),
            qp_num: None,
            action: "registered",
            source: Source::Known(stale_use.registrar),
        };
        [wr, mr]
    }

    fn caller(&self) -> Option<&Caller> {
        match &self.source {
            Source::Known(caller) => Some(caller),
            _ => None,
        }
    }

    /// Returns the place in a program that has made the call. The result's fields are empty if the
    /// caller is not known.
    fn place(&self) -> Place {
        let caller = self.caller().cloned().unwrap_or_default();
        Place {
            process: caller.process,
            file: caller.file,
            address: caller.address,
            function: caller.function,
        }
    }

    /// Returns a line about the WR or the object, and one about the caller, if the caller is known.
    fn lines(&self) -> Vec<String> {
        let mut first_line = format!("{} {}", self.nic, self.text);
        let Some(caller) = self.caller() else {
            return vec![first_line];
        };
        if let Some(wr_id) = caller.wr_id {
            first_line.push_str(&format!(", wr_id {wr_id:#x}"));
        }
        vec![first_line, describe_caller(self.action, caller)]
    }
}

/// Returns a line such as "  posted by ring (pid 7) in main (ring+0x1234)". The first "ring" is the
/// process's name, and the second the executable or library that has the call. The names come from
/// a guest, so their control characters are escaped.
fn describe_caller(action: &str, caller: &Caller) -> String {
    let Caller {
        process,
        pid,
        file,
        address,
        function,
        ..
    } = caller;
    let file_name = file.rsplit('/').next().unwrap_or(file).escape_debug();
    let place = match function {
        _ if file.is_empty() => String::new(),
        Some(function) => format!(" in {} ({file_name}+{address:#x})", function.escape_debug()),
        None => format!(" at {file_name}+{address:#x}"),
    };
    format!(
        "  {action} by {} (pid {pid}){place}",
        process.escape_debug()
    )
}

/// Returns what has to be equal for two occurrences of a mistake to be merged.
fn identity_of(mistake: &Mistake, participants: &[Participant]) -> Identity {
    let places: Vec<Place> = participants.iter().map(Participant::place).collect();
    // `file`, the executable or library with the call, is empty if the place in the code is not
    // known. Only the QP then tells two mistakes apart.
    let qp = match participants.first() {
        Some(first) if places[0].file.is_empty() => {
            first.qp_num.map(|qp_num| (first.nic.to_string(), qp_num))
        }
        _ => None,
    };
    Identity {
        summary: mistake.summary.into(),
        places,
        qp,
    }
}

/// Returns the finding for the first occurrence of a mistake, with a count of 0.
fn new_finding(mistake: &Mistake, participants: &[Participant], detail: String) -> Finding {
    let mut details: Vec<String> = participants.iter().flat_map(Participant::lines).collect();
    if !detail.is_empty() {
        details.push(detail);
    }
    details.push(format!("to fix it: {}", mistake.fix));
    let guest = match participants.first() {
        Some(first) => format!("guest{}", first.nic.guest),
        None => String::new(),
    };
    Finding {
        kind: mistake.check.name().into(),
        summary: mistake.summary.into(),
        guest,
        details,
        callers: participants
            .iter()
            .filter_map(Participant::caller)
            .cloned()
            .collect(),
        count: 0,
        identity: identity_of(mistake, participants),
    }
}

/// The findings that `ferry run` has not yet fetched, in the order of their first occurrences.
#[derive(Default)]
pub(super) struct Report {
    findings: Vec<Finding>,
    /// The index of each finding in `findings`.
    indices: HashMap<Identity, usize>,
}

impl Report {
    /// Adds `count` occurrences of a mistake. `detail` is a line with the addresses or values in
    /// question, or is empty. It is kept only from the first occurrence.
    pub(super) fn add(
        &mut self,
        mistake: &Mistake,
        participants: &[Participant],
        detail: String,
        count: u64,
    ) {
        let index = match self.indices.entry(identity_of(mistake, participants)) {
            Entry::Occupied(entry) => *entry.get(),
            Entry::Vacant(entry) => {
                self.findings
                    .push(new_finding(mistake, participants, detail));
                *entry.insert(self.findings.len() - 1)
            }
        };
        let finding = &mut self.findings[index];
        finding.count = finding.count.saturating_add(count);
    }

    pub(super) fn take(&mut self) -> Vec<Finding> {
        std::mem::take(self).findings
    }
}
