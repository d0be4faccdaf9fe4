// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Tests of the device model through its public interface. They use the *rig* of `ferry_rig`, in
//! `tools/device/rig`: two emulated NICs, a simulated clock, and a minimal driver.
//!
//! They cover what no program in a guest can see or cause: exact times, malformed admin commands
//! and WQEs, and the bytes on the wire. The tests in `tools/tests/verbs`, which run in guests,
//! cover the verbs.
//!
//! In a test, `local` is an *endpoint* (a QP with its PD, CQ and buffer) on NIC 0, and `peer` is
//! the endpoint that `local` sends to.

mod efa;
mod fuzzers;
mod roce;
mod settings;
mod threads;
