// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A tap and a router on the Ethernet, and frames that are made without the model's codec.
//!
//! All are untagged, and have the IPv6 addresses of [`gid`].

use crate::{Rig, Shared, gid};
use ferry_device::{Interface, Switch, mac_address};
use std::mem::take;

const IP: usize = 14;
const UDP: usize = IP + 40;
/// Where the base transport header is.
pub const BTH: usize = UDP + 8;
const ICRC: usize = 4;
/// The port of the switch that has no NIC.
const UPLINK: usize = 2;
/// The Ethernet address of a router behind that port.
pub const ROUTER: [u8; 6] = [2, 0, 0, 0, 0, 0x99];
/// Where the IPv6 header has its hop limit, and the last byte of its destination.
const HOP_LIMIT: usize = IP + 7;
const DESTINATION_HOST: usize = UDP - 1;

pub(crate) type Frames = Shared<Vec<Vec<u8>>>;

impl Interface for Frames {
    fn deliver(&self, frame: &[u8]) {
        self.with(|frames| frames.push(frame.into()));
    }
}

pub(crate) fn switch(monitor: Frames) -> Switch {
    Switch::unplugged(UPLINK + 1, Some(Box::new(monitor)))
}

/// What a frame has between its UDP header and its CRC.
pub fn transport(frame: &[u8]) -> &[u8] {
    &frame[BTH..frame.len() - ICRC]
}

/// Makes a frame's lengths and its CRC right.
pub fn seal(frame: &mut [u8]) {
    let Some(end) = frame.len().checked_sub(ICRC).filter(|&end| end >= BTH) else {
        return;
    };
    let length = ((frame.len() - UDP) as u16).to_be_bytes();
    [IP + 4, UDP + 4]
        .into_iter()
        .for_each(|at| frame[at..at + 2].copy_from_slice(&length));
    let mut covered = frame[..end].to_vec();
    covered[IP - 8..IP].fill(0xff);
    covered[IP] |= 0x0f;
    for at in [IP + 1, IP + 2, IP + 3, IP + 7, UDP + 6, UDP + 7, BTH + 4] {
        covered
            .get_mut(at)
            .into_iter()
            .for_each(|byte| *byte = 0xff);
    }
    frame[end..].copy_from_slice(&crc32fast::hash(&covered[IP - 8..]).to_le_bytes());
}

/// A frame from the address of NIC `from` to that of NIC `to`.
pub fn frame(from: usize, to: usize, transport: &[u8]) -> Vec<u8> {
    let ip = [0x86, 0xdd, 0x60, 0, 0, 0, 0, 0, 17, 64];
    let udp = [0xc0, 0, 0x12, 0xb7, 0, 0, 0, 0];
    let parts: [&[u8]; 8] = [
        &mac_address(to),
        &mac_address(from),
        &ip,
        &gid(from),
        &gid(to),
        &udp,
        transport,
        &[0; ICRC],
    ];
    let mut frame = parts.concat();
    seal(&mut frame);
    frame
}

impl Rig {
    /// The frames that have been on the Ethernet since the last call.
    pub fn frames(&self) -> Vec<Vec<u8>> {
        self.frames.with(take)
    }

    /// Lets `micros` pass while the [`ROUTER`] forwards the frames that are sent to it.
    pub fn pass_with_router(&mut self, micros: u64) {
        const STEP: u64 = 100;
        for _ in 0..micros.div_ceil(STEP) {
            self.pass(STEP);
            for mut frame in self.frames() {
                if frame[..6] != ROUTER || frame[HOP_LIMIT] <= 1 {
                    continue;
                }
                let nic = usize::from(frame[DESTINATION_HOST]) - 1;
                frame[..6].copy_from_slice(&mac_address(nic));
                frame[6..12].copy_from_slice(&ROUTER);
                frame[HOP_LIMIT] -= 1;
                self.network.forward(UPLINK, [&frame[..]].into_iter());
            }
        }
    }

    /// A frame comes from another machine. Returns those that follow at once.
    pub fn arrive(&self, frame: &[u8]) -> Vec<Vec<u8>> {
        self.frames();
        self.network.forward(UPLINK, [frame].into_iter());
        self.frames().into_iter().skip(1).collect()
    }
}
