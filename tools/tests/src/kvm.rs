// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Runs under KVM, on any host. QEMU emulates AMD's virtualization, so the bundle's `ferry` finds a
//! real KVM in an outer guest.

use crate::{
    bundle,
    ferry::{Outcome, outcome, run},
    plan::Plan,
};
use std::fs;

/// The outer guest. It needs some RDMA device, and this one takes no process on the host.
const OUTER: &str =
    "--accel tcg --cpu max --memory 2G --device siw --timeout 1500 --share build/samples:ro";
const INNER: &str = "--memory 512M --timeout 1200";
/// Has an inner guest print its number of CPUs, and its hypervisor.
const DESCRIBE: &str = r#"echo "$(nproc) CPUs, $(dmesg | grep -o "Hypervisor detected.*")""#;

/// Runs a script in the outer guest, among the samples. `$ferry` is the bundle's program.
fn in_outer_guest(options: &str, script: &str) -> Outcome {
    let bundle = bundle::directory();
    let program = fs::canonicalize(&bundle)
        .expect("there is no bundle")
        .join("bin/ferry");
    let script = format!("ferry=$0\nmodprobe kvm_amd\n{script}");
    let mut command = run(&format!("{OUTER} --share {bundle}:ro {options}"));
    outcome(command.args(["bash", "-euc", &script]).arg(program))
}

/// Runs a shell command in `guests` inner guests, and shows that each had two CPUs under KVM.
#[track_caller]
fn under_kvm(guests: usize, options: &str, command: &str) -> Outcome {
    let options = format!("{INNER} --accel kvm --cpus 2 --guests {guests} --share .:ro {options}");
    let script = format!(r#""$ferry" run {options} -- sh -ec '{DESCRIBE}; {command}'"#);
    let result = in_outer_guest("", &script);
    let described = result
        .out
        .matches("2 CPUs, Hypervisor detected: KVM\n")
        .count();
    assert_eq!(described, guests, "{result}");
    result
}

#[track_caller]
fn expect_out(result: Outcome, text: &str) {
    let result = result.expect_status(0);
    assert!(result.out.contains(text), "no {text:?} in {result}");
}

fn rc_within_one_guest() {
    let pingpong = "ibv_rc_pingpong -g 0 -n 100 -c -e";
    let command = format!("{pingpong} & ferry-wait 18515 {pingpong} localhost; wait $!");
    expect_out(under_kvm(1, "--device roce", &command), "100 iters in");
}

fn srd_transfer() {
    expect_out(
        under_kvm(2, "--device efa", "./srd_transfer"),
        "verified 2000 messages",
    );
}

fn rc_transfer() {
    expect_out(
        under_kvm(2, "--device roce", "./direct_transfer"),
        "verified ",
    );
}

/// With `--check` each doorbell traps, and so goes through KVM's emulation of instructions.
fn check_finds_the_mistake() {
    // The device holds a request for some 20 ms, and a nested guest can take longer to its next post.
    let repeated = "for run in $(seq 20); do ./reused_buffer; done";
    let result = under_kvm(1, "--device efa --check", repeated).expect_status(123);
    result
        .expect_err("check: buffer-changed")
        .expect_err("in main");
}

fn check_passes_a_right_program() {
    expect_out(
        under_kvm(2, "--device roce --check", "./direct_transfer"),
        "verified ",
    );
}

/// KVM makes the machine and then runs nothing, so QEMU stays up and silent.
/// `disturbed/kvm_that_does_not_work` follows a run to its end after the fall back.
fn fall_back() {
    let script = r#"../../tools/tests/guest/kvm_fall_back.sh "$ferry""#;
    let result = in_outer_guest("--share tools/tests/guest:ro", script).expect_status(0);
    assert_eq!(
        result.out,
        "stuck under KVM\nthe kernel runs without KVM\nstatus 143\n"
    );
    result.expect_err("no guest starts under KVM (no init has run in time)");
}

pub(crate) fn plan(plan: &mut Plan) {
    plan.test("kvm/rc_within_one_guest", rc_within_one_guest);
}

pub(crate) fn stress(plan: &mut Plan) {
    plan.test("kvm/srd_transfer", srd_transfer);
    plan.test("kvm/rc_transfer", rc_transfer);
    plan.test("kvm/check_finds_the_mistake", check_finds_the_mistake);
    plan.test(
        "kvm/check_passes_a_right_program",
        check_passes_a_right_program,
    );
    plan.test("kvm/fall_back", fall_back);
}
