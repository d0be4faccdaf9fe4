// SPDX-License-Identifier: GPL-2.0

//! The guests' files: a Debian root, a copy of one that has more packages, or the user's own.

use super::{Workbench, ask, image, key, libibverbs::Libibverbs, lock, step, step::Progress};
use crate::cli::{self, RootOptions, Suite};
use anyhow::{Context, Result, ensure};
use std::{collections::BTreeSet, path::PathBuf};

pub(crate) struct GuestFiles {
    pub(crate) root: PathBuf,
    /// The root is the user's, and has no places for Ferry's own files.
    pub(crate) is_foreign: bool,
    pub(crate) libibverbs: Libibverbs,
    /// `libferry` and all that goes with it, laid out as it is installed.
    pub(crate) provider: Option<PathBuf>,
}

/// The arguments that have the root's script do `action` for a suite.
fn for_suite(suite: Suite, action: &str) -> Vec<String> {
    match suite {
        Suite::Trixie => vec![action.into()],
        _ => vec!["--suite".into(), cli::name(&suite), action.into()],
    }
}

impl Workbench {
    pub(super) fn suite_path(&self, suite: Suite) -> Result<PathBuf> {
        ask(&self.sources, &for_suite(suite, "path"))?.pop().context("cannot tell where a root is")
    }

    fn suite_root(&self, suite: Suite) -> Result<PathBuf> {
        let path = if suite == Suite::Trixie { self.root.clone() } else { self.suite_path(suite)? };
        if !path.is_dir() {
            let mut make = self.script();
            let made = make.args(for_suite(suite, "make")).stdout(std::io::stderr()).status()?;
            ensure!(made.success(), "cannot make a root of Debian {}", cli::name(&suite));
        }
        Ok(path)
    }

    /// A suite's root with `packages`. Each set of them is installed once.
    fn root_with(&self, suite: Suite, packages: &[String]) -> Result<PathBuf> {
        let mut path = self.suite_root(suite)?;
        if packages.is_empty() {
            return Ok(path);
        }
        let packages = Vec::from_iter(BTreeSet::from_iter(packages.iter().map(String::as_str)));
        path.as_mut_os_string().push(format!("-{}", key(&packages)));
        let _alone = (!path.exists()).then(|| lock(&path)).transpose()?;
        if !path.exists() {
            step::run(
                &format!("installing {}", packages.join(", ")),
                self.script().args(for_suite(suite, "extend")).arg(&path).args(packages),
                &path.with_extension("log"),
                Progress::Time,
            )?;
        }
        Ok(path)
    }

    /// Makes the files that `options` ask for. With `has_roce` they are useless without `libferry`.
    pub(crate) fn guest_files(&self, options: &RootOptions, has_roce: bool) -> Result<GuestFiles> {
        let (root, libibverbs) = match &options.path {
            Some(path) => {
                image::open(self, path).with_context(|| format!("--root {}", path.display()))?
            }
            None => {
                let root = self.root_with(options.suite, &options.packages)?;
                (root.clone(), Libibverbs::find(&root)?)
            }
        };
        let is_foreign = options.path.is_some();
        let source = (!is_foreign).then(|| root.join("usr/src/rdma-core"));
        let provider = match self.provider(&libibverbs, source.as_deref()) {
            Ok(provider) => Some(provider),
            Err(why) if has_roce => return Err(why.context("the RoCE device needs libferry")),
            Err(why) => {
                if libibverbs.is_supported() {
                    say!("going on without libferry: {why:#}");
                }
                None
            }
        };
        Ok(GuestFiles { root, is_foreign, libibverbs, provider })
    }
}
