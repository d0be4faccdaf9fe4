// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The agent: init's child, which sets the guest up and then serves the launcher's requests.
//!
//! The requests come over a virtio port, and [`ferry_protocol::wire`] defines them.
//!
//! The *launcher* is the `ferry` process on the host that starts and supervises the guests. A *job*
//! is one command in a guest, with its input, output and exit status. A *share* is a directory of
//! the host that `--share` mounts in the guests.

use crate::{
    barrier,
    job::{Job, Reply},
    marker::is_guest,
    oom, processes, rsh, setup, virtio_port, writeback,
};
use anyhow::{Context, Result, bail, ensure};
use ferry_protocol::{
    channel,
    wire::{self, Boot, FromGuest, ToGuest, ToJob},
};
use std::{
    collections::HashMap,
    fs,
    io::{BufReader, Read},
    sync::{Arc, atomic::Ordering},
    thread,
    time::Duration,
};

/// How long the shares' dirty pages may take to reach the host after the run has timed out.
const TIMEOUT_FLUSH_LIMIT: Duration = Duration::from_millis(500);

/// Runs the agent. Returns only if it fails before it has received the guest's settings.
pub fn agent() -> Result<u8> {
    ensure!(is_guest(), "this is only for a guest");
    // This protects the agent from the OOM killer, and keeps a guest that is out of memory from
    // hanging.
    oom::set_up()?;
    let port = virtio_port::wait_and_open(wire::AGENT_PORT)?;
    let mut requests = BufReader::new(port.try_clone()?);
    let reply = Reply::to_stream(port);

    reply.send(FromGuest::Hello);
    let Some(ToGuest::Boot(boot)) = channel::receive(&mut requests) else {
        bail!("the host is gone")
    };
    if let Err(error) = set_up_and_serve(&boot, requests, &reply) {
        reply.send(FromGuest::Failed(format!("{error:#}")));
    }
    // The agent waits until the launcher kills the guest. If the agent exited, so would init, and
    // the kernel would panic.
    loop {
        thread::park();
    }
}

/// Sets the guest up, and then handles requests until the virtio port closes. The loop never waits
/// for a command, so a command that hangs delays no request.
fn set_up_and_serve(boot: &Boot, mut requests: impl Read, reply: &Reply<FromGuest>) -> Result<()> {
    let context = Arc::new(setup::set_up(boot)?);
    // `rsh` serves the commands `ferry-rsh` and `ferry-wait`, and `barrier` serves `ferry-barrier`.
    rsh::listen(context.clone(), boot.join_key.as_str().into())?;
    let barrier_waiters = barrier::listen(reply.clone())?;
    reply.send(FromGuest::Ready);

    let mut jobs: HashMap<u64, Job> = HashMap::new();
    while let Some(request) = channel::receive(&mut requests) {
        match request {
            ToGuest::Job(id, message) => {
                let is_last = matches!(message, ToJob::HangUp);
                let job = jobs.entry(id).or_insert_with(|| new_job(id, reply.clone()));
                job.handle(message, &context);
                if is_last {
                    jobs.remove(&id);
                }
            }
            ToGuest::BarrierRelease { waiter, result } => barrier_waiters.release(waiter, &result),
            ToGuest::Sync => {
                writeback::flush(&context.shares);
                write_log_marker()?;
            }
            ToGuest::KillProcesses => {
                processes::kill_all()?;
                jobs.clear();
                context.main_command_failed.store(false, Ordering::Relaxed);
                reply.send(FromGuest::Ready);
            }
            ToGuest::ListProcesses => {
                // The run has timed out, and the launcher kills the guest once it has the answer.
                // So this is the last chance to write the shares back.
                writeback::flush_with_timeout(&context.shares, TIMEOUT_FLUSH_LIMIT);
                reply.send(FromGuest::Processes(processes::list()));
            }
            // The guest has been set up already.
            ToGuest::Boot(_) => {}
        }
    }
    Ok(())
}

/// Creates a job that runs as the superuser (a `user` of `None`), and whose messages go to the
/// launcher under `id`.
fn new_job(id: u64, launcher: Reply<FromGuest>) -> Job {
    let reply = Reply::new(move |message| launcher.send(FromGuest::Job(id, message)));
    Job::new(reply, None)
}

/// Writes a known line to the kernel log. Once the launcher has read that line from the console, it
/// has also read every earlier kernel message.
fn write_log_marker() -> Result<()> {
    // The prefix `<0>` is KERN_EMERG, which reaches the console whatever the console's log level.
    // The file is opened for each marker, because the kernel limits the rate of messages from each
    // open file.
    fs::write("/dev/kmsg", format!("<0>{}\n", wire::LOG_MARKER))
        .context("cannot write to the kernel's log")
}
