// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Works out which module of its crate each path leads to.
//!
//! Re-exports are followed to the module that defines the item. Otherwise two siblings could hide a
//! circle by importing each other's items through their parent.

use crate::{
    modules::{Crate, ModulePath, child_path},
    paths::{GLOB, RustPath},
};
use std::{collections::BTreeSet, path::Path};

/// The longest chain of re-exports that is followed. The limit ends the search in modules that
/// glob-import each other.
const MAX_REEXPORTS: usize = 6;

/// One module's use of another module of the same crate.
pub(crate) struct Import<'a> {
    pub(crate) from: &'a ModulePath,
    pub(crate) to: ModulePath,
    /// The file that has the import, and the path as it is written there.
    file: &'a Path,
    path: &'a RustPath,
}

impl Import<'_> {
    /// Tells a reader where to find the import.
    pub(crate) fn location(&self) -> String {
        format!(
            "{} uses {}",
            self.file.display(),
            self.path.segments.join("::")
        )
    }
}

/// What a path names.
enum Target {
    Module(ModulePath),
    /// A type, function or other item of this module.
    ItemIn(ModulePath),
}

impl Target {
    fn into_module(self) -> ModulePath {
        match self {
            Self::Module(module) | Self::ItemIn(module) => module,
        }
    }
}

/// Returns the imports between the modules of `krate`.
pub(crate) fn find(krate: &Crate) -> Vec<Import<'_>> {
    let mut imports = Vec::new();
    for (from, module) in &krate.modules {
        for path in &module.paths {
            // A path imports both the module that it spells out and the one that defines its item.
            // The last argument of `resolve` is the number of re-exports to follow.
            let spelled_out = resolve(krate, from, &path.segments, 0).map(Target::into_module);
            let defining =
                resolve(krate, from, &path.segments, MAX_REEXPORTS).map(Target::into_module);
            let modules: BTreeSet<ModulePath> = spelled_out.into_iter().chain(defining).collect();
            for to in modules {
                imports.push(Import {
                    from,
                    to,
                    file: &module.file,
                    path,
                });
            }
        }
    }
    imports
}

/// Follows a path that is written in the module `from`. Returns `None` if it leaves the crate.
fn resolve(
    krate: &Crate,
    from: &[String],
    segments: &[String],
    reexports_left: usize,
) -> Option<Target> {
    let mut module = from.to_vec();
    for (index, segment) in segments.iter().enumerate() {
        match segment.as_str() {
            "crate" => module.clear(),
            "super" => module = module.split_last()?.1.to_vec(),
            "self" | GLOB => {}
            name => match look_up(krate, &module, name, reexports_left) {
                Lookup::Found(Target::Module(next)) => module = next,
                Lookup::Found(item) => return Some(item),
                Lookup::OtherCrate => return None,
                // A first segment that is neither a child nor imported is another crate's name, or
                // an item of `from` itself. Neither is an import of another module.
                Lookup::Unknown if index == 0 => return None,
                Lookup::Unknown => return Some(Target::ItemIn(module)),
            },
        }
    }
    Some(Target::Module(module))
}

/// What a name stands for within one module.
enum Lookup {
    Found(Target),
    /// The module imports the name from another crate.
    OtherCrate,
    /// The name is neither a child nor imported by name, so the module is taken to define it.
    Unknown,
}

/// Finds what `name` stands for in `module`, following at most `reexports_left` re-exports.
fn look_up(krate: &Crate, module: &[String], name: &str, reexports_left: usize) -> Lookup {
    let child = child_path(module, name);
    if krate.modules.contains_key(&child) {
        return Lookup::Found(Target::Module(child));
    }
    let Some(reexports_left) = reexports_left.checked_sub(1) else {
        return Lookup::Unknown;
    };
    let paths = &krate.modules[module].paths;
    if let Some(path) = paths.iter().find(|path| path.imports(name)) {
        return resolve(krate, module, &path.segments, reexports_left)
            .map_or(Lookup::OtherCrate, Lookup::Found);
    }
    for glob in paths.iter().filter(|path| path.imports(GLOB)) {
        let Some(Target::Module(source)) = resolve(krate, module, &glob.segments, reexports_left)
        else {
            continue;
        };
        if krate.modules[&source].defined_names.contains(name) {
            return Lookup::Found(Target::ItemIn(source));
        }
        if let Lookup::Found(target) = look_up(krate, &source, name, reexports_left) {
            return Lookup::Found(target);
        }
    }
    Lookup::Unknown
}
