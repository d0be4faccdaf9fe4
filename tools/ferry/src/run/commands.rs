// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The commands of `ferry run`: this module starts the user's command in the guests, and relays its
//! streams.
//!
//! With `--repeat`, the command runs several times. Each execution in all guests is one *round*.
//!
//! Each guest's *agent* runs the command as a *job*, and exchanges its streams and its exit status
//! with this module. The *supervisor* is the state machine that decides what a run does next.

use super::{
    captures::Captures,
    guest::Guest,
    printer::{PrintRequest, Printer},
    supervisor::GuestEvent,
};
use crate::cli::RunOptions;
use ferry_protocol::{
    client::{self, Stdin},
    credits::Credits,
    terminal::{self, RawMode},
    wire::{FromJob, MAX_CHUNK_LEN, SEED_VARIABLE, Start, ToGuest, ToJob},
};
use std::sync::Arc;

/// The state of the commands of the current round.
pub(super) struct Commands {
    options: &'static RunOptions,
    /// The id of the round's job in each guest, which is the round's number. `None` between rounds.
    job_id: Option<u64>,
    /// The flow control of standard input, if that is being forwarded.
    input_credits: Option<Arc<Credits>>,
    /// Held while an interactive shell has the terminal.
    raw_mode: Option<RawMode>,
    /// The end of each command's output, for `--report`.
    pub(super) captures: Captures,
}

impl Commands {
    pub(super) fn new(options: &'static RunOptions) -> Self {
        Self {
            options,
            job_id: None,
            input_credits: None,
            raw_mode: None,
            captures: Captures::default(),
        }
    }

    /// Starts the command in each guest that has one. `printer` is the thread that writes the
    /// output.
    pub(super) fn start_round(
        &mut self,
        round: usize,
        seed: u64,
        guests: &[Guest],
        printer: &Printer,
    ) {
        let terminal = terminal::current().filter(|_| self.options.is_interactive());
        if terminal.is_some() {
            self.raw_mode = Some(RawMode::enter());
        }
        let job_id = round as u64;
        self.job_id = Some(job_id);
        self.input_credits = None;
        if !self.options.reports.is_empty() {
            self.captures.begin_round(round, guests.len());
        }
        printer.submit(PrintRequest::BeginRound);

        for (index, guest) in guests.iter().enumerate() {
            let Some(command) = self.options.command(index) else {
                continue;
            };
            let start = Start {
                command,
                terminal: terminal.clone(),
                environment: vec![(SEED_VARIABLE.into(), seed.to_string().into())],
                directory: None,
                is_main: true,
            };
            self.send(guest, ToJob::Start(start));

            // Standard input can be read only once, so only the first guest's command in the first
            // round gets it.
            let is_first = round == 0 && index == 0;
            if is_first && Stdin::for_command(terminal.as_ref()) == Stdin::Forward {
                let agent = guest.agent.clone();
                self.input_credits = Some(client::forward_stdin(move |message| {
                    let _ = agent.send(ToGuest::Job(job_id, message));
                }));
            } else {
                self.send(guest, ToJob::END_OF_INPUT);
            }
        }
    }

    /// Restores the terminal, and ignores further output from any background processes that the
    /// commands have left.
    pub(super) fn end_round(&mut self) {
        self.job_id = None;
        self.raw_mode = None;
    }

    /// Sends a message to the current round's job in `guest`.
    pub(super) fn send(&self, guest: &Guest, message: ToJob) {
        if let Some(job_id) = self.job_id {
            guest.send(ToGuest::Job(job_id, message));
        }
    }

    /// Restores the terminal's normal mode while `action` runs.
    pub(super) fn without_raw_mode(&mut self, action: impl FnOnce()) {
        let was_raw = self.raw_mode.is_some();
        self.raw_mode = None;
        action();
        if was_raw {
            self.raw_mode = Some(RawMode::enter());
        }
    }

    /// Handles a message from a job in the guest at `index`. Returns the event for the supervisor,
    /// if there is one.
    pub(super) fn handle_job(
        &mut self,
        index: usize,
        job_id: u64,
        message: FromJob,
        printer: &Printer,
    ) -> Option<GuestEvent> {
        // The message comes from a process that an earlier round has left running.
        if self.job_id != Some(job_id) {
            return None;
        }
        // A guest is not trusted to respect the flow control, and fails the run if it sends too
        // long a chunk or overfills the printer's queue.
        let flooded = || GuestEvent::Failed("its agent sent too much".into());
        let request = match message {
            FromJob::Output(stream, bytes) => {
                self.captures.add(index, stream, &bytes);
                if bytes.len() > MAX_CHUNK_LEN {
                    return Some(flooded());
                }
                PrintRequest::Output {
                    guest: index,
                    stream,
                    bytes,
                }
            }
            FromJob::Notice(text) => PrintRequest::Notice(text),
            FromJob::InputAck => {
                if let Some(credits) = &self.input_credits {
                    credits.grant(1);
                }
                return None;
            }
            FromJob::Exit(status) => {
                printer.submit(PrintRequest::Flush(index));
                return Some(GuestEvent::CommandExited(status));
            }
        };
        match printer.try_submit(request) {
            Ok(()) => None,
            Err(_) => Some(flooded()),
        }
    }
}
