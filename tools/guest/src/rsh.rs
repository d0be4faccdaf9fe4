// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry-rsh GUEST COMMAND...`: runs a shell command on another guest, as `mpirun` needs to.
//!
//! The server sends a challenge. The client answers with a credential for its request, and then
//! with the request. The command runs as the user that the credential names.

mod credential;

use super::{
    job::{Context, Job, Reply},
    marker::is_guest,
};
use anyhow::{Context as _, Result, ensure};
use credential::{Challenge, Credential};
use ferry_protocol::{
    FAILED, channel, client,
    wire::{FromJob, SEED_VARIABLE, Start, ToJob},
};
use parking_lot::Mutex;
use rustix::rand::{GetRandomFlags, getrandom};
use std::{
    ffi::{OsStr, OsString},
    io::{self, BufReader, ErrorKind},
    net::{Ipv4Addr, TcpListener, TcpStream},
    os::unix::process::CommandExt,
    process::Command,
    sync::Arc,
    thread,
    time::Duration,
};

const PORT: u16 = 514;
/// How long a connection may stay silent before it has shown a credential.
const CREDENTIAL_TIMEOUT: Duration = Duration::from_secs(120);
/// The caller's variables that its command gets too.
const FORWARDED_VARIABLES: [&str; 4] = [SEED_VARIABLE, "HOME", "USER", "LOGNAME"];
const REFUSAL: &str = "refused: that guest's run has another key; \
    give joined runs the same FERRY_JOIN_KEY or ~/.config/ferry/join-key";

fn new_challenge() -> io::Result<Challenge> {
    let mut challenge = Challenge::default();
    // A challenge has to be new, but need not be secret. Waiting for entropy would take a young
    // guest seconds.
    getrandom(&mut challenge, GetRandomFlags::INSECURE)?;
    Ok(challenge)
}

fn serve(stream: TcpStream, context: &Arc<Context>, key: &str) -> Result<()> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(CREDENTIAL_TIMEOUT))?;
    let challenge = new_challenge()?;
    channel::send(&stream, &challenge)?;
    let writer = Mutex::new(stream.try_clone()?);
    let reply: Reply<FromJob> =
        Arc::new(move |message| drop(channel::send(&*writer.lock(), &message)));
    let mut reader = BufReader::new(stream);

    let credential: Credential = channel::receive(&mut reader).context("no credential")?;
    let mut request: ToJob = channel::receive(&mut reader).context("no request")?;
    let Ok(user) = credential.verify(key, &challenge, &request) else {
        reply(FromJob::Note(REFUSAL.into()));
        reply(FromJob::Exit(FAILED));
        // Closing with input unread would reset the connection, and could lose the refusal.
        io::copy(&mut reader, &mut io::sink())?;
        return Ok(());
    };
    reader.get_ref().set_read_timeout(None)?;
    if let ToJob::Start(start) = &mut request {
        start.is_main = false;
    }

    let mut job = Job::new(reply, Some(user));
    job.handle(request, context);
    while let Some(message) = channel::receive(&mut reader) {
        // The credential covers only the first request.
        ensure!(
            !matches!(message, ToJob::Start(_) | ToJob::AwaitPort(_)),
            "a second request"
        );
        job.handle(message, context);
    }
    Ok(())
}

/// Starts serving the guests that have `key`.
pub(super) fn listen(context: Arc<Context>, key: Arc<str>) -> Result<()> {
    credential::listen(key.clone())?;
    let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, PORT))?;
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let context = context.clone();
            let key = key.clone();
            thread::spawn(move || serve(stream, &context, &key));
        }
    });
    Ok(())
}

fn ask(host: &str, request: ToJob) -> Result<u8> {
    ensure!(is_guest(), "this works only in a guest");
    let mut stream =
        TcpStream::connect((host, PORT)).with_context(|| format!("cannot reach {host}"))?;
    stream.set_nodelay(true)?;
    let lost = format!("lost {host}");
    let challenge = channel::receive(&mut stream).context(lost.clone())?;
    channel::send(&stream, &Credential::obtain(&challenge, &request)?).context(lost.clone())?;
    let has_input = matches!(request, ToJob::Start(_));
    client::run((stream.try_clone()?, stream), request, has_input, &lost)
}

pub fn rsh(host: &str, words: &[OsString]) -> Result<u8> {
    let command = vec!["/bin/sh".into(), "-c".into(), words.join(OsStr::new(" "))];
    let forward = |name: &str| Some((name.into(), std::env::var_os(name)?));
    let environment = FORWARDED_VARIABLES
        .into_iter()
        .filter_map(forward)
        .collect();
    ask(
        host,
        ToJob::Start(Start {
            command,
            environment,
            ..Default::default()
        }),
    )
}

/// `ferry-wait`: becomes `command`, if there is one, once something listens at a guest's port.
pub fn wait_for_port((host, port): &(String, u16), command: &[OsString]) -> Result<u8> {
    let status = ask(host, ToJob::AwaitPort(*port))?;
    let (0, Some((program, arguments))) = (status, command.split_first()) else {
        return Ok(status);
    };
    let why = Command::new(program).args(arguments).exec();
    print_notice!("cannot run {}: {why}", program.to_string_lossy());
    Ok(if why.kind() == ErrorKind::NotFound {
        127
    } else {
        126
    })
}
