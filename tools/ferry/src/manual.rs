// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The manual pages and the shells' completions, which are made from the command line's definition.

use crate::cli::Cli;
use anyhow::{Context, Result};
use clap::{Command, CommandFactory};
use clap_complete::Shell;
use std::{fs, path::Path};

const COMPLETIONS: [(Shell, &str); 3] = [
    (Shell::Bash, "bash-completion/completions/ferry"),
    (Shell::Fish, "fish/vendor_completions.d/ferry.fish"),
    (Shell::Zsh, "zsh/site-functions/_ferry"),
];

/// The completions would offer hidden subcommands too.
fn public() -> Command {
    let all = Cli::command();
    Command::new("ferry")
        .version(env!("CARGO_PKG_VERSION"))
        .about(all.get_about().cloned().unwrap_or_default())
        .after_help("The whole manual is in share/doc/ferry, under the prefix of this page.")
        .subcommand_required(true)
        .subcommands(
            all.get_subcommands()
                .filter(|command| !command.is_hide_set())
                .cloned(),
        )
}

pub(crate) fn write(share: &Path) -> Result<()> {
    let write_all = || {
        let pages = share.join("man/man1");
        fs::create_dir_all(&pages)?;
        clap_mangen::generate_to(public(), pages)?;
        COMPLETIONS.into_iter().try_for_each(|(shell, name)| {
            let (path, mut text) = (share.join(name), Vec::new());
            clap_complete::generate(shell, &mut public(), "ferry", &mut text);
            fs::create_dir_all(path.parent().unwrap_or(share))?;
            fs::write(path, text)
        })
    };
    write_all().with_context(|| format!("cannot write in {}", share.display()))
}
