// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry-layers CHECKOUT` checks the imports of every Rust crate in the checkout.
//!
//! It fails if sibling modules import each other in a circle, or if an import goes against the
//! layers of `Documentation/internals/architecture.rst`. It reads source text and compiles nothing,
//! so it also works on the crates that only Kbuild can build.

mod circles;
mod imports;
mod layers;
mod modules;
mod paths;
#[cfg(test)]
mod tests;

use anyhow::{Context, Result, ensure};
use layers::Layers;
use std::{env, path::Path};

/// The folders of a checkout that hold Rust source.
const SOURCE_FOLDERS: [&str; 4] = ["drivers", "samples", "scripts", "tools"];

/// Returns a line for each forbidden import of the crates in the `folders` of `checkout`.
fn check(checkout: &Path, folders: &[&str], all_layers: &[Layers]) -> Result<Vec<String>> {
    let crates = modules::load_crates(checkout, folders)?;
    let mut errors = Vec::new();
    for krate in &crates {
        errors.extend(circles::check(&imports::find(krate)));
    }
    for layers in all_layers {
        let krate = crates
            .iter()
            .find(|krate| krate.root_file() == Path::new(layers.root_file))
            .with_context(|| format!("{} has layers, but is not a crate", layers.root_file))?;
        errors.extend(layers.check(krate, &imports::find(krate)));
    }
    Ok(errors)
}

fn main() -> Result<()> {
    let checkout = env::args().nth(1).context("usage: ferry-layers CHECKOUT")?;
    let errors = check(Path::new(&checkout), &SOURCE_FOLDERS, &layers::ALL)?;
    for error in &errors {
        eprintln!("{error}");
    }
    ensure!(
        errors.is_empty(),
        "imports must point one way; see Documentation/internals/architecture.rst"
    );
    Ok(())
}
