// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Recognises RoCE v2 frames, and reads their Ethernet, IP and UDP headers.

use super::{
    headers::{ROCE_UDP_PORT, bth},
    icrc::{ICRC_SIZE, icrc},
    route::{Gid, GidEntry},
};
use etherparse::{LinkExtSlice, LinkSlice, NetSlice, SlicedPacket, TransportSlice, UdpHeader};
use ferry_abi::roce::io::AddressVector;
use std::ops::Range;

/// What a RoCE packet needs of an IPv4 or IPv6 header.
struct IpHeader<'a> {
    bytes: &'a [u8],
    sgid: Gid,
    dgid: Gid,
    traffic_class: u8,
    flow_label: u32,
    hop_limit: u8,
    /// The header has no options or extension headers, and no wrong checksum.
    is_valid: bool,
}

impl<'a> IpHeader<'a> {
    fn parse(net: &'a NetSlice<'_>) -> Option<Self> {
        match net {
            NetSlice::Ipv4(ipv4) => {
                let header = ipv4.header();
                Some(Self {
                    bytes: header.slice(),
                    sgid: header.source_addr().to_ipv6_mapped().octets(),
                    dgid: header.destination_addr().to_ipv6_mapped().octets(),
                    traffic_class: (header.dcp().value() << 2) | header.ecn().value(),
                    flow_label: 0,
                    hop_limit: header.ttl(),
                    is_valid: header.options().is_empty()
                        && ipv4.extensions().is_empty()
                        && header.to_header().calc_header_checksum() == header.header_checksum(),
                })
            }
            NetSlice::Ipv6(ipv6) => {
                let header = ipv6.header();
                Some(Self {
                    bytes: header.slice(),
                    sgid: header.source(),
                    dgid: header.destination(),
                    traffic_class: header.traffic_class(),
                    flow_label: header.flow_label().value(),
                    hop_limit: header.hop_limit(),
                    is_valid: ipv6.extensions().is_empty(),
                })
            }
            NetSlice::Arp(_) => None,
        }
    }
}

/// Returns the offset in `frame` of `part`, which is a subslice of it.
fn offset_in(frame: &[u8], part: &[u8]) -> usize {
    part.as_ptr().addr() - frame.as_ptr().addr()
}

/// An Ethernet frame to RoCE's UDP port. Nothing behind its UDP header has been checked.
pub(crate) struct Frame<'a> {
    pub(crate) bytes: &'a [u8],
    pub(crate) source: GidEntry,
    /// The destination, as the sender's address vector had it. `sgid_index` is 0.
    pub(crate) av: AddressVector,
    ip_offset: usize,
    udp_payload: Range<usize>,
    has_valid_ip_header: bool,
}

impl<'a> Frame<'a> {
    /// Returns `None` unless `bytes` are a frame to RoCE's UDP port, with at most one VLAN tag.
    pub(crate) fn parse(bytes: &'a [u8]) -> Option<Self> {
        let layers = SlicedPacket::from_ethernet(bytes).ok()?;
        let Some(LinkSlice::Ethernet2(ethernet)) = &layers.link else {
            return None;
        };
        let Some(TransportSlice::Udp(udp)) = &layers.transport else {
            return None;
        };
        if udp.destination_port() != ROCE_UDP_PORT {
            return None;
        }
        // An untagged frame gets VLAN ID 0, which becomes `None` below, and priority 0.
        let (vlan_id, priority) = match layers.link_exts.as_slice() {
            [] => (0, 0),
            [LinkExtSlice::Vlan(tag)] => (
                tag.vlan_identifier().value(),
                tag.priority_code_point().value(),
            ),
            _ => return None,
        };
        let ip = IpHeader::parse(layers.net.as_ref()?)?;
        let payload_offset = offset_in(bytes, udp.payload());
        Some(Self {
            bytes,
            source: GidEntry {
                gid: ip.sgid,
                mac: ethernet.source(),
                vlan: vlan_id.try_into().ok(),
            },
            av: AddressVector {
                dgid: ip.dgid,
                sl_tclass_flowlabel: AddressVector::FLOW_LABEL.put(ip.flow_label)
                    | AddressVector::TRAFFIC_CLASS.put(ip.traffic_class)
                    | AddressVector::SL.put(priority),
                dmac: ethernet.destination(),
                sgid_index: 0,
                hop_limit: ip.hop_limit,
            },
            ip_offset: offset_in(bytes, ip.bytes),
            udp_payload: payload_offset..payload_offset + udp.payload().len(),
            has_valid_ip_header: ip.is_valid,
        })
    }

    /// Returns where the transport headers and the padded payload are in the frame. Returns `None`
    /// if the IP header is invalid, or if there is no room for a BTH and an ICRC.
    pub(super) fn transport_part(&self) -> Option<Range<usize>> {
        if !self.has_valid_ip_header || self.udp_payload.len() < bth::SIZE + ICRC_SIZE {
            return None;
        }
        Some(self.udp_payload.start..self.udp_payload.end - ICRC_SIZE)
    }

    /// Checks the ICRC. `transport_part` is what [`Self::transport_part`] has returned.
    pub(super) fn has_valid_icrc(&self, transport_part: &Range<usize>) -> bool {
        let ip_header_size = transport_part.start - UdpHeader::LEN - self.ip_offset;
        let expected = icrc(
            &self.bytes[self.ip_offset..transport_part.end],
            ip_header_size,
        );
        self.bytes[transport_part.end..].starts_with(&expected)
    }

    /// Returns a copy of the frame whose ICRC is wrong, because one bit of its UDP payload is
    /// flipped. `random` chooses the bit.
    pub(crate) fn corrupted(&self, random: usize) -> Vec<u8> {
        let mut bytes = self.bytes.to_vec();
        if self.udp_payload.is_empty() {
            return bytes;
        }
        let mut offset = random / 8 % self.udp_payload.len();
        // The ICRC does not cover the BTH's congestion byte, so flip a bit of the first byte
        // instead.
        if offset == bth::CONGESTION_BYTE {
            offset = 0;
        }
        bytes[self.udp_payload.start + offset] ^= 1 << (random % 8);
        bytes
    }
}
