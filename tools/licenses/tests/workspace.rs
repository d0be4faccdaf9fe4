// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Runs `ferry-licenses` on a small cargo workspace whose dependencies are local directories.

use std::{
    fs,
    path::Path,
    process::{Command, Output},
};
use tempfile::TempDir;

/// Writes an empty library crate into `dir`. `more` is appended to its manifest.
fn write_crate(dir: &Path, name: &str, license: &str, more: &str) {
    fs::create_dir_all(dir.join("src")).unwrap();
    fs::write(dir.join("src/lib.rs"), "").unwrap();
    let manifest = format!(
        "[package]\nname = '{name}'\nversion = '1.0.0'\nedition = '2021'\nlicense = '{license}'\n{more}"
    );
    fs::write(dir.join("Cargo.toml"), manifest).unwrap();
}

/// Returns a directory with the workspace `ferry`. Its package `ferry` links the crate `direct`,
/// which links `indirect` under `indirect_license`. Only the tests of `ferry` use the crate
/// `for-tests`.
fn workspace(indirect_license: &str) -> TempDir {
    let top = tempfile::tempdir().unwrap();
    let dir = |name: &str| top.path().join(name);
    let ferry_tables = "[dependencies]\ndirect.path = '../direct'\n\
        [dev-dependencies]\nfor-tests.path = '../for-tests'\n\
        [workspace]\nmembers = ['provider']";
    write_crate(&dir("ferry"), "ferry", "BSD-2-Clause", ferry_tables);
    // `ferry-licenses notices` fails unless the workspace has this package too.
    write_crate(&dir("ferry/provider"), "ferry-provider", "BSD-2-Clause", "");
    let direct_tables = "[dependencies]\nindirect.path = '../indirect'";
    write_crate(&dir("direct"), "direct", "MIT", direct_tables);
    fs::write(dir("direct/LICENSE"), "the crate's own text").unwrap();
    write_crate(&dir("indirect"), "indirect", indirect_license, "");
    write_crate(&dir("for-tests"), "for-tests", "MIT", "");

    // `ferry-licenses` runs cargo with `--locked`, which needs a lock file.
    let status = Command::new(env!("CARGO"))
        .args(["generate-lockfile", "--offline", "--quiet"])
        .current_dir(dir("ferry"))
        .status()
        .unwrap();
    assert!(status.success());
    top
}

fn run(workspace: &TempDir, arguments: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_ferry-licenses"))
        .args(arguments)
        .current_dir(workspace.path().join("ferry"))
        .output()
        .unwrap()
}

#[test]
fn a_workspace_with_only_allowed_licences_passes() {
    let output = run(&workspace("Apache-2.0"), &["check"]);
    assert!(output.status.success(), "{output:?}");
}

#[test]
fn a_forbidden_licence_of_an_indirect_dependency_fails_the_check_and_the_bundle() {
    let workspace = workspace("GPL-3.0-only");
    for arguments in [["check"].as_slice(), &["notices", "out"]] {
        let output = run(&workspace, arguments);
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success(), "{output:?}");
        assert!(stderr.contains("indirect 1.0.0"), "{stderr}");
        assert!(stderr.contains("'GPL-3.0-only' is not allowed"), "{stderr}");
    }
}

#[test]
fn each_linked_crate_gets_its_own_or_a_standard_licence_text() {
    let workspace = workspace("Apache-2.0");
    let output = run(&workspace, &["notices", "out"]);
    assert!(output.status.success(), "{output:?}");

    let out = workspace.path().join("ferry/out");
    let read = |name: &str| fs::read_to_string(out.join(name)).unwrap();
    let list = read("crates.txt");
    let names: Vec<&str> = list
        .lines()
        .filter_map(|line| line.split('\t').next())
        .collect();
    // `# NAME` is the list's heading. `for-tests` is not linked into a binary, so it is left out.
    assert_eq!(names, ["# NAME", "direct", "indirect"]);
    assert_eq!(read("crates/direct-1.0.0/LICENSE"), "the crate's own text");
    assert!(read("crates/indirect-1.0.0/LICENSE-Apache-2.0").contains("Apache License"));
}
