// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The test rig's view of the emulated Ethernet between its two NICs: a capture of all frames, a
//! router, and frames from other machines.
//!
//! Frames are built here without the device model's own encoder, so that the two check each other.
//! The offsets and functions here assume a frame with no VLAN tag, and with the IPv6 addresses of
//! [`gid`].

use crate::{Rig, gid, shared::Shared};
use ferry_device::{Interface, Switch, mac_address};
use std::ops::Range;

// Offsets in a frame.
const DESTINATION_MAC: Range<usize> = 0..6;
pub const SOURCE_MAC: Range<usize> = 6..12;
const IP: usize = 14;
const IP_PAYLOAD_LENGTH: usize = IP + 4;
const IP_HOP_LIMIT: usize = IP + 7;
/// The last byte of the destination address, which tells the rig's NICs apart.
const IP_DESTINATION_HOST: usize = UDP - 1;
const UDP: usize = IP + 40;
const UDP_LENGTH: usize = UDP + 4;
const UDP_CHECKSUM: usize = UDP + 6;
/// The offset of the base transport header.
pub const BTH: usize = UDP + 8;

pub const BTH_SIZE: usize = 12;
pub const ICRC_SIZE: usize = 4;
/// The invariant CRC starts with this many bytes of ones, in place of a local route header.
const LRH_SIZE: usize = 8;

/// The index of the switch's port that follows those of the NICs 0 and 1. That port has no NIC, and
/// stands for the rest of the network.
const UPLINK: usize = 2;
/// The MAC address of a router behind the uplink port. The value is arbitrary.
pub const ROUTER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 0x99];

impl Interface for Shared<Vec<Vec<u8>>> {
    fn deliver(&self, frame: &[u8]) {
        self.lock().push(frame.into());
    }
}

/// Returns a switch that appends each frame to `captured`.
pub(crate) fn capturing_switch(captured: Shared<Vec<Vec<u8>>>) -> Switch {
    Switch::unplugged(UPLINK + 1, Some(Box::new(captured)))
}

/// Returns what a frame has between its UDP header and its invariant CRC.
pub fn transport_part(frame: &[u8]) -> &[u8] {
    &frame[BTH..frame.len() - ICRC_SIZE]
}

/// Sets a frame's IP length, UDP length and invariant CRC, unless it is too short to have them.
pub fn fix_lengths_and_icrc(frame: &mut [u8]) {
    if frame.len() < BTH + ICRC_SIZE {
        return;
    }
    let udp_length = (frame.len() - UDP) as u16;
    for offset in [IP_PAYLOAD_LENGTH, UDP_LENGTH] {
        frame[offset..offset + 2].copy_from_slice(&udp_length.to_be_bytes());
    }

    // The CRC takes these fields as ones: the traffic class, the flow label, the hop limit, the UDP
    // checksum and the BTH's byte for congestion marks.
    let icrc_offset = frame.len() - ICRC_SIZE;
    let mut masked = frame[..icrc_offset].to_vec();
    masked[IP - LRH_SIZE..IP].fill(0xff);
    masked[IP] |= 0x0f;
    masked[IP + 1..IP_PAYLOAD_LENGTH].fill(0xff);
    masked[IP_HOP_LIMIT] = 0xff;
    masked[UDP_CHECKSUM..BTH].fill(0xff);
    if let Some(congestion_byte) = masked.get_mut(BTH + 4) {
        *congestion_byte = 0xff;
    }
    let icrc = crc32fast::hash(&masked[IP - LRH_SIZE..]);
    frame[icrc_offset..].copy_from_slice(&icrc.to_le_bytes());
}

/// Returns a frame with `transport_part`, from the addresses of one NIC to those of another.
pub fn build_frame(source_nic: usize, destination_nic: usize, transport_part: &[u8]) -> Vec<u8> {
    const ETHER_TYPE_IPV6: u16 = 0x86dd;
    const IP_VERSION_6: u32 = 6 << 28;
    const NEXT_HEADER_UDP: u8 = 17;
    const HOP_LIMIT: u8 = 64;
    const SOURCE_PORT: u16 = 0xc000;
    const ROCE_PORT: u16 = 4791;

    // The lengths and the CRC are zeros at first.
    let mut frame = Vec::new();
    frame.extend(mac_address(destination_nic));
    frame.extend(mac_address(source_nic));
    frame.extend(ETHER_TYPE_IPV6.to_be_bytes());
    frame.extend(IP_VERSION_6.to_be_bytes());
    // The two zeros stand for the IPv6 payload length.
    frame.extend([0, 0, NEXT_HEADER_UDP, HOP_LIMIT]);
    frame.extend(gid(source_nic));
    frame.extend(gid(destination_nic));
    frame.extend(SOURCE_PORT.to_be_bytes());
    frame.extend(ROCE_PORT.to_be_bytes());
    frame.resize(BTH, 0);
    frame.extend(transport_part);
    frame.extend([0; ICRC_SIZE]);
    fix_lengths_and_icrc(&mut frame);
    frame
}

impl Rig {
    /// Returns the frames that have been on the Ethernet since the last call.
    pub fn take_frames(&self) -> Vec<Vec<u8>> {
        self.captured_frames.take()
    }

    /// Like [`Self::run_for_us`], while a router forwards the frames to [`ROUTER_MAC`].
    pub fn run_with_router_for_us(&mut self, micros: u64) {
        const ROUTER_INTERVAL_US: u64 = 100;
        for _ in 0..micros.div_ceil(ROUTER_INTERVAL_US) {
            self.run_for_us(ROUTER_INTERVAL_US);
            for mut frame in self.take_frames() {
                if frame[DESTINATION_MAC] != ROUTER_MAC || frame[IP_HOP_LIMIT] <= 1 {
                    continue;
                }
                // A NIC's address ends in its index plus 1.
                let nic = usize::from(frame[IP_DESTINATION_HOST]) - 1;
                frame[DESTINATION_MAC].copy_from_slice(&mac_address(nic));
                frame[SOURCE_MAC].copy_from_slice(&ROUTER_MAC);
                frame[IP_HOP_LIMIT] -= 1;
                self.network.forward(UPLINK, std::iter::once(&frame[..]));
            }
        }
    }

    /// Delivers `frame` as if it came from another machine. Returns the frames that the NICs send
    /// at once in answer.
    pub fn receive_from_uplink(&self, frame: &[u8]) -> Vec<Vec<u8>> {
        // Discard the frames that were captured earlier.
        self.take_frames();
        self.network.forward(UPLINK, std::iter::once(frame));
        // The capture starts with `frame` itself.
        self.take_frames().into_iter().skip(1).collect()
    }
}
