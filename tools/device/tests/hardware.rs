// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What real EFA refuses or may do, and the settings that turn each off.

use ferry_abi::{admin::*, io::*, regs};
use ferry_device::{Profile, Region};
use ferry_rig::{DEPTH, End, Rig, gid, part};

fn write(a: &End, b: &End, length: u32) -> TxWqe {
    a.request(
        SendOpType::RdmaWrite,
        &[part(b.buffer, 0, length), part(a.buffer, 0, length)],
    )
}

#[test]
fn a_region_is_busy_while_a_posted_receive_uses_it() {
    let mut rig = Rig::new("");
    let (a, b) = rig.pair();
    // Each place in the ring has its turn, behind a receive of another region.
    for _ in 0..DEPTH {
        let (used, idle) = (
            rig.region(&b, 64, access::ALL),
            rig.region(&b, 64, access::ALL),
        );
        rig.receive(&b, 0);
        rig.receive_with(&b, 1, &[b.buffer, used], |_| {});
        rig.admin(1, DeregMr { lkey: idle.key });
        for _ in 0..2 {
            assert_eq!(
                rig.refusal(1, DeregMr { lkey: used.key }),
                Status::ResourceBusy
            );
            assert_eq!(rig.perform(&a, a.message(8)), CompStatus::Ok);
        }
        rig.admin(1, DeregMr { lkey: used.key });
    }
    rig.receive(&b, 0);
    rig.admin(
        1,
        DestroyQp {
            qp_handle: b.qp.qp_handle,
        },
    );
    rig.admin(1, DeregMr { lkey: b.buffer.key });

    let mut rig = Rig::new("busy-mr=off");
    let (a, _) = rig.pair();
    rig.receive(&a, 0);
    rig.admin(0, DeregMr { lkey: a.buffer.key });
}

#[test]
fn an_address_that_no_device_has_is_refused() {
    for (settings, expected) in [
        ("", Some(Status::IllegalParameter)),
        ("check-ah-gid=off", None),
    ] {
        let mut rig = Rig::new(settings);
        let pd = rig.admin(0, AllocPd {});
        rig.admin(
            0,
            CreateAh {
                dest_addr: gid(1),
                pd,
            },
        );
        for gid in [gid(2), [0; 16]] {
            assert_eq!(
                rig.command(0, CreateAh { dest_addr: gid, pd }, 0).err(),
                expected
            );
        }
    }
}

#[test]
fn an_empty_write_needs_its_lkey() {
    for (settings, expected) in [
        ("", CompStatus::LocalErrorInvalidLkey),
        ("check-empty-write=off", CompStatus::Ok),
    ] {
        let mut rig = Rig::new(settings);
        let (a, b) = rig.pair();
        assert_eq!(rig.perform(&a, write(&a, &b, 0)), CompStatus::Ok);
        let keyless = a.request(
            SendOpType::RdmaWrite,
            &[part(b.buffer, 0, 0), Sge::default()],
        );
        assert_eq!(rig.perform(&a, keyless), expected);
    }
}

#[test]
fn both_ends_must_agree_on_unsolicited_writes() {
    for (settings, agree) in [("write-twice=1", false), ("check-unsolicited=off", true)] {
        for flags in
            [[0, 1], [1, 0]].map(|ends| ends.map(|on| on * CreateQp::UNSOLICITED_WRITE_RECV))
        {
            let mut rig = Rig::new(settings);
            let [mut a, mut b] = [0, 1].map(|nic| rig.open(nic, |_, qp| qp.flags = flags[nic]));
            rig.aim(&mut a, &b);
            rig.aim(&mut b, &a);
            rig.receive(&b, 0);
            let data = rig.fill(&a, part(a.buffer, 0, 8));
            let mut request = write(&a, &b, 8);
            request.ctrl |= TxWqe::HAS_IMM;
            assert_eq!(rig.perform(&a, request) as u8, if agree { 0 } else { 18 });
            assert_eq!(rig.bytes(&b, part(b.buffer, 0, 8)) == data, agree);
            assert_eq!(rig.perform(&a, write(&a, &b, 8)), CompStatus::Ok);
        }
    }
}

#[test]
fn a_write_may_be_placed_twice_and_completes_once() {
    for (settings, range) in [
        ("write-twice=1", 2000..2001),
        ("", 2..20),
        ("write-twice=0", 0..1),
    ] {
        let mut rig = Rig::new(settings);
        let (a, b) = rig.pair();
        let (data, target) = (rig.fill(&a, part(a.buffer, 0, 8)), part(b.buffer, 0, 8));
        let mut twice = 0;
        for _ in 0..2000 {
            rig.post(&a, write(&a, &b, 8));
            rig.step();
            assert_eq!(rig.bytes(&b, target), data);
            rig.ram[1].write(target.addr.get(), &[0; 8]);
            assert_eq!(rig.wait(&a).status, 0);
            twice += u32::from(rig.bytes(&b, target) == data);
        }
        assert!(range.contains(&twice), "{settings}: {twice}");
        assert_eq!(rig.count(1, "rdma_write_recv_bytes"), 16_000);
    }
}

#[test]
fn a_function_level_reset_forgets_all() {
    for (settings, left) in [("", 0), ("pci-express=off", 1), ("roce", 1)] {
        let mut rig = Rig::new(settings);
        rig.admin(0, AllocPd {});
        rig.network
            .write(0, Region::Config, 0x78, &0x2810u16.to_le_bytes());
        assert_eq!(rig.count(0, "pd"), 1);
        rig.network
            .write(0, Region::Config, 0x78, &0xa810u16.to_le_bytes());
        assert_eq!(rig.count(0, "pd"), left, "{settings}");
    }
}

#[test]
fn each_profile_has_its_identity_and_limits() {
    // The PCI ID, whether it has a GUID, Gb/s, sub-CQs, regions, GiB in one, and RDMA write.
    let expected = [
        (0xefa0, false, 100, 2, 262_144, 96, false),
        (0xefa1, false, 100, 1, 262_144, 96, true),
        (0xefa2, true, 200, 1, 262_144, 192, true),
        (0xefa3, true, 400, 1, 524_288, 192, true),
    ];
    for ((_, profile), expected) in Profile::ALL.into_iter().zip(expected) {
        let mut rig = Rig::new(&profile.settings().collect::<Vec<_>>().join(" "));
        let device = rig.admin(0, GetFeature::<DeviceAttrDesc>::default());
        let queues = rig.admin(0, GetFeature::<QueueAttrDesc1>::default());
        let mut id = [0; 2];
        rig.network.read(0, Region::Config, 2, &mut id);
        let found = (
            u16::from_le_bytes(id),
            device.guid != [0; 8],
            device.max_link_speed_gbps,
            queues.sub_cqs_per_cq,
            queues.max_mr,
            queues.max_mr_pages >> 18,
            device.device_caps & caps::RDMA_WRITE != 0,
        );
        assert_eq!((found, device.page_size_cap), (expected, 0xffff_f000));
    }
}

#[test]
fn only_its_key_sets_the_admin_timeout() {
    // The register's units of 100 ms, and the hint.
    for (settings, fault, expected) in [
        ("", "rnr", (0, 0)),
        ("", "admin-fail,op=reg-mr", (0, 0)),
        ("admin-timeout-ms=30000", "admin-fail,op=reg-mr", (0, 0)),
        ("admin-timeout-ms=250", "rnr", (3, 0)),
        ("roce admin-timeout-ms=5000", "rnr", (15, 5000)),
    ] {
        let mut rig = Rig::new(settings);
        rig.inject(fault);
        let hint = rig
            .admin(0, GetFeature::<HwHints>::default())
            .admin_completion_timeout;
        assert_eq!(
            (
                regs::CAPS_ADMIN_CMD_TO.get(rig.register(0, regs::CAPS)),
                hint
            ),
            expected
        );
    }
}

#[test]
fn admin_delay_lasts_its_own_time_whatever_the_timeout() {
    for (settings, ms, seconds) in [
        ("", 1000, 1),
        ("", 5000, 5),
        ("admin-timeout-ms=1500", 5000, 5),
    ] {
        let mut rig = Rig::new(settings);
        rig.inject(&format!("admin-delay,ms={ms}"));
        assert!(
            rig.submit(0, AqEntry::new(&AllocPd {}, 0), |_| {})
                .is_empty()
        );
        rig.pass(seconds * 1_000_000 - 1);
        assert!(rig.admin_completions(0).is_empty());
        rig.pass(1);
        assert_eq!(rig.admin_completions(0).len(), 1);
    }
}
