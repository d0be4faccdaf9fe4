// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Finds the crates of a checkout, and reads each one's tree of modules.

use crate::paths::{self, RustPath, is};
use anyhow::{Context, Result, anyhow};
use proc_macro2::{TokenStream, TokenTree};
use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};
use walkdir::WalkDir;

/// A module's path from its crate's root, such as `["roce", "qp"]`. The root's own is empty.
pub(crate) type ModulePath = Vec<String>;

/// One module, without its children.
pub(crate) struct Module {
    /// The file that holds the module, relative to the checkout.
    pub(crate) file: PathBuf,
    /// The paths that the module's code names.
    pub(crate) paths: Vec<RustPath>,
    /// The items that the module defines, which a glob import of the module brings along.
    pub(crate) defined_names: BTreeSet<String>,
}

/// All modules of one crate.
#[derive(Default)]
pub(crate) struct Crate {
    pub(crate) modules: BTreeMap<ModulePath, Module>,
}

impl Crate {
    /// The file of the crate's root module, relative to the checkout.
    pub(crate) fn root_file(&self) -> &Path {
        &self.modules[&ModulePath::new()].file
    }

    /// Adds the module in `file`, and its descendants.
    fn add_file(&mut self, checkout: &Path, path: ModulePath, file: &Path) -> Result<()> {
        let source = fs::read_to_string(checkout.join(file))
            .with_context(|| format!("cannot read {}", file.display()))?;
        let tokens = source
            .parse()
            .map_err(|error| anyhow!("{}: {error}", file.display()))?;
        self.add_module(checkout, path, file, tokens)
    }

    /// Adds the module that consists of `tokens`, and its descendants.
    fn add_module(
        &mut self,
        checkout: &Path,
        path: ModulePath,
        file: &Path,
        tokens: TokenStream,
    ) -> Result<()> {
        let tokens: Vec<TokenTree> = tokens.into_iter().collect();
        let mut own_tokens = Vec::new();
        let mut remainder = tokens.as_slice();
        loop {
            remainder = match remainder {
                [] => break,
                [keyword, name, body, after @ ..] if is(keyword, "mod") => {
                    let name = name.to_string();
                    let child = child_path(&path, &name);
                    if let TokenTree::Group(body) = body {
                        self.add_module(checkout, child, file, body.stream())?;
                    } else if let Some(relative) = path_attribute(&own_tokens) {
                        self.add_file(checkout, child, &file.with_file_name(relative))?;
                    } else {
                        self.add_file(checkout, child, &child_file(checkout, file, &name)?)?;
                    }
                    after
                }
                [token, after @ ..] => {
                    own_tokens.push(token.clone());
                    after
                }
            };
        }
        let module = Module {
            file: file.into(),
            paths: paths::find(&own_tokens),
            defined_names: defined_names(&own_tokens),
        };
        self.modules.insert(path, module);
        Ok(())
    }
}

/// The file that a `#[path = "FILE"]` at the end of `tokens` names.
fn path_attribute(tokens: &[TokenTree]) -> Option<String> {
    let TokenTree::Group(attribute) = tokens.last()? else {
        return None;
    };
    let attribute: Vec<TokenTree> = attribute.stream().into_iter().collect();
    match attribute.as_slice() {
        [name, _equals, file] if is(name, "path") => Some(file.to_string().replace('"', "")),
        _ => None,
    }
}

/// The names of the items that a module's `tokens` define.
fn defined_names(tokens: &[TokenTree]) -> BTreeSet<String> {
    const KEYWORDS: [&str; 8] = [
        "const", "enum", "fn", "static", "struct", "trait", "type", "union",
    ];
    tokens
        .windows(2)
        .filter(|pair| KEYWORDS.iter().any(|keyword| is(&pair[0], keyword)))
        .map(|pair| pair[1].to_string())
        .collect()
}

/// The path of the module `name` within `parent`.
pub(crate) fn child_path(parent: &[String], name: &str) -> ModulePath {
    let mut path = parent.to_vec();
    path.push(name.into());
    path
}

/// Finds the file that `mod NAME;` in `parent_file` stands for.
///
/// Most modules keep their children in a folder of their own name. A crate's root and a `mod.rs`
/// keep them in the folder that they are in.
fn child_file(checkout: &Path, parent_file: &Path, name: &str) -> Result<PathBuf> {
    let own_folder = parent_file.with_extension("");
    let candidates = [
        own_folder.join(format!("{name}.rs")),
        own_folder.join(format!("{name}/mod.rs")),
        parent_file.with_file_name(format!("{name}.rs")),
        parent_file.with_file_name(format!("{name}/mod.rs")),
    ];
    candidates
        .into_iter()
        .find(|file| file != parent_file && checkout.join(file).exists())
        .with_context(|| format!("{}: `mod {name}` has no file", parent_file.display()))
}

/// Reads every crate in the `folders` of `checkout`.
///
/// A file is the root of a crate if no other file declares it as a module. So a new crate is
/// checked without being listed anywhere.
pub(crate) fn load_crates(checkout: &Path, folders: &[&str]) -> Result<Vec<Crate>> {
    let mut candidates = Vec::new();
    for folder in folders {
        let entries = WalkDir::new(checkout.join(folder))
            .sort_by_file_name()
            .into_iter()
            // cargo writes generated source into `target` if it is run by hand, so that folder is
            // skipped.
            .filter_entry(|entry| entry.file_name() != "target");
        for entry in entries {
            let file = entry?.into_path();
            if file.extension().is_some_and(|extension| extension == "rs") {
                let mut candidate = Crate::default();
                candidate.add_file(checkout, ModulePath::new(), file.strip_prefix(checkout)?)?;
                candidates.push(candidate);
            }
        }
    }

    let mut module_files = BTreeSet::new();
    for candidate in &candidates {
        for module in candidate.modules.values() {
            if module.file != candidate.root_file() {
                module_files.insert(module.file.clone());
            }
        }
    }
    candidates.retain(|candidate| !module_files.contains(candidate.root_file()));
    Ok(candidates)
}
