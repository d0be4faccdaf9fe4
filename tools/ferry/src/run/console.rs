// SPDX-License-Identifier: GPL-2.0

//! Keeps and watches a guest's kernel log.

use super::Event;
use crate::wire::{LOG_END, Stream};
use parking_lot::Mutex;
use std::{
    collections::VecDeque,
    io::{BufRead, BufReader, Read},
    sync::Arc,
};

const KEPT_LINES: usize = 400;

/// How warnings, oopses and the reports of the debug kernel's checkers show.
const REPORTS: [&str; 7] = [
    "WARNING:",
    "BUG:",
    "Oops",
    "Kernel panic",
    "Call Trace:",
    "suspected memory leaks",
    "fault addr",
];

/// How the two drivers begin to say that a device has stopped serving, or serves again.
const DEVICE_NEWS: [&str; 6] = [
    "closing the admin queue: ",
    "stopping the device: ",
    "restarted the device ",
    "giving up on the device ",
    "The device didn't send any completion ",
    "the device cannot be stopped",
];

fn device_news(line: &str) -> Option<&str> {
    DEVICE_NEWS.iter().find_map(|start| Some(&line[line.find(start)?..]))
}

fn is_report(line: &str) -> bool {
    REPORTS.iter().any(|sign| line.contains(sign))
}

/// The latest lines.
#[derive(Clone, Default)]
pub(super) struct Log(Arc<Mutex<VecDeque<String>>>);

impl Log {
    /// Reads `source` to its end, and tells `notify` of the first report, of the last line, and
    /// of what becomes of the device.
    pub(super) fn follow(&self, rank: usize, source: impl Read, mut notify: impl FnMut(Event)) {
        let mut since_report = None;
        for line in BufReader::new(source).split(b'\n').map_while(Result::ok) {
            let line = String::from_utf8_lossy(&line).trim_end().to_owned();
            if line.ends_with(LOG_END) {
                notify(Event::LogEnd(rank));
                continue;
            }
            if let Some(news) = device_news(&line) {
                notify(Event::Device(rank, news.into()));
            }
            let first_report = since_report.is_none() && is_report(&line);
            since_report = since_report.map(|lines| lines + 1).or(first_report.then_some(0));
            // What follows a report must not push it out.
            if since_report.is_none_or(|lines| lines < KEPT_LINES * 3 / 4) {
                let mut lines = self.0.lock();
                lines.push_back(line);
                let excess = lines.len().saturating_sub(KEPT_LINES);
                lines.drain(..excess);
            }
            if first_report {
                notify(Event::Report(rank));
            }
        }
    }

    pub(super) fn first_report(&self) -> Option<String> {
        self.0.lock().iter().find(|line| is_report(line)).cloned()
    }

    pub(super) fn show(&self, guest: &str) {
        let text: String = self.0.lock().iter().flat_map(|line| [line, "\n"]).collect();
        say!("the kernel log of {guest} ends:");
        let _ = Stream::Err.write(text.as_bytes());
    }
}
