// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What is around the transport's part of a packet: Ethernet, IP, UDP and the invariant CRC.

use crate::roce::{
    envelope::Route,
    port::{Source, ip},
};
use etherparse::{
    EtherType, Ethernet2Header, IpNumber, Ipv4Header, Ipv6Header, LinkExtSlice, LinkSlice,
    NetSlice, SingleVlanHeader, SlicedPacket, TransportSlice, UdpHeader,
};
use ferry_abi::roce::io::{AddressVector, GRH_SIZE};
use std::{net::Ipv4Addr, ops::Range};

const UDP_PORT: u16 = 4791;
/// The bits that every source port has.
const SOURCE_PORTS: u16 = 0xc000;
const BTH: usize = 12;
/// The byte of the BTH in which switches mark congestion.
const BTH_VARIANT: usize = 4;
const ICRC: usize = 4;

/// The bytes that a frame on this route has beside its transport's part.
pub(super) fn overhead(route: &Route) -> u32 {
    let tag = if route.origin.vlan.is_some() {
        SingleVlanHeader::LEN
    } else {
        0
    };
    let ip = if route.is_ipv4() {
        Ipv4Header::MIN_LEN
    } else {
        Ipv6Header::LEN
    };
    (Ethernet2Header::LEN + tag + ip + UdpHeader::LEN + ICRC) as u32
}

/// The IP header, at the end of a GRH, for a transport's part of `length` bytes.
pub(super) fn network_header(route: &Route, length: u32) -> [u8; GRH_SIZE] {
    let AddressVector {
        dgid: gid,
        sl_tclass_flowlabel: flow,
        hop_limit,
        ..
    } = route.address;
    let payload = (UdpHeader::LEN + length as usize + ICRC) as u16;
    let (source, class) = (
        route.origin.gid,
        AddressVector::TRAFFIC_CLASS.get(flow) as u8,
    );
    if !route.is_ipv4() {
        return Ipv6Header {
            traffic_class: class,
            flow_label: AddressVector::FLOW_LABEL
                .get(flow)
                .try_into()
                .unwrap_or_default(),
            payload_length: payload,
            next_header: IpNumber::UDP,
            hop_limit,
            source,
            destination: gid,
        }
        .to_bytes();
    }
    let [source, destination] = [source, gid].map(|gid| std::array::from_fn(|n| gid[12 + n]));
    let mut header = Ipv4Header {
        dscp: (class >> 2).try_into().unwrap_or_default(),
        ecn: (class & 3).try_into().unwrap_or_default(),
        total_len: Ipv4Header::MIN_LEN_U16 + payload,
        dont_fragment: true,
        time_to_live: hop_limit,
        protocol: IpNumber::UDP,
        source,
        destination,
        ..Default::default()
    };
    header.header_checksum = header.calc_header_checksum();
    let mut grh = [0; GRH_SIZE];
    grh[GRH_SIZE - Ipv4Header::MIN_LEN..].copy_from_slice(&header.to_bytes());
    grh
}

/// The CRC of a packet from its IP header on, which has `ip` bytes and is followed by UDP and a BTH.
fn invariant_crc(packet: &[u8], ip: usize) -> [u8; ICRC] {
    // What stands for InfiniBand's local route header.
    const LEAD: usize = 8;
    let length = ip + UdpHeader::LEN + BTH;
    let mut masked = [0xff; LEAD + Ipv6Header::LEN + UdpHeader::LEN + BTH];
    let headers = &mut masked[LEAD..][..length];
    headers.copy_from_slice(&packet[..length]);
    let variant: &[usize] = if ip == Ipv6Header::LEN {
        headers[0] |= 0x0f;
        &[1, 2, 3, 7]
    } else {
        &[1, 8, 10, 11]
    };
    for at in variant
        .iter()
        .chain(&[ip + 6, ip + 7, ip + UdpHeader::LEN + BTH_VARIANT])
    {
        headers[*at] = 0xff;
    }
    let mut crc = crc32fast::Hasher::new();
    crc.update(&masked[..LEAD + length]);
    crc.update(&packet[length..]);
    crc.finalize().to_le_bytes()
}

/// Makes `frame` anew, around the `length` bytes that `fill` appends.
pub(super) fn build(
    frame: &mut Vec<u8>,
    route: &Route,
    length: u32,
    fill: impl FnOnce(&mut Vec<u8>),
) {
    let (
        Route {
            origin, address, ..
        },
        ipv4,
    ) = (route, route.is_ipv4());
    let inner = if ipv4 {
        EtherType::IPV4
    } else {
        EtherType::IPV6
    };
    let ether_type = origin.vlan.map_or(inner, |_| EtherType::VLAN_TAGGED_FRAME);
    frame.clear();
    frame.extend(
        Ethernet2Header {
            source: origin.mac,
            destination: address.dmac,
            ether_type,
        }
        .to_bytes(),
    );
    if let Some(vlan) = origin.vlan {
        let tag = SingleVlanHeader {
            pcp: route.priority().try_into().unwrap_or_default(),
            drop_eligible_indicator: false,
            vlan_id: vlan.get().try_into().unwrap_or_default(),
            ether_type: inner,
        };
        frame.extend(tag.to_bytes());
    }
    let (start, ip) = (
        frame.len(),
        if ipv4 {
            Ipv4Header::MIN_LEN
        } else {
            Ipv6Header::LEN
        },
    );
    frame.extend(&network_header(route, length)[GRH_SIZE - ip..]);
    // Routers keep a flow on one path by its source port.
    let entropy = match AddressVector::FLOW_LABEL.get(address.sl_tclass_flowlabel) {
        0 => route.source.0 ^ route.destination.0.rotate_left(7),
        label => label,
    };
    let udp = UdpHeader {
        source_port: SOURCE_PORTS | (entropy ^ (entropy >> 14)) as u16,
        destination_port: UDP_PORT,
        length: (UdpHeader::LEN + length as usize + ICRC) as u16,
        checksum: 0,
    };
    frame.extend(udp.to_bytes());
    fill(frame);
    let crc = invariant_crc(&frame[start..], ip);
    frame.extend(crc);
}

/// A frame to RoCE's UDP port. Its transport's part has not been looked at.
pub(in crate::roce) struct Frame<'a> {
    pub(in crate::roce) bytes: &'a [u8],
    pub(in crate::roce) origin: Source,
    pub(in crate::roce) address: AddressVector,
    /// Where the IP header starts, and where UDP's payload is.
    ip: usize,
    payload: Range<usize>,
    /// Its IP header has a good checksum and no options, as RoCE demands.
    is_plain: bool,
}

impl<'a> Frame<'a> {
    pub(in crate::roce) fn parse(bytes: &'a [u8]) -> Option<Self> {
        let packet = SlicedPacket::from_ethernet(bytes).ok()?;
        let (LinkSlice::Ethernet2(link), TransportSlice::Udp(udp)) =
            (packet.link?, packet.transport?)
        else {
            return None;
        };
        let (vlan, priority) = match packet.link_exts.as_slice() {
            _ if udp.destination_port() != UDP_PORT => return None,
            [] => (0, 0),
            [LinkExtSlice::Vlan(tag)] => (
                tag.vlan_identifier().value(),
                tag.priority_code_point().value(),
            ),
            _ => return None,
        };
        let gid = |address: Ipv4Addr| address.to_ipv6_mapped().octets();
        let (header, gids, class, label, hop_limit, is_plain) = match packet.net.as_ref()? {
            NetSlice::Ipv4(ipv4) => {
                let it = ipv4.header();
                let class = (it.dcp().value() << 2) | it.ecn().value();
                let is_plain = it.options().is_empty()
                    && ipv4.extensions().is_empty()
                    && it.to_header().calc_header_checksum() == it.header_checksum();
                (
                    it.slice(),
                    [it.source_addr(), it.destination_addr()].map(gid),
                    class,
                    0,
                    it.ttl(),
                    is_plain,
                )
            }
            NetSlice::Ipv6(ipv6) => {
                let (it, is_plain) = (ipv6.header(), ipv6.extensions().is_empty());
                let (gids, label) = ([it.source(), it.destination()], it.flow_label().value());
                (
                    it.slice(),
                    gids,
                    it.traffic_class(),
                    label,
                    it.hop_limit(),
                    is_plain,
                )
            }
            NetSlice::Arp(_) => return None,
        };
        let flow = AddressVector::FLOW_LABEL.put(label)
            | AddressVector::TRAFFIC_CLASS.put(class)
            | AddressVector::SL.put(priority);
        let offset = |part: &[u8]| part.as_ptr().addr() - bytes.as_ptr().addr();
        Some(Self {
            bytes,
            origin: Source {
                gid: gids[0],
                mac: link.source(),
                vlan: vlan.try_into().ok(),
            },
            address: AddressVector {
                dgid: gids[1],
                sl_tclass_flowlabel: flow,
                dmac: link.destination(),
                sgid_index: 0,
                hop_limit,
            },
            ip: offset(header),
            payload: offset(udp.payload())..offset(udp.payload()) + udp.payload().len(),
            is_plain,
        })
    }

    pub(in crate::roce) fn is_multicast(&self) -> bool {
        ip(self.address.dgid).is_multicast()
    }

    /// Where its transport's part is, if that can have a BTH.
    pub(super) fn transport(&self) -> Option<Range<usize>> {
        let Range { start, end } = self.payload;
        (self.is_plain && end - start >= BTH + ICRC).then(|| start..end - ICRC)
    }

    /// Checks the CRC after `transport`, which [`Self::transport`] gave.
    pub(super) fn is_intact(&self, transport: &Range<usize>) -> bool {
        let ip = transport.start - UdpHeader::LEN - self.ip;
        self.bytes[transport.end..]
            .starts_with(&invariant_crc(&self.bytes[self.ip..transport.end], ip))
    }

    /// A copy with one bit flipped where the CRC covers it. `choice` says which.
    pub(in crate::roce) fn corrupted(&self, choice: usize) -> Vec<u8> {
        let mut bytes = self.bytes.to_vec();
        if let Some(at) = (choice / 8).checked_rem(self.payload.len()) {
            bytes[self.payload.start + if at == BTH_VARIANT { 0 } else { at }] ^= 1 << (choice % 8);
        }
        bytes
    }
}
