// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Page lists, the page budget and fast registration.

use ferry_abi::{Split64, admin::*, io::*, page_list::*};
use ferry_rig::{End, PAGE, Rig, part};
use zerocopy::IntoBytes;

const IOVA: u64 = 0x7f00_0000_0000;

#[derive(Clone, Copy)]
enum Form {
    Inline,
    Direct,
    Indirect,
}

/// Registers `pages` on NIC 1, less `skip` bytes at the start and one at the end.
fn register(
    rig: &mut Rig,
    pd: PdId,
    form: Form,
    pages: &[u64],
    page_shift: u8,
    skip: u64,
) -> Result<Key, Status> {
    let (iova, length) = (IOVA + skip, ((pages.len() as u64) << page_shift) - skip - 1);
    let (iova, length, access) = (Split64::new(iova), Split64::new(length), access::ALL);
    let mut command = RegMr {
        pd,
        iova,
        mr_length: length,
        phys_page_size_shift: page_shift,
        permissions: access,
        ..Default::default()
    };
    let ram = &mut rig.ram[1];
    let buffer = |address, length| CtrlBuffInfo {
        address: Split64::new(address),
        length: length as u32,
    };
    let flags = match form {
        Form::Inline => {
            command.pbl.as_mut_bytes()[..size_of_val(pages)].copy_from_slice(pages.as_bytes());
            0
        }
        Form::Direct => {
            command.set_control_buffer(buffer(ram.place(pages.as_bytes()), size_of_val(pages)));
            AqEntry::CTRL_DATA
        }
        Form::Indirect => {
            let blocks: Vec<u64> = pages
                .chunks(PAGES_PER_BLOCK)
                .map(|block| ram.place(block.as_bytes()))
                .collect();
            let chunks = blocks.chunks(BLOCKS_PER_CHUNK).rev();
            command.set_control_buffer(chunks.fold(CtrlBuffInfo::default(), |next, chunk| {
                let bytes = [chunk.as_bytes(), next.as_bytes()].concat();
                buffer(ram.place(&bytes), bytes.len())
            }));
            AqEntry::CTRL_DATA | AqEntry::CTRL_DATA_INDIRECT
        }
    };
    rig.command(1, command, flags).map(|mr| mr.rkey)
}

/// Writes to the last few of `count` pages, which lie backwards in memory, and reads them back.
fn verify(form: Form, count: usize, shift: u8, skip: u64) {
    let mut rig = Rig::new("");
    let (a, b) = rig.pair();
    let (size, used) = (1 << shift, count.min(4));
    let mut pages = vec![rig.ram[1].alloc(size); count];
    pages
        .iter_mut()
        .rev()
        .take(used)
        .for_each(|page| *page = rig.ram[1].alloc(size));
    let key = register(&mut rig, b.pd, form, &pages, shift, skip).unwrap();

    let length = (used as u64 * size - skip - 1) as u32;
    let address = Split64::new(IOVA + (count - used) as u64 * size + skip);
    let remote = Sge {
        length,
        key,
        addr: address,
    };
    let [source, sink] = [0, access::LOCAL_WRITE].map(|access| rig.region(&a, length, access));
    let data = rig.fill(&a, source);
    assert_eq!(
        rig.perform(&a, a.request(SendOpType::RdmaWrite, &[remote, source])),
        CompStatus::Ok
    );
    let landed = pages[count - used..]
        .iter()
        .map(|&page| rig.ram[1].read(page, size as usize));
    assert!(
        landed.collect::<Vec<_>>().concat() == [&vec![0; skip as usize], &data, &[0][..]].concat()
    );
    assert_eq!(
        rig.perform(&a, a.request(SendOpType::RdmaRead, &[remote, sink])),
        CompStatus::Ok
    );
    assert!(rig.bytes(&a, sink) == data);
    let beyond = a.request(SendOpType::RdmaWrite, &[part(remote, 1, length), source]);
    assert_eq!(rig.perform(&a, beyond), CompStatus::RemoteErrorBadAddress);
}

#[test]
fn inline_lists() {
    for (count, skip) in [(1, 0), (1, 4093), (2, 4095), (INLINE_PBL_SIZE, 17)] {
        verify(Form::Inline, count, 12, skip);
    }
}

#[test]
fn direct_lists() {
    for (count, skip) in [
        (1, 0),
        (INLINE_PBL_SIZE + 1, 1),
        (PAGES_PER_BLOCK + 2, 4095),
    ] {
        verify(Form::Direct, count, 12, skip);
    }
}

#[test]
fn indirect_lists_across_blocks_and_chunks() {
    let chunk = BLOCKS_PER_CHUNK * PAGES_PER_BLOCK;
    for count in [
        1,
        PAGES_PER_BLOCK,
        PAGES_PER_BLOCK + 2,
        chunk,
        chunk + 2,
        2 * chunk + 1,
    ] {
        verify(Form::Indirect, count, 12, 123);
    }
}

#[test]
fn huge_pages() {
    verify(Form::Inline, 2, 21, 0x1_2345);
    verify(Form::Direct, 9, 16, 4097);
}

#[test]
fn a_bad_list_costs_nothing() {
    let mut rig = Rig::new("max-mr-pages=8");
    let pd = rig.admin(1, AllocPd {});
    let cases: [(&[u64], u8, &str); 3] = [
        (&[PAGE], 21, "a page's address"),
        (&[0], 11, "the page shift"),
        (&[0; 9], 12, "the number of pages"),
    ];
    for (pages, shift, words) in cases {
        let result = register(&mut rig, pd, Form::Direct, pages, shift, 0);
        assert_eq!(result, Err(Status::IllegalParameter));
        rig.expect_trace(words);
    }
    let (iova, length) = (Split64::new(u64::MAX), Split64::new(2));
    rig.refusal(
        1,
        RegMr {
            pd,
            iova,
            mr_length: length,
            phys_page_size_shift: 12,
            ..Default::default()
        },
    );
    rig.expect_trace("wraps around");
    assert_eq!((rig.count(1, "mr"), rig.count(1, "mr_pages")), (0, 0));
}

#[test]
fn the_budget_counts_pages_of_any_size() {
    let mut rig = Rig::new("page-budget=8");
    let pd = rig.admin(1, AllocPd {});
    for shift in [12, 21] {
        let lkey = register(&mut rig, pd, Form::Direct, &[0; 8], shift, 0).unwrap();
        assert_eq!(
            register(&mut rig, pd, Form::Inline, &[0], 12, 0),
            Err(Status::ResourceAllocationFailure)
        );
        assert_eq!(
            rig.refusal(
                1,
                AllocMr {
                    pd,
                    reserved: 0,
                    max_pages: 1
                }
            ),
            Status::ResourceAllocationFailure
        );
        rig.admin(1, DeregMr { lkey });
    }
}

/// A registration of two pages, for a new region that holds as many.
fn fast(rig: &mut Rig, end: &End) -> (FastMrRegReq, [u64; 2]) {
    let key = rig
        .admin(
            end.nic,
            AllocMr {
                pd: end.pd,
                reserved: 0,
                max_pages: 2,
            },
        )
        .lkey;
    let ram = &mut rig.ram[end.nic];
    let [second, first] = [PAGE; 2].map(|size| ram.alloc(size));
    let registration = FastMrRegReq {
        lkey: key,
        permissions: access::REMOTE_WRITE,
        flags: 12 | FastMrRegReq::DIRECT_PBL,
        reserved: 0,
        iova: Split64::new(IOVA),
        mr_length: Split64::new(2 * PAGE),
        pbl: Split64::new(ram.place([first, second].as_bytes())),
    };
    (registration, [first, second])
}

#[test]
fn a_fast_key_works_from_registration_to_invalidation() {
    let mut rig = Rig::new("");
    let (a, b) = rig.pair();
    let (first, pages) = fast(&mut rig, &b);
    let data = rig.fill(&a, a.buffer);
    let remote = Sge {
        length: 8,
        key: first.lkey,
        addr: Split64::new(IOVA + PAGE - 4),
    };
    let write = a.request(SendOpType::RdmaWrite, &[remote, part(a.buffer, 0, 8)]);
    assert_eq!(rig.perform(&a, write), CompStatus::RemoteErrorBadAddress);
    assert_eq!(
        rig.perform(&b, End::local(SendOpType::FastReg, first)),
        CompStatus::Ok
    );
    assert_eq!(rig.perform(&a, write), CompStatus::Ok);
    assert_eq!(
        [pages[0] + PAGE - 4, pages[1]]
            .map(|at| rig.ram[1].read(at, 4))
            .concat(),
        data[..8]
    );

    assert_eq!(
        rig.perform(&b, End::local(SendOpType::FastInv, first)),
        CompStatus::Ok
    );
    assert_eq!(rig.perform(&a, write), CompStatus::RemoteErrorBadAddress);
    rig.expect_trace("holds no registration");
    let second = FastMrRegReq {
        lkey: Key(first.lkey.0 + Key::GENERATION.put(1u8)),
        ..first
    };
    assert_eq!(
        rig.perform(&b, End::local(SendOpType::FastReg, second)),
        CompStatus::Ok
    );
    assert_eq!(rig.perform(&a, write), CompStatus::RemoteErrorBadAddress);
    rig.expect_trace("is stale");
    assert_eq!(
        rig.perform(&b, End::local(SendOpType::FastInv, first)),
        CompStatus::LocalErrorInvalidLkey
    );
}

#[test]
fn fast_registration_is_checked() {
    use SendOpType::{FastInv, FastReg};
    let mut rig = Rig::new("");
    let (a, b) = rig.pair_with(0, |_, _| {});
    let ((good, _), (foreign, _)) = (fast(&mut rig, &a), fast(&mut rig, &b));
    let ordinary = FastMrRegReq {
        lkey: a.buffer.key,
        ..good
    };
    for (operation, registration, words) in [
        (FastReg, foreign, "belongs to another PD"),
        (FastInv, foreign, "belongs to another PD"),
        (FastReg, ordinary, "was not made for fast registration"),
        (FastInv, ordinary, "was not made for fast registration"),
        (
            FastReg,
            FastMrRegReq {
                mr_length: Split64::new(2 * PAGE + 1),
                ..good
            },
            "number of pages",
        ),
        (
            FastReg,
            FastMrRegReq {
                pbl: Split64::new(0),
                ..good
            },
            "unmapped address 0x0",
        ),
        (
            FastReg,
            FastMrRegReq {
                reserved: 1,
                ..good
            },
            "a reserved bit",
        ),
    ] {
        assert_eq!(
            rig.perform(&a, End::local(operation, registration)),
            CompStatus::LocalErrorInvalidLkey
        );
        rig.expect_trace(words);
    }
    assert_eq!(rig.perform(&a, End::local(FastReg, good)), CompStatus::Ok);
    assert_eq!(
        rig.perform(&a, End::local(FastReg, good)),
        CompStatus::LocalErrorInvalidLkey
    );
    rig.expect_trace("has not been invalidated");
}

#[test]
fn memory_that_is_unmapped_or_read_only_is_not_written() {
    for readable in [false, true] {
        let mut rig = Rig::new("");
        let (a, b) = rig.pair();
        let page = b.buffer.addr.get() + PAGE;
        rig.withhold(1, page, readable);
        let write = a.request(SendOpType::RdmaWrite, &[b.buffer, a.buffer]);
        assert_eq!(
            rig.perform(&a, write),
            CompStatus::LocalErrorQpInternalError
        );
        rig.expect_trace(&format!("DMA write to unmapped address {page:#x}"));
        rig.ram[1].check_canaries();
        let read = a.request(SendOpType::RdmaRead, &[b.buffer, a.buffer]);
        assert_eq!(rig.perform(&a, read) == CompStatus::Ok, readable);
    }
}
