// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Runs a command in a guest for someone at the other end of a channel.

mod process;
mod user;

pub(super) use user::User;

use super::ports;
use ferry_protocol::{
    FAILED,
    channel::Window,
    stdio::Stream,
    wire::{FromJob, OUTPUT_BATCH, OUTPUT_WINDOW, Share, Start, ToJob},
};
use process::Process;
use rustix::process::{Pid, Signal, kill_process_group};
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

const PORT_INTERVAL: Duration = Duration::from_millis(50);

pub(super) type Reply<T> = Arc<dyn Fn(T) + Send + Sync>;

/// What every command of a guest starts with.
pub(super) struct Context {
    pub(super) environment: Vec<(OsString, OsString)>,
    pub(super) shares: Vec<Share>,
    /// The run's command has ended here, and not with 0.
    pub(super) has_failed: AtomicBool,
}

impl Context {
    fn directory<'a>(&'a self, wanted: Option<&'a Path>) -> &'a Path {
        let is_shared = |dir: &&Path| self.shares.iter().any(|share| dir.starts_with(&share.path));
        let first = self.shares.first().map(|share| share.path.as_path());
        wanted
            .filter(is_shared)
            .or(first)
            .unwrap_or(Path::new("/root"))
    }
}

/// When it is dropped, the command's input ends, and its output is no longer held back.
pub(super) struct Job {
    reply: Reply<FromJob>,
    /// `None` for the agent's own, which is root.
    user: Option<User>,
    window: Arc<Window>,
    input: Option<mpsc::Sender<Vec<u8>>>,
    pty: Option<File>,
    group: Option<Pid>,
    /// The command has ended, or the job has been dropped.
    is_over: Arc<AtomicBool>,
}

/// Starts a thread that writes to `input`, which a command may never read.
fn feed(mut input: File, reply: Reply<FromJob>) -> mpsc::Sender<Vec<u8>> {
    let (sender, chunks) = mpsc::channel::<Vec<u8>>();
    thread::spawn(move || {
        let mut chunks = chunks.into_iter().take_while(|bytes| !bytes.is_empty());
        chunks.try_for_each(|bytes| input.write_all(&bytes).map(|()| reply(FromJob::Read)))
    });
    sender
}

impl Job {
    pub(super) fn new(reply: Reply<FromJob>, user: Option<User>) -> Self {
        let (window, is_over) = (Arc::new(Window::new(OUTPUT_WINDOW)), Arc::default());
        Self {
            reply,
            user,
            window,
            input: None,
            pty: None,
            group: None,
            is_over,
        }
    }

    fn start(&mut self, start: &Start, context: &Arc<Context>) {
        let (reply, is_over, own) = (self.reply.clone(), self.is_over.clone(), context.clone());
        let is_main = start.is_main;
        let end = move |status: u8| {
            own.has_failed.fetch_or(is_main && status != 0, Relaxed);
            is_over.store(true, Relaxed);
            reply(FromJob::Exit(status));
        };
        let (reply, window) = (self.reply.clone(), self.window.clone());
        match Process::start(start, context, self.user.as_ref()) {
            Ok((process, input)) => {
                self.group = Some(process.id());
                self.pty = start.terminal.as_ref().and_then(|_| input.try_clone().ok());
                self.input = Some(feed(input, reply.clone()));
                thread::spawn(move || {
                    if let Err(why) = process.follow(&reply, &window, &end) {
                        reply(FromJob::Note(format!("lost the command: {why}")));
                        end(FAILED);
                    }
                });
            }
            Err(why) => {
                let name = start
                    .command
                    .first()
                    .map(|it| it.to_string_lossy())
                    .unwrap_or_default();
                let words = format!("ferry: cannot run {name}: {why}\n");
                reply(FromJob::Output(Stream::Err, words.into()));
                end(if why.kind() == io::ErrorKind::NotFound {
                    127
                } else {
                    126
                });
            }
        }
    }

    fn await_port(&self, port: u16, context: Arc<Context>) {
        let (reply, is_over) = (self.reply.clone(), self.is_over.clone());
        thread::spawn(move || {
            while !is_over.load(Relaxed) {
                if ports::is_listening(port) {
                    return reply(FromJob::Exit(0));
                } else if context.has_failed.load(Relaxed) {
                    let name = rustix::system::uname()
                        .nodename()
                        .to_string_lossy()
                        .into_owned();
                    let words = format!("{name}'s command has failed, and port {port} is not open");
                    reply(FromJob::Note(words));
                    return reply(FromJob::Exit(1));
                }
                thread::sleep(PORT_INTERVAL);
            }
        });
    }

    pub(super) fn handle(&mut self, message: ToJob, context: &Arc<Context>) {
        match message {
            ToJob::Start(start) => self.start(&start, context),
            ToJob::AwaitPort(port) => self.await_port(port, context.clone()),
            ToJob::Input(bytes) => drop(self.input.as_ref().map(|input| input.send(bytes))),
            ToJob::Resize(size) => self.pty.iter().for_each(|pty| process::resize(pty, &size)),
            ToJob::Written => self.window.give(OUTPUT_BATCH),
            ToJob::HangUp => {
                let running = self.group.filter(|_| !self.is_over.load(Relaxed));
                let _ = running.map(|group| kill_process_group(group, Signal::KILL));
            }
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.is_over.store(true, Relaxed);
        self.window.open();
    }
}
