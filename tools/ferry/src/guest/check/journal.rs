// SPDX-License-Identifier: GPL-2.0

//! Reads what the preloaded library has noted for a process. `preload/preload.h` has the meanings.

use super::symbols::Symbols;
use crate::check::Caller;
use std::{
    fs::{self, File},
    mem::offset_of,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};
use zerocopy::{FromBytes, IntoBytes};
use zerocopy_derive::{FromBytes, IntoBytes};

pub(super) const DIRECTORY: &str = "/run/ferry/check/journals";
/// Those of the latest processes are kept, since the device may still ask about them.
const KEPT: usize = 32;
const SITES: usize = 256;
const CQS: usize = 4096;
const STALE_USES: usize = 64;
const CALLS: usize = 4096;
const POSTS: usize = 16384;
/// Records that are read at once.
const BATCH: usize = 256;

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Post = 1,
    Modify,
    Register,
    Deregister,
    DestroyAh,
    StaleRequest,
    StaleReceive,
}

#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
pub(super) struct Record {
    kind: u32,
    pub(super) qp: u32,
    pub(super) time: u64,
    callers: [u64; 2],
    pub(super) words: [u64; 4],
}

impl Record {
    pub(super) fn is(&self, kind: Kind) -> bool {
        self.kind == kind as u32
    }
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Site {
    address: u64,
    base: u64,
    path: [u8; 240],
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Header {
    name: [u8; 16],
    pid: u64,
    /// For each [`Ring`].
    counts: [u64; 2],
}

#[repr(C)]
struct Layout {
    header: Header,
    sites: [Site; SITES],
    polled: [u64; CQS],
    stale: [Record; STALE_USES],
    calls: [Record; CALLS],
    posts: [Record; POSTS],
}

#[derive(Clone, Copy)]
pub(super) enum Ring {
    Calls,
    Posts,
}

pub(super) struct Journal {
    path: PathBuf,
    file: File,
    header: Header,
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or(bytes)).into()
}

/// Oldest first.
fn paths() -> Vec<PathBuf> {
    let entries = fs::read_dir(DIRECTORY).into_iter().flatten().flatten();
    let mut paths = Vec::from_iter(entries.map(|entry| entry.path()));
    paths.sort();
    paths
}

impl Journal {
    fn open(path: PathBuf) -> Option<Self> {
        let file = File::open(&path).ok()?;
        Some(Self { header: Header::read_from_io(&file).ok()?, path, file })
    }

    pub(super) fn all() -> Vec<Self> {
        paths().into_iter().filter_map(Self::open).collect()
    }

    /// Removes the older ones of processes that have ended with nothing to report.
    pub(super) fn sweep() {
        let old = paths().into_iter().rev().skip(KEPT).filter_map(Self::open);
        let ended = old.filter(|it| !Path::new(&format!("/proc/{}", it.header.pid)).exists());
        ended.filter(|it| it.stale_uses().is_empty()).for_each(|it| it.remove());
    }

    pub(super) fn remove(&self) {
        let _ = fs::remove_file(&self.path);
    }

    /// Entries of the array at `offset`, from `first`. There are none if the file is too short.
    fn read<T: FromBytes + IntoBytes>(&self, offset: usize, first: usize, count: usize) -> Vec<T> {
        let mut entries = Vec::from_iter((0..count).map(|_| T::new_zeroed()));
        let read = self
            .file
            .read_exact_at(entries.as_mut_bytes(), (offset + first * size_of::<T>()) as u64);
        read.map_or(Vec::new(), |()| entries)
    }

    /// The newest that is `wanted`.
    pub(super) fn find(&self, ring: Ring, wanted: impl Fn(&Record) -> bool) -> Option<Record> {
        let (offset, size) = match ring {
            Ring::Calls => (offset_of!(Layout, calls), CALLS),
            Ring::Posts => (offset_of!(Layout, posts), POSTS),
        };
        let mut end = self.header.counts[ring as usize] as usize;
        let oldest = end.saturating_sub(size);
        while end > oldest {
            let start = ((end - 1) / BATCH * BATCH).max(oldest);
            let batch: Vec<Record> = self.read(offset, start % size, end - start);
            if let Some(found) = batch.into_iter().rfind(&wanted) {
                return Some(found);
            }
            end = start;
        }
        None
    }

    pub(super) fn stale_uses(&self) -> Vec<Record> {
        let mut all: Vec<Record> = self.read(offset_of!(Layout, stale), 0, STALE_USES);
        all.retain(|record| record.is(Kind::StaleRequest) || record.is(Kind::StaleReceive));
        all
    }

    pub(super) fn polled(&self, place: u64) -> Option<u64> {
        let place = usize::try_from(place).ok().filter(|&place| place < CQS)?;
        self.read(offset_of!(Layout, polled), place, 1).pop().filter(|&count| count != u64::MAX)
    }

    pub(super) fn process(&self) -> Caller {
        Caller { process: text(&self.header.name), pid: self.header.pid, ..Default::default() }
    }

    pub(super) fn caller(&self, record: &Record, symbols: &mut Symbols) -> Caller {
        let sites: Vec<Site> = self.read(offset_of!(Layout, sites), 0, SITES);
        let mut place = |address: u64| {
            let site = sites.iter().find(|site| site.address == address && site.path[0] != 0)?;
            // The call is just before the address that it returns to.
            let (file, address) =
                (text(&site.path), address.wrapping_sub(site.base).wrapping_sub(1));
            Some(Caller {
                function: symbols.function(&file, address),
                file,
                address,
                ..self.process()
            })
        };
        let is_verb = |it: &Caller| {
            it.function
                .as_ref()
                .is_some_and(|name| name.trim_start_matches('_').starts_with("ibv_"))
        };
        let found = match place(record.callers[0]) {
            Some(inline) if is_verb(&inline) => place(record.callers[1]).or(Some(inline)),
            found => found,
        };
        let has_id = [Kind::Post, Kind::StaleRequest, Kind::StaleReceive]
            .into_iter()
            .any(|it| record.is(it));
        Caller {
            wr_id: has_id.then_some(record.words[0]),
            ..found.unwrap_or_else(|| self.process())
        }
    }
}
