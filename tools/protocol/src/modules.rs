// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Reads a kernel's `modules.dep`, for the host and for the guests.

/// The files to load for the module `name`, in order. There are none if it is built in or absent.
pub fn module_files<'a>(dependencies: &'a str, name: &str) -> Vec<&'a str> {
    let Some(at) = dependencies.find(&format!("/{name}.ko:")) else {
        return Vec::new();
    };
    let start = dependencies[..at]
        .rfind('\n')
        .map_or(0, |before| before + 1);
    let line = dependencies[start..].lines().next().unwrap_or_default();
    line.split([':', ' '])
        .filter(|file| !file.is_empty())
        .rev()
        .collect()
}
