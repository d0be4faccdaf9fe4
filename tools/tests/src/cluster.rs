// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry up`, `on` and `down`.

use crate::{
    ferry::{outcome, scratch, shell},
    plan::Plan,
};
use std::process::Command;

/// Gives `up`, `on` and `down` a cluster of this test's own, which ends with it.
const START: &str = r#"
    ferry=$PWD/build/ferry
    up() { "$ferry" up --name test$$ "$@"; }
    on() { timeout 300 "$ferry" on --name test$$ "$@"; }
    down() { "$ferry" down --name test$$; }
    # status EXPECTED COMMAND...
    status() { local got=0; "${@:2}" || got=$?; [ $got = "$1" ]; }
    trap down EXIT
    exec </dev/null
    cd "$dir"
"#;

const EDIT_AND_RUN: &str = r#"
    mkdir below
    start=$(date +%s%N)
    # A reader of its output must not have to wait for the cluster's end.
    up --guests 2 --cpus 1 --share . --env A=up 2>&1 | cat
    boot=$(($(date +%s%N) - start))
    status 125 up
    # The best of several, since other tests may take the host for a while.
    for _ in $(seq 20); do
        start=$(date +%s%N)
        on 0 -- true
        echo $(($(date +%s%N) - start))
    done >times
    [ "$(sort -n times | head -n 1)" -lt $((boot / 10)) ]

    cd below
    for program in true false true; do
        "$ferry" exec -- sh -c "cat /bin/$program >program; chmod +x program"
        status "$([ $program = true ]; echo $?)" on guest1 -- ./program
    done
    [ "$(seq 300000 | on 1 --env B=on -- sh -c 'echo $A $B $FERRY_RANK $(wc -l)')" = "up on 1 300000" ]
    status 125 on 2 -- true

    # A client that no one reads holds up no other, and its command ends with it.
    mkfifo unread
    exec 5<>unread
    "$ferry" on --name test$$ 0 -- yes >unread &
    until on 0 -- pidof yes; do :; done
    on 0 -- seq 100000 | tail -n 1 | grep -qx 100000
    kill $!
    while on 0 -- pidof yes; do :; done

    status 255 on 1 -- sh -c 'echo o >/proc/sysrq-trigger; sleep 100'
    status 125 on 1 -- true
    status 125 on 0 -- modprobe ferry_misbehave how=warn
    status 125 on 0 -- true
"#;

fn edit_and_run() {
    let result = shell(scratch().path(), &format!("{START}{EDIT_AND_RUN}"));
    [
        "is up already",
        "has no guest2",
        "guest1 is down",
        "WARNING:",
        "`ferry up` boots it",
    ]
    .into_iter()
    .fold(result, |result, words| result.expect_err(words));
}

const ENDS: &str = r#"
    is_up() { compgen -G "/tmp/ferry-$UID/*/cluster-test$$" >/dev/null; }
    status 125 up --trace /no/such/dir/trace
    up
    pid=$(compgen -G "/tmp/ferry-$UID/*/cluster-test$$" | cut -d/ -f4 | cut -d- -f1)
    down
    status 1 compgen -G "/tmp/ferry-$UID/$pid-*"
    up --idle 5s
    on 0 -- sleep 6
    is_up
    while is_up; do sleep 0.2; done
"#;

fn down_and_idle() {
    shell(scratch().path(), &format!("{START}{ENDS}")).expect_err("/no/such/dir/trace");
}

/// The disk fills up under a cluster with `$options`. Every command from then on has to say so.
const FULL_DISK: &str = r#"
    mount -t tmpfs -o size=256k small "$dir"
    up --guests 2 --cpus 1 $options "$dir/recording"
    on 0 -- true
    cat /dev/zero >"$dir/filler" || true
    traffic='ping -qfc 20 -s 1000 guest1; for _ in $(seq 20); do ibv_devinfo; done'
    status 125 on 0 -- sh -c "$traffic" 2>&1 | grep "$words"
    status 3 on 1 -- sh -c 'exit 3'
    status 125 down 2>&1 | grep "$words"
"#;

fn recording_on_a_full_disk(options: &str) {
    let dir = scratch();
    let script = format!("set -o pipefail\n{START}{FULL_DISK}");
    let mut command = Command::new("unshare");
    command.args([
        "--map-current-user",
        "--keep-caps",
        "--mount",
        "bash",
        "-euc",
        &script,
    ]);
    command.env("dir", dir.path()).env("options", options);
    command.env("words", "recording is incomplete: No space left on device");
    outcome(&mut command).expect_status(0);
}

pub(crate) fn plan(plan: &mut Plan) {
    plan.test("cluster/edit_and_run", edit_and_run);
    plan.test("cluster/down_and_idle", down_and_idle);
    // The device's process writes the first, and the launcher the second.
    plan.test("cluster/trace_on_a_full_disk", || {
        recording_on_a_full_disk("--trace")
    });
    plan.test("cluster/pcap_on_a_full_disk", || {
        recording_on_a_full_disk("--device rxe --pcap")
    });
}
