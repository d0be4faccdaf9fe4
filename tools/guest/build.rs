// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Compiles `tools/guest/preload/`, the library that `ferry run --check` loads into the guests'
//! programs to record their verbs calls. `tools/guest/src/check.rs` embeds the result.

use std::{env, error::Error, fs, path::Path, process::Command};

const SOURCE_DIR: &str = "preload";

const GCC_FLAGS: &[&str] = &[
    "-O2",
    "-std=gnu17",
    "-D_GNU_SOURCE",
    "-shared",
    "-fPIC",
    "-fvisibility=hidden",
    "-s",
    // The library names no C library and binds its symbols lazily, so that it loads under any
    // version of glibc, and into programs that do not use libibverbs.
    "-nostdlib",
    "-fno-stack-protector",
    "-Wl,-z,lazy",
    // The library's wrapper of a verb finds its caller through the wrapper's own stack frame, so
    // the compiler must keep that frame.
    "-fno-omit-frame-pointer",
    "-fno-optimize-sibling-calls",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={SOURCE_DIR}");

    let mut sources = Vec::new();
    for entry in fs::read_dir(SOURCE_DIR)? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "c") {
            sources.push(path);
        }
    }
    // A fixed order makes the build reproducible.
    sources.sort();

    let library = Path::new(&env::var("OUT_DIR")?).join("preload.so");
    let status = Command::new("gcc")
        .args(GCC_FLAGS)
        .arg("-o")
        .arg(library)
        .args(sources)
        .status()?;
    if !status.success() {
        return Err("gcc has failed".into());
    }
    Ok(())
}
