// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry-barrier`: returns once every guest has called it. The host counts the callers.

use super::{job::Reply, marker::is_guest};
use anyhow::{Context, Result, ensure};
use ferry_protocol::{channel, wire::FromGuest};
use parking_lot::Mutex;
use std::{
    collections::HashMap,
    fs::{self, Permissions},
    io::Read,
    os::unix::{
        fs::PermissionsExt,
        net::{UnixListener, UnixStream},
    },
    sync::Arc,
    thread,
};

const SOCKET: &str = "/run/ferry-barrier";

/// Those of this guest that wait.
#[derive(Clone, Default)]
pub(super) struct Callers(Arc<Mutex<HashMap<u64, Arc<UnixStream>>>>);

impl Callers {
    pub(super) fn release(&self, id: u64, result: &Result<(), String>) {
        let _ = self
            .0
            .lock()
            .remove(&id)
            .map(|stream| channel::send(&*stream, result));
    }
}

pub(super) fn listen(reply: Reply<FromGuest>) -> Result<Callers> {
    let (listener, callers) = (UnixListener::bind(SOCKET)?, Callers::default());
    fs::set_permissions(SOCKET, Permissions::from_mode(0o666))?;
    let own = callers.clone();
    thread::spawn(move || {
        for (id, stream) in (0..).zip(listener.incoming().flatten().map(Arc::new)) {
            let (callers, reply) = (own.clone(), reply.clone());
            callers.0.lock().insert(id, stream.clone());
            reply(FromGuest::Arrived(id));
            thread::spawn(move || {
                let _ = (&*stream).read(&mut [0]);
                if callers.0.lock().remove(&id).is_some() {
                    reply(FromGuest::Left(id));
                }
            });
        }
    });
    Ok(callers)
}

pub fn barrier() -> Result<u8> {
    ensure!(is_guest(), "ferry-barrier works only in a guest");
    let mut stream = UnixStream::connect(SOCKET)?;
    let result: Result<(), String> = channel::receive(&mut stream).context("lost the agent")?;
    Ok(result
        .inspect_err(|why| print_notice!("barrier: {why}"))
        .is_err()
        .into())
}
