// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry up`, `ferry on` and `ferry down`: the clients of a cluster that outlives one command.
//!
//! `ferry up` leaves a background process, `ferry up --serve`, which supervises the guests and
//! listens on a Unix socket. `tools/ferry/src/run/sessions.rs` is that process's side of the
//! protocol. A client sends [`PROTOCOL_VERSION`] and a [`Request`], and then exchanges the messages
//! of one job.
//!
//! A *cluster* is the set of guests that `ferry up` leaves running. A *job* is one command in a
//! guest, with its input, output and exit status. The *device server* is the host process that
//! emulates the RDMA NICs of all guests.

use crate::cli::{self, NameOptions, OnOptions, UpOptions};
use anyhow::{Context, Result, ensure};
use ferry_protocol::{
    FAILED, channel,
    client::{self, Stdin},
    control, run_dir,
    stdio::Stream,
    terminal,
    wire::{Start, ToJob},
};
use serde::{Deserialize, Serialize};
use std::{
    env,
    io::{self, BufRead, BufReader, Read},
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
};

/// Changes with the encoding of any message between a cluster and its clients. A cluster may
/// outlive an upgrade of Ferry, and refuses a client of another version.
pub(crate) const PROTOCOL_VERSION: u32 = 2;
/// The name of a link, beside a cluster's socket, to the control socket of its device server.
pub(crate) const DEVICE_LINK: &str = "device";

/// What a client wants of the cluster. The answer to each request ends with an exit status.
#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// Run the job that follows in the guest with this number in its name.
    On(usize),
    /// Answer with status 0 if the cluster is healthy.
    Ping,
    /// Shut the cluster down.
    Down,
}

/// Returns the sockets of the running clusters called `name`. There are several only while two
/// `ferry up` commands race.
pub(crate) fn cluster_sockets(name: &str) -> Result<Vec<PathBuf>> {
    run_dir::find_sockets(&run_dir::cluster_socket(name))
}

/// Sends a request and the first message of its job, relays the streams, and returns the exit
/// status.
fn send_request(socket: &Path, request: &Request, job: ToJob, stdin: Stdin) -> Result<u8> {
    const CLUSTER_GONE: &str = "the cluster's process has ended";
    let stream = UnixStream::connect(socket).context(CLUSTER_GONE)?;
    channel::send(&stream, &PROTOCOL_VERSION).context(CLUSTER_GONE)?;
    channel::send(&stream, request).context(CLUSTER_GONE)?;
    client::run(stream.try_clone()?, stream, job, stdin, CLUSTER_GONE)
}

/// Sends a request that runs no command, and returns the exit status.
fn send_bare_request(socket: &Path, request: &Request) -> Result<u8> {
    // `client::run` always sends a first message for the job. The cluster ignores this one.
    send_request(socket, request, ToJob::HangUp, Stdin::Empty)
}

/// Copies `source` to standard error, in whole lines.
fn relay_to_stderr(source: impl Read) -> io::Result<()> {
    for line in BufReader::new(source).split(b'\n') {
        let mut line = line?;
        line.push(b'\n');
        Stream::Err.write(&line)?;
    }
    Ok(())
}

/// Runs `ferry up`: starts the cluster's background process, and returns status 0 once the guests
/// are ready. If that process fails first, the result is its status.
pub(crate) fn up(options: &UpOptions) -> Result<u8> {
    let name = &options.cluster.name;
    if let Some(socket) = cluster_sockets(name)?.pop() {
        // A cluster that has failed answers with its error and exits, which frees the name.
        let status = send_bare_request(&socket, &Request::Ping);
        ensure!(
            !matches!(status, Ok(0)),
            "the cluster '{name}' is up already; `ferry down` ends it"
        );
    }

    // The background process must not inherit this process's streams, or their readers would wait
    // until the cluster ends.
    let (mut ready_socket, child_socket) = UnixStream::pair()?;
    // The two arguments that are skipped are `ferry` and `up`.
    let options_after_up = env::args_os().skip(2);
    let mut child = Command::new(env::current_exe()?)
        .args(["up", "--serve"])
        .args(options_after_up)
        .stdin(OwnedFd::from(child_socket))
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()?;
    let child_stderr = child.stderr.take().context("the cluster has no output")?;
    let relay = thread::spawn(move || relay_to_stderr(child_stderr));

    // The process sends one byte when the guests are ready, or else exits.
    if ready_socket.read_exact(&mut [0]).is_ok() {
        return Ok(0);
    }
    let status = child.wait()?;
    let _ = relay.join();
    match status.code() {
        None | Some(0) => Ok(FAILED),
        Some(code) => Ok(code as u8),
    }
}

/// Runs `ferry on`, and returns the command's exit status.
pub(crate) fn on(options: OnOptions) -> Result<u8> {
    let name = &options.cluster.name;
    let socket = cluster_sockets(name)?
        .pop()
        .with_context(|| format!("the cluster '{name}' is not up; `ferry up` boots it"))?;

    let mut start = Start {
        command: options.command,
        terminal: None,
        environment: options.env.into_iter().flatten().collect(),
        directory: env::current_dir().ok().map(Into::into),
        is_main: false,
    };
    if start.command.is_empty() {
        start.command = cli::interactive_shell();
        start.terminal = terminal::current();
    }
    let stdin = Stdin::for_command(start.terminal.as_ref());
    let request = Request::On(options.guest);
    let status = send_request(&socket, &request, ToJob::Start(start), stdin)?;

    // `control::inspect` fetches and clears the device server's list of errors. The clearing is
    // needed after a success too, or this command's errors would be shown for the next one.
    let inspection = control::inspect(&socket.with_file_name(DEVICE_LINK)).unwrap_or_default();
    if status != 0 {
        for line in &inspection.explanation {
            print_notice!("{line}");
        }
    }
    if let Some(message) = inspection.recording_failure {
        print_notice!("{message}");
        if status == 0 {
            return Ok(FAILED);
        }
    }
    Ok(status)
}

/// Runs `ferry down`. It succeeds if there is no cluster, so that a script can always end with it.
pub(crate) fn down(options: &NameOptions) -> Result<u8> {
    let name = &options.name;
    let Some(socket) = cluster_sockets(name)?.pop() else {
        print_notice!("the cluster '{name}' is not up");
        return Ok(0);
    };
    send_bare_request(&socket, &Request::Down)
}
