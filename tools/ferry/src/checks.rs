// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The kinds of `--check`, as the user names them.

use ferry_device::Check;

pub(crate) fn help() -> String {
    Check::ALL
        .iter()
        .flat_map(|(_, name, text)| [format!("{name:16}"), format!("{text}\n")])
        .collect()
}

/// The kinds that a word names: one, or `all`.
pub(crate) fn kinds(word: &str) -> Result<Vec<Check>, String> {
    let name = word.trim().to_lowercase().replace('_', "-");
    let named = Check::ALL
        .iter()
        .filter(|(_, its, _)| *its == name || name == "all");
    Some(Vec::from_iter(named.map(|&(check, ..)| check)))
        .filter(|found| !found.is_empty())
        .ok_or_else(|| {
            format!(
                "there is no check '{}'; --check=help lists them",
                word.escape_debug()
            )
        })
}
