// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Checks the system calls that virtiofsd makes for a guest, where Landlock cannot.
//!
//! virtiofsd passes on whatever name a guest's kernel sends, and relies on a chroot to stop `..`.
//! Landlock would still let the guest look at a file outside, and change its mode or its times. So
//! each call that takes a guest's name waits for a thread, which allows only a plain name.
//!
//! virtiofsd also passes on any mode. The set-id bits are harmless on a directory, where `cp -a`
//! must be able to copy them, so the same thread allows them only there.
//!
//! A read-only server needs neither check, since it changes nothing and looks names up with
//! `openat2`, unless the host refuses that call.

use super::identity::Identity;
use crate::confinement::{Filter, has_bits};
use libc::{
    EPERM, O_ACCMODE, O_NOFOLLOW, O_RDWR, O_WRONLY, PATH_MAX, S_ISGID, S_ISUID, SYS_fchmod,
    SYS_fchmodat, SYS_linkat, SYS_mkdirat, SYS_mknodat, SYS_openat, SYS_renameat, SYS_renameat2,
    SYS_symlinkat, SYS_unlinkat, c_long,
};
use libseccomp::{ScmpAction, ScmpFd, ScmpNotifReq, ScmpNotifResp, ScmpNotifRespFlags};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use std::{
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

/// The calls by which virtiofsd changes a directory, each with the indices of the guest's names.
const DIRECTORY_CALLS: [(c_long, &[usize]); 7] = [
    (SYS_mkdirat, &[1]),
    (SYS_mknodat, &[1]),
    (SYS_unlinkat, &[1]),
    (SYS_symlinkat, &[2]),
    (SYS_linkat, &[3]),
    (SYS_renameat, &[1, 3]),
    (SYS_renameat2, &[1, 3]),
];
/// The calls by which it changes a mode, each with the index of that.
const CHMOD_CALLS: [(c_long, u32); 2] = [(SYS_fchmod, 1), (SYS_fchmodat, 2)];

/// Has `action` taken on each change of a mode that has a set-id bit.
fn add_set_id_rules(filter: &mut Filter, action: ScmpAction) -> io::Result<()> {
    for (call, index) in CHMOD_CALLS {
        for bit in [S_ISUID, S_ISGID] {
            filter.add(action, &[call], &[has_bits(index, bit, bit)])?;
        }
    }
    Ok(())
}

fn load_notifying_filter() -> io::Result<OwnedFd> {
    let mut filter = Filter::new()?;
    add_set_id_rules(&mut filter, ScmpAction::Notify)?;
    filter.add(
        ScmpAction::Notify,
        &DIRECTORY_CALLS.map(|(call, _)| call),
        &[],
    )?;
    // A guest's name is opened in a directory, and never followed. The loader's paths come with
    // AT_FDCWD, which is negative, and virtiofsd follows the links in its own /proc/self/fd.
    let in_directory = has_bits(0, 1 << 31, 0);
    let unfollowed = has_bits(2, O_NOFOLLOW as u32, O_NOFOLLOW as u32);
    filter.add(
        ScmpAction::Notify,
        &[SYS_openat],
        &[in_directory, unfollowed],
    )?;
    filter.load_with_listener()
}

fn has_openat2() -> bool {
    openat2(
        CWD,
        "/",
        OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
        ResolveFlags::empty(),
    )
    .is_ok()
}

/// Filters the calling thread, and what it starts. Returns where the calls to check will arrive.
fn load_filters(is_writable: bool, identity: &Identity) -> io::Result<Option<OwnedFd>> {
    let needs_checks = is_writable || !has_openat2();
    // A process can have only one listener, and some container runtimes hold that.
    let listener = if needs_checks {
        load_notifying_filter().ok()
    } else {
        None
    };
    let mut filter = Filter::new()?;
    identity.add_rules(&mut filter)?;
    if !is_writable {
        filter.refuse(&DIRECTORY_CALLS.map(|(call, _)| call), &[])?;
        let in_directory = has_bits(0, 1 << 31, 0);
        for access in [O_WRONLY, O_RDWR] {
            let writes = has_bits(2, O_ACCMODE as u32, access as u32);
            filter.refuse(&[SYS_openat], &[in_directory, writes])?;
        }
    } else if listener.is_none() {
        add_set_id_rules(&mut filter, ScmpAction::Errno(EPERM))?;
    }
    filter.load()?;
    Ok(listener)
}

/// Fails where the host lets no process look into another, not even into its child.
fn open_memory(child: &Child) -> io::Result<File> {
    File::open(format!("/proc/{}/mem", child.id()))
}

/// Whether the string at `address` passes `test`.
fn name_passes(memory: &File, address: u64, test: impl FnOnce(&[u8]) -> bool) -> bool {
    let mut bytes = [0; PATH_MAX as usize];
    let length = memory.read_at(&mut bytes, address).unwrap_or(0);
    CStr::from_bytes_until_nul(&bytes[..length]).is_ok_and(|name| test(name.to_bytes()))
}

fn is_plain(name: &[u8]) -> bool {
    name != b".." && !name.contains(&b'/')
}

/// virtiofsd handles one request at a time, from its own copy. So neither a name nor a descriptor
/// can change after it has been looked at.
fn is_allowed(request: &ScmpNotifReq, memory: Option<&File>) -> bool {
    let arguments = request.data.args;
    let call = c_long::from(i32::from(request.data.syscall));
    let first_file = || PathBuf::from(format!("/proc/{}/fd/{}", request.pid, arguments[0] as i32));
    if call == SYS_fchmod {
        return first_file().is_dir();
    }
    let Some(memory) = memory else {
        return call != SYS_fchmodat;
    };
    if call == SYS_fchmodat {
        // virtiofsd passes its own /proc/self/fd, and a descriptor's number as the name.
        let is_directory = |name: &[u8]| first_file().join(OsStr::from_bytes(name)).is_dir();
        return name_passes(memory, arguments[1], is_directory);
    }
    let known = DIRECTORY_CALLS.iter().find(|(its, _)| *its == call);
    let names = known.map_or(&[1][..], |(_, names)| names);
    names
        .iter()
        .all(|&index| name_passes(memory, arguments[index], is_plain))
}

fn check_calls(listener: ScmpFd, memory: Option<&File>) -> ! {
    let no_flags = ScmpNotifRespFlags::empty();
    loop {
        // This and the response fail only if the caller has been interrupted meanwhile.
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

/// Starts `virtiofsd` from a thread of its own, which has the server's user and filters, and
/// checks the calls. The thread stays for as long as this process does, since its end would kill
/// the server.
pub(super) fn spawn(
    mut virtiofsd: Command,
    is_writable: bool,
    identity: Identity,
) -> io::Result<Child> {
    let (sender, result) = mpsc::channel();
    thread::spawn(move || {
        let started = identity
            .assume()
            .and_then(|()| load_filters(is_writable, &identity))
            .and_then(|listener| Ok((listener, virtiofsd.spawn()?)));
        // The command holds the server's socket, which has to close when the server ends.
        drop(virtiofsd);
        let (listener, child) = match started {
            Ok(started) => started,
            Err(why) => return drop(sender.send(Err(why))),
        };
        let memory = listener.as_ref().and_then(|_| open_memory(&child).ok());
        let _ = sender.send(Ok(child));
        match listener {
            Some(listener) => check_calls(listener.as_raw_fd(), memory.as_ref()),
            None => loop {
                thread::park();
            },
        }
    });
    result.recv().map_err(io::Error::other)?
}

/// Whether this host lets a server's calls be checked.
pub(crate) fn is_possible() -> bool {
    let probe = || {
        let _listener = load_notifying_filter()?;
        // This child waits for the end of its input, so that there is something to look into.
        let mut command = Command::new(std::env::current_exe()?);
        let mut child = command.arg("idle").stdin(Stdio::piped()).spawn()?;
        let memory = open_memory(&child);
        child.wait()?;
        memory
    };
    thread::spawn(probe)
        .join()
        .is_ok_and(|memory| memory.is_ok())
}
