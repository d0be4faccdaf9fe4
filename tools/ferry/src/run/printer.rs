// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The thread that writes a run's output, and so the only one that a slow reader holds up.

use super::{
    input::{Input, Inputs},
    output::Merger,
    supervisor::Event,
};
use ferry_protocol::{
    stdio::{self, Stream},
    wire::OUTPUT_BATCH,
};
use signal_hook::consts::SIGPIPE;
use std::{io::ErrorKind, sync::mpsc, thread};

/// Far more than the guests' windows let wait, and than all of Ferry's own lines.
const BACKLOG: usize = 1024;
const BACKLOG_EACH: usize = 64;

pub(super) enum Order {
    /// A round begins.
    Begin,
    Output(usize, Stream, Vec<u8>),
    /// A guest's command has ended.
    Flush(usize),
    Say(String),
    /// With `true`, Ferry's last words will follow.
    Drain(bool),
}

pub(super) struct Printer(mpsc::SyncSender<Order>);

impl Printer {
    /// `writers` is the number of guests that have a command.
    pub(super) fn start(prefixes: Vec<String>, writers: usize, inputs: Inputs) -> Self {
        let (sender, orders) = mpsc::sync_channel(BACKLOG + BACKLOG_EACH * prefixes.len());
        let mut written = vec![0; prefixes.len()];
        let mut merger = Merger::new(Stream::write, prefixes, writers, stdio::is_one_file());
        let mut obey = move |order, inputs: &Inputs| match order {
            Order::Begin => {
                written.fill(0);
                merger
                    .end_line(Stream::Out)
                    .and(merger.end_line(Stream::Err))
            }
            Order::Output(guest, stream, bytes) => merger.add(guest, stream, &bytes).map(|()| {
                written[guest] += 1;
                if written[guest] % OUTPUT_BATCH == 0 {
                    inputs.send(Input::Written(guest));
                }
            }),
            Order::Flush(guest) => merger.flush(guest),
            Order::Say(words) => {
                merger.say(&words);
                Ok(())
            }
            Order::Drain(has_more) => {
                let flushed = merger.flush_all();
                let _ = has_more.then(|| merger.end_line(Stream::Err));
                flushed.map(|()| inputs.event(Event::Drained))
            }
        };
        thread::spawn(move || {
            let mut has_failed = false;
            for order in orders {
                let is_drain = matches!(order, Order::Drain(_));
                let Err(why) = obey(order, &inputs) else {
                    continue;
                };
                if !std::mem::replace(&mut has_failed, true) {
                    inputs.event(match why.kind() {
                        ErrorKind::BrokenPipe => Event::Signal(SIGPIPE),
                        _ => Event::Failed(format!("cannot write the command's output: {why}")),
                    });
                }
                if is_drain {
                    inputs.event(Event::Drained);
                }
            }
        });
        Self(sender)
    }

    /// Says whether there was room for it, which there is unless a guest has ignored its window.
    pub(super) fn give(&self, order: Order) -> bool {
        self.0.try_send(order).is_ok()
    }
}
