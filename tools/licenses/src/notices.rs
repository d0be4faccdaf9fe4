// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Writes the licence texts of the crates that are linked into a bundle's binaries, and a list that
//! gives the source of each crate.
//!
//! `tools/setup/src/bundle/notices.rs` does the same for the bundle's Debian packages.
//!
//! A *bundle* is a ready-built copy of Ferry, for distribution.

use crate::policy;
use anyhow::{Context, Result};
use cargo_metadata::{DependencyKind, Metadata, NodeDep, Package};
use std::{collections::BTreeSet, fs, path::Path};

/// The workspace's packages whose binaries are in a bundle: the `ferry` program and `libferry`.
const SHIPPED_PACKAGES: [&str; 2] = ["ferry", "ferry-provider"];
/// A file at the top of a crate is a notice if its name, in upper case, begins with one of these.
const NOTICE_PREFIXES: [&str; 6] = [
    "COPYING",
    "COPYRIGHT",
    "LICENCE",
    "LICENSE",
    "NOTICE",
    "UNLICENSE",
];
const LIST_FILE: &str = "crates.txt";
const LIST_HEADING: &str = "# NAME\tVERSION\tLICENCE\tREPOSITORY\n";
/// The directory that has a subdirectory `NAME-VERSION` with the notices of each crate.
const NOTICES_DIR: &str = "crates";

/// Whether the code of `dependency` ends up in the binary of the crate that depends on it. That is
/// not so for procedural macros, or for the dependencies of build scripts and tests.
fn is_linked(metadata: &Metadata, dependency: &NodeDep) -> bool {
    let is_normal = dependency
        .dep_kinds
        .iter()
        .any(|info| info.kind == DependencyKind::Normal);
    let targets = &metadata[&dependency.pkg].targets;
    is_normal && !targets.iter().any(|target| target.is_proc_macro())
}

/// Returns the other projects' crates that are linked into [`SHIPPED_PACKAGES`], sorted by name.
///
/// cargo's metadata has the union of the features that the whole workspace uses, so the result may
/// have a few crates more than the binaries do.
fn linked_crates(metadata: &Metadata) -> Result<Vec<&Package>> {
    let graph = metadata.resolve.as_ref();
    let graph = graph.context("cargo has not resolved the dependencies")?;
    let members = metadata.workspace_packages();
    let mut to_visit = Vec::new();
    for name in SHIPPED_PACKAGES {
        let member = members.iter().find(|package| package.name == name);
        let member = member.with_context(|| format!("the workspace has no package {name}"))?;
        to_visit.push(&member.id);
    }

    let mut visited = BTreeSet::new();
    while let Some(id) = to_visit.pop() {
        let is_new = visited.insert(id);
        if !is_new {
            continue;
        }
        for dependency in &graph[id].deps {
            if is_linked(metadata, dependency) {
                to_visit.push(&dependency.pkg);
            }
        }
    }

    let mut crates: Vec<&Package> = visited
        .into_iter()
        .filter(|id| !metadata.workspace_members.contains(id))
        .map(|id| &metadata[id])
        .collect();
    crates.sort_by_key(|package| (&package.name, &package.version));
    Ok(crates)
}

/// Copies the notices at the top of `package`'s source into `destination`, and returns their
/// number.
fn copy_own_notices(package: &Package, destination: &Path) -> Result<usize> {
    let mut count = 0;
    for entry in fs::read_dir(package.manifest_path.with_file_name(""))? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_uppercase();
        let is_notice = NOTICE_PREFIXES
            .iter()
            .any(|prefix| name.starts_with(prefix));
        if is_notice && entry.path().is_file() {
            // Unlike `fs::copy`, this does not carry over the file's mode.
            fs::write(destination.join(entry.file_name()), fs::read(entry.path())?)?;
            count += 1;
        }
    }
    Ok(count)
}

/// For a crate that is published without its licence files, writes the standard text of each
/// allowed licence in its expression `license`, and the authors that its manifest names.
fn write_standard_notices(package: &Package, license: &str, destination: &Path) -> Result<()> {
    for requirement in policy::parse(license)?.requirements() {
        if !policy::is_allowed(&requirement.req) {
            continue;
        }
        if let Some(id) = requirement.req.license.id() {
            fs::write(destination.join(format!("LICENSE-{}", id.name)), id.text())?;
        }
    }
    if !package.authors.is_empty() {
        fs::write(
            destination.join("AUTHORS"),
            package.authors.join("\n") + "\n",
        )?;
    }
    Ok(())
}

/// Writes the list of the linked crates, and the notices of each, into `dir`.
pub(crate) fn write(metadata: &Metadata, dir: &Path) -> Result<()> {
    let mut list = String::from(LIST_HEADING);
    for package in linked_crates(metadata)? {
        let name = &package.name;
        let version = &package.version;
        // A bundle must not be made with a crate that `make lint` would refuse.
        policy::check(package.license.as_deref()).with_context(|| format!("{name} {version}"))?;
        let license = package.license.as_deref().unwrap_or_default();
        let repository = package.repository.as_ref().or(package.homepage.as_ref());
        let repository = repository.map_or("none given", String::as_str);
        list += &format!("{name}\t{version}\t{license}\t{repository}\n");

        let destination = dir.join(NOTICES_DIR).join(format!("{name}-{version}"));
        fs::create_dir_all(&destination)?;
        let copied = copy_own_notices(package, &destination)?;
        if copied == 0 {
            write_standard_notices(package, license, &destination)?;
        }
    }
    Ok(fs::write(dir.join(LIST_FILE), list)?)
}
