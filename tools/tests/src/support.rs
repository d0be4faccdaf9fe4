// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What the modules of tests have in common: ways to start `ferry` and shell code, and to check the
//! outcome.

pub(crate) mod exit;
mod ferry;
pub(crate) mod ktap;
mod outcome;
pub(crate) mod process;
mod shell;
mod suite;

pub(crate) use ferry::{ferry, ferry_run, in_guests, under_both_drivers};
pub(crate) use outcome::{Outcome, Run};
pub(crate) use shell::{Steps, on_host, read, scratch, source_of};
pub(crate) use suite::{Suite, list_c_tests};

use std::{panic, thread::ScopedJoinHandle};

/// Waits for a thread. If it has panicked, the caller panics with the same message.
pub(crate) fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread
        .join()
        .unwrap_or_else(|payload| panic::resume_unwind(payload))
}
