// SPDX-License-Identifier: GPL-2.0

//! `--root`: the user's own files, in a directory or in a tar archive. Neither is ever written.

use super::{
    Sandbox, Workbench,
    libibverbs::{Libibverbs, is_native, read_in},
    made_once,
};
use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};
use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

/// The cache's owner must be able to read and to remove every file, and no one to gain by one.
const UNPACK: &str = "tar --extract --file=/run/archive --no-same-owner --same-permissions \
    --warning=none --anchored --exclude='dev/*' --exclude='./dev/*' --exclude='/dev/*'; \
    status=$?; chmod -R u+rwX,ug-s . && exit $status";

/// An archive is unpacked once for as long as its contents stay the same.
fn unpack(bench: &Workbench, archive: &Path) -> Result<PathBuf> {
    let mut hash = Sha256::new();
    io::copy(&mut File::open(archive)?, &mut hash)?;
    let entry = bench.cache.join(format!("image-{:.12x}", hash.finalize()));
    made_once(&entry, |dir| {
        say!("unpacking {}", archive.display());
        let files = dir.join("files");
        fs::set_permissions(dir, Permissions::from_mode(0o700))?;
        fs::create_dir(&files)?;
        // Wherever its paths and links lead, nothing else of the host can be written here.
        let mut sandbox = Sandbox::default();
        sandbox.add(&[&"--tmpfs", &"/cache", &"--tmpfs", &"/src", &"--chdir", &"/run/files"]);
        sandbox.read_only(archive, "/run/archive").writable(&files, "/run/files");
        let output = bench.enter(&sandbox.words(), "sh").args(["-c", UNPACK]).output()?;
        let errors = String::from_utf8_lossy(&output.stderr);
        let cause = errors.lines().find(|line| !line.contains("Removing leading"));
        ensure!(output.status.success(), "cannot unpack it: {}", cause.unwrap_or_default());
        Ok(())
    })?;
    Ok(entry.join("files"))
}

/// Returns the directory that has the files, if they can be a guest's.
pub(super) fn open(bench: &Workbench, path: &Path) -> Result<(PathBuf, Libibverbs)> {
    let root = if path.is_dir() { path.into() } else { unpack(bench, path)? };
    let is_layered = root.join("manifest.json").exists() || root.join("oci-layout").exists();
    let (_, shell) = read_in(&root, Path::new("/bin/sh")).ok().context(match is_layered {
        true => "it holds an image's layers; `docker export` gives a container's files",
        false => "it has no shell at /bin/sh",
    })?;
    ensure!(is_native(&shell), "its /bin/sh is not for x86-64, which the guests are");
    let libibverbs = Libibverbs::find(&root)?;
    Ok((root, libibverbs))
}
