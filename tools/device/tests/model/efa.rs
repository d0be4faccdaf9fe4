// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Tests of the emulated EFA, and of the parts that it shares with the RoCE device, such as the
//! admin queue and MRs.

mod admin_queue;
mod checker;
mod counters;
mod errors;
mod events;
mod fast_registration;
mod faults;
mod hardware;
mod objects;
mod ordering;
mod page_lists;
mod polling;
mod traffic;
mod wide_wqes;

use ferry_abi::io::TxWqe;
use ferry_rig::{Rig, efa::Endpoint};

/// Returns a rig (two emulated NICs and a simulated clock) with `settings` as for
/// `ferry run --set`, and an SRD QP on each NIC. The two QPs send to each other.
fn srd_rig(settings: &str) -> (Rig, Endpoint, Endpoint) {
    let mut rig = Rig::new(settings);
    let (local, peer) = rig.srd_pair();
    (rig, local, peer)
}

fn with_req_id(wqe: TxWqe, req_id: u16) -> TxWqe {
    TxWqe { req_id, ..wqe }
}
