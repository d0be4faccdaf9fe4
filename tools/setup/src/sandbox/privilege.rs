// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Decides how `ferry sandbox` gets the privilege to enter a sandbox. sudo is the last resort.
//!
//! A *sandbox* runs a command on the host with another directory as its `/`.

use super::{Users, bubblewrap::has_namespaces};
use crate::{
    host_tools::{HostTools, UNSHARE},
    subprocess::capture,
};
use anyhow::{Result, ensure};
use rustix::process::geteuid;
use std::{
    io::{self, IsTerminal},
    path::Path,
    process::Command,
    sync::Once,
};

/// A way to start `ferry sandbox` with enough privilege.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Privilege {
    /// Directly, because the user is the superuser, or bubblewrap can make a user namespace.
    Direct,
    /// In a user namespace that also maps the user's ids from `/etc/subuid` and `/etc/subgid`.
    SubordinateIds,
    /// As the superuser, through sudo.
    Sudo,
}

impl Privilege {
    /// Returns a way into a sandbox that needs no sudo. `users` tells whether one user or many own
    /// files there. The error tells the user why there is none.
    pub(crate) fn without_sudo(tools: &HostTools, users: Users) -> Result<Self, &'static str> {
        if geteuid().is_root() {
            return Ok(Self::Direct);
        }
        if !has_namespaces(tools) {
            return Err("this host refuses user namespaces");
        }
        if users == Users::One {
            return Ok(Self::Direct);
        }
        let mut trial = Self::SubordinateIds.command(tools, Path::new("true"));
        match capture(&mut trial) {
            Ok(_) => Ok(Self::SubordinateIds),
            Err(_) => Err("this host lacks newuidmap, or your ids in /etc/subuid and /etc/subgid"),
        }
    }

    /// Returns a way into a sandbox with `users`. If that is sudo, the user is told why, and is
    /// asked for any password during this call.
    pub(super) fn acquire(tools: &HostTools, users: Users) -> Result<Self> {
        static SUDO_EXPLAINED: Once = Once::new();
        let reason = match Self::without_sudo(tools, users) {
            Ok(privilege) => return Ok(privilege),
            Err(reason) => reason,
        };
        let refusal = format!("setup needs root or sudo, since {reason}");

        let trial = Command::new("sudo")
            .args(["--non-interactive", "true"])
            .output();
        let has_sudo = trial.is_ok();
        let works_without_password = trial.is_ok_and(|output| output.status.success());
        let can_ask_for_password = has_sudo && io::stderr().is_terminal();
        ensure!(works_without_password || can_ask_for_password, refusal);

        SUDO_EXPLAINED.call_once(|| {
            print_notice!("using sudo for setup, because {reason}; a run needs none");
        });
        if !works_without_password {
            // sudo asks for the password here, and remembers it for the real command.
            let status = Command::new("sudo").arg("true").status()?;
            ensure!(status.success(), refusal);
        }
        Ok(Self::Sudo)
    }

    /// Returns a command that runs `program` with this privilege.
    pub(super) fn command(self, tools: &HostTools, program: &Path) -> Command {
        match self {
            Self::Direct => Command::new(program),
            Self::SubordinateIds => {
                let mut unshare = tools.command(UNSHARE);
                unshare.args(["--map-auto", "--map-root-user", "--"]);
                unshare.arg(program);
                unshare
            }
            Self::Sudo => {
                let mut sudo = Command::new("sudo");
                sudo.arg("--").arg(program);
                sudo
            }
        }
    }
}
