// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! MRs whose pages are set and invalidated by WRs.
//!
//! `rig` is the test bench: two emulated NICs and a simulated clock. A method that acts on one NIC
//! takes its index, 0 or 1, first, as in `rig.admin(0, command)`. `local` is a QP on NIC 0 with its
//! CQ and buffer, and `peer` is the QP that it sends to. Lengths, IDs and waiting times are
//! arbitrary unless a name or a comment explains them.
//!
//! - `expect_trace(text)` asserts that the NICs have logged `text`.
//! - `execute` posts a WQE, and returns the status of its CQE.
//! - `sub_sge(sge, offset, length)` is a part of `sge`.

use super::srd_rig;
use ferry_abi::{Split64, admin::*, io::*};
use ferry_rig::{
    PAGE_SHIFT, PAGE_SIZE, Rig,
    efa::{Endpoint, fast_mr_wqe},
    sub_sge,
};
use zerocopy::IntoBytes;

/// The MRs' start address. The value is arbitrary.
const IOVA: u64 = 0x7f00_0000_0000;

/// Allocates an MR for two pages. Returns a registration for it, and the addresses of its pages,
/// which are in descending order.
fn prepare_registration(rig: &mut Rig, endpoint: &Endpoint) -> (FastMrRegReq, [u64; 2]) {
    let lkey = rig.alloc_mr(endpoint.nic, endpoint.pd, 2);
    let ram = &mut rig.ram[endpoint.nic];
    let lower_page = ram.alloc(PAGE_SIZE);
    let upper_page = ram.alloc(PAGE_SIZE);
    let pages = [upper_page, lower_page];
    let registration = FastMrRegReq {
        lkey,
        permissions: access::REMOTE_WRITE,
        flags: PAGE_SHIFT | FastMrRegReq::DIRECT_PBL,
        reserved: 0,
        iova: Split64::new(IOVA),
        mr_length: Split64::new(2 * PAGE_SIZE),
        pbl: Split64::new(ram.alloc_with(pages.as_bytes())),
    };
    (registration, pages)
}

fn register(registration: FastMrRegReq) -> TxWqe {
    fast_mr_wqe(SendOpType::FastReg, registration)
}

fn invalidate(registration: FastMrRegReq) -> TxWqe {
    fast_mr_wqe(SendOpType::FastInv, registration)
}

#[test]
fn a_key_works_from_its_registration_to_its_invalidation() {
    let (mut rig, local, peer) = srd_rig("");
    let (registration, pages) = prepare_registration(&mut rig, &peer);
    let data = rig.fill(0, local.buffer);
    // Four bytes in each page.
    let remote = Sge {
        length: 8,
        key: registration.lkey,
        addr: Split64::new(IOVA + PAGE_SIZE - 4),
    };
    let write = local.rdma_write(remote, sub_sge(local.buffer, 0, 8));
    assert_eq!(
        rig.execute(&local, write),
        CompStatus::RemoteErrorBadAddress
    );

    assert_eq!(rig.execute(&peer, register(registration)), CompStatus::Ok);
    assert_eq!(rig.execute(&local, write), CompStatus::Ok);
    assert_eq!(rig.ram[1].read(pages[0] + PAGE_SIZE - 4, 4), data[..4]);
    assert_eq!(rig.ram[1].read(pages[1], 4), data[4..8]);

    assert_eq!(rig.execute(&peer, invalidate(registration)), CompStatus::Ok);
    assert_eq!(
        rig.execute(&local, write),
        CompStatus::RemoteErrorBadAddress
    );
    rig.expect_trace("holds no registration");

    // A key has a generation field, which software advances for each registration. A registration
    // with the next key does not revive the old key.
    let next_key = Key(registration.lkey.0 + Key::GENERATION.put(1u8));
    let next_registration = FastMrRegReq {
        lkey: next_key,
        ..registration
    };
    assert_eq!(
        rig.execute(&peer, register(next_registration)),
        CompStatus::Ok
    );
    assert_eq!(
        rig.execute(&local, write),
        CompStatus::RemoteErrorBadAddress
    );
    rig.expect_trace("is stale");
    assert_eq!(
        rig.execute(&peer, invalidate(registration)),
        CompStatus::LocalErrorInvalidLkey
    );
}

#[test]
fn a_bad_registration_or_invalidation_is_refused() {
    let mut rig = Rig::new("");
    let (local, other) = rig.loopback_pair();
    let (valid, _) = prepare_registration(&mut rig, &local);
    let (in_other_pd, _) = prepare_registration(&mut rig, &other);
    let ordinary_mr = FastMrRegReq {
        lkey: local.buffer.key,
        ..valid
    };
    let too_long = FastMrRegReq {
        mr_length: Split64::new(2 * PAGE_SIZE + 1),
        ..valid
    };
    let unmapped_list = FastMrRegReq {
        pbl: Split64::new(0),
        ..valid
    };
    let reserved_bit = FastMrRegReq {
        reserved: 1,
        ..valid
    };
    for (wqe, reason) in [
        (register(in_other_pd), "belongs to another PD"),
        (invalidate(in_other_pd), "belongs to another PD"),
        (register(ordinary_mr), "was not made for fast registration"),
        (
            invalidate(ordinary_mr),
            "was not made for fast registration",
        ),
        (register(too_long), "number of pages"),
        (register(unmapped_list), "unmapped address 0x0"),
        (register(reserved_bit), "a reserved bit"),
    ] {
        assert_eq!(rig.execute(&local, wqe), CompStatus::LocalErrorInvalidLkey);
        rig.expect_trace(reason);
    }
    assert_eq!(rig.execute(&local, register(valid)), CompStatus::Ok);
    assert_eq!(
        rig.execute(&local, register(valid)),
        CompStatus::LocalErrorInvalidLkey
    );
    rig.expect_trace("has not been invalidated");
}
