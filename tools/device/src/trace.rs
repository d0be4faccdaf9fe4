// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The logging of the emulated NICs.
//!
//! The trace is the file of `--trace`, to which all NICs of a network write. Each NIC also keeps
//! its last few failures, so that `ferry run` can explain a failed program without a trace.

use parking_lot::Mutex;
use std::{cell::RefCell, collections::VecDeque, fmt, io::Write, sync::Arc, time::Duration};

/// How many of its latest failures a NIC keeps.
const MAX_RECENT_FAILURES: usize = 4;

/// Writes a line to the trace.
///
/// In `trace!(host, format, ...)`, `host` is a NIC's `Host`, or another value with the fields
/// `trace`, `now` and `name`. The remaining arguments are those of `format!`, and are evaluated
/// only if tracing is on.
macro_rules! trace {
    ($host:expr, $($format:tt)*) => {{
        let host = &$host;
        if let Some(trace) = &host.trace {
            trace.write(host.now, host.name, format_args!($($format)*));
        }
    }};
}

/// Writes a line to the trace, and adds the line to the [`RecentFailures`] of a NIC's `Host`.
macro_rules! failure {
    ($host:expr, $($format:tt)*) => {{
        let host = &$host;
        let text = format!($($format)*);
        trace!(host, "{text}");
        host.failures.add(host.now, text);
    }};
}

/// A NIC's name in messages: `guest1`, or `guest1.nic0` if each guest has several NICs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NicName {
    /// The guest's number.
    pub guest: usize,
    /// The NIC's number within its guest, or `None` if the guest has only one NIC or the NIC is not
    /// known.
    pub unit: Option<usize>,
}

impl fmt::Display for NicName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "guest{}", self.guest)?;
        if let Some(unit) = self.unit {
            write!(f, ".nic{unit}")?;
        }
        Ok(())
    }
}

/// A line that [`failure!`] has logged.
pub(crate) struct LoggedFailure {
    pub(crate) time: Duration,
    pub(crate) text: String,
}

/// A NIC's latest distinct failures, oldest first.
#[derive(Default)]
pub(crate) struct RecentFailures(RefCell<VecDeque<LoggedFailure>>);

impl RecentFailures {
    pub(crate) fn add(&self, time: Duration, text: String) {
        let mut failures = self.0.borrow_mut();
        // A failure that repeats must not push the others out.
        failures.retain(|earlier| earlier.text != text);
        if failures.len() == MAX_RECENT_FAILURES {
            failures.pop_front();
        }
        failures.push_back(LoggedFailure { time, text });
    }

    pub(crate) fn take(&self) -> VecDeque<LoggedFailure> {
        self.0.take()
    }
}

/// A shared handle to the writer of the trace.
#[derive(Clone)]
pub(crate) struct Trace(Arc<Mutex<Box<dyn Write + Send>>>);

impl Trace {
    pub(crate) fn new(writer: Box<dyn Write + Send>) -> Self {
        Self(Arc::new(Mutex::new(writer)))
    }

    /// Writes one line, in the form `SECONDS.MICROSECONDS NIC MESSAGE`.
    pub(crate) fn write(&self, now: Duration, name: NicName, message: fmt::Arguments<'_>) {
        let seconds = now.as_secs();
        let micros = now.subsec_micros();
        // The writer reports its own errors, and the guests go on without the line.
        let _ = writeln!(self.0.lock(), "{seconds}.{micros:06} {name} {message}");
    }
}
