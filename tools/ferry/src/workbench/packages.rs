// SPDX-License-Identifier: GPL-2.0

//! Copies of the Debian root that have a user's packages too.

use super::{Workbench, key, lock, step, step::Progress};
use anyhow::Result;
use std::{collections::BTreeSet, path::PathBuf};

impl Workbench {
    /// The root with `packages`. Each set of them is installed once.
    pub(crate) fn root_with(&self, packages: &[String]) -> Result<PathBuf> {
        if packages.is_empty() {
            return Ok(self.root.clone());
        }
        let packages = Vec::from_iter(BTreeSet::from_iter(packages.iter().map(String::as_str)));
        let mut path = self.root.clone();
        path.as_mut_os_string().push(format!("-{}", key(&packages)));
        let _alone = (!path.exists()).then(|| lock(&path)).transpose()?;
        if !path.exists() {
            step::run(
                &format!("installing {}", packages.join(", ")),
                self.script().arg("extend").arg(&path).args(packages),
                &path.with_extension("log"),
                Progress::Time,
            )?;
        }
        Ok(path)
    }
}
