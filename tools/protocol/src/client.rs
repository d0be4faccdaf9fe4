// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The user's end of a command that runs in a guest.
//!
//! `ferry on`, `ferry-rsh` and `ferry-wait` use this module to connect their own standard streams
//! to the remote command, and to get its exit status. The protocol calls such a command a *job*.

use crate::{
    channel,
    credits::Credits,
    signal_status, stdio, terminal,
    wire::{FromJob, INPUT_CREDITS, MAX_CHUNK_LEN, OUTPUT_ACK_BATCH, Terminal, ToJob},
};
use anyhow::{Context, Result};
use signal_hook::{
    consts::{SIGPIPE, SIGWINCH},
    iterator::Signals,
};
use std::{
    io::{self, BufReader, ErrorKind, IsTerminal, Read, Write},
    sync::Arc,
    thread,
};

/// What a remote command reads as its standard input.
#[derive(Clone, Copy, PartialEq)]
pub enum Stdin {
    /// This process's standard input.
    Forward,
    /// Nothing: the command sees the end of file at once.
    Empty,
}

impl Stdin {
    /// Chooses the input of a command that gets the pseudo-terminal `terminal`, or none.
    ///
    /// The user's terminal is read only for an interactive shell. Reading it for any other command
    /// would stop a `ferry` that runs in the background, with `SIGTTIN`.
    pub fn for_command(terminal: Option<&Terminal>) -> Self {
        if terminal.is_none() && io::stdin().is_terminal() {
            Self::Empty
        } else {
            Self::Forward
        }
    }
}

/// Starts a thread that reads standard input, and passes it to `send` as [`ToJob::Input`].
///
/// The thread spends one of the returned credits on each message. The caller must grant one back
/// for each [`FromJob::InputAck`].
pub fn forward_stdin(send: impl Fn(ToJob) + Send + 'static) -> Arc<Credits> {
    let credits = Arc::new(Credits::new(INPUT_CREDITS));
    let thread_credits = credits.clone();
    thread::spawn(move || {
        let mut buffer = vec![0; MAX_CHUNK_LEN];
        loop {
            thread_credits.wait();
            let length = stdio::read(&mut buffer);
            thread_credits.consume();
            send(ToJob::Input(buffer[..length].into()));
            if length == 0 {
                return;
            }
        }
    });
    credits
}

/// Starts a thread that passes each new size of the user's terminal to `send`.
fn forward_resizes(send: impl Fn(ToJob) + Send + 'static) -> Result<()> {
    let mut signals = Signals::new([SIGWINCH])?;
    thread::spawn(move || {
        for _ in signals.forever() {
            if let Some(terminal) = terminal::current() {
                send(ToJob::Resize(terminal));
            }
        }
    });
    Ok(())
}

/// Sends `request`, the job's first message, over a connection, relays the job's streams, and
/// returns the job's exit status.
///
/// `reader` and `writer` are the connection's two directions. If the connection breaks, the error
/// is `disconnect_message`.
pub fn run(
    reader: impl Read,
    writer: impl Write + Send + 'static,
    request: ToJob,
    stdin: Stdin,
    disconnect_message: &str,
) -> Result<u8> {
    let has_terminal = matches!(&request, ToJob::Start(start) if start.terminal.is_some());
    let sender = channel::spawn_sender(writer);
    let send = move |message| {
        // The loop below notices a broken connection.
        let _ = sender.send(message);
    };
    send(request);

    let _raw_mode = if has_terminal {
        let raw_mode = terminal::RawMode::enter();
        forward_resizes(send.clone())?;
        Some(raw_mode)
    } else {
        None
    };
    let input_credits = match stdin {
        Stdin::Forward => Some(forward_stdin(send.clone())),
        Stdin::Empty => {
            send(ToJob::END_OF_INPUT);
            None
        }
    };

    let mut reader = BufReader::new(reader);
    let mut chunks_written = 0;
    loop {
        let message =
            channel::receive(&mut reader).with_context(|| disconnect_message.to_owned())?;
        match message {
            FromJob::Output(stream, bytes) => {
                match stream.write(&bytes) {
                    Err(error) if error.kind() == ErrorKind::BrokenPipe => {
                        return Ok(signal_status(SIGPIPE));
                    }
                    result => result.context("cannot write the command's output")?,
                }
                chunks_written += 1;
                if chunks_written % OUTPUT_ACK_BATCH == 0 {
                    send(ToJob::OutputAck);
                }
            }
            FromJob::InputAck => {
                if let Some(credits) = &input_credits {
                    credits.grant(1);
                }
            }
            FromJob::Notice(text) => print_notice!("{text}"),
            FromJob::Exit(status) => return Ok(status),
        }
    }
}
