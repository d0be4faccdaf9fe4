// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! *Recordings*: the files of `--trace` and `--pcap`. If one cannot be written, the guests go on,
//! but `ferry run` must not end as a success.

use anyhow::{Context, Result};
use ferry_protocol::stdio::{self, Blocking};
use parking_lot::Mutex;
use std::{
    fs::File,
    io::{self, ErrorKind, Write},
    path::Path,
};

/// A message for each of this process's recordings that is incomplete.
static FAILURES: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Returns a message that tells which of this process's recordings are incomplete, and why. Returns
/// `None` if all are complete.
pub fn failure() -> Option<String> {
    let failures = FAILURES.lock();
    (!failures.is_empty()).then(|| failures.join("; "))
}

/// A file that ends at its first failed write, so that it has no gaps. Its writer gets no error:
/// [`failure`] reports the error instead.
pub(crate) struct Recording {
    /// `None` once a write has failed.
    file: Option<Blocking<File>>,
    /// The option and the path, for messages.
    name: String,
}

impl Recording {
    /// Creates the file at `path`, which the user has given with the command-line `option`.
    pub(crate) fn create(option: &str, path: &Path) -> Result<Self> {
        let file = stdio::create(path)
            .with_context(|| format!("{option}: cannot write {}", path.display()))?;
        Ok(Self {
            file: Some(file),
            name: format!("{option}: {}", path.display()),
        })
    }

    fn stop(&mut self, error: &io::Error) {
        self.file = None;
        let message = format!("{} is incomplete: {error}", self.name);
        // The reader of a pipe, such as Wireshark or `head`, leaves once it has seen enough. A
        // closed pipe does not make `ferry run` fail.
        if error.kind() == ErrorKind::BrokenPipe {
            print_notice!("{message}");
        } else {
            FAILURES.lock().push(message);
        }
    }
}

impl Write for Recording {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if let Some(file) = &mut self.file {
            if let Err(error) = file.write_all(bytes) {
                self.stop(&error);
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
