// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Checks the system calls that virtiofsd makes for a guest, where Landlock cannot.
//!
//! virtiofsd passes on whatever name a guest's kernel sends, and relies on a chroot to stop `..`.
//! Landlock alone would let the guest look at a file outside the share, and change its mode or its
//! times. So a seccomp listener receives each call that takes a name from the guest, and allows the
//! call only if the name is a single path component other than `..`. On a host that allows no
//! listener, or no access to a child's memory, names go unchecked, and `ferry doctor` says so.
//!
//! virtiofsd also passes on any mode. The set-id bits are harmless on a directory, where `cp -a`
//! must be able to copy them, so the listener allows them there and nowhere else.
//!
//! A read-only virtiofsd changes nothing, and looks names up with `openat2`, which cannot leave the
//! share. It needs the listener only on a host that refuses `openat2`.
//!
//! A *share* is a directory of the host that `--share` mounts in the guests.

use super::{Access, identity::Identity};
use crate::confinement::{Filter, argument_has_bits, argument_masked_eq};
use libc::{
    EPERM, O_ACCMODE, O_NOFOLLOW, O_RDWR, O_WRONLY, PATH_MAX, S_ISGID, S_ISUID, SYS_fchmod,
    SYS_fchmodat, SYS_linkat, SYS_mkdirat, SYS_mknodat, SYS_openat, SYS_renameat, SYS_renameat2,
    SYS_symlinkat, SYS_unlinkat, c_long,
};
use libseccomp::{
    ScmpAction, ScmpArgCompare, ScmpFd, ScmpNotifReq, ScmpNotifResp, ScmpNotifRespFlags,
};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use std::{
    env,
    ffi::{CStr, OsStr},
    fs::File,
    io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::{ffi::OsStrExt, fs::FileExt},
    },
    path::PathBuf,
    process::{Child, Command, Stdio},
    sync::mpsc,
    thread,
};

/// The system calls with which virtiofsd changes a directory.
const DIRECTORY_SYSCALLS: &[c_long] = &[
    SYS_mkdirat,
    SYS_mknodat,
    SYS_unlinkat,
    SYS_symlinkat,
    SYS_linkat,
    SYS_renameat,
    SYS_renameat2,
];

/// The position of the flags among the arguments of `openat`.
const OPENAT_FLAGS_INDEX: u32 = 2;

/// Returns the positions, counted from 0, of the arguments that are names from the guest, for
/// `openat` or one of [`DIRECTORY_SYSCALLS`].
#[expect(non_upper_case_globals)]
fn name_indices(syscall: c_long) -> &'static [usize] {
    match syscall {
        // A symbolic link's target may be anything, since virtiofsd never follows it.
        SYS_symlinkat => &[2],
        // The source is an inode that virtiofsd has open, and not a name from the guest.
        SYS_linkat => &[3],
        SYS_renameat | SYS_renameat2 => &[1, 3],
        _ => &[1],
    }
}

/// Returns the condition that `openat` gets a directory's descriptor, as it does for a name from
/// the guest. The dynamic loader passes `AT_FDCWD`, which is negative.
fn has_directory_fd() -> ScmpArgCompare {
    const SIGN_BIT: u32 = 1 << 31;
    // The sign bit of argument 0, the descriptor, is clear.
    argument_masked_eq(0, SIGN_BIT, 0)
}

/// Adds rules to take `action` on each change of mode that would set a set-id bit.
fn add_set_id_rules(filter: &mut Filter, action: ScmpAction) -> io::Result<()> {
    // `mode_index` is the position of the mode among the call's arguments.
    for (syscall, mode_index) in [(SYS_fchmod, 1), (SYS_fchmodat, 2)] {
        for bit in [S_ISUID, S_ISGID] {
            filter.add(action, &[syscall], &[argument_has_bits(mode_index, bit)])?;
        }
    }
    Ok(())
}

/// Loads the filter that sends the calls to be checked to a listener, and returns the listener.
fn load_notifying_filter() -> io::Result<OwnedFd> {
    let mut filter = Filter::new()?;
    add_set_id_rules(&mut filter, ScmpAction::Notify)?;
    filter.add(ScmpAction::Notify, DIRECTORY_SYSCALLS, &[])?;
    // virtiofsd opens a guest's name with O_NOFOLLOW, and the links in its own /proc/self/fd
    // without that flag.
    let has_nofollow = argument_has_bits(OPENAT_FLAGS_INDEX, O_NOFOLLOW as u32);
    let conditions = [has_directory_fd(), has_nofollow];
    filter.add(ScmpAction::Notify, &[SYS_openat], &conditions)?;
    filter.load_with_listener()
}

/// Adds rules that deny every change to a directory, and every `openat` for writing that starts
/// from a directory's descriptor, as the opens for a guest do.
fn add_read_only_rules(filter: &mut Filter) -> io::Result<()> {
    filter.deny(DIRECTORY_SYSCALLS, &[])?;
    for access_mode in [O_WRONLY, O_RDWR] {
        let writes = argument_masked_eq(OPENAT_FLAGS_INDEX, O_ACCMODE as u32, access_mode as u32);
        filter.deny(&[SYS_openat], &[has_directory_fd(), writes])?;
    }
    Ok(())
}

fn host_has_openat2() -> bool {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    openat2(CWD, "/", flags, Mode::empty(), ResolveFlags::empty()).is_ok()
}

/// Loads the filters into the calling thread, from which virtiofsd inherits them. Returns the
/// listener, if there are calls to check.
fn load_filters(access: Access, identity: &Identity) -> io::Result<Option<OwnedFd>> {
    let is_writable = access == Access::Writable;
    let listener = if is_writable || !host_has_openat2() {
        // Loading fails under a container runtime that has a seccomp listener of its own, since a
        // thread can have only one listener. virtiofsd then runs without one, and cannot set a
        // set-id bit even on a directory.
        load_notifying_filter().ok()
    } else {
        None
    };

    let mut filter = Filter::new()?;
    identity.add_rules(&mut filter)?;
    if !is_writable {
        add_read_only_rules(&mut filter)?;
    } else if listener.is_none() {
        add_set_id_rules(&mut filter, ScmpAction::Errno(EPERM))?;
    }
    filter.load()?;
    Ok(listener)
}

/// Opens a child's memory. This fails on a host that forbids it, as Yama can.
fn open_memory(child: &Child) -> io::Result<File> {
    File::open(format!("/proc/{}/mem", child.id()))
}

/// Reads the C string at `address` in a process's memory.
fn read_string(memory: &File, address: u64) -> Option<Vec<u8>> {
    let mut buffer = [0; PATH_MAX as usize];
    let length = memory.read_at(&mut buffer, address).ok()?;
    let string = CStr::from_bytes_until_nul(&buffer[..length]).ok()?;
    Some(string.to_bytes().into())
}

fn stays_in_directory(name: &[u8]) -> bool {
    name != b".." && !name.contains(&b'/')
}

/// Decides on one of virtiofsd's calls. `memory` is virtiofsd's `/proc/PID/mem`, without which no
/// name can be checked.
///
/// virtiofsd handles one request at a time, and works on its own copy of the request. So neither a
/// name nor a descriptor can change between this check and the call.
fn is_allowed(request: &ScmpNotifReq, memory: Option<&File>) -> bool {
    let syscall = c_long::from(i32::from(request.data.syscall));
    let arguments = request.data.args;
    let fd = arguments[0] as i32;
    let fd_path = || PathBuf::from(format!("/proc/{}/fd/{fd}", request.pid));

    if syscall == SYS_fchmod {
        return fd_path().is_dir();
    }
    if syscall == SYS_fchmodat {
        // virtiofsd passes its own /proc/self/fd as the directory, and a descriptor as the name.
        let name = memory.and_then(|memory| read_string(memory, arguments[1]));
        return name.is_some_and(|name| fd_path().join(OsStr::from_bytes(&name)).is_dir());
    }
    let Some(memory) = memory else {
        // Denying every name would make the share useless. `ferry doctor` warns of this case.
        return true;
    };
    name_indices(syscall).iter().all(|&index| {
        let name = read_string(memory, arguments[index]);
        name.is_some_and(|name| stays_in_directory(&name))
    })
}

/// Answers each call that reaches `listener`.
fn check_calls(listener: ScmpFd, memory: Option<&File>) -> ! {
    let no_flags = ScmpNotifRespFlags::empty();
    loop {
        // Receiving and responding fail only if a signal has interrupted the call meanwhile.
        let Ok(request) = ScmpNotifReq::receive(listener) else {
            continue;
        };
        let response = if is_allowed(&request, memory) {
            ScmpNotifResp::new_continue(request.id, no_flags)
        } else {
            ScmpNotifResp::new_error(request.id, -EPERM, no_flags)
        };
        let _ = response.respond(listener);
    }
}

/// Gives the calling thread virtiofsd's user and filters, and starts virtiofsd from it. Returns the
/// child and the listener.
///
/// This function consumes the command, since the command holds virtiofsd's socket, which must close
/// when virtiofsd exits.
fn spawn_from_this_thread(
    mut virtiofsd: Command,
    access: Access,
    identity: &Identity,
) -> io::Result<(Child, Option<OwnedFd>)> {
    identity.assume()?;
    let listener = load_filters(access, identity)?;
    let child = virtiofsd.spawn()?;
    Ok((child, listener))
}

/// Starts `virtiofsd` from a new thread, which then checks its calls. The thread never exits, since
/// that would kill virtiofsd.
pub(super) fn spawn(virtiofsd: Command, access: Access, identity: Identity) -> io::Result<Child> {
    let (sender, result) = mpsc::channel();
    thread::spawn(
        move || match spawn_from_this_thread(virtiofsd, access, &identity) {
            Ok((child, Some(listener))) => {
                let memory = open_memory(&child).ok();
                let _ = sender.send(Ok(child));
                check_calls(listener.as_raw_fd(), memory.as_ref());
            }
            Ok((child, None)) => {
                let _ = sender.send(Ok(child));
                loop {
                    thread::park();
                }
            }
            Err(error) => {
                let _ = sender.send(Err(error));
            }
        },
    );
    result.recv().map_err(io::Error::other)?
}

/// Returns whether this host allows both a seccomp listener and access to a child's memory.
pub(crate) fn can_check_names() -> bool {
    let probe = || {
        let _listener = load_notifying_filter()?;
        // `ferry idle` runs until its standard input is closed, and `wait` closes that input.
        let mut child = Command::new(env::current_exe()?)
            .arg("idle")
            .stdin(Stdio::piped())
            .spawn()?;
        let memory = open_memory(&child);
        child.wait()?;
        memory
    };
    // A filter cannot be removed, so a short-lived thread loads it.
    matches!(thread::spawn(probe).join(), Ok(Ok(_)))
}
