// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The invariant CRC (ICRC) that ends every packet.
//!
//! The ICRC is Ethernet's CRC-32 of the packet from its IP header on. The fields that routers and
//! switches may change count as all ones (IBA CA17-22).
//!
//! "IBA" is volume 1 of the InfiniBand Architecture Specification.

use super::headers::bth;
use etherparse::{Ipv6Header, UdpHeader};

pub(super) const ICRC_SIZE: usize = 4;

/// The CRC starts with this many bytes of ones, in place of InfiniBand's local route header.
const LRH_SIZE: usize = 8;
/// The offsets in an IPv4 header of the type of service, the TTL and the checksum.
const IPV4_VARIANT_BYTES: [usize; 4] = [1, 8, 10, 11];
/// The offsets in an IPv6 header of the traffic class, the flow label and the hop limit.
const IPV6_VARIANT_BYTES: [usize; 4] = [1, 2, 3, 7];
/// The upper half of the traffic class, which shares the first byte with IPv6's version.
const IPV6_VARIANT_FIRST_BITS: u8 = 0x0f;
const UDP_CHECKSUM_OFFSET: usize = 6;

/// Returns the ICRC of `packet`, which starts with an IP header of `ip_header_size` bytes, a UDP
/// header and a BTH.
pub(super) fn icrc(packet: &[u8], ip_header_size: usize) -> [u8; ICRC_SIZE] {
    let udp_offset = ip_header_size;
    let bth_offset = udp_offset + UdpHeader::LEN;
    let headers_size = bth_offset + bth::SIZE;

    let mut masked = [0xff; LRH_SIZE + Ipv6Header::LEN + UdpHeader::LEN + bth::SIZE];
    let headers = &mut masked[LRH_SIZE..][..headers_size];
    headers.copy_from_slice(&packet[..headers_size]);
    let is_ipv6 = ip_header_size == Ipv6Header::LEN;
    if is_ipv6 {
        headers[0] |= IPV6_VARIANT_FIRST_BITS;
    }
    let variant_bytes = if is_ipv6 {
        IPV6_VARIANT_BYTES
    } else {
        IPV4_VARIANT_BYTES
    };
    for offset in variant_bytes {
        headers[offset] = 0xff;
    }
    headers[udp_offset + UDP_CHECKSUM_OFFSET..bth_offset].fill(0xff);
    headers[bth_offset + bth::CONGESTION_BYTE] = 0xff;

    let mut crc = crc32fast::Hasher::new();
    crc.update(&masked[..LRH_SIZE + headers_size]);
    crc.update(&packet[headers_size..]);
    crc.finalize().to_le_bytes()
}
