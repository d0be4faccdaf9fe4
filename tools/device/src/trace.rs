// SPDX-License-Identifier: GPL-2.0

//! The trace, which all NICs of a network write to.

use parking_lot::Mutex;
use std::{fmt, io::Write, sync::Arc, time::Duration};

/// Writes a line for what has the fields `trace`, `now` and `guest`. The arguments are evaluated
/// only if there is a trace.
macro_rules! trace {
    ($host:expr, $($words:tt)*) => {{
        let host = &$host;
        if let Some(trace) = &host.trace {
            trace.write(host.now, host.guest, format_args!($($words)*));
        }
    }};
}

#[derive(Clone)]
pub(crate) struct Trace(Arc<Mutex<Box<dyn Write + Send>>>);

impl Trace {
    pub(crate) fn new(writer: Box<dyn Write + Send>) -> Self {
        Self(Arc::new(Mutex::new(writer)))
    }

    pub(crate) fn write(&self, now: Duration, guest: usize, words: fmt::Arguments<'_>) {
        let (seconds, micros) = (now.as_secs(), now.subsec_micros());
        // The writer reports its own errors; the guests go on without the line.
        let _ = writeln!(self.0.lock(), "{seconds}.{micros:06} guest{guest} {words}");
    }
}
