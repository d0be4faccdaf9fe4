// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A *private host*, which a test may change: the real one, under overlays in a mount namespace.
//!
//! A mount namespace and a seccomp filter belong to a thread, and to the programs that it starts.
//! So a test runs on a thread of its own, and the runner's other threads see none of its changes.
//!
//! A *step* is a shell function in `tools/tests/steps`. *Setup* is Ferry's download and build, on
//! first use, of all that its guests need.

use crate::support::{Outcome, Run, Steps, join};
use libseccomp::{
    ScmpAction, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, ScmpSyscall, error::SeccompError,
};
use rustix::{
    io::Errno,
    mount::{MountPropagationFlags, mount_change},
    thread::{UnshareFlags, unshare_unsafe},
};
use std::{
    env,
    marker::PhantomData,
    process::{Command, Stdio},
    thread,
};
use tempfile::TempDir;

/// The steps that make a private host.
pub(super) const PRIVATE_HOST_STEPS: Steps = Steps("private_host.sh");
/// The steps that the tests run on a private host.
const TEST_STEPS: Steps = Steps("hosts.sh");

/// The limit of one step, of which a whole setup is the longest.
const TIMEOUT_SECONDS: &str = "1500";

/// A step inherits only these variables of the runner, which say how this host reaches the network.
const NETWORK_VARIABLES: [&str; 9] = [
    "FERRY_MIRROR",
    "FERRY_SNAPSHOT",
    "SSL_CERT_FILE",
    "http_proxy",
    "https_proxy",
    "no_proxy",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "NO_PROXY",
];

/// The capabilities that Docker leaves to a container's root user, as `setpriv` takes them.
const DOCKER_CAPABILITIES: &str = "-all,+audit_write,+chown,+dac_override,+fowner,+fsetid,+kill,\
    +mknod,+net_bind_service,+net_raw,+setfcap,+setgid,+setpcap,+setuid,+sys_chroot";

/// The system calls for namespaces and mounts that Docker's seccomp profile refuses.
const CALLS_THAT_DOCKER_REFUSES: [&str; 12] = [
    "fsconfig",
    "fsmount",
    "fsopen",
    "fspick",
    "mount",
    "mount_setattr",
    "move_mount",
    "open_tree",
    "pivot_root",
    "setns",
    "umount2",
    "unshare",
];

/// Who runs a step.
#[derive(Clone, Copy)]
pub(super) enum User {
    Root,
    /// The root user, with only Docker's capabilities.
    ContainerRoot,
    /// The ordinary user `tester`, whose home has the checkout and is closed to others.
    Tester,
}

/// Runs steps on a private host. A `Host` is not `Send`, so it stays on the thread that has the
/// private mounts, and no step can run on the real host.
pub(super) struct Host {
    not_send: PhantomData<*const ()>,
}

/// Runs `work` on a new thread, whose mounts are a private copy of this thread's.
fn with_private_mounts(work: impl FnOnce(&Host) + Send) {
    let unshare_and_work = || {
        // SAFETY: The flags lack FILES, so this thread still shares every file descriptor.
        #[expect(unsafe_code)]
        unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.expect("cannot make a mount namespace");
        let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
        mount_change("/", private).expect("cannot make the mounts private");
        work(&Host {
            not_send: PhantomData,
        });
    };
    thread::scope(|scope| join(scope.spawn(unshare_and_work)));
}

/// Runs `test` on a private host with a fresh checkout, `/home/tester/ferry`, and empty caches.
pub(super) fn on_a_private_host(test: impl FnOnce(&Host) + Send) {
    // A whole setup may not fit into the real /tmp, so the private host's files go in `build`.
    let dir = TempDir::with_prefix_in("host-", "build").expect("cannot make a directory");
    PRIVATE_HOST_STEPS.run_with(&dir, "make_testers_home");
    with_private_mounts(|host| {
        // This step mounts the overlays, and adds the user `tester`.
        let mut cover = host.command(User::Root, &PRIVATE_HOST_STEPS, "cover_the_host");
        cover.current_dir(&dir).succeed();
        test(host);
    });
}

/// Loads a seccomp filter that fails `calls` with `EPERM`, and likewise `clone` and `unshare` if
/// they ask for one of `namespaces`.
fn refuse(calls: &[&str], namespaces: UnshareFlags) -> Result<(), SeccompError> {
    let fail_with = |errno: Errno| ScmpAction::Errno(errno.raw_os_error());
    let mut filter = ScmpFilterContext::new(ScmpAction::Allow)?;
    // Set-id programs such as sudo must still work.
    filter.set_ctl_nnp(false)?;
    for call in calls {
        filter.add_rule(fail_with(Errno::PERM), ScmpSyscall::from_name(call)?)?;
    }
    for namespace in namespaces {
        let flag = u64::from(namespace.bits());
        // The flags are argument 0 of both system calls.
        let has_flag = ScmpArgCompare::new(0, ScmpCompareOp::MaskedEqual(flag), flag);
        for call in ["clone", "unshare"] {
            filter.add_rule_conditional(
                fail_with(Errno::PERM),
                ScmpSyscall::from_name(call)?,
                &[has_flag],
            )?;
        }
    }
    // A filter cannot read the flags of clone3, so that call gets `ENOSYS`, on which libc falls
    // back to clone.
    filter.add_rule(fail_with(Errno::NOSYS), ScmpSyscall::from_name("clone3")?)?;
    filter.load()
}

impl Host {
    fn command(&self, user: User, steps: &Steps, function: &str) -> Command {
        let mut command = Command::new("timeout");
        command
            .arg(TIMEOUT_SECONDS)
            .env_clear()
            .stdin(Stdio::null());
        for name in NETWORK_VARIABLES {
            if let Some(value) = env::var_os(name) {
                command.env(name, value);
            }
        }
        command
            .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
            .env("HOME", "/root");
        match user {
            User::Root => {}
            User::ContainerRoot => {
                command.args(["setpriv", "--bounding-set", DOCKER_CAPABILITIES]);
            }
            User::Tester => {
                command.args([
                    "setpriv",
                    "--reuid=tester",
                    "--regid=tester",
                    "--init-groups",
                ]);
                command
                    .env("PATH", "/usr/bin:/bin")
                    .env("HOME", "/home/tester");
            }
        }
        command.args(steps.argv(function));
        command
    }

    /// Calls a function of `tools/tests/steps/hosts.sh` in the tester's checkout. The step must
    /// succeed.
    #[track_caller]
    pub(super) fn run(&self, user: User, function: &str) -> Outcome {
        self.command(user, &TEST_STEPS, function)
            .current_dir("/home/tester/ferry")
            .succeed()
    }

    /// From here on no one can make a user namespace. The root user can still make the other kinds.
    pub(super) fn refuse_user_namespaces(&self) {
        refuse(&[], UnshareFlags::NEWUSER).expect("cannot load the seccomp filter");
    }

    /// Runs `work` with the mounts and the seccomp filter of a default Docker container.
    pub(super) fn in_a_container(&self, work: impl FnOnce(&Self) + Send) {
        with_private_mounts(|container| {
            container
                .command(User::Root, &PRIVATE_HOST_STEPS, "mount_as_docker_does")
                .succeed();
            let namespaces = UnshareFlags::NEWCGROUP
                | UnshareFlags::NEWIPC
                | UnshareFlags::NEWNET
                | UnshareFlags::NEWNS
                | UnshareFlags::NEWPID
                | UnshareFlags::NEWUSER
                | UnshareFlags::NEWUTS;
            refuse(&CALLS_THAT_DOCKER_REFUSES, namespaces).expect("cannot load the seccomp filter");
            work(container);
        });
    }
}
