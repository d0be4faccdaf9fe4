// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The seccomp rules of a confined program, QEMU or virtiofsd. They deny what Landlock does not
//! restrict, or restricts only on a recent kernel.
//!
//! `filter.deny(syscalls, conditions)` makes the calls fail with `EPERM` if their arguments meet
//! all the conditions; `hide` makes a call fail with `ENOSYS`, and `ignore` makes it succeed
//! without effect. In the conditions `argument_eq`, `argument_ne`, `argument_has_bits` and
//! `argument_masked_eq`, the first parameter is the position of the system call's argument, counted
//! from 0.

use super::{
    Role,
    filter::{Filter, argument_eq, argument_has_bits, argument_masked_eq, argument_ne},
    paths::TRUNCATE_ABI,
};
use landlock::ABI;
use libc::*;
use rustix::process::getpid;
use std::io;

// The `libc` crate lacks these numbers, which are those of Linux on x86-64.
const SYS_SETXATTRAT: c_long = 463;
const SYS_REMOVEXATTRAT: c_long = 466;
const SYS_FILE_SETATTR: c_long = 469;
const FS_IOC_FSSETXATTR: u64 = 0x401c_5820;
const FIOSETOWN: u64 = 0x8901;
const SIOCSPGRP: u64 = 0x8902;
const F_SETOWN_EX: c_int = 15;

/// The calls with which virtiofsd sets modes and times. Only [`Role::FileServer`] may make them.
const MODES_AND_TIMES: &[c_long] = &[SYS_fchmod, SYS_fchmodat, SYS_utimensat];
/// The other calls that change a file without opening it for writing, except for `fchownat`, whose
/// rule depends on the role.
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
/// The calls that inspect or control another process.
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
/// The calls that send a signal to the process in their first argument.
const SIGNALS: &[c_long] = &[
    SYS_kill,
    SYS_tgkill,
    SYS_rt_sigqueueinfo,
    SYS_rt_tgsigqueueinfo,
];
/// System V IPC, message queues and keyrings, which a user's processes share outside the file
/// system.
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
/// The calls that could get around the confinement: namespaces, file handles and BPF.
const ESCAPES: &[c_long] = &[SYS_unshare, SYS_setns, SYS_open_by_handle_at, SYS_bpf];
/// The ioctls that type on a terminal, change a file's flags, or direct signals to another process.
const IOCTLS: [u64; 6] = [
    TIOCSTI,
    TIOCLINUX,
    FS_IOC_SETFLAGS,
    FS_IOC_FSSETXATTR,
    FIOSETOWN,
    SIOCSPGRP,
];

/// Denies changes to a file's owner and extended attributes, and also to its mode and times unless
/// `role` is `FileServer`.
fn deny_attribute_changes(filter: &mut Filter, role: Role) -> io::Result<()> {
    filter.deny(FILE_ATTRIBUTES, &[])?;
    if role == Role::FileServer {
        // A guest may not change a file's owner, but programs such as tar must not fail when they
        // try.
        filter.ignore(SYS_fchownat)
    } else {
        filter.deny(&[SYS_fchownat], &[])?;
        filter.deny(MODES_AND_TIMES, &[])
    }
}

/// Denies the creation of set-id files and of device nodes.
fn deny_privileged_files(filter: &mut Filter) -> io::Result<()> {
    for (syscall, mode_index) in [
        (SYS_open, 2),
        (SYS_creat, 1),
        (SYS_openat, 3),
        (SYS_mknod, 1),
        (SYS_mknodat, 2),
    ] {
        for bit in [S_ISUID, S_ISGID] {
            filter.deny(&[syscall], &[argument_has_bits(mode_index, bit)])?;
        }
    }
    for (syscall, mode_index) in [(SYS_mknod, 1), (SYS_mknodat, 2)] {
        for file_type in [S_IFCHR, S_IFBLK] {
            let is_device = argument_masked_eq(mode_index, S_IFMT, file_type);
            filter.deny(&[syscall], &[is_device])?;
        }
    }
    Ok(())
}

/// Denies `O_TRUNC` on an open that does not ask to write. Linux would truncate the file all the
/// same.
fn deny_read_only_truncation(filter: &mut Filter) -> io::Result<()> {
    let mask = (O_ACCMODE | O_TRUNC) as u32;
    for (syscall, flags_index) in [(SYS_open, 1), (SYS_openat, 2)] {
        // As an access mode, `O_ACCMODE` opens a file for neither reading nor writing.
        for access_mode in [O_RDONLY, O_ACCMODE] {
            let flags = (access_mode | O_TRUNC) as u32;
            filter.deny(&[syscall], &[argument_masked_eq(flags_index, mask, flags)])?;
        }
    }
    Ok(())
}

/// Denies the calls that signal, trace or share objects with other processes, and keeps the program
/// from outliving its parent.
fn deny_other_processes(filter: &mut Filter) -> io::Result<()> {
    filter.deny(OTHER_PROCESSES, &[])?;
    filter.deny(SHARED_OBJECTS, &[])?;
    let own_pid = getpid().as_raw_nonzero().get();
    filter.deny(SIGNALS, &[argument_ne(0, own_pid)])?;
    // Only the caller's own limits may be changed, which `prlimit` selects with pid 0.
    filter.deny(&[SYS_prlimit64], &[argument_ne(0, 0)])?;
    // These commands would direct a file's SIGIO to another process.
    for command in [F_SETOWN, F_SETOWN_EX] {
        filter.deny(&[SYS_fcntl], &[argument_eq(1, command as u32)])?;
    }
    // The program must not cancel the SIGKILL that it gets when its parent exits.
    filter.deny(&[SYS_prctl], &[argument_eq(0, PR_SET_PDEATHSIG as u32)])
}

/// Loads the filter into the calling process, which must have no other thread. `landlock_abi` is
/// that of the ruleset which the process has enforced.
pub(super) fn enforce(role: Role, landlock_abi: ABI) -> io::Result<()> {
    let mut filter = Filter::new()?;
    deny_attribute_changes(&mut filter, role)?;
    if role != Role::ReadOnlyFileServer {
        // The flags and the mode of `openat2` lie in memory, which a filter cannot read. So the
        // call would get around the rules below on opening files.
        filter.hide(SYS_openat2)?;
    }
    deny_privileged_files(&mut filter)?;
    if landlock_abi < TRUNCATE_ABI {
        deny_read_only_truncation(&mut filter)?;
    }
    deny_other_processes(&mut filter)?;
    filter.deny(ESCAPES, &[])?;
    for request in IOCTLS {
        filter.deny(&[SYS_ioctl], &[argument_eq(1, request as u32)])?;
    }
    filter.deny(&[SYS_socket, SYS_socketpair], &[argument_ne(0, AF_UNIX)])?;
    // Operations that go through io_uring bypass seccomp, so the program gets no ring.
    filter.hide(SYS_io_uring_setup)?;
    filter.load()
}
