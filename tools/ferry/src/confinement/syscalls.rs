// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! seccomp: refuses what Landlock does not restrict, or restricts only on a recent kernel.

use super::Role;
use libc::*;
use libseccomp::{
    ScmpAction, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, error::SeccompError,
};
use rustix::{
    fs::{MemfdFlags, memfd_create},
    process::getpid,
    thread::set_no_new_privs,
};
use std::{
    fs::File,
    io::{self, Read, Seek},
    os::fd::{FromRawFd, OwnedFd},
};

/// These are newer than the `libc` crate.
const SYS_SETXATTRAT: c_long = 463;
const SYS_REMOVEXATTRAT: c_long = 466;
const SYS_FILE_SETATTR: c_long = 469;
const FS_IOC_FSSETXATTR: u64 = 0x401c_5820;
const FIOSETOWN: u64 = 0x8901;
const SIOCSPGRP: u64 = 0x8902;
const F_SETOWN_EX: c_int = 15;

/// Only a file server may make these calls.
const MODES_AND_TIMES: &[c_long] = &[SYS_fchmod, SYS_fchmodat, SYS_utimensat];
/// The other ways to change a file without opening it for writing.
const FILE_ATTRIBUTES: &[c_long] = &[
    SYS_chmod,
    SYS_fchmodat2,
    SYS_chown,
    SYS_fchown,
    SYS_lchown,
    SYS_utime,
    SYS_utimes,
    SYS_futimesat,
    SYS_truncate,
    SYS_setxattr,
    SYS_lsetxattr,
    SYS_fsetxattr,
    SYS_SETXATTRAT,
    SYS_removexattr,
    SYS_lremovexattr,
    SYS_fremovexattr,
    SYS_REMOVEXATTRAT,
    SYS_FILE_SETATTR,
];
const OTHER_PROCESSES: &[c_long] = &[
    SYS_ptrace,
    SYS_process_vm_readv,
    SYS_process_vm_writev,
    SYS_process_madvise,
    SYS_pidfd_getfd,
    SYS_pidfd_send_signal,
    SYS_tkill,
    SYS_setpriority,
    SYS_perf_event_open,
];
/// These name a process in their first argument, which has to be the caller.
const SIGNALS: &[c_long] = &[
    SYS_kill,
    SYS_tgkill,
    SYS_rt_sigqueueinfo,
    SYS_rt_tgsigqueueinfo,
];
/// What all processes of a user share, outside the file system.
const SHARED_OBJECTS: &[c_long] = &[
    SYS_shmget,
    SYS_shmat,
    SYS_shmctl,
    SYS_msgget,
    SYS_msgsnd,
    SYS_msgrcv,
    SYS_msgctl,
    SYS_semget,
    SYS_semop,
    SYS_semtimedop,
    SYS_semctl,
    SYS_mq_open,
    SYS_mq_unlink,
    SYS_add_key,
    SYS_request_key,
    SYS_keyctl,
];
/// The ways to another view of the system.
const ESCAPES: &[c_long] = &[SYS_unshare, SYS_setns, SYS_open_by_handle_at, SYS_bpf];
/// These type on a terminal, change a file's flags, or have signals sent to another process.
const IOCTLS: [u64; 6] = [
    TIOCSTI,
    TIOCLINUX,
    FS_IOC_SETFLAGS,
    FS_IOC_FSSETXATTR,
    FIOSETOWN,
    SIOCSPGRP,
];

/// A filter that allows every system call for which it has no rule.
pub(crate) struct Filter(ScmpFilterContext);

/// Only an errno gets from a child to its parent.
fn to_errno(error: SeccompError) -> io::Error {
    io::Error::from_raw_os_error(error.sysrawrc().map_or(EINVAL, c_int::abs))
}

impl Filter {
    pub(crate) fn new() -> io::Result<Self> {
        let mut context = ScmpFilterContext::new(ScmpAction::Allow).map_err(to_errno)?;
        context.set_api_sysrawrc(true).map_err(to_errno)?;
        Ok(Self(context))
    }

    /// Has `action` taken on each of `calls` whose arguments meet all of `conditions`.
    pub(crate) fn add(
        &mut self,
        action: ScmpAction,
        calls: &[c_long],
        conditions: &[ScmpArgCompare],
    ) -> io::Result<()> {
        for &call in calls {
            self.0
                .add_rule_conditional(action, call as i32, conditions)
                .map_err(to_errno)?;
        }
        Ok(())
    }

    pub(crate) fn refuse(
        &mut self,
        calls: &[c_long],
        conditions: &[ScmpArgCompare],
    ) -> io::Result<()> {
        self.add(ScmpAction::Errno(EPERM), calls, conditions)
    }

    /// For the calling thread, and the programs that it starts.
    pub(crate) fn load(&self) -> io::Result<()> {
        self.0.load().map_err(to_errno)
    }

    /// The same, and returns where the calls arrive whose action is to notify. libseccomp itself
    /// would give all the filters of a process the listener of the first.
    #[expect(unsafe_code)]
    pub(crate) fn load_with_listener(&self) -> io::Result<OwnedFd> {
        let mut file = File::from(memfd_create("filter", MemfdFlags::CLOEXEC)?);
        self.0.export_bpf(&file).map_err(to_errno)?;
        let mut bytes = Vec::new();
        file.rewind()?;
        file.read_to_end(&mut bytes)?;
        let len =
            u16::try_from(bytes.len() / size_of::<sock_filter>()).map_err(io::Error::other)?;
        let program = sock_fprog {
            len,
            filter: bytes.as_mut_ptr().cast(),
        };
        set_no_new_privs(true)?;
        let flags = SECCOMP_FILTER_FLAG_NEW_LISTENER;
        // SAFETY: `program` points to `len` instructions, which the kernel only copies.
        let listener = unsafe { syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &program) };
        if listener < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: The call has just opened the descriptor, which has no other owner.
        Ok(unsafe { OwnedFd::from_raw_fd(listener as c_int) })
    }
}

/// Holds if the bits of an argument under `mask` are `value`.
pub(crate) fn has_bits(index: u32, mask: u32, value: u32) -> ScmpArgCompare {
    ScmpArgCompare::new(index, ScmpCompareOp::MaskedEqual(mask.into()), value.into())
}

/// The kernel ignores the upper half of an `int`'s register, so the filter has to as well.
fn is(index: u32, value: u32) -> ScmpArgCompare {
    has_bits(index, u32::MAX, value)
}

fn is_not(index: u32, value: c_int) -> ScmpArgCompare {
    ScmpArgCompare::new(index, ScmpCompareOp::NotEqual, value as u64)
}

fn protect_files(filter: &mut Filter, role: Role, landlock_truncates: bool) -> io::Result<()> {
    filter.refuse(FILE_ATTRIBUTES, &[])?;
    if role == Role::FileServer {
        // No file changes its owner, but programs such as tar must not fail over that.
        filter.add(ScmpAction::Errno(0), &[SYS_fchownat], &[])?;
    } else {
        filter.refuse(&[SYS_fchownat], &[])?;
        filter.refuse(MODES_AND_TIMES, &[])?;
    }
    if role != Role::ReadOnlyFileServer {
        // Its flags and its mode lie in memory that a filter cannot read. Programs then use openat.
        filter.add(ScmpAction::Errno(ENOSYS), &[SYS_openat2], &[])?;
    }
    for (call, index) in [
        (SYS_open, 2),
        (SYS_creat, 1),
        (SYS_openat, 3),
        (SYS_mknod, 1),
        (SYS_mknodat, 2),
    ] {
        for bit in [S_ISUID, S_ISGID] {
            filter.refuse(&[call], &[has_bits(index, bit, bit)])?;
        }
    }
    for (call, index) in [(SYS_mknod, 1), (SYS_mknodat, 2)] {
        for kind in [S_IFCHR, S_IFBLK] {
            filter.refuse(&[call], &[has_bits(index, S_IFMT, kind)])?;
        }
    }
    if !landlock_truncates {
        // Linux truncates even a file that is not opened for writing.
        for (call, index) in [(SYS_open, 1), (SYS_openat, 2)] {
            for access in [O_RDONLY, O_ACCMODE] {
                let flags = has_bits(
                    index,
                    (O_ACCMODE | O_TRUNC) as u32,
                    (access | O_TRUNC) as u32,
                );
                filter.refuse(&[call], &[flags])?;
            }
        }
    }
    Ok(())
}

fn protect_processes(filter: &mut Filter) -> io::Result<()> {
    filter.refuse(OTHER_PROCESSES, &[])?;
    filter.refuse(SHARED_OBJECTS, &[])?;
    filter.refuse(SIGNALS, &[is_not(0, getpid().as_raw_nonzero().get())])?;
    filter.refuse(&[SYS_prlimit64], &[is_not(0, 0)])?;
    for command in [F_SETOWN, F_SETOWN_EX] {
        filter.refuse(&[SYS_fcntl], &[is(1, command as u32)])?;
    }
    filter.refuse(&[SYS_prctl], &[is(0, PR_SET_PDEATHSIG as u32)])
}

/// For the calling process, which must have no other thread. `landlock_truncates` says whether
/// Landlock restricts truncation.
pub(super) fn enforce(role: Role, landlock_truncates: bool) -> io::Result<()> {
    let mut filter = Filter::new()?;
    protect_files(&mut filter, role, landlock_truncates)?;
    protect_processes(&mut filter)?;
    filter.refuse(ESCAPES, &[])?;
    for request in IOCTLS {
        filter.refuse(&[SYS_ioctl], &[is(1, request as u32)])?;
    }
    filter.refuse(&[SYS_socket, SYS_socketpair], &[is_not(0, AF_UNIX)])?;
    // What is done through a ring passes no filter.
    filter.add(ScmpAction::Errno(ENOSYS), &[SYS_io_uring_setup], &[])?;
    filter.load()
}
