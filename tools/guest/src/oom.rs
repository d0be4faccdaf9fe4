// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Makes sure that a guest which runs out of memory kills the user's program, rather than hang or
//! lose its *agent*, the process through which Ferry controls the guest.

use anyhow::Result;
use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, ftruncate, memfd_create};
use std::{fs, thread, time::Duration};

/// Low enough that the OOM killer chooses any of the user's programs first.
const AGENT_OOM_SCORE_ADJ: &str = "-900";
const PROBE_INTERVAL: Duration = Duration::from_secs(5);
/// Eight pages, the size of the largest allocation that the kernel retries forever. So the thread
/// asks for as much memory as any allocation that is stuck.
const PROBE_SIZE: u64 = 32 << 10;

/// Protects the agent from the OOM killer, and starts a thread that triggers the killer when
/// needed.
///
/// An allocation with `GFP_NOFS`, such as one to read a program's evicted code back in, does not
/// invoke the OOM killer. It retries until some other allocation does, and an idle guest makes no
/// other allocation. So the thread allocates and frees a few pages at intervals.
pub(crate) fn set_up() -> Result<()> {
    fs::write("/proc/self/oom_score_adj", AGENT_OOM_SCORE_ADJ)?;
    let probe = memfd_create("oom", MemfdFlags::CLOEXEC)?;
    thread::spawn(move || {
        loop {
            thread::sleep(PROBE_INTERVAL);
            let _ = fallocate(&probe, FallocateFlags::empty(), 0, PROBE_SIZE);
            let _ = ftruncate(&probe, 0);
        }
    });
    Ok(())
}
