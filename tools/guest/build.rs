// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Builds the library that `--check` preloads, which the program then holds.

use std::{env, fs, path::Path, process::Command};

/// It names no C library and binds late, so that it loads under any glibc, and into any program.
const FLAGS: &str = "-O2 -std=gnu17 -D_GNU_SOURCE -shared -fPIC -fvisibility=hidden -nostdlib -s \
    -fno-omit-frame-pointer -fno-optimize-sibling-calls -fno-stack-protector -Wl,-z,lazy";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=preload");
    let mut sources = Vec::from_iter(fs::read_dir("preload")?.flatten().map(|entry| entry.path()));
    sources.retain(|path| path.extension().is_some_and(|ending| ending == "c"));
    sources.sort();
    let library = Path::new(&env::var("OUT_DIR")?).join("preload.so");
    let mut gcc = Command::new("gcc");
    gcc.args(FLAGS.split_whitespace())
        .arg("-o")
        .arg(library)
        .args(sources);
    gcc.status()?
        .success()
        .then_some(())
        .ok_or("gcc has failed".into())
}
