// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Runs the checks for circles of imports and for layers on small crates that are written for each
//! test.

use crate::layers::Layers;
use std::fs;

/// Checks a checkout that holds the `files`, each given by its name in `src` and its text.
fn check_files(files: &[(&str, &str)], layers: &[Layers]) -> Vec<String> {
    let checkout = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let file = checkout.path().join("src").join(name);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, text).unwrap();
    }
    super::check(checkout.path(), &["src"], layers).unwrap()
}

/// Checks a crate in which `high` uses `low`, and `low` has the given source. Returns the errors.
/// The root module re-exports `Exported` and `Globbed` from `high`, and defines `InRoot` itself.
fn check_low(source: &str) -> Vec<String> {
    let root = "mod high; mod low; pub use high::Exported; pub use high::all::*; struct InRoot;";
    let high = "use crate::low::A; pub mod all { pub struct Globbed; }";
    check_files(
        &[("lib.rs", root), ("high.rs", high), ("low.rs", source)],
        &[],
    )
}

#[test]
fn every_way_to_close_a_circle_is_found() {
    for source in [
        "use crate::high::A;",
        "use crate::{InRoot, high::{B, C}};",
        "use crate::{{high}};",
        "use crate::high::{self as other};",
        "use crate::high::*;",
        "use super::high;",
        "use super::*; fn f() { high::g() }",
        "use crate::Exported;",
        "use crate::Globbed;",
        "fn f() { g(crate::high::A::<u8>::new()) }",
        "mod inner { use super::{super::high, b}; }",
        "macro_rules! m { () => { $crate::high::A } }",
    ] {
        let errors = check_low(source);
        assert_eq!(errors.len(), 1, "{source}: {errors:?}");
        assert!(
            errors[0].starts_with("high, low import each other"),
            "{source}"
        );
    }
}

#[test]
fn a_module_may_use_its_parent_and_other_crates() {
    for source in [
        "use crate::InRoot;",
        "use other::high::A;",
        "pub(crate) fn f() {} // crate::high::A",
        "mod high {} fn f() { high::g() }",
    ] {
        assert_eq!(check_low(source), Vec::<String>::new(), "{source}");
    }
}

#[test]
fn a_long_circle_below_the_top_level_is_reported_with_its_imports() {
    let files = [
        ("main.rs", "mod run;"),
        ("run.rs", "mod a; mod b; mod c; mod d;"),
        ("run/a.rs", "use super::b::B;"),
        ("run/b.rs", "use crate::run::c::C;"),
        ("run/c.rs", "mod inner;"),
        ("run/c/inner.rs", "use crate::run; fn f() { run::a::g() }"),
        ("run/d.rs", "use super::a::A;"),
    ];
    let expected = "run::a, run::b, run::c import each other in a circle:\n    \
        src/run/a.rs uses super::b::B\n    \
        src/run/b.rs uses crate::run::c::C\n    \
        src/run/c/inner.rs uses run::a::g";
    assert_eq!(check_files(&files, &[]), [expected]);
}

#[test]
fn an_import_that_does_not_point_downwards_is_found() {
    let layers = [Layers {
        root_file: "src/lib.rs",
        order: &[&["low"], &["left", "right"], &["top"]],
    }];
    let check_left = |source: &str| {
        let root = "mod low {} mod left; mod right {} mod top {}";
        check_files(&[("lib.rs", root), ("left.rs", source)], &layers)
    };
    assert!(check_left("use crate::{left::A, low::B};").is_empty());
    assert_eq!(
        check_left("use crate::{right, top::A, InRoot};"),
        [
            "src/left.rs uses crate::right, but `left` must not use `right`",
            "src/left.rs uses crate::top::A, but `left` must not use `top`",
            "src/left.rs uses crate::InRoot, but `left` must not use the crate's root",
        ]
    );
    assert_eq!(
        check_files(&[("lib.rs", "mod new {}")], &layers),
        ["src/lib.rs: `new` is in no layer"]
    );
}
