// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Looks a kernel module up in `modules.dep`. The host does so to build the guests' initramfs, and
//! a guest to load its other modules.

/// Returns the files to load for the module in the file `NAME.ko`, dependencies first. The list is
/// empty if the module is built in or does not exist.
///
/// Each line of `modules_dep` has the form `DIR/NAME.ko: DEPENDENCY...`, and its files must be
/// loaded from right to left.
pub fn module_files<'a>(modules_dep: &'a str, name: &str) -> Vec<&'a str> {
    // The file has thousands of lines, and one search is quicker than a look at each.
    let Some(position) = modules_dep.find(&format!("/{name}.ko:")) else {
        return Vec::new();
    };
    let line_start = match modules_dep[..position].rfind('\n') {
        Some(newline) => newline + 1,
        None => 0,
    };
    let line = modules_dep[line_start..].lines().next().unwrap_or_default();
    let files = line.split([':', ' ']).filter(|file| !file.is_empty());
    files.rev().collect()
}
