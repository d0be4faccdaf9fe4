// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Finds the paths, such as `crate::qp::Qp`, in a module's tokens.
//!
//! This works on tokens and not on a syntax tree, because the bodies and arguments of macros have
//! no syntax tree, and they can name other modules too.

use proc_macro2::{Delimiter, TokenTree};

/// The last segment of a path such as `super::*`.
pub(crate) const GLOB: &str = "*";

/// One path. A list such as `a::{b, c}` gives one for each of its entries.
pub(crate) struct RustPath {
    pub(crate) segments: Vec<String>,
    /// The name that the path gets in its module, if it is part of a `use` declaration.
    imported_as: Option<String>,
}

impl RustPath {
    /// Whether this path brings `name` into its module's scope.
    pub(crate) fn imports(&self, name: &str) -> bool {
        self.imported_as.as_deref() == Some(name)
    }
}

/// Whether `token` is the keyword, identifier or punctuation mark `text`.
pub(crate) fn is(token: &TokenTree, text: &str) -> bool {
    !matches!(token, TokenTree::Group(_)) && token.to_string() == text
}

/// Returns the paths of `use` declarations, and all other paths that have several segments.
pub(crate) fn find(mut tokens: &[TokenTree]) -> Vec<RustPath> {
    let mut paths = Vec::new();
    while let [first, after_first @ ..] = tokens {
        tokens = match first {
            TokenTree::Group(group) => {
                let inner: Vec<TokenTree> = group.stream().into_iter().collect();
                paths.extend(find(&inner));
                after_first
            }
            TokenTree::Ident(keyword) if keyword == "use" => {
                parse_use_tree(after_first, Vec::new(), &mut paths)
            }
            TokenTree::Ident(_) => parse_plain_path(tokens, &mut paths),
            _ => after_first,
        };
    }
    paths
}

/// Returns the tokens that follow a leading `::`, if there is one.
fn after_separator(tokens: &[TokenTree]) -> Option<&[TokenTree]> {
    match tokens {
        [first, second, remainder @ ..] if is(first, ":") && is(second, ":") => Some(remainder),
        _ => None,
    }
}

/// Adds the path that `tokens` start with to `paths`, and returns the tokens that follow it.
fn parse_plain_path<'a>(mut tokens: &'a [TokenTree], paths: &mut Vec<RustPath>) -> &'a [TokenTree] {
    let mut segments = Vec::new();
    while let [TokenTree::Ident(segment), remainder @ ..] = tokens {
        segments.push(segment.to_string());
        tokens = remainder;
        match after_separator(remainder) {
            Some(next) => tokens = next,
            None => break,
        }
    }
    if segments.len() > 1 {
        paths.push(RustPath {
            segments,
            imported_as: None,
        });
    }
    tokens
}

/// Adds the paths of the `use` tree that `tokens` start with, and returns the tokens that follow
/// it.
///
/// `prefix` holds the segments that have come before the tree.
fn parse_use_tree<'a>(
    tokens: &'a [TokenTree],
    mut prefix: Vec<String>,
    paths: &mut Vec<RustPath>,
) -> &'a [TokenTree] {
    let [first, remainder @ ..] = tokens else {
        return tokens;
    };
    if let TokenTree::Group(list) = first {
        if list.delimiter() == Delimiter::Brace {
            let entries: Vec<TokenTree> = list.stream().into_iter().collect();
            for entry in entries.split(|token| is(token, ",")) {
                parse_use_tree(entry, prefix.clone(), paths);
            }
        }
        return remainder;
    }
    // The `$` of a macro's `$crate` is a token of its own.
    if is(first, "$") {
        return parse_use_tree(remainder, prefix, paths);
    }
    // In `a::{self}`, the entry stands for `a`.
    if !is(first, "self") || prefix.is_empty() {
        prefix.push(first.to_string());
    }
    if let Some(subtree) = after_separator(remainder) {
        return parse_use_tree(subtree, prefix, paths);
    }
    let imported_as = match remainder {
        [keyword, alias, ..] if is(keyword, "as") => Some(alias.to_string()),
        _ => prefix.last().cloned(),
    };
    paths.push(RustPath {
        segments: prefix,
        imported_as,
    });
    remainder
}
