// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry ctl`: shows a running device's counters and objects, and injects faults. It is a client
//! of the device server's control socket, and works both on the host and in a guest.
//!
//! The *device server* is the host process that emulates the RDMA NICs of all guests.

use crate::cli::{CtlAction, CtlOptions};
use anyhow::{Context, Result, bail};
use ferry_protocol::{
    Stream,
    control::{self, Action, Question},
    run_dir, wire,
};
use std::{fs::File, io::ErrorKind};

fn to_question(action: CtlAction) -> Question {
    Question::User(match action {
        CtlAction::Counters { guest, names } => Action::Counters { guest, names },
        CtlAction::Objects { guest, count } => Action::Objects { guest, count },
        CtlAction::Fault { specs } => Action::Fault { specs },
        CtlAction::Kill => Action::Kill,
    })
}

/// In a guest, connects to that guest's device server. On the host, connects to the user's device
/// server, and fails unless exactly one is running.
fn connect_to_default_device() -> Result<File> {
    if ferry_guest::is_guest() {
        return ferry_guest::open_port(wire::CONTROL_PORT)
            .context("this run has no emulated device");
    }
    let sockets = run_dir::find_sockets(run_dir::CONTROL_SOCKET)?;
    match sockets.as_slice() {
        [] => bail!("no emulated device is running"),
        [socket] => control::connect(socket),
        several => {
            let paths: Vec<_> = several.iter().map(|path| path.to_string_lossy()).collect();
            bail!(
                "several devices are running; give --socket one of: {}",
                paths.join(" ")
            )
        }
    }
}

pub(crate) fn ctl(options: CtlOptions) -> Result<()> {
    let channel = match &options.socket {
        Some(socket) => control::connect(socket)?,
        None => connect_to_default_device()?,
    };
    let text = control::ask(&channel, to_question(options.action))?;
    match Stream::Out.write(text.as_bytes()) {
        // A reader such as `head` may stop early.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => Ok(result?),
    }
}
