// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The page lists of MRs, the page budget, and memory that the NIC cannot access.
//!
//! The *page budget* is the most pages that all MRs of a NIC may have together.
//!
//! `rig` is the test bench: two emulated NICs and a simulated clock. A method that acts on one NIC
//! takes its index, 0 or 1, first, as in `rig.admin(0, command)`. `local` is a QP on NIC 0 with its
//! CQ and buffer, and `peer` is the QP that it sends to. Lengths, IDs and waiting times are
//! arbitrary unless a name or a comment explains them.
//!
//! - The string that a rig is made with has settings as for `ferry run --set`.
//! - `counter(nic, name)` reads a statistic or, for a name such as `pd`, counts those objects.
//! - `expect_trace(text)` asserts that the NICs have logged `text`.
//! - `execute` posts a WQE, and returns the status of its CQE.
//! - `sub_sge(sge, offset, length)` is a part of `sge`.
//! - `reg_mr(qp, length, access)` registers new memory.

use super::srd_rig;
use ferry_abi::{
    Split64,
    admin::*,
    io::*,
    page_list::{BLOCKS_PER_CHUNK, PAGES_PER_BLOCK},
};
use ferry_rig::{PAGE_SHIFT, PAGE_SIZE, PageAccess, Ram, Rig, sub_sge};
use zerocopy::IntoBytes;

/// The MRs' start address. The value is arbitrary, but aligned to every page size here.
const IOVA: u64 = 0x7f00_0000_0000;
const HUGE_PAGE_SHIFT: u8 = 21;

/// How a `RegMr` command gives its pages.
#[derive(Clone, Copy)]
enum ListForm {
    /// In the command itself.
    Inline,
    /// In one array in guest memory.
    Direct,
    /// In blocks in guest memory, to which a chain of chunks points.
    Indirect,
}

/// Copies `bytes` to new memory, and describes that for an admin command.
fn control_buffer(ram: &mut Ram, bytes: &[u8]) -> CtrlBuffInfo {
    CtrlBuffInfo {
        address: Split64::new(ram.alloc_with(bytes)),
        length: bytes.len() as u32,
    }
}

/// Builds an indirect list, and returns its first chunk. A *block* is an array of page addresses. A
/// *chunk* has the addresses of blocks, followed by a reference to the next chunk.
fn indirect_list(ram: &mut Ram, pages: &[u64]) -> CtrlBuffInfo {
    let blocks: Vec<u64> = pages
        .chunks(PAGES_PER_BLOCK)
        .map(|block| ram.alloc_with(block.as_bytes()))
        .collect();
    let mut next_chunk = CtrlBuffInfo::default();
    for chunk in blocks.chunks(BLOCKS_PER_CHUNK).rev() {
        next_chunk = control_buffer(ram, &[chunk.as_bytes(), next_chunk.as_bytes()].concat());
    }
    next_chunk
}

/// Registers `pages` on NIC 1, without their first `start_offset` bytes and their last byte.
/// Returns the MR's key.
fn register(
    rig: &mut Rig,
    pd: PdId,
    form: ListForm,
    pages: &[u64],
    page_shift: u8,
    start_offset: u64,
) -> Result<Key, Status> {
    let total_size = (pages.len() as u64) << page_shift;
    let mut command = RegMr {
        pd,
        iova: Split64::new(IOVA + start_offset),
        mr_length: Split64::new(total_size - start_offset - 1),
        phys_page_size_shift: page_shift,
        permissions: access::ALL,
        ..Default::default()
    };
    let ram = &mut rig.ram[1];
    let flags = match form {
        ListForm::Inline => {
            command.pbl.as_mut_bytes()[..size_of_val(pages)].copy_from_slice(pages.as_bytes());
            0
        }
        ListForm::Direct => {
            command.set_control_buffer(control_buffer(ram, pages.as_bytes()));
            AqEntry::CTRL_DATA
        }
        ListForm::Indirect => {
            command.set_control_buffer(indirect_list(ram, pages));
            AqEntry::CTRL_DATA | AqEntry::CTRL_DATA_INDIRECT
        }
    };
    let reply = rig.try_admin_with_flags(1, command, flags)?;
    Ok(reply.rkey)
}

/// Registers an MR of `page_count` pages of 2^`page_shift` bytes, which starts `start_offset` bytes
/// into its first page. Asserts that an RDMA write and an RDMA read reach exactly the right bytes
/// of its last few pages, and that nothing beyond its end is accessible.
fn check_mr(form: ListForm, page_count: usize, page_shift: u8, start_offset: u64) {
    let (mut rig, local, peer) = srd_rig("");
    let page_size = 1 << page_shift;
    let used_count = page_count.min(4);
    let first_used = page_count - used_count;
    // The test accesses only the last `used_count` pages. The unused pages are all the same one.
    // The used ones lie in memory in descending order.
    let mut pages = vec![rig.ram[1].alloc(page_size); page_count];
    for page in pages[first_used..].iter_mut().rev() {
        *page = rig.ram[1].alloc(page_size);
    }
    let rkey = register(&mut rig, peer.pd, form, &pages, page_shift, start_offset).unwrap();

    let length = (used_count as u64 * page_size - start_offset - 1) as u32;
    let remote = Sge {
        length,
        key: rkey,
        addr: Split64::new(IOVA + first_used as u64 * page_size + start_offset),
    };
    // The source is only read locally, which needs no access flag.
    let source = rig.reg_mr(&local, length, 0);
    let read_target = rig.reg_mr(&local, length, access::LOCAL_WRITE);
    let data = rig.fill(0, source);
    assert_eq!(
        rig.execute(&local, local.rdma_write(remote, source)),
        CompStatus::Ok
    );
    let mut contents = Vec::new();
    for &page in &pages[first_used..] {
        contents.extend(rig.ram[1].read(page, page_size as usize));
    }
    let mut expected = vec![0; start_offset as usize];
    expected.extend(&data);
    expected.push(0);
    assert!(contents == expected);

    assert_eq!(
        rig.execute(&local, local.rdma_read(remote, read_target)),
        CompStatus::Ok
    );
    assert!(rig.read(0, read_target) == data);

    let one_byte_too_far = local.rdma_write(sub_sge(remote, 1, length), source);
    assert_eq!(
        rig.execute(&local, one_byte_too_far),
        CompStatus::RemoteErrorBadAddress
    );
}

#[test]
fn inline_lists_map_the_right_bytes() {
    for (page_count, start_offset) in [(1, 0), (1, 4093), (2, 4095), (INLINE_PBL_SIZE, 17)] {
        check_mr(ListForm::Inline, page_count, PAGE_SHIFT, start_offset);
    }
}

#[test]
fn direct_lists_map_the_right_bytes() {
    for (page_count, start_offset) in [
        (1, 0),
        (INLINE_PBL_SIZE + 1, 1),
        (PAGES_PER_BLOCK + 2, 4095),
    ] {
        check_mr(ListForm::Direct, page_count, PAGE_SHIFT, start_offset);
    }
}

#[test]
fn indirect_lists_map_the_right_bytes_across_blocks_and_chunks() {
    const PAGES_PER_CHUNK: usize = BLOCKS_PER_CHUNK * PAGES_PER_BLOCK;
    for page_count in [
        1,
        PAGES_PER_BLOCK,
        PAGES_PER_BLOCK + 2,
        PAGES_PER_CHUNK,
        PAGES_PER_CHUNK + 2,
        2 * PAGES_PER_CHUNK + 1,
    ] {
        // 123 is an arbitrary unaligned start.
        check_mr(ListForm::Indirect, page_count, PAGE_SHIFT, 123);
    }
}

#[test]
fn lists_of_large_pages_map_the_right_bytes() {
    // Two pages of 2 MiB and nine of 64 KiB, each with an arbitrary unaligned start.
    check_mr(ListForm::Inline, 2, HUGE_PAGE_SHIFT, 0x1_2345);
    check_mr(ListForm::Direct, 9, 16, 4097);
}

#[test]
fn a_bad_list_is_refused_and_costs_nothing() {
    let mut rig = Rig::new("max-mr-pages=8");
    let pd = rig.admin(1, AllocPd {});
    // A misaligned page, a page size that is too small, and one page more than the limit.
    let cases: [(&[u64], u8, &str); 3] = [
        (&[PAGE_SIZE], HUGE_PAGE_SHIFT, "a page's address"),
        (&[0], PAGE_SHIFT - 1, "the page shift"),
        (&[0; 9], PAGE_SHIFT, "the number of pages"),
    ];
    for (pages, page_shift, reason) in cases {
        let result = register(&mut rig, pd, ListForm::Direct, pages, page_shift, 0);
        assert_eq!(result, Err(Status::IllegalParameter));
        rig.expect_trace(reason);
    }
    let wrapping = RegMr {
        pd,
        iova: Split64::new(u64::MAX),
        mr_length: Split64::new(2),
        phys_page_size_shift: PAGE_SHIFT,
        ..Default::default()
    };
    rig.admin_error(1, wrapping);
    rig.expect_trace("wraps around");
    assert_eq!(rig.counter(1, "mr"), 0);
    assert_eq!(rig.counter(1, "mr_pages"), 0);
}

#[test]
fn the_page_budget_counts_pages_of_any_size() {
    let mut rig = Rig::new("page-budget=8");
    let pd = rig.admin(1, AllocPd {});
    for page_shift in [PAGE_SHIFT, HUGE_PAGE_SHIFT] {
        let lkey = register(&mut rig, pd, ListForm::Direct, &[0; 8], page_shift, 0).unwrap();
        let one_more_page = register(&mut rig, pd, ListForm::Inline, &[0], PAGE_SHIFT, 0);
        assert_eq!(one_more_page, Err(Status::ResourceAllocationFailure));
        let alloc_mr = AllocMr {
            pd,
            reserved: 0,
            max_pages: 1,
        };
        assert_eq!(
            rig.admin_error(1, alloc_mr),
            Status::ResourceAllocationFailure
        );
        rig.admin(1, DeregMr { lkey });
    }
}

#[test]
fn memory_that_is_unmapped_or_read_only_is_not_written() {
    for access in [PageAccess::Unmapped, PageAccess::ReadOnly] {
        let (mut rig, local, peer) = srd_rig("");
        let page = peer.buffer.addr.get() + PAGE_SIZE;
        rig.restrict_page(1, page, access);
        let write = local.rdma_write(peer.buffer, local.buffer);
        assert_eq!(
            rig.execute(&local, write),
            CompStatus::LocalErrorQpInternalError
        );
        rig.expect_trace(&format!("DMA write to unmapped address {page:#x}"));
        // The restricted page must still hold the pattern that the rig has filled it with.
        rig.ram[1].check_canaries();
        let read_status = rig.execute(&local, local.rdma_read(peer.buffer, local.buffer));
        assert_eq!(
            read_status == CompStatus::Ok,
            access == PageAccess::ReadOnly
        );
    }
}
