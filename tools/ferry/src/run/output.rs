// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Merges what the guests print, without mixing their lines.

use ferry_protocol::stdio::Stream;
use std::io;

/// A line that grows beyond this is written in pieces.
const LONGEST_LINE: usize = 16 << 20;

pub(super) struct Merger<W> {
    write: W,
    /// What each guest's lines begin with.
    prefixes: Vec<String>,
    /// There is one writer and no prefix, so nothing need wait for the end of its line.
    is_plain: bool,
    /// The unfinished line of each guest's two streams.
    held: Vec<[Vec<u8>; 2]>,
    /// For each stream, the guest whose line has been written only in part.
    open: [Option<usize>; 2],
    /// The two streams are one file, and so have one line between them.
    is_one_file: bool,
}

impl<W: FnMut(Stream, &[u8]) -> io::Result<()>> Merger<W> {
    pub(super) fn new(write: W, prefixes: Vec<String>, writers: usize, is_one_file: bool) -> Self {
        let is_plain = writers <= 1 && prefixes.iter().all(String::is_empty);
        let held = vec![Default::default(); prefixes.len()];
        Self {
            write,
            prefixes,
            is_plain,
            held,
            open: [None; 2],
            is_one_file,
        }
    }

    fn open(&mut self, stream: Stream) -> &mut Option<usize> {
        &mut self.open[if self.is_one_file { 0 } else { stream as usize }]
    }

    fn emit(&mut self, guest: usize, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        let Some(&last) = bytes.last() else {
            return Ok(());
        };
        let before = std::mem::replace(self.open(stream), (last != b'\n').then_some(guest));
        if before.is_some_and(|other| other != guest) {
            (self.write)(stream, b"\n")?;
        }
        let prefix = self.prefixes[guest].as_bytes();
        if prefix.is_empty() {
            return (self.write)(stream, bytes);
        }
        let lines = bytes.split_inclusive(|&byte| byte == b'\n');
        let parts = lines
            .flat_map(|line| [prefix, line])
            .skip((before == Some(guest)).into());
        (self.write)(stream, &Vec::from_iter(parts).concat())
    }

    pub(super) fn add(&mut self, guest: usize, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        let held = &mut self.held[guest][stream as usize];
        let ready = match self.is_plain || held.len() > LONGEST_LINE {
            true => bytes.len(),
            false => bytes
                .iter()
                .rposition(|&byte| byte == b'\n')
                .map_or(0, |at| at + 1),
        };
        if ready == 0 {
            held.extend(bytes);
            return Ok(());
        }
        let mut lines = std::mem::replace(held, bytes[ready..].into());
        lines.extend(&bytes[..ready]);
        self.emit(guest, stream, &lines)
    }

    /// Writes a guest's lines that have not ended.
    pub(super) fn flush(&mut self, guest: usize) -> io::Result<()> {
        let [out, err] = std::mem::take(&mut self.held[guest]);
        self.emit(guest, Stream::Out, &out)
            .and(self.emit(guest, Stream::Err, &err))
    }

    pub(super) fn flush_all(&mut self) -> io::Result<()> {
        (0..self.held.len()).try_for_each(|guest| self.flush(guest))
    }

    /// Has what comes next begin a line, though it be from the same guest.
    pub(super) fn end_line(&mut self, stream: Stream) -> io::Result<()> {
        self.open(stream)
            .take()
            .map_or(Ok(()), |_| (self.write)(stream, b"\n"))
    }

    /// Ferry's own words are lost quietly if they cannot be written.
    pub(super) fn say(&mut self, words: &str) {
        let _ = self.end_line(Stream::Err);
        for line in words.split('\n') {
            let _ = (self.write)(Stream::Err, format!("ferry: {line}\n").as_bytes());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn merge(prefixes: &[&str], pieces: &[(usize, &[u8])]) -> String {
        let mut text = Vec::new();
        let write = |_, bytes: &[u8]| io::Write::write_all(&mut text, bytes);
        let names = prefixes.iter().map(|&prefix| prefix.into()).collect();
        let mut merger = Merger::new(write, names, prefixes.len(), false);
        pieces
            .iter()
            .for_each(|&(guest, bytes)| merger.add(guest, Stream::Out, bytes).unwrap());
        merger.flush_all().unwrap();
        String::from_utf8(text).unwrap()
    }

    #[test]
    fn unfinished_lines_are_kept_apart() {
        assert_eq!(merge(&["", ""], &[(0, b"a"), (1, b"b")]), "a\nb");
        assert_eq!(merge(&["", ""], &[(0, b"a"), (1, b"b\n")]), "b\na");
        assert_eq!(merge(&[""], &[(0, b"a"), (0, b"b")]), "ab");
        assert_eq!(
            merge(&["0: "], &[(0, b"a"), (0, b"b\n\nc")]),
            "0: ab\n0: \n0: c"
        );
    }

    #[test]
    fn lines_stay_whole_however_they_are_cut() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let texts = ["one\n\ntwo words\nlast", "1\n22\n333\n"];
            let (mut rests, mut pieces) = (texts.map(str::as_bytes), Vec::new());
            while rests.iter().any(|rest| !rest.is_empty()) {
                let guest = random.usize(..2);
                let (piece, rest) = rests[guest].split_at(random.usize(..=rests[guest].len()));
                rests[guest] = rest;
                pieces.push((guest, piece));
            }
            let merged = merge(&["a ", "b "], &pieces);
            for (prefix, text) in ["a ", "b "].into_iter().zip(texts) {
                let own = merged.lines().filter_map(|line| line.strip_prefix(prefix));
                assert!(own.eq(text.lines()), "seed {seed}: {merged:?}");
            }
        }
    }
}
