// SPDX-License-Identifier: GPL-2.0

//! `ferry-rsh GUEST COMMAND...`: runs a shell command on another guest, as `mpirun` needs to.
//!
//! It asks for no credentials: only the guests can reach the port, and what `--tap` joins them to.

use super::job::{Context, Job};
use crate::{
    channel, client,
    wire::{FromJob, SEED_VARIABLE, Start, ToJob},
};
use anyhow::{Context as _, Result, ensure};
use parking_lot::Mutex;
use std::{
    ffi::{OsStr, OsString},
    io::{BufReader, ErrorKind},
    net::{Ipv4Addr, TcpListener, TcpStream},
    os::unix::process::CommandExt,
    process::Command,
    sync::Arc,
    thread,
};

const PORT: u16 = 514;

fn serve(stream: TcpStream, context: &Arc<Context>) -> std::io::Result<()> {
    stream.set_nodelay(true)?;
    let writer = Mutex::new(stream.try_clone()?);
    let reply = move |message: FromJob| drop(channel::send(&*writer.lock(), &message));
    let (mut job, mut reader) = (Job::new(Arc::new(reply)), BufReader::new(stream));
    while let Some(message) = channel::receive(&mut reader) {
        job.handle(message, context);
    }
    Ok(())
}

pub(super) fn listen(context: Arc<Context>) -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, PORT))?;
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let context = context.clone();
            thread::spawn(move || serve(stream, &context));
        }
    });
    Ok(())
}

fn ask(host: &str, request: ToJob) -> Result<u8> {
    ensure!(super::is_guest(), "this works only in a guest");
    let stream =
        TcpStream::connect((host, PORT)).with_context(|| format!("cannot reach {host}"))?;
    stream.set_nodelay(true)?;
    let has_input = matches!(request, ToJob::Start(_));
    client::run((stream.try_clone()?, stream), request, has_input, &format!("lost {host}"))
}

pub(crate) fn rsh(host: &str, words: &[OsString]) -> Result<u8> {
    let command = vec!["/bin/sh".into(), "-c".into(), words.join(OsStr::new(" "))];
    let seed = std::env::var_os(SEED_VARIABLE).map(|seed| (SEED_VARIABLE.into(), seed));
    let environment = Vec::from_iter(seed);
    ask(host, ToJob::Start(Start { command, environment, ..Default::default() }))
}

/// `ferry-wait`: becomes `command`, if there is one, once something listens at a guest's port.
pub(crate) fn wait_for_port((host, port): &(String, u16), command: &[OsString]) -> Result<u8> {
    let status = ask(host, ToJob::AwaitPort(*port))?;
    let (0, Some((program, arguments))) = (status, command.split_first()) else {
        return Ok(status);
    };
    let why = Command::new(program).args(arguments).exec();
    say!("cannot run {}: {why}", program.to_string_lossy());
    Ok(if why.kind() == ErrorKind::NotFound { 127 } else { 126 })
}
