// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `--root`: a root file system of the user's, as a directory or a tar archive. Ferry never writes
//! to either.

use crate::{
    cache_entry::{create_once, short_digest},
    host_tools::{BSDTAR, HostTools, Owners},
    libibverbs::Libibverbs,
    manifest::ROOT_IMAGE,
    root_file::RootFile,
    root_image::{RootImage, UNPACKED_DIR, sanitize},
    setup::Setup,
    subprocess::capture,
};
use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha256};
use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::Path,
};

/// Patterns for an archive's `/dev`, whose device nodes an unprivileged user cannot create.
const DEV_PATTERNS: [&str; 3] = ["^dev/*", "^./dev/*", "^/dev/*"];

/// Extracts the tar `archive` into `destination`.
///
/// bsdtar refuses a member whose path leads out of the destination, by `..` or through a link.
fn extract(tools: &HostTools, archive: &Path, destination: &Path) -> Result<()> {
    let mut tar = tools.command(BSDTAR);
    tar.args(["--extract", "--no-same-owner", "--preserve-permissions"]);
    tar.args(["--no-xattrs", "--no-acls", "--no-fflags"]);
    for pattern in DEV_PATTERNS {
        tar.args(["--exclude", pattern]);
    }
    tar.arg("--file").arg(archive).arg("-C").arg(destination);
    let result = capture(&mut tar);
    // This clears set-user-id bits, and makes all files removable. The files that a failed
    // extraction leaves need that too.
    sanitize(destination)?;
    result.context("cannot unpack it")?;
    Ok(())
}

/// Returns the root file system in the tar `archive` as an image. The image is made once, and kept
/// in Ferry's cache under a hash of the archive's contents.
pub(crate) fn unpack_archive(setup: &Setup, archive: &Path) -> Result<RootImage> {
    let mut hash = Sha256::new();
    io::copy(&mut File::open(archive)?, &mut hash)?;
    let entry = format!("archive-{}", short_digest(hash));
    let entry_path = setup.cache()?.join(&entry);
    create_once(&entry_path, |dir| {
        print_notice!("unpacking {}", archive.display());
        let tools = setup.host_tools()?;
        // Other users must not reach the archive's set-user-id files before they are sanitized.
        fs::set_permissions(dir, Permissions::from_mode(0o700))?;
        let files = dir.join(UNPACKED_DIR);
        fs::create_dir(&files)?;
        extract(&tools, archive, &files)?;
        tools.make_image(&files, &dir.join(ROOT_IMAGE), Owners::Discard)
    })?;
    Ok(RootImage {
        image: entry_path.join(ROOT_IMAGE),
        entry,
    })
}

/// Checks that a guest can run with the files in the directory `root`, and returns its libibverbs.
pub(crate) fn check(root: &Path) -> Result<Libibverbs> {
    let Ok(shell) = RootFile::read(root, Path::new("/bin/sh")) else {
        // `docker save` and OCI tools write one of these files beside an image's layers.
        if root.join("manifest.json").exists() || root.join("oci-layout").exists() {
            bail!("it holds an image's layers; `docker export` gives a container's files");
        }
        bail!("it has no shell at /bin/sh");
    };
    ensure!(
        shell.is_x86_64_elf(),
        "its /bin/sh is not for x86-64, which the guests are"
    );
    Libibverbs::find(root)
}
