// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What dpkg knows of a root.

use anyhow::{Context, Result};
use std::{collections::BTreeMap, fs, path::Path};

/// Packages' names, each with its version.
pub(crate) type Versions = BTreeMap<String, String>;

/// The value of a field in one paragraph of a control file.
pub(crate) fn field<'a>(paragraph: &'a str, name: &str) -> Option<&'a str> {
    paragraph
        .lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
}

pub(crate) fn installed(root: &Path) -> Result<Versions> {
    let file = root.join("var/lib/dpkg/status");
    let status =
        fs::read_to_string(&file).with_context(|| format!("cannot read {}", file.display()))?;
    let package = |text| {
        Some((
            field(text, "Package")?.into(),
            field(text, "Version")?.into(),
        ))
    };
    Ok(status.split("\n\n").filter_map(package).collect())
}

/// The installed packages that have one of `files`, which are paths in the root.
pub(crate) fn owners(root: &Path, files: &[&Path]) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(root.join("var/lib/dpkg/info"))? {
        let path = entry?.path();
        if path.extension().is_none_or(|ending| ending != "list") {
            continue;
        }
        let list = fs::read_to_string(&path)?;
        if list
            .lines()
            .any(|line| files.contains(&Path::new(line.trim_start_matches('/'))))
        {
            let name = path.file_stem().unwrap_or_default().to_string_lossy();
            names.push(name.trim_end_matches(":amd64").into());
        }
    }
    Ok(names)
}
