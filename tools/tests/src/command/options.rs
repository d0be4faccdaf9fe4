// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Command lines that are answered before anything boots.

use crate::{
    ferry::{ferry, outcome},
    plan::Plan,
};

fn wrong_options() {
    for (arguments, culprit) in [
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
    ] {
        let result = outcome(&mut ferry(arguments))
            .expect_status(2)
            .expect_err(culprit);
        assert!(
            result.out.is_empty() && result.err.lines().count() == 1,
            "{arguments}: {result}"
        );
    }
    outcome(&mut ferry("run --trace /no/such/dir/trace -- true"))
        .expect_status(125)
        .expect_err("/no/such/dir/trace");
    outcome(&mut ferry("run --report /no/such/dir/a.xml -- true"))
        .expect_status(125)
        .expect_err("/no/such/dir/a.xml");
}

fn help() {
    for (arguments, word) in [
        ("--help", "ctl"),
        ("run --set help", "reorder=on"),
        ("run --profile EFA3 --set help", "max-mr=524288"),
        ("run --fault help", "link-down"),
        ("run --cpu help", "Haswell"),
    ] {
        assert!(
            outcome(&mut ferry(arguments))
                .expect_status(0)
                .out
                .contains(word)
        );
    }
}

pub(crate) fn quick(plan: &mut Plan) {
    plan.test("command/wrong_options", wrong_options);
    plan.test("command/help", help);
}
