// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A job: one command that the agent runs for a client, with its input, output and exit status.
//!
//! The client is the launcher, or a `ferry-rsh` or `ferry-wait` in some guest. A job is driven by
//! the client's [`ToJob`] messages, and answers with [`FromJob`] messages from threads of its own.
//!
//! The *launcher* is the `ferry` process on the host that supervises the guests, and the *agent* is
//! the process that runs commands for it in each guest. A *share* is a directory of the host that
//! `--share` mounts in the guests.

mod process;
mod user;

pub(crate) use user::User;

use crate::ports;
use ferry_protocol::{
    FAILED, channel,
    credits::Credits,
    stdio::Stream,
    wire::{FromJob, OUTPUT_ACK_BATCH, OUTPUT_CREDITS, Share, Start, ToJob},
};
use parking_lot::Mutex;
use process::Process;
use rustix::process::{Pid, Signal, kill_process_group};
use serde::Serialize;
use std::{
    ffi::OsString,
    fs::File,
    io::{self, Write},
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::Duration,
};

const PORT_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Sends messages to a client, from any thread. A message to a client that has gone is dropped.
pub(crate) struct Reply<T>(Arc<dyn Fn(T) + Send + Sync>);

impl<T> Clone for Reply<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Reply<T> {
    pub(crate) fn new(send: impl Fn(T) + Send + Sync + 'static) -> Self {
        Self(Arc::new(send))
    }

    /// Returns a `Reply` that writes each message to `stream`.
    pub(crate) fn to_stream(stream: impl Write + Send + 'static) -> Self
    where
        T: Serialize,
    {
        let stream = Mutex::new(stream);
        Self::new(move |message| {
            let _ = channel::send(&mut *stream.lock(), &message);
        })
    }

    pub(crate) fn send(&self, message: T) {
        (self.0)(message);
    }
}

/// What all jobs of a guest share.
pub(crate) struct JobContext {
    /// The default environment of a command.
    pub(crate) environment: Vec<(OsString, OsString)>,
    pub(crate) shares: Vec<Share>,
    /// Whether the command of `ferry run` has exited with an error in this guest.
    pub(crate) main_command_failed: AtomicBool,
}

impl JobContext {
    /// Returns `requested` if it lies in a share, or else the first share, or else the superuser's
    /// home.
    fn working_directory<'a>(&'a self, requested: Option<&'a Path>) -> &'a Path {
        if let Some(dir) = requested {
            if self.shares.iter().any(|share| dir.starts_with(&share.path)) {
                return dir;
            }
        }
        match self.shares.first() {
            Some(share) => &share.path,
            None => Path::new("/root"),
        }
    }
}

/// Returns the exit status that a shell gives for a command that it cannot execute.
pub(crate) fn exec_failure_status(error: &io::Error) -> u8 {
    const NOT_EXECUTABLE: u8 = 126;
    const NOT_FOUND: u8 = 127;
    match error.kind() {
        io::ErrorKind::NotFound => NOT_FOUND,
        _ => NOT_EXECUTABLE,
    }
}

/// The agent's handle on a job. Dropping it closes the command's input and ends the flow control of
/// its output, but does not kill the command.
pub(crate) struct Job {
    reply: Reply<FromJob>,
    /// The user to run as. `None` is the superuser, which the agent runs as.
    user: Option<User>,
    /// How many more messages of output may be sent before the client acknowledges some.
    output_credits: Arc<Credits>,
    /// The queue of the thread that writes to the command's standard input.
    input: Option<mpsc::Sender<Vec<u8>>>,
    /// The master side of the command's pseudo-terminal, if it has one.
    pty: Option<File>,
    /// `None` if the command has not been started.
    process_group: Option<Pid>,
    /// Set when the command has exited or the job has been dropped.
    is_finished: Arc<AtomicBool>,
}

/// Starts a thread that writes chunks to a command's standard input, which may block forever.
/// An empty chunk closes the input.
fn spawn_input_writer(mut stdin: File, reply: Reply<FromJob>) -> mpsc::Sender<Vec<u8>> {
    let (sender, chunks) = mpsc::channel::<Vec<u8>>();
    thread::spawn(move || -> io::Result<()> {
        for chunk in chunks {
            if chunk.is_empty() {
                break;
            }
            stdin.write_all(&chunk)?;
            reply.send(FromJob::InputAck);
        }
        Ok(())
    });
    sender
}

impl Job {
    pub(crate) fn new(reply: Reply<FromJob>, user: Option<User>) -> Self {
        Self {
            reply,
            user,
            output_credits: Arc::new(Credits::new(OUTPUT_CREDITS)),
            input: None,
            pty: None,
            process_group: None,
            is_finished: Arc::default(),
        }
    }

    /// Handles one message from the client, without waiting for the command.
    pub(crate) fn handle(&mut self, message: ToJob, context: &Arc<JobContext>) {
        match message {
            ToJob::Start(start) => self.start(&start, context),
            ToJob::AwaitPort(port) => self.await_port(port, context.clone()),
            ToJob::Input(bytes) => {
                if let Some(input) = &self.input {
                    let _ = input.send(bytes);
                }
            }
            ToJob::Resize(terminal) => {
                if let Some(pty) = &self.pty {
                    process::resize(pty, &terminal);
                }
            }
            ToJob::OutputAck => self.output_credits.grant(OUTPUT_ACK_BATCH),
            ToJob::HangUp => self.kill(),
        }
    }

    /// Kills the command if it is still running. The background processes of a command that has
    /// already exited keep running.
    fn kill(&self) {
        if self.is_finished.load(Relaxed) {
            return;
        }
        if let Some(group) = self.process_group {
            let _ = kill_process_group(group, Signal::KILL);
        }
    }

    /// Returns the function to call with the command's exit status.
    fn exit_handler(&self, start: &Start, context: Arc<JobContext>) -> impl Fn(u8) + use<> {
        let is_main = start.is_main;
        let is_finished = self.is_finished.clone();
        let reply = self.reply.clone();
        move |status| {
            if is_main && status != 0 {
                context.main_command_failed.store(true, Relaxed);
            }
            is_finished.store(true, Relaxed);
            reply.send(FromJob::Exit(status));
        }
    }

    fn start(&mut self, start: &Start, context: &Arc<JobContext>) {
        let on_exit = self.exit_handler(start, context.clone());
        let (process, stdin) = match Process::spawn(start, context, self.user.as_ref()) {
            Ok(spawned) => spawned,
            Err(error) => {
                let program = start.command.first().cloned().unwrap_or_default();
                let text = format!("ferry: cannot run {}: {error}\n", program.to_string_lossy());
                self.reply.send(FromJob::Output(Stream::Err, text.into()));
                on_exit(exec_failure_status(&error));
                return;
            }
        };
        self.process_group = Some(process.pid());
        if start.terminal.is_some() {
            self.pty = stdin.try_clone().ok();
        }
        self.input = Some(spawn_input_writer(stdin, self.reply.clone()));

        let reply = self.reply.clone();
        let credits = self.output_credits.clone();
        thread::spawn(move || {
            if let Err(error) = process.relay(&reply, &credits, &on_exit) {
                reply.send(FromJob::Notice(format!("lost the command: {error}")));
                on_exit(FAILED);
            }
        });
    }

    /// Starts a thread that ends the job once something listens on the TCP or RDMA CM `port`, as
    /// `ferry-wait` needs. The job exits with status 1 instead if the command of `ferry run`, which
    /// was to open the port, has failed in this guest.
    fn await_port(&self, port: u16, context: Arc<JobContext>) {
        let reply = self.reply.clone();
        let is_finished = self.is_finished.clone();
        thread::spawn(move || {
            while !is_finished.load(Relaxed) {
                if ports::is_listening(port) {
                    reply.send(FromJob::Exit(0));
                    return;
                }
                if context.main_command_failed.load(Relaxed) {
                    let uname = rustix::system::uname();
                    let host = uname.nodename().to_string_lossy();
                    let text = format!("{host}'s command has failed, and port {port} is not open");
                    reply.send(FromJob::Notice(text));
                    reply.send(FromJob::Exit(1));
                    return;
                }
                thread::sleep(PORT_POLL_INTERVAL);
            }
        });
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.is_finished.store(true, Relaxed);
        self.output_credits.grant_unlimited();
    }
}
