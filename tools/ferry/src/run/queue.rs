// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The one queue through which all other threads of a run report to its main thread, and the run's
//! clock.
//!
//! The *supervisor* is the state machine that decides what a run does next. A *job* is one command
//! in a guest, with its input, output and exit status. The *printer* is the thread that writes the
//! commands' output.

use super::{
    outcome::Abort,
    supervisor::{Event, GuestEvent},
};
use crate::up::Request;
use ferry_protocol::wire::{FromJob, ToJob};
use signal_hook::{consts::SIGTSTP, low_level::emulate_default_handler};
use std::{
    panic,
    sync::mpsc::{self, Receiver, Sender, SyncSender},
    thread,
    time::{Duration, Instant},
};

/// A sender blocks while this many messages are waiting.
const CAPACITY: usize = 64;
/// How often [`Queue::run_interruptibly`] looks whether its task has finished.
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// Identifies one boot of one guest, so that late messages from an earlier boot can be ignored.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct BootId {
    /// The guest's index in the run.
    pub(super) guest: usize,
    /// How many times the guest has been started before.
    pub(super) attempt: usize,
}

/// Something that a client of `ferry up`, such as `ferry on`, has done.
pub(super) enum ClientEvent {
    /// The client has made a request. The `Sender` carries the replies to the client.
    Connected(Request, Sender<FromJob>),
    /// The client has sent a message for its job.
    Job(ToJob),
    Disconnected,
}

/// A message to the main thread.
pub(super) enum Message {
    /// An event that goes straight to the supervisor.
    Event(Event),
    Guest(BootId, GuestEvent),
    /// A message from the job with this id in a guest.
    Job(BootId, u64, FromJob),
    /// The printer has written a batch of output from the guest at this index. The main thread must
    /// acknowledge the batch, so that the guest can send more.
    OutputWritten(usize),
    /// An event of the client with this id.
    Client(u64, ClientEvent),
    /// `SIGWINCH` has arrived.
    TerminalResized,
    /// `SIGTSTP` has arrived.
    Suspend,
}

/// The sending end of the [`Queue`]. Messages that are sent after the run has ended are dropped.
#[derive(Clone)]
pub(super) struct QueueSender(SyncSender<Message>);

impl QueueSender {
    pub(super) fn send(&self, message: Message) {
        let _ = self.0.send(message);
    }

    pub(super) fn send_event(&self, event: Event) {
        self.send(Message::Event(event));
    }
}

/// The main thread's end of the queue. Deadlines are times on its clock, [`Queue::now`].
pub(super) struct Queue {
    sender: QueueSender,
    receiver: Receiver<Message>,
    start: Instant,
}

impl Queue {
    /// Creates the queue, and starts the run's clock.
    pub(super) fn new() -> Self {
        let (sender, receiver) = mpsc::sync_channel(CAPACITY);
        Self {
            sender: QueueSender(sender),
            receiver,
            start: Instant::now(),
        }
    }

    pub(super) fn sender(&self) -> QueueSender {
        self.sender.clone()
    }

    /// Returns the time since the run started, not counting the time for which it was suspended.
    pub(super) fn now(&self) -> Duration {
        self.start.elapsed()
    }

    /// Waits for the next message. Returns `None` at the deadline.
    pub(super) fn receive(&self, deadline: Option<Duration>) -> Option<Message> {
        let timeout = match deadline {
            Some(deadline) => deadline.saturating_sub(self.now()),
            None => Duration::MAX,
        };
        self.receiver.recv_timeout(timeout).ok()
    }

    /// Stops this process and the run's clock, as Ctrl-Z does. Returns once the process is
    /// continued.
    pub(super) fn suspend(&mut self) {
        let stopped_at = Instant::now();
        let _ = emulate_default_handler(SIGTSTP);
        self.start += stopped_at.elapsed();
    }

    /// Runs `task`, which may block, on another thread, and abandons it on a signal or at the
    /// deadline.
    ///
    /// Other messages are discarded meanwhile, so this is only for times when no guest is running.
    pub(super) fn run_interruptibly<T: Send + 'static>(
        &mut self,
        deadline: Option<Duration>,
        task: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Abort> {
        let worker = thread::spawn(task);
        while !worker.is_finished() {
            match self.receiver.recv_timeout(POLL_INTERVAL) {
                Ok(Message::Event(Event::Signal(signal))) => return Err(Abort::signal(signal)),
                Ok(Message::Suspend) => self.suspend(),
                _ if deadline.is_some_and(|deadline| deadline <= self.now()) => {
                    return Err(Abort::timeout());
                }
                _ => {}
            }
        }
        match worker.join() {
            Ok(result) => Ok(result),
            Err(payload) => panic::resume_unwind(payload),
        }
    }
}
