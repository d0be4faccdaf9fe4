// SPDX-License-Identifier: GPL-2.0

//! `ferry` inside a guest: its init, and the agent that does the host's bidding.

mod barrier;
mod check;
mod cpus;
mod device_nodes;
mod early;
mod job;
mod modules;
mod mounts;
mod mpi;
mod netlink;
mod network;
mod oom;
mod owners;
mod ports;
mod processes;
mod provider;
mod rsh;
mod setup;
mod writeback;

pub(crate) use barrier::barrier;
pub(crate) use rsh::{rsh, wait_for_port};

use crate::{
    channel,
    wire::{self, FromGuest, ToGuest},
};
use anyhow::{Context, Result, bail};
use job::Job;
use parking_lot::Mutex;
use rustix::process::{WaitOptions, wait};
use std::{
    collections::HashMap,
    fs::{self, File},
    io::{self, BufReader},
    os::unix::process::CommandExt,
    path::Path,
    process::Command,
    sync::{Arc, atomic::Ordering},
    thread,
    time::{Duration, Instant},
};

const PORTS: &str = "/sys/class/virtio-ports";
/// Present only in Ferry's guests.
const MARKER: &str = "/run/ferry-guest";
const RETRY_TIMEOUT: Duration = Duration::from_secs(30);
const LAST_FLUSH_TIME: Duration = Duration::from_millis(500);

pub(crate) fn is_guest() -> bool {
    Path::new(MARKER).exists()
}

/// Repeats `attempt` for a while, for as long as its error is one that `passes`.
fn retry<T>(passes: io::ErrorKind, mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(why) if why.kind() == passes && start.elapsed() < RETRY_TIMEOUT => {
                thread::sleep(Duration::from_millis(10))
            }
            result => return result,
        }
    }
}

/// Opens a virtio port, once no other program has it open.
pub(crate) fn open_port(name: &str) -> io::Result<File> {
    let mut ports = fs::read_dir(PORTS)?.flatten();
    let port = ports.find(|port| {
        fs::read_to_string(port.path().join("name")).is_ok_and(|its| its.trim() == name)
    });
    let path = Path::new("/dev").join(port.ok_or(io::ErrorKind::NotFound)?.file_name());
    retry(io::ErrorKind::ResourceBusy, || File::options().read(true).write(true).open(&path))
}

/// Process 1. It leaves the work to a child, so that reaping orphans disturbs no one's `wait`.
pub(crate) fn init() -> Result<u8> {
    anyhow::ensure!(
        rustix::process::getpid().is_init(),
        "this is only for a guest's first process"
    );
    if early::is_initramfs() { early::leave_initramfs() } else { mounts::make_root(false) }?;
    fs::write(MARKER, "")?;
    // This very file, which is in memory already.
    let agent = Command::new("/proc/self/exe").arg0("ferry").arg("agent").spawn()?.id();
    while wait(WaitOptions::empty())?
        .is_none_or(|(pid, _)| pid.as_raw_nonzero().get() as u32 != agent)
    {}
    bail!("the agent has ended")
}

pub(crate) fn agent() -> Result<u8> {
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
                jobs.entry(id).or_insert_with(|| Job::new(reply, None)).handle(message, &context);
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
