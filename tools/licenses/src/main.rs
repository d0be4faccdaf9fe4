// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry-licenses`: the licences of the crates that the cargo workspace in the current directory
//! depends on.
//!
//! - `ferry-licenses check`, part of `make lint`, fails if a crate's licence is not allowed.
//! - `ferry-licenses notices DIR`, part of `make bundle`, writes the licence texts of the crates
//!   that are linked into `ferry` and `libferry`.
//!
//! A *bundle* is a ready-built copy of Ferry, for distribution.

mod notices;
mod policy;

use anyhow::{Context, Result, bail, ensure};
use cargo_metadata::{Metadata, MetadataCommand};
use std::{env, path::Path};

/// The only target that the workspace is built for. Crates for other systems are never compiled.
const TARGET: &str = "x86_64-unknown-linux-gnu";

/// Asks cargo for the packages of the workspace in the current directory, and their dependencies.
fn read_metadata() -> Result<Metadata> {
    MetadataCommand::new()
        .other_options(["--locked", "--filter-platform", TARGET].map(String::from))
        .exec()
        .context("cannot read the workspace's dependencies")
}

/// Fails if any package has a licence that is not allowed, and names each such package.
fn check(metadata: &Metadata) -> Result<()> {
    let mut problems = Vec::new();
    for package in &metadata.packages {
        if let Err(error) = policy::check(package.license.as_deref()) {
            problems.push(format!("{} {}: {error}", package.name, package.version));
        }
    }
    ensure!(
        problems.is_empty(),
        "these crates do not meet the policy in tools/licenses/src/policy.rs:\n{}",
        problems.join("\n")
    );
    Ok(())
}

fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    match arguments.as_slice() {
        [action] if action == "check" => check(&read_metadata()?),
        [action, dir] if action == "notices" => notices::write(&read_metadata()?, Path::new(dir)),
        _ => bail!("usage: ferry-licenses check | ferry-licenses notices DIR"),
    }
}
