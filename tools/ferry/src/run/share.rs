// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Starts the process that serves one shared directory to one guest.

use super::{
    console::Log,
    group::Group,
    input::{Input, Inputs, Source},
    supervisor::{End, News},
};
use crate::share::Export;
use anyhow::{Context, Result};
use ferry_setup::HostTools;
use std::{
    fs,
    os::unix::net::UnixListener,
    path::{Path, PathBuf},
    thread,
};

/// A server of a directory. It is killed on drop.
pub(super) struct ShareServer {
    pub(super) group: Group,
    path: PathBuf,
    errors: std::process::ChildStderr,
}

impl ShareServer {
    /// QEMU can connect to `socket` as soon as this returns.
    pub(super) fn start(tools: &HostTools, export: &Export, socket: &Path) -> Result<Self> {
        let _ = fs::remove_file(socket);
        let listener = UnixListener::bind(socket)?;
        let mut child = export.serve(
            tools.command(HostTools::VIRTIOFSD),
            tools.prefix(),
            listener,
        )?;
        let group = Group::led_by(&child);
        let errors = child.stderr.take().context("virtiofsd has no output")?;
        Ok(Self {
            group,
            path: export.path.clone(),
            errors,
        })
    }

    /// Adds what the server prints to the guest's log, and fails the guest if the server fails,
    /// since the guest would wait for its answers for ever.
    pub(super) fn watch(self, source: Source, log: Log, inputs: Inputs) -> Group {
        let Self {
            group,
            path,
            errors,
        } = self;
        let wait = group.waiter();
        thread::spawn(move || {
            log.follow(errors, drop);
            let how = match wait() {
                End::Clean => return,
                End::Status(status) => format!("status {status}"),
                End::Signal(signal) => format!("signal {signal}"),
            };
            let why = format!("the virtiofsd of {} ended with {how}", path.display());
            inputs.send(Input::News(source, News::Failed(why)));
        });
        group
    }
}
