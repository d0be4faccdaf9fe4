// SPDX-License-Identifier: GPL-2.0

//! Answers `ferry ctl`.

use super::Engine;
use crate::{
    cli::Action,
    control::{Answer, Question, Tagged},
    wire,
};
use anyhow::{Context, Result};
use ferry_device::{Fault, FaultError, Network};
use std::{
    io::BufReader,
    os::unix::net::{UnixListener, UnixStream},
    path::Path,
    sync::Arc,
    thread,
    time::Duration,
};

/// How long the answer to `kill` is given to reach a guest, before its channel breaks.
const LAST_WORDS: Duration = Duration::from_millis(200);

/// The lines that `describe` gives for one guest or for all, each with its guest's name.
fn per_guest(
    network: &Network,
    guest: Option<usize>,
    mut describe: impl FnMut(&Network, usize) -> Vec<String>,
) -> Answer {
    let guests = match guest {
        Some(guest) if guest >= network.nics() => return Err(FaultError::Guest(guest).to_string()),
        Some(guest) => guest..guest + 1,
        None => 0..network.nics(),
    };
    let lines = guests.flat_map(|nic| {
        describe(network, nic).into_iter().map(move |line| format!("guest{nic} {line}\n"))
    });
    Ok(lines.collect())
}

fn figures(figures: impl IntoIterator<Item = (&'static str, u64)>) -> Vec<String> {
    figures.into_iter().map(|(name, value)| format!("{name} {value}")).collect()
}

fn answer(network: &Network, question: &Question) -> Answer {
    match question {
        Question::DmaFaults => per_guest(network, None, |network, nic| {
            network
                .memory(nic)
                .faults()
                .1
                .iter()
                .map(|fault| format!("made its device try a {fault}"))
                .collect()
        }),
        Question::User(Action::Counters { guest, names }) => {
            let known = network.counters(0);
            if let Some(name) =
                names.iter().find(|name| known.iter().all(|counter| counter.0 != *name))
            {
                return Err(format!("there is no counter '{name}'"));
            }
            let wanted = |counter: &(&str, u64)| {
                names.is_empty() || names.iter().any(|name| name == counter.0)
            };
            per_guest(network, *guest, |network, nic| {
                figures(network.counters(nic).into_iter().filter(wanted))
            })
        }
        Question::User(Action::Objects { guest, count }) => {
            per_guest(network, *guest, |network, nic| {
                if *count { figures(network.census(nic)) } else { network.objects(nic) }
            })
        }
        Question::User(Action::Fault { specs }) => {
            let faults: Result<Vec<_>, _> =
                specs.iter().map(|spec| Fault::parse(spec, network.nics())).collect();
            faults.map_err(|why| why.to_string())?.iter().for_each(|fault| network.inject(fault));
            Ok(String::new())
        }
        Question::User(Action::Kill) => Ok(String::new()),
    }
}

fn converse(stream: &UnixStream, engine: &Engine) {
    let mut reader = BufReader::new(stream);
    while let Some(Tagged { id, body: question }) = wire::receive(&mut reader) {
        let body = answer(&engine.network, &question);
        // A fault may have made work.
        engine.wake();
        let sent = wire::send(stream, &Tagged { id, body });
        if matches!(question, Question::User(Action::Kill)) {
            let _ = super::vfio::hang_up();
            thread::sleep(LAST_WORDS);
            std::process::exit(0);
        } else if sent.is_err() {
            return;
        }
    }
}

pub(super) fn serve(socket: &Path, engine: Arc<Engine>) -> Result<()> {
    let listener = UnixListener::bind(socket)
        .with_context(|| format!("cannot listen at {}", socket.display()))?;
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let engine = engine.clone();
            thread::spawn(move || converse(&stream, &engine));
        }
    });
    Ok(())
}
