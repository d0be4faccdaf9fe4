// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Answers the questions that the emulated device asks about a guest's verbs calls, by searching
//! the journals of all processes.
//!
//! [`ferry_protocol::check::Question`] says what each question means. QP numbers and lkeys are
//! reused, so where several records match, the newest one counts.
//!
//! A *journal* is the file in which, under `ferry run --check`, a preloaded library records the
//! verbs calls of one process. An MR is *stale* if its process has unmapped or replaced its pages
//! since registering them.

use super::{
    journal::{Journal, PostKey},
    record::{Kind, Record},
    symbols::Symbols,
};
use ferry_protocol::check::{BATCH, Call, Lookup, Source, StaleUse};
use procfs::process::{MemoryPageFlags, PageInfo};
use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
};
use zerocopy::IntoBytes;

const PAGE_SIZE: u64 = 4096;
/// [`first_unmapped`] compares at most this many pages from the start of a buffer.
const MAX_COMPARED_PAGES: usize = 4096;

/// A record, and the journal that holds it.
struct Match<'a> {
    journal: &'a Journal,
    record: Record,
}

/// Applies `find` to each journal, and returns the newest of the records found.
fn newest(journals: &[Journal], find: impl Fn(&Journal) -> Option<Record>) -> Option<Match<'_>> {
    let matches = journals.iter().filter_map(|journal| {
        let record = find(journal)?;
        Some(Match { journal, record })
    });
    matches.max_by_key(|found| found.record.time_ns)
}

/// Finds the newest call of `kind`, by any process, on the object with this number or lkey.
fn latest_call(journals: &[Journal], kind: Kind, object_number: u32) -> Option<Match<'_>> {
    newest(journals, |journal| {
        journal.latest_call(kind, object_number.into())
    })
}

/// Finds the newest record of `call`.
fn find_call(journals: &[Journal], call: Call) -> Option<Match<'_>> {
    match call {
        Call::PostSend {
            qp_num,
            ordinal,
            address,
        } => {
            let key = PostKey {
                qp_num,
                ordinal,
                addr: address,
            };
            newest(journals, |journal| {
                // A process that never modified the QP is skipped, which saves reading its WRs.
                journal.latest_call(Kind::ModifyQp, qp_num.into())?;
                journal.find_post(&key)
            })
        }
        Call::ModifyQp(qp_num) => latest_call(journals, Kind::ModifyQp, qp_num),
        Call::RegMr(lkey) => latest_call(journals, Kind::RegMr, lkey),
        Call::DeregMr(lkey) => latest_call(journals, Kind::DeregMr, lkey),
        Call::DestroyAh { ah, .. } => latest_call(journals, Kind::DestroyAh, ah.into()),
    }
}

/// Infers who made a call that no journal records, from the records of the same object.
fn infer_source(journals: &[Journal], call: Call) -> Option<Source> {
    match call {
        // The WR's record has been overwritten, but the QP's owner is the process that posted it.
        Call::PostSend { qp_num, .. } => {
            let owner = latest_call(journals, Kind::ModifyQp, qp_num)?;
            Some(Source::Known(owner.journal.process()))
        }
        // If the object's owner keeps a journal, a destroy by that process would be in it. So the
        // kernel must have destroyed the object, when the process exited or closed the device
        // (`CleanUp`).
        Call::DeregMr(lkey) => latest_call(journals, Kind::RegMr, lkey).map(|_| Source::CleanUp),
        Call::DestroyAh { qp_num, .. } => {
            latest_call(journals, Kind::ModifyQp, qp_num).map(|_| Source::CleanUp)
        }
        Call::ModifyQp(_) | Call::RegMr(_) => None,
    }
}

/// Returns who made a verbs call.
pub(super) fn source(journals: &[Journal], lookup: Lookup, symbols: &mut Symbols) -> Source {
    // Object numbers are reused, so a record counts only if it is newer than the WR in `after`.
    let earlier_post = lookup.after.and_then(|post| find_call(journals, post));
    let not_before = earlier_post.map_or(0, |post| post.record.time_ns);
    match find_call(journals, lookup.call) {
        Some(Match { journal, record }) if record.time_ns >= not_before => {
            Source::Known(journal.caller(&record, symbols))
        }
        _ => infer_source(journals, lookup.call).unwrap_or(Source::Unknown),
    }
}

fn count_entries(dir: &str) -> usize {
    fs::read_dir(dir).map_or(0, Iterator::count)
}

/// Returns, for `count` pages of a process, each page's frame number, or `None` if it is not
/// present.
fn read_page_frames(pid: u64, first_page: u64, count: usize) -> Option<Vec<Option<u64>>> {
    // procfs's own reader fetches 1024 entries at a time. This function reads only what it needs,
    // usually one entry, since the device holds a WR back until it has the answer.
    let pagemap = File::open(format!("/proc/{pid}/pagemap")).ok()?;
    let mut entries = vec![0u64; count];
    let offset = first_page * size_of::<u64>() as u64;
    pagemap.read_exact_at(entries.as_mut_bytes(), offset).ok()?;

    let frame_of = |entry| match PageInfo::parse_info(entry) {
        PageInfo::MemoryPage(flags) if flags.contains(MemoryPageFlags::PRESENT) => {
            Some(flags.get_page_frame_number().0)
        }
        _ => None,
    };
    Some(entries.into_iter().map(frame_of).collect())
}

/// Returns the first virtual address of a buffer at which its process no longer has the page that
/// the device would use. The buffer starts at `iova` in the MR with `lkey`, and each of
/// `dma_ranges` is an address and a length.
pub(super) fn first_unmapped(
    journals: &[Journal],
    lkey: u32,
    iova: u64,
    dma_ranges: &[(u64, u64)],
) -> Option<u64> {
    let registration = newest(journals, |journal| journal.live_mr(lkey))?;
    let mr = registration.record.mr();
    // An on-demand MR pins no pages, and with several NICs an lkey does not identify one MR. In
    // both cases nothing can be proved, so no page is reported.
    if !mr.is_pinned() || count_entries("/sys/class/infiniband") != 1 {
        return None;
    }
    // Behind an IOMMU, a DMA address is not a physical one, so only a missing page can be detected.
    let dma_is_physical = count_entries("/sys/class/iommu") == 0;

    let dma_frames: Vec<u64> = dma_ranges
        .iter()
        .flat_map(|&(address, length)| {
            address / PAGE_SIZE..address.saturating_add(length).div_ceil(PAGE_SIZE)
        })
        .take(MAX_COMPARED_PAGES)
        .collect();
    let start = iova.wrapping_sub(mr.iova).wrapping_add(mr.addr);
    let first_page = start / PAGE_SIZE;
    let mapped_frames = read_page_frames(registration.journal.pid(), first_page, dma_frames.len())?;

    // The DMA ranges are in the buffer's order, so both lists have one entry for each of its pages.
    let mut frames = mapped_frames.into_iter().zip(dma_frames);
    let index = frames.position(|(mapped_frame, dma_frame)| match mapped_frame {
        Some(frame) => dma_is_physical && frame != dma_frame,
        None => true,
    })?;
    let page_start = (first_page + index as u64) * PAGE_SIZE;
    Some(page_start.max(start))
}

/// Returns how many CQEs have been polled from a QP's send CQ or receive CQ, if that is known.
pub(super) fn polled_cqes(journals: &[Journal], qp_num: u32, is_send_cq: bool) -> Option<u64> {
    let Match { journal, record } = latest_call(journals, Kind::ModifyQp, qp_num)?;
    let qp = record.qp();
    let cq_id = if is_send_cq {
        qp.send_cq_id
    } else {
        qp.recv_cq_id
    };
    journal.polled_cqes(cq_id)
}

/// Collects the uses of stale MRs, and deletes each journal after reading it. Stops once there are
/// at least [`BATCH`] uses, which is enough for one message.
pub(super) fn take_stale_uses(journals: &[Journal], symbols: &mut Symbols) -> Vec<StaleUse> {
    let mut uses = Vec::new();
    for journal in journals {
        for record in journal.stale_uses() {
            let stale = record.stale();
            uses.push(StaleUse {
                is_receive: record.is(Kind::StaleRecv),
                qp_num: record.qp_num,
                lkey: stale.lkey as u32,
                address: stale.addr,
                count: stale.count,
                poster: journal.caller(record, symbols),
                registrar: journal.call_site(stale.registrar, symbols),
            });
        }
        journal.delete();
        if uses.len() >= BATCH {
            break;
        }
    }
    uses
}
