// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The user's end of one command in a guest: its input, its output and its status.

use crate::{
    channel::{self, Window},
    stdio, terminal,
    wire::{CHUNK, FromJob, INPUT_WINDOW, OUTPUT_BATCH, ToJob},
};
use anyhow::{Context, Result};
use signal_hook::{
    consts::{SIGPIPE, SIGWINCH},
    iterator::Signals,
};
use std::{
    io::{BufReader, ErrorKind, Read, Write},
    sync::Arc,
    thread,
};

/// Starts a thread that passes standard input to `deliver`, no faster than the result lets it.
pub fn forward_input(deliver: impl Fn(ToJob) + Send + 'static) -> Arc<Window> {
    let window = Arc::new(Window::new(INPUT_WINDOW));
    let own = window.clone();
    thread::spawn(move || {
        let mut buffer = vec![0; CHUNK];
        loop {
            own.wait();
            let length = stdio::read(&mut buffer);
            own.take();
            deliver(ToJob::Input(buffer[..length].into()));
            if length == 0 {
                return;
            }
        }
    });
    window
}

/// Has the other end of a connection do `request`, and returns the status. `lost` is the error if
/// the connection breaks.
pub fn run(
    (reader, writer): (impl Read, impl Write + Send + 'static),
    request: ToJob,
    has_input: bool,
    lost: &str,
) -> Result<u8> {
    let has_terminal = matches!(&request, ToJob::Start(start) if start.terminal.is_some());
    let sender = channel::sender(writer);
    let send = move |message| drop(sender.send(message));
    send(request);
    let _raw = has_terminal.then(terminal::Raw::enter);
    if has_terminal {
        let (mut signals, send) = (Signals::new([SIGWINCH])?, send.clone());
        thread::spawn(move || {
            signals
                .forever()
                .filter_map(|_| terminal::describe())
                .map(ToJob::Resize)
                .for_each(send)
        });
    }
    let input = has_input.then(|| forward_input(send.clone()));
    if input.is_none() {
        send(ToJob::Input(Vec::new()));
    }
    let (mut reader, mut written) = (BufReader::new(reader), 0);
    loop {
        match channel::receive(&mut reader).with_context(|| lost.to_owned())? {
            FromJob::Output(stream, bytes) => {
                match stream.write(&bytes) {
                    Err(why) if why.kind() == ErrorKind::BrokenPipe => {
                        return Ok(128 + SIGPIPE as u8);
                    }
                    result => result.context("cannot write the command's output")?,
                }
                written += 1;
                if written % OUTPUT_BATCH == 0 {
                    send(ToJob::Written);
                }
            }
            FromJob::Read => input.iter().for_each(|window| window.give(1)),
            FromJob::Note(words) => print_notice!("{words}"),
            FromJob::Exit(status) => return Ok(status),
        }
    }
}
