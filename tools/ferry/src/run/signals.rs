// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! How a run handles signals.
//!
//! While a run is still building its kernel or its root file system, there is nothing to clean up,
//! and a signal ends the process at once. After that each signal becomes a message to the main
//! thread.

use super::{
    queue::{Message, Queue},
    supervisor::Event,
};
use anyhow::Result;
use ferry_protocol::signal_status;
use procfs::process::Process;
use signal_hook::{
    consts::{SIGHUP, SIGINT, SIGTERM, SIGTSTP, SIGWINCH},
    flag::register_conditional_shutdown,
    iterator::Signals,
};
use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
};

/// Returns whether the process was started with `signal` ignored, as `nohup` does with `SIGHUP`.
fn is_ignored(signal: i32) -> bool {
    let status = Process::myself().and_then(|process| process.status());
    // `sigign` is a mask in which bit 0 stands for signal 1.
    status.is_ok_and(|status| status.sigign & (1 << (signal - 1)) != 0)
}

/// The handlers for the time in which a run is still building, when a signal ends the process at
/// once.
pub(super) struct EarlySignals {
    /// The signals that end a run.
    terminating: Vec<i32>,
    /// Clearing this flag turns these handlers off.
    exits_at_once: Arc<AtomicBool>,
}

impl EarlySignals {
    pub(super) fn install() -> Result<Self> {
        let mut terminating = vec![SIGINT, SIGTERM];
        if !is_ignored(SIGHUP) {
            terminating.push(SIGHUP);
        }
        let exits_at_once = Arc::new(AtomicBool::new(true));
        for &signal in &terminating {
            let status = signal_status(signal).into();
            register_conditional_shutdown(signal, status, exits_at_once.clone())?;
        }
        Ok(Self {
            terminating,
            exits_at_once,
        })
    }

    /// Creates the run's queue, and sends all later signals to it.
    pub(super) fn into_queue(self) -> Result<Queue> {
        let mut handled = self.terminating;
        handled.push(SIGWINCH);
        if !is_ignored(SIGTSTP) {
            handled.push(SIGTSTP);
        }
        // The new handlers come first, so that no signal is lost in between.
        let mut signals = Signals::new(handled)?;
        self.exits_at_once.store(false, Ordering::SeqCst);

        let queue = Queue::new();
        let sender = queue.sender();
        thread::spawn(move || {
            for signal in signals.forever() {
                sender.send(match signal {
                    SIGWINCH => Message::TerminalResized,
                    SIGTSTP => Message::Suspend,
                    _ => Message::Event(Event::Signal(signal)),
                });
            }
        });
        Ok(queue)
    }
}
