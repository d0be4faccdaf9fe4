// SPDX-License-Identifier: GPL-2.0

//! The process that serves a run's NICs.

use crate::{
    cli::{Action, RunOptions},
    control::{self, Question},
    run_dir::CONTROL_SOCKET,
};
use anyhow::{Result, anyhow, ensure};
use std::{
    io::{BufRead, BufReader},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

/// Ends when its standard input does, and so however the run ends.
pub(super) struct DeviceProcess {
    child: Child,
    socket: PathBuf,
    /// Faults that the driver's first reset would undo, and so wait for the command.
    immediate: Vec<String>,
    /// That of the Ethernet, if the process runs it.
    pub(super) mtu: Option<usize>,
}

impl DeviceProcess {
    pub(super) fn start(options: &RunOptions, seed: u64, dir: &Path) -> Result<Self> {
        let RunOptions { model, cluster, .. } = options;
        let (_, faults) = model.parse(cluster).map_err(anyhow::Error::msg)?;
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args([
                "device",
                &format!("--seed={seed}"),
                if model.polls(cluster.count() * options.cpus) {
                    "--doorbell=poll"
                } else {
                    "--doorbell=trap"
                },
                "--run-dir",
            ])
            .arg(dir)
            .args(cluster.arguments(&faults)?);
        command.args(model.settings().iter().map(|setting| format!("--set={setting}")));
        if let Some(trace) = &model.trace {
            command.arg("--trace").arg(std::path::absolute(trace)?);
        }
        let mut immediate = Vec::new();
        for (spec, fault) in model.fault.iter().zip(faults) {
            match fault.is_immediate() {
                true => immediate.push(spec.clone()),
                false => drop(command.arg(format!("--fault={spec}"))),
            }
        }
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0).spawn()?;
        let line = child.stdout.take().and_then(|out| BufReader::new(out).lines().next()?.ok());
        let mtu = line.as_ref().and_then(|line| line.parse().ok());
        let process = Self { child, socket: dir.join(CONTROL_SOCKET), immediate, mtu };
        ensure!(line.is_some(), "the emulated device did not start");
        Ok(process)
    }

    fn ask(&self, question: Question) -> Result<String> {
        control::ask(&control::connect(&self.socket)?, question)
    }

    pub(super) fn inject_immediate_faults(&self) -> Result<()> {
        self.ask(Question::User(Action::Fault { specs: self.immediate.clone() })).map(drop)
    }

    /// Fails if a guest gave the device a bad address, or if the process crashed.
    pub(super) fn check(&mut self) -> Result<()> {
        match self.ask(Question::DmaFaults) {
            Ok(faults) if faults.is_empty() => Ok(()),
            Ok(faults) => Err(anyhow!("{}", faults.trim_end().replace('\n', "; "))),
            Err(_) => {
                drop(self.child.stdin.take());
                let status = self.child.wait()?;
                ensure!(status.success(), "the emulated device ended with {status}");
                Ok(())
            }
        }
    }
}

impl Drop for DeviceProcess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
