// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The libibverbs of a root: where it is, which release it is, and where it looks for providers.

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use std::{
    fs::{self, File},
    io::{self, Read},
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

const NAME: &str = "libibverbs.so.1";
/// Where the loader looks for what is not in its cache.
const DIRECTORIES: [&str; 6] = [
    "/usr/lib/x86_64-linux-gnu",
    "/lib/x86_64-linux-gnu",
    "/usr/lib64",
    "/lib64",
    "/usr/lib",
    "/lib",
];
const RELEASES: &str = include_str!("../../provider/releases");
/// Of a file in a root, no more than this is read.
const LONGEST: u64 = 64 << 20;

pub(crate) struct Libibverbs {
    /// On the host.
    pub(crate) file: PathBuf,
    /// rdma-core's, such as 56.
    pub(crate) release: Option<u32>,
    /// In the root: the library's directory, and that of the files which name providers.
    pub(crate) directory: PathBuf,
    pub(crate) drivers: PathBuf,
}

/// The releases that `libferry` builds for.
pub(crate) fn supported() -> impl Iterator<Item = u32> {
    RELEASES
        .lines()
        .filter_map(|line| line.split(' ').next()?.parse().ok())
}

/// Reads a file of a root, whose links lead nowhere else. Returns its path on the host too.
pub(crate) fn read_in(root: &Path, path: &Path) -> io::Result<(PathBuf, Vec<u8>)> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let found = openat2(
        File::open(root)?,
        path,
        flags,
        Mode::empty(),
        ResolveFlags::IN_ROOT,
    )?;
    let path = fs::read_link(format!("/proc/self/fd/{}", found.as_raw_fd()))?;
    if !path.is_file() {
        return Err(io::ErrorKind::NotFound.into());
    }
    let mut bytes = Vec::new();
    File::open(&path)?.take(LONGEST).read_to_end(&mut bytes)?;
    Ok((path, bytes))
}

/// Whether `bytes` are those of an ELF file for x86-64.
pub(crate) fn is_native(bytes: &[u8]) -> bool {
    bytes.starts_with(b"\x7fELF\x02") && bytes.get(18..20) == Some(&[62, 0])
}

/// The C strings in `bytes` that are whole paths to a `name`.
fn paths_to<'a>(name: &'a str, bytes: &'a [u8]) -> impl Iterator<Item = PathBuf> + 'a {
    let strings = bytes
        .split(|&byte| byte == 0)
        .filter_map(|it| std::str::from_utf8(it).ok());
    let paths = strings.map(Path::new).filter(|path| path.is_absolute());
    paths
        .filter(move |path| path.ends_with(name))
        .map(Path::to_owned)
}

impl Libibverbs {
    pub(crate) fn find(root: &Path) -> Result<Self> {
        let (_, cache) = read_in(root, Path::new("/etc/ld.so.cache")).unwrap_or_default();
        let usual = DIRECTORIES.iter().map(|dir| Path::new(dir).join(NAME));
        let found = paths_to(NAME, &cache).chain(usual).find_map(|path| {
            let (file, bytes) = read_in(root, &path)
                .ok()
                .filter(|(_, bytes)| is_native(bytes))?;
            // The name is libibverbs.so.1.ABI.RELEASE.PATCH.
            let name = file.file_name()?.to_string_lossy().into_owned();
            Some(Self {
                file,
                release: name
                    .split('.')
                    .nth(4)
                    .and_then(|number| number.parse().ok()),
                directory: path.parent()?.into(),
                drivers: (paths_to("libibverbs.d", &bytes).next())
                    .unwrap_or("/etc/libibverbs.d".into()),
            })
        });
        found.context("it has no libibverbs.so.1 where its loader looks; install rdma-core in it")
    }

    pub(crate) fn is_supported(&self) -> bool {
        supported().any(|release| Some(release) == self.release)
    }
}
