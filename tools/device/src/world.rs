// SPDX-License-Identifier: GPL-2.0

//! What every part of the model shares: the time, the injected faults and the trace.

use crate::fault::Faults;
use std::{fmt, io::Write, time::Duration};

/// Writes a line to the trace. The arguments are evaluated only if there is one.
macro_rules! trace {
    ($world:expr, $nic:expr, $($words:tt)*) => {
        if $world.trace.is_some() {
            $world.write_trace($nic, format_args!($($words)*));
        }
    };
}

pub(crate) struct World {
    pub(crate) now: Duration,
    /// How long after its last work a queue is still watched without a pause.
    pub(crate) linger: Duration,
    /// When a polled doorbell last changed, or a request last had a turn.
    pub(crate) last_work: Duration,
    /// The number of NICs.
    pub(crate) nics: usize,
    pub(crate) faults: Faults,
    pub(crate) trace: Option<Box<dyn Write + Send>>,
}

impl World {
    /// A wait that lasts only until the model is next run.
    pub(crate) const NEXT_RUN: Duration = Duration::from_nanos(1);

    pub(crate) fn is_lingering(&self) -> bool {
        self.now - self.last_work < self.linger
    }

    pub(crate) fn write_trace(&mut self, nic: usize, words: fmt::Arguments<'_>) {
        let (seconds, micros) = (self.now.as_secs(), self.now.subsec_micros());
        if let Some(trace) = &mut self.trace {
            // The writer reports its own errors; the guests go on without the line.
            let _ = writeln!(trace, "{seconds}.{micros:06} guest{nic} {words}");
        }
    }
}
