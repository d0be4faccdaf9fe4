// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A kernel tree that the user has built. It is only read.

use super::{Config, KernelTree, built};
use crate::{
    entry::key,
    sandbox::Sandbox,
    setup::Setup,
    toolchain::{self, SCRIPTS},
};
use anyhow::{Context, Result, ensure};
use std::{
    ffi::OsString,
    fs,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

pub(crate) fn release(tree: &Path) -> Result<String> {
    Ok(
        fs::read_to_string(tree.join("include/config/kernel.release"))?
            .trim()
            .into(),
    )
}

/// Runs `scripts/check-kernel`. The error has all that it says, on one line.
pub(super) fn check_kernel(sandbox: &Sandbox, arguments: &[&Path]) -> Result<()> {
    let result = sandbox
        .command(&format!("{SCRIPTS}/check-kernel"))?
        .args(arguments)
        .output()?;
    let text = String::from_utf8_lossy(&result.stderr);
    let complaints = Vec::from_iter(text.lines().map(|line| line.trim_start_matches("ferry: ")));
    ensure!(result.status.success(), "{}", complaints.join("; "));
    Ok(())
}

/// Whether the toolchain has the compilers that built the kernel, as after `ferry exec -- make`.
fn toolchain_has_compilers(setup: &Setup, config: &Config) -> Result<bool> {
    let ask = "gcc --version; clang --version; rustc --version";
    let versions = toolchain::sandbox(setup)?
        .command("sh")?
        .args(["-c", ask])
        .output()?
        .stdout;
    let versions = String::from_utf8_lossy(&versions);
    let has = |setting| versions.lines().any(|line| line == config.value(setting));
    Ok(has("CC_VERSION_TEXT") && (!config.is_on("RUST") || has("RUSTC_VERSION_TEXT")))
}

/// Where the tree was when it was built with `O=`. Its Makefile still goes there.
fn built_at(tree: &Path) -> Result<PathBuf> {
    let makefile = fs::read_to_string(tree.join("Makefile"))?;
    let mut first_lines = makefile.lines().take(4);
    let output = first_lines.find_map(|line| line.strip_prefix("export KBUILD_OUTPUT = "));
    Ok(output.map_or(tree.into(), PathBuf::from))
}

/// The tree's source, and a sandbox in which both are where Kbuild expects them.
fn sandbox(setup: &Setup, tree: &Path, config: &Config) -> Result<(PathBuf, Sandbox)> {
    // Ferry's own trees were built with their source at this path.
    let own_source = fs::read(tree.join(built::WHOLE))
        .ok()
        .map(OsString::from_vec);
    let (source, source_inside) = match own_source {
        Some(source) => (source.into(), "/linux".into()),
        None => {
            let source = tree.join("source").canonicalize().unwrap_or(tree.into());
            (source.clone(), source)
        }
    };
    let mut sandbox = toolchain::sandbox(setup)?;
    if !toolchain_has_compilers(setup, config)? {
        sandbox = setup
            .sandbox("/".as_ref())?
            .read_only(setup.sources.join("scripts"), SCRIPTS);
        sandbox = sandbox.writable("/tmp", "/tmp");
        for (name, value) in std::env::vars_os() {
            sandbox = sandbox.variable(name, value);
        }
    }
    let sandbox = sandbox
        .read_only(&source, source_inside)
        .read_only(tree, built_at(tree)?);
    Ok((source, sandbox))
}

/// Changes when the kernel or one of its modules is built again.
fn identity(tree: &Path, image: &Path) -> Result<String> {
    let order = fs::read_to_string(tree.join("modules.order"))?;
    let modules = order
        .lines()
        .map(|object| tree.join(object).with_extension("ko"));
    let files = modules.chain([image.into(), tree.join("Module.symvers")]);
    Ok(key(files.map(|file| {
        format!(
            "{file:?} {:?}",
            fs::metadata(&file).and_then(|its| its.modified()).ok()
        )
    })))
}

pub(crate) fn examine<'a>(setup: &'a Setup, tree: &Path, driver: &str) -> Result<KernelTree<'a>> {
    let name = format!("the kernel in {}", tree.display());
    let config = Config::of_tree(tree)
        .ok()
        .with_context(|| format!("{name} is not built"))?;
    let lacking = config.lacks(driver);
    ensure!(lacking.is_empty(), "{name} needs {}", lacking.join(", "));
    // Without PVH's entry point QEMU cannot start an ELF file.
    let image = if config.is_on("PVH") {
        "vmlinux"
    } else {
        "arch/x86/boot/bzImage"
    };
    for file in [image, "Module.symvers", "modules.order"] {
        ensure!(
            tree.join(file).exists(),
            "{name} lacks {file}: run make there"
        );
    }

    let image = tree.join(image);
    let (source, sandbox) = sandbox(setup, tree, &config)?;
    let kernel = KernelTree {
        setup,
        name: format!("tree-{}", key([tree.as_os_str().as_encoded_bytes()])),
        identity: identity(tree, &image)?,
        release: release(tree)?,
        config,
        image,
        tree: tree.into(),
        source,
        sandbox,
        tree_inside: built_at(tree)?,
        debian: None,
    };
    if driver == "ferry" {
        check_kernel(&kernel.sandbox, &[&kernel.tree_inside])?;
    }
    Ok(kernel)
}
