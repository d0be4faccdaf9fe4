// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Builds the library that virtiofsd needs for a path that is not UTF-8, which the program holds.

use std::{env, path::Path, process::Command};

const SOURCE: &str = "src/share/realpath.c";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={SOURCE}");
    let library = Path::new(&env::var("OUT_DIR")?).join("realpath.so");
    let mut gcc = Command::new("gcc");
    gcc.args(["-O2", "-shared", "-fPIC", "-s", SOURCE, "-o"])
        .arg(library);
    gcc.status()?
        .success()
        .then_some(())
        .ok_or("gcc has failed".into())
}
