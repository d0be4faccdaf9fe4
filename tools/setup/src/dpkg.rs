// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Reads Debian's control files, and dpkg's database of the packages that are installed in a root
//! file system.
//!
//! An argument `root` is the directory that holds such a file system.

pub(crate) use deb822_fast::Paragraph;

use anyhow::{Context, Result};
use deb822_fast::Deb822;
use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

/// The version of each package, by the package's name.
pub(crate) type Versions = BTreeMap<String, String>;

/// A binary package, and the source from which Debian built it.
pub(crate) struct InstalledPackage {
    pub(crate) name: String,
    pub(crate) version: String,
    pub(crate) source: String,
    pub(crate) source_version: String,
    /// Other source packages whose code the package contains, each as `NAME (= VERSION)`.
    pub(crate) built_using: Vec<String>,
}

impl InstalledPackage {
    fn from_paragraph(paragraph: &Paragraph) -> Option<Self> {
        let name = paragraph.get("Package")?;
        let version = paragraph.get("Version")?;
        // The field is `NAME (VERSION)`. dpkg leaves out the name or the version if it equals the
        // binary package's.
        let source_field = paragraph.get("Source").unwrap_or(name);
        let (source, source_version) = match source_field.split_once(" (") {
            Some((source, own_version)) => (source, own_version.trim_end_matches(')')),
            None => (source_field, version),
        };
        let built_using = ["Built-Using", "Static-Built-Using"]
            .iter()
            .filter_map(|field| paragraph.get(field))
            .flat_map(|list| list.split(','))
            .map(|entry| entry.trim().to_owned());
        Some(Self {
            name: name.into(),
            version: version.into(),
            source: source.into(),
            source_version: source_version.into(),
            built_using: built_using.collect(),
        })
    }
}

/// Splits the text of a control file, such as `Packages` or dpkg's `status`, into its paragraphs.
pub(crate) fn parse_control(text: &str) -> Result<Vec<Paragraph>> {
    let file: Deb822 = text.parse().context("cannot parse a list of packages")?;
    Ok(file.into())
}

/// Returns the packages that are installed in `root`.
pub(crate) fn installed_packages(root: &Path) -> Result<Vec<InstalledPackage>> {
    let file = root.join("var/lib/dpkg/status");
    let status =
        fs::read_to_string(&file).with_context(|| format!("cannot read {}", file.display()))?;
    let paragraphs = parse_control(&status)?;
    let packages = paragraphs
        .iter()
        .filter_map(InstalledPackage::from_paragraph);
    Ok(packages.collect())
}

/// Returns the versions of the packages that are installed in `root`.
pub(crate) fn installed_versions(root: &Path) -> Result<Versions> {
    let packages = installed_packages(root)?.into_iter();
    Ok(packages
        .map(|package| (package.name, package.version))
        .collect())
}

/// Returns the names of the packages in `root` that own one of `files`, which are relative to
/// `root`.
pub(crate) fn owners(root: &Path, files: &BTreeSet<PathBuf>) -> Result<Vec<String>> {
    let mut names = Vec::new();
    // dpkg lists the files of each package in NAME.list or NAME:ARCHITECTURE.list.
    for entry in fs::read_dir(root.join("var/lib/dpkg/info"))? {
        let path = entry?.path();
        if path.extension().is_none_or(|extension| extension != "list") {
            continue;
        }
        let list = fs::read_to_string(&path)?;
        let is_wanted = |line: &str| files.contains(Path::new(line.trim_start_matches('/')));
        if list.lines().any(is_wanted) {
            let name = path.file_stem().unwrap_or_default().to_string_lossy();
            names.push(name.trim_end_matches(":amd64").into());
        }
    }
    names.sort();
    Ok(names)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Parses the package `libfoo1` of version `1.0-1+b2`, with the further lines `source_fields`.
    fn parse_package(source_fields: &str) -> InstalledPackage {
        let text = format!("Package: libfoo1\nVersion: 1.0-1+b2\n{source_fields}");
        InstalledPackage::from_paragraph(&parse_control(&text).unwrap()[0]).unwrap()
    }

    #[test]
    fn the_source_package_defaults_to_the_name_and_version_of_the_binary_package() {
        for (field, source, source_version) in [
            ("", "libfoo1", "1.0-1+b2"),
            ("Source: foo\n", "foo", "1.0-1+b2"),
            ("Source: foo (1.0-1)\n", "foo", "1.0-1"),
        ] {
            let package = parse_package(field);
            assert_eq!(package.source, source);
            assert_eq!(package.source_version, source_version);
        }
    }

    #[test]
    fn statically_linked_source_packages_are_listed() {
        let package =
            parse_package("Built-Using: a (= 1)\nStatic-Built-Using: b (= 2),\n c (= 3)\n");
        assert_eq!(package.built_using, ["a (= 1)", "b (= 2)", "c (= 3)"]);
    }
}
