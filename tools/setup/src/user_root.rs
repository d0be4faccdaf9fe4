// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `--root`: the user's own files, in a directory or in a tar archive. Neither is ever written.

use crate::{
    entry::made_once,
    host_tools::{TAR, output},
    libibverbs::{Libibverbs, is_native, read_in},
    manifest::ROOT_IMAGE,
    root_image::{RootImage, make_harmless},
    setup::Setup,
};
use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};
use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::Path,
};

/// bsdtar refuses a member whose path leads out of the directory, by `..` or through a link.
const EXTRACT: &str = "--extract --no-same-owner --preserve-permissions --no-xattrs --no-acls \
    --no-fflags --exclude ^dev/* --exclude ^./dev/* --exclude ^/dev/*";

/// An archive is unpacked once for as long as its contents stay the same.
pub(crate) fn unpack(setup: &Setup, archive: &Path) -> Result<RootImage> {
    let mut hash = Sha256::new();
    io::copy(&mut File::open(archive)?, &mut hash)?;
    let entry = format!("archive-{:.12x}", hash.finalize());
    let path = setup.cache()?.join(&entry);
    made_once(&path, |dir| {
        print_notice!("unpacking {}", archive.display());
        let tools = setup.host_tools()?;
        let files = dir.join("files");
        fs::set_permissions(dir, Permissions::from_mode(0o700))?;
        fs::create_dir(&files)?;
        let mut tar = tools.command(TAR);
        tar.args(EXTRACT.split_whitespace())
            .arg("--file")
            .arg(archive)
            .arg("-C")
            .arg(&files);
        let unpacked = output(&mut tar).context("cannot unpack it");
        make_harmless(&files)?;
        unpacked?;
        tools.make_image(&files, &dir.join(ROOT_IMAGE), &["--all-root"])
    })?;
    Ok(RootImage {
        image: path.join(ROOT_IMAGE),
        entry,
    })
}

/// Returns the root's libibverbs, if its files can be a guest's.
pub(crate) fn examine(root: &Path) -> Result<Libibverbs> {
    let is_layered = root.join("manifest.json").exists() || root.join("oci-layout").exists();
    let (_, shell) = read_in(root, Path::new("/bin/sh"))
        .ok()
        .context(match is_layered {
            true => "it holds an image's layers; `docker export` gives a container's files",
            false => "it has no shell at /bin/sh",
        })?;
    ensure!(
        is_native(&shell),
        "its /bin/sh is not for x86-64, which the guests are"
    );
    Libibverbs::find(root)
}
