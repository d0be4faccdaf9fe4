// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Registers, resets and the framing of admin commands.

use ferry_abi::{admin::*, io::CompStatus, regs};
use ferry_rig::{RAM_BASE, Rig};

const FORMATS: [(&str, AdminApiVersion); 3] = [
    ("admin-format=0.1", AdminApiVersion::V1),
    ("admin-format=0.2", AdminApiVersion::V2),
    ("admin-format=0.3", AdminApiVersion::V3),
];

/// The status of an `AllocPd` whose entry has `bits` flipped at `at`.
fn spoil(rig: &mut Rig, at: usize, bits: u8) -> Option<Status> {
    let done = rig.submit(0, AqEntry::new(&AllocPd {}, 0), |entry| entry[at] ^= bits);
    Status::from_raw(done[0].status)
}

#[test]
fn a_register_is_read_by_dma_only_as_bus_master() {
    let mut rig = Rig::cold("dma-width=40", 0, 1 << 20);
    let response = rig.ram[0].alloc(8);
    rig.set_address(0, regs::MMIO_RESP, response);
    let request = regs::MMIO_REG_READ_REG_OFF.put(regs::CAPS as u32) | 77;
    rig.set_register(0, regs::MMIO_REG_READ, request);
    assert_eq!(rig.ram[0].get::<u64>(response), 0);

    rig.set_bus_master(0, true);
    rig.set_register(0, regs::MMIO_REG_READ, request);
    let answer: regs::MmioReadResp = rig.ram[0].get(response);
    assert_eq!(
        (answer.req_id, usize::from(answer.reg_off)),
        (77, regs::CAPS)
    );
    assert_eq!(regs::CAPS_DMA_ADDR_WIDTH.get(answer.reg_val), 40);
}

#[test]
fn a_reset_forgets_every_object_and_request() {
    let mut rig = Rig::new("");
    let (a, _) = rig.pair();
    rig.post(&a, a.message(8));
    rig.set_register(
        0,
        regs::DEV_CTL,
        regs::DEV_CTL_DEV_RESET | regs::DEV_CTL_RESET_REASON.put(2u8),
    );
    assert_eq!(
        rig.register(0, regs::DEV_STS),
        regs::DEV_STS_RESET_IN_PROGRESS
    );
    rig.expect_trace("reset: AdminTimeout");
    rig.set_register(0, regs::DEV_CTL, 0);
    assert_eq!(rig.register(0, regs::DEV_STS), regs::DEV_STS_READY);
    assert!(rig.network.describe_objects(0).is_empty());
    assert_eq!((rig.step(), rig.count(1, "qp")), (None, 1));
}

#[test]
fn requests_wait_while_bus_mastering_is_off() {
    let mut rig = Rig::new("");
    let (a, b) = rig.pair();
    rig.receive(&b, 0);
    rig.post(&a, a.message(8));
    rig.set_bus_master(0, false);
    rig.pass(1000);
    assert_eq!((rig.poll(&a), rig.poll(&b)), (vec![], vec![]));
    rig.set_bus_master(0, true);
    assert_eq!(rig.wait(&a).status, CompStatus::Ok as u8);
}

#[test]
fn the_checksum_has_its_published_check_value() {
    assert_eq!(checksum(b"123456789"), 0xb4c8);
}

#[test]
fn each_format_carries_commands_over_many_laps() {
    for (setting, format) in FORMATS {
        let mut rig = Rig::new(setting);
        assert_eq!(rig.format, format);
        for pd in 0..100 {
            assert_eq!(rig.admin(0, AllocPd {}), PdId(pd));
        }
        assert_eq!(rig.interrupts(0), [0; 100]);
        let done = rig.submit(0, AqEntry::new(&AllocPd {}, 0), |_| {});
        assert_eq!(done[0].checksum == 0, format == AdminApiVersion::V1);
    }
}

#[test]
fn a_command_with_a_bad_checksum_does_nothing() {
    let mut rig = Rig::new("admin-format=0.3");
    for at in [4, 5, 12, 127] {
        assert_eq!(spoil(&mut rig, at, 1), Some(Status::MalformedRequest));
        rig.expect_trace("checksum is wrong");
    }
    assert_eq!(rig.count(0, "pd"), 0);
}

#[test]
fn bad_headers_are_refused() {
    let mut rig = Rig::new("admin-format=0.1");
    for (at, bits, words) in [
        (1, 0x80, "reserved"),
        (3, 0x80, "reserved"),
        (3, 1, "phase"),
    ] {
        assert_eq!(spoil(&mut rig, at, bits), Some(Status::MalformedRequest));
        rig.expect_trace(words);
    }
    assert_eq!(spoil(&mut rig, 2, 0x80), Some(Status::BadOpcode));
}

#[test]
fn reserved_bits_of_commands_are_refused() {
    for (setting, _) in FORMATS {
        let mut rig = Rig::new(setting);
        let end = rig.open(0, |_, _| {});
        let (cq, qp) = end.made;
        let statuses = [
            rig.refusal(0, CreateCq { reserved: 1, ..cq }),
            rig.refusal(0, CreateCq { cq_caps_1: 1, ..cq }),
            rig.refusal(0, CreateQp { reserved: 1, ..qp }),
            rig.refusal(0, CreateQp { flags: 0x80, ..qp }),
            rig.refusal(
                0,
                ModifyQp {
                    modify_mask: 1 << 6,
                    ..end.transition(QpState::Rts)
                },
            ),
            rig.refusal(
                0,
                RegMr {
                    reserved2: 1,
                    ..Default::default()
                },
            ),
            rig.refusal(
                0,
                RegMr {
                    permissions: 8,
                    ..Default::default()
                },
            ),
            rig.refusal(
                0,
                AllocMr {
                    pd: end.pd,
                    reserved: 1,
                    max_pages: 1,
                },
            ),
        ];
        assert_eq!(statuses, [Status::MalformedRequest; 8]);
        let mut trailing = AqEntry::new(&AllocPd {}, 0);
        trailing.payload[59] = 1;
        assert_eq!(
            rig.submit(0, trailing, |_| {})[0].status,
            Status::MalformedRequest as u8
        );
    }
}

#[test]
fn a_broken_admin_queue_is_fatal_until_a_reset() {
    let mut rig = Rig::new("");
    rig.set_register(0, regs::AQ_PROD_DB, 1000);
    rig.withhold(1, RAM_BASE, false);
    rig.set_register(1, regs::AQ_PROD_DB, 1);
    for nic in 0..2 {
        assert_ne!(
            rig.register(nic, regs::DEV_STS) & regs::DEV_STS_FATAL_ERROR,
            0
        );
    }
    rig.boot(0);
    assert_eq!(rig.admin(0, AllocPd {}), PdId(0));
}

#[test]
fn a_masked_interrupt_comes_when_it_is_unmasked() {
    let mut rig = Rig::new("");
    rig.set_register(0, regs::INTR_MASK, 1);
    rig.admin(0, AllocPd {});
    assert!(rig.interrupts(0).is_empty());
    rig.set_register(0, regs::INTR_MASK, 0);
    assert_eq!(rig.interrupts(0), [0]);
}
