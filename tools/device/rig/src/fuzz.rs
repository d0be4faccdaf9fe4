// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The fuzzers of the device model. Each reads its input as the steps of a hostile guest or peer,
//! and takes those steps on a *rig*, a test bench with two emulated NICs. Each fuzzer returns the
//! rig, so that a test can read the NICs' counters.
//!
//! Whatever the steps are, the model must not panic, write where it may not, hold more objects than
//! its limits allow, do unbounded work in one call, or reach a state that a reset does not cure.
//!
//! Most steps build something valid and then [mutate](input::Input::mutate) it now and then, since
//! random bytes would rarely get past the first check. `input.below(n)` gives a number below `n`. A
//! choice that is listed several times, or that has several numbers in a `match`, is that much more
//! likely. The weights are arbitrary.
//!
//! A *user* is the set of objects that one program would have: a QP with its PD, CQ and MRs. A
//! `Guest` holds the rig and the input, and `Guest::run` takes steps until the input ends.
//! `Guest::boot` resets both NICs and sets up their admin queues. `Guest::disturb` resets a NIC,
//! damages its memory or injects a fault.

mod efa_commands;
mod efa_work;
mod frames;
mod guest;
mod input;
mod invariants;
mod roce_commands;
mod roce_objects;
mod roce_work;

use crate::Rig;
use guest::Guest;
use std::time::Duration;

/// The rig's setting with which RoCE NICs hand data straight to each other.
const DIRECT_LINK: &str = "";
/// The rig's setting with which RoCE NICs exchange real RoCE v2 frames.
const PACKET_LINK: &str = "packets";

/// Accesses EFA's BARs and configuration space, mostly its registers, from power-on or with a
/// running admin queue.
pub fn registers(input: &[u8]) -> Rig {
    let mut guest = Guest::with_efa(input);
    let boots = guest.input.below(4) > 0;
    if boots {
        guest.boot();
    }
    guest.run(|guest| match guest.input.below(8) {
        0 => guest.disturb(),
        1 => efa_commands::submit(guest),
        2 => guest.access_any_region(),
        _ => guest.write_register(),
    })
}

/// Submits EFA's admin commands, with or without objects to start from.
pub fn admin(input: &[u8]) -> Rig {
    let mut guest = Guest::with_efa(input);
    guest.boot();
    let starts_with_objects = guest.input.one_in(2);
    if starts_with_objects {
        efa_work::create_users(&mut guest);
    }
    guest.run(|guest| match guest.input.below(16) {
        0 => guest.disturb(),
        _ => efa_commands::submit(guest),
    })
}

/// Posts WQEs and rings doorbells on EFA's QPs.
pub fn descriptors(input: &[u8]) -> Rig {
    let mut guest = Guest::with_efa(input);
    guest.boot();
    let users = efa_work::create_users(&mut guest);
    guest.run(|guest| match guest.input.below(32) {
        0 => guest.disturb(),
        1 => efa_commands::submit(guest),
        2..=7 => guest.wait(),
        _ => efa_work::step(guest, &users),
    })
}

/// Submits the RoCE device's own admin commands, and posts WQEs to its connected QPs.
pub fn roce(input: &[u8]) -> Rig {
    let mut guest = Guest::with_roce(input, DIRECT_LINK);
    guest.boot();
    let busy_poll_time = Duration::from_micros(guest.input.pick(&[0, 200]));
    guest.rig.network.set_busy_poll_time(busy_poll_time);
    let mut users = roce_objects::create_users(&mut guest);
    guest.run(|guest| match guest.input.below(32) {
        0 => guest.disturb(),
        1 | 2 => roce_commands::submit(guest, &users),
        3 | 4 => guest.wait(),
        _ => roce_work::step(guest, &mut users),
    })
}

/// Sends forged frames from another machine, amid the traffic of connected RoCE QPs.
pub fn packets(input: &[u8]) -> Rig {
    let mut guest = Guest::with_roce(input, PACKET_LINK);
    guest.boot();
    let mut users = roce_objects::create_users(&mut guest);
    let mut forger = frames::Forger::default();
    guest.run(|guest| {
        forger.capture(&guest.rig);
        match guest.input.below(32) {
            0 => guest.disturb(),
            1 => roce_commands::submit(guest, &users),
            2 | 3 => guest.wait(),
            4..=15 => forger.send_forged_frame(guest),
            _ => roce_work::step(guest, &mut users),
        }
    })
}
