// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `--check` in a guest: has programs keep journals, and answers the device from those.

mod journal;
mod symbols;

use super::{retry::retry, virtio_port::open_port};
use anyhow::Result;
use ferry_protocol::{
    channel,
    check::{self, BATCH, Call, Lookup, Question, Source, StaleUse},
};
use journal::{Journal, Kind, Record, Sweeper};
use std::{
    fs::{self, File, Permissions},
    io::{self, Write},
    os::unix::fs::{FileExt, PermissionsExt},
    thread,
};
use symbols::Symbols;

const LIBRARY: &str = "/run/ferry/check/libferry-check.so";
const PAGE: u64 = 4096;
/// Of a long request, so many pages are compared.
const MOST_PAGES: usize = 4096;

/// A record, and the journal that it is from.
type Found<'a> = (&'a Journal, Record);

/// The newest of the records that `find` gets from the journals.
fn newest(journals: &[Journal], find: impl Fn(&Journal) -> Option<Record>) -> Option<Found<'_>> {
    let each = journals
        .iter()
        .filter_map(|journal| Some((journal, find(journal)?)));
    each.max_by_key(|(_, record)| record.time)
}

/// The newest call of any process about the object with this number.
fn last_call(journals: &[Journal], kind: Kind, number: u32) -> Option<Found<'_>> {
    newest(journals, |journal| journal.call(kind, number.into()))
}

fn post(journals: &[Journal], call: Call) -> Option<Found<'_>> {
    let Call::Post {
        qp,
        ordinal,
        address,
    } = call
    else {
        return None;
    };
    newest(journals, |journal| {
        // That is quicker than to read all the posts of a process that never had the QP.
        journal.call(Kind::Modify, qp.into())?;
        journal.post(qp, ordinal, address)
    })
}

fn source(journals: &[Journal], lookup: Lookup, symbols: &mut Symbols) -> Source {
    let since = lookup
        .after
        .and_then(|call| post(journals, call))
        .map_or(0, |(_, it)| it.time);
    let destroyer =
        |kind, number| last_call(journals, kind, number).filter(|(_, it)| it.time >= since);
    let found = match lookup.call {
        call @ Call::Post { .. } => post(journals, call),
        Call::Modify(qp) => last_call(journals, Kind::Modify, qp),
        Call::Register(key) => last_call(journals, Kind::Register, key),
        Call::Deregister(key) => destroyer(Kind::Deregister, key),
        Call::DestroyAh { ah, .. } => destroyer(Kind::DestroyAh, ah.into()),
    };
    if let Some((journal, record)) = found {
        return Source::Known(journal.caller(&record, symbols));
    }
    // A process that has a journal would have noted the call, had the process made it.
    let clean_up = |kind, number| last_call(journals, kind, number).map(|_| Source::CleanUp);
    let guess = match lookup.call {
        Call::Post { qp, .. } => {
            last_call(journals, Kind::Modify, qp).map(|(owner, _)| Source::Known(owner.process()))
        }
        Call::Deregister(key) => clean_up(Kind::Register, key),
        Call::DestroyAh { qp, .. } => clean_up(Kind::Modify, qp),
        Call::Modify(_) | Call::Register(_) => None,
    };
    guess.unwrap_or(Source::Unknown)
}

fn unmapped(journals: &[Journal], key: u32, address: u64, parts: &[(u64, u64)]) -> Option<u64> {
    const PRESENT: u64 = 1 << 63;
    const FRAME: u64 = (1 << 55) - 1;
    let (journal, record) = newest(journals, |journal| journal.region(key))?;
    let [_, iova, base, is_pinned, ..] = record.words;
    if is_pinned == 0 {
        return None;
    }
    // Behind an IOMMU, a DMA address says nothing of the page. With several NICs, nor does a key.
    let count = |dir| fs::read_dir(dir).map_or(0, Iterator::count);
    let has_frames = count("/sys/class/iommu") == 0;
    (count("/sys/class/infiniband") == 1).then_some(())?;
    let start = address.wrapping_sub(iova).wrapping_add(base);
    let frames = parts
        .iter()
        .flat_map(|&(at, length)| at / PAGE..at.saturating_add(length).div_ceil(PAGE));
    let frames = Vec::from_iter(frames.take(MOST_PAGES));
    let mut entries = vec![0u64; frames.len()];
    let pagemap = File::open(format!("/proc/{}/pagemap", journal.process().pid)).ok()?;
    pagemap
        .read_exact_at(
            zerocopy::IntoBytes::as_mut_bytes(&mut entries[..]),
            start / PAGE * 8,
        )
        .ok()?;
    let is_stale = |(entry, frame): (&u64, u64)| {
        entry & PRESENT == 0 || (has_frames && entry & FRAME != frame)
    };
    let page = entries.iter().zip(frames).position(is_stale)?;
    Some(start.max((start / PAGE + page as u64) * PAGE))
}

fn stale_uses(journals: &[Journal], symbols: &mut Symbols) -> Vec<StaleUse> {
    let mut found = Vec::new();
    for journal in journals {
        for record in journal.stale_uses() {
            let [_, key, address, count, registrar @ ..] = record.words;
            found.push(StaleUse {
                is_receive: record.is(Kind::StaleReceive),
                qp: record.qp,
                key: key as u32,
                address,
                count,
                poster: journal.caller(record, symbols),
                registrar: journal.locate(registrar, symbols),
            });
        }
        journal.remove();
        if found.len() >= BATCH {
            break;
        }
    }
    found
}

fn polled(journals: &[Journal], qp: u32, is_send: bool) -> Option<u64> {
    let (journal, record) = last_call(journals, Kind::Modify, qp)?;
    let [send_cq, recv_cq, ..] = record.words;
    journal.polled(if is_send { send_cq } else { recv_cq })
}

fn serve(port: &File) -> io::Result<()> {
    let mut symbols = Symbols::default();
    let mut sweeper = Sweeper::default();
    while let Some(question) = channel::receive(&mut &*port) {
        match question {
            Question::Sources(lookups) => {
                let journals = Journal::all();
                let each = lookups
                    .into_iter()
                    .map(|it| source(&journals, it, &mut symbols));
                channel::send(port, &Vec::from_iter(each))?
            }
            Question::Unmapped {
                key,
                address,
                parts,
            } => channel::send(port, &unmapped(&Journal::all(), key, address, &parts))?,
            Question::Polled { qp, is_send } => {
                channel::send(port, &polled(&Journal::all(), qp, is_send))?
            }
            Question::StaleUses => channel::send(port, &stale_uses(&Journal::all(), &mut symbols))?,
            Question::Sweep => sweeper.sweep(),
        }
        symbols.close_files();
    }
    Ok(())
}

/// Returns what has to be in the programs' environment.
pub(super) fn start() -> Result<[(&'static str, String); 1]> {
    fs::create_dir_all(journal::DIRECTORY)?;
    fs::set_permissions(journal::DIRECTORY, Permissions::from_mode(0o1777))?;
    fs::write(
        LIBRARY,
        include_bytes!(concat!(env!("OUT_DIR"), "/preload.so")),
    )?;
    // Unlike LD_PRELOAD, this holds whatever a launcher does to the environment.
    let mut list = File::options()
        .create(true)
        .append(true)
        .open("/etc/ld.so.preload")?;
    writeln!(list, "\n{LIBRARY}")?;

    let port = retry(io::ErrorKind::NotFound, || open_port(check::PORT))?;
    thread::spawn(move || {
        // A request may be waiting for the answer, while its program spins.
        let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), -20);
        serve(&port)
    });
    // AddressSanitizer would refuse to start after another library.
    Ok([("ASAN_OPTIONS", "verify_asan_link_order=0".into())])
}
