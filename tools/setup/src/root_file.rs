// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Reads a file of a root file system that the user has supplied, and that is not trusted.

use object::{LittleEndian, elf, read::elf::FileHeader};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use std::{
    fs::{self, File},
    io::{self, Read},
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

/// No more than this many bytes of a file are read: 64 MiB. The limit is arbitrary, and guards
/// against a huge file.
const MAX_LENGTH: u64 = 64 << 20;

/// A regular file of a root file system.
pub(crate) struct RootFile {
    /// The file's path on the host, with all links resolved.
    pub(crate) host_path: PathBuf,
    pub(crate) contents: Vec<u8>,
}

impl RootFile {
    /// Reads `path` in the directory `root`. Links are resolved as if `root` were `/`, so none
    /// leads to a file of the host's.
    pub(crate) fn read(root: &Path, path: &Path) -> io::Result<Self> {
        // With O_PATH, opening a FIFO or a device neither blocks nor has an effect.
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let root_dir = File::open(root)?;
        let handle = openat2(root_dir, path, flags, Mode::empty(), ResolveFlags::IN_ROOT)?;
        let host_path = fs::read_link(format!("/proc/self/fd/{}", handle.as_raw_fd()))?;
        if !host_path.is_file() {
            return Err(io::ErrorKind::NotFound.into());
        }
        let mut contents = Vec::new();
        let file = File::open(&host_path)?;
        file.take(MAX_LENGTH).read_to_end(&mut contents)?;
        Ok(Self {
            host_path,
            contents,
        })
    }

    /// Whether the file is a 64-bit ELF file for x86-64, the guests' architecture.
    pub(crate) fn is_x86_64_elf(&self) -> bool {
        let header = elf::FileHeader64::<LittleEndian>::parse(self.contents.as_slice());
        header.is_ok_and(|header| header.e_machine(LittleEndian) == elf::EM_X86_64)
    }
}
