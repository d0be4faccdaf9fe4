// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Confines QEMU and virtiofsd to the files that their guest needs, in case the guest takes one of
//! the two programs over.
//!
//! Nothing here needs privileges or namespaces. Between fork and exec, the child drops its
//! [`capabilities`], enforces a Landlock ruleset ([`paths`]), and loads a seccomp filter for what
//! Landlock does not cover ([`syscalls`]).

pub(crate) mod capabilities;
mod filter;
mod paths;
mod syscalls;
#[cfg(test)]
pub(crate) mod tests;

pub(crate) use filter::{Filter, argument_has_bits, argument_masked_eq};
pub(crate) use paths::{RENAME_ABI, SOCKET_ABI, TRUNCATE_ABI, landlock_abi};

use anyhow::{Context, Result};
use rustix::{
    io::{Errno, FdFlags, fcntl_dupfd_cloexec, fcntl_setfd},
    process::{Pid, Signal, getpid, getppid, set_parent_process_death_signal},
    thread::{CapabilitySet, set_no_new_privs},
};
use std::{
    ffi::OsString,
    fs::File,
    io,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::process::CommandExt,
    },
    path::{Path, PathBuf},
    process::Command,
};

/// The lowest file descriptor that is not a standard stream.
const FIRST_OTHER_FD: i32 = 3;

/// What a confined program may do. The default allows no path, and passes on only the standard
/// streams.
#[derive(Default)]
pub(crate) struct Confinement {
    /// The files and directory trees that the program may read and execute.
    pub(crate) readable: Vec<PathBuf>,
    /// The files and directory trees that the program may also change.
    pub(crate) writable: Vec<PathBuf>,
    pub(crate) role: Role,
    /// The capabilities that the program keeps, as far as this process has them.
    ///
    /// With `None` the program keeps none, unless a path in `readable` is private to another user.
    /// In that case it keeps the capability to read any file.
    pub(crate) capabilities: Option<CapabilitySet>,
    /// The amount to add to the program's nice value.
    pub(crate) niceness: i32,
    /// The only file descriptors that the program gets besides its standard streams.
    inherited: Vec<OwnedFd>,
}

/// Selects the system calls that a program may make besides opening files.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Role {
    /// The program needs nothing more. QEMU has this role.
    #[default]
    Plain,
    /// The program may call `openat2`, with which virtiofsd keeps a lookup inside its directory.
    ReadOnlyFileServer,
    /// The program may set modes and times, and move files between directories, as the virtiofsd of
    /// a writable directory must.
    FileServer,
}

impl Confinement {
    /// Passes an open file to the program, and returns the path by which the program can open it.
    pub(crate) fn inherit(&mut self, file: impl AsFd) -> io::Result<String> {
        let copy = fcntl_dupfd_cloexec(file, FIRST_OTHER_FD)?;
        let path = format!("/proc/self/fd/{}", copy.as_raw_fd());
        self.inherited.push(copy);
        Ok(path)
    }

    /// Opens `path`, allows the program to read it, and passes it on as [`Self::inherit`] does.
    pub(crate) fn inherit_readable(&mut self, path: &Path) -> Result<String> {
        let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
        self.readable.push(path.into());
        Ok(self.inherit(file)?)
    }

    /// Makes `command` start confined, with only the environment variables that were set on it.
    ///
    /// The kernel kills the program when the *thread* that spawns it exits.
    #[expect(unsafe_code)]
    pub(crate) fn apply(self, command: &mut Command) -> Result<()> {
        clear_inherited_environment(command);
        let abi = paths::usable_abi(landlock_abi(), self.role);
        let ruleset = paths::ruleset(abi, &self.readable, &self.writable)?;
        let kept_capabilities = self.kept_capabilities();
        let parent = getpid();
        let confine = move || {
            // Failing to change the nice value only costs speed.
            let _ = rustix::process::nice(self.niceness);
            self.pass_only_inherited_fds()?;
            set_no_new_privs(true)?;
            capabilities::keep_only(kept_capabilities)?;
            die_with_parent(parent)?;
            if let Some(ruleset) = &ruleset {
                paths::enforce(ruleset)?;
            }
            syscalls::enforce(self.role, abi)
        };
        // SAFETY: Between fork and exec the closure makes system calls and allocates. It takes no
        // lock but malloc's, which glibc's fork leaves usable in the child.
        unsafe { command.pre_exec(confine) };
        Ok(())
    }

    /// Returns the capabilities to keep: those of [`Self::capabilities`], or else the fewest with
    /// which the program can read its files.
    fn kept_capabilities(&self) -> CapabilitySet {
        match self.capabilities {
            Some(requested) => requested,
            None if capabilities::can_read_without_any(&self.readable) => CapabilitySet::empty(),
            None => capabilities::to_read_any_file(),
        }
    }

    /// Marks every descriptor close-on-exec, except for the standard streams and `inherited`.
    /// Ferry's own descriptors are marked already, but the program that started Ferry may have left
    /// others open.
    #[expect(unsafe_code)]
    fn pass_only_inherited_fds(&self) -> io::Result<()> {
        let flags = libc::CLOSE_RANGE_CLOEXEC;
        // A container may refuse this call. The program then keeps what Ferry's caller passed on.
        // SAFETY: The call takes no pointer, and with this flag it closes nothing before exec.
        unsafe { libc::syscall(libc::SYS_close_range, FIRST_OTHER_FD, u32::MAX, flags) };
        for fd in &self.inherited {
            fcntl_setfd(fd, FdFlags::empty())?;
        }
        Ok(())
    }
}

/// Leaves `command` only the variables that were set on it. The user's environment may hold
/// secrets, and settings that are meant for the host's libraries.
fn clear_inherited_environment(command: &mut Command) {
    let explicit: Vec<(OsString, OsString)> = command
        .get_envs()
        .filter_map(|(name, value)| Some((name.into(), value?.into())))
        .collect();
    command.env_clear().envs(explicit);
}

/// Asks for `SIGKILL` when the parent exits, and fails if `parent` has exited already.
fn die_with_parent(parent: Pid) -> io::Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    if getppid() != Some(parent) {
        return Err(Errno::SRCH.into());
    }
    Ok(())
}
