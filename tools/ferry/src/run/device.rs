// SPDX-License-Identifier: GPL-2.0

//! The process that serves a run's NICs.

use crate::{
    cli::{Action, Device, RunOptions},
    control::{self, Question},
    run_dir::CONTROL_SOCKET,
};
use anyhow::{Result, anyhow, ensure};
use std::{
    io::Read,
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
}

impl DeviceProcess {
    pub(super) fn start(options: &RunOptions, seed: u64, dir: &Path) -> Result<Self> {
        let model = &options.model;
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args([
                "device",
                if options.device == Device::Roce { "--device=roce" } else { "--device=efa" },
                &format!("--guests={}", options.guests),
                &format!("--seed={seed}"),
                if model.polls(options.guests * options.cpus) {
                    "--doorbell=poll"
                } else {
                    "--doorbell=trap"
                },
                "--run-dir",
            ])
            .arg(dir);
        command.args(model.settings().iter().map(|setting| format!("--set={setting}")));
        if let Some(trace) = &model.trace {
            command.arg("--trace").arg(std::path::absolute(trace)?);
        }
        let mut immediate = Vec::new();
        for (spec, fault) in model
            .fault
            .iter()
            .zip(model.parse(options.device, options.guests).map_err(anyhow::Error::msg)?.1)
        {
            match fault.is_immediate() {
                true => immediate.push(spec.clone()),
                false => drop(command.arg(format!("--fault={spec}"))),
            }
        }
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0).spawn()?;
        let listening = child.stdout.take().is_some_and(|mut out| out.read_exact(&mut [0]).is_ok());
        let process = Self { child, socket: dir.join(CONTROL_SOCKET), immediate };
        ensure!(listening, "the emulated device did not start");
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
