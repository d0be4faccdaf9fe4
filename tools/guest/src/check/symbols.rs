// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The names of the functions in a program's files.

use object::{Object, ObjectSymbol, ReadCache, SymbolKind};
use std::{collections::HashMap, fs::File};

/// Files are slow to read in a guest, and the same places come again.
#[derive(Default)]
pub(super) struct Symbols {
    names: HashMap<(String, u64), Option<String>>,
    /// What has been read of each file, since it was opened.
    files: HashMap<String, Option<ReadCache<File>>>,
}

fn look_up(cache: &ReadCache<File>, address: u64) -> Option<String> {
    let file = object::File::parse(cache).ok()?;
    let mut functions = file
        .symbols()
        .chain(file.dynamic_symbols())
        .filter(|it| it.kind() == SymbolKind::Text);
    let found = functions.find(|it| address.wrapping_sub(it.address()) < it.size())?;
    Some(found.name().ok()?.into())
}

impl Symbols {
    pub(super) fn function(&mut self, path: &str, address: u64) -> Option<String> {
        let name = self.names.entry((path.into(), address)).or_insert_with(|| {
            let open = || File::open(path).ok().map(ReadCache::new);
            look_up(
                self.files
                    .entry(path.into())
                    .or_insert_with(open)
                    .as_ref()?,
                address,
            )
        });
        name.clone()
    }

    /// The user may rebuild a program, or unmount its file system.
    pub(super) fn close_files(&mut self) {
        self.files.clear();
    }
}
