// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Tries forbidden operations from a confined child, on the test's own files and processes.

use super::*;
use landlock::ABI;
use rustix::{
    fs::{AtFlags, CWD, FileType, Mode, OFlags, Timestamps, XattrFlags},
    net::{AddressFamily, SocketType},
    process::test_kill_process,
};
use std::{
    fs,
    os::unix::{
        fs::{PermissionsExt, symlink},
        net::{UnixListener, UnixStream},
        process::ExitStatusExt,
    },
    thread,
};
use tempfile::TempDir;

/// A child can report only an errno to its parent. This errno, which no tested call returns, stands
/// for success.
const SUCCESS_ERRNO: Errno = Errno::HWPOISON;

/// A temporary directory with the subdirectories `readable`, `writable` and `outside`. Each holds a
/// file called `file`.
struct Tree(TempDir);

impl Tree {
    fn new() -> Self {
        let tree = Self(tempfile::tempdir().unwrap());
        for name in ["readable", "writable", "outside"] {
            fs::create_dir(tree.path(name)).unwrap();
            fs::write(tree.path(name).join("file"), "text").unwrap();
        }
        tree
    }

    fn path(&self, relative: &str) -> PathBuf {
        self.0.path().join(relative)
    }

    /// Runs `action` in a child that is confined to the tree and has the tree as its working
    /// directory. Returns the errno with which `action` fails, if it does. `Role::Plain` is the
    /// role of QEMU, and `Role::FileServer` that of a writable directory's virtiofsd.
    #[expect(unsafe_code)]
    fn attempt<T, E: Into<io::Error>>(
        &self,
        role: Role,
        action: impl Fn() -> Result<T, E> + Send + Sync + 'static,
    ) -> Result<(), Errno> {
        let confinement = Confinement {
            readable: vec![self.path("readable")],
            writable: vec![self.path("writable")],
            role,
            ..Default::default()
        };
        // The action runs just before exec, and always returns an error, so nothing is executed.
        let mut command = Command::new("/never/started");
        command.current_dir(self.0.path());
        confinement.apply(&mut command).unwrap();
        let report = move || match action() {
            Ok(_) => Err(SUCCESS_ERRNO.into()),
            Err(error) => Err(error.into()),
        };
        // SAFETY: The tests' actions make system calls and allocate. They take no lock but
        // malloc's, which glibc's fork leaves usable in the child.
        unsafe { command.pre_exec(report) };

        let error = command.spawn().unwrap_err();
        match Errno::from_io_error(&error).unwrap() {
            SUCCESS_ERRNO => Ok(()),
            errno => Err(errno),
        }
    }
}

/// Runs `test` on a thread for which `syscall` fails with `ENOSYS`, as on an older kernel.
pub(crate) fn without_syscall(syscall: libc::c_long, test: impl FnOnce() + Send) {
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut filter = Filter::new().unwrap();
            filter.hide(syscall).unwrap();
            filter.load().unwrap();
            test();
        });
    });
}

/// Runs `test` as on a kernel that has no Landlock.
pub(crate) fn without_landlock(test: impl FnOnce() + Send) {
    without_syscall(libc::SYS_landlock_create_ruleset, || {
        assert_eq!(landlock_abi(), ABI::Unsupported);
        test();
    });
}

/// Returns a confined command that may also read the host's programs and `/proc`. Its environment
/// has one variable, `EXPLICIT=kept`.
fn confined(program: &str, arguments: &[&str], mut confinement: Confinement) -> Command {
    let mut command = Command::new(Path::new("/usr/bin").join(program));
    command.args(arguments).env("EXPLICIT", "kept");
    confinement.readable.push("/usr".into());
    confinement.readable.push("/proc".into());
    confinement.apply(&mut command).unwrap();
    command
}

fn stdout_of(mut command: Command) -> String {
    String::from_utf8(command.output().unwrap().stdout).unwrap()
}

#[test]
fn a_confined_program_opens_only_its_own_files() {
    assert!(
        landlock_abi() >= RENAME_ABI,
        "this test needs Landlock's second ABI"
    );
    let tree = Tree::new();
    symlink("../outside/file", tree.path("writable/link")).unwrap();
    let read = |path: &'static str| tree.attempt(Role::Plain, move || fs::read(path));
    let write = |path: &'static str| tree.attempt(Role::Plain, move || fs::write(path, "new"));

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

    let remove = || fs::remove_file("readable/file");
    assert_eq!(tree.attempt(Role::Plain, remove), Err(Errno::ACCESS));

    let link_from_outside = || fs::hard_link("outside/file", "writable/hard");
    assert!(tree.attempt(Role::FileServer, link_from_outside).is_err());

    fs::create_dir(tree.path("writable/below")).unwrap();
    let rename_inside = || fs::rename("writable/file", "writable/below/file");
    assert_eq!(tree.attempt(Role::FileServer, rename_inside), Ok(()));
}

fn assert_attribute_changes_are_denied() {
    const FILE: &str = "readable/file";
    const DENIED: Result<(), Errno> = Err(Errno::PERM);
    let tree = Tree::new();

    // The standard library and rustix use different system calls to change a mode.
    let chmod = || fs::set_permissions(FILE, fs::Permissions::from_mode(0o777));
    assert_eq!(tree.attempt(Role::Plain, chmod), DENIED);
    let fchmodat = || rustix::fs::chmod(FILE, Mode::RWXU);
    assert_eq!(tree.attempt(Role::Plain, fchmodat), DENIED);

    let chown = || rustix::fs::chown(FILE, None, None);
    assert_eq!(tree.attempt(Role::Plain, chown), DENIED);

    let epoch = Timestamps {
        last_access: Default::default(),
        last_modification: Default::default(),
    };
    let touch = move || rustix::fs::utimensat(CWD, FILE, &epoch, AtFlags::empty());
    assert_eq!(tree.attempt(Role::Plain, touch), DENIED);

    let set_xattr = || rustix::fs::setxattr("writable/file", "user.a", b"b", XattrFlags::empty());
    assert_eq!(tree.attempt(Role::FileServer, set_xattr), DENIED);

    let create_setuid =
        || rustix::fs::open("writable/new", OFlags::CREATE | OFlags::WRONLY, Mode::SUID);
    assert_eq!(tree.attempt(Role::FileServer, create_setuid), DENIED);

    let create_device = || {
        let file_type = FileType::CharacterDevice;
        rustix::fs::mknodat(CWD, "writable/new", file_type, Mode::RUSR, 0)
    };
    assert_eq!(tree.attempt(Role::FileServer, create_device), DENIED);

    let truncate = || rustix::fs::open(FILE, OFlags::RDONLY | OFlags::TRUNC, Mode::empty());
    // The errno depends on whether Landlock or seccomp denies the call.
    assert!(tree.attempt(Role::Plain, truncate).is_err());
    assert_eq!(fs::read(tree.path(FILE)).unwrap(), b"text");
}

#[test]
fn a_confined_program_changes_no_attributes_with_or_without_landlock() {
    assert_attribute_changes_are_denied();
    without_landlock(assert_attribute_changes_are_denied);
}

#[test]
fn a_confined_program_has_no_network_and_signals_only_itself() {
    // Landlock is off, to show that seccomp alone denies these calls, as it must on an old kernel.
    without_landlock(|| {
        let tree = Tree::new();
        let open_socket = |family| {
            tree.attempt(Role::Plain, move || {
                rustix::net::socket(family, SocketType::DGRAM, None)
            })
        };
        assert_eq!(open_socket(AddressFamily::UNIX), Ok(()));
        for family in [
            AddressFamily::INET,
            AddressFamily::INET6,
            AddressFamily::NETLINK,
        ] {
            assert_eq!(open_socket(family), Err(Errno::PERM));
        }

        // `test_kill_process` sends signal 0, which only checks the permission.
        let parent = getpid();
        let signal_parent = move || test_kill_process(parent);
        assert_eq!(tree.attempt(Role::Plain, signal_parent), Err(Errno::PERM));
        let signal_itself = || test_kill_process(getpid());
        assert_eq!(tree.attempt(Role::Plain, signal_itself), Ok(()));
    });
}

#[test]
fn other_unix_sockets_are_unreachable_exactly_from_the_socket_abi_on() {
    let tree = Tree::new();
    let _inside = UnixListener::bind(tree.path("writable/socket")).unwrap();
    let _outside = UnixListener::bind(tree.path("outside/socket")).unwrap();
    let connect = |path: &'static str| tree.attempt(Role::Plain, move || UnixStream::connect(path));

    assert_eq!(connect("writable/socket"), Ok(()));
    let is_unreachable = connect("outside/socket").is_err();
    assert_eq!(is_unreachable, landlock_abi() >= SOCKET_ABI);
}

#[test]
fn a_file_server_does_not_use_the_first_landlock_abi() {
    let usable_abi = paths::usable_abi;
    assert_eq!(usable_abi(ABI::V1, Role::FileServer), ABI::Unsupported);
    assert_eq!(usable_abi(ABI::V1, Role::Plain), ABI::V1);
    assert_eq!(usable_abi(ABI::V2, Role::FileServer), ABI::V2);
}

#[test]
fn a_confined_program_has_no_capabilities() {
    // This line of the status file has the mask of permitted capabilities.
    let arguments = ["CapPrm", "/proc/self/status"];
    let grep = confined("grep", &arguments, Confinement::default());
    assert_eq!(stdout_of(grep), "CapPrm:\t0000000000000000\n");
}

#[test]
fn a_confined_program_has_only_the_variables_that_were_set_for_it() {
    // Cargo sets this variable for its tests, so there is something not to inherit.
    assert!(std::env::var_os("CARGO_PKG_NAME").is_some());
    let env = confined("env", &[], Confinement::default());
    assert_eq!(stdout_of(env), "EXPLICIT=kept\n");
}

#[test]
fn a_confined_program_has_only_the_descriptors_that_it_is_given() {
    let tree = Tree::new();
    let path = tree.path("outside/file");
    // This descriptor is not close-on-exec, like one that Ferry's caller has left open.
    let file = File::open(&path).unwrap();
    fcntl_setfd(&file, FdFlags::empty()).unwrap();
    let readlink = |link: &str, confinement| stdout_of(confined("readlink", &[link], confinement));

    let mut confinement = Confinement::default();
    let given = confinement.inherit(&file).unwrap();
    let expected = format!("{}\n", path.display());
    assert_eq!(readlink(&given, confinement), expected);

    // `inherit` passes a copy on, so the original descriptor must still be closed at exec.
    let mut confinement = Confinement::default();
    confinement.inherit(&file).unwrap();
    let not_given = format!("/proc/self/fd/{}", file.as_raw_fd());
    assert!(!readlink(&not_given, confinement).contains("outside"));
}

#[test]
fn a_confined_program_gets_its_niceness() {
    const MAX_NICE: i32 = 19;
    // The value is arbitrary.
    const NICENESS: i32 = 3;
    let confinement = Confinement {
        niceness: NICENESS,
        ..Default::default()
    };
    // Adding 0 returns the present nice value.
    let expected = (rustix::process::nice(0).unwrap() + NICENESS).min(MAX_NICE);
    let nice = confined("nice", &[], confinement);
    assert_eq!(stdout_of(nice), format!("{expected}\n"));
}

#[test]
fn a_confined_program_dies_with_the_thread_that_started_it() {
    let start = || {
        // The 60 seconds only have to outlast the thread.
        let mut sleep = confined("sleep", &["60"], Confinement::default());
        sleep.spawn().unwrap()
    };
    let mut child = thread::spawn(start).join().unwrap();
    assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGKILL));
}
