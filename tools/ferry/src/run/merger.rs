// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Merges the output of several guests into the standard output and standard error of `ferry run`,
//! without mixing their lines. A `guest` is always the guest's index in the run.

use ferry_protocol::stdio::Stream;
use std::{io, mem};

/// A line that grows beyond this length is written in parts.
const MAX_LINE_LEN: usize = 16 << 20;

/// One value for standard output, and one for standard error.
#[derive(Clone, Default)]
struct PerStream<T> {
    stdout: T,
    stderr: T,
}

impl<T> PerStream<T> {
    fn get_mut(&mut self, stream: Stream) -> &mut T {
        match stream {
            Stream::Out => &mut self.stdout,
            Stream::Err => &mut self.stderr,
        }
    }
}

/// How a [`Merger`] lays its output out.
pub(super) struct Layout {
    /// The text that begins each line of each guest. It is empty without `--prefix`.
    pub(super) prefixes: Vec<String>,
    /// How many guests run a command, and so can write output.
    pub(super) writer_count: usize,
    /// Whether both streams go to the same file, so that an unfinished line on one affects the
    /// other.
    pub(super) stderr_is_stdout: bool,
}

/// Holds each guest's output back until a line is complete, and passes whole lines to `write`.
pub(super) struct Merger<W> {
    write: W,
    layout: Layout,
    /// With one writer and no prefix, nothing has to wait for the end of its line.
    is_unbuffered: bool,
    /// For each guest, the start of a line that has not been written yet.
    pending: Vec<PerStream<Vec<u8>>>,
    /// The guest whose line has been written only in part, if there is one.
    unfinished_by: PerStream<Option<usize>>,
}

impl<W: FnMut(Stream, &[u8]) -> io::Result<()>> Merger<W> {
    pub(super) fn new(write: W, layout: Layout) -> Self {
        let has_prefixes = layout.prefixes.iter().any(|prefix| !prefix.is_empty());
        Self {
            write,
            is_unbuffered: layout.writer_count <= 1 && !has_prefixes,
            pending: vec![PerStream::default(); layout.prefixes.len()],
            unfinished_by: PerStream::default(),
            layout,
        }
    }

    /// Returns the entry of `unfinished_by` for the file that `stream` goes to.
    fn unfinished_by(&mut self, stream: Stream) -> &mut Option<usize> {
        if self.layout.stderr_is_stdout {
            &mut self.unfinished_by.stdout
        } else {
            self.unfinished_by.get_mut(stream)
        }
    }

    /// Writes a guest's bytes with their prefixes, after ending any other guest's unfinished line.
    fn emit(&mut self, guest: usize, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        let previous_writer = *self.unfinished_by(stream);
        *self.unfinished_by(stream) = if bytes.ends_with(b"\n") {
            None
        } else {
            Some(guest)
        };
        let continues_line = previous_writer == Some(guest);
        if previous_writer.is_some() && !continues_line {
            (self.write)(stream, b"\n")?;
        }

        let prefix = self.layout.prefixes[guest].as_bytes();
        if prefix.is_empty() {
            return (self.write)(stream, bytes);
        }
        let mut prefixed = Vec::new();
        for (index, line) in bytes.split_inclusive(|&byte| byte == b'\n').enumerate() {
            if index > 0 || !continues_line {
                prefixed.extend_from_slice(prefix);
            }
            prefixed.extend_from_slice(line);
        }
        (self.write)(stream, &prefixed)
    }

    /// Takes more of a guest's output, and writes the lines that it completes.
    pub(super) fn add(&mut self, guest: usize, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        let pending = self.pending[guest].get_mut(stream);
        let ready_len = if self.is_unbuffered || pending.len() > MAX_LINE_LEN {
            bytes.len()
        } else {
            let last_newline = bytes.iter().rposition(|&byte| byte == b'\n');
            last_newline.map_or(0, |position| position + 1)
        };
        let (ready, remainder) = bytes.split_at(ready_len);
        if ready.is_empty() {
            pending.extend_from_slice(remainder);
            return Ok(());
        }
        let mut lines = mem::take(pending);
        lines.extend_from_slice(ready);
        pending.extend_from_slice(remainder);
        self.emit(guest, stream, &lines)
    }

    /// Writes a guest's incomplete lines. Both streams are written, even if the first write fails.
    pub(super) fn flush(&mut self, guest: usize) -> io::Result<()> {
        let pending = mem::take(&mut self.pending[guest]);
        let stdout_result = self.emit(guest, Stream::Out, &pending.stdout);
        let stderr_result = self.emit(guest, Stream::Err, &pending.stderr);
        stdout_result.and(stderr_result)
    }

    pub(super) fn flush_all(&mut self) -> io::Result<()> {
        for guest in 0..self.pending.len() {
            self.flush(guest)?;
        }
        Ok(())
    }

    /// Writes a newline if the last line on `stream` is unfinished.
    pub(super) fn end_line(&mut self, stream: Stream) -> io::Result<()> {
        match self.unfinished_by(stream).take() {
            Some(_guest) => (self.write)(stream, b"\n"),
            None => Ok(()),
        }
    }

    /// Writes lines of Ferry's own to standard error. Failing to write them does not fail the run.
    pub(super) fn print_notice(&mut self, text: &str) {
        let _ = self.end_line(Stream::Err);
        for line in text.split('\n') {
            let _ = (self.write)(Stream::Err, format!("ferry: {line}\n").as_bytes());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;

    /// Merges `chunks`, each a guest's index and its bytes, from guests that have these `prefixes`.
    fn merge(prefixes: &[&str], chunks: &[(usize, &[u8])]) -> String {
        let layout = Layout {
            prefixes: prefixes.iter().map(|&prefix| prefix.into()).collect(),
            writer_count: prefixes.len(),
            stderr_is_stdout: false,
        };
        let mut output = Vec::new();
        let mut merger = Merger::new(|_stream, bytes: &[u8]| output.write_all(bytes), layout);
        for &(guest, bytes) in chunks {
            merger.add(guest, Stream::Out, bytes).unwrap();
        }
        merger.flush_all().unwrap();
        String::from_utf8(output).unwrap()
    }

    #[test]
    fn unfinished_lines_of_different_guests_are_kept_apart() {
        assert_eq!(merge(&["", ""], &[(0, b"a"), (1, b"b")]), "a\nb");
        assert_eq!(merge(&["", ""], &[(0, b"a"), (1, b"b\n")]), "b\na");
        assert_eq!(merge(&[""], &[(0, b"a"), (0, b"b")]), "ab");
        let prefixed = merge(&["0: "], &[(0, b"a"), (0, b"b\n\nc")]);
        assert_eq!(prefixed, "0: ab\n0: \n0: c");
    }

    #[test]
    fn lines_stay_whole_however_the_output_is_split() {
        let prefixes = ["a ", "b "];
        let texts = ["one\n\ntwo words\nlast", "1\n22\n333\n"];
        // Each seed cuts the texts into other chunks. The number of seeds is arbitrary.
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut unsent = texts.map(str::as_bytes);
            let mut chunks = Vec::new();
            while unsent.iter().any(|bytes| !bytes.is_empty()) {
                let guest = rng.usize(..unsent.len());
                let length = rng.usize(..=unsent[guest].len());
                let (chunk, remainder) = unsent[guest].split_at(length);
                chunks.push((guest, chunk));
                unsent[guest] = remainder;
            }

            let merged = merge(&prefixes, &chunks);
            for (prefix, text) in prefixes.into_iter().zip(texts) {
                let guest_lines = merged.lines().filter_map(|line| line.strip_prefix(prefix));
                assert!(guest_lines.eq(text.lines()), "seed {seed}: {merged:?}");
            }
        }
    }
}
