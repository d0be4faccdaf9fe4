// SPDX-License-Identifier: GPL-2.0

//! A guest's file systems.

use crate::wire::SHARE_TAG;
use anyhow::{Context, Result};
use rustix::mount::{MountFlags, mount, mount_move};
use std::{ffi::CStr, fs, os::unix::fs::symlink, path::Path};

fn mount_new(source: &str, target: &Path, kind: &str, options: &CStr) -> Result<()> {
    fs::create_dir_all(target)
        .and_then(|()| Ok(mount(source, target, kind, MountFlags::empty(), options)?))
        .with_context(|| format!("cannot mount {}", target.display()))
}

/// Puts a writable layer in memory over the read-only root, and mounts what programs expect.
pub(super) fn make_root() -> Result<()> {
    mount_new("tmpfs", Path::new("/run"), "tmpfs", c"mode=755")?;
    ["/run/upper", "/run/work"].iter().try_for_each(fs::create_dir)?;
    let layers = c"lowerdir=/,upperdir=/run/upper,workdir=/run/work,xino=off";
    mount_new("overlay", Path::new("/run/root"), "overlay", layers)?;
    std::env::set_current_dir("/run/root")?;
    mount_move(".", "/")?;
    std::os::unix::fs::chroot(".")?;

    for (target, kind, options) in [
        ("/proc", "proc", c""),
        ("/sys", "sysfs", c""),
        ("/sys/kernel/debug", "debugfs", c""),
        ("/sys/kernel/config", "configfs", c""),
        ("/dev", "devtmpfs", c""),
        ("/dev/pts", "devpts", c""),
        ("/dev/shm", "tmpfs", c""),
        ("/dev/hugepages", "hugetlbfs", c""),
        ("/run", "tmpfs", c"mode=755"),
        ("/tmp", "tmpfs", c""),
    ] {
        mount_new(kind, Path::new(target), kind, options)?;
    }
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}"))?;
    }
    Ok(())
}

/// Without a cache, so that each guest and the host see the others' writes.
pub(super) fn share(path: &Path) -> Result<()> {
    mount_new(SHARE_TAG, path, "9p", c"trans=virtio,cache=mmap,msize=512000")
}
