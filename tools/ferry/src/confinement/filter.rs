// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A thin wrapper around libseccomp, for building and loading a deny-list of system calls.

use libc::{c_int, c_long, sock_filter, sock_fprog};
use libseccomp::{
    ScmpAction, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, error::SeccompError,
};
use rustix::{
    fs::{MemfdFlags, memfd_create},
    thread::set_no_new_privs,
};
use std::{
    fs::File,
    io::{self, Read, Seek},
    os::fd::{FromRawFd, OwnedFd},
};

/// A seccomp filter that allows every system call for which it has no rule.
pub(crate) struct Filter(ScmpFilterContext);

/// Reduces an error to its errno, which is all that a child can report between fork and exec.
fn to_errno(error: SeccompError) -> io::Error {
    io::Error::from_raw_os_error(error.sysrawrc().map_or(libc::EINVAL, c_int::abs))
}

impl Filter {
    pub(crate) fn new() -> io::Result<Self> {
        let mut context = ScmpFilterContext::new(ScmpAction::Allow).map_err(to_errno)?;
        // This makes libseccomp pass the kernel's own errno on, for `to_errno`.
        context.set_api_sysrawrc(true).map_err(to_errno)?;
        Ok(Self(context))
    }

    /// Adds a rule to take `action` on each of `syscalls` whose arguments meet all `conditions`.
    pub(crate) fn add(
        &mut self,
        action: ScmpAction,
        syscalls: &[c_long],
        conditions: &[ScmpArgCompare],
    ) -> io::Result<()> {
        for &syscall in syscalls {
            self.0
                .add_rule_conditional(action, syscall as i32, conditions)
                .map_err(to_errno)?;
        }
        Ok(())
    }

    /// Makes each of `syscalls` fail with `EPERM` if its arguments meet all `conditions`.
    pub(crate) fn deny(
        &mut self,
        syscalls: &[c_long],
        conditions: &[ScmpArgCompare],
    ) -> io::Result<()> {
        self.add(ScmpAction::Errno(libc::EPERM), syscalls, conditions)
    }

    /// Makes `syscall` fail with `ENOSYS`, so that a program falls back to an older one.
    pub(crate) fn hide(&mut self, syscall: c_long) -> io::Result<()> {
        self.add(ScmpAction::Errno(libc::ENOSYS), &[syscall], &[])
    }

    /// Makes `syscall` do nothing and report success.
    pub(crate) fn ignore(&mut self, syscall: c_long) -> io::Result<()> {
        self.add(ScmpAction::Errno(0), &[syscall], &[])
    }

    /// Applies the filter to the calling thread, and to the programs that it starts.
    pub(crate) fn load(&self) -> io::Result<()> {
        self.0.load().map_err(to_errno)
    }

    fn to_bpf(&self) -> io::Result<Vec<u8>> {
        let mut file = File::from(memfd_create("filter", MemfdFlags::CLOEXEC)?);
        self.0.export_bpf(&file).map_err(to_errno)?;
        file.rewind()?;
        let mut bpf = Vec::new();
        file.read_to_end(&mut bpf)?;
        Ok(bpf)
    }

    /// Like [`Self::load`], and returns the listener that receives the calls whose action is
    /// `Notify`.
    ///
    /// This function makes the system call itself, because libseccomp keeps one listener for the
    /// whole process, and each virtiofsd needs its own.
    #[expect(unsafe_code)]
    pub(crate) fn load_with_listener(&self) -> io::Result<OwnedFd> {
        let mut bpf = self.to_bpf()?;
        let instruction_count = bpf.len() / size_of::<sock_filter>();
        let program = sock_fprog {
            len: instruction_count.try_into().map_err(io::Error::other)?,
            filter: bpf.as_mut_ptr().cast(),
        };
        set_no_new_privs(true)?;
        let operation = libc::SECCOMP_SET_MODE_FILTER;
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
        // SAFETY: `program` points to `program.len` instructions in `bpf`, which the kernel only
        // copies.
        let listener = unsafe { libc::syscall(libc::SYS_seccomp, operation, flags, &program) };
        if listener < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: The kernel has just opened `listener`, and nothing else owns it.
        Ok(unsafe { OwnedFd::from_raw_fd(listener as c_int) })
    }
}

/// Returns the condition `arguments[index] & mask == value`.
pub(crate) fn argument_masked_eq(index: u32, mask: u32, value: u32) -> ScmpArgCompare {
    ScmpArgCompare::new(index, ScmpCompareOp::MaskedEqual(mask.into()), value.into())
}

/// Returns the condition that all of `bits` are set in `arguments[index]`.
pub(crate) fn argument_has_bits(index: u32, bits: u32) -> ScmpArgCompare {
    argument_masked_eq(index, bits, bits)
}

/// Returns the condition that the `int` in `arguments[index]` is `value`. The kernel ignores the
/// upper half of such a register, so the filter must too, or a program could evade the rule.
pub(super) fn argument_eq(index: u32, value: u32) -> ScmpArgCompare {
    argument_masked_eq(index, u32::MAX, value)
}

/// Returns the condition `arguments[index] != value`.
pub(super) fn argument_ne(index: u32, value: c_int) -> ScmpArgCompare {
    ScmpArgCompare::new(index, ScmpCompareOp::NotEqual, value as u64)
}
