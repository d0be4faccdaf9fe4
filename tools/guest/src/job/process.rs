// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A job's process: starting it, and passing on its output and its status.

use super::{Context, Reply, User};
use ferry_protocol::{
    channel::Window,
    stdio::Stream,
    wire::{CHUNK, FromJob, Start, Terminal},
};
use rustix::{
    event::{PollFd, PollFlags, poll},
    fs::{Mode, OFlags},
    pipe::fcntl_setpipe_size,
    process::{Pid, PidfdFlags, ioctl_tiocsctty, pidfd_open, setsid},
    pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt},
    termios::{Winsize, tcsetwinsize},
};
use std::{
    fs::File,
    io::{self, Read},
    os::{fd::OwnedFd, unix::process::CommandExt, unix::process::ExitStatusExt},
    path::Path,
    process::{Child, Command, Stdio},
};

pub(super) struct Process {
    child: Child,
    outputs: Vec<(Stream, File)>,
}

pub(super) fn resize(pty: &File, terminal: &Terminal) {
    let _ = tcsetwinsize(
        pty,
        Winsize {
            ws_row: terminal.rows,
            ws_col: terminal.columns,
            ws_xpixel: 0,
            ws_ypixel: 0,
        },
    );
}

fn file(descriptor: impl Into<OwnedFd>) -> File {
    descriptor.into().into()
}

/// Gives the command a session of its own, so that `kill 0` in a script spares the agent, and takes
/// the agent's shelter from the OOM killer away before it can have children. Last, it becomes
/// `user`.
#[expect(unsafe_code)]
fn detach(command: &mut Command, has_terminal: bool, user: Option<&User>) {
    let switch_user = user.map(User::switcher);
    let detach = move || {
        let score = rustix::fs::open(c"/proc/self/oom_score_adj", OFlags::WRONLY, Mode::empty())?;
        rustix::io::write(score, b"0")?;
        setsid()?;
        if has_terminal {
            ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        switch_user.as_ref().map_or(Ok(()), |switch| switch())
    };
    // SAFETY: Between fork and exec it only makes system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(detach) };
}

impl Process {
    /// Returns the process and its input.
    pub(super) fn start(
        start: &Start,
        context: &Context,
        user: Option<&User>,
    ) -> io::Result<(Self, File)> {
        let (program, arguments) = start
            .command
            .split_first()
            .ok_or(io::ErrorKind::InvalidInput)?;
        let mut command = Command::new(program);
        command.args(arguments).env_clear();
        command.envs(
            context
                .environment
                .iter()
                .chain(&start.environment)
                .cloned(),
        );
        command.current_dir(context.directory(start.directory.as_deref().map(Path::new)));
        detach(&mut command, start.terminal.is_some(), user);
        if let Some(terminal) = &start.terminal {
            let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
            let pty = file(openpt(flags)?);
            unlockpt(&pty)?;
            resize(&pty, terminal);
            let peer = ioctl_tiocgptpeer(&pty, flags)?;
            command.env("TERM", &terminal.name);
            command
                .stdin(peer.try_clone()?)
                .stdout(peer.try_clone()?)
                .stderr(peer);
            let outputs = vec![(Stream::Out, pty.try_clone()?)];
            return Ok((
                Self {
                    child: command.spawn()?,
                    outputs,
                },
                pty,
            ));
        }
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = command.spawn()?;
        let (Some(input), Some(out), Some(err)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            return Err(io::ErrorKind::BrokenPipe.into());
        };
        let _ = fcntl_setpipe_size(&out, CHUNK);
        let outputs = vec![(Stream::Out, file(out)), (Stream::Err, file(err))];
        Ok((Self { child, outputs }, file(input)))
    }

    pub(super) fn id(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    /// Passes on the output, and gives `end` the status. What the process leaves in the background
    /// may print on.
    pub(super) fn follow(
        mut self,
        reply: &Reply<FromJob>,
        window: &Window,
        end: impl Fn(u8),
    ) -> io::Result<()> {
        let mut buffer = vec![0; CHUNK];
        let mut relay = |stream: Stream, mut output: &File| {
            let length = output.read(&mut buffer).unwrap_or(0);
            if length > 0 {
                window.take();
                reply(FromJob::Output(stream, buffer[..length].into()));
            }
            length
        };
        let mut process = Some(pidfd_open(self.id(), PidfdFlags::empty())?);
        while process.is_some() || !self.outputs.is_empty() {
            window.wait();
            let mut watched: Vec<PollFd> = self
                .outputs
                .iter()
                .map(|(_, output)| PollFd::new(output, PollFlags::IN))
                .collect();
            watched.extend(
                process
                    .iter()
                    .map(|process| PollFd::new(process, PollFlags::IN)),
            );
            rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
            let mut ready = watched
                .iter()
                .map(|fd| !fd.revents().is_empty())
                .collect::<Vec<_>>()
                .into_iter();
            self.outputs.retain(|(stream, output)| {
                ready.next() != Some(true) || relay(*stream, output) > 0
            });
            if ready.next() == Some(true) {
                process = None;
                for (stream, output) in &self.outputs {
                    let mut left = rustix::io::ioctl_fionread(output).unwrap_or(0) as usize;
                    while left > 0 {
                        left = left.saturating_sub(relay(*stream, output).max(1));
                    }
                }
                let status = self.child.wait()?;
                end(status
                    .code()
                    .unwrap_or_else(|| 128 + status.signal().unwrap_or(0))
                    as u8);
            }
        }
        Ok(())
    }
}
