// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Reads what the preloaded library has noted for a process. `preload/preload.h` has the meanings.

use super::symbols::Symbols;
use ferry_protocol::check::Caller;
use std::{
    cell::{OnceCell, RefCell},
    collections::HashMap,
    fs::{self, File},
    mem::offset_of,
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};
use zerocopy::{FromBytes, FromZeros, IntoBytes};
use zerocopy_derive::{FromBytes, IntoBytes};

pub(super) const DIRECTORY: &str = "/run/ferry/check/journals";
/// The journals of so many of the latest processes are kept, since a process's objects may outlive it.
const KEPT: usize = 32;
/// The least time between the end of a process and the removal of its journal.
const GRACE: Duration = Duration::from_secs(1);
const CALLS: usize = 4096;
const POSTS: usize = 16384;
/// Posts that are read at once.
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
    Cq,
    Site,
}

#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
pub(super) struct Record {
    kind: u32,
    pub(super) qp: u32,
    pub(super) time: u64,
    callers: [u64; 2],
    pub(super) words: [u64; 6],
}

impl Record {
    pub(super) fn is(&self, kind: Kind) -> bool {
        self.kind == kind as u32
    }

    /// The number of the object that a call is about.
    fn subject(&self) -> u64 {
        if self.is(Kind::Modify) {
            self.qp.into()
        } else {
            self.words[0]
        }
    }
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Header {
    name: [u8; 16],
    pid: u64,
    call_count: u64,
    post_count: u64,
    slot_count: u64,
}

/// The slots follow this.
#[repr(C, align(4096))]
struct Layout {
    header: Header,
    calls: [Record; CALLS],
    posts: [Record; POSTS],
}

/// The file that a return address lies in, and what that is loaded at.
#[derive(Default)]
struct Site {
    base: u64,
    path: Vec<u8>,
}

/// The newest posts, by QP, ordinal and address.
#[derive(Default)]
struct Posts {
    records: HashMap<(u32, u64, u64), Record>,
    /// How many have been read, from the newest back.
    read: usize,
}

/// It serves for one question. Each part of the file is read when it is first needed, and only once.
pub(super) struct Journal {
    path: PathBuf,
    file: File,
    header: Header,
    slots: OnceCell<Vec<Record>>,
    /// The newest for each kind and subject.
    calls: OnceCell<HashMap<(u32, u64), Record>>,
    /// By return address.
    sites: OnceCell<HashMap<u64, Site>>,
    posts: RefCell<Posts>,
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

/// Removes the journals that no question can be about any more.
#[derive(Default)]
pub(super) struct Sweeper {
    /// When each journal's process was first seen to have ended.
    ended: HashMap<PathBuf, Instant>,
}

impl Sweeper {
    /// The end of a process makes findings, so its journal is kept until a later sweep.
    pub(super) fn sweep(&mut self) {
        let earlier = std::mem::take(&mut self.ended);
        for journal in paths()
            .into_iter()
            .rev()
            .skip(KEPT)
            .filter_map(Journal::open)
        {
            if Path::new(&format!("/proc/{}", journal.header.pid)).exists() {
                continue;
            }
            let ended = earlier
                .get(&journal.path)
                .copied()
                .unwrap_or_else(Instant::now);
            if ended.elapsed() >= GRACE && journal.stale_uses().next().is_none() {
                journal.remove();
            } else {
                self.ended.insert(journal.path, ended);
            }
        }
    }
}

impl Journal {
    fn open(path: PathBuf) -> Option<Self> {
        let file = File::open(&path).ok()?;
        Some(Self {
            header: Header::read_from_io(&file).ok()?,
            path,
            file,
            slots: OnceCell::new(),
            calls: OnceCell::new(),
            sites: OnceCell::new(),
            posts: RefCell::default(),
        })
    }

    pub(super) fn all() -> Vec<Self> {
        paths().into_iter().filter_map(Self::open).collect()
    }

    pub(super) fn remove(&self) {
        let _ = fs::remove_file(&self.path);
    }

    /// Records of the array at `offset`, from `first`. There are none if the file is too short.
    fn read(&self, offset: usize, first: usize, count: usize) -> Vec<Record> {
        let mut records = vec![Record::new_zeroed(); count];
        let start = offset + first * size_of::<Record>();
        let read = self
            .file
            .read_exact_at(records.as_mut_bytes(), start as u64);
        read.map_or(Vec::new(), |()| records)
    }

    /// The header as it is now, while the process runs on.
    fn current_header(&self) -> Header {
        let mut header = Header::new_zeroed();
        let read = self.file.read_exact_at(header.as_mut_bytes(), 0);
        read.map_or(Header::new_zeroed(), |()| header)
    }

    fn slots(&self) -> &[Record] {
        self.slots.get_or_init(|| {
            let count = self.current_header().slot_count;
            // A program may have overwritten the count, and the file is sparse and huge.
            let bytes = self
                .file
                .metadata()
                .map_or(0, |metadata| metadata.blocks() * 512);
            let count = count.min(bytes / size_of::<Record>() as u64);
            self.read(size_of::<Layout>(), 0, count as usize)
        })
    }

    fn read_calls(&self) -> HashMap<(u32, u64), Record> {
        // A record moves from its slot to the ring, so this order cannot miss one.
        let slots = self.slots();
        let count = self.current_header().call_count.min(CALLS as u64);
        let ring = self.read(offset_of!(Layout, calls), 0, count as usize);
        let mut calls = HashMap::new();
        for record in slots.iter().chain(&ring) {
            let known = calls
                .entry((record.kind, record.subject()))
                .or_insert(*record);
            if record.time >= known.time {
                *known = *record;
            }
        }
        calls
    }

    /// The newest call of a kind that is about the object `subject`.
    pub(super) fn call(&self, kind: Kind, subject: u64) -> Option<Record> {
        self.calls
            .get_or_init(|| self.read_calls())
            .get(&(kind as u32, subject))
            .copied()
    }

    /// The registration of a region that the process has not deregistered.
    pub(super) fn region(&self, key: u32) -> Option<Record> {
        let is_it = |it: &&Record| it.is(Kind::Register) && it.subject() == u64::from(key);
        self.slots()
            .iter()
            .filter(is_it)
            .max_by_key(|record| record.time)
            .copied()
    }

    pub(super) fn post(&self, qp: u32, ordinal: u64, address: u64) -> Option<Record> {
        let mut posts = self.posts.borrow_mut();
        let count = self.header.post_count as usize;
        let oldest = count.saturating_sub(POSTS);
        loop {
            let found = posts.records.get(&(qp, ordinal, address));
            let end = count - posts.read;
            if found.is_some() || end == oldest {
                return found.copied();
            }
            let start = ((end - 1) / BATCH * BATCH).max(oldest);
            let batch = self.read(offset_of!(Layout, posts), start % POSTS, end - start);
            for record in batch.into_iter().rev() {
                let [_, ordinal, address, ..] = record.words;
                posts
                    .records
                    .entry((record.qp, ordinal, address))
                    .or_insert(record);
            }
            posts.read += end - start;
        }
    }

    pub(super) fn stale_uses(&self) -> impl Iterator<Item = &Record> {
        self.slots()
            .iter()
            .filter(|it| it.is(Kind::StaleRequest) || it.is(Kind::StaleReceive))
    }

    /// How many completions have been polled from the CQ with this id, if that is known.
    pub(super) fn polled(&self, cq: u64) -> Option<u64> {
        let [_, count, ..] = self.call(Kind::Cq, cq)?.words;
        (count != u64::MAX).then_some(count)
    }

    pub(super) fn process(&self) -> Caller {
        Caller {
            process: text(&self.header.name),
            pid: self.header.pid,
            ..Default::default()
        }
    }

    fn read_sites(&self) -> HashMap<u64, Site> {
        let mut sites = HashMap::<u64, Site>::new();
        for piece in self.slots().iter().filter(|record| record.is(Kind::Site)) {
            let [address, base] = piece.callers;
            let site = sites.entry(address).or_default();
            site.base = base;
            site.path
                .extend(piece.words.iter().flat_map(|word| word.to_ne_bytes()));
        }
        sites
    }

    /// The caller that a return address, and the one above it, stand for.
    pub(super) fn locate(&self, callers: [u64; 2], symbols: &mut Symbols) -> Caller {
        let sites = self.sites.get_or_init(|| self.read_sites());
        let mut place = |address: u64| {
            let site = sites.get(&address)?;
            let file = text(&site.path);
            // The call is just before the address that it returns to.
            let address = address.wrapping_sub(site.base).wrapping_sub(1);
            let function = symbols.function(&file, address);
            Some(Caller {
                function,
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
        let found = match place(callers[0]) {
            Some(inline) if is_verb(&inline) => place(callers[1]).or(Some(inline)),
            found => found,
        };
        found.unwrap_or_else(|| self.process())
    }

    pub(super) fn caller(&self, record: &Record, symbols: &mut Symbols) -> Caller {
        let has_id = [Kind::Post, Kind::StaleRequest, Kind::StaleReceive]
            .into_iter()
            .any(|it| record.is(it));
        Caller {
            wr_id: has_id.then_some(record.words[0]),
            ..self.locate(record.callers, symbols)
        }
    }
}
