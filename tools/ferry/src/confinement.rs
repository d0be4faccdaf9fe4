// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Confines a program to the files of its run, by means that need no privilege and no namespace.

mod capabilities;
mod paths;
mod syscalls;
#[cfg(test)]
pub(crate) mod tests;

pub(crate) use capabilities::{held, to_read_any};
pub(crate) use paths::{RENAME_ABI, SOCKET_ABI, landlock_abi};
pub(crate) use syscalls::{Filter, has_bits};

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

/// The lowest descriptor that is not a standard stream.
const FIRST_FREE_DESCRIPTOR: i32 = 3;

/// What a program may do. By default that is nothing outside its own memory.
#[derive(Default)]
pub(crate) struct Confinement {
    /// The files and trees that it may read and execute.
    pub(crate) readable: Vec<PathBuf>,
    /// Those that it may also change.
    pub(crate) writable: Vec<PathBuf>,
    pub(crate) role: Role,
    /// The capabilities that root's program keeps, as far as root has them. By default it keeps
    /// none, or one to read with if a readable path is private to another user.
    pub(crate) capabilities: Option<CapabilitySet>,
    /// Is added to its niceness.
    pub(crate) niceness: i32,
    /// The only descriptors that it gets beside its standard streams.
    inherited: Vec<OwnedFd>,
}

/// What a program needs beyond opening files.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Role {
    #[default]
    Plain,
    /// It looks names up with `openat2`, which keeps a lookup below its directory.
    ReadOnlyFileServer,
    /// It sets modes and times, and moves files between directories.
    FileServer,
}

impl Confinement {
    /// Passes an open file on, and returns the path by which the program can open it again.
    pub(crate) fn inherit(&mut self, file: impl AsFd) -> io::Result<String> {
        let copy = fcntl_dupfd_cloexec(file, FIRST_FREE_DESCRIPTOR)?;
        let path = format!("/proc/self/fd/{}", copy.as_raw_fd());
        self.inherited.push(copy);
        Ok(path)
    }

    /// The same for a file that the program may read.
    pub(crate) fn inherit_readable(&mut self, path: &Path) -> Result<String> {
        let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
        self.readable.push(path.into());
        Ok(self.inherit(file)?)
    }

    /// Has `command` start confined, with only the variables that have been set on it. The kernel
    /// kills the program when the thread that has spawned it ends.
    #[expect(unsafe_code)]
    pub(crate) fn apply(mut self, command: &mut Command) -> Result<()> {
        keep_only_own_variables(command);
        let abi = paths::usable_abi(landlock_abi(), self.role == Role::FileServer);
        let ruleset = paths::ruleset(abi, &self.readable, &self.writable)?;
        if !capabilities::are_readable_without(&self.readable) {
            self.capabilities = Some(self.capabilities.unwrap_or(to_read_any()));
        }
        let parent = getpid();
        let confine = move || {
            // A niceness that cannot be had only costs speed.
            let _ = rustix::process::nice(self.niceness);
            self.close_other_descriptors()?;
            set_no_new_privs(true)?;
            capabilities::keep_only(self.capabilities)?;
            die_with(parent)?;
            paths::enforce(ruleset.as_ref())?;
            syscalls::enforce(self.role, abi >= paths::TRUNCATE_ABI)
        };
        // SAFETY: Between fork and exec the closure makes system calls and allocates. It takes no
        // lock but malloc's, which glibc's fork leaves usable in the child.
        unsafe { command.pre_exec(confine) };
        Ok(())
    }

    /// Ferry's own descriptors close at exec anyway, but its caller may have left it others.
    #[expect(unsafe_code)]
    fn close_other_descriptors(&self) -> io::Result<()> {
        let flags = libc::CLOSE_RANGE_CLOEXEC;
        // SAFETY: The call takes no pointer, and with this flag closes nothing before exec. Where
        // a container refuses it, the program only keeps what Ferry's caller has passed on.
        unsafe {
            libc::syscall(
                libc::SYS_close_range,
                FIRST_FREE_DESCRIPTOR,
                u32::MAX,
                flags,
            )
        };
        for file in &self.inherited {
            fcntl_setfd(file, FdFlags::empty())?;
        }
        Ok(())
    }
}

/// The user's environment may hold secrets, and settings for the host's libraries.
fn keep_only_own_variables(command: &mut Command) {
    let own = command
        .get_envs()
        .filter_map(|(name, value)| Some((name.into(), value?.into())));
    let own: Vec<(OsString, OsString)> = own.collect();
    command.env_clear().envs(own);
}

fn die_with(parent: Pid) -> io::Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    // No signal comes for a parent that has ended already.
    if getppid() == Some(parent) {
        Ok(())
    } else {
        Err(Errno::SRCH.into())
    }
}
