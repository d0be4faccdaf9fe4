// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry up`, `on` and `down`: the clients of a cluster that stays.

use crate::cli::{self, NameOptions, OnOptions, UpOptions};
use anyhow::{Context, Result, ensure};
use ferry_protocol::{
    FAILED, channel, client, control, run_dir,
    stdio::Stream,
    terminal,
    wire::{Start, ToJob},
};
use serde::{Deserialize, Serialize};
use std::{
    io::{BufRead, BufReader, IsTerminal, Read},
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
};

/// Of the messages between a cluster and its clients, which may be of a later `ferry`.
pub(crate) const VERSION: u32 = 2;
/// Beside a cluster's socket, a link to its device's.
pub(crate) const DEVICE: &str = "device";

/// What a client says first. All answers end with a status.
#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// A job follows, for the guest with this number.
    On(usize),
    Ping,
    Down,
}

pub(crate) fn sockets(name: &str) -> Result<Vec<PathBuf>> {
    let all = run_dir::live()?
        .into_iter()
        .map(|dir| dir.join(run_dir::cluster_socket(name)));
    Ok(all.filter(|socket| socket.exists()).collect())
}

fn ask(socket: &Path, request: &Request, job: ToJob, has_input: bool) -> Result<u8> {
    const LOST: &str = "the cluster's process has ended";
    let stream = UnixStream::connect(socket).context(LOST)?;
    channel::send(&stream, &VERSION)
        .and_then(|()| channel::send(&stream, request))
        .context(LOST)?;
    client::run((stream.try_clone()?, stream), job, has_input, LOST)
}

/// Returns once the guests are ready. They are left to a process of their own.
pub(crate) fn up(options: &UpOptions) -> Result<u8> {
    let name = &options.cluster.name;
    if let Some(socket) = sockets(name)?.pop() {
        // One that has failed says so, and ends.
        let is_up = ask(&socket, &Request::Ping, ToJob::HangUp, false).is_ok_and(|it| it == 0);
        ensure!(
            !is_up,
            "the cluster '{name}' is up already; `ferry down` ends it"
        );
    }
    let (mut ready, its_input) = UnixStream::pair()?;
    // It gets none of the caller's streams, whose readers would wait for its end.
    let mut child = Command::new(std::env::current_exe()?)
        .args(["up", "--serve"])
        .args(std::env::args_os().skip(2))
        .stdin(OwnedFd::from(its_input))
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()?;
    let words = BufReader::new(child.stderr.take().context("the cluster has no output")?);
    let relay = thread::spawn(move || {
        let mut lines = words.split(b'\n').map_while(Result::ok);
        lines.try_for_each(|line| Stream::Err.write(&[&line, &b"\n"[..]].concat()))
    });
    if ready.read_exact(&mut [0]).is_ok() {
        return Ok(0);
    }
    let status = child.wait()?.code().filter(|&status| status != 0);
    let _ = relay.join();
    Ok(status.map_or(FAILED, |status| status as u8))
}

pub(crate) fn on(options: OnOptions) -> Result<u8> {
    let name = &options.cluster.name;
    let socket = sockets(name)?.pop();
    let socket =
        socket.with_context(|| format!("the cluster '{name}' is not up; `ferry up` boots it"))?;
    let is_shell = options.command.is_empty();
    let start = Start {
        command: if is_shell {
            cli::shell()
        } else {
            options.command
        },
        terminal: terminal::describe().filter(|_| is_shell),
        environment: options.env.into_iter().flatten().collect(),
        directory: std::env::current_dir().ok().map(Into::into),
        is_main: false,
    };
    // Reading a terminal would stop a command that is in the background.
    let has_input = start.terminal.is_some() || !std::io::stdin().is_terminal();
    let status = ask(
        &socket,
        &Request::On(options.guest),
        ToJob::Start(start),
        has_input,
    )?;
    // Also after a success, so that its failures are not laid to the next command.
    let found = control::inspect(&socket.with_file_name(DEVICE)).unwrap_or_default();
    found
        .explanation
        .iter()
        .filter(|_| status != 0)
        .for_each(|line| print_notice!("{line}"));
    if let Some(why) = found.recording_failure {
        print_notice!("{why}");
        return Ok(if status == 0 { FAILED } else { status });
    }
    Ok(status)
}

/// It is no error if there is no cluster, so that a script can always end with this.
pub(crate) fn down(NameOptions { name }: &NameOptions) -> Result<u8> {
    let Some(socket) = sockets(name)?.pop() else {
        print_notice!("the cluster '{name}' is not up");
        return Ok(0);
    };
    ask(&socket, &Request::Down, ToJob::HangUp, false)
}
