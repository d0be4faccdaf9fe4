// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Generates the man pages and the shell completions of a *bundle*, a relocatable installation of
//! Ferry, from the command line's definition.

use crate::cli::Cli;
use anyhow::{Context, Result};
use clap::{Command, CommandFactory};
use clap_complete::Shell;
use std::{fs, io, path::Path};

/// Each shell, and the path under `share/` at which it looks for Ferry's completions.
const COMPLETIONS: [(Shell, &str); 3] = [
    (Shell::Bash, "bash-completion/completions/ferry"),
    (Shell::Fish, "fish/vendor_completions.d/ferry.fish"),
    (Shell::Zsh, "zsh/site-functions/_ferry"),
];

/// Returns the command line without its hidden subcommands, which the completions would offer.
fn public_command() -> Command {
    let full = Cli::command();
    let public_subcommands = full
        .get_subcommands()
        .filter(|subcommand| !subcommand.is_hide_set());
    Command::new("ferry")
        .version(env!("CARGO_PKG_VERSION"))
        .about(full.get_about().cloned().unwrap_or_default())
        .after_help(
            "The whole manual is share/doc/ferry/html/index.html, under the prefix of this page.",
        )
        .subcommand_required(true)
        .subcommands(public_subcommands.cloned())
}

fn write_man_pages(share_dir: &Path) -> io::Result<()> {
    let dir = share_dir.join("man/man1");
    fs::create_dir_all(&dir)?;
    clap_mangen::generate_to(public_command(), dir)
}

fn write_completions(share_dir: &Path) -> io::Result<()> {
    for (shell, relative_path) in COMPLETIONS {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut public_command(), "ferry", &mut script);
        let path = share_dir.join(relative_path);
        fs::create_dir_all(path.parent().unwrap_or(share_dir))?;
        fs::write(path, script)?;
    }
    Ok(())
}

/// Writes the man pages and the completions into a bundle's `share` directory.
pub(crate) fn write(share_dir: &Path) -> Result<()> {
    let context = || format!("cannot write in {}", share_dir.display());
    write_man_pages(share_dir).with_context(context)?;
    write_completions(share_dir).with_context(context)
}
