// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Starts a job's process, and relays its output and its exit status to the client.
//!
//! A *job* is one command that the *agent*, Ferry's process in the guest, runs for a client on the
//! host or in another guest. Each message of output costs one *credit*, which the client's
//! acknowledgement returns. Without credits no more is read, so a slow client makes the command
//! block.

use super::{JobContext, Reply, user::User};
use ferry_protocol::{
    credits::Credits,
    signal_status,
    stdio::Stream,
    wire::{FromJob, MAX_CHUNK_LEN, Start, Terminal},
};
use rustix::{
    event::{PollFd, PollFlags, poll},
    fs::{Mode, OFlags},
    io::{ioctl_fionread, retry_on_intr},
    pipe::fcntl_setpipe_size,
    process::{Pid, PidfdFlags, ioctl_tiocsctty, pidfd_open, setsid},
    pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt},
    termios::{Winsize, tcsetwinsize},
};
use std::{
    fs::File,
    io::{self, Read},
    os::{
        fd::OwnedFd,
        unix::process::{CommandExt, ExitStatusExt},
    },
    path::Path,
    process::{Child, Command, ExitStatus, Stdio},
};

/// The reading end of one of a process's output streams.
struct Output {
    stream: Stream,
    file: File,
}

impl Output {
    fn new(stream: Stream, fd: impl Into<OwnedFd>) -> Self {
        let file = File::from(fd.into());
        Self { stream, file }
    }
}

/// A job's running process.
pub(super) struct Process {
    child: Child,
    /// The streams that have not reached the end of file.
    outputs: Vec<Output>,
}

/// Gives a pseudo-terminal the size of the user's terminal.
pub(super) fn resize(pty: &File, terminal: &Terminal) {
    let size = Winsize {
        ws_row: terminal.rows,
        ws_col: terminal.columns,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    let _ = tcsetwinsize(pty, size);
}

/// Adds the steps that separate the child from the agent between fork and exec.
#[expect(unsafe_code)]
fn detach_from_agent(command: &mut Command, start: &Start, user: Option<&User>) {
    let has_terminal = start.terminal.is_some();
    let switch_user = user.map(User::switcher);
    let detach = move || {
        // The child must not inherit the agent's protection from the OOM killer.
        let score = rustix::fs::open(c"/proc/self/oom_score_adj", OFlags::WRONLY, Mode::empty())?;
        rustix::io::write(score, b"0")?;
        // With the child in a session of its own, a script's `kill 0` does not reach the agent.
        setsid()?;
        if has_terminal {
            ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        if let Some(switch_user) = &switch_user {
            switch_user()?;
        }
        Ok(())
    };
    // SAFETY: The closure only makes system calls. It neither allocates nor takes a lock, so it
    // cannot deadlock on state that another thread held at the fork.
    unsafe { command.pre_exec(detach) };
}

/// Converts an exit status to the number that a shell would report.
fn shell_status(status: ExitStatus) -> u8 {
    match status.code() {
        Some(code) => code as u8,
        None => signal_status(status.signal().unwrap_or(0)),
    }
}

/// Passes a process's output to the client.
struct OutputRelay<'a> {
    reply: &'a Reply<FromJob>,
    credits: &'a Credits,
    buffer: Vec<u8>,
}

impl OutputRelay<'_> {
    /// Sends one chunk and returns its length, which is 0 at the end of file.
    fn send_chunk(&mut self, output: &Output) -> usize {
        // A pseudo-terminal reports its end as an error, so an error counts as the end of file.
        let length = (&output.file).read(&mut self.buffer).unwrap_or(0);
        if length > 0 {
            self.credits.consume();
            let chunk = self.buffer[..length].to_vec();
            self.reply.send(FromJob::Output(output.stream, chunk));
        }
        length
    }

    /// Sends what `output` holds at this moment. Waiting for the end of file could take forever,
    /// since a background process may keep the stream open.
    fn send_pending(&mut self, output: &Output) {
        let mut pending = ioctl_fionread(&output.file).unwrap_or(0) as usize;
        while pending > 0 {
            let length = self.send_chunk(output);
            if length == 0 {
                break;
            }
            pending = pending.saturating_sub(length);
        }
    }
}

/// What [`Process::wait_for_events`] has found.
struct Events {
    /// For each of [`Process::outputs`], whether a read would return at once.
    readable: Vec<bool>,
    has_exited: bool,
}

impl Process {
    /// Starts the command. Returns the process, and the file that writes to its standard input.
    /// With a `user` of `None`, the command runs as the superuser.
    pub(super) fn spawn(
        start: &Start,
        context: &JobContext,
        user: Option<&User>,
    ) -> io::Result<(Self, File)> {
        let Some((program, arguments)) = start.command.split_first() else {
            return Err(io::ErrorKind::InvalidInput.into());
        };
        let requested_dir = start.directory.as_deref().map(Path::new);
        let mut command = Command::new(program);
        command
            .args(arguments)
            .env_clear()
            .envs(context.environment.iter().cloned())
            .envs(start.environment.iter().cloned())
            .current_dir(context.working_directory(requested_dir));
        detach_from_agent(&mut command, start, user);
        match &start.terminal {
            Some(terminal) => Self::spawn_on_pty(command, terminal),
            None => Self::spawn_on_pipes(command),
        }
    }

    fn spawn_on_pty(mut command: Command, terminal: &Terminal) -> io::Result<(Self, File)> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(openpt(flags)?);
        unlockpt(&master)?;
        resize(&master, terminal);
        let peer = ioctl_tiocgptpeer(&master, flags)?;
        let outputs = vec![Output::new(Stream::Out, master.try_clone()?)];
        let child = command
            .env("TERM", &terminal.name)
            .stdin(peer.try_clone()?)
            .stdout(peer.try_clone()?)
            .stderr(peer)
            .spawn()?;
        Ok((Self { child, outputs }, master))
    }

    fn spawn_on_pipes(mut command: Command) -> io::Result<(Self, File)> {
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        let stdin = child.stdin.take().ok_or(io::ErrorKind::BrokenPipe)?;
        let stdout = child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
        let stderr = child.stderr.take().ok_or(io::ErrorKind::BrokenPipe)?;
        // A larger pipe means fewer messages for bulk output.
        let _ = fcntl_setpipe_size(&stdout, MAX_CHUNK_LEN);
        let outputs = vec![
            Output::new(Stream::Out, stdout),
            Output::new(Stream::Err, stderr),
        ];
        Ok((Self { child, outputs }, OwnedFd::from(stdin).into()))
    }

    /// Returns the process's id, which is also that of its process group.
    pub(super) fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    /// Blocks until an output is readable, or `pidfd` shows that the process has exited.
    fn wait_for_events(&self, pidfd: Option<&OwnedFd>) -> io::Result<Events> {
        let mut poll_fds: Vec<PollFd> = self
            .outputs
            .iter()
            .map(|output| PollFd::new(&output.file, PollFlags::IN))
            .collect();
        if let Some(pidfd) = pidfd {
            poll_fds.push(PollFd::new(pidfd, PollFlags::IN));
        }
        retry_on_intr(|| poll(&mut poll_fds, None))?;

        let is_ready = |poll_fd: &PollFd| !poll_fd.revents().is_empty();
        let (output_fds, process_fd) = poll_fds.split_at(self.outputs.len());
        Ok(Events {
            readable: output_fds.iter().map(is_ready).collect(),
            has_exited: process_fd.iter().any(is_ready),
        })
    }

    /// Sends the process's output to the client, and calls `on_exit` with its exit status.
    ///
    /// All that the process itself has printed is sent before the status. Background processes may
    /// print more after that, so this function returns only when the streams have closed.
    pub(super) fn relay(
        mut self,
        reply: &Reply<FromJob>,
        credits: &Credits,
        on_exit: impl Fn(u8),
    ) -> io::Result<()> {
        let mut relay = OutputRelay {
            reply,
            credits,
            buffer: vec![0; MAX_CHUNK_LEN],
        };
        let mut pidfd = Some(pidfd_open(self.pid(), PidfdFlags::empty())?);
        while pidfd.is_some() || !self.outputs.is_empty() {
            credits.wait();
            let events = self.wait_for_events(pidfd.as_ref())?;

            let outputs = std::mem::take(&mut self.outputs);
            // `events.readable` has one entry for each output, in the same order.
            for (output, is_readable) in outputs.into_iter().zip(events.readable) {
                if is_readable {
                    let length = relay.send_chunk(&output);
                    if length == 0 {
                        // The stream has ended, so it is not put back.
                        continue;
                    }
                }
                self.outputs.push(output);
            }

            if events.has_exited {
                pidfd = None;
                for output in &self.outputs {
                    relay.send_pending(output);
                }
                on_exit(shell_status(self.child.wait()?));
            }
        }
        Ok(())
    }
}
