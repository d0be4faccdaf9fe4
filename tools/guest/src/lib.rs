// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry` inside a guest: its init, and the agent that does the host's bidding.

#[macro_use]
extern crate ferry_protocol;

mod barrier;
mod check;
mod cpus;
mod device_nodes;
mod early;
mod inode_cache;
mod job;
mod marker;
mod modules;
mod mounts;
mod mpi;
mod netlink;
mod network;
mod oom;
mod ports;
mod processes;
mod provider;
mod retry;
mod rsh;
mod setup;
mod virtio_port;
mod writeback;

pub use barrier::barrier;
pub use marker::is_guest;
pub use provider::ALIASES;
pub use rsh::{rsh, wait_for_port};
pub use virtio_port::open_port;

use anyhow::{Context, Result, bail};
use ferry_protocol::{
    channel,
    wire::{self, FromGuest, ToGuest},
};
use job::Job;
use parking_lot::Mutex;
use retry::retry;
use rustix::process::{WaitOptions, wait};
use std::{
    collections::HashMap,
    fs,
    io::{self, BufReader},
    os::unix::process::CommandExt,
    process::Command,
    sync::{Arc, atomic::Ordering},
    thread,
    time::Duration,
};

const LAST_FLUSH_TIME: Duration = Duration::from_millis(500);

/// Process 1. It leaves the work to a child, so that reaping orphans disturbs no one's `wait`.
pub fn init() -> Result<u8> {
    anyhow::ensure!(
        rustix::process::getpid().is_init(),
        "this is only for a guest's first process"
    );
    early::leave_initramfs()?;
    marker::set()?;
    // This very file, which is in memory already.
    let agent = Command::new("/proc/self/exe")
        .arg0("ferry")
        .arg("agent")
        .spawn()?
        .id();
    while wait(WaitOptions::empty())?
        .is_none_or(|(pid, _)| pid.as_raw_nonzero().get() as u32 != agent)
    {}
    bail!("the agent has ended")
}

pub fn agent() -> Result<u8> {
    anyhow::ensure!(is_guest(), "this is only for a guest");
    oom::set_up()?;
    let port = retry(io::ErrorKind::NotFound, || open_port(wire::AGENT_PORT))?;
    let mut reader = BufReader::new(port.try_clone()?);
    let port = Mutex::new(port);
    let reply = Arc::new(move |message| drop(channel::send(&*port.lock(), &message)));

    reply(FromGuest::Hello);
    let Some(ToGuest::Boot(boot)) = channel::receive(&mut reader) else {
        bail!("the host is gone")
    };
    if let Err(why) = setup::set_up(&boot)
        .and_then(|context| serve(reader, reply.clone(), context, &boot.join_key))
    {
        reply(FromGuest::Failed(format!("{why:#}")));
    }
    loop {
        thread::park();
    }
}

/// Follows the host's orders. Nothing here waits for a command, so that the next order is heard.
fn serve(
    mut orders: impl io::Read,
    reply: job::Reply<FromGuest>,
    context: job::Context,
    join_key: &str,
) -> Result<()> {
    let context = Arc::new(context);
    rsh::listen(context.clone(), join_key.into())?;
    let callers = barrier::listen(reply.clone())?;
    reply(FromGuest::Ready);
    let mut jobs: HashMap<u64, Job> = HashMap::new();
    while let Some(order) = channel::receive(&mut orders) {
        let reply = reply.clone();
        match order {
            ToGuest::Job(id, message) => {
                let is_last = matches!(message, wire::ToJob::HangUp);
                let reply = Arc::new(move |message| reply(FromGuest::Job(id, message)));
                jobs.entry(id)
                    .or_insert_with(|| Job::new(reply, None))
                    .handle(message, &context);
                if is_last {
                    jobs.remove(&id);
                }
            }
            ToGuest::Release(id, result) => callers.release(id, &result),
            ToGuest::Settle => {
                writeback::flush(&context.shares);
                // Opened anew, because the kernel limits the rate of each open file.
                fs::write("/dev/kmsg", format!("<0>{}\n", wire::LOG_END))
                    .context("cannot write to the kernel's log")?;
            }
            ToGuest::Clean => {
                processes::kill_all()?;
                jobs.clear();
                context.has_failed.store(false, Ordering::Relaxed);
                reply(FromGuest::Ready);
            }
            ToGuest::ListProcesses => {
                // The run has reached its timeout, and this answer is the guest's last act.
                writeback::flush_within(&context.shares, LAST_FLUSH_TIME);
                reply(FromGuest::Processes(processes::list()));
            }
            ToGuest::Boot(_) => {}
        }
    }
    Ok(())
}
