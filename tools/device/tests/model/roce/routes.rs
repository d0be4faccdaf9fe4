// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Addresses, routers, VLANs and multicast. The direct link must decide as the packet link does.
//!
//! The RoCE device has two *links*. The *packet link* (the setting `packets`) carries real RoCE v2
//! frames through an emulated Ethernet switch. The *direct link* (the default) hands data straight
//! from one NIC to the other.
//!
//! `av_of(nic)` is the address vector that leads straight to a NIC, with a hop limit of 64.
//! `av_through_router(nic, hop_limit)` leads there through the rig's router, which is in
//! `tools/device/rig/src/wire.rs`.
//!
//! `rig` is the test bench: two emulated NICs and a simulated clock. A method that acts on one NIC
//! takes its index, 0 or 1, first, as in `rig.admin(0, command)`. `local` is a QP on NIC 0 with its
//! CQ and buffer, and `peer` is the QP that it sends to. Lengths, IDs and waiting times are
//! arbitrary unless a name or a comment explains them.
//!
//! - `sub_sge(sge, offset, length)` is a part of `sge`.
//! - `statuses_after_us(qp, micros)` lets `micros` microseconds pass, and polls the QP's CQ.
//! - `roce_pair(qp_type, buffer_size)` creates two connected QPs.

use super::{LINKS, connected, from_hex};
use ferry_abi::roce::{
    MULTICAST_QPN,
    admin::{AttachMcast, QpAttr, QpNumber, QpType, SetGid},
    io::{AddressVector, GRH_SIZE, WcStatus, WqeOpcode},
};
use ferry_device::mac_address;
use ferry_rig::{
    NICS, Rig,
    roce::{av_of, datagram_wqe, default_gid_entry, wqe},
    sub_sge,
    wire::{ROUTER_MAC, SOURCE_MAC},
};

/// A length that the direct link copies straight from guest to guest, and not through a buffer.
const LENGTH: u32 = 300_000;
/// A time in which a QP uses up all of its retries: three tries of about 4.2 ms each.
const ALL_RETRIES_US: u64 = 50_000;

fn av_through_router(nic: usize, hop_limit: u8) -> AddressVector {
    AddressVector {
        dmac: ROUTER_MAC,
        hop_limit,
        ..av_of(nic)
    }
}

/// Returns a rig whose two NICs have their GIDs on `vlan_ids`. 0 is no VLAN.
fn rig_with_vlans(link: &str, vlan_ids: [u16; 2]) -> Rig {
    let mut rig = Rig::roce(link);
    for nic in NICS {
        rig.admin(
            nic,
            SetGid {
                vlan_id: vlan_ids[nic],
                ..default_gid_entry(nic)
            },
        );
    }
    rig
}

/// What the rig's router does with the frames that are sent to it.
#[derive(Clone, Copy, PartialEq)]
enum Router {
    Forwards,
    Drops,
}

/// Asserts that an RDMA write and an RDMA read from NIC 0 complete with `expected` on both links.
/// `avs` are the address vectors of the QPs on NICs 0 and 1.
#[track_caller]
fn assert_transfers_end(avs: [AddressVector; 2], router: Router, expected: WcStatus) {
    for link in LINKS {
        for (opcode, source_nic) in [(WqeOpcode::RdmaWrite, 0), (WqeOpcode::RdmaRead, 1)] {
            let target_nic = 1 - source_nic;
            let mut rig = Rig::roce(link);
            let endpoints = rig.roce_pair(QpType::Rc, LENGTH);
            for nic in NICS {
                let attr = QpAttr {
                    attr_mask: QpAttr::AV,
                    av: avs[nic],
                    ..Default::default()
                };
                rig.roce_modify_qp(&endpoints[nic], attr);
            }
            let data = rig.fill(source_nic, endpoints[source_nic].buffer);
            let [mut local, peer] = endpoints;
            rig.roce_post_send(&mut local, wqe(opcode, peer.buffer), &[endpoints[0].buffer]);
            if router == Router::Forwards {
                rig.run_with_router_for_us(ALL_RETRIES_US);
            }
            assert_eq!(
                rig.statuses_after_us(&mut local, ALL_RETRIES_US),
                [expected],
                "{opcode:?} {link}"
            );
            if expected == WcStatus::Success {
                assert!(
                    rig.read(target_nic, endpoints[target_nic].buffer) == data,
                    "{opcode:?} {link}"
                );
            }
        }
    }
}

#[test]
fn a_connection_works_only_if_its_frames_would_arrive() {
    use Router::{Drops, Forwards};
    use WcStatus::{RetryExcErr, Success};
    let routed_out = av_through_router(1, 2);
    let routed_back = av_through_router(0, 2);
    assert_transfers_end([routed_out, routed_back], Forwards, Success);
    assert_transfers_end([routed_out, av_of(0)], Forwards, Success);
    assert_transfers_end([av_of(1), routed_back], Forwards, Success);

    assert_transfers_end([routed_out, routed_back], Drops, RetryExcErr);
    assert_transfers_end([av_of(1), routed_back], Drops, RetryExcErr);

    // A router does not forward a frame with a hop limit of 1.
    assert_transfers_end(
        [av_through_router(1, 1), routed_back],
        Forwards,
        RetryExcErr,
    );
    assert_transfers_end([routed_out, av_through_router(0, 1)], Forwards, RetryExcErr);

    let to_own_mac = AddressVector {
        dmac: mac_address(0),
        ..routed_out
    };
    assert_transfers_end([to_own_mac, routed_back], Forwards, RetryExcErr);
}

#[test]
fn a_connection_breaks_when_its_peer_changes_its_mac_address() {
    for link in LINKS {
        let (mut rig, mut local, peer) = connected(link, QpType::Rc);
        let source = sub_sge(local.buffer, 0, LENGTH);
        for (mac, expected) in [
            (mac_address(1), WcStatus::Success),
            (ROUTER_MAC, WcStatus::RetryExcErr),
        ] {
            rig.admin(
                1,
                SetGid {
                    mac,
                    ..default_gid_entry(1)
                },
            );
            rig.roce_post_send(
                &mut local,
                wqe(WqeOpcode::RdmaWrite, peer.buffer),
                &[source],
            );
            assert_eq!(
                rig.statuses_after_us(&mut local, ALL_RETRIES_US),
                [expected],
                "{link}"
            );
        }
    }
}

#[test]
fn each_datagram_takes_its_own_route() {
    // The offset of the hop limit in a GRH.
    const GRH_HOP_LIMIT: u64 = 7;
    for link in LINKS {
        let (mut rig, mut local, mut peer) = connected(link, QpType::Ud);
        let grhs = [0, 64, 128].map(|offset| sub_sge(peer.buffer, offset, GRH_SIZE as u32));
        for grh in grhs {
            rig.roce_post_recv(&mut peer, &[grh]);
        }
        for av in [av_through_router(1, 9), av_through_router(1, 1), av_of(1)] {
            rig.roce_post_send(&mut local, datagram_wqe(av, peer.qp_num), &[]);
        }
        rig.run_with_router_for_us(1000);
        assert_eq!(
            rig.statuses_after_us(&mut local, 0),
            [WcStatus::Success; 3],
            "{link}"
        );
        // The datagram with the hop limit 64 needs no router, and arrives first. The one with 9 has
        // lost one hop at the router. The one with 1 is dropped there, so the last receive buffer
        // still has zeros.
        let hop_limits: [u8; 3] =
            grhs.map(|grh| rig.ram[1].read_value(grh.addr.get() + GRH_HOP_LIMIT));
        assert_eq!(hop_limits, [64, 8, 0], "{link}");
    }
}

#[test]
fn a_vlans_frames_are_tagged_and_reach_only_that_vlan() {
    for link in LINKS {
        for (peer_vlan, expected) in [
            (5, WcStatus::Success),
            (6, WcStatus::RetryExcErr),
            (0, WcStatus::RetryExcErr),
        ] {
            let mut rig = rig_with_vlans(link, [5, peer_vlan]);
            let [mut local, peer] = rig.roce_pair(QpType::Rc, 4096);
            rig.roce_post_send(&mut local, wqe(WqeOpcode::RdmaWrite, peer.buffer), &[]);
            assert_eq!(
                rig.statuses_after_us(&mut local, 100_000),
                [expected],
                "{link} {peer_vlan}"
            );

            let frames = rig.take_frames();
            if link == "packets" {
                assert!(!frames.is_empty());
            }
            // An 802.1Q tag for VLAN 5, and the EtherType of IPv6.
            let tag_and_ether_type = from_hex("8100 0005 86dd");
            for frame in frames {
                assert!(frame[SOURCE_MAC.end..].starts_with(&tag_and_ether_type));
            }
        }
    }
}

#[test]
fn only_a_vlan_tag_carries_the_service_level() {
    for link in LINKS {
        // A tag has room for the lowest three bits of the service level 11.
        for (vlan_id, expected_sl) in [(0, 0), (5, 3)] {
            let mut rig = rig_with_vlans(link, [vlan_id; 2]);
            let [mut local, mut peer] = rig.roce_pair(QpType::Ud, 4096);
            let target = peer.buffer;
            rig.roce_post_recv(&mut peer, &[target]);
            let av = AddressVector {
                sl_tclass_flowlabel: AddressVector::SL.put(11u8),
                ..av_of(1)
            };
            rig.roce_post_send(&mut local, datagram_wqe(av, peer.qp_num), &[]);
            rig.run_for_us(1);
            let [cqe] = rig.roce_poll_cq(&mut peer)[..] else {
                panic!("the receive has not had one CQE")
            };
            assert_eq!(cqe.sl, expected_sl, "VLAN {vlan_id} {link}");
        }
    }
}

#[test]
fn a_multicast_leaves_even_if_its_group_is_among_the_senders_gids() {
    const GROUP: [u8; 16] = [0xff; 16];
    let (mut rig, mut local, mut peer) = connected("packets", QpType::Ud);
    rig.admin(
        0,
        SetGid {
            gid: GROUP,
            index: 1,
            ..default_gid_entry(0)
        },
    );
    rig.admin(
        1,
        AttachMcast {
            gid: GROUP,
            qp_num: peer.qp_num,
        },
    );
    let target = peer.buffer;
    rig.roce_post_recv(&mut peer, &[target]);
    let av = AddressVector {
        dgid: GROUP,
        // IPv6 multicast MAC addresses start with 33:33.
        dmac: [0x33; 6],
        ..av_of(1)
    };
    rig.roce_post_send(&mut local, datagram_wqe(av, QpNumber(MULTICAST_QPN)), &[]);
    assert_eq!(rig.statuses_after_us(&mut peer, 10), [WcStatus::Success]);
}

#[test]
fn the_direct_link_makes_no_frame_for_a_neighbour() {
    let (mut rig, mut local, peer) = connected("", QpType::Rc);
    let local_sge = sub_sge(local.buffer, 0, LENGTH);
    for opcode in [WqeOpcode::RdmaWrite, WqeOpcode::RdmaRead] {
        rig.roce_post_send(&mut local, wqe(opcode, peer.buffer), &[local_sge]);
    }
    assert_eq!(rig.statuses_after_us(&mut local, 1), [WcStatus::Success; 2]);
    assert_eq!(rig.take_frames().len(), 0);
}
