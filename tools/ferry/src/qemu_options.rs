// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A list of QEMU's command-line options, which several modules add to.

use std::process::Command;

/// Options that each take one value, in order. QEMU gives PCI addresses to devices in that order.
#[derive(Default)]
pub(crate) struct QemuOptions(Vec<(&'static str, String)>);

impl QemuOptions {
    /// Appends an option such as `-device`, with its value.
    pub(crate) fn add(&mut self, option: &'static str, value: impl Into<String>) {
        self.0.push((option, value.into()));
    }

    pub(crate) fn append_to(&self, command: &mut Command) {
        for (option, value) in &self.0 {
            command.arg(option).arg(value);
        }
    }

    /// Formats the options for the user to paste into a shell. Only a value in JSON needs quotes,
    /// since the paths in the values are those of Ferry's own sockets.
    pub(crate) fn to_shell_line(&self) -> String {
        let mut words = Vec::new();
        for (option, value) in &self.0 {
            if value.contains('"') {
                words.push(format!("{option} '{value}'"));
            } else {
                words.push(format!("{option} {value}"));
            }
        }
        words.join(" ")
    }
}
