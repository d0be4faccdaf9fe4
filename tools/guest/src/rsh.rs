// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry-rsh` and `ferry-wait`, and the agent's server for both.
//!
//! `ferry-rsh GUEST COMMAND...` runs a shell command in another guest, as `mpirun` needs to.
//! `ferry-wait GUEST:PORT` waits until a server in another guest is listening. Each is one job over
//! a TCP connection to that guest's agent:
//!
//! 1. The server sends a random challenge.
//! 2. The client sends a [`Credential`] for the challenge and the request, then the request.
//! 3. The server runs the job as the user that the credential names.
//!
//! The *agent* is Ferry's process in each guest, which sets the guest up and runs commands in it. A
//! *job* is one command in a guest, with its input, output and exit status. The *join key* is the
//! secret with which the agents sign credentials.

mod credential;

use crate::{
    job::{Job, JobContext, Reply, exec_failure_status},
    marker::is_guest,
};
use anyhow::{Context, Result, ensure};
use credential::{Challenge, Credential};
use ferry_protocol::{
    FAILED, channel,
    client::{self, Stdin},
    wire::{FromJob, SEED_VARIABLE, Start, ToJob},
};
use rustix::rand::{GetRandomFlags, getrandom};
use std::{
    env,
    ffi::{OsStr, OsString},
    io::{self, BufReader},
    net::{Ipv4Addr, TcpListener, TcpStream},
    os::unix::process::CommandExt,
    process::Command,
    sync::Arc,
    thread,
    time::Duration,
};

/// The TCP port on which each agent listens, which is the traditional one of rsh.
const PORT: u16 = 514;
/// How long a client may take to send its credential.
const CREDENTIAL_TIMEOUT: Duration = Duration::from_secs(120);
/// The variables that `ferry-rsh` passes from its own environment to the remote command.
const FORWARDED_VARIABLES: [&str; 4] = [SEED_VARIABLE, "HOME", "USER", "LOGNAME"];
const WRONG_KEY: &str = "refused: that guest's run has another key; \
    give joined runs the same FERRY_JOIN_KEY or ~/.config/ferry/join-key";

fn new_challenge() -> io::Result<Challenge> {
    let mut challenge = Challenge::default();
    // A challenge must not repeat, but need not be secret. Soon after boot, waiting for entropy
    // would take seconds, so `INSECURE` does not wait.
    getrandom(&mut challenge, GetRandomFlags::INSECURE)?;
    Ok(challenge)
}

/// Authenticates one client, and runs its job.
fn serve(stream: TcpStream, context: &Arc<JobContext>, join_key: &str) -> Result<()> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(CREDENTIAL_TIMEOUT))?;
    let challenge = new_challenge()?;
    channel::send(&stream, &challenge)?;
    let reply = Reply::to_stream(stream.try_clone()?);
    let mut reader = BufReader::new(stream);

    let credential: Credential = channel::receive(&mut reader).context("no credential")?;
    let mut request: ToJob = channel::receive(&mut reader).context("no request")?;
    let Ok(user) = credential.verify(join_key, &challenge, &request) else {
        reply.send(FromJob::Notice(WRONG_KEY.into()));
        reply.send(FromJob::Exit(FAILED));
        // Closing with unread input would reset the connection, and could lose the `Notice` and the
        // `Exit`. So the input is read until the client closes.
        io::copy(&mut reader, &mut io::sink())?;
        return Ok(());
    };
    reader.get_ref().set_read_timeout(None)?;
    if let ToJob::Start(start) = &mut request {
        // Only `ferry run` on the host may mark a command as the main one, whose failure makes
        // `ferry-wait` give up.
        start.is_main = false;
    }

    let mut job = Job::new(reply, Some(user));
    job.handle(request, context);
    while let Some(message) = channel::receive(&mut reader) {
        // The credential covers only the first request, so another one ends the connection.
        let is_request = matches!(message, ToJob::Start(_) | ToJob::AwaitPort(_));
        ensure!(!is_request, "a second request");
        job.handle(message, context);
    }
    Ok(())
}

/// Starts the agent's threads that serve clients from any guest with the same `join_key`.
pub(crate) fn listen(context: Arc<JobContext>, join_key: Arc<str>) -> Result<()> {
    credential::listen(join_key.clone())?;
    let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, PORT))?;
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let context = context.clone();
            let join_key = join_key.clone();
            thread::spawn(move || serve(stream, &context, &join_key));
        }
    });
    Ok(())
}

/// Has the agent of `host` run a job, and returns the job's exit status.
fn run_remote_job(host: &str, request: ToJob, stdin: Stdin) -> Result<u8> {
    ensure!(is_guest(), "this works only in a guest");
    let mut stream =
        TcpStream::connect((host, PORT)).with_context(|| format!("cannot reach {host}"))?;
    stream.set_nodelay(true)?;
    let disconnected = format!("lost {host}");
    let challenge = channel::receive(&mut stream).context(disconnected.clone())?;
    let credential = Credential::request(&challenge, &request)?;
    channel::send(&stream, &credential).context(disconnected.clone())?;
    client::run(stream.try_clone()?, stream, request, stdin, &disconnected)
}

/// Runs `ferry-rsh`. As with rsh and ssh, the words of `command` are joined and given to a shell.
/// Returns the command's exit status.
pub fn rsh(host: &str, command: &[OsString]) -> Result<u8> {
    let mut environment = Vec::new();
    for name in FORWARDED_VARIABLES {
        if let Some(value) = env::var_os(name) {
            environment.push((name.into(), value));
        }
    }
    let start = Start {
        command: vec!["/bin/sh".into(), "-c".into(), command.join(OsStr::new(" "))],
        environment,
        ..Default::default()
    };
    run_remote_job(host, ToJob::Start(start), Stdin::Forward)
}

/// Runs `ferry-wait`: waits until something listens on `port` of `host`, and then executes
/// `command` in this guest, in place of this process. Returns an exit status only if `command` is
/// empty or something has failed.
pub fn wait_for_port(host: &str, port: u16, command: &[OsString]) -> Result<u8> {
    let status = run_remote_job(host, ToJob::AwaitPort(port), Stdin::Empty)?;
    if status != 0 {
        return Ok(status);
    }
    let Some((program, arguments)) = command.split_first() else {
        return Ok(0);
    };
    let error = Command::new(program).args(arguments).exec();
    print_notice!("cannot run {}: {error}", program.to_string_lossy());
    Ok(exec_failure_status(&error))
}
