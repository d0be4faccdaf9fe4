// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The names of the kinds of RDMA mistake that `ferry run --check` looks for. `--check=KIND` and
//! the files of `--suppress` use these names.

use ferry_device::Check;

/// Returns the text of `--check=help`.
pub(crate) fn help() -> String {
    let mut text = String::new();
    // The names take a column of 16 characters.
    for (_, name, description) in Check::ALL {
        text += &format!("{name:16}{description}\n");
    }
    text
}

/// Parses the name of one kind, or `all`. Case does not matter, and `_` stands for `-`.
pub(crate) fn parse_kinds(text: &str) -> Result<Vec<Check>, String> {
    let wanted = text.trim().to_lowercase().replace('_', "-");
    let mut kinds = Vec::new();
    for (kind, name, _) in Check::ALL {
        if wanted == name || wanted == "all" {
            kinds.push(kind);
        }
    }
    if kinds.is_empty() {
        let text = text.escape_debug();
        return Err(format!(
            "there is no check '{text}'; --check=help lists them"
        ));
    }
    Ok(kinds)
}
