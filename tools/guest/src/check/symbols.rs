// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Finds the function around an address in an ELF file, so that `ferry run --check` can name the
//! function that has misused a verb.

use object::{Object, ObjectSymbol, ReadCache, SymbolKind};
use std::{collections::HashMap, fs::File};

/// A cache of symbol lookups. Files are slow to read in a guest, and the same call sites recur.
#[derive(Default)]
pub(super) struct Symbols {
    /// The results so far, by path and address.
    functions: HashMap<(String, u64), Option<String>>,
    /// The open files, by path. `None` marks a file that could not be opened.
    files: HashMap<String, Option<ReadCache<File>>>,
}

fn find_function(file: &ReadCache<File>, address: u64) -> Option<String> {
    let elf = object::File::parse(file).ok()?;
    let mut symbols = elf.symbols().chain(elf.dynamic_symbols());
    let function = symbols.find(|symbol| {
        let offset = address.wrapping_sub(symbol.address());
        symbol.kind() == SymbolKind::Text && offset < symbol.size()
    })?;
    Some(function.name().ok()?.into())
}

impl Symbols {
    /// Returns the name of the function that contains `address` in the ELF file at `path`.
    pub(super) fn function_at(&mut self, path: &str, address: u64) -> Option<String> {
        let key = (path.to_owned(), address);
        if let Some(function) = self.functions.get(&key) {
            return function.clone();
        }
        let open = || File::open(path).ok().map(ReadCache::new);
        let file = self.files.entry(path.into()).or_insert_with(open);
        let function = file.as_ref().and_then(|file| find_function(file, address));
        self.functions.insert(key, function.clone());
        function
    }

    /// Closes the ELF files, so that the user can rebuild a program or unmount its file system.
    pub(super) fn close_files(&mut self) {
        self.files.clear();
    }
}
