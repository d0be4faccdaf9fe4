// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Sees to it that memory which runs out costs a program its life, and not the run.

use anyhow::Result;
use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, ftruncate, memfd_create};
use std::{fs, thread, time::Duration};

const INTERVAL: Duration = Duration::from_secs(5);
/// The largest allocation that the kernel retries without end: 8 pages.
const SIZE: u64 = 32 << 10;

/// Keeps the OOM killer from the agent, and has it called whenever it is due.
///
/// An allocation under `GFP_NOFS`, as in reading a program's evicted code from its file system, does
/// not call the killer. It retries until another allocation has, and a quiet guest makes no other.
pub(super) fn set_up() -> Result<()> {
    fs::write("/proc/self/oom_score_adj", "-900")?;
    let file = memfd_create("oom", MemfdFlags::CLOEXEC)?;
    thread::spawn(move || {
        loop {
            thread::sleep(INTERVAL);
            let _ = fallocate(&file, FallocateFlags::empty(), 0, SIZE);
            let _ = ftruncate(&file, 0);
        }
    });
    Ok(())
}
