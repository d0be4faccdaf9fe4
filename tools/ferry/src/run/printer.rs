// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The thread that writes a run's output. A slow reader blocks this thread, and not the main loop.
//!
//! A *round* is one execution of the user's command in all guests; `--repeat` asks for several. A
//! guest may send only a few chunks of output before it needs an acknowledgement, which it gets
//! once this thread has written them. So a slow reader slows the command down.

use super::{
    merger::{Layout, Merger},
    queue::{Message, QueueSender},
    supervisor::{Event, Plan},
};
use ferry_protocol::{
    stdio::{self, Stream},
    wire::OUTPUT_ACK_BATCH,
};
use signal_hook::consts::SIGPIPE;
use std::{io, sync::mpsc, thread};

/// The queue has this many entries, and `CAPACITY_PER_GUEST` more for each guest. That is far more
/// than Ferry's own lines and the guests' unacknowledged output can fill.
const BASE_CAPACITY: usize = 1024;
const CAPACITY_PER_GUEST: usize = 64;

/// Something for the printer to do. Guests are named by their indices.
pub(super) enum PrintRequest {
    /// A round begins, so its output must begin on a new line.
    BeginRound,
    Output {
        guest: usize,
        stream: Stream,
        bytes: Vec<u8>,
    },
    /// A guest's command has exited, so its incomplete lines can be written.
    Flush(usize),
    /// Lines of Ferry's own.
    Notice(String),
    /// Writes everything that is held back, and then sends [`Event::OutputDrained`].
    Drain {
        /// Whether the run will print a summary, which must begin on a new line.
        summary_follows: bool,
    },
}

/// The error when the printer's queue is full, as it can be only if a guest ignores flow control.
pub(super) struct QueueFull;

/// The main thread's handle on the printer's thread.
pub(super) struct Printer(mpsc::SyncSender<PrintRequest>);

impl Printer {
    pub(super) fn start(plan: &Plan, sender: QueueSender) -> Self {
        let guest_count = plan.names.len();
        let prefixes = if plan.prefixes_output {
            plan.names.iter().map(|name| format!("{name}: ")).collect()
        } else {
            vec![String::new(); guest_count]
        };
        let layout = Layout {
            prefixes,
            writer_count: plan.has_command.iter().filter(|&&has| has).count(),
            stderr_is_stdout: stdio::stderr_is_stdout(),
        };
        let worker = Worker {
            merger: Merger::new(Stream::write, layout),
            chunks_written: vec![0; guest_count],
            sender,
        };
        let capacity = BASE_CAPACITY + CAPACITY_PER_GUEST * guest_count;
        let (queue, requests) = mpsc::sync_channel(capacity);
        thread::spawn(move || worker.run(requests));
        Self(queue)
    }

    /// Queues a request without blocking.
    pub(super) fn try_submit(&self, request: PrintRequest) -> Result<(), QueueFull> {
        self.0.try_send(request).map_err(|_| QueueFull)
    }

    /// Queues a request without blocking, and drops it if the queue is full.
    pub(super) fn submit(&self, request: PrintRequest) {
        let _ = self.try_submit(request);
    }
}

/// The type of [`Stream::write`].
type WriteFn = fn(Stream, &[u8]) -> io::Result<()>;

/// The state of the printer's thread.
struct Worker {
    /// Holds each guest's output back until a line is complete, so that lines do not mix.
    merger: Merger<WriteFn>,
    /// For each guest, how many chunks of its output have been taken in this round.
    chunks_written: Vec<usize>,
    sender: QueueSender,
}

impl Worker {
    fn run(mut self, requests: mpsc::Receiver<PrintRequest>) {
        let mut has_reported_error = false;
        for request in requests {
            let is_drain = matches!(request, PrintRequest::Drain { .. });
            if let Err(error) = self.handle(request) {
                if !has_reported_error {
                    has_reported_error = true;
                    self.report_error(&error);
                }
            }
            // The run's state machine waits for `OutputDrained` even if the write has failed.
            if is_drain {
                self.sender.send_event(Event::OutputDrained);
            }
        }
    }

    fn report_error(&self, error: &io::Error) {
        self.sender.send_event(match error.kind() {
            // Rust ignores SIGPIPE, but `ferry run ... | head` should end as any other command
            // does.
            io::ErrorKind::BrokenPipe => Event::Signal(SIGPIPE),
            _ => Event::Failed(format!("cannot write the command's output: {error}")),
        });
    }

    fn handle(&mut self, request: PrintRequest) -> io::Result<()> {
        match request {
            PrintRequest::BeginRound => {
                self.chunks_written.fill(0);
                let stdout_result = self.merger.end_line(Stream::Out);
                let stderr_result = self.merger.end_line(Stream::Err);
                stdout_result.and(stderr_result)
            }
            PrintRequest::Output {
                guest,
                stream,
                bytes,
            } => {
                self.merger.add(guest, stream, &bytes)?;
                self.chunks_written[guest] += 1;
                if self.chunks_written[guest] % OUTPUT_ACK_BATCH == 0 {
                    self.sender.send(Message::OutputWritten(guest));
                }
                Ok(())
            }
            PrintRequest::Flush(guest) => self.merger.flush(guest),
            PrintRequest::Notice(text) => {
                self.merger.print_notice(&text);
                Ok(())
            }
            PrintRequest::Drain { summary_follows } => {
                let result = self.merger.flush_all();
                if summary_follows {
                    let _ = self.merger.end_line(Stream::Err);
                }
                result
            }
        }
    }
}
