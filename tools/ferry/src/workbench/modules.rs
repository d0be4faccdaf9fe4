// SPDX-License-Identifier: GPL-2.0

//! Ferry's modules for a guest kernel. They are built whenever the source changes.

use super::{KernelTree, key, lock, step};
use anyhow::Result;
use std::{fs, path::PathBuf};
use walkdir::WalkDir;

const SOURCES: [&str; 6] = [
    "Kbuild",
    "drivers",
    "include/uapi",
    "samples/kernel",
    "scripts/check_abi.rs",
    "tools/tests/kernel",
];

impl KernelTree<'_> {
    /// Calls `build` with the path that `build/<name>` has in the root, unless that is up to date.
    fn refresh(
        &self,
        name: &str,
        build: impl FnOnce(&str, &PathBuf) -> Result<()>,
    ) -> Result<PathBuf> {
        let sources = &self.bench.sources;
        let mut parts = vec![self.name.clone().into_bytes()];
        for entry in
            SOURCES.iter().flat_map(|source| WalkDir::new(sources.join(source)).sort_by_file_name())
        {
            parts.extend(fs::read(entry?.path()).ok());
        }
        let (dir, key) = (self.bench.build.join(name), key(parts));
        let (stamp, _alone) = (dir.join("key"), lock(&dir)?);
        if fs::read_to_string(&stamp).ok().as_ref() != Some(&key) {
            let _ = fs::remove_file(&stamp);
            fs::create_dir_all(&dir)?;
            build(&format!("/src/build/{name}"), &dir.with_extension("log"))?;
            fs::write(stamp, key)?;
        }
        Ok(dir)
    }

    /// The guests' `/lib/modules`: the kernel's own modules, `ferry.ko` and the kernel clients.
    pub(crate) fn modules(&self) -> Result<PathBuf> {
        let kind = self.kind.name();
        let dir = self.refresh(kind, |inside, log| {
            let ours = ["M=/src", &format!("MO={inside}"), "CONFIG_FERRY_CLIENTS=m"];
            let install = [&format!("INSTALL_MOD_PATH={inside}"), "-s", "modules_install"];
            let what = format!("building ferry.ko for the {kind} kernel");
            step::run(&what, self.make().args(ours).arg("modules"), log, None)?;
            let installed = self.make().args(install).status()?.success()
                && self.make().args(ours).args(install).status()?.success();
            anyhow::ensure!(installed, "cannot install the modules");
            Ok(())
        })?;
        Ok(dir.join("lib/modules"))
    }

    /// Builds `build/<kernel>-kunit/ferry.ko`, which runs its KUnit suites when it is loaded.
    pub(super) fn kunit_module(&self) -> Result<PathBuf> {
        let kind = self.kind.name();
        self.refresh(&format!("{kind}-kunit"), |inside, log| {
            let ours = ["M=/src", &format!("MO={inside}"), "CONFIG_FERRY_KUNIT_TEST=y", "modules"];
            let what = format!("building ferry.ko with its KUnit suites for the {kind} kernel");
            step::run(&what, self.make().args(ours), log, None)
        })
    }
}
