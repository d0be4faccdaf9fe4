// SPDX-License-Identifier: GPL-2.0

//! `--check` in a guest: has programs keep journals, and answers the device from those.

mod journal;
mod symbols;

use crate::{
    channel,
    check::{self, Question, Source, StaleUse},
};
use anyhow::Result;
use ferry_device::Call;
use journal::{Journal, Kind, Record, Ring};
use std::{
    fs::{self, File, Permissions},
    io::{self, Write},
    os::unix::fs::{FileExt, PermissionsExt},
    thread,
    time::Duration,
};
use symbols::Symbols;

const LIBRARY: &str = "/run/ferry/check/libferry-check.so";
const PAGE: u64 = 4096;
/// Of a long request, so many pages are compared.
const MOST_PAGES: usize = 4096;
const SWEEP_INTERVAL: Duration = Duration::from_secs(2);

/// The newest record of any process that is `wanted`.
fn find(
    journals: &[Journal],
    ring: Ring,
    wanted: impl Fn(&Record) -> bool,
) -> Option<(&Journal, Record)> {
    let each = journals.iter().filter_map(|journal| Some((journal, journal.find(ring, &wanted)?)));
    each.max_by_key(|(_, record)| record.time)
}

fn setter(journals: &[Journal], qp: u32) -> Option<(&Journal, Record)> {
    find(journals, Ring::Calls, |it| it.is(Kind::Modify) && it.qp == qp)
}

fn registrar(journals: &[Journal], key: u32) -> Option<(&Journal, Record)> {
    find(journals, Ring::Calls, |it| it.is(Kind::Register) && it.words[0] == u64::from(key))
}

/// `since` is the time of the last post that was found. Only a later call can be the one to blame.
fn source(journals: &[Journal], call: Call, since: &mut u64, symbols: &mut Symbols) -> Source {
    let destroyer = |owner: Option<(&'_ Journal, Record)>, kind, key: u32| {
        let wanted =
            |it: &Record| it.is(kind) && it.words[0] == u64::from(key) && it.time >= *since;
        match find(journals, Ring::Calls, wanted) {
            None if owner.is_some() => Err(Source::CleanUp),
            found => found.ok_or(Source::Unknown),
        }
    };
    let found = match call {
        Call::Post { qp, ordinal, address } => {
            let is_it = |it: &Record| it.qp == qp && it.words[1..3] == [ordinal, address];
            let found = find(journals, Ring::Posts, is_it);
            *since = found.map_or(0, |(_, record)| record.time);
            match (found, setter(journals, qp)) {
                (None, Some((journal, _))) => return Source::Known(journal.process()),
                _ => found.ok_or(Source::Unknown),
            }
        }
        Call::Modify(qp) => setter(journals, qp).ok_or(Source::Unknown),
        Call::Register(key) => registrar(journals, key).ok_or(Source::Unknown),
        Call::Deregister(key) => destroyer(registrar(journals, key), Kind::Deregister, key),
        Call::DestroyAh(qp) => destroyer(setter(journals, qp), Kind::DestroyAh, 0),
    };
    found.map_or_else(|it| it, |(journal, record)| Source::Known(journal.caller(&record, symbols)))
}

fn unmapped(journals: &[Journal], key: u32, address: u64, parts: &[(u64, u64)]) -> Option<u64> {
    const PRESENT: u64 = 1 << 63;
    const FRAME: u64 = (1 << 55) - 1;
    let is_about_it = |it: &Record| {
        (it.is(Kind::Register) || it.is(Kind::Deregister)) && it.words[0] == u64::from(key)
    };
    let (journal, record) =
        find(journals, Ring::Calls, is_about_it).filter(|(_, it)| it.is(Kind::Register))?;
    // Behind an IOMMU, a DMA address says nothing of the page. With several NICs, nor does a key.
    let count = |dir| fs::read_dir(dir).map_or(0, Iterator::count);
    let has_frames = count("/sys/class/iommu") == 0;
    (count("/sys/class/infiniband") == 1).then_some(())?;
    let start = address.wrapping_sub(record.words[1]).wrapping_add(record.words[2]);
    let frames =
        parts.iter().flat_map(|&(at, length)| at / PAGE..at.saturating_add(length).div_ceil(PAGE));
    let frames = Vec::from_iter(frames.take(MOST_PAGES));
    let mut entries = vec![0u64; frames.len()];
    let pagemap = File::open(format!("/proc/{}/pagemap", journal.process().pid)).ok()?;
    pagemap
        .read_exact_at(zerocopy::IntoBytes::as_mut_bytes(&mut entries[..]), start / PAGE * 8)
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
            let ([_, key, address, count], own) = (record.words, std::slice::from_ref(journal));
            found.push(StaleUse {
                is_receive: record.is(Kind::StaleReceive),
                qp: record.qp,
                key: key as u32,
                address,
                count,
                poster: journal.caller(&record, symbols),
                registrar: source(own, Call::Register(key as u32), &mut 0, symbols),
            });
        }
        journal.remove();
    }
    found
}

fn answer(question: Question, port: &File, symbols: &mut Symbols) -> io::Result<()> {
    let journals = Journal::all();
    match question {
        Question::Sources(calls) => {
            let mut since = 0;
            let each = calls.into_iter().map(|call| source(&journals, call.0, &mut since, symbols));
            channel::send(port, &Vec::from_iter(each))
        }
        Question::Unmapped { key, address, parts } => {
            channel::send(port, &unmapped(&journals, key, address, &parts))
        }
        Question::Polled { qp, is_send } => {
            let polled = |(journal, record): (&Journal, Record)| {
                journal.polled(record.words[usize::from(!is_send)])
            };
            channel::send(port, &setter(&journals, qp).and_then(polled))
        }
        Question::StaleUses => channel::send(port, &stale_uses(&journals, symbols)),
    }
}

/// Returns what has to be in the programs' environment.
pub(super) fn start() -> Result<[(&'static str, String); 1]> {
    fs::create_dir_all(journal::DIRECTORY)?;
    fs::set_permissions(journal::DIRECTORY, Permissions::from_mode(0o1777))?;
    fs::write(LIBRARY, include_bytes!(concat!(env!("OUT_DIR"), "/preload.so")))?;
    // Unlike LD_PRELOAD, this holds whatever a launcher does to the environment.
    let mut list = File::options().create(true).append(true).open("/etc/ld.so.preload")?;
    writeln!(list, "\n{LIBRARY}")?;

    let port = super::retry(io::ErrorKind::NotFound, || super::open_port(check::PORT))?;
    thread::spawn(move || {
        // A request may be waiting for the answer, while its program spins.
        let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), -20);
        let mut symbols = Symbols::default();
        std::iter::from_fn(|| channel::receive(&mut &port))
            .try_for_each(|it| answer(it, &port, &mut symbols))
    });
    thread::spawn(|| {
        loop {
            thread::sleep(SWEEP_INTERVAL);
            Journal::sweep();
        }
    });
    // AddressSanitizer would refuse to start after another library.
    Ok([("ASAN_OPTIONS", "verify_asan_link_order=0".into())])
}
