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
    /// How long an idle send queue is still watched.
    pub(crate) linger: Duration,
    pub(crate) faults: Faults,
    pub(crate) trace: Option<Box<dyn Write + Send>>,
}

impl World {
    pub(crate) fn write_trace(&mut self, nic: usize, words: fmt::Arguments<'_>) {
        let (seconds, micros) = (self.now.as_secs(), self.now.subsec_micros());
        if let Some(trace) = &mut self.trace {
            // The writer reports its own errors; the guests go on without the line.
            let _ = writeln!(trace, "{seconds}.{micros:06} guest{nic} {words}");
        }
    }
}
