// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Starts and watches the virtiofsd that serves one directory to one guest. [`crate::share`] has
//! its options and its confinement.

use super::{
    console::Log,
    process_group::ProcessGroup,
    queue::{BootId, Message, QueueSender},
    supervisor::GuestEvent,
};
use crate::share::Export;
use anyhow::{Context, Result};
use ferry_setup::HostTools;
use std::{os::unix::net::UnixListener, thread};

/// Starts a virtiofsd that serves `export`, a directory of the host, to the QEMU that connects to
/// `listener`.
///
/// What virtiofsd prints goes to the guest's `log`. If virtiofsd fails, the guest `id` is reported
/// as failed, since the guest would otherwise wait forever for replies.
pub(super) fn start(
    tools: &HostTools,
    export: &Export,
    listener: UnixListener,
    id: BootId,
    log: &Log,
    sender: &QueueSender,
) -> Result<ProcessGroup> {
    let command = tools.command(HostTools::VIRTIOFSD);
    let mut child = export.serve(command, tools.prefix(), listener)?;
    let group = ProcessGroup::led_by(&child);
    let stderr = child.stderr.take().context("virtiofsd has no output")?;

    let waiter = group.waiter();
    let path = export.path.clone();
    let log = log.clone();
    let sender = sender.clone();
    thread::spawn(move || {
        log.append_from(stderr);
        if let Some(cause) = waiter.wait().failure() {
            let message = format!("the virtiofsd of {} ended with {cause}", path.display());
            sender.send(Message::Guest(id, GuestEvent::Failed(message)));
        }
    });
    Ok(group)
}
