// SPDX-License-Identifier: GPL-2.0

//! Arguments for bubblewrap.

use std::{
    ffi::{OsStr, OsString},
    fs, io,
    path::Path,
};

/// Mounts and variables, which come after those of `scripts/root enter`.
#[derive(Clone, Default)]
pub(crate) struct Sandbox(Vec<OsString>);

impl Sandbox {
    pub(crate) fn add(&mut self, words: &[&dyn AsRef<OsStr>]) -> &mut Self {
        self.0.extend(words.iter().map(|word| word.as_ref().to_owned()));
        self
    }

    pub(crate) fn read_only(&mut self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> &mut Self {
        self.add(&[&"--ro-bind", &from.as_ref(), &to.as_ref()])
    }

    pub(crate) fn writable(&mut self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> &mut Self {
        self.add(&[&"--bind", &from.as_ref(), &to.as_ref()])
    }

    pub(crate) fn words(&self) -> Vec<&dyn AsRef<OsStr>> {
        self.0.iter().map(|word| word as _).collect()
    }

    /// Starts over from the files in `root`, with room for mounts at `places` that it lacks.
    pub(super) fn with_root(root: &Path, places: &[&Path]) -> io::Result<Self> {
        let mut sandbox = Self::default();
        sandbox.add(&[&"--tmpfs", &"/"]).mount_around(root, Path::new("/"), places)?;
        sandbox.add(&[&"--dev", &"/dev", &"--proc", &"/proc", &"--tmpfs", &"/tmp"]);
        Ok(sandbox)
    }

    /// Shows what `from` holds at `to`, piece by piece along `places`, so that those can be made.
    fn mount_around(&mut self, from: &Path, to: &Path, places: &[&Path]) -> io::Result<()> {
        for entry in fs::read_dir(from)? {
            let entry = entry?;
            let (from, to, kind) = (entry.path(), to.join(entry.file_name()), entry.file_type()?);
            if places.iter().any(|place| place.starts_with(&to)) {
                // A link is left out, since bubblewrap would follow it to make the place.
                if kind.is_dir() {
                    self.mount_around(&from, &to, places)?;
                }
            } else if kind.is_symlink() {
                self.add(&[&"--symlink", &fs::read_link(from)?, &to]);
            } else {
                self.read_only(from, to);
            }
        }
        Ok(())
    }
}
