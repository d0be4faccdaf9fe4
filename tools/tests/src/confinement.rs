// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! QEMU and virtiofsd are confined to the files of their run, and a run still works on a host where
//! they cannot be. The unit tests in `tools/ferry/src/confinement/tests.rs` try each rule of the
//! confinement by itself.
//!
//! A *run* is one `ferry run`, which boots QEMU guests and runs a command in each. The *launcher*
//! is that `ferry` process. A *share* is a host directory that the guests mount (`--share`).
//! virtiofsd serves it. The *bundle* is the self-contained build of Ferry that `make bundle` makes.

mod old_kernels;

use crate::{
    bundle,
    runner::{Plan, add_tests},
    support::{
        Run, Steps, ferry, ferry_run,
        process::{ProcessId, runs_dir, start_and_read_line, wait_until},
        read,
    },
};
use rustix::process::{Signal, geteuid};
use serde_json::{Value, json};
use std::{
    ffi::OsStr,
    fs,
    io::{BufRead, BufReader, Write},
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    process::{Child, Command},
    time::Duration,
};
use tempfile::TempDir;

/// The file in `tools/tests/steps` with the shell functions (*steps*) that these tests call.
const STEPS: Steps = Steps("confinement.sh");

/// An environment variable of the launcher's that its confined programs must not inherit.
const SECRET_VARIABLE: &str = "SECRET";
const CAP_DAC_OVERRIDE: u64 = 1 << 1;
const CAP_FOWNER: u64 = 1 << 3;
const MAX_NICENESS: i64 = 19;
/// What the launcher adds to QEMU's nice value under `--doorbell poll`.
const QEMU_EXTRA_NICENESS: i64 = 5;
/// The `allowed_capabilities` of a process that may have none.
const NO_CAPABILITIES: u64 = 0;

/// A run with a share, whose guest is up and sleeps. Dropping it kills the launcher.
struct IdleRun {
    launcher: Child,
    share: TempDir,
}

impl IdleRun {
    fn start() -> Self {
        let share = tempfile::tempdir().expect("cannot make a directory");
        let mut command = ferry_run(&format!(
            "--cpus 1 --doorbell poll --share {}",
            share.path().display()
        ));
        command
            .args(["sh", "-c", "echo; sleep 900"])
            .env(SECRET_VARIABLE, "hidden");
        let (launcher, first_line) = start_and_read_line(&mut command);
        assert_eq!(first_line, "\n", "the guest has not booted");
        Self { launcher, share }
    }

    fn launcher(&self) -> ProcessId {
        ProcessId::of(&self.launcher)
    }

    fn qemu(&self) -> ProcessId {
        self.launcher().descendant_running("qemu-system")
    }

    fn virtiofsd(&self) -> ProcessId {
        self.launcher().descendant_running("virtiofsd")
    }

    /// The directory of the run's sockets.
    fn directory(&self) -> PathBuf {
        let prefix = format!("{}-", self.launcher.id());
        for entry in fs::read_dir(runs_dir())
            .expect("there are no runs")
            .flatten()
        {
            if entry.file_name().to_string_lossy().starts_with(&prefix) {
                return entry.path();
            }
        }
        panic!("the run has no directory")
    }

    /// Has QEMU execute a QMP command. The error is QEMU's description.
    fn qmp(&self, command: &str, arguments: Value) -> Result<(), String> {
        // `monitor0` is the QMP socket of guest0's QEMU.
        let mut monitor =
            UnixStream::connect(self.directory().join("monitor0")).expect("there is no monitor");
        let handshake = json!({ "execute": "qmp_capabilities" });
        let request = json!({ "execute": command, "arguments": arguments, "id": 1 });
        write!(monitor, "{handshake}{request}").expect("QEMU has ended");
        for line in BufReader::new(monitor).lines().map_while(Result::ok) {
            let message: Value = serde_json::from_str(&line).unwrap_or_default();
            if message["id"] == 1 {
                return match message["error"]["desc"].as_str() {
                    Some(description) => Err(description.into()),
                    None => Ok(()),
                };
            }
        }
        panic!("QEMU does not answer")
    }

    /// Has QEMU write an arbitrary 512 bytes of its guest's memory to `path`.
    fn qemu_writes(&self, path: &Path) -> Result<(), String> {
        self.qmp(
            "pmemsave",
            json!({ "val": 0, "size": 512, "filename": path }),
        )
    }

    /// Has QEMU open `path` for reading.
    fn qemu_reads(&self, path: &Path) -> Result<(), String> {
        let node =
            json!({ "driver": "file", "node-name": "file", "filename": path, "read-only": true });
        self.qmp("blockdev-add", node)
    }

    fn qemu_listens_on_tcp(&self) -> Result<(), String> {
        let address = json!({ "type": "inet", "data": { "host": "127.0.0.1", "port": "0" } });
        let socket =
            json!({ "type": "socket", "data": { "addr": address, "server": true, "wait": false } });
        self.qmp("chardev-add", json!({ "id": "tcp", "backend": socket }))
    }
}

impl Drop for IdleRun {
    fn drop(&mut self) {
        let _ = self.launcher.kill();
        let _ = self.launcher.wait();
    }
}

/// The process `id` has no capability but the allowed ones, cannot gain any, and has not inherited
/// the environment. It shares the launcher's namespaces and root directory, since confinement must
/// work without new namespaces.
fn expect_no_privilege(run: &IdleRun, id: ProcessId, allowed_capabilities: u64) {
    let process = id.open();
    let launcher = run.launcher().open();
    let status = id.status().expect("cannot read a status");
    assert_eq!(status.capprm & !allowed_capabilities, 0, "{:?}", id.argv());
    assert_eq!(status.nonewprivs, Some(1));
    let environment = process.environ().expect("cannot read an environment");
    assert!(!format!("{environment:?}").contains(SECRET_VARIABLE));

    let namespaces = process.namespaces().expect("cannot read the namespaces").0;
    let launchers_namespaces = launcher.namespaces().expect("cannot read the namespaces").0;
    for kind in ["user", "mnt", "pid", "net"].map(OsStr::new) {
        assert_eq!(
            namespaces[kind].identifier, launchers_namespaces[kind].identifier,
            "{kind:?}"
        );
    }
    assert_eq!(
        process.root().expect("no root"),
        launcher.root().expect("no root")
    );
}

fn niceness(id: ProcessId) -> i64 {
    id.open().stat().expect("the process has ended").nice
}

#[track_caller]
fn expect_error(result: Result<(), String>, text: &str) {
    assert!(
        result.as_ref().is_err_and(|error| error.contains(text)),
        "{result:?}"
    );
}

/// QEMU can neither read nor write a share, cannot write beside its own program, and cannot listen
/// on TCP. Commands to QEMU's monitor stand in for a guest that has taken QEMU over.
fn expect_qemu_to_be_confined(run: &IdleRun) {
    let shared_file = run.share.path().join("file");
    fs::write(&shared_file, "text").expect("cannot write");
    expect_error(run.qemu_reads(&shared_file), "Permission denied");
    expect_error(run.qemu_writes(&shared_file), "Permission denied");
    assert_eq!(read(&shared_file), "text");

    // QEMU may read the files of its own program, and must not write among them. QEMU is started
    // through the dynamic loader among those files, so the loader is the process's executable.
    let loader = run.qemu().open().exe().expect("QEMU has no program file");
    let beside_loader = loader.with_file_name("written-by-qemu");
    let result = run.qemu_writes(&beside_loader);
    let _ = fs::remove_file(beside_loader);
    expect_error(result, "Permission denied");

    expect_error(run.qemu_listens_on_tcp(), "not permitted");

    // The same commands work in the run's own directory, so the errors above are the confinement's.
    let allowed_file = run.directory().join("allowed");
    assert_eq!(run.qemu_writes(&allowed_file), Ok(()));
    assert_eq!(run.qemu_reads(&allowed_file), Ok(()));
}

/// A run's QEMU is confined and has no capability. virtiofsd has at most the two with which the
/// superuser's run reaches other users' files. Both end with the launcher.
fn of_a_run() {
    let run = IdleRun::start();
    expect_no_privilege(&run, run.qemu(), NO_CAPABILITIES);
    expect_no_privilege(&run, run.virtiofsd(), CAP_DAC_OVERRIDE | CAP_FOWNER);
    assert_eq!(
        niceness(run.qemu()),
        MAX_NICENESS.min(niceness(run.launcher()) + QEMU_EXTRA_NICENESS)
    );
    // The run's directory is for sockets. Nothing large, such as an initramfs, is written there.
    // The limit of 64 KiB is arbitrary.
    for entry in fs::read_dir(run.directory())
        .expect("the run has no directory")
        .flatten()
    {
        assert!(
            entry.metadata().is_ok_and(|file| file.len() < 64 << 10),
            "{entry:?} is large"
        );
    }
    expect_qemu_to_be_confined(&run);

    // A stopped process cannot notice that its sockets have closed, so only the kernel can end it
    // when the launcher dies.
    let confined = [run.qemu(), run.virtiofsd()];
    for process in confined {
        process.signal(Signal::STOP);
    }
    drop(run);
    let have_ended = || !confined.iter().any(|process| process.is_alive());
    assert!(
        wait_until(Duration::from_secs(60), have_ended),
        "{confined:?} outlive ferry"
    );
}

/// What must hold of shares on any kernel: no set-id file, and no change to a read-only share.
fn expect_shares_to_be_guarded() {
    // The guest tries five forbidden changes, and the host then prints three intact files.
    let expected = "refused\n".repeat(5) + &"text\n".repeat(3);
    STEPS.run("use_shares").expect_exact_stdout(&expected);
}

/// On a kernel without Landlock, `ferry doctor` notes the lack, and shares are still guarded.
fn without_landlock() {
    old_kernels::without_landlock(|| {
        ferry("doctor")
            .succeed()
            .expect_stdout("note    no Landlock: QEMU and virtiofsd are not confined");
        expect_shares_to_be_guarded();
    });
}

/// Landlock has only its first ABI, as on Linux 5.15, and the one seccomp listener that a process
/// may have is taken, as under some container runtimes. `ferry doctor` notes both, and shares are
/// still guarded.
fn first_abi_and_no_listener() {
    old_kernels::with_first_landlock_abi(|| {
        ferry("doctor")
            .succeed()
            .expect_stdout("note    no Landlock ABI 2: ")
            .expect_stdout("note    no check of the names in a share: ");
        expect_shares_to_be_guarded();
    });
}

/// The root user of a container runs a bundle and shares files that are private to another user.
/// What the guest writes keeps that user as its owner.
fn root_among_another_users_files() {
    // The step makes hard links to the bundle's files, so `dir` must be on the same file system.
    let dir = TempDir::with_prefix_in("confinement-", "build").expect("cannot make a directory");
    let mut command = Command::new("timeout");
    // The limit, in seconds, is one that only a hang reaches.
    command.arg("900");
    if !geteuid().is_root() {
        command.args(["unshare", "--map-auto", "--map-root-user"]);
    }
    // The step prints two files, and then the owners of four. 1234:5678 is the other user, and
    // `roots` is a directory that the root user owns.
    let contents = "host\nhost\nhost\nguest\n";
    let owners = "file 1234:5678\nroots 0:0\nroots/new 1234:5678\ndirectory 1234:5678\n";
    command
        .args(STEPS.argv("run_as_root_in_another_users_home"))
        .arg(bundle::directory())
        .env(
            "SCRATCH",
            fs::canonicalize(&dir).expect("the directory is gone"),
        )
        .succeed()
        .expect_exact_stdout(&format!("{contents}{owners}"));
}

/// Adds this file's tests of `make test` to `plan`, the runner's list of tests.
pub(crate) fn plan(plan: &mut Plan) {
    add_tests!(
        plan,
        "confinement",
        [
            of_a_run,
            without_landlock,
            first_abi_and_no_listener,
            root_among_another_users_files
        ]
    );
}
