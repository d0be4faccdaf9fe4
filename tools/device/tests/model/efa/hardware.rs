// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What real EFA refuses or may do, the settings that turn some of those behaviours off, and the
//! profiles of EFA's generations.
//!
//! `rig` is the test bench: two emulated NICs and a simulated clock. A method that acts on one NIC
//! takes its index, 0 or 1, first, as in `rig.admin(0, command)`. `local` is a QP on NIC 0 with its
//! CQ and buffer, and `peer` is the QP that it sends to. Lengths, IDs and waiting times are
//! arbitrary unless a name or a comment explains them.
//!
//! - The string that a rig is made with has settings as for `ferry run --set`. The word `roce`
//!   selects the RoCE device instead of EFA.
//! - `counter(nic, name)` reads a statistic or, for a name such as `pd`, counts those objects.
//! - `send(length)` builds a send WQE.
//! - `execute` posts a WQE, and returns the status of its CQE.
//! - `post_recv(qp, req_id)` posts a receive, whose CQE will carry `req_id`.
//! - `sub_sge(sge, offset, length)` is a part of `sge`.
//! - `reg_mr(qp, length, access)` registers new memory.
//! - `inject(fault)` takes a fault as for `ferry run --fault`.

use super::srd_rig;
use ferry_abi::{admin::*, io::*, regs};
use ferry_device::{Profile, Region};
use ferry_rig::{
    Rig,
    efa::{DEPTH, Endpoint},
    entry_of, gid, sub_sge,
};

/// Returns an RDMA write from the start of one endpoint's buffer to the start of the other's.
fn write_of(local: &Endpoint, peer: &Endpoint, length: u32) -> TxWqe {
    local.rdma_write(
        sub_sge(peer.buffer, 0, length),
        sub_sge(local.buffer, 0, length),
    )
}

#[test]
fn an_mr_is_busy_while_a_posted_receive_uses_it() {
    let (mut rig, local, peer) = srd_rig("");
    // The receive goes to each slot of the ring in turn, behind a receive for another MR.
    for _ in 0..DEPTH {
        let used_mr = rig.reg_mr(&peer, 64, access::ALL);
        let idle_mr = rig.reg_mr(&peer, 64, access::ALL);
        rig.post_recv(&peer, 0);
        rig.post_recv_sges(&peer, 1, &[peer.buffer, used_mr]);
        rig.admin(1, DeregMr { lkey: idle_mr.key });
        for _ in 0..2 {
            assert_eq!(
                rig.admin_error(1, DeregMr { lkey: used_mr.key }),
                Status::ResourceBusy
            );
            assert_eq!(rig.execute(&local, local.send(8)), CompStatus::Ok);
        }
        rig.admin(1, DeregMr { lkey: used_mr.key });
    }
    // The receives of a destroyed QP do not count.
    rig.post_recv(&peer, 0);
    rig.destroy_qp(&peer);
    rig.admin(
        1,
        DeregMr {
            lkey: peer.buffer.key,
        },
    );
}

#[test]
fn an_ah_for_a_gid_that_no_device_has_is_refused() {
    for (settings, expected_error) in [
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
        // The rig has no NIC 2.
        for dest_addr in [gid(2), [0; 16]] {
            assert_eq!(
                rig.try_admin(0, CreateAh { dest_addr, pd }).err(),
                expected_error
            );
        }
    }
}

#[test]
fn an_empty_rdma_write_needs_its_lkey() {
    let (mut rig, local, peer) = srd_rig("");
    let with_lkey = write_of(&local, &peer, 0);
    assert_eq!(rig.execute(&local, with_lkey), CompStatus::Ok);
    let without_lkey = local.rdma_write(sub_sge(peer.buffer, 0, 0), Sge::default());
    assert_eq!(
        rig.execute(&local, without_lkey),
        CompStatus::LocalErrorInvalidLkey
    );
}

#[test]
fn both_qps_must_agree_on_unsolicited_writes() {
    const FLAG: u8 = CreateQp::UNSOLICITED_WRITE_RECV;
    // The flag lets an RDMA write with immediate data complete at the peer without a receive.
    for (local_flags, peer_flags) in [(0, FLAG), (FLAG, 0)] {
        let mut rig = Rig::new("write-twice=1");
        let mut local = rig.create_endpoint_with(0, |_, qp| qp.flags = local_flags);
        let mut peer = rig.create_endpoint_with(1, |_, qp| qp.flags = peer_flags);
        rig.set_destination(&mut local, &peer);
        rig.set_destination(&mut peer, &local);
        rig.post_recv(&peer, 0);
        let data = rig.fill(0, sub_sge(local.buffer, 0, 8));
        let plain_write = write_of(&local, &peer, 8);
        let mut write_with_imm = plain_write;
        write_with_imm.ctrl |= TxWqe::HAS_IMM;

        assert_eq!(
            rig.execute(&local, write_with_imm),
            CompStatus::RemoteErrorFeatureMismatch
        );
        assert_ne!(rig.read(1, sub_sge(peer.buffer, 0, 8)), data);
        assert_eq!(rig.execute(&local, plain_write), CompStatus::Ok);
    }
}

#[test]
fn an_rdma_write_may_be_placed_twice_and_completes_once() {
    const WRITES: u32 = 2000;
    // `write-twice=N` places one RDMA write in N twice. The default is 256, which repeats about 8
    // of the 2000 writes.
    for (settings, expected_repeats) in [
        ("write-twice=1", WRITES..=WRITES),
        ("", 2..=19),
        ("write-twice=0", 0..=0),
    ] {
        let (mut rig, local, peer) = srd_rig(settings);
        let data = rig.fill(0, sub_sge(local.buffer, 0, 8));
        let target = sub_sge(peer.buffer, 0, 8);
        let mut repeats = 0;
        for _ in 0..WRITES {
            rig.post_send(&local, write_of(&local, &peer, 8));
            rig.run_once();
            assert_eq!(rig.read(1, target), data);
            // Clear the target. If the data is there again afterwards, the NIC has placed it twice.
            rig.write(1, target, &[0; 8]);
            assert_eq!(rig.wait_for_status(&local), CompStatus::Ok);
            if rig.read(1, target) == data {
                repeats += 1;
            }
        }
        assert!(expected_repeats.contains(&repeats), "{settings}: {repeats}");
        assert_eq!(
            rig.counter(1, "rdma_write_recv_bytes"),
            u64::from(8 * WRITES)
        );
    }
}

#[test]
fn a_device_with_in_order_placement_writes_each_byte_once_at_any_alignment() {
    const MR_SIZE: u32 = 20_000;
    let (mut rig, local, peer) = srd_rig("in-order-128=on write-twice=1");
    let source = rig.reg_mr(&local, MR_SIZE, access::ALL);
    let data = rig.fill(0, source);
    for (offset, length) in [(0, 128), (1, 7), (3, 2048), (5, 2049), (7, 12_345)] {
        let target = rig.reg_mr(&peer, MR_SIZE, access::ALL);
        let write = local.rdma_write(sub_sge(target, offset, length), sub_sge(source, 0, length));
        assert_eq!(rig.execute(&local, write), CompStatus::Ok);
        let mut expected = vec![0; MR_SIZE as usize];
        expected[offset as usize..][..length as usize].copy_from_slice(&data[..length as usize]);
        assert_eq!(rig.read(1, target), expected);
    }
    // A write that is placed twice counts as a retransmission. `in-order-128=on` overrides
    // `write-twice=1`, so there is none.
    assert_eq!(rig.counter(0, "retrans_pkts"), 0);
}

#[test]
fn a_function_level_reset_destroys_all_objects_of_a_pci_express_device() {
    /// The offset of PCI Express's device control register, its default, and its bit for the reset.
    const DEVICE_CONTROL: u64 = 0x78;
    const DEFAULT: u16 = 0x2810;
    const INITIATE_FLR: u16 = 1 << 15;
    // Only an EFA that is a PCI Express function has this reset. The other devices keep their PD.
    for (settings, pds_left) in [("", 0), ("pci-express=off", 1), ("roce", 1)] {
        let mut rig = Rig::new(settings);
        rig.admin(0, AllocPd {});
        rig.network
            .write(0, Region::Config, DEVICE_CONTROL, &DEFAULT.to_le_bytes());
        assert_eq!(rig.counter(0, "pd"), 1);
        rig.network.write(
            0,
            Region::Config,
            DEVICE_CONTROL,
            &(DEFAULT | INITIATE_FLR).to_le_bytes(),
        );
        assert_eq!(rig.counter(0, "pd"), pds_left, "{settings}");
    }
}

#[test]
fn each_profile_has_its_identity_and_limits() {
    /// The offset of the device ID in PCI configuration space.
    const PCI_DEVICE_ID: u64 = 2;
    const PAGES_PER_GIB: u32 = 1 << 18;
    // A *profile* is a set of settings that imitates one generation of real EFA. The rows are in
    // the order of `Profile::ALL`. The columns are the PCI device ID, whether there is a GUID, the
    // link's Gb/s, the rings in a CQ, the most MRs, the most GiB in an MR, and whether there is
    // RDMA write.
    let table = [
        (0xefa0, false, 100, 2, 262_144, 96, false),
        (0xefa1, false, 100, 1, 262_144, 96, true),
        (0xefa2, true, 200, 1, 262_144, 192, true),
        (0xefa3, true, 400, 1, 524_288, 192, true),
    ];
    for ((name, profile), row) in Profile::ALL.into_iter().zip(table) {
        let (pci_id, has_guid, gbps, sub_cqs, max_mr, max_mr_gib, has_rdma_write) = row;
        let settings: Vec<_> = profile.settings().collect();
        let mut rig = Rig::new(&settings.join(" "));
        let device = rig.admin(0, GetFeature::<DeviceAttrDesc>::default());
        let queues = rig.admin(0, GetFeature::<QueueAttrDesc1>::default());
        let mut device_id = [0; 2];
        rig.network
            .read(0, Region::Config, PCI_DEVICE_ID, &mut device_id);
        assert_eq!(u16::from_le_bytes(device_id), pci_id, "{name}");
        assert_eq!(device.guid != [0; 8], has_guid, "{name}");
        assert_eq!(device.max_link_speed_gbps, gbps, "{name}");
        assert_eq!(
            device.device_caps & caps::RDMA_WRITE != 0,
            has_rdma_write,
            "{name}"
        );
        // Bit N stands for pages of 2^N bytes, so all sizes from 4 KiB to 2 GiB are allowed.
        assert_eq!(device.page_size_cap, 0xffff_f000, "{name}");
        assert_eq!(queues.sub_cqs_per_cq, sub_cqs, "{name}");
        assert_eq!(queues.max_mr, max_mr, "{name}");
        assert_eq!(queues.max_mr_pages / PAGES_PER_GIB, max_mr_gib, "{name}");
    }
}

#[test]
fn the_admin_timeout_depends_on_its_setting_and_on_no_fault() {
    // The NIC reports its admin timeout in the `CAPS` register, in four bits and units of 100 ms,
    // and in the feature `HwHints`, in milliseconds. 0 leaves the timeout to the driver, which is
    // also how EFA gives 30000 ms, the C driver's own default.
    for (settings, fault, expected_register, expected_hint) in [
        ("", "rnr", 0, 0),
        ("", "admin-fail,op=reg-mr", 0, 0),
        ("admin-timeout-ms=30000", "admin-fail,op=reg-mr", 0, 0),
        ("admin-timeout-ms=250", "rnr", 3, 0),
        ("roce admin-timeout-ms=5000", "rnr", 15, 5000),
    ] {
        let mut rig = Rig::new(settings);
        rig.inject(fault);
        let hints = rig.admin(0, GetFeature::<HwHints>::default());
        let caps = rig.read_register(0, regs::CAPS);
        assert_eq!(
            regs::CAPS_ADMIN_CMD_TO.get(caps),
            expected_register,
            "{settings}"
        );
        assert_eq!(hints.admin_completion_timeout, expected_hint, "{settings}");
    }
}

#[test]
fn admin_delay_lasts_its_own_time_whatever_the_timeout_is() {
    for (settings, delay_ms) in [("", 1000), ("", 5000), ("admin-timeout-ms=1500", 5000)] {
        let mut rig = Rig::new(settings);
        rig.inject(&format!("admin-delay,ms={delay_ms}"));
        assert_eq!(rig.submit(0, entry_of(AllocPd {})), []);
        rig.run_for_us(delay_ms * 1000 - 1);
        assert_eq!(rig.take_admin_completions(0), []);
        rig.run_for_us(1);
        assert_eq!(rig.take_admin_completions(0).len(), 1);
    }
}
