// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The one queue through which all that happens reaches a run's main thread.

use super::{
    outcome::Abort,
    supervisor::{Event, News, TIMED_OUT, TIMEOUT_REACHED},
};
use crate::up::Request;
use anyhow::Result;
use ferry_protocol::wire::{FromJob, ToJob};
use signal_hook::{consts::*, flag, iterator::Signals, low_level::emulate_default_handler};
use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc::{self, Receiver, Sender, SyncSender},
    },
    thread,
    time::{Duration, Instant},
};

/// Beyond so many, whoever has more waits.
const BACKLOG: usize = 64;
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// One boot of a guest.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Source {
    pub(super) guest: usize,
    pub(super) boot: usize,
}

/// What a client of a cluster that stays does.
pub(super) enum Visit {
    Open(Request, Sender<FromJob>),
    Message(ToJob),
    Close,
}

pub(super) enum Input {
    Event(Event),
    News(Source, News),
    Job(Source, u64, FromJob),
    /// A batch of a guest's output has been written.
    Written(usize),
    /// From a client of a cluster that stays.
    Client(u64, Visit),
    Resize,
    Suspend,
}

#[derive(Clone)]
pub(super) struct Inputs(SyncSender<Input>);

impl Inputs {
    pub(super) fn send(&self, input: Input) {
        let _ = self.0.send(input);
    }

    pub(super) fn event(&self, event: Event) {
        self.send(Input::Event(event));
    }
}

/// While this is held, a signal ends the process at once: there is nothing to tidy yet.
pub(super) struct EarlyExit {
    signals: Vec<i32>,
    is_on: Arc<AtomicBool>,
}

/// Whether the caller has had the signal ignored, as `nohup` does.
fn is_ignored(signal: i32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    mask.is_some_and(|mask| mask & (1 << (signal - 1)) != 0)
}

impl EarlyExit {
    pub(super) fn new() -> Result<Self> {
        let mut signals = vec![SIGINT, SIGTERM];
        signals.extend((!is_ignored(SIGHUP)).then_some(SIGHUP));
        let is_on = Arc::new(AtomicBool::new(true));
        for &signal in &signals {
            flag::register_conditional_shutdown(signal, 128 + signal, is_on.clone())?;
        }
        Ok(Self { signals, is_on })
    }

    /// From now on signals are inputs.
    pub(super) fn into_queue(mut self) -> Result<Queue> {
        let (sender, receiver) = mpsc::sync_channel(BACKLOG);
        self.signals.extend(
            [SIGWINCH]
                .into_iter()
                .chain((!is_ignored(SIGTSTP)).then_some(SIGTSTP)),
        );
        let (mut signals, inputs) = (Signals::new(self.signals)?, Inputs(sender.clone()));
        self.is_on.store(false, Ordering::SeqCst);
        thread::spawn(move || {
            for signal in signals.forever() {
                inputs.send(match signal {
                    SIGWINCH => Input::Resize,
                    SIGTSTP => Input::Suspend,
                    _ => Input::Event(Event::Signal(signal)),
                });
            }
        });
        Ok(Queue {
            inputs: Inputs(sender),
            receiver,
            start: Instant::now(),
        })
    }
}

pub(super) struct Queue {
    pub(super) inputs: Inputs,
    receiver: Receiver<Input>,
    start: Instant,
}

impl Queue {
    /// The time since the run's start, less that for which it was suspended.
    pub(super) fn now(&self) -> Duration {
        self.start.elapsed()
    }

    /// `None` at the deadline.
    pub(super) fn next(&self, deadline: Option<Duration>) -> Option<Input> {
        let left = deadline.map_or(Duration::MAX, |deadline| {
            deadline.saturating_sub(self.now())
        });
        self.receiver.recv_timeout(left).ok()
    }

    /// Stops this process, as Ctrl-Z does, and returns once it is continued.
    pub(super) fn suspend(&mut self) {
        let stopped = Instant::now();
        let _ = emulate_default_handler(SIGTSTP);
        self.start += stopped.elapsed();
    }

    /// Does work that may block, while no guest runs. A signal or the deadline abandons it.
    pub(super) fn wait_for<T: Send + 'static>(
        &mut self,
        deadline: Option<Duration>,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Abort> {
        let worker = thread::spawn(work);
        while !worker.is_finished() {
            match self.receiver.recv_timeout(POLL_INTERVAL) {
                Ok(Input::Event(Event::Signal(signal))) => return Err(Abort::signal(signal)),
                Ok(Input::Suspend) => self.suspend(),
                _ if deadline.is_some_and(|deadline| deadline <= self.now()) => {
                    return Err(Abort::new(TIMED_OUT, TIMEOUT_REACHED));
                }
                _ => {}
            }
        }
        Ok(worker
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    }
}
