// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `--kernel DIR`: a kernel that the user has built. Ferry never writes to its directory.
//!
//! The *toolchain* is the Debian root file system that has Ferry's compilers, and a *sandbox* runs
//! a command on the host with such a directory as its `/`.

use super::{Builder, FERRY_DRIVER, KernelTree, LINUX_MOUNT, build_dir, config::Config};
use crate::{
    cache_entry::key,
    sandbox::Sandbox,
    setup::Setup,
    toolchain::{self, SCRIPTS_MOUNT},
};
use anyhow::{Result, bail, ensure};
use std::{
    env, fs,
    path::{Path, PathBuf},
};

/// The Makefile that Kbuild generates for an `O=` build sets `KBUILD_OUTPUT` within this many
/// lines.
const GENERATED_MAKEFILE_LINES: usize = 4;

/// Whether the toolchain's `compiler` prints `version_text` as its version.
fn toolchain_has(setup: &Setup, compiler: &str, version_text: &str) -> Result<bool> {
    let mut command = toolchain::sandbox(setup)?.command(compiler)?;
    let output = command.arg("--version").output()?;
    let printed = String::from_utf8_lossy(&output.stdout);
    Ok(printed.lines().any(|line| line == version_text))
}

/// Whether the toolchain has the very compilers that built the kernel with `config`.
fn was_built_by_toolchain(setup: &Setup, config: &Config) -> Result<bool> {
    let cc = if config.is_on("CC_IS_CLANG") {
        "clang"
    } else {
        "gcc"
    };
    if !toolchain_has(setup, cc, config.value("CC_VERSION_TEXT"))? {
        return Ok(false);
    }
    if !config.is_on("RUST") {
        return Ok(true);
    }
    toolchain_has(setup, "rustc", config.value("RUSTC_VERSION_TEXT"))
}

/// Returns a sandbox with the compilers that built the kernel with `config`, since its modules need
/// the same ones. The sandbox's `/` is the toolchain if that has those compilers, and otherwise the
/// host's own `/`.
fn sandbox_with_compilers(setup: &Setup, config: &Config) -> Result<Sandbox> {
    if was_built_by_toolchain(setup, config)? {
        return toolchain::sandbox(setup);
    }
    let mut sandbox = setup
        .sandbox(Path::new("/"))?
        .read_only(setup.sources.join("scripts"), SCRIPTS_MOUNT)
        .writable("/tmp", "/tmp");
    // The user's compilers may be found only through `PATH` and other variables, so the sandbox
    // gets the whole environment.
    for (name, value) in env::vars_os() {
        sandbox = sandbox.env(name, value);
    }
    Ok(sandbox)
}

/// Returns the path that `objtree` had when the kernel was built. After a build with `O=`, the
/// directory's Makefile still refers to that path, so the sandbox must have the directory there.
fn original_objtree_path(objtree: &Path) -> Result<PathBuf> {
    let makefile = fs::read_to_string(objtree.join("Makefile"))?;
    let kbuild_output = makefile
        .lines()
        .take(GENERATED_MAKEFILE_LINES)
        .find_map(|line| line.strip_prefix("export KBUILD_OUTPUT = "));
    Ok(kbuild_output.map_or(objtree.into(), PathBuf::from))
}

/// The source of a built kernel.
struct Srctree {
    host_path: PathBuf,
    /// The path that the source had when the kernel was built.
    mount_point: PathBuf,
}

fn find_srctree(objtree: &Path) -> Srctree {
    // The user may name a kernel that Ferry has built, as the tests do with those of `ferry
    // test-kernel`.
    if let Some(host_path) = build_dir::recorded_srctree(objtree) {
        return Srctree {
            host_path,
            mount_point: LINUX_MOUNT.into(),
        };
    }
    // After a build with `O=` there is a symbolic link to the source. Otherwise `objtree` itself is
    // the source.
    let link = objtree.join("source");
    let host_path = link.canonicalize().unwrap_or(objtree.into());
    Srctree {
        mount_point: host_path.clone(),
        host_path,
    }
}

/// Returns a hash that changes whenever the kernel or one of its modules is built again.
fn identity(objtree: &Path, image: &Path) -> Result<String> {
    let modules_order = fs::read_to_string(objtree.join("modules.order"))?;
    let mut files: Vec<PathBuf> = modules_order
        .lines()
        .map(|object| objtree.join(object).with_extension("ko"))
        .collect();
    files.push(image.into());
    files.push(objtree.join("Module.symvers"));

    let mut descriptions = Vec::new();
    for file in files {
        let modified = fs::metadata(&file).and_then(|metadata| metadata.modified());
        descriptions.push(format!("{file:?} {:?}", modified.ok()));
    }
    Ok(key(descriptions))
}

/// Returns the kernel that was built in `objtree`, if a guest can boot it and load `driver`.
pub(super) fn open<'a>(
    setup: &'a Setup,
    objtree: &Path,
    driver: Option<&str>,
) -> Result<KernelTree<'a>> {
    let subject = format!("the kernel in {}", objtree.display());
    let Ok(config) = Config::of_objtree(objtree) else {
        bail!("{subject} is not built");
    };
    let missing = config.missing_settings(driver);
    ensure!(missing.is_empty(), "{subject} needs {}", missing.join(", "));

    // QEMU can start `vmlinux`, an ELF file, only through the PVH entry point. A kernel without one
    // boots from its bzImage.
    let image_name = if config.is_on("PVH") {
        "vmlinux"
    } else {
        "arch/x86/boot/bzImage"
    };
    for file in [image_name, "Module.symvers", "modules.order"] {
        ensure!(
            objtree.join(file).exists(),
            "{subject} lacks {file}: run make there"
        );
    }

    let image = objtree.join(image_name);
    let srctree = find_srctree(objtree);
    let objtree_mount = original_objtree_path(objtree)?;
    let sandbox = sandbox_with_compilers(setup, &config)?
        .read_only(&srctree.host_path, &srctree.mount_point)
        .read_only(objtree, &objtree_mount);
    if driver == Some(FERRY_DRIVER) {
        // No source is given to make Rust metadata from, so the kernel must have its own.
        build_dir::check_suits_ferry(&sandbox, &objtree_mount, None)?;
    }
    Ok(KernelTree {
        setup,
        builder: Builder::User,
        name: format!("tree-{}", key([objtree.as_os_str().as_encoded_bytes()])),
        identity: identity(objtree, &image)?,
        release: build_dir::release(objtree)?,
        config,
        image,
        objtree: objtree.into(),
        srctree: srctree.host_path,
        sandbox,
        objtree_mount,
    })
}
