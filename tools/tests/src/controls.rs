// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The options and the guests' commands that spare a job its wrapper script.

use crate::{
    conda,
    ferry::{self, Outcome, outcome, scratch, script, shell},
    plan::Plan,
};
use std::{fs, path::Path};

/// Has Python, which is not ours, read a report and assert something of it.
fn judge(dir: &Path, assertions: &str) {
    let start = "import json, xml.etree.ElementTree as tree
report, junit = json.load(open('a.json')), tree.parse('a.XML').getroot()";
    fs::write(dir.join("judge"), format!("{start}\n{assertions}")).expect("cannot write");
    shell(
        dir,
        r#"ferry=$PWD/build/ferry; cd "$dir"; "$ferry" exec -- python3 judge"#,
    );
}

fn with_reports(dir: &Path, options: &str, scripts: [&str; 2]) -> Outcome {
    let mut command = ferry::ferry(&format!("run --timeout 15m {options}"));
    command
        .arg("--report")
        .arg(dir.join("a.json"))
        .arg("--report")
        .arg(dir.join("a.XML"));
    outcome(command.args(["--on", "0", scripts[0], "--on", "Guest1", scripts[1]]))
}

fn shares_variables_and_barrier() {
    let dir = scratch();
    shell(
        dir.path(),
        r#"cd "$dir"; mkdir -p work/fixed other; echo text >work/fixed/file"#,
    );
    let steps = r#"set -e
        [ "$(cat fixed/file) $A|$B|${C-unset}" = "text a=b c|passed|unset" ]
        mount -o remount,rw fixed || true
        touch fixed/new 2>/dev/null && exit 9
        for turn in 0 1 2 3; do
            [ $((turn % 2)) != $FERRY_RANK ] || { sleep 0.3; echo $turn >>../other/turns; }
            ferry-barrier
        done
        [ "$(ferry-rsh guest$((1 - FERRY_RANK)) 'echo $B $FERRY_SEED')" = "passed 5" ]
        ibv_devinfo >/dev/null
        ferry-barrier
        printf "no newline"
        [ $FERRY_RANK = 0 ] || ferry-barrier"#;
    let options = "run --timeout 15m --guests 2 --cpus 1 --device roce --seed 5 --prefix";
    let mut command = ferry::ferry(options);
    command
        .args(["--env", "A=a=b c", "--env", "B", "--env", "C"])
        .env("B", "passed")
        .env_remove("C");
    for share in ["work", "other", "work/fixed:RO"] {
        command.arg("--share").arg(dir.path().join(share));
    }
    // These two hide the places of Ferry's own files.
    command.args([
        "--share",
        "/opt:ro",
        "--share",
        "/usr/local:ro",
        "--",
        "sh",
        "-c",
        steps,
    ]);
    let result = outcome(&mut command)
        .expect_status(1)
        .expect_err("guest1: ferry: barrier: guest0's");
    assert_eq!(result.out, "guest0: no newline\nguest1: no newline");
    result.expect_err("guest1's command failed with status 1");
    assert_eq!(
        shell(dir.path(), r#"cd "$dir"; cat other/turns; ls work/fixed"#).out,
        "0\n1\n2\n3\nfile\n"
    );
}

/// The servers start late and take one client each. Then a send meets RNR for ever.
fn client_and_server() {
    let server = r#"sleep 1; ibv_rc_pingpong -g 1 -n 10 -c && sleep 1 && rping -s -C 1 &&
        ferry ctl fault rnr,guest=0,percent=100 && exec ibv_rc_pingpong -g 1 -p 2000"#;
    let client = r#"set -e
        ferry-wait guest0:18515 ibv_rc_pingpong -g 1 -n 10 -c guest0
        ferry-wait 0:7174 rping -c -C 1 -a guest0
        ferry-wait guest0:2000 ibv_rc_pingpong -g 1 -p 2000 guest0 &
        until [ "$(ferry ctl counters --guest 0 injected_faults | cut -d' ' -f3)" -gt 1000 ]; do sleep 0.2; done
        printf '<a>&]]>"\0\1\377\357\277\277 \033]\t\033[1mend'
        exit 3"#;
    let dir = scratch();
    let result = with_reports(
        dir.path(),
        "--device roce --fail-fast --seed 9",
        [server, client],
    );
    let result = result
        .expect_status(3)
        .expect_err("status 3; --fail-fast ends the others");
    let line = result
        .err
        .lines()
        .find(|line| line.contains("a send has been retried"));
    let is_whole = |line: &str| {
        line.starts_with("ferry: guest1 qp 0x")
            && line.contains(" times, because guest0 qp 0x")
            && line.ends_with(" has no receive posted")
    };
    assert!(
        line.is_some_and(is_whole) && !result.err.contains("kernel log"),
        "{result}"
    );
    judge(
        dir.path(),
        r#"
[round] = report["rounds"]
assert (report["version"], report["status"], report["seed"], report["findings"]) == (1, 3, 9, [])
assert [(it["name"], it["status"]) for it in round["guests"]] == [("guest0", None), ("guest1", 3)]
assert round["guests"][1]["stdout"].endswith('<a>&]]>"\0\1\ufffd\uffff \033]\t\033[1mend')
assert "no receive posted" in round["explanation"][0]
assert report["counters"]["guest1"]["tx_bytes"] >= 10 * 4096
case = junit.find("*/testcase[@name='guest1']")
assert case.find("failure").get("message") == "status 3, seed 9"
assert case.find("system-out").text.endswith('<a>&]]>"\ufffd\ufffd ]\tend')
assert junit.find("*/testcase[@name='guest0']/error") is not None
assert int(junit.find(".//property[@name='guest1.tx_bytes']").get("value")) >= 10 * 4096
"#,
    );
}

/// Each round prints which of its allocations a fault has struck.
const ALLOCATE: &str = r#"
    [ -e /tmp/a ] || gcc -x c -o /tmp/a - -libverbs <<END
#include <infiniband/verbs.h>
int puts(const char *);
int main() {
    struct ibv_context *context = ibv_open_device(*ibv_get_device_list(0));
    char struck[33] = "";
    for (int i = 0; i < 32; i++)
        struck[i] = ibv_alloc_pd(context) ? '.' : 'x';
    return puts(struck) < 0;
}
END
    /tmp/a && ! pidof sleep && { setsid sleep 900 & } && [ $((FERRY_SEED % 2)) = 0 ]
"#;

fn repeat() {
    let run = |rounds: &str| {
        script(
            &format!("--fault admin-fail,op=alloc-pd,percent=50 {rounds}"),
            ALLOCATE,
        )
    };
    let all = run("--seed 10 --repeat 4").expect_status(1);
    let all = all
        .expect_err("2 of 4 rounds failed; their seeds: 11 13\n")
        .expect_err("--seed was 11");
    let all = all.expect_err("guest0 admin AllocPd failed: ");
    let rounds = Vec::from_iter(all.out.lines());
    assert!(
        rounds.len() == 4 && (1..4).all(|at| !rounds[..at].contains(&rounds[at])),
        "{all}"
    );
    assert_eq!(run("--seed 13").expect_status(1).out.trim_end(), rounds[3]);
}

/// Fails unless the last command has had each NIC of guest0 send at least a megabyte more.
const EACH_NIC: &str = r#"set -e
    sent() { ferry ctl counters --guest 0 tx_bytes | cut -d' ' -f3 | xargs; }
    over_one_nic() {
        local nic=$1 before after
        shift
        before=($(sent))
        if [ $FERRY_RANK = 0 ]; then "$@"; else ferry-wait guest0:$port "$@" guest0; fi
        ferry-barrier
        after=($(sent))
        for other in 0 1 2 3; do
            [ $((after[other] - before[other] >= 1000000)) = $((other == nic)) ]
        done
        echo "moved data over NIC $nic"
        ferry-barrier
    }
"#;

fn over_each_nic(options: &str, step: &str) {
    let steps = format!("{EACH_NIC} for nic in 0 1 2 3; do {step}; done");
    let result = script(&format!("--guests 2 --nics 4 {options}"), &steps).expect_status(0);
    assert_eq!(
        result.out.matches("moved data over NIC").count(),
        8,
        "{result}"
    );
}

const LIBFABRIC: &str = "port=47592 over_one_nic $nic fi_pingpong -p efa -f efa -e rdm -d efa_$nic-rdm -S 65536 -I 20 -c";

/// Debian's build starts MPI unless its input is a terminal.
fn ucx(program: &str, device: &str, transport: &str) -> String {
    format!(
        "port=13337 UCX_NET_DEVICES={device}_$nic:1 UCX_TLS={transport} \
        over_one_nic $nic sh -c 'exec {program} $@ -t tag_lat -s 65536 -n 20 -w 0 </dev/ptmx' sh"
    )
}

fn most_nics() {
    for device in ["efa", "roce"] {
        let result = script(
            &format!("--device {device} --nics 32 --timeout 5m"),
            "ibv_devinfo",
        )
        .expect_status(0);
        assert_eq!(result.out.matches("PORT_ACTIVE").count(), 32, "{result}");
    }
}

pub(crate) fn plan(plan: &mut Plan) {
    plan.test(
        "controls/shares_variables_and_barrier",
        shares_variables_and_barrier,
    );
    plan.test("controls/client_and_server", client_and_server);
    plan.test("controls/repeat", repeat);
    plan.test("controls/nics_libfabric", || over_each_nic("", LIBFABRIC));
}

pub(crate) fn stress(plan: &mut Plan) {
    for link in ["direct", "packets"] {
        plan.test(&format!("stress/controls/nics_ucx_{link}"), move || {
            over_each_nic(
                &format!("--device roce --link {link}"),
                &ucx("ucx_perftest", "ferry", "rc"),
            )
        });
    }
    conda::if_possible(plan, |plan| {
        plan.test("stress/controls/nics_ucx_srd", || {
            conda::set_up();
            let program = "build/conda/openmpi/bin/ucx_perftest";
            over_each_nic("--share . --memory 2G", &ucx(program, "efa", "srd"))
        })
    });
    plan.test("stress/controls/most_nics", most_nics);
}
