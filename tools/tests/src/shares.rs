// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `--share`: what a guest writes is on the host, and what the host writes is in the guests.

use crate::{
    ferry::{outcome, run, scratch, shell},
    plan::Plan,
    suite::Suite,
};
use std::{
    fs,
    io::{BufRead, BufReader},
    path::Path,
    process::Stdio,
};

/// The file is still open when the launcher is killed, so nothing has flushed it.
fn killed_writer() {
    let dir = tempfile::tempdir().expect("cannot make a directory");
    let mut command = run(&format!("--share {}", dir.path().display()));
    command.args([
        "sh",
        "-c",
        "exec 3>log; echo hi >&3; echo written; sleep 900",
    ]);
    let mut child = command
        .stdout(Stdio::piped())
        .spawn()
        .expect("cannot run ferry");
    let output = BufReader::new(child.stdout.take().expect("it is piped"));
    let first_line = output.lines().map_while(Result::ok).next();
    child.kill().expect("cannot kill ferry");
    child.wait().expect("cannot wait");

    assert_eq!(first_line.as_deref(), Some("written"));
    assert_eq!(
        fs::read_to_string(dir.path().join("log")).expect("there is no log"),
        "hi\n"
    );
}

/// The program still has the file mapped when the run ends.
fn mapped_at_the_end() {
    let dir = tempfile::tempdir().expect("cannot make a directory");
    let program = "import mmap, os, time
file = open('log', 'w+b')
file.truncate(3)
mapping = mmap.mmap(file.fileno(), 0)
mapping[:] = b'hi\\n'
os.mkdir('/tmp/stored')
time.sleep(900)";
    let script = r#"python3 -Sc "$0" & until [ -e /tmp/stored ]; do sleep 0.1; done"#;
    let mut command = run(&format!("--share {}", dir.path().display()));
    outcome(command.args(["sh", "-c", script, program])).expect_status(0);
    assert_eq!(
        fs::read_to_string(dir.path().join("log")).expect("there is no log"),
        "hi\n"
    );
}

fn full_disk() {
    let script = r#"unshare --map-root-user --mount bash -euc '
        mount -t tmpfs -o size=64k small "$dir"
        build/ferry run --timeout 900 --share "$dir" -- cp /usr/bin/bash . </dev/null || echo $?'"#;
    let result = shell(scratch().path(), script).expect_err("No space left on device");
    assert_eq!(result.out, "1\n");
}

/// A guest would wait for ever for a server that has gone.
fn lost_server() {
    let script = r#"
        mkfifo "$dir/output"
        build/ferry run --timeout 900 --share "$dir" -- sh -c 'echo up; sleep 900' >"$dir/output" &
        read -r _ <"$dir/output"
        kill_server_below() {
            for child in $(cat /proc/$1/task/*/children); do
                if grep -q libexec/virtiofsd /proc/$child/cmdline; then kill -KILL $child; else kill_server_below $child; fi
            done
        }
        kill_server_below $!
        wait $! || echo $?"#;
    let result = shell(scratch().path(), script).expect_err("the virtiofsd of");
    assert_eq!(result.out, "125\n");
}

pub(crate) fn plan(plan: &mut Plan) {
    plan.test("shares/killed_writer", killed_writer);
    plan.test("shares/mapped_at_the_end", mapped_at_the_end);
    plan.test("shares/full_disk", full_disk);
    plan.test("shares/lost_server", lost_server);
    plan.test("shares/ordinary_user", || {
        drop(shell(Path::new(""), "tools/tests/ordinary_user.sh"))
    });
    Suite::new("shares/two_guests", "--guests 2 --cpus 1")
        .files(&["guest/share.sh"])
        .group("command/rsh")
        .files(&["guest/rsh.sh"])
        .add_to(plan);
}
