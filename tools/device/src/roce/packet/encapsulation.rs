// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Writes what surrounds a packet: the Ethernet, IP and UDP headers in front, and the ICRC behind.
//!
//! A packet's *transport part* is what lies between: the transport headers and the padded payload.
//!
//! "IBA" is volume 1 of the InfiniBand Architecture Specification.

use super::{
    headers::ROCE_UDP_PORT,
    icrc::{ICRC_SIZE, icrc},
    route::{Gid, Route},
};
use etherparse::{
    EtherType, Ethernet2Header, IpNumber, Ipv4Header, Ipv6Header, SingleVlanHeader, UdpHeader,
};
use ferry_abi::roce::io::{AddressVector, GRH_SIZE};

/// The lowest UDP source port that RoCE v2 uses.
const FIRST_SOURCE_PORT: u16 = 0xc000;
/// The number of bits that vary in a source port.
const SOURCE_PORT_BITS: u32 = 14;

fn ip_header_size(route: &Route) -> usize {
    if route.is_ipv4() {
        Ipv4Header::MIN_LEN
    } else {
        Ipv6Header::LEN
    }
}

/// Returns the size of the UDP datagram around a transport part of `transport_size` bytes.
fn udp_length(transport_size: u32) -> u16 {
    (UdpHeader::LEN + transport_size as usize + ICRC_SIZE) as u16
}

/// Returns the bytes that a frame on `route` has apart from its transport part.
pub(super) fn overhead(route: &Route) -> u32 {
    let vlan_tag_size = if route.source.vlan.is_some() {
        SingleVlanHeader::LEN
    } else {
        0
    };
    let size =
        Ethernet2Header::LEN + vlan_tag_size + ip_header_size(route) + UdpHeader::LEN + ICRC_SIZE;
    size as u32
}

/// Returns the IPv4 address that `gid` is mapped from.
fn ipv4_address(gid: Gid) -> [u8; 4] {
    let [.., a, b, c, d] = gid;
    [a, b, c, d]
}

/// Returns the IP header for a transport part of `transport_size` bytes, in the form of a global
/// route header (GRH). An IPv6 header fills the GRH, and an IPv4 header is its second half
/// (IBA A17.4.5).
pub(super) fn grh(route: &Route, transport_size: u32) -> [u8; GRH_SIZE] {
    let av = &route.av;
    let traffic_class = AddressVector::TRAFFIC_CLASS.get(av.sl_tclass_flowlabel) as u8;
    if !route.is_ipv4() {
        let flow_label = AddressVector::FLOW_LABEL.get(av.sl_tclass_flowlabel);
        let header = Ipv6Header {
            traffic_class,
            flow_label: flow_label.try_into().unwrap_or_default(),
            payload_length: udp_length(transport_size),
            next_header: IpNumber::UDP,
            hop_limit: av.hop_limit,
            source: route.source.gid,
            destination: av.dgid,
        };
        return header.to_bytes();
    }
    // The traffic class has the DSCP in its upper 6 bits, and the ECN in its lower 2.
    let mut header = Ipv4Header {
        dscp: (traffic_class >> 2).try_into().unwrap_or_default(),
        ecn: (traffic_class & 0b11).try_into().unwrap_or_default(),
        total_len: Ipv4Header::MIN_LEN_U16 + udp_length(transport_size),
        // IBA CA17-7.
        dont_fragment: true,
        time_to_live: av.hop_limit,
        protocol: IpNumber::UDP,
        source: ipv4_address(route.source.gid),
        destination: ipv4_address(av.dgid),
        ..Default::default()
    };
    header.header_checksum = header.calc_header_checksum();
    let mut grh = [0; GRH_SIZE];
    grh[GRH_SIZE - Ipv4Header::MIN_LEN..].copy_from_slice(&header.to_bytes());
    grh
}

/// Returns the UDP source port. Routers choose a path by that port, so all packets of a connection
/// have the same one (IBA A17.3.2.1). The port is a hash of the flow label, or else of the QP
/// numbers.
fn source_port(route: &Route) -> u16 {
    let flow = match AddressVector::FLOW_LABEL.get(route.av.sl_tclass_flowlabel) {
        // The rotation keeps two equal QP numbers from cancelling out. Its amount is arbitrary.
        0 => route.src_qp_num.0 ^ route.dest_qp_num.0.rotate_left(7),
        flow_label => flow_label,
    };
    FIRST_SOURCE_PORT | (flow ^ (flow >> SOURCE_PORT_BITS)) as u16
}

/// Appends the Ethernet header, and the VLAN tag if there is one.
fn write_ethernet_header(frame: &mut Vec<u8>, route: &Route) {
    let ip_ether_type = if route.is_ipv4() {
        EtherType::IPV4
    } else {
        EtherType::IPV6
    };
    let header = Ethernet2Header {
        source: route.source.mac,
        destination: route.av.dmac,
        ether_type: match route.source.vlan {
            Some(_) => EtherType::VLAN_TAGGED_FRAME,
            None => ip_ether_type,
        },
    };
    frame.extend(header.to_bytes());
    if let Some(vlan) = route.source.vlan {
        let tag = SingleVlanHeader {
            pcp: route.vlan_priority().try_into().unwrap_or_default(),
            drop_eligible_indicator: false,
            vlan_id: vlan.get().try_into().unwrap_or_default(),
            ether_type: ip_ether_type,
        };
        frame.extend(tag.to_bytes());
    }
}

/// Replaces the contents of `frame` with a frame on `route`. `write_transport_part` must append
/// exactly `transport_size` bytes.
pub(super) fn build_frame(
    frame: &mut Vec<u8>,
    route: &Route,
    transport_size: u32,
    write_transport_part: impl FnOnce(&mut Vec<u8>),
) {
    frame.clear();
    write_ethernet_header(frame, route);

    let ip_offset = frame.len();
    let ip_header_size = ip_header_size(route);
    frame.extend(&grh(route, transport_size)[GRH_SIZE - ip_header_size..]);

    let udp_header = UdpHeader {
        source_port: source_port(route),
        destination_port: ROCE_UDP_PORT,
        length: udp_length(transport_size),
        checksum: 0,
    };
    frame.extend(udp_header.to_bytes());

    write_transport_part(frame);
    let crc = icrc(&frame[ip_offset..], ip_header_size);
    frame.extend(crc);
}
