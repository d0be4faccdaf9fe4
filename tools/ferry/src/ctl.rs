// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry ctl`: the client of the device's control socket.

use crate::cli::{Action, CtlOptions};
use anyhow::{Context, Result, bail};
use ferry_protocol::{
    Stream,
    control::{self, Question, ask, connect},
    run_dir, wire,
};
use std::fs::File;

fn question(action: Action) -> Question {
    Question::User(match action {
        Action::Counters { guest, names } => control::Action::Counters { guest, names },
        Action::Objects { guest, count } => control::Action::Objects { guest, count },
        Action::Fault { specs } => control::Action::Fault { specs },
        Action::Kill => control::Action::Kill,
    })
}

fn find_device() -> Result<File> {
    if ferry_guest::is_guest() {
        return ferry_guest::open_port(wire::CONTROL_PORT)
            .context("this run has no emulated device");
    }
    let mut sockets = run_dir::live()?;
    sockets
        .iter_mut()
        .for_each(|dir| dir.push(run_dir::CONTROL_SOCKET));
    sockets.retain(|socket| socket.exists());
    match sockets.as_slice() {
        [] => bail!("no emulated device is running"),
        [socket] => connect(socket),
        several => {
            let paths: Vec<_> = several
                .iter()
                .map(|socket| socket.to_string_lossy())
                .collect();
            bail!(
                "several devices are running; give --socket one of: {}",
                paths.join(" ")
            )
        }
    }
}

pub(crate) fn ctl(options: CtlOptions) -> Result<()> {
    let channel = options
        .socket
        .map_or_else(find_device, |socket| connect(&socket))?;
    let text = ask(&channel, question(options.action))?;
    match Stream::Out.write(text.as_bytes()) {
        Err(why) if why.kind() != std::io::ErrorKind::BrokenPipe => Err(why.into()),
        _ => Ok(()),
    }
}
