// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What `ferry doctor` finds of the parts of a run, and of setup. It changes nothing.

use crate::{
    host_tools::output,
    kernel,
    roots::{self, Suite},
    sandbox::{Privilege, has_namespaces},
    setup::Setup,
    toolchain,
};
use anyhow::Result;
use rustix::fs::{Access, access};
use std::process::Command;

pub enum Finding {
    /// The host has this.
    Ok(String),
    /// Runs work without this, and the text says what does not.
    Note(String),
    /// No run can work, and the text says how to fix that.
    Lacks(String),
}

/// `Ok` if it `holds`, and else a note of the `consequence`.
fn optional(holds: bool, what: &str, consequence: &str) -> Finding {
    match holds {
        true => Finding::Ok(what.into()),
        false => Finding::Note(format!("no {what}: {consequence}")),
    }
}

/// What `ferry exec`, `--package` and the building of kernels and modules need.
fn examine_privileges(setup: &Setup) -> Result<Vec<Finding>> {
    let tools = setup.host_tools()?;
    let namespaces = optional(
        has_namespaces(&tools),
        "namespaces",
        "`ferry exec` runs in a guest",
    );
    let privilege = match Privilege::without_sudo(&tools, true) {
        Ok(_) => Finding::Ok("the privilege to add packages".into()),
        Err(lack) => Finding::Note(format!("--package needs sudo, since {lack}")),
    };
    Ok(vec![namespaces, privilege])
}

fn examine_bundle(setup: &Setup) -> Result<Vec<Finding>> {
    let mut findings = vec![Finding::Ok("a bundle, with all that a run needs".into())];
    let cache = setup.cache_path().ok();
    let nearest = cache
        .as_ref()
        .and_then(|cache| cache.ancestors().find(|dir| dir.exists()));
    let is_writable =
        nearest.is_some_and(|dir| dir.is_dir() && access(dir, Access::WRITE_OK).is_ok());
    let consequence = "--package, --kernel and `ferry exec` need one; set FERRY_CACHE";
    findings.push(optional(
        is_writable,
        "cache that can be written",
        consequence,
    ));
    findings.extend(examine_privileges(setup)?);
    Ok(findings)
}

fn examine_checkout(setup: &Setup) -> Result<Vec<Finding>> {
    let cache = setup.cache_path()?;
    let later = "the first run makes it";
    if !toolchain::path(setup)?.is_dir() {
        let mut check = Command::new(setup.sources.join("scripts/check-host"));
        let host = match output(check.arg(&cache)) {
            Ok(_) => Finding::Ok("a host that can set Ferry up".into()),
            Err(why) => Finding::Lacks(why.to_string().trim_start_matches("ferry: ").into()),
        };
        return Ok(vec![host, optional(false, "toolchain", later)]);
    }
    let has_root = cache.join(roots::entry(setup, Suite::Trixie)?).is_dir();
    let mut findings = vec![
        optional(true, "toolchain", later),
        optional(has_root, "root for the guests", later),
        optional(
            kernel::fetched(setup)?.is_some(),
            "guest kernel",
            "the first run fetches it",
        ),
    ];
    findings.extend(examine_privileges(setup)?);
    Ok(findings)
}

pub fn examine(setup: &Setup) -> Result<Vec<Finding>> {
    if setup.bundle.is_some() {
        examine_bundle(setup)
    } else {
        examine_checkout(setup)
    }
}
