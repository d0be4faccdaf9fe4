// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The trace, which all NICs of a network write to, and the failures that each keeps without one.

use parking_lot::Mutex;
use std::{cell::RefCell, collections::VecDeque, fmt, io::Write, sync::Arc, time::Duration};

/// How many of its latest failures a NIC keeps.
const KEPT_FAILURES: usize = 4;

/// Writes a line for what has the fields `trace`, `now` and `name`. The arguments are evaluated
/// only if there is a trace.
macro_rules! trace {
    ($host:expr, $($words:tt)*) => {{
        let host = &$host;
        if let Some(trace) = &host.trace {
            trace.write(host.now, host.name, format_args!($($words)*));
        }
    }};
}

/// The same for a failure, which a NIC's `Host` also keeps.
macro_rules! failure {
    ($host:expr, $($words:tt)*) => {{
        let (host, text) = (&$host, format!($($words)*));
        trace!(host, "{text}");
        host.failures.add(host.now, text);
    }};
}

/// Which NIC of which guest. It reads `guest1`, or `guest1.nic0` where guests have several.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NicName {
    /// The guest's number.
    pub guest: usize,
    /// The NIC's number in its guest, if that has several.
    pub unit: Option<usize>,
}

impl fmt::Display for NicName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "guest{}", self.guest)?;
        self.unit.map_or(Ok(()), |unit| write!(f, ".nic{unit}"))
    }
}

/// A NIC's latest failures, each with its time.
#[derive(Default)]
pub(crate) struct Failures(RefCell<VecDeque<(Duration, String)>>);

impl Failures {
    pub(crate) fn add(&self, now: Duration, text: String) {
        let mut kept = self.0.borrow_mut();
        kept.retain(|(_, earlier)| *earlier != text);
        if kept.len() == KEPT_FAILURES {
            kept.pop_front();
        }
        kept.push_back((now, text));
    }

    pub(crate) fn take(&self) -> VecDeque<(Duration, String)> {
        self.0.take()
    }
}

#[derive(Clone)]
pub(crate) struct Trace(Arc<Mutex<Box<dyn Write + Send>>>);

impl Trace {
    pub(crate) fn new(writer: Box<dyn Write + Send>) -> Self {
        Self(Arc::new(Mutex::new(writer)))
    }

    pub(crate) fn write(&self, now: Duration, name: NicName, words: fmt::Arguments<'_>) {
        let (seconds, micros) = (now.as_secs(), now.subsec_micros());
        // The writer reports its own errors; the guests go on without the line.
        let _ = writeln!(self.0.lock(), "{seconds}.{micros:06} {name} {words}");
    }
}
