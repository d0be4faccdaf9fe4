// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Reads one journal: the file in which the library that `ferry run --check` preloads records a
//! process's verbs calls.
//!
//! A journal has a ring of the latest calls, a ring of the latest send WRs, and *slots* for the
//! records that newer ones must not displace: those of live objects, of call sites and of uses of
//! stale MRs. The process may still be writing to the file, and may have corrupted it, so no count
//! in it is trusted.
//!
//! An MR is *stale* if its process has unmapped or replaced its pages since registering them.

use super::{
    record::{
        CALL_RING_SIZE, Header, Kind, Layout, POLLED_UNKNOWN, POST_RING_SIZE, Record,
        ReturnAddresses,
    },
    symbols::Symbols,
};
use crate::files;
use ferry_protocol::check::Caller;
use std::{
    cell::{OnceCell, RefCell},
    collections::HashMap,
    fs::{self, File},
    mem::offset_of,
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

/// The directory in which `tools/guest/preload/journal.c` creates each process's journal. The
/// files' names sort by age.
pub(super) const DIRECTORY: &str = "/run/ferry/check/journals";

/// How many records are read at once from the ring of send WRs.
const POST_BATCH: usize = 256;
/// The unit of `st_blocks`.
const BLOCK_SIZE: u64 = 512;

/// Identifies a send WR, as [`ferry_protocol::check::Call::PostSend`] does.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct PostKey {
    pub(super) qp_num: u32,
    /// How many sends, RDMA writes, RDMA reads and atomics were posted to the QP before.
    pub(super) ordinal: u64,
    /// The address in the WR's first SGE, or 0.
    pub(super) addr: u64,
}

/// Identifies the calls of one kind on one object.
#[derive(PartialEq, Eq, Hash)]
struct CallKey {
    kind: u32,
    object_number: u64,
}

/// The ELF file that a return address lies in.
#[derive(Default)]
struct MappedFile {
    load_base: u64,
    /// The file's path, padded with zero bytes.
    path: Vec<u8>,
}

/// The part of the ring of send WRs that has been read so far, from the newest record backwards.
#[derive(Default)]
struct PostCache {
    records: HashMap<PostKey, Record>,
    count_read: usize,
}

/// An open journal. It reads each part of the file at first use and then caches it, so a journal
/// must be opened again for each question from the emulated device.
pub(super) struct Journal {
    path: PathBuf,
    file: File,
    /// The header as it was when the journal was opened.
    header: Header,
    slots: OnceCell<Vec<Record>>,
    latest_calls: OnceCell<HashMap<CallKey, Record>>,
    files_by_return_address: OnceCell<HashMap<u64, MappedFile>>,
    posts: RefCell<PostCache>,
}

/// Converts a string that ends at its first zero byte, or else at the end of `bytes`.
fn from_c_string(bytes: &[u8]) -> String {
    let length = bytes.iter().position(|&byte| byte == 0);
    String::from_utf8_lossy(&bytes[..length.unwrap_or(bytes.len())]).into()
}

/// Returns the paths of all journals, oldest first.
pub(super) fn paths() -> Vec<PathBuf> {
    files::sorted_entries(DIRECTORY).unwrap_or_default()
}

/// Returns whether a call site lies in one of the inline functions of `verbs.h`.
fn is_in_inline_verb(caller: &Caller) -> bool {
    let function = caller.function.as_deref().unwrap_or_default();
    function.trim_start_matches('_').starts_with("ibv_")
}

impl Journal {
    pub(super) fn open(path: PathBuf) -> Option<Self> {
        let file = File::open(&path).ok()?;
        let header = Header::read_from_io(&file).ok()?;
        Some(Self {
            path,
            file,
            header,
            slots: OnceCell::new(),
            latest_calls: OnceCell::new(),
            files_by_return_address: OnceCell::new(),
            posts: RefCell::default(),
        })
    }

    pub(super) fn open_all() -> Vec<Self> {
        paths().into_iter().filter_map(Self::open).collect()
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn pid(&self) -> u64 {
        self.header.pid
    }

    pub(super) fn delete(&self) {
        let _ = fs::remove_file(&self.path);
    }

    /// Reads `count` records from index `first` of the array at `array_offset`. Returns none at all
    /// if the file is too short.
    fn read_records(&self, array_offset: usize, first: usize, count: usize) -> Vec<Record> {
        let mut records = vec![Record::new_zeroed(); count];
        let offset = (array_offset + first * size_of::<Record>()) as u64;
        match self.file.read_exact_at(records.as_mut_bytes(), offset) {
            Ok(()) => records,
            Err(_) => Vec::new(),
        }
    }

    /// Reads the header again, since its counts grow while the process runs.
    fn current_header(&self) -> Header {
        let mut header = Header::new_zeroed();
        match self.file.read_exact_at(header.as_mut_bytes(), 0) {
            Ok(()) => header,
            Err(_) => Header::new_zeroed(),
        }
    }

    fn slots(&self) -> &[Record] {
        self.slots.get_or_init(|| {
            let claimed_count = self.current_header().slot_count;
            // The file is huge and sparse, so its allocated size bounds a corrupted count.
            let blocks = self.file.metadata().map_or(0, |metadata| metadata.blocks());
            let max_count = blocks * BLOCK_SIZE / size_of::<Record>() as u64;
            let count = claimed_count.min(max_count) as usize;
            self.read_records(size_of::<Layout>(), 0, count)
        })
    }

    /// Returns the newest record of each kind for each object.
    fn read_latest_calls(&self) -> HashMap<CallKey, Record> {
        // When an object is destroyed, its record moves from its slot to the ring. So reading the
        // slots first cannot miss a record.
        let slots = self.slots();
        let ring_count = self.current_header().call_count.min(CALL_RING_SIZE as u64);
        let ring = self.read_records(offset_of!(Layout, calls), 0, ring_count as usize);

        let mut latest_calls = HashMap::new();
        for record in slots.iter().chain(&ring) {
            let key = CallKey {
                kind: record.kind,
                object_number: record.object_number(),
            };
            let latest = latest_calls.entry(key).or_insert(*record);
            if record.time_ns >= latest.time_ns {
                *latest = *record;
            }
        }
        latest_calls
    }

    /// Returns the newest record of `kind` whose [`Record::object_number`] is `object_number`.
    pub(super) fn latest_call(&self, kind: Kind, object_number: u64) -> Option<Record> {
        let latest_calls = self.latest_calls.get_or_init(|| self.read_latest_calls());
        let key = CallKey {
            kind: kind as u32,
            object_number,
        };
        latest_calls.get(&key).copied()
    }

    /// Returns the registration of the MR with `lkey`, unless the process has deregistered the MR.
    pub(super) fn live_mr(&self, lkey: u32) -> Option<Record> {
        self.slots()
            .iter()
            .filter(|record| record.is(Kind::RegMr) && record.object_number() == u64::from(lkey))
            .max_by_key(|record| record.time_ns)
            .copied()
    }

    /// Returns the newest record of a send WR. The ring is read backwards, only as far as needed.
    pub(super) fn find_post(&self, key: &PostKey) -> Option<Record> {
        let mut cache = self.posts.borrow_mut();
        // These positions count all WRs that were ever posted. Only `first` is an index into the
        // ring.
        let total = self.header.post_count as usize;
        let oldest = total.saturating_sub(POST_RING_SIZE);
        loop {
            if let Some(record) = cache.records.get(key) {
                return Some(*record);
            }
            let end = total - cache.count_read;
            if end == oldest {
                return None;
            }
            // A batch that starts at a multiple of its size never crosses the end of the ring.
            let start = ((end - 1) / POST_BATCH * POST_BATCH).max(oldest);
            let first = start % POST_RING_SIZE;
            let batch = self.read_records(offset_of!(Layout, posts), first, end - start);
            for record in batch.into_iter().rev() {
                let post = record.post();
                let key = PostKey {
                    qp_num: record.qp_num,
                    ordinal: post.ordinal,
                    addr: post.addr,
                };
                cache.records.entry(key).or_insert(record);
            }
            cache.count_read += end - start;
        }
    }

    /// Returns the records of the WRs that have used a stale MR.
    pub(super) fn stale_uses(&self) -> impl Iterator<Item = &Record> {
        self.slots().iter().filter(|record| record.is_stale_use())
    }

    /// Returns how many CQEs the process has polled from a CQ, if that is known.
    pub(super) fn polled_cqes(&self, cq_id: u64) -> Option<u64> {
        match self.latest_call(Kind::Cq, cq_id)?.cq().polled {
            POLLED_UNKNOWN => None,
            count => Some(count),
        }
    }

    /// Describes the journal's process, with no call site.
    pub(super) fn process(&self) -> Caller {
        Caller {
            process: from_c_string(&self.header.process_name),
            pid: self.header.pid,
            ..Default::default()
        }
    }

    /// Returns the ELF file of each recorded return address. A long path is spread over several
    /// records, which are in order.
    fn read_mapped_files(&self) -> HashMap<u64, MappedFile> {
        let mut files = HashMap::<u64, MappedFile>::new();
        for record in self.slots() {
            if record.is(Kind::CallSite) {
                let site = record.site();
                let file = files.entry(site.return_address).or_default();
                file.load_base = site.load_base;
                file.path.extend(site.path_fragment);
            }
        }
        files
    }

    /// Finds the ELF file and the function that a return address lies in.
    fn symbolize(&self, return_address: u64, symbols: &mut Symbols) -> Option<Caller> {
        let files = self
            .files_by_return_address
            .get_or_init(|| self.read_mapped_files());
        let mapped = files.get(&return_address)?;
        let file = from_c_string(&mapped.path);
        // The byte before a return address belongs to the call instruction.
        let address = return_address
            .wrapping_sub(mapped.load_base)
            .wrapping_sub(1);
        Some(Caller {
            function: symbols.function_at(&file, address),
            file,
            address,
            ..self.process()
        })
    }

    /// Describes the place in the program that called a verb.
    pub(super) fn call_site(&self, addresses: ReturnAddresses, symbols: &mut Symbols) -> Caller {
        let Some(inner) = self.symbolize(addresses.inner, symbols) else {
            return self.process();
        };
        // Without optimisation, `ibv_post_send()` is a function in the program, and its caller is
        // the one that the user wants to see.
        if is_in_inline_verb(&inner) {
            self.symbolize(addresses.outer, symbols).unwrap_or(inner)
        } else {
            inner
        }
    }

    /// Describes who made the call in `record`.
    pub(super) fn caller(&self, record: &Record, symbols: &mut Symbols) -> Caller {
        Caller {
            wr_id: record.wr_id(),
            ..self.call_site(record.caller, symbols)
        }
    }
}
