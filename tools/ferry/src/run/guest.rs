// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! One guest's QEMU, and the threads that turn what it says into inputs.

use super::{
    console::Log,
    group::Group,
    input::{Input, Inputs, Source},
    qemu::{self, Machine},
    share::ShareServer,
    supervisor::News,
};
use anyhow::{Context, Result};
use ferry_protocol::{
    channel,
    wire::{FromGuest, ToGuest},
};
use std::{
    fs,
    io::{self, BufRead, BufReader, Write},
    os::unix::net::{UnixListener, UnixStream},
    path::PathBuf,
    process::Stdio,
    sync::mpsc,
    thread,
    time::Duration,
};

const MONITOR_TIMEOUT: Duration = Duration::from_secs(2);

/// Killed on drop.
pub(super) struct Guest {
    pub(super) source: Source,
    pub(super) group: Group,
    /// The servers of its shares. They come after QEMU's group, which must not outlive them.
    pub(super) share_servers: Vec<Group>,
    pub(super) log: Log,
    pub(super) channel: mpsc::Sender<ToGuest>,
    monitor: PathBuf,
}

fn input(source: Source, message: FromGuest) -> Input {
    let news = match message {
        FromGuest::Job(id, message) => return Input::Job(source, id, message),
        FromGuest::Hello => News::Hello,
        FromGuest::Ready => News::Ready,
        FromGuest::Failed(why) => News::Failed(why),
        FromGuest::Arrived(id) => News::Arrived(id),
        FromGuest::Left(id) => News::Left(id),
        FromGuest::Processes(list) => News::Processes(list),
    };
    Input::News(source, news)
}

fn converse(
    listener: &UnixListener,
    orders: mpsc::Receiver<ToGuest>,
    deliver: impl Fn(FromGuest),
) -> io::Result<()> {
    let (stream, _) = listener.accept()?;
    let writer = stream.try_clone()?;
    thread::spawn(move || {
        orders
            .into_iter()
            .try_for_each(|order| channel::send(&writer, &order))
    });
    let mut reader = BufReader::new(stream);
    while let Some(message) = channel::receive(&mut reader) {
        deliver(message);
    }
    // After a QEMU's end there is nothing more.
    if !reader.fill_buf()?.is_empty() {
        deliver(FromGuest::Failed(
            "its agent said what cannot be understood".into(),
        ));
    }
    Ok(())
}

impl Guest {
    pub(super) fn start(machine: &Machine<'_>, source: Source, inputs: &Inputs) -> Result<Self> {
        let socket = machine.dir.join(qemu::agent_socket(source.guest));
        let _ = fs::remove_file(&socket);
        let listener = UnixListener::bind(&socket)?;
        let waker = listener.try_clone()?;
        let ((channel, orders), relay) = (mpsc::channel(), inputs.clone());
        let agent = thread::spawn(move || {
            converse(&listener, orders, |message| {
                relay.send(input(source, message))
            })
        });

        let log = Log::default();
        let mut share_servers = Vec::new();
        for (index, (_, export)) in machine.exports.iter().enumerate() {
            let socket = machine.dir.join(qemu::share_socket(source.guest, index));
            let server = ShareServer::start(&machine.parts.tools, export, &socket)?;
            share_servers.push(server.watch(source, log.clone(), inputs.clone()));
        }

        let mut command = machine.command(source.guest)?;
        command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let (group, mut qemu) = Group::spawn(&mut command).context("cannot start QEMU")?;
        let (console, complaints) = qemu
            .stdout
            .take()
            .zip(qemu.stderr.take())
            .context("QEMU has no output")?;
        let (kernel_log, qemu_log, inputs) = (log.clone(), log.clone(), inputs.clone());
        let (complaints, wait) = (
            thread::spawn(move || qemu_log.follow(complaints, drop)),
            group.waiter(),
        );
        thread::spawn(move || {
            kernel_log.follow(console, |news| inputs.send(Input::News(source, news)));
            // All that the guest said comes before the news of its end, even if it never connected.
            let _ = rustix::net::shutdown(&waker, rustix::net::Shutdown::Both);
            let _ = (agent.join(), complaints.join());
            inputs.send(Input::News(source, News::Down(wait())));
        });
        let monitor = machine.dir.join(qemu::monitor_socket(source.guest));
        Ok(Self {
            source,
            group,
            share_servers,
            log,
            channel,
            monitor,
        })
    }

    /// A guest that is down misses the message; its end is news of its own.
    pub(super) fn tell(&self, message: ToGuest) {
        let _ = self.channel.send(message);
    }

    /// Has QEMU carry out a QMP command that has no arguments. One that is slow does so later.
    pub(super) fn execute(&self, command: &str) -> io::Result<()> {
        let mut stream = UnixStream::connect(&self.monitor)?;
        stream.set_read_timeout(Some(MONITOR_TIMEOUT))?;
        write!(
            stream,
            r#"{{"execute":"qmp_capabilities"}}{{"execute":"{command}","id":"last"}}"#
        )?;
        let mut lines = BufReader::new(stream).lines();
        let answer = lines.find(|line| {
            line.as_ref()
                .map_or(true, |line| line.contains(r#""last""#))
        });
        answer.transpose().map(drop)
    }
}
