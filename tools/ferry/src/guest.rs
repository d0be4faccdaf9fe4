// SPDX-License-Identifier: GPL-2.0

//! `ferry` inside a guest: its init, and the agent that does the host's bidding.

mod cpus;
mod early;
mod job;
mod modules;
mod mounts;
mod mpi;
mod netlink;
mod owners;
mod provider;
mod rsh;
mod setup;

pub(crate) use rsh::rsh;

use crate::wire::{self, FromGuest, ToGuest};
use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use rustix::process::{WaitOptions, wait};
use std::{
    fs::{self, File},
    io::{self, BufReader},
    os::unix::process::CommandExt,
    path::Path,
    process::Command,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

const PORTS: &str = "/sys/class/virtio-ports";
/// Present only in Ferry's guests.
const MARKER: &str = "/run/ferry-guest";
const RETRY_TIMEOUT: Duration = Duration::from_secs(30);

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
    // Memory that runs out should cost the user's program its life, not the run its agent.
    fs::write("/proc/self/oom_score_adj", "-900")?;
    let port = retry(io::ErrorKind::NotFound, || open_port(wire::AGENT_PORT))?;
    let mut reader = BufReader::new(port.try_clone()?);
    let port = Mutex::new(port);
    let reply: job::Reply = Arc::new(move |message| drop(wire::send(&*port.lock(), &message)));

    reply(FromGuest::Hello);
    let Some(ToGuest::Boot(boot)) = wire::receive(&mut reader) else { bail!("the host is gone") };
    let context = match setup::set_up(&boot) {
        Ok(context) => Arc::new(context),
        Err(why) => {
            reply(FromGuest::Failed(format!("{why:#}")));
            loop {
                thread::park();
            }
        }
    };
    rsh::listen(context.clone())?;
    reply(FromGuest::Ready);
    job::serve(&mut reader, &reply, &context);
    rustix::fs::sync();
    fs::write("/dev/kmsg", format!("<0>{}\n", wire::LOG_END))
        .context("cannot write to the kernel's log")?;
    loop {
        thread::park();
    }
}
