// SPDX-License-Identifier: GPL-2.0

//! Keeps virtiofsd from making a set-user-id or set-group-id file on the host.
//!
//! virtiofsd passes on whatever mode a guest asks for, so a seccomp filter refuses those modes.
//! On a directory the set-group-id bit is harmless, and `cp -a` must be able to copy it. A filter
//! cannot tell a directory from a file, so it hands each such `chmod` to a thread that can.

use anyhow::Result;
use libseccomp::{
    ScmpAction, ScmpArgCompare, ScmpCompareOp, ScmpFd, ScmpFilterContext, ScmpNotifReq,
    ScmpNotifResp, ScmpNotifRespFlags, ScmpSyscall,
};
use rustix::{fs::Mode, io::Errno};
use std::{
    ffi::{CStr, OsStr},
    fs::File,
    os::unix::{ffi::OsStrExt, fs::FileExt},
    path::PathBuf,
    thread,
};

/// The system calls that make a file, each with the index of its mode argument.
const CREATING_CALLS: [(&str, u32); 3] = [("open", 2), ("openat", 3), ("mknodat", 2)];
/// The same for those that change a mode. virtiofsd's own filter allows no others of either kind.
const CHMOD_CALLS: [(&str, u32); 2] = [("fchmod", 1), ("fchmodat", 2)];

fn fail_with(error: Errno) -> ScmpAction {
    ScmpAction::Errno(error.raw_os_error())
}

/// Has `action` taken on each of `calls` whose mode has a set-id bit.
fn add_rules(
    filter: &mut ScmpFilterContext,
    calls: &[(&str, u32)],
    action: ScmpAction,
) -> Result<()> {
    for &(name, mode_index) in calls {
        for bit in [Mode::SUID, Mode::SGID] {
            let bit = u64::from(bit.bits());
            let has_bit = ScmpArgCompare::new(mode_index, ScmpCompareOp::MaskedEqual(bit), bit);
            filter.add_rule_conditional(action, ScmpSyscall::from_name(name)?, &[has_bit])?;
        }
    }
    Ok(())
}

fn load_filter(on_chmod: ScmpAction) -> Result<ScmpFilterContext> {
    let mut filter = ScmpFilterContext::new(ScmpAction::Allow)?;
    // The mode of openat2 lies in memory that a filter cannot read. virtiofsd then uses openat.
    filter.add_rule(fail_with(Errno::NOSYS), ScmpSyscall::from_name("openat2")?)?;
    add_rules(&mut filter, &CREATING_CALLS, fail_with(Errno::PERM))?;
    add_rules(&mut filter, &CHMOD_CALLS, on_chmod)?;
    filter.load()?;
    Ok(filter)
}

/// The file whose mode a system call would change, as a path under the caller's `/proc/PID/fd`.
fn target(request: &ScmpNotifReq) -> Result<PathBuf> {
    let [descriptor, name_address, ..] = request.data.args;
    let path = PathBuf::from(format!("/proc/{}/fd/{}", request.pid, descriptor as i32));
    if request.data.syscall == ScmpSyscall::from_name("fchmod")? {
        return Ok(path);
    }
    // virtiofsd passes its own /proc/self/fd, and a descriptor's number as the name.
    let mut name = [0; 16];
    File::open(format!("/proc/{}/mem", request.pid))?.read_at(&mut name, name_address)?;
    let name = CStr::from_bytes_until_nul(&name)?;
    Ok(path.join(OsStr::from_bytes(name.to_bytes())))
}

/// virtiofsd handles one request at a time, so a descriptor cannot change after it is looked at.
fn allow_only_directories(listener: ScmpFd) {
    let no_flags = ScmpNotifRespFlags::empty();
    loop {
        // This and the response fail only if the caller has been interrupted meanwhile.
        let Ok(request) = ScmpNotifReq::receive(listener) else { continue };
        let response = if target(&request).is_ok_and(|path| path.is_dir()) {
            ScmpNotifResp::new_continue(request.id, no_flags)
        } else {
            ScmpNotifResp::new_error(request.id, -Errno::PERM.raw_os_error(), no_flags)
        };
        let _ = response.respond(listener);
    }
}

/// Makes set-id modes fail with `EPERM` in the programs that this thread starts from now on.
pub(super) fn forbid() -> Result<()> {
    // A process can have only one seccomp listener, and some container runtimes hold that. There
    // the set-id bits are refused on directories too.
    let Ok(filter) = load_filter(ScmpAction::Notify) else {
        return load_filter(fail_with(Errno::PERM)).map(drop);
    };
    let listener = filter.get_notify_fd()?;
    thread::spawn(move || allow_only_directories(listener));
    Ok(())
}
