// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Each refusal is tried on the test's own files and processes, from a confined child.

use super::*;
use landlock::ABI;
use libseccomp::ScmpAction;
use rustix::{
    fs::{AtFlags, CWD, FileType, Mode, OFlags, Timespec, Timestamps, XattrFlags},
    net::{AddressFamily, SocketType},
    process::{Pid, test_kill_process},
};
use std::{
    fs::{self, File},
    os::unix::{fs::PermissionsExt, net::UnixListener, net::UnixStream, process::ExitStatusExt},
    path::Path,
    thread,
};
use tempfile::TempDir;

/// An errno that no call here returns, by which a child reports that it has succeeded.
const SUCCEEDED: Errno = Errno::HWPOISON;

/// Has the directories `readable`, `writable` and `outside`, each with a `file`.
fn tree() -> TempDir {
    let top = tempfile::tempdir().unwrap();
    for name in ["readable", "writable", "outside"] {
        fs::create_dir(top.path().join(name)).unwrap();
        fs::write(top.path().join(name).join("file"), "text").unwrap();
    }
    top
}

/// What `action` gives in `top`, in a child that is confined to that tree.
#[expect(unsafe_code)]
fn attempt<T, E: Into<io::Error>>(
    top: &TempDir,
    role: Role,
    action: impl Fn() -> Result<T, E> + Send + Sync + 'static,
) -> Result<(), Errno> {
    let readable = vec![top.path().join("readable")];
    let writable = vec![top.path().join("writable")];
    let mut command = Command::new("/never/started");
    command.current_dir(top.path());
    Confinement {
        readable,
        writable,
        role,
        ..Default::default()
    }
    .apply(&mut command)
    .unwrap();
    let report = move || Err(action().map_or_else(Into::into, |_| SUCCEEDED.into()));
    // SAFETY: The actions make system calls and allocate, as the confinement itself does.
    unsafe { command.pre_exec(report) };
    match Errno::from_io_error(&command.spawn().unwrap_err()).unwrap() {
        SUCCEEDED => Ok(()),
        errno => Err(errno),
    }
}

/// Runs `test` on a thread for which the kernel lacks a system call.
pub(crate) fn without_call(call: libc::c_long, test: impl FnOnce() + Send) {
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut filter = Filter::new().unwrap();
            filter
                .add(ScmpAction::Errno(libc::ENOSYS), &[call], &[])
                .unwrap();
            filter.load().unwrap();
            test();
        });
    });
}

pub(crate) fn without_landlock(test: impl FnOnce() + Send) {
    without_call(libc::SYS_landlock_create_ruleset, || {
        assert_eq!(landlock_abi(), ABI::Unsupported);
        test();
    });
}

fn shell(script: &str, mut confinement: Confinement) -> Command {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", script]).env("OWN", "kept");
    confinement
        .readable
        .extend(["/usr", "/proc"].map(PathBuf::from));
    confinement.apply(&mut command).unwrap();
    command
}

fn output(mut command: Command) -> String {
    String::from_utf8(command.output().unwrap().stdout).unwrap()
}

#[test]
fn a_confined_program_opens_only_its_own_files() {
    assert!(
        landlock_abi() >= RENAME_ABI,
        "this test needs Landlock's second ABI"
    );
    let top = tree();
    std::os::unix::fs::symlink("../outside/file", top.path().join("writable/link")).unwrap();
    let read = |path: &'static str| attempt(&top, Role::Plain, move || fs::read(path));
    let write = |path: &'static str| attempt(&top, Role::Plain, move || fs::write(path, "new"));
    assert_eq!(read("readable/file"), Ok(()));
    assert_eq!(write("writable/new"), Ok(()));
    for path in ["outside/file", "writable/../outside/file", "writable/link"] {
        assert_eq!(read(path), Err(Errno::ACCESS), "{path}");
    }
    for path in [
        "readable/file",
        "readable/new",
        "outside/file",
        "outside/new",
        "writable/link",
    ] {
        assert_eq!(write(path), Err(Errno::ACCESS), "{path}");
    }
    assert_eq!(
        attempt(&top, Role::Plain, || fs::remove_file("readable/file")),
        Err(Errno::ACCESS)
    );
    assert!(
        attempt(&top, Role::FileServer, || fs::hard_link(
            "outside/file",
            "writable/hard"
        ))
        .is_err()
    );
    fs::create_dir(top.path().join("writable/below")).unwrap();
    let rename = || fs::rename("writable/file", "writable/below/file");
    assert_eq!(attempt(&top, Role::FileServer, rename), Ok(()));
}

fn attributes_are_refused() {
    const FILE: &str = "readable/file";
    let top = tree();
    let refused = Err(Errno::PERM);
    let epoch = Timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    let times = Timestamps {
        last_access: epoch,
        last_modification: epoch,
    };
    let chmod = || fs::set_permissions(FILE, fs::Permissions::from_mode(0o777));
    assert_eq!(attempt(&top, Role::Plain, chmod), refused);
    assert_eq!(
        attempt(&top, Role::Plain, || rustix::fs::chmod(FILE, Mode::RWXU)),
        refused
    );
    assert_eq!(
        attempt(&top, Role::Plain, || rustix::fs::chown(FILE, None, None)),
        refused
    );
    let touch = move || rustix::fs::utimensat(CWD, FILE, &times, AtFlags::empty());
    assert_eq!(attempt(&top, Role::Plain, touch), refused);
    let label = || rustix::fs::setxattr("writable/file", "user.a", b"b", XattrFlags::empty());
    assert_eq!(attempt(&top, Role::FileServer, label), refused);
    let set_id = || rustix::fs::open("writable/new", OFlags::CREATE | OFlags::WRONLY, Mode::SUID);
    assert_eq!(attempt(&top, Role::FileServer, set_id), refused);
    let node = || {
        rustix::fs::mknodat(
            CWD,
            "writable/new",
            FileType::CharacterDevice,
            Mode::RUSR,
            0,
        )
    };
    assert_eq!(attempt(&top, Role::FileServer, node), refused);
    let truncate = || rustix::fs::open(FILE, OFlags::RDONLY | OFlags::TRUNC, Mode::empty());
    assert!(attempt(&top, Role::Plain, truncate).is_err());
    assert_eq!(fs::read(top.path().join(FILE)).unwrap(), b"text");
}

#[test]
fn a_confined_program_changes_no_attributes_with_or_without_landlock() {
    attributes_are_refused();
    without_landlock(attributes_are_refused);
}

#[test]
fn a_confined_program_has_no_network_and_signals_only_itself() {
    without_landlock(|| {
        let top = tree();
        let socket = |family| {
            attempt(&top, Role::Plain, move || {
                rustix::net::socket(family, SocketType::DGRAM, None)
            })
        };
        assert_eq!(socket(AddressFamily::UNIX), Ok(()));
        for family in [
            AddressFamily::INET,
            AddressFamily::INET6,
            AddressFamily::NETLINK,
        ] {
            assert_eq!(socket(family), Err(Errno::PERM));
        }
        let parent: Pid = getpid();
        assert_eq!(
            attempt(&top, Role::Plain, move || test_kill_process(parent)),
            Err(Errno::PERM)
        );
        assert_eq!(
            attempt(&top, Role::Plain, || test_kill_process(getpid())),
            Ok(())
        );
    });
}

#[test]
fn other_unix_sockets_are_out_of_reach_just_where_the_doctor_says_so() {
    let top = tree();
    let _own = UnixListener::bind(top.path().join("writable/socket")).unwrap();
    let _other = UnixListener::bind(top.path().join("outside/socket")).unwrap();
    assert_eq!(
        attempt(&top, Role::Plain, || UnixStream::connect("writable/socket")),
        Ok(())
    );
    let other = attempt(&top, Role::Plain, || UnixStream::connect("outside/socket"));
    assert_eq!(other.is_err(), landlock_abi() >= SOCKET_ABI);
}

#[test]
fn a_file_server_goes_without_the_first_abi() {
    assert_eq!(paths::usable_abi(ABI::V1, true), ABI::Unsupported);
    assert_eq!(paths::usable_abi(ABI::V1, false), ABI::V1);
    assert_eq!(paths::usable_abi(ABI::V2, true), ABI::V2);
}

#[test]
fn a_confined_program_inherits_only_what_it_is_given() {
    let capabilities = output(shell(
        "grep CapPrm /proc/self/status",
        Confinement::default(),
    ));
    assert_eq!(capabilities, "CapPrm:\t0000000000000000\n");
    // Cargo sets this variable for its tests.
    assert!(std::env::var_os("CARGO_PKG_NAME").is_some());
    assert_eq!(
        output(shell("echo $OWN $CARGO_PKG_NAME", Confinement::default())),
        "kept\n"
    );

    let top = tree();
    let left_open = File::open(top.path().join("outside/file")).unwrap();
    fcntl_setfd(&left_open, FdFlags::empty()).unwrap();
    let mut confinement = Confinement {
        niceness: 3,
        ..Default::default()
    };
    let given = confinement.inherit(&left_open).unwrap();
    let other = Path::new("/proc/self/fd").join(left_open.as_raw_fd().to_string());
    let script = format!(
        "readlink {given}; readlink {} | grep outside; nice",
        other.display()
    );
    let niceness = (rustix::process::nice(0).unwrap() + 3).min(19);
    let expected = format!("{}/outside/file\n{niceness}\n", top.path().display());
    assert_eq!(output(shell(&script, confinement)), expected);
}

#[test]
fn a_confined_program_dies_with_the_thread_that_started_it() {
    let start = || {
        shell("exec sleep 60", Confinement::default())
            .spawn()
            .unwrap()
    };
    let mut child = thread::spawn(start).join().unwrap();
    assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGKILL));
}
