// SPDX-License-Identifier: GPL-2.0

//! Runs a command in a guest for someone at the other end of a channel.

use crate::wire::{self, FromGuest, Stream, Terminal, ToGuest};
use rustix::{
    event::{PollFd, PollFlags, poll},
    process::{Pid, PidfdFlags, ioctl_tiocsctty, pidfd_open, setsid},
    pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt},
    termios::{Winsize, tcsetwinsize},
};
use std::{
    ffi::OsString,
    fs::File,
    io::{self, BufRead, Read, Write},
    os::{fd::OwnedFd, unix::process::CommandExt, unix::process::ExitStatusExt},
    path::PathBuf,
    process::{Child, Command, Stdio},
    sync::Arc,
    thread,
};

pub(super) type Reply = Arc<dyn Fn(FromGuest) + Send + Sync>;

/// What every command of a guest starts with.
pub(super) struct Context {
    pub(super) environment: Vec<(&'static str, String)>,
    pub(super) directory: PathBuf,
}

struct Job {
    child: Child,
    outputs: Vec<(Stream, File)>,
}

fn resize(pty: &File, terminal: &Terminal) {
    let _ = tcsetwinsize(
        pty,
        Winsize { ws_row: terminal.rows, ws_col: terminal.columns, ws_xpixel: 0, ws_ypixel: 0 },
    );
}

fn file(descriptor: impl Into<OwnedFd>) -> File {
    descriptor.into().into()
}

/// Makes the command's input its controlling terminal.
#[expect(unsafe_code)]
fn take_terminal(command: &mut Command) {
    let take = || Ok(setsid().and_then(|_| ioctl_tiocsctty(rustix::stdio::stdin()))?);
    // SAFETY: Between fork and exec it makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(take) };
}

impl Job {
    /// Returns the job and its input.
    fn start(
        words: &[OsString],
        terminal: Option<&Terminal>,
        context: &Context,
    ) -> io::Result<(Self, Option<File>)> {
        let mut words = words.iter().map(OsString::as_os_str);
        let mut command = Command::new(words.next().unwrap_or_default());
        command
            .args(words)
            .env_clear()
            .envs(context.environment.iter().cloned())
            .current_dir(&context.directory);
        let (job, input) = if let Some(terminal) = terminal {
            let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
            let pty = file(openpt(flags)?);
            unlockpt(&pty)?;
            resize(&pty, terminal);
            let peer = ioctl_tiocgptpeer(&pty, flags)?;
            command
                .env("TERM", &terminal.name)
                .stdin(peer.try_clone()?)
                .stdout(peer.try_clone()?)
                .stderr(peer);
            take_terminal(&mut command);
            (
                Self { child: command.spawn()?, outputs: vec![(Stream::Out, pty.try_clone()?)] },
                Some(pty),
            )
        } else {
            // In a group of its own, so that `kill 0` in a script spares the agent.
            let mut child = command
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .process_group(0)
                .spawn()?;
            let outputs = [
                child.stdout.take().map(|out| (Stream::Out, file(out))),
                child.stderr.take().map(|err| (Stream::Err, file(err))),
            ];
            let input = child.stdin.take().map(file);
            (Self { child, outputs: outputs.into_iter().flatten().collect() }, input)
        };
        let _ = std::fs::write(format!("/proc/{}/oom_score_adj", job.child.id()), "0");
        Ok((job, input))
    }

    /// Passes on what one read gives, and says how much that was.
    fn relay(stream: Stream, mut output: &File, reply: &Reply) -> usize {
        let mut buffer = vec![0; 64 << 10];
        let length = output.read(&mut buffer).unwrap_or(0);
        buffer.truncate(length);
        if length > 0 {
            reply(FromGuest::Output(stream, buffer));
        }
        length
    }

    /// Passes on the output and the status. What the job leaves in the background may print on.
    fn follow(mut self, reply: &Reply) -> io::Result<()> {
        let mut process = Some(pidfd_open(Pid::from_child(&self.child), PidfdFlags::empty())?);
        while process.is_some() || !self.outputs.is_empty() {
            let mut watched: Vec<PollFd> =
                self.outputs.iter().map(|(_, output)| PollFd::new(output, PollFlags::IN)).collect();
            watched.extend(process.iter().map(|process| PollFd::new(process, PollFlags::IN)));
            rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
            let mut ready =
                watched.iter().map(|fd| !fd.revents().is_empty()).collect::<Vec<_>>().into_iter();
            self.outputs.retain(|(stream, output)| {
                ready.next() != Some(true) || Self::relay(*stream, output, reply) > 0
            });
            if ready.next() == Some(true) {
                process = None;
                for (stream, output) in &self.outputs {
                    let mut left = rustix::io::ioctl_fionread(output).unwrap_or(0) as usize;
                    while left > 0 {
                        left = left.saturating_sub(Self::relay(*stream, output, reply).max(1));
                    }
                }
                let status = self.child.wait()?;
                reply(FromGuest::Exit(
                    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8,
                ));
            }
        }
        Ok(())
    }
}

/// Starts the job that `channel` asks for and feeds it, until the channel ends or says `Finish`.
pub(super) fn serve(channel: &mut impl BufRead, reply: &Reply, context: &Context) {
    let mut input = None;
    while let Some(message) = wire::receive(channel) {
        match message {
            ToGuest::Start { command, terminal } => {
                match Job::start(&command, terminal.as_ref(), context) {
                    Ok((job, its_input)) => {
                        let reply = reply.clone();
                        thread::spawn(move || {
                            job.follow(&reply)
                                .map_err(|why| reply(FromGuest::Failed(why.to_string())))
                        });
                        input = its_input;
                    }
                    Err(why) => {
                        let name =
                            command.first().map(|name| name.to_string_lossy()).unwrap_or_default();
                        reply(FromGuest::Output(
                            Stream::Err,
                            format!("ferry: cannot run {name}: {why}\n").into(),
                        ));
                        reply(FromGuest::Exit(if why.kind() == io::ErrorKind::NotFound {
                            127
                        } else {
                            126
                        }));
                    }
                }
            }
            ToGuest::Input(bytes) => {
                drop(input.take_if(|input| bytes.is_empty() || input.write_all(&bytes).is_err()))
            }
            ToGuest::Resize(terminal) => input.iter().for_each(|pty| resize(pty, &terminal)),
            ToGuest::Finish | ToGuest::Boot(_) => return,
        }
    }
}
