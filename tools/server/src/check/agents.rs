// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The connections to the guests' agents, which know the verbs calls that each program has made.
//!
//! An *agent* is Ferry's process in a guest. Under `ferry run --check`, each *finding* of a mistake
//! has *participants*, the WRs and objects involved. The agents tell which process and function
//! made the call behind each participant.

use anyhow::Result;
use ferry_device::{Call, Finding, Participant};
use ferry_protocol::{
    channel,
    check::{self as protocol, BATCH, Lookup, Question, Source},
    run_dir,
};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use std::{
    collections::{BTreeMap, HashMap, HashSet},
    os::unix::net::{UnixListener, UnixStream},
    path::Path,
    sync::Arc,
    thread,
};

/// The stream to one guest's agent, or `None` while the guest is down.
type Connection = Arc<Mutex<Option<UnixStream>>>;

/// The connections, by guest number.
pub(super) struct Agents(BTreeMap<usize, Connection>);

/// The agents' answers on who has made which call, by guest number and lookup.
pub(super) struct Sources(HashMap<(usize, Lookup), Source>);

impl Sources {
    /// Returns who has made the call of one `participant` of `finding`.
    pub(super) fn of(&self, finding: &Finding, participant: &Participant) -> Source {
        let key = (participant.nic.guest, lookup_for(finding, participant));
        self.0.get(&key).cloned().unwrap_or(Source::Unknown)
    }
}

/// Converts a call from the type of the crate `ferry-device` to that of the agents' protocol.
fn to_protocol(call: Call) -> protocol::Call {
    match call {
        Call::PostSend {
            qp_num,
            ordinal,
            address,
        } => protocol::Call::PostSend {
            qp_num,
            ordinal,
            address,
        },
        Call::ModifyQp(qp_num) => protocol::Call::ModifyQp(qp_num),
        Call::DeregMr(key) => protocol::Call::DeregMr(key),
        Call::DestroyAh { ah, qp_num } => protocol::Call::DestroyAh { ah, qp_num },
        Call::RegMr(key) => protocol::Call::RegMr(key),
    }
}

/// Returns what to ask a guest about one `participant` of `finding`.
fn lookup_for(finding: &Finding, participant: &Participant) -> Lookup {
    // MR keys and AH numbers are reused. So if an object was destroyed while a WR of the same NIC
    // was using it, only a call after the post of that WR can be the one that destroyed it.
    let is_destruction = matches!(participant.call, Call::DeregMr(_) | Call::DestroyAh { .. });
    let first = &finding.participants[0];
    let follows_post = matches!(first.call, Call::PostSend { .. }) && first.nic == participant.nic;
    Lookup {
        call: to_protocol(participant.call),
        after: (is_destruction && follows_post).then(|| to_protocol(first.call)),
    }
}

impl Agents {
    /// Listens in `dir` for the agent of each guest that has emulated NICs. A guest's *index*
    /// counts from 0, and selects its entry of `is_emulated` and its socket. Its *number* is
    /// `first_guest` plus its index.
    pub(super) fn listen(dir: &Path, first_guest: usize, is_emulated: &[bool]) -> Result<Self> {
        let mut connections = BTreeMap::new();
        for index in (0..is_emulated.len()).filter(|&index| is_emulated[index]) {
            let listener = UnixListener::bind(dir.join(run_dir::check_socket(index)))?;
            let connection = Connection::default();
            connections.insert(first_guest + index, connection.clone());
            thread::spawn(move || {
                // A guest that is booted again connects again.
                for stream in listener.incoming() {
                    *connection.lock() = stream.ok();
                }
            });
        }
        Ok(Self(connections))
    }

    /// Returns the numbers of the guests that are checked.
    pub(super) fn guests(&self) -> Vec<usize> {
        self.0.keys().copied().collect()
    }

    /// Asks a guest's agent, and returns the answer, or `None` if the guest is down.
    ///
    /// There is no timeout, since a question that is given up may be a mistake that goes
    /// unreported. `ferry run` has its own limit on the wait.
    pub(super) fn ask<T: DeserializeOwned>(&self, guest: usize, question: Question) -> Option<T> {
        let mut connection = self.0.get(&guest)?.lock();
        // The stream is put back only if it still works.
        let mut stream = connection.take()?;
        channel::send(&stream, &question).ok()?;
        let answer = channel::receive(&mut stream)?;
        *connection = Some(stream);
        Some(answer)
    }

    /// Asks who has made the calls of all `findings`. The calls are asked about together, and each
    /// only once, since a program that errs in a loop is much faster than a question to its guest.
    pub(super) fn find_sources(&self, findings: &[Finding]) -> Sources {
        let mut lookups_by_guest = BTreeMap::<usize, HashSet<Lookup>>::new();
        for finding in findings {
            for participant in &finding.participants {
                let lookups = lookups_by_guest.entry(participant.nic.guest).or_default();
                lookups.insert(lookup_for(finding, participant));
            }
        }
        let mut sources = HashMap::new();
        for (guest, lookups) in lookups_by_guest {
            let lookups: Vec<Lookup> = lookups.into_iter().collect();
            // `BATCH` is the most entries that one message may have.
            for batch in lookups.chunks(BATCH) {
                let answers: Vec<Source> = self
                    .ask(guest, Question::Sources(batch.into()))
                    .unwrap_or_default();
                // An agent answers in the order of the lookups.
                for (&lookup, source) in batch.iter().zip(answers) {
                    sources.insert((guest, lookup), source);
                }
            }
        }
        Sources(sources)
    }

    /// Tells each agent that no more questions will come about the time before the previous call of
    /// this method. The agent may then delete its records of processes that had exited.
    pub(super) fn sweep(&self) {
        for connection in self.0.values() {
            if let Some(stream) = &*connection.lock() {
                // A guest that is down has nothing to sweep.
                let _ = channel::send(stream, &Question::Sweep);
            }
        }
    }
}
