// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! How a sandbox's process comes by the privilege that it needs.

use super::has_namespaces;
use crate::host_tools::{HostTools, UNSHARE, output};
use anyhow::{Result, ensure};
use rustix::process::geteuid;
use std::{
    io::{self, IsTerminal},
    path::Path,
    process::Command,
    sync::Once,
};

const SUBORDINATE_IDS: [&str; 2] = ["--map-auto", "--map-root-user"];

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Privilege {
    /// The caller is root, or can make a user namespace.
    Own,
    /// A user namespace that also has the caller's ids from `/etc/subuid`.
    SubordinateIds,
    Sudo,
}

impl Privilege {
    /// What will do without sudo. The error says what the host lacks for that.
    pub(crate) fn without_sudo(tools: &HostTools, many_users: bool) -> Result<Self, &'static str> {
        if geteuid().is_root() {
            Ok(Self::Own)
        } else if !has_namespaces(tools) {
            Err("this host refuses user namespaces")
        } else if !many_users {
            Ok(Self::Own)
        } else if output(&mut Self::SubordinateIds.command(tools, "true".as_ref())).is_ok() {
            Ok(Self::SubordinateIds)
        } else {
            Err("this host lacks newuidmap, or your ids in /etc/subuid and /etc/subgid")
        }
    }

    /// Falls back on sudo, which may ask for a password now.
    pub(super) fn acquire(tools: &HostTools, many_users: bool) -> Result<Self> {
        static EXPLAINED: Once = Once::new();
        let lack = match Self::without_sudo(tools, many_users) {
            Ok(privilege) => return Ok(privilege),
            Err(lack) => lack,
        };
        let quietly = Command::new("sudo")
            .args(["--non-interactive", "true"])
            .output();
        let is_allowed = quietly.as_ref().is_ok_and(|it| it.status.success());
        let can_ask = quietly.is_ok() && io::stderr().is_terminal();
        let refusal = format!("setup needs root or sudo, since {lack}");
        ensure!(is_allowed || can_ask, refusal);
        EXPLAINED
            .call_once(|| print_notice!("using sudo for setup, because {lack}; a run needs none"));
        ensure!(
            is_allowed || Command::new("sudo").arg("true").status()?.success(),
            refusal
        );
        Ok(Self::Sudo)
    }

    pub(super) fn command(self, tools: &HostTools, program: &Path) -> Command {
        let mut command = match self {
            Self::Own => return Command::new(program),
            Self::SubordinateIds => tools.command(UNSHARE),
            Self::Sudo => Command::new("sudo"),
        };
        if self == Self::SubordinateIds {
            command.args(SUBORDINATE_IDS);
        }
        command.arg("--").arg(program);
        command
    }
}
