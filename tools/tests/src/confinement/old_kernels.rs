// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Makes the host's kernel look like an older one, by a seccomp filter on
//! `landlock_create_ruleset`.
//!
//! A filter belongs to a thread and to the programs that it starts, so each test gets a new thread.

use crate::support::join;
use libseccomp::{
    ScmpAction, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, ScmpNotifReq, ScmpNotifResp,
    ScmpNotifRespFlags, ScmpSyscall,
};
use rustix::io::Errno;
use std::{os::fd::RawFd, thread};

/// The index of the system call's `flags` argument.
const FLAGS_ARGUMENT: u32 = 2;
/// The flag that asks for the ABI's version.
const LANDLOCK_CREATE_RULESET_VERSION: u64 = 1;

/// Has this thread's calls of `landlock_create_ruleset` that meet `conditions` take `action`.
fn load_filter(action: ScmpAction, conditions: &[ScmpArgCompare]) -> ScmpFilterContext {
    let call = ScmpSyscall::from_name("landlock_create_ruleset").expect("libseccomp is too old");
    let mut filter = ScmpFilterContext::new(ScmpAction::Allow).expect("cannot make a filter");
    filter
        .add_rule_conditional(action, call, conditions)
        .expect("cannot add a rule");
    filter.load().expect("cannot load the filter");
    filter
}

fn on_a_new_thread(work: impl FnOnce() + Send) {
    thread::scope(|scope| join(scope.spawn(work)));
}

/// Runs `test` as on a kernel that has no Landlock.
pub(super) fn without_landlock(test: impl FnOnce() + Send) {
    on_a_new_thread(|| {
        let _filter = load_filter(ScmpAction::Errno(Errno::NOSYS.raw_os_error()), &[]);
        test();
    });
}

/// Runs `test` as on a kernel whose Landlock has version 1. Answering the query for that version
/// takes a seccomp listener, so the test's programs cannot have one of their own.
pub(super) fn with_first_landlock_abi(test: impl FnOnce() + Send) {
    on_a_new_thread(|| {
        let is_query = ScmpArgCompare::new(
            FLAGS_ARGUMENT,
            ScmpCompareOp::Equal,
            LANDLOCK_CREATE_RULESET_VERSION,
        );
        let filter = load_filter(ScmpAction::Notify, &[is_query]);
        let listener = filter.get_notify_fd().expect("there is no listener");
        thread::spawn(move || answer_with_version_1(listener));
        test();
    });
}

/// Makes each system call that `listener` is told of return 1, the ABI's version.
fn answer_with_version_1(listener: RawFd) {
    loop {
        if let Ok(request) = ScmpNotifReq::receive(listener) {
            let response = ScmpNotifResp::new_val(request.id, 1, ScmpNotifRespFlags::empty());
            // The caller may have been killed in the meantime.
            let _ = response.respond(listener);
        }
    }
}
