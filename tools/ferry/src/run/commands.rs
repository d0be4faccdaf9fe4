// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The commands of `ferry run`: starting them, their input, and their output.

use super::{
    guest::Guest,
    printer::{Order, Printer},
    report::Captures,
    supervisor::{Event, News},
};
use crate::cli::RunOptions;
use ferry_protocol::{
    channel::Window,
    client, terminal,
    wire::{CHUNK, FromJob, SEED_VARIABLE, Start, ToGuest, ToJob},
};
use std::{io::IsTerminal, sync::Arc};

pub(super) struct Commands {
    options: &'static RunOptions,
    /// The round whose output is passed on. It is also the id of its jobs.
    round: Option<u64>,
    input: Option<Arc<Window>>,
    raw: Option<terminal::Raw>,
    pub(super) captures: Captures,
}

impl Commands {
    pub(super) fn new(options: &'static RunOptions) -> Self {
        Self {
            options,
            round: None,
            input: None,
            raw: None,
            captures: Captures::default(),
        }
    }

    pub(super) fn start(
        &mut self,
        (round, seed): (usize, u64),
        guests: &[Guest],
        printer: &Printer,
    ) {
        let terminal = terminal::describe().filter(|_| self.options.is_shell());
        self.raw = terminal.as_ref().map(|_| terminal::Raw::enter());
        // Reading a terminal would stop a run that is in the background.
        let has_input = round == 0 && (terminal.is_some() || !std::io::stdin().is_terminal());
        (self.round, self.input) = (Some(round as u64), None);
        if !self.options.reports.is_empty() {
            self.captures.begin(round, guests.len());
        }
        printer.give(Order::Begin);
        for (index, guest) in guests.iter().enumerate() {
            let Some(command) = self.options.command(index) else {
                continue;
            };
            let channel = guest.channel.clone();
            let send = move |message| drop(channel.send(ToGuest::Job(round as u64, message)));
            send(ToJob::Start(Start {
                command,
                terminal: terminal.clone(),
                environment: vec![(SEED_VARIABLE.into(), seed.to_string().into())],
                directory: None,
                is_main: true,
            }));
            match index == 0 && has_input {
                true => self.input = Some(client::forward_input(send)),
                false => send(ToJob::Input(Vec::new())),
            }
        }
    }

    /// What the commands have left running is no longer heard, and the terminal is the user's again.
    pub(super) fn close(&mut self) {
        (self.round, self.raw) = (None, None);
    }

    pub(super) fn tell(&self, guest: &Guest, message: ToJob) {
        self.round
            .map(|id| ToGuest::Job(id, message))
            .into_iter()
            .for_each(|it| guest.tell(it));
    }

    /// Gives the terminal back for as long as `act` takes.
    pub(super) fn without_terminal(&mut self, act: impl FnOnce()) {
        let was_raw = self.raw.take().is_some();
        act();
        self.raw = was_raw.then(terminal::Raw::enter);
    }

    pub(super) fn hear(
        &mut self,
        guest: usize,
        id: u64,
        message: FromJob,
        printer: &Printer,
    ) -> Option<Event> {
        let has_room = match message {
            _ if self.round != Some(id) => true,
            FromJob::Output(stream, bytes) => {
                self.captures.add(guest, stream, &bytes);
                bytes.len() <= CHUNK && printer.give(Order::Output(guest, stream, bytes))
            }
            FromJob::Read => {
                self.input.iter().for_each(|window| window.give(1));
                true
            }
            FromJob::Note(words) => printer.give(Order::Say(words)),
            FromJob::Exit(status) => {
                printer.give(Order::Flush(guest));
                self.captures.keep(status != 0);
                return Some(Event::Guest(guest, News::Exit(status)));
            }
        };
        (!has_room).then(|| Event::Guest(guest, News::Failed("its agent sent too much".into())))
    }
}
