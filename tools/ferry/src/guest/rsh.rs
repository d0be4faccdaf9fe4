// SPDX-License-Identifier: GPL-2.0

//! `ferry-rsh GUEST COMMAND...`: runs a shell command on another guest, as `mpirun` needs to.
//!
//! It asks for no credentials: only the guests can reach the port, and what `--tap` joins them to.

use super::job::{self, Context, Reply};
use crate::wire::{self, FromGuest, ToGuest};
use anyhow::{Context as _, Result, bail, ensure};
use parking_lot::Mutex;
use std::{
    ffi::{OsStr, OsString},
    io::BufReader,
    net::{Ipv4Addr, TcpListener, TcpStream},
    sync::Arc,
    thread,
};

const PORT: u16 = 514;

pub(super) fn listen(context: Arc<Context>) -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, PORT))?;
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let (context, Ok(writer)) = (context.clone(), stream.try_clone().map(Mutex::new))
            else {
                continue;
            };
            let reply: Reply = Arc::new(move |message| drop(wire::send(&*writer.lock(), &message)));
            thread::spawn(move || job::serve(&mut BufReader::new(stream), &reply, &context));
        }
    });
    Ok(())
}

pub(crate) fn rsh(host: &str, words: &[OsString]) -> Result<u8> {
    ensure!(super::is_guest(), "ferry-rsh works only in a guest");
    let stream =
        TcpStream::connect((host, PORT)).with_context(|| format!("cannot reach {host}"))?;
    let command = vec!["sh".into(), "-c".into(), words.join(OsStr::new(" "))];
    wire::send(&stream, &ToGuest::Start { command, terminal: None })?;
    let writer = stream.try_clone()?;
    thread::spawn(move || wire::forward_input(|input| wire::send(&writer, &input)));
    let mut reader = BufReader::new(stream);
    loop {
        match wire::receive(&mut reader) {
            Some(FromGuest::Output(stream, bytes)) => stream.write(&bytes)?,
            Some(FromGuest::Exit(status)) => return Ok(status),
            _ => bail!("lost {host}"),
        }
    }
}
