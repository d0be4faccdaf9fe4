// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Addresses, routers and VLANs decide the same on both of the RoCE device's links.

use ferry_abi::roce::{
    admin::{QpAttr, QpType, SetGid},
    io::{AddressVector, DatagramSegment, GRH_SIZE, SendWqe, WcStatus, WqeOpcode},
};
use ferry_device::mac_address;
use ferry_rig::{
    Rig, gid, part,
    roce::{End, QKEY, address_of, request},
    wire::ROUTER,
};

const LINKS: [&str; 2] = ["", "packets"];
/// Long enough for the direct link to take it by reference.
const LENGTH: u32 = 300_000;
/// Longer than all of a QP's retries take.
const MICROS: u64 = 50_000;
const NO_ANSWER: u8 = WcStatus::RetryExcErr as u8;

fn through_router(nic: usize, hop_limit: u8) -> AddressVector {
    AddressVector {
        dmac: ROUTER,
        hop_limit,
        ..address_of(nic)
    }
}

fn set_path(rig: &mut Rig, end: &End, path: AddressVector) {
    rig.modify_qp(
        end,
        QpAttr {
            attr_mask: QpAttr::AV,
            av: path,
            ..Default::default()
        },
    );
}

fn datagram(to: &End, address: AddressVector) -> SendWqe {
    let mut send = request(WqeOpcode::Send, to.buffer);
    send.set_segment(&DatagramSegment {
        av: address,
        remote_qpn: to.qp,
        remote_qkey: QKEY,
        reserved: 0,
    });
    send
}

/// Has NIC 0 write or read over the two `paths`. Returns the status, and whether the data arrived.
fn transfer(
    link: &str,
    operation: WqeOpcode,
    paths: [AddressVector; 2],
    forwards: bool,
) -> (u8, bool) {
    let mut rig = Rig::roce(link);
    let [mut one, other] = rig.roce_pair(QpType::Rc, LENGTH);
    set_path(&mut rig, &one, paths[0]);
    set_path(&mut rig, &other, paths[1]);
    let (source, target) = if operation == WqeOpcode::RdmaRead {
        (other, one)
    } else {
        (one, other)
    };
    let data: Vec<u8> = (0..LENGTH).map(|n| (n % 251) as u8).collect();
    rig.ram[source.nic].write(source.buffer.addr.get(), &data);
    let buffers = [one.buffer];
    rig.roce_send(&mut one, request(operation, other.buffer), &buffers);
    if forwards {
        rig.pass_with_router(MICROS);
    }
    let [status] = rig.statuses(&mut one, MICROS)[..] else {
        panic!("no completion")
    };
    (
        status,
        rig.ram[target.nic].read(target.buffer.addr.get(), data.len()) == data,
    )
}

#[test]
fn a_connection_works_only_if_its_frames_would_arrive() {
    let routed = [through_router(1, 2), through_router(0, 2)];
    let cases = [
        ("a router", routed, true, 0),
        (
            "a router on the way there",
            [routed[0], address_of(0)],
            true,
            0,
        ),
        (
            "a router on the way back",
            [address_of(1), routed[1]],
            true,
            0,
        ),
        ("no forwarding", routed, false, NO_ANSWER),
        (
            "no forwarding on the way back",
            [address_of(1), routed[1]],
            false,
            NO_ANSWER,
        ),
        (
            "a hop limit of 1",
            [through_router(1, 1), routed[1]],
            true,
            NO_ANSWER,
        ),
        (
            "the same on the way back",
            [routed[0], through_router(0, 1)],
            true,
            NO_ANSWER,
        ),
        (
            "its own MAC",
            [
                AddressVector {
                    dmac: mac_address(0),
                    ..routed[0]
                },
                routed[1],
            ],
            true,
            NO_ANSWER,
        ),
    ];
    for (name, paths, forwards, expected) in cases {
        for link in LINKS {
            for operation in [WqeOpcode::RdmaWrite, WqeOpcode::RdmaRead] {
                let (status, has_arrived) = transfer(link, operation, paths, forwards);
                assert_eq!(status, expected, "{operation:?} with {name} {link}");
                assert!(
                    has_arrived || status != 0,
                    "{operation:?} with {name} {link}"
                );
            }
        }
    }
}

#[test]
fn a_connection_breaks_when_its_peer_changes_its_mac() {
    for link in LINKS {
        let mut rig = Rig::roce(link);
        let [mut one, other] = rig.roce_pair(QpType::Rc, LENGTH);
        let buffers = [one.buffer];
        for (mac, status) in [(mac_address(1), 0), (ROUTER, NO_ANSWER)] {
            rig.admin(
                1,
                SetGid {
                    gid: gid(1),
                    index: 0,
                    mac,
                    vlan_id: 0,
                },
            );
            rig.roce_send(
                &mut one,
                request(WqeOpcode::RdmaWrite, other.buffer),
                &buffers,
            );
            assert_eq!(rig.statuses(&mut one, MICROS), [status], "{link}");
        }
    }
}

#[test]
fn each_datagram_takes_its_own_route() {
    const HOP_LIMIT: u64 = 7;
    for link in LINKS {
        let mut rig = Rig::roce(link);
        let [mut one, mut other] = rig.roce_pair(QpType::Ud, 4096);
        let receives = [0, 64, 128].map(|offset| part(other.buffer, offset, GRH_SIZE as u32));
        for receive in receives {
            rig.roce_receive(&mut other, &[receive]);
        }
        for address in [through_router(1, 9), through_router(1, 1), address_of(1)] {
            rig.roce_send(&mut one, datagram(&other, address), &[]);
        }
        rig.pass_with_router(1000);
        assert_eq!(rig.statuses(&mut one, 0), [0; 3], "{link}");
        let hop_limits = receives.map(|it| rig.ram[1].get::<u8>(it.addr.get() + HOP_LIMIT));
        assert_eq!(hop_limits, [64, 8, 0], "{link}");
    }
}

#[test]
fn only_a_vlan_tag_carries_the_service_level() {
    for link in LINKS {
        for (vlan, service_level) in [(0, 0), (5, 3)] {
            let mut rig = Rig::roce(link);
            for nic in 0..2 {
                rig.admin(
                    nic,
                    SetGid {
                        gid: gid(nic),
                        index: 0,
                        mac: mac_address(nic),
                        vlan_id: vlan,
                    },
                );
            }
            let [mut one, mut other] = rig.roce_pair(QpType::Ud, 4096);
            let buffers = [other.buffer];
            rig.roce_receive(&mut other, &buffers);
            let address = AddressVector {
                sl_tclass_flowlabel: AddressVector::SL.put(11u8),
                ..address_of(1)
            };
            rig.roce_send(&mut one, datagram(&other, address), &[]);
            rig.pass(1);
            let [entry] = rig.roce_poll(&mut other)[..] else {
                panic!("no completion")
            };
            assert_eq!(entry.sl, service_level, "VLAN {vlan} {link}");
        }
    }
}

#[test]
fn the_direct_link_makes_no_frame_for_a_neighbour() {
    let mut rig = Rig::roce("");
    let [mut one, other] = rig.roce_pair(QpType::Rc, LENGTH);
    let buffers = [one.buffer];
    for operation in [WqeOpcode::RdmaWrite, WqeOpcode::RdmaRead] {
        rig.roce_send(&mut one, request(operation, other.buffer), &buffers);
    }
    assert_eq!(rig.statuses(&mut one, 1), [0, 0]);
    assert_eq!(rig.frames().len(), 0);
}
