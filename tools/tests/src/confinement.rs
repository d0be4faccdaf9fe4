// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! QEMU and virtiofsd are confined to their run, and a run works where they cannot be.
//!
//! The launcher's unit tests try each refusal by itself.

use crate::{
    bundle,
    ferry::{descendants, ferry, is_running, outcome, run, scratch, shell},
    plan::Plan,
};
use libseccomp::{
    ScmpAction, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, ScmpNotifReq, ScmpNotifResp,
    ScmpNotifRespFlags, ScmpSyscall,
};
use rustix::{io::Errno, process::geteuid};
use serde_json::{Value, json};
use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    os::unix::net::UnixStream,
    panic,
    path::{Path, PathBuf},
    process::{Child, Stdio},
    thread,
    time::{Duration, Instant},
};
use tempfile::TempDir;

/// A run with a share, whose guest is up and waits. It is killed on drop.
struct Waiting {
    ferry: Child,
    share: TempDir,
}

impl Waiting {
    fn start() -> Self {
        let share = tempfile::tempdir().expect("cannot make a directory");
        let mut command = run(&format!(
            "--cpus 1 --doorbell poll --share {}",
            share.path().display()
        ));
        command
            .args(["sh", "-c", "echo; sleep 900"])
            .env("SECRET", "hidden")
            .stdout(Stdio::piped());
        let mut ferry = command.spawn().expect("cannot run ferry");
        ferry
            .stdout
            .as_mut()
            .expect("it is piped")
            .read_exact(&mut [0])
            .expect("it has not booted");
        Self { ferry, share }
    }

    fn process(&self, program: &str) -> u32 {
        let mut all = descendants(self.ferry.id()).into_iter();
        all.find(|&pid| proc_file(pid, "cmdline").contains(program))
            .expect(program)
    }

    fn directory(&self) -> PathBuf {
        let runs = fs::read_dir(format!("/tmp/ferry-{}", geteuid().as_raw())).expect("no runs");
        let start = format!("{}-", self.ferry.id());
        let own = runs
            .flatten()
            .find(|it| it.file_name().to_string_lossy().starts_with(&start));
        own.expect("the run has no directory").path()
    }

    /// Has QEMU carry out a command of its monitor. Returns the text of the error, if any.
    fn ask_qemu(&self, command: &str, arguments: Value) -> Option<String> {
        let mut monitor =
            UnixStream::connect(self.directory().join("monitor0")).expect("no monitor");
        let request = json!({ "execute": command, "arguments": arguments, "id": 1 });
        write!(monitor, r#"{{"execute":"qmp_capabilities"}}{request}"#).expect("QEMU has ended");
        let lines = BufReader::new(monitor).lines().map_while(Result::ok);
        let mut answers = lines.filter_map(|line| serde_json::from_str::<Value>(&line).ok());
        let answer = answers
            .find(|answer| answer["id"] == 1)
            .expect("QEMU does not answer");
        answer["error"]["desc"].as_str().map(Into::into)
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        let _ = self.ferry.kill();
        let _ = self.ferry.wait();
    }
}

fn proc_file(pid: u32, name: &str) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{name}")).unwrap_or_default()).into()
}

fn status(pid: u32, key: &str) -> String {
    let text = proc_file(pid, "status");
    let value = text
        .lines()
        .find_map(|line| line.strip_prefix(key)?.strip_prefix(':'));
    value.expect(key).trim().into()
}

fn niceness(pid: u32) -> i32 {
    let pid = rustix::process::Pid::from_raw(pid as i32);
    rustix::process::getpriority_process(pid).expect("the process has ended")
}

fn expect_no_privilege(run: &Waiting) {
    const DAC_OVERRIDE_AND_FOWNER: u64 = 0b1010;
    let qemu = run.process("qemu-system");
    for (pid, allowed) in [
        (qemu, 0),
        (run.process("virtiofsd"), DAC_OVERRIDE_AND_FOWNER),
    ] {
        let capabilities = u64::from_str_radix(&status(pid, "CapPrm"), 16).expect("no number");
        assert_eq!(capabilities & !allowed, 0, "{}", proc_file(pid, "cmdline"));
        assert_eq!(status(pid, "NoNewPrivs"), "1");
        assert!(!proc_file(pid, "environ").contains("SECRET"));
        for link in ["ns/user", "ns/mnt", "ns/pid", "ns/net", "root"] {
            let of = |pid| fs::read_link(format!("/proc/{pid}/{link}")).expect(link);
            assert_eq!(of(pid), of(run.ferry.id()), "{link}");
        }
    }
    assert_eq!(niceness(qemu), (niceness(run.ferry.id()) + 5).min(19));
}

/// The monitor stands in for a guest that has taken QEMU over.
fn expect_qemu_to_be_refused(run: &Waiting) {
    let write = |path: &Path| {
        run.ask_qemu(
            "pmemsave",
            json!({ "val": 0, "size": 512, "filename": path }),
        )
    };
    let read = |path: &Path| {
        let node =
            json!({ "driver": "file", "node-name": "file", "filename": path, "read-only": true });
        run.ask_qemu("blockdev-add", node)
    };
    let expect = |error: Option<String>, words: &str| {
        assert!(
            error.as_ref().is_some_and(|text| text.contains(words)),
            "{error:?}"
        );
    };
    let other = run.share.path().join("file");
    fs::write(&other, "text").expect("cannot write");
    expect(read(&other), "Permission denied");
    expect(write(&other), "Permission denied");
    assert_eq!(fs::read_to_string(&other).expect("cannot read"), "text");
    // It may read its own program's files, and must not write among them.
    let loader =
        fs::read_link(format!("/proc/{}/exe", run.process("qemu-system"))).expect("no exe");
    let beside = loader.with_file_name("written-by-qemu");
    let error = write(&beside);
    let _ = fs::remove_file(beside);
    expect(error, "Permission denied");
    let address = json!({ "type": "inet", "data": { "host": "127.0.0.1", "port": "0" } });
    let listener =
        json!({ "type": "socket", "data": { "addr": address, "server": true, "wait": false } });
    expect(
        run.ask_qemu("chardev-add", json!({ "id": "tcp", "backend": listener })),
        "not permitted",
    );
    let own = run.directory().join("own");
    assert_eq!(write(&own), None);
    assert_eq!(read(&own), None);
}

fn of_a_run() {
    let run = Waiting::start();
    expect_no_privilege(&run);
    for entry in fs::read_dir(run.directory())
        .expect("the run has no directory")
        .flatten()
    {
        assert!(
            entry.metadata().is_ok_and(|it| it.len() < 64 << 10),
            "{entry:?} is large"
        );
    }
    expect_qemu_to_be_refused(&run);

    // A stopped process cannot notice by itself that its sockets have closed.
    let confined = [run.process("qemu-system"), run.process("virtiofsd")];
    shell(
        Path::new(""),
        &format!("kill -STOP {} {}", confined[0], confined[1]),
    );
    drop(run);
    let start = Instant::now();
    while confined.into_iter().any(is_running) {
        assert!(
            start.elapsed() < Duration::from_secs(60),
            "{confined:?} outlive ferry"
        );
        thread::sleep(Duration::from_millis(10));
    }
}

/// Runs `test` on a thread for which the query of Landlock's version takes `action`.
fn with_landlock_version(action: ScmpAction, test: impl FnOnce() + Send) {
    const LANDLOCK_CREATE_RULESET_VERSION: u64 = 1;
    let work = || {
        let call =
            ScmpSyscall::from_name("landlock_create_ruleset").expect("libseccomp is too old");
        let is_query = [ScmpArgCompare::new(
            2,
            ScmpCompareOp::Equal,
            LANDLOCK_CREATE_RULESET_VERSION,
        )];
        let conditions = if action == ScmpAction::Notify {
            &is_query[..]
        } else {
            &[]
        };
        let mut filter = ScmpFilterContext::new(ScmpAction::Allow).expect("cannot make a filter");
        filter
            .add_rule_conditional(action, call, conditions)
            .expect("cannot add a rule");
        filter.load().expect("cannot load the filter");
        if action == ScmpAction::Notify {
            let listener = filter.get_notify_fd().expect("there is no listener");
            thread::spawn(move || answer_with_the_first_abi(listener));
        }
        test();
    };
    if let Err(panic) = thread::scope(|scope| scope.spawn(work).join()) {
        panic::resume_unwind(panic);
    }
}

fn answer_with_the_first_abi(listener: i32) {
    loop {
        if let Ok(request) = ScmpNotifReq::receive(listener) {
            let _ = ScmpNotifResp::new_val(request.id, 1, ScmpNotifRespFlags::empty())
                .respond(listener);
        }
    }
}

/// What must hold of shares on any kernel. The guest's root can make its own mount writable.
fn use_shares() {
    let script = r#"
        mkdir "$dir/writable" "$dir/fixed"
        echo text >"$dir/fixed/file"
        build/ferry run --timeout 600 --cpus 1 --share "$dir/writable" --share "$dir/fixed:ro" -- sh -ec '
            mkdir from to
            cp ../fixed/file from
            ln from/file to/linked
            python3 -Sc "import os; os.rename(\"from/file\", \"to/moved\")"
            chmod u+s to/moved || echo refused
            mount -o remount,rw ../fixed
            for change in "touch new" "rm file" "chmod 777 file" "truncate -s 0 file"; do
                (cd ../fixed; $change) || echo refused
            done' </dev/null
        cat "$dir"/writable/to/{linked,moved} "$dir"/fixed/*"#;
    let result = shell(scratch().path(), script);
    assert_eq!(
        result.out,
        "refused\n".repeat(5) + &"text\n".repeat(3),
        "{result}"
    );
}

#[track_caller]
fn expect_doctor_to_say(notes: &[&str]) {
    let result = outcome(&mut ferry("doctor")).expect_status(0);
    for note in notes {
        assert!(
            result.out.contains(&format!("note    {note}")),
            "no {note:?} in {result}"
        );
    }
}

fn without_landlock() {
    with_landlock_version(ScmpAction::Errno(Errno::NOSYS.raw_os_error()), || {
        expect_doctor_to_say(&["no Landlock: QEMU and virtiofsd are not confined"]);
        use_shares();
    });
}

/// As on Linux 5.15. The test holds the one seccomp listener too, as some container runtimes do.
fn first_abi_and_no_listener() {
    with_landlock_version(ScmpAction::Notify, || {
        expect_doctor_to_say(&["no Landlock ABI 2: ", "no check of the names in a share: "]);
        use_shares();
    });
}

/// Root has only those of Docker's capabilities that concern files and users. The bundle and the
/// share are private to another user, under a name that is awkward for QEMU and for the loader.
const AS_ROOT: &str = r#"
    home="$dir/a, b:c"
    trap 'rm -rf "$home"' EXIT
    mkdir -p "$home"/{share/roots,own,fixed}
    cp -al "$bundle" "$home/bundle"
    echo host | tee "$home"/{share,own,fixed}/file >/dev/null
    chown 1234:5678 "$home" "$home/share" "$home"/*/file
    chmod go= "$home" "$home/share" "$home"/*/file
    cd "$home/share"
    setpriv --bounding-set -all,+chown,+dac_override,+fowner,+kill,+setgid,+setuid \
        ../bundle/bin/ferry run --timeout 600 --cpus 1 --share . --share ../own \
        --share ../fixed:ro -- sh -ec '
            cat ../fixed/file >>../own/file
            echo guest >>file
            cp file roots/new
            mkdir directory
            chmod 2750 directory
            chown 0:0 file directory' </dev/null
    [ -g directory ]
    cat ../own/file roots/new
    stat -c '%n %u:%g' file roots roots/new directory"#;

fn root_among_another_users_files() {
    let dir = TempDir::with_prefix_in("confinement-", "build").expect("cannot make a directory");
    let mut command = std::process::Command::new("timeout");
    command.arg("900");
    if !geteuid().is_root() {
        command.args(["unshare", "--map-auto", "--map-root-user"]);
    }
    command
        .args(["bash", "-euc", AS_ROOT])
        .env("bundle", bundle::directory());
    command.env(
        "dir",
        fs::canonicalize(&dir).expect("the directory is gone"),
    );
    let result = outcome(&mut command).expect_status(0);
    let owners = "file 1234:5678\nroots 0:0\nroots/new 1234:5678\ndirectory 1234:5678\n";
    assert_eq!(result.out, format!("host\nhost\nhost\nguest\n{owners}"));
}

pub(crate) fn plan(plan: &mut Plan) {
    plan.test("confinement/of_a_run", of_a_run);
    plan.test("confinement/without_landlock", without_landlock);
    plan.test(
        "confinement/first_abi_and_no_listener",
        first_abi_and_no_listener,
    );
    plan.test(
        "confinement/root_among_another_users_files",
        root_among_another_users_files,
    );
}
