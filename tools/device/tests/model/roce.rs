// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Tests of the emulated RoCE device, and the helpers that they share.
//!
//! `rig` is the test bench: two emulated NICs and a simulated clock. An `Endpoint` is a QP with its
//! PD, CQ and buffer. `local` is on NIC 0, and its peer is on NIC 1.

mod bad_frames;
mod events;
mod last_byte;
mod links;
mod memory;
mod queues;
mod read_ordering;
mod retries;
mod routes;
mod version;
mod wire_format;

use ferry_abi::{
    Split64,
    admin::{CtrlBuffInfo, Key},
    roce::{
        admin::{MapPages, QpNumber, QpType, ResolveFault},
        event::PageFault,
        io::{Sge, WqeOpcode},
    },
};
use ferry_rig::{
    Rig,
    roce::{Endpoint, wqe},
    sub_sge,
};
use zerocopy::IntoBytes;

/// The settings for the two *links*. The *direct link* hands data straight from one NIC to the
/// other. The *packet link* carries real RoCE v2 frames through an emulated Ethernet switch.
const LINKS: [&str; 2] = ["", "packets"];
/// The size of the buffers of [`connected`].
const BUFFER_SIZE: u32 = 1 << 20;

/// Returns a rig with `settings`, and the endpoints `local` and `peer`, which are ready to send to
/// each other.
fn connected(settings: &str, qp_type: QpType) -> (Rig, Endpoint, Endpoint) {
    let mut rig = Rig::roce(settings);
    let [local, peer] = rig.roce_pair(qp_type, BUFFER_SIZE);
    (rig, local, peer)
}

/// Posts an RDMA write of the first 8 bytes of `local`'s buffer to the start of `remote`. Returns
/// whether the post needed a doorbell.
fn post_small_write(rig: &mut Rig, local: &mut Endpoint, remote: Sge) -> bool {
    let source = sub_sge(local.buffer, 0, 8);
    rig.roce_post_send(local, wqe(WqeOpcode::RdmaWrite, remote), &[source])
}

/// Runs the model for `micros` microseconds, and returns NIC 1's one and only page fault.
#[track_caller]
fn expect_page_fault(rig: &mut Rig, micros: u64) -> PageFault {
    rig.run_for_us(micros);
    let faults = rig.take_page_faults(1);
    assert_eq!(faults.len(), 1, "{faults:?}");
    faults[0]
}

/// Maps writable `pages` in an on-demand paging MR of NIC 1, from the page of `iova` on.
fn map_pages(rig: &mut Rig, lkey: Key, iova: Split64, pages: &[u64]) {
    let entries: Vec<u64> = pages
        .iter()
        .map(|page| page | MapPages::PRESENT | MapPages::WRITABLE)
        .collect();
    let list = CtrlBuffInfo {
        length: entries.as_bytes().len() as u32,
        address: Split64::new(rig.ram[1].alloc_with(entries.as_bytes())),
    };
    rig.admin(1, MapPages { list, lkey, iova });
}

/// Tells NIC 1 that the pages for `fault` have been mapped.
fn resolve_page_fault(rig: &mut Rig, fault: PageFault) {
    rig.admin(
        1,
        ResolveFault {
            token: fault.token,
            failed: 0,
        },
    );
}

/// Tells NIC 1 that the pages for `fault` are not to be had.
fn fail_page_fault(rig: &mut Rig, fault: PageFault) {
    rig.admin(
        1,
        ResolveFault {
            token: fault.token,
            failed: 1,
        },
    );
}

/// Parses hexadecimal digits, between which there may be spaces.
fn from_hex(hex: &str) -> Vec<u8> {
    let digits = hex.replace(' ', "");
    (0..digits.len())
        .step_by(2)
        .map(|offset| u8::from_str_radix(&digits[offset..offset + 2], 16).unwrap())
        .collect()
}

/// Returns, in hexadecimal, the BTH of a packet that has no padding and does not ask for an ACK.
fn bth(opcode: u8, dest_qp_num: QpNumber, psn: u32) -> String {
    // 0x40 is the MigReq bit, and 0xffff is the default P_Key.
    format!("{opcode:02x} 40 ffff {:08x} {psn:08x}", dest_qp_num.0)
}

/// Like [`bth`], for a packet that asks for an ACK.
fn bth_with_ack_req(opcode: u8, dest_qp_num: QpNumber, psn: u32) -> String {
    // The AckReq bit is the highest bit of the word that holds the PSN.
    bth(opcode, dest_qp_num, (1 << 31) | psn)
}

/// Returns, in hexadecimal, the address and the rkey with which a RETH or an AtomicETH starts.
fn address_and_rkey(remote: Sge) -> String {
    format!("{:016x} {:08x}", remote.addr.get(), remote.key.0)
}

/// The opcodes of the BTH. A packet's opcode is the bits of its service (`RC`, `UC` or `XRC`), ORed
/// with those of its operation.
mod opcode {
    pub(super) const RC: u8 = 0x00;
    pub(super) const UC: u8 = 0x20;
    pub(super) const XRC: u8 = 0xa0;

    pub(super) const SEND_FIRST: u8 = 0x00;
    pub(super) const SEND_MIDDLE: u8 = 0x01;
    pub(super) const SEND_LAST: u8 = 0x02;
    pub(super) const WRITE_MIDDLE: u8 = 0x07;
    pub(super) const WRITE_ONLY: u8 = 0x0a;
    pub(super) const READ_REQUEST: u8 = 0x0c;
    pub(super) const READ_RESPONSE_ONLY: u8 = 0x10;
    pub(super) const ACKNOWLEDGE: u8 = 0x11;
    pub(super) const ATOMIC_ACKNOWLEDGE: u8 = 0x12;
    pub(super) const COMPARE_SWAP: u8 = 0x13;
    pub(super) const FETCH_ADD: u8 = 0x14;
    pub(super) const FLUSH: u8 = 0x1c;
    pub(super) const ATOMIC_WRITE: u8 = 0x1d;
    pub(super) const RESERVED: u8 = 0x1f;
}
