// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The process that serves a run's NICs.

use super::{
    group::Group,
    input::Inputs,
    supervisor::{End, Event},
};
use crate::cli::GuestOptions;
use anyhow::{Context, Result};
use ferry_protocol::{
    control::{self, Inspection, Question},
    run_dir::CONTROL_SOCKET,
};
use std::{
    io::{BufRead, BufReader},
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::{Path, PathBuf},
    process::Command,
    thread,
};

/// Ends when its standard input does, and so however the run ends.
pub(super) struct DeviceProcess {
    pub(super) group: Group,
    input: UnixStream,
    socket: PathBuf,
    /// Each fault, and whether it happens at once. The driver's first reset would undo those, so
    /// they wait for the command.
    faults: Vec<(String, bool)>,
}

impl DeviceProcess {
    pub(super) fn start(options: &GuestOptions, seed: u64, dir: &Path) -> Result<Self> {
        let GuestOptions { model, cluster, .. } = options;
        let (config, faults) = model.parse(cluster).map_err(anyhow::Error::msg)?;
        let mut command = Command::new(std::env::current_exe()?);
        let doorbell = if model.polls(&config) { "poll" } else { "trap" };
        command.args([
            "device",
            &format!("--seed={seed}"),
            "--doorbell",
            doorbell,
            "--run-dir",
        ]);
        command.arg(dir).args(cluster.arguments(&faults)?);
        command.args(
            model
                .settings()
                .iter()
                .map(|setting| format!("--set={setting}")),
        );
        command.args(
            model
                .checks
                .iter()
                .map(|check| format!("--run-check={}", check.name())),
        );
        if let Some(trace) = &model.trace {
            command.arg("--trace").arg(std::path::absolute(trace)?);
        }
        let faults = model
            .fault
            .iter()
            .cloned()
            .zip(faults.iter().map(|it| it.is_immediate()));
        let faults = Vec::from_iter(faults);
        let waiting = faults.iter().filter(|(_, is_immediate)| !is_immediate);
        command.args(waiting.map(|(spec, _)| format!("--fault={spec}")));
        let (input, its_input) = UnixStream::pair()?;
        let (group, _) = Group::spawn(command.stdin(OwnedFd::from(its_input)))?;
        Ok(Self {
            group,
            input,
            socket: dir.join(CONTROL_SOCKET),
            faults,
        })
    }

    /// A function that waits until it serves, and gives the Ethernet's MTU if it runs that.
    pub(super) fn readiness(&self) -> Result<impl FnOnce() -> Result<Option<usize>> + use<>> {
        let mut lines = BufReader::new(self.input.try_clone()?).lines();
        Ok(move || {
            let line = lines.next().and_then(Result::ok);
            Ok(line
                .context("the emulated device did not start")?
                .parse()
                .ok())
        })
    }

    /// A new `seed` ends the faults that wait, so those are then injected again too.
    ///
    /// What `--check` has found between two rounds is dropped. The last round has been judged, and
    /// the findings come from killing what it left running.
    pub(super) fn prepare(&self, seed: Option<u64>, inputs: Inputs) {
        let due = self
            .faults
            .iter()
            .filter(|(_, is_immediate)| *is_immediate || seed.is_some());
        let question = Question::Prepare {
            seed,
            faults: due.map(|(spec, _)| spec.clone()).collect(),
        };
        let socket = self.socket.clone();
        thread::spawn(move || {
            if seed.is_some() {
                // If the device does not answer this, the next question fails too and says why.
                let _ = control::inspect(&socket);
            }
            let answer = control::connect(&socket).and_then(|it| control::ask(&it, question));
            inputs.event(
                answer.map_or_else(|why| Event::Failed(format!("{why:#}")), |_| Event::Prepared),
            )
        });
    }

    /// A process that `ferry ctl kill` has ended has nothing to say. Any other end is a failure.
    pub(super) fn inspect(&self, inputs: Inputs) {
        let (socket, wait) = (self.socket.clone(), self.group.waiter());
        thread::spawn(move || {
            let found = control::inspect(&socket).unwrap_or_else(|_| {
                let how = match wait() {
                    End::Clean => return Inspection::default(),
                    End::Status(status) => format!("status {status}"),
                    End::Signal(signal) => format!("signal {signal}"),
                };
                inputs.event(Event::Failed(format!(
                    "the emulated device ended with {how}"
                )));
                Inspection::default()
            });
            inputs.event(Event::Inspected(found));
        });
    }
}
