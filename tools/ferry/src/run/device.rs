// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The launcher's handle on the device server: the `ferry device` child that emulates the run's
//! NICs.
//!
//! The *launcher* is the `ferry` process on the host that starts and supervises the guests. A
//! *round* is one execution of the user's command in all guests; `--repeat` asks for several.

use super::{process_group::ProcessGroup, queue::QueueSender, supervisor::Event};
use crate::cli::{GuestOptions, ModelSetup};
use anyhow::{Context, Result};
use ferry_protocol::{
    control::{self, Inspection, Question},
    run_dir::CONTROL_SOCKET,
};
use std::{
    env,
    io::{BufRead, BufReader},
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::{self, Path, PathBuf},
    process::Command,
    thread,
};

/// One `--fault`.
struct FaultSpec {
    text: String,
    /// Whether the fault takes effect as soon as it is injected, rather than when some operation
    /// triggers it. The driver's reset at probe would undo such a fault, so it is injected only
    /// when the command starts. All other faults are injected before boot, so that they can hit the
    /// probe.
    is_immediate: bool,
}

/// The running device server. Dropping it kills the process.
pub(super) struct DeviceProcess {
    pub(super) group: ProcessGroup,
    /// The other end is the server's standard input. The server exits when this socket closes, so
    /// it does not outlive even a launcher that is killed.
    stdin_socket: UnixStream,
    control_socket: PathBuf,
    faults: Vec<FaultSpec>,
}

/// Lets another thread wait until the device server is ready.
pub(super) struct Readiness(UnixStream);

impl Readiness {
    /// Blocks until the server is ready. Returns the Ethernet's MTU if the server runs the switch.
    pub(super) fn wait(self) -> Result<Option<usize>> {
        let line = BufReader::new(self.0).lines().next().and_then(Result::ok);
        let line = line.context("the emulated device did not start")?;
        Ok(line.parse().ok())
    }
}

impl DeviceProcess {
    /// Starts the server, with its sockets in the run's directory `dir`.
    pub(super) fn start(options: &GuestOptions, seed: u64, dir: &Path) -> Result<Self> {
        let GuestOptions { model, cluster, .. } = options;
        let ModelSetup { config, faults } = model.resolve(cluster).map_err(anyhow::Error::msg)?;
        let mut fault_specs = Vec::new();
        // `faults` has the parsed form of each text in `model.fault`, in the same order.
        for (text, fault) in model.fault.iter().zip(&faults) {
            fault_specs.push(FaultSpec {
                text: text.clone(),
                is_immediate: fault.is_immediate(),
            });
        }

        let mut command = Command::new(env::current_exe()?);
        command.arg("device");
        command.arg(format!("--seed={seed}"));
        let doorbell = if model.polls(&config) { "poll" } else { "trap" };
        command.args(["--doorbell", doorbell]);
        command.arg("--run-dir").arg(dir);
        command.args(cluster.to_arguments(&faults)?);
        for setting in model.settings() {
            command.arg(format!("--set={setting}"));
        }
        for check in &model.checks {
            command.arg(format!("--run-check={}", check.name()));
        }
        if let Some(trace) = &model.trace {
            command.arg("--trace").arg(path::absolute(trace)?);
        }
        for fault in &fault_specs {
            if !fault.is_immediate {
                command.arg(format!("--fault={}", fault.text));
            }
        }

        let (stdin_socket, child_socket) = UnixStream::pair()?;
        command.stdin(OwnedFd::from(child_socket));
        let (group, _child) = ProcessGroup::spawn(&mut command)?;
        Ok(Self {
            group,
            stdin_socket,
            control_socket: dir.join(CONTROL_SOCKET),
            faults: fault_specs,
        })
    }

    /// Returns a handle with which to wait for the line that the server writes once it is ready.
    pub(super) fn readiness(&self) -> Result<Readiness> {
        Ok(Readiness(self.stdin_socket.try_clone()?))
    }

    /// Injects the faults for the next round in the background, and then sends
    /// `Event::DevicePrepared` to the run's main thread.
    ///
    /// `new_seed` is set for every round but the first. A new seed clears the faults that are
    /// waiting to be triggered, so all faults are then injected again.
    pub(super) fn prepare(&self, new_seed: Option<u64>, sender: QueueSender) {
        let faults = self
            .faults
            .iter()
            .filter(|fault| fault.is_immediate || new_seed.is_some())
            .map(|fault| fault.text.clone());
        let question = Question::Prepare {
            seed: new_seed,
            faults: faults.collect(),
        };
        let socket = self.control_socket.clone();
        thread::spawn(move || {
            if new_seed.is_some() {
                // Killing the last round's leftover processes may have caused mistakes that
                // `--check` has recorded. An inspection fetches and clears those records, so its
                // result is dropped. If the inspection fails, the request below fails too and is
                // reported.
                let _ = control::inspect(&socket);
            }
            let answer =
                control::connect(&socket).and_then(|channel| control::ask(&channel, question));
            match answer {
                Ok(_) => sender.send_event(Event::DevicePrepared),
                Err(error) => sender.send_event(Event::Failed(format!("{error:#}"))),
            }
        });
    }

    /// Gets the NICs' counters, and the mistakes that `--check` has found, in the background,
    /// and then sends them to the run's main thread as `Event::Inspected`.
    pub(super) fn inspect(&self, sender: QueueSender) {
        let socket = self.control_socket.clone();
        let waiter = self.group.waiter();
        thread::spawn(move || {
            let inspection = match control::inspect(&socket) {
                Ok(inspection) => inspection,
                // The server has exited. After `ferry ctl kill` its status is 0, which is no
                // failure.
                Err(_) => {
                    if let Some(cause) = waiter.wait().failure() {
                        let message = format!("the emulated device ended with {cause}");
                        sender.send_event(Event::Failed(message));
                    }
                    Inspection::default()
                }
            };
            sender.send_event(Event::Inspected(inspection));
        });
    }
}
