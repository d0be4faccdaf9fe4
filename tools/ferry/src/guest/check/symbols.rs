// SPDX-License-Identifier: GPL-2.0

//! The names of the functions in a program's files.

use object::{Object, ObjectSymbol, ReadCache, SymbolKind};
use std::{collections::HashMap, fs::File};

/// Files are slow to read in a guest, and the same places come again.
#[derive(Default)]
pub(super) struct Symbols(HashMap<(String, u64), Option<String>>);

fn look_up(path: &str, address: u64) -> Option<String> {
    let cache = ReadCache::new(File::open(path).ok()?);
    let file = object::File::parse(&cache).ok()?;
    let mut functions =
        file.symbols().chain(file.dynamic_symbols()).filter(|it| it.kind() == SymbolKind::Text);
    let found = functions.find(|it| address.wrapping_sub(it.address()) < it.size())?;
    Some(found.name().ok()?.into())
}

impl Symbols {
    pub(super) fn function(&mut self, path: &str, address: u64) -> Option<String> {
        self.0.entry((path.into(), address)).or_insert_with(|| look_up(path, address)).clone()
    }
}
