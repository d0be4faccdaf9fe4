// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A host that a test may change: this one, under overlays in a private mount namespace.
//!
//! A mount namespace and a seccomp filter belong to a thread, and to the programs that it starts. So
//! a test runs on a thread of its own, and the runner's other threads see none of this.

use crate::ferry::{Outcome, outcome, shell};
use libseccomp::{ScmpAction, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, ScmpSyscall};
use rustix::{
    io::Errno,
    mount::{MountPropagationFlags, mount_change},
    thread::{UnshareFlags, unshare_unsafe},
};
use std::{
    env,
    marker::PhantomData,
    panic,
    process::{Command, Stdio},
    thread,
};
use tempfile::TempDir;

/// Seconds for one step, of which a whole setup is the longest.
const TIMEOUT: &str = "1500";

/// What a step is given of the runner's environment: how this host reaches the network.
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

/// The capabilities that Docker leaves to a container's root.
const DOCKER_CAPABILITIES: &str = "-all,+audit_write,+chown,+dac_override,+fowner,+fsetid,+kill,\
    +mknod,+net_bind_service,+net_raw,+setfcap,+setgid,+setpcap,+setuid,+sys_chroot";

/// The system calls for namespaces and mounts that Docker's seccomp profile refuses.
const DOCKER_REFUSES: [&str; 12] = [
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

/// Copies the checkout's files as they are now, committed or not, into `$copy`.
pub(super) const COPY_CHECKOUT: &str = r#"
    mkdir -p "$copy"
    git ls-files -z --cached --others --exclude-standard |
        tar -c --null -T - --ignore-failed-read 2>/dev/null | tar -x --no-same-owner -C "$copy""#;

/// Runs in the test's directory. Afterwards nothing that a setup writes reaches the real host.
const COVER_THE_HOST: &str = r#"
    # These two may be mounts or links into /run, which the overlays would hide.
    cp -L /etc/resolv.conf /etc/hosts .
    for top in etc usr var; do
        mkdir -p upper/$top work/$top
        mount -t overlay -o lowerdir=/$top,upperdir=upper/$top,workdir=work/$top overlay /$top
    done
    cp --remove-destination resolv.conf hosts /etc
    mount -t tmpfs -o mode=755 tmpfs /run
    mkdir -m 1777 /run/lock tmp
    mkdir -m 700 root
    for top in home root tmp; do
        mount --no-canonicalize --bind $top /$top
    done

    useradd --uid 54321 --user-group --no-create-home --no-log-init tester
    git init -q /home/tester/ferry
    git -C /home/tester/ferry add .
    cp -R /home/tester/.cargo /root
    chown -R tester: /home/tester
    chmod -R go= /home/tester"#;

/// Leaves `/dev` and `/sys` as Docker does. There is no `/dev/kvm`.
const CONTAINER_MOUNTS: &str = r#"
    mount -t tmpfs -o mode=755,size=64m tmpfs /dev
    cd /dev
    mknod -m 666 null c 1 3
    mknod -m 666 zero c 1 5
    mknod -m 666 full c 1 7
    mknod -m 666 random c 1 8
    mknod -m 666 urandom c 1 9
    mknod -m 666 tty c 5 0
    mkdir pts shm
    mount -t devpts -o newinstance,ptmxmode=666 devpts pts
    mount -t tmpfs -o size=64m,nosuid,nodev,noexec shm shm
    ln -s pts/ptmx /proc/self/fd .
    ln -s fd/0 stdin
    ln -s fd/1 stdout
    ln -s fd/2 stderr
    mount --bind -o ro /proc/sys /proc/sys
    mount -o remount,bind,ro /sys"#;

/// Who runs a step.
#[derive(Clone, Copy)]
pub(super) enum User {
    Root,
    /// Root, with only Docker's capabilities.
    ContainerRoot,
    /// The ordinary user `tester`, whose home has the checkout and is closed to others.
    Tester,
}

/// Only the thread of a private host has one, so no step can run on the real host.
pub(super) struct Host {
    on_this_thread: PhantomData<*const ()>,
}

/// Runs `act` on a new thread, whose mounts are a private copy of this thread's.
fn with_private_mounts(act: impl FnOnce(&Host) + Send) {
    let work = || {
        // SAFETY: The flags lack FILES, so this thread still shares every file descriptor.
        #[expect(unsafe_code)]
        unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.expect("cannot make a mount namespace");
        let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
        mount_change("/", private).expect("cannot make the mounts private");
        act(&Host {
            on_this_thread: PhantomData,
        });
    };
    if let Err(panic) = thread::scope(|scope| scope.spawn(work).join()) {
        panic::resume_unwind(panic);
    }
}

/// Runs `test` on a private host with a fresh checkout, `/home/tester/ferry`, and empty caches.
pub(super) fn on_a_private_host(test: impl FnOnce(&Host) + Send) {
    // A whole setup may not fit into the real /tmp.
    let dir = TempDir::with_prefix_in("host-", "build").expect("cannot make a directory");
    let copy = format!(
        r#"copy=$dir/home/tester/ferry
        {COPY_CHECKOUT}
        chmod 755 "$dir/home"
        # Cargo must find its registry as it does on the real host. The tests have their own [build].
        mkdir "$dir/home/tester/.cargo"
        config=${{CARGO_HOME:-$HOME/.cargo}}/config.toml
        [ ! -e "$config" ] || sed '/^\[build\]/,/^$/d' "$config" >"$dir/home/tester/.cargo/config.toml""#
    );
    shell(dir.path(), &copy);
    with_private_mounts(|host| {
        outcome(host.command(User::Root, COVER_THE_HOST).current_dir(&dir)).expect_status(0);
        test(host);
    });
}

/// Fails each of `calls` with `EPERM`, and `clone` and `unshare` if they have one of `flags`.
fn refuse(calls: &[&str], flags: UnshareFlags) -> Result<(), libseccomp::error::SeccompError> {
    let fail_with = |error: Errno| ScmpAction::Errno(error.raw_os_error());
    let mut filter = ScmpFilterContext::new(ScmpAction::Allow)?;
    // Set-id programs such as sudo must still work.
    filter.set_ctl_nnp(false)?;
    for call in calls {
        filter.add_rule(fail_with(Errno::PERM), ScmpSyscall::from_name(call)?)?;
    }
    for flag in flags {
        let flag = u64::from(flag.bits());
        let has_flag = [ScmpArgCompare::new(
            0,
            ScmpCompareOp::MaskedEqual(flag),
            flag,
        )];
        for call in ["clone", "unshare"] {
            let call = ScmpSyscall::from_name(call)?;
            filter.add_rule_conditional(fail_with(Errno::PERM), call, &has_flag)?;
        }
    }
    // A filter cannot read the flags of clone3. libc then falls back to clone.
    filter.add_rule(fail_with(Errno::NOSYS), ScmpSyscall::from_name("clone3")?)?;
    filter.load()
}

impl Host {
    fn command(&self, user: User, script: &str) -> Command {
        let mut command = Command::new("timeout");
        command.arg(TIMEOUT).env_clear().stdin(Stdio::null());
        command.envs(
            NETWORK_VARIABLES
                .iter()
                .filter_map(|name| Some((name, env::var_os(name)?))),
        );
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
        let script = format!("trap 'echo \"this failed: $BASH_COMMAND\" >&2' ERR\n{script}");
        command.args(["bash", "-euc", &script]);
        command
    }

    /// Runs a shell script in the checkout. It must succeed.
    #[track_caller]
    pub(super) fn run(&self, user: User, script: &str) -> Outcome {
        outcome(self.command(user, script).current_dir("/home/tester/ferry")).expect_status(0)
    }

    /// From now on nobody can make a user namespace. Root can still make the other kinds.
    pub(super) fn refuse_user_namespaces(&self) {
        refuse(&[], UnshareFlags::NEWUSER).expect("cannot load the seccomp filter");
    }

    /// Runs `act` with the mounts and the seccomp filter of a default Docker container.
    pub(super) fn in_a_container(&self, act: impl FnOnce(&Self) + Send) {
        with_private_mounts(|container| {
            container.run(User::Root, CONTAINER_MOUNTS);
            let namespaces = UnshareFlags::NEWCGROUP
                | UnshareFlags::NEWIPC
                | UnshareFlags::NEWNET
                | UnshareFlags::NEWNS
                | UnshareFlags::NEWPID
                | UnshareFlags::NEWUSER
                | UnshareFlags::NEWUTS;
            refuse(&DOCKER_REFUSES, namespaces).expect("cannot load the seccomp filter");
            act(container);
        });
    }
}
