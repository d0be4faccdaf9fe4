// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The command lines that `ferry` answers before anything boots: wrong ones, and requests for help.

use crate::{
    runner::{Plan, add_tests},
    support::{Run, exit, ferry},
};

/// Wrong command lines, each with a text that its error must contain.
const WRONG_COMMAND_LINES: &[(&str, &str)] = &[
    ("run --gests 2", "--gests"),
    ("run --guests 0", "--guests"),
    ("run --guests", "--guests"),
    ("run --driver mlx5", "mlx5"),
    ("run --memory 12X", "12X"),
    ("run --memory 1M", "at least"),
    ("run --share /no/such/dir", "/no/such/dir"),
    ("run --kernel debain", "expected debian, fast, debug"),
    ("module /no/such/dir", "/no/such/dir"),
    ("run --timeout soon", "soon"),
    ("run ls", "ls"),
    ("run --set max-qps=3", "max-qps"),
    ("run --set max-qp=many", "many"),
    ("run --set max-qp", "KEY=VALUE"),
    ("run --fault admin-fale", "admin-fale"),
    ("run --fault admin-fail,op=make-qp", "make-qp"),
    ("run --fault rnr,ms=3", "'ms'"),
    ("run --fault delay", "ms="),
    ("run --fault fatal,guest=1", "guest 1"),
    ("run --device rxe --set mtu=512", "--set"),
    ("run --profile efa9", "efa0, efa1, efa2, efa3"),
    ("run --device roce --profile efa1", "--profile"),
    (
        "run --driver efa --set admin-timeout-ms=5000",
        "1500, or 30000",
    ),
    ("run --pcap file", "--trace"),
    ("run --link packets", "--trace"),
    ("device --tap tap0", "--trace"),
    ("run --fault packet-loss", "--device roce"),
    (
        "run --device roce --link direct --pcap file",
        "--link direct",
    ),
    ("run --device roce,rxe --link direct", "rxe needs packets"),
    ("run --device roce,efa", "only roce and rxe"),
    ("run --device roce,rxe --guests 1", "more devices"),
    ("run --device roce --first-guest 2", "--tap"),
    ("run --device roce --tap tap%d", "interface"),
    (
        "run --device roce --tap t --first-guest 253 --guests 2",
        // Joined runs have at most 254 guests, numbered from 0, since they share a /24 subnet.
        "above 253",
    ),
    (
        "run --device roce --tap t --first-guest 2 --total-guests 2",
        "at least 3",
    ),
    (
        "run --device roce --tap t --first-guest 2 --fault fatal,guest=0",
        "guest 0",
    ),
    ("run --timeout 0", "such as 90s"),
    ("run --share /usr", "hide the guests' own /usr/bin"),
    ("run --share /etc:ro", "hide the guests' own /etc"),
    ("run --share /proc/sys", "hide the guests' own /proc"),
    ("run --share . --share .:ro", "twice"),
    ("run --env =1", "KEY=VALUE"),
    ("run --nics 33", "--nics"),
    ("run --nics 32 --guests 9", "at most 256"),
    ("run --nics 2 --fault fatal,nic=2", "no NIC 2"),
    ("run --repeat 2", "needs a command"),
    ("run --report file.txt", ".json"),
    ("run --on server true", "such as guest1"),
    ("run --guests 2 --on 2 true", "no guest2"),
    ("run --on 0 true --on guest0 true", "twice"),
    ("up --name a/b", "--name"),
    ("on", "GUEST"),
    ("ctl count", "count"),
    ("rum", "rum"),
];

/// A wrong command line gets the usage status and a single line that names what is wrong. An output
/// file that cannot be written gets `exit::FAILED` instead.
fn wrong_options() {
    for (arguments, complaint) in WRONG_COMMAND_LINES {
        let outcome = ferry(arguments).outcome();
        let is_one_line = outcome.stdout.is_empty() && outcome.stderr.lines().count() == 1;
        assert!(is_one_line, "{arguments}: {outcome}");
        outcome.expect_status(exit::USAGE).expect_stderr(complaint);
    }
    for (option, file) in [
        ("--trace", "/no/such/dir/trace"),
        ("--report", "/no/such/dir/a.xml"),
    ] {
        ferry(&format!("run {option} {file} -- true"))
            .outcome()
            .expect_status(exit::FAILED)
            .expect_stderr(file);
    }
}

/// Each request for help succeeds, and prints the given text, which is an arbitrary part of it.
fn help() {
    for (arguments, text) in [
        ("--help", "ctl"),
        ("run --set help", "reorder=on"),
        ("run --profile EFA3 --set help", "max-mr=524288"),
        ("run --fault help", "link-down"),
        ("run --cpu help", "Haswell"),
    ] {
        ferry(arguments).succeed().expect_stdout(text);
    }
}

/// Adds this file's tests of `make quick` to `plan`, the runner's list of tests.
pub(crate) fn quick(plan: &mut Plan) {
    add_tests!(plan, "command", [wrong_options, help]);
}
