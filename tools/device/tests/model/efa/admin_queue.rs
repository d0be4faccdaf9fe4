// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Registers, resets and the framing of admin commands.
//!
//! `rig` is the test bench: two emulated NICs and a simulated clock. A method that acts on one NIC
//! takes its index, 0 or 1, first, as in `rig.admin(0, command)`. `local` is a QP on NIC 0 with its
//! CQ and buffer, and `peer` is the QP that it sends to. Lengths, IDs and waiting times are
//! arbitrary unless a name or a comment explains them.
//!
//! - The string that a rig is made with has settings as for `ferry run --set`.
//! - `boot(nic)` resets a NIC, and sets up its admin queue again.
//! - `counter(nic, name)` reads a statistic or, for a name such as `pd`, counts those objects.
//! - `expect_trace(text)` asserts that the NICs have logged `text`.
//! - `send(length)` builds a send WQE.
//! - `post_recv(qp, req_id)` posts a receive, whose CQE will carry `req_id`.

use super::srd_rig;
use ferry_abi::{admin::*, io::CompStatus, regs};
use ferry_rig::{NICS, PageAccess, RAM_BASE, Rig, entry_of};

const FORMATS: [(&str, AdminApiVersion); 3] = [
    ("admin-format=0.1", AdminApiVersion::V1),
    ("admin-format=0.2", AdminApiVersion::V2),
    ("admin-format=0.3", AdminApiVersion::V3),
];

/// Submits an `AllocPd` whose entry has `bits` flipped in the byte at `offset`. Returns its status.
fn submit_corrupted(rig: &mut Rig, offset: usize, bits: u8) -> Status {
    let completions = rig.submit_tampered(0, entry_of(AllocPd {}), |entry| entry[offset] ^= bits);
    Status::from_raw(completions[0].status).unwrap()
}

#[test]
fn a_register_is_read_by_dma_only_with_bus_mastering() {
    const REQ_ID: u16 = 77;
    const SEED: u64 = 0;
    const RAM_SIZE: usize = 1 << 20;
    let mut rig = Rig::powered_on("dma-width=40", SEED, RAM_SIZE);
    // The NIC answers a request in `MMIO_REG_READ` by writing 8 bytes to this address.
    let response_address = rig.ram[0].alloc(8);
    rig.write_address_register(0, regs::MMIO_RESP, response_address);
    let request = regs::MMIO_REG_READ_REG_OFF.put(regs::CAPS as u32) | u32::from(REQ_ID);
    rig.write_register(0, regs::MMIO_REG_READ, request);
    assert_eq!(rig.ram[0].read_value::<u64>(response_address), 0);

    rig.enable_bus_master(0);
    rig.write_register(0, regs::MMIO_REG_READ, request);
    let response: regs::MmioReadResp = rig.ram[0].read_value(response_address);
    assert_eq!(response.req_id, REQ_ID);
    assert_eq!(usize::from(response.reg_off), regs::CAPS);
    assert_eq!(regs::CAPS_DMA_ADDR_WIDTH.get(response.reg_val), 40);
}

#[test]
fn a_reset_forgets_every_object_and_wr_of_its_own_nic() {
    const REASON_ADMIN_TIMEOUT: u8 = 2;
    let (mut rig, local, _) = srd_rig("");
    rig.post_send(&local, local.send(8));
    let reset = regs::DEV_CTL_DEV_RESET | regs::DEV_CTL_RESET_REASON.put(REASON_ADMIN_TIMEOUT);
    rig.write_register(0, regs::DEV_CTL, reset);
    assert_eq!(
        rig.read_register(0, regs::DEV_STS),
        regs::DEV_STS_RESET_IN_PROGRESS
    );
    rig.expect_trace("reset: AdminTimeout");
    rig.write_register(0, regs::DEV_CTL, 0);
    assert_eq!(rig.read_register(0, regs::DEV_STS), regs::DEV_STS_READY);
    assert!(rig.network.describe_objects(0).is_empty());
    assert_eq!(rig.run_once(), None);
    // NIC 1 has not been reset, and keeps its QP.
    assert_eq!(rig.counter(1, "qp"), 1);
}

#[test]
fn wrs_wait_while_bus_mastering_is_off() {
    let (mut rig, local, peer) = srd_rig("");
    rig.post_recv(&peer, 0);
    rig.post_send(&local, local.send(8));
    rig.disable_bus_master(0);
    rig.run_for_us(1000);
    assert_eq!(rig.poll_cq(&local), []);
    assert_eq!(rig.poll_cq(&peer), []);
    rig.enable_bus_master(0);
    assert_eq!(rig.wait_for_status(&local), CompStatus::Ok);
}

#[test]
fn the_checksum_has_its_published_check_value() {
    // Catalogues of CRCs list each one's value for this string.
    assert_eq!(checksum(b"123456789"), 0xb4c8);
}

#[test]
fn each_format_carries_commands_while_the_ring_wraps() {
    for (setting, format) in FORMATS {
        let mut rig = Rig::new(setting);
        assert_eq!(rig.admin_format, format);
        // The admin queue has 32 entries, so 100 commands wrap it three times.
        for pd in 0..100 {
            assert_eq!(rig.admin(0, AllocPd {}), PdId(pd));
        }
        // Each completion has raised vector 0, which is the admin queue's.
        assert_eq!(rig.take_interrupts(0), [0; 100]);
        // Only the format 0.1 has no checksum.
        let completions = rig.submit(0, entry_of(AllocPd {}));
        assert_eq!(completions[0].checksum == 0, format == AdminApiVersion::V1);
    }
}

#[test]
fn a_command_with_a_wrong_checksum_does_nothing() {
    let mut rig = Rig::new("admin-format=0.3");
    // Offsets of bytes in the entry's header, and early and last in its payload. Bit 0 of each is
    // flipped.
    for offset in [4, 5, 12, 127] {
        assert_eq!(
            submit_corrupted(&mut rig, offset, 1),
            Status::MalformedRequest
        );
        rig.expect_trace("checksum is wrong");
    }
    assert_eq!(rig.counter(0, "pd"), 0);
}

#[test]
fn a_command_with_a_bad_header_is_refused() {
    const COMMAND_ID_HIGH_BYTE: usize = 1;
    const OPCODE_BYTE: usize = 2;
    const FLAGS_BYTE: usize = 3;
    let mut rig = Rig::new("admin-format=0.1");
    // 0x80 is a reserved bit in both bytes, and bit 0 of the flags is the ring's phase bit.
    for (offset, bits, reason) in [
        (COMMAND_ID_HIGH_BYTE, 0x80, "reserved"),
        (FLAGS_BYTE, 0x80, "reserved"),
        (FLAGS_BYTE, 1, "phase"),
    ] {
        assert_eq!(
            submit_corrupted(&mut rig, offset, bits),
            Status::MalformedRequest
        );
        rig.expect_trace(reason);
    }
    assert_eq!(
        submit_corrupted(&mut rig, OPCODE_BYTE, 0x80),
        Status::BadOpcode
    );
}

#[track_caller]
fn assert_malformed(rig: &mut Rig, command: impl Command) {
    assert_eq!(rig.admin_error(0, command), Status::MalformedRequest);
}

#[test]
fn a_command_with_a_reserved_bit_is_refused() {
    for (setting, _) in FORMATS {
        let mut rig = Rig::new(setting);
        let local = rig.create_endpoint(0);
        let cq = local.create_cq;
        let qp = local.create_qp;
        // Each command below sets a reserved field, or a bit that its field does not define.
        let modify_qp = ModifyQp {
            modify_mask: 1 << 6,
            ..local.modify_to(QpState::Rts)
        };
        let reg_mr = RegMr::default();
        let alloc_mr = AllocMr {
            pd: local.pd,
            reserved: 1,
            max_pages: 1,
        };
        assert_malformed(&mut rig, CreateCq { reserved: 1, ..cq });
        assert_malformed(&mut rig, CreateCq { cq_caps_1: 1, ..cq });
        assert_malformed(&mut rig, CreateQp { reserved: 1, ..qp });
        assert_malformed(&mut rig, CreateQp { flags: 0x80, ..qp });
        assert_malformed(&mut rig, modify_qp);
        assert_malformed(
            &mut rig,
            RegMr {
                reserved2: 1,
                ..reg_mr
            },
        );
        assert_malformed(
            &mut rig,
            RegMr {
                permissions: 8,
                ..reg_mr
            },
        );
        assert_malformed(&mut rig, alloc_mr);

        let mut with_trailing_byte = entry_of(AllocPd {});
        // The payload must be zero beyond the command's own fields. Byte 59 is in the payload of
        // every format.
        with_trailing_byte.payload[59] = 1;
        let completions = rig.submit(0, with_trailing_byte);
        assert_eq!(completions[0].status, Status::MalformedRequest as u8);
    }
}

#[test]
fn a_broken_admin_queue_is_fatal_until_a_reset() {
    let mut rig = Rig::new("");
    // On NIC 0 the doorbell overruns the ring of 32 entries. On NIC 1 the ring is unmapped: it is
    // in the first page of the guest's memory.
    rig.write_register(0, regs::AQ_PROD_DB, 1000);
    rig.restrict_page(1, RAM_BASE, PageAccess::Unmapped);
    rig.write_register(1, regs::AQ_PROD_DB, 1);
    for nic in NICS {
        assert!(rig.has_fatal_error(nic));
    }
    rig.boot(0);
    assert_eq!(rig.admin(0, AllocPd {}), PdId(0));
}

#[test]
fn a_masked_interrupt_comes_when_it_is_unmasked() {
    let mut rig = Rig::new("");
    // Bit 0 masks vector 0, which is the admin queue's.
    rig.write_register(0, regs::INTR_MASK, 1);
    rig.admin(0, AllocPd {});
    assert!(rig.take_interrupts(0).is_empty());
    rig.write_register(0, regs::INTR_MASK, 0);
    assert_eq!(rig.take_interrupts(0), [0]);
}
