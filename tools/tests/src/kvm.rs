// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Runs under KVM, even on a host that has none. QEMU emulates AMD's virtualization for an *outer*
//! guest, in which the bundle's `ferry` finds a real KVM for its *inner* guests.
//!
//! The *bundle* is the self-contained build of Ferry that `make bundle` makes. A *run* is one
//! `ferry run`, which boots QEMU guests and runs a command in each. `--check` makes Ferry look for
//! mistakes in a program's use of verbs.

use crate::{
    bundle,
    runner::{Plan, add_tests},
    support::{Outcome, Run, Steps, exit},
};
use std::{fs, process::Command};

/// The file in `tools/tests/steps` with the shell functions (*steps*) that these tests call.
const STEPS: Steps = Steps("kvm.sh");

/// The outer guest's options. Each guest has an RDMA device, and this one gets Soft-iWARP, which
/// needs no process on the host.
const OUTER_GUEST: &str =
    "--accel tcg --cpu max --memory 2G --device siw --timeout 1500 --share build/samples:ro";

/// What the inner QEMU prints when it meets a flaw of the outer QEMU's emulated CPU.
///
/// After that CPU has delivered an exception to an inner guest, it leaves the exception's type in
/// the VMCB. If the inner guest's next exit is its first access to a page of MMIO, such as a
/// doorbell just after a page fault, KVM takes the access for a part of that delivery, and stops
/// the guest.
const EMULATION_FLAW: &str = "KVM internal error. Suberror: 3";
/// How often a test boots its guests if each boot meets [`EMULATION_FLAW`].
const MAX_ATTEMPTS: usize = 5;

/// A command that calls a step in the outer guest, in the directory of the built samples. The
/// step's first argument is the bundle's `ferry`.
fn in_outer_guest(options: &str, function: &str) -> Command {
    let bundle = bundle::directory();
    let program = fs::canonicalize(&bundle)
        .expect("there is no bundle")
        .join("bin/ferry");
    let mut command = STEPS.in_guests(
        &format!("{OUTER_GUEST} --share {bundle}:ro {options}"),
        function,
    );
    command.arg(program);
    command
}

/// Calls the step `inner_function` in as many inner guests as `guests` says, each of which must
/// have two CPUs under KVM.
#[track_caller]
fn under_kvm(guests: usize, options: &str, inner_function: &str) -> Outcome {
    let mut command = in_outer_guest("", "guest_runs_inner_guests");
    command.args([inner_function, "--guests", &guests.to_string()]);
    command.args(options.split(' '));

    let mut outcome = command.outcome();
    for _ in 1..MAX_ATTEMPTS {
        if !outcome.stderr.contains(EMULATION_FLAW) {
            break;
        }
        eprintln!("ferry-tests: the emulated CPU has upset KVM; running {inner_function} again");
        outcome = command.outcome();
    }
    outcome.expect_stdout_count("2 CPUs, Hypervisor detected: KVM\n", guests)
}

/// A ping-pong of 100 iterations works between two processes of one inner guest.
fn rc_within_one_guest() {
    under_kvm(1, "--device roce", "inner_pingpong")
        .expect_status(0)
        .expect_stdout("100 iters in");
}

/// A sample sends 2000 messages between two inner guests.
fn srd_transfer() {
    under_kvm(2, "--device efa", "inner_srd_transfer")
        .expect_status(0)
        .expect_stdout("verified 2000 messages");
}

fn rc_transfer() {
    under_kvm(2, "--device roce", "inner_rc_transfer")
        .expect_status(0)
        .expect_stdout("verified ");
}

/// With `--check` each write to a doorbell traps to the emulated device, and so goes through KVM's
/// emulation of instructions.
fn check_finds_the_mistake() {
    under_kvm(1, "--device efa --check", "inner_reused_buffer")
        .expect_status(exit::FINDINGS)
        .expect_stderr("check: buffer-changed")
        .expect_stderr("in main");
}

fn check_passes_a_right_program() {
    under_kvm(2, "--device roce --check", "inner_rc_transfer")
        .expect_status(0)
        .expect_stdout("verified ");
}

/// A run falls back to emulation from a KVM that makes the machine and then runs nothing. Nested
/// emulation is slow, so the step ends the run once its kernel has started.
/// `robustness/kvm_that_does_not_work` follows a fallback to its end.
fn fall_back() {
    in_outer_guest("--share tools/tests/guest:ro", "guest_runs_on_a_stuck_kvm")
        .succeed()
        // 143 is the status of a run that SIGTERM has ended.
        .expect_exact_stdout("the kernel runs without KVM\nstatus 143\n")
        .expect_stderr("no guest starts under KVM (error: kvm run failed");
}

/// With `--accel kvm`, the same KVM fails the run, which does not wait for its timeout.
fn failure_ends_the_run() {
    in_outer_guest(
        "--share tools/tests/guest:ro",
        "guest_insists_on_a_stuck_kvm",
    )
    .outcome()
    .expect_status(exit::FAILED)
    .expect_stderr("guest0 failed: KVM has stopped it (error: kvm run failed");
}

/// Adds this file's tests of `make test` to `plan`, the runner's list of tests.
pub(crate) fn plan(plan: &mut Plan) {
    add_tests!(plan, "kvm", [rc_within_one_guest, failure_ends_the_run]);
}

/// Adds this file's tests of `make stress PART=kvm`.
pub(crate) fn stress(plan: &mut Plan) {
    add_tests!(
        plan,
        "kvm",
        [
            srd_transfer,
            rc_transfer,
            check_finds_the_mistake,
            check_passes_a_right_program,
            fall_back
        ]
    );
}
