// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The files of `--trace` and `--pcap`. The guests go on when one cannot be written, but the run
//! must not then end as a success.

use anyhow::{Context, Result};
use ferry_protocol::stdio::{self, Blocking};
use parking_lot::Mutex;
use std::{
    fs::File,
    io::{self, ErrorKind, Write},
    path::Path,
};

/// What has gone wrong with this process's recordings.
static FAILURES: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Says which of this process's recordings have been cut short, and why.
pub fn failure() -> Option<String> {
    let failures = FAILURES.lock();
    (!failures.is_empty()).then(|| failures.join("; "))
}

/// A file that ends at its first failed write, so that it has no gaps.
pub(crate) struct Recording {
    /// `None` once a write has failed.
    file: Option<Blocking<File>>,
    /// The option and the path, for messages.
    name: String,
}

impl Recording {
    pub(crate) fn create(option: &str, path: &Path) -> Result<Self> {
        let file = stdio::create(path)
            .with_context(|| format!("{option}: cannot write {}", path.display()))?;
        Ok(Self {
            file: Some(file),
            name: format!("{option}: {}", path.display()),
        })
    }
}

impl Write for Recording {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some(file) = &mut self.file else {
            return Ok(bytes.len());
        };
        if let Err(why) = file.write_all(bytes) {
            self.file = None;
            let words = format!("{} is incomplete: {why}", self.name);
            // A pipe's reader, such as Wireshark or `head`, leaves once it has seen enough.
            if why.kind() == ErrorKind::BrokenPipe {
                print_notice!("{words}");
            } else {
                FAILURES.lock().push(words);
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
