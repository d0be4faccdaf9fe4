// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Tests of EFA, and of the parts that both devices share, such as the admin queue and MRs.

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

/// Returns a rig with `settings`, and two SRD endpoints that send to each other.
fn srd_rig(settings: &str) -> (Rig, Endpoint, Endpoint) {
    let mut rig = Rig::new(settings);
    let (local, peer) = rig.srd_pair();
    (rig, local, peer)
}

fn with_req_id(wqe: TxWqe, req_id: u16) -> TxWqe {
    TxWqe { req_id, ..wqe }
}
