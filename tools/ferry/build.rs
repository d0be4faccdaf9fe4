// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Compiles `tools/ferry/src/share/realpath.c`, which virtiofsd needs to serve a path that is not
//! UTF-8. `tools/ferry/src/share.rs` embeds the result.

use std::{env, error::Error, path::Path, process::Command};

const SOURCE: &str = "src/share/realpath.c";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={SOURCE}");
    let library = Path::new(&env::var("OUT_DIR")?).join("realpath.so");
    let status = Command::new("gcc")
        .args(["-O2", "-shared", "-fPIC", "-s", SOURCE, "-o"])
        .arg(library)
        .status()?;
    if !status.success() {
        return Err("gcc has failed".into());
    }
    Ok(())
}
