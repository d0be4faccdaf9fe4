// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The control socket, on which the device server, the process with the emulated NICs, answers
//! `ferry ctl`, `ferry run`, `ferry up` and `ferry on`.

use super::{check::Findings, engine::Engine, recording, vfio};
use anyhow::{Context, Result};
use ferry_device::{Fault, FaultError};
use ferry_protocol::control::{self, Action, Answer, Inspection, Question, Tagged};
use std::{
    fmt::Write,
    io::BufReader,
    ops::Range,
    os::unix::net::{UnixListener, UnixStream},
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

/// How long the process lives on after `kill`, so that the answer can reach a guest that has asked.
const EXIT_DELAY: Duration = Duration::from_millis(200);

/// The state that the control socket's connections share.
pub(super) struct Server {
    pub(super) engine: Arc<Engine>,
    pub(super) guest_numbers: Range<usize>,
    pub(super) nics_per_guest: usize,
    /// The indices of the NICs that are presented to a QEMU. Those of a guest with a software
    /// driver, such as `rxe`, are not among them.
    pub(super) served_nics: Vec<usize>,
    /// The programs' mistakes that `--check` has found. `None` without that option.
    pub(super) findings: Option<Findings>,
    /// Whether `kill` ends only the NICs, because the process is also the Ethernet switch between
    /// the guests of `ferry run`.
    pub(super) outlives_kill: bool,
    pub(super) is_killed: AtomicBool,
}

/// Returns a line `NAME VALUE` for each count.
fn count_lines(counts: Vec<(&'static str, u64)>) -> Vec<String> {
    counts
        .into_iter()
        .map(|(name, value)| format!("{name} {value}"))
        .collect()
}

impl Server {
    /// Listens at `socket`, and answers each connection on a thread of its own.
    pub(super) fn serve(self, socket: &Path) -> Result<()> {
        let listener = UnixListener::bind(socket)
            .with_context(|| format!("cannot listen at {}", socket.display()))?;
        let server = Arc::new(self);
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let server = server.clone();
                thread::spawn(move || server.serve_connection(&stream));
            }
        });
        Ok(())
    }

    fn serve_connection(&self, stream: &UnixStream) {
        let mut reader = BufReader::new(stream);
        while let Some(Tagged { id, body: question }) = control::receive(&mut reader) {
            let answer = self.answer(&question);
            // An injected fault may have given a NIC work, so the NICs are run.
            self.engine.wake();
            let sent = control::send(stream, &Tagged { id, body: answer });
            if matches!(question, Question::User(Action::Kill)) {
                self.kill();
            } else if sent.is_err() {
                return;
            }
        }
    }

    fn answer(&self, question: &Question) -> Answer {
        let network = &self.engine.network;
        if self.is_killed.load(Relaxed) && !matches!(question, Question::Inspect) {
            return Err("the device has been killed".into());
        }
        match question {
            Question::Prepare { seed, faults } => {
                if let Some(seed) = *seed {
                    network.reseed(seed);
                }
                // The user's command is about to start. The WRs and admin commands that have failed
                // so far would not explain a failure of that command, so they are discarded.
                network.take_failures();
                self.inject(faults)
            }
            Question::Inspect => {
                serde_json::to_string(&self.inspect()).map_err(|error| error.to_string())
            }
            Question::User(Action::Counters { guest, names }) => self.counters(*guest, names),
            Question::User(Action::Objects { guest, count: true }) => {
                self.lines_for_nics(*guest, |nic| count_lines(network.object_counts(nic)))
            }
            Question::User(Action::Objects {
                guest,
                count: false,
            }) => self.lines_for_nics(*guest, |nic| network.describe_objects(nic)),
            Question::User(Action::Fault { specs }) => self.inject(specs),
            // The NICs are killed once this answer has been sent.
            Question::User(Action::Kill) => Ok(String::new()),
        }
    }

    /// Joins the lines that `describe` returns for each NIC of the guest with the number `guest`,
    /// or of all guests. Each line gets its NIC's name in front.
    fn lines_for_nics(
        &self,
        guest: Option<usize>,
        describe: impl Fn(usize) -> Vec<String>,
    ) -> Answer {
        let network = &self.engine.network;
        let mut nics = self.served_nics.clone();
        if let Some(guest) = guest {
            if !self.guest_numbers.contains(&guest) {
                return Err(FaultError::Guest(guest).to_string());
            }
            nics.retain(|&nic| network.name(nic).guest == guest);
            if nics.is_empty() {
                return Err(format!("guest{guest} has no emulated device"));
            }
        }
        let mut text = String::new();
        for nic in nics {
            let name = network.name(nic);
            for line in describe(nic) {
                let _ = writeln!(text, "{name} {line}");
            }
        }
        Ok(text)
    }

    /// Lists the counters `names`, or all counters if there are no names.
    fn counters(&self, guest: Option<usize>, names: &[String]) -> Answer {
        let network = &self.engine.network;
        // All NICs have the same counters, so the names of NIC 0 stand for all.
        let known_counters = network.counters(0);
        for name in names {
            if !known_counters.iter().any(|(known, _)| known == name) {
                return Err(format!("there is no counter '{name}'"));
            }
        }
        self.lines_for_nics(guest, |nic| {
            let mut counters = network.counters(nic);
            if !names.is_empty() {
                counters.retain(|(counter, _)| names.iter().any(|name| name == counter));
            }
            count_lines(counters)
        })
    }

    /// Injects all the faults that `specs` describe, or none if one of them is not valid.
    fn inject(&self, specs: &[String]) -> Answer {
        let network = &self.engine.network;
        let mut faults = Vec::new();
        for spec in specs {
            let fault = Fault::parse(spec, self.guest_numbers.clone())
                .and_then(|fault| fault.check_nics(self.nics_per_guest))
                .map_err(|error| error.to_string())?;
            faults.push(fault);
        }
        if faults.iter().any(Fault::needs_packets) && !network.has_packets() {
            return Err("a packet fault needs a run with --device roce --link packets".into());
        }
        for fault in &faults {
            network.inject(fault);
        }
        Ok(String::new())
    }

    /// Returns all that `ferry run` needs to judge and to explain one execution of the user's
    /// command.
    fn inspect(&self) -> Inspection {
        let mut inspection = Inspection::default();
        if !self.is_killed.load(Relaxed) {
            self.inspect_nics(&mut inspection);
        }
        inspection.recording_failure = recording::failure();
        inspection
    }

    fn inspect_nics(&self, inspection: &mut Inspection) {
        let network = &self.engine.network;
        inspection.explanation = network.take_failures();
        inspection.explanation.extend(network.describe_waits());
        if let Some(findings) = &self.findings {
            inspection.findings = findings.take(network);
        }
        for &nic in &self.served_nics {
            let name = network.name(nic).to_string();
            let first_dma_fault = network.memory(nic).faults().first;
            if let Some(fault) = first_dma_fault {
                let text = format!("made its device try a {fault}");
                inspection.dma_faults.push((name.clone(), text));
            }
            let counters = network.counters(nic).into_iter();
            let counters = counters.map(|(counter, value)| (counter.into(), value));
            inspection.counters.insert(name, counters.collect());
        }
    }

    /// Carries out `ferry ctl kill`: disconnects all NICs from their QEMUs, and exits unless
    /// `outlives_kill` is set.
    fn kill(&self) {
        self.is_killed.store(true, Relaxed);
        let _ = vfio::hang_up();
        if self.outlives_kill {
            return;
        }
        thread::sleep(EXIT_DELAY);
        // No `Question::Inspect` can follow, so the exit status has to tell of an incomplete file
        // of `--trace` or `--pcap`.
        if let Some(failure) = recording::failure() {
            print_notice!("{failure}");
            std::process::exit(ferry_protocol::FAILED.into());
        }
        std::process::exit(0);
    }
}
