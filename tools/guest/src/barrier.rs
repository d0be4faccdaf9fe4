// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry-barrier`, which returns once every guest has called it.
//!
//! The command connects to its guest's agent and waits there. The agent reports each waiter to the
//! launcher, which counts the waiters of all guests and decides when to release them.
//!
//! The *launcher* is the `ferry` process on the host that supervises the guests, and the *agent* is
//! the process that runs commands for it in each guest.

use crate::{files, job::Reply, marker::is_guest};
use anyhow::{Context, Result, ensure};
use ferry_protocol::{channel, wire::FromGuest};
use parking_lot::Mutex;
use std::{collections::HashMap, io::Read, os::unix::net::UnixStream, sync::Arc, thread};

const SOCKET: &str = "/run/ferry-barrier";

/// The connections of the `ferry-barrier` processes that are waiting in this guest, by id.
#[derive(Clone, Default)]
pub(crate) struct Waiters(Arc<Mutex<HashMap<u64, Arc<UnixStream>>>>);

impl Waiters {
    /// Sends a waiter the barrier's result, which ends its wait.
    pub(crate) fn release(&self, id: u64, result: &Result<(), String>) {
        if let Some(stream) = self.0.lock().remove(&id) {
            let _ = channel::send(&*stream, result);
        }
    }

    /// Reports a new waiter to the launcher, and starts a thread that reports its early exit.
    fn add(&self, id: u64, stream: UnixStream, launcher: Reply<FromGuest>) {
        let stream = Arc::new(stream);
        self.0.lock().insert(id, stream.clone());
        launcher.send(FromGuest::BarrierEnter(id));

        let waiters = self.clone();
        thread::spawn(move || {
            // A waiter sends nothing, so this read returns when the waiter exits.
            let _ = (&*stream).read(&mut [0]);
            let unreleased = waiters.0.lock().remove(&id);
            if unreleased.is_some() {
                launcher.send(FromGuest::BarrierLeave(id));
            }
        });
    }
}

/// Starts the agent's thread that accepts waiters.
pub(crate) fn listen(launcher: Reply<FromGuest>) -> Result<Waiters> {
    let listener = files::listen_for_all_users(SOCKET)?;
    let waiters = Waiters::default();
    let thread_waiters = waiters.clone();
    thread::spawn(move || {
        for (id, stream) in (0..).zip(listener.incoming().flatten()) {
            thread_waiters.add(id, stream, launcher.clone());
        }
    });
    Ok(waiters)
}

/// Runs `ferry-barrier`. Returns the exit status, which is 1 if some guest can never reach the
/// barrier.
pub fn barrier() -> Result<u8> {
    ensure!(is_guest(), "ferry-barrier works only in a guest");
    let mut stream = UnixStream::connect(SOCKET)?;
    let result: Result<(), String> = channel::receive(&mut stream).context("lost the agent")?;
    match result {
        Ok(()) => Ok(0),
        Err(reason) => {
            print_notice!("barrier: {reason}");
            Ok(1)
        }
    }
}
