// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Picks a release of Debian's kernel, and the packages that make it up, from an index of packages.

use crate::dpkg;
use anyhow::Result;
use serde::{Deserialize, Serialize};

/// Debian's name for its generic x86-64 configuration of the kernel.
const FLAVOR: &str = "amd64";

/// One of the packages into which Debian splits a release of its kernel.
#[derive(Clone, Copy)]
pub(crate) enum Part {
    Base,
    Image,
    Modules,
    Headers,
    CommonHeaders,
    Kbuild,
    Source,
    Symbols,
}

/// The parts that are always fetched. The debugging symbols are four times the size of all of
/// these, so they are fetched only for `ferry gdb`.
const REQUIRED_PARTS: [Part; 7] = [
    Part::Base,
    Part::Image,
    Part::Modules,
    Part::Headers,
    Part::CommonHeaders,
    Part::Kbuild,
    Part::Source,
];

/// A release of Debian's kernel.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Release {
    /// The series of Linux, such as `7.3`.
    pub(crate) series: String,
    /// Debian's name for the release's ABI, such as `7.3.8+deb13`.
    pub(crate) abi: String,
    /// The version of the release's packages, such as `7.3.8-1~bpo13+1`.
    pub(crate) version: String,
}

impl Release {
    /// Returns what `uname -r` prints on this kernel.
    pub(crate) fn name(&self) -> String {
        format!("{}-{FLAVOR}", self.abi)
    }

    /// Returns the names of the packages that hold `part`, the preferred one first. Any one will
    /// do.
    pub(crate) fn package_names(&self, part: Part) -> Vec<String> {
        let name = self.name();
        match part {
            Part::Base => vec![format!("linux-base-{name}")],
            Part::Image => vec![
                format!("linux-binary-unsigned-{name}"),
                format!("linux-binary-{name}"),
            ],
            Part::Modules => vec![format!("linux-modules-{name}")],
            Part::Headers => vec![format!("linux-headers-{name}")],
            Part::CommonHeaders => vec![format!("linux-headers-{}-common", self.abi)],
            Part::Kbuild => vec![format!("linux-kbuild-{}", self.abi)],
            Part::Source => vec![format!("linux-source-{}", self.series)],
            Part::Symbols => vec![format!("linux-image-{name}-dbg")],
        }
    }

    /// Returns the release that `package` belongs to, if `package` holds the common headers of a
    /// release in `series`. Each release has exactly one such package.
    fn of_common_headers(package: &Package, series: &str) -> Option<Self> {
        let suffixed_abi = package.name.strip_prefix("linux-headers-")?;
        let abi = suffixed_abi.strip_suffix("-common")?;
        let after_series = abi.strip_prefix(series)?;
        // 7.30 is not in the series 7.3.
        if after_series.starts_with(|next: char| next.is_ascii_digit()) {
            return None;
        }
        Some(Self {
            series: series.into(),
            abi: abi.into(),
            version: package.version.clone(),
        })
    }
}

/// A binary package in an index.
#[derive(Clone, Debug)]
pub(super) struct Package {
    pub(super) name: String,
    pub(super) version: String,
    /// The path of the package's file, relative to its archive or folder.
    pub(super) filename: String,
    /// The file's size in bytes, or 0 if the index does not give it.
    pub(super) size: u64,
}

impl Package {
    fn from_paragraph(paragraph: &dpkg::Paragraph) -> Option<Self> {
        let size = paragraph.get("Size").and_then(|size| size.parse().ok());
        Some(Self {
            name: paragraph.get("Package")?.into(),
            version: paragraph.get("Version")?.into(),
            filename: paragraph.get("Filename")?.into(),
            size: size.unwrap_or(0),
        })
    }
}

/// Returns the name under which the cache keeps the file of `package`.
pub(super) fn deb_file_name(package: &str) -> String {
    format!("{package}.deb")
}

/// Names, for the user, a package or a release that an index does not have.
#[derive(Debug)]
pub(super) struct Missing(pub(super) String);

/// The packages that an archive or a folder offers.
#[derive(Default)]
pub(super) struct Index {
    packages: Vec<Package>,
}

impl Index {
    /// Parses the text of a `Packages` file.
    pub(super) fn parse(text: &str) -> Result<Self> {
        let paragraphs = dpkg::parse_control(text)?;
        let packages = paragraphs.iter().filter_map(Package::from_paragraph);
        Ok(Self {
            packages: packages.collect(),
        })
    }

    /// Returns the package that holds `part` of `release`.
    pub(super) fn find(&self, release: &Release, part: Part) -> Result<Package, Missing> {
        let names = release.package_names(part);
        for name in &names {
            let is_wanted =
                |package: &&Package| package.name == *name && package.version == release.version;
            if let Some(package) = self.packages.iter().find(is_wanted) {
                return Ok(package.clone());
            }
        }
        Err(Missing(format!("{} {}", names[0], release.version)))
    }

    /// Returns the newest release of `series` of which the index has all required parts, and the
    /// packages of those parts. With a `version`, only the release of that version is considered.
    pub(super) fn newest_release(
        &self,
        series: &str,
        version: Option<&str>,
    ) -> Result<(Release, Vec<Package>), Missing> {
        let mut releases: Vec<Release> = self
            .packages
            .iter()
            .filter_map(|package| Release::of_common_headers(package, series))
            .filter(|release| version.is_none_or(|version| release.version == version))
            .collect();
        releases.sort_by(|a, b| deb_version::compare_versions(&a.version, &b.version));

        let mut missing_from_newest = None;
        for release in releases.into_iter().rev() {
            let packages = REQUIRED_PARTS.iter().map(|&part| self.find(&release, part));
            match packages.collect() {
                Ok(packages) => return Ok((release, packages)),
                Err(missing) => missing_from_newest = missing_from_newest.or(Some(missing)),
            }
        }
        let whole_release = Missing(format!("Linux {}", version.unwrap_or(series)));
        Err(missing_from_newest.unwrap_or(whole_release))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns an index with all required packages of each upstream version in `upstream_versions`.
    fn index_of(upstream_versions: &[&str]) -> Index {
        let mut text = String::new();
        for upstream in upstream_versions {
            let (series, _) = upstream.rsplit_once('.').unwrap();
            let release = Release {
                series: series.into(),
                abi: format!("{upstream}+deb13"),
                version: format!("{upstream}-1~bpo13+1"),
            };
            for part in REQUIRED_PARTS {
                for name in release.package_names(part) {
                    text += &format!("Package: {name}\nVersion: {}\n", release.version);
                    // The file's name and size are arbitrary.
                    text += "Filename: a.deb\nSize: 5\n\n";
                }
            }
        }
        Index::parse(&text).unwrap()
    }

    /// Removes the packages whose `NAME VERSION` contains `pattern`.
    fn without(mut index: Index, pattern: &str) -> Index {
        index
            .packages
            .retain(|package| !format!("{} {}", package.name, package.version).contains(pattern));
        index
    }

    /// Returns the name of the release of Linux 7.3 that is picked, or else of what is missing.
    /// `version` is the exact version that a bundle, a ready-built copy of Ferry, would demand.
    fn pick(index: &Index, version: Option<&str>) -> Result<String, String> {
        match index.newest_release("7.3", version) {
            Ok((release, _)) => Ok(release.name()),
            Err(Missing(name)) => Err(name),
        }
    }

    #[test]
    fn the_newest_release_of_the_series_is_picked() {
        // 7.3.10 is newer than 7.3.9, though it sorts before it as text.
        let index = index_of(&["7.3.9", "7.3.10", "7.3.4", "7.4.1", "7.30.2"]);
        assert_eq!(pick(&index, None).unwrap(), "7.3.10+deb13-amd64");
    }

    #[test]
    fn a_release_candidate_is_older_than_its_release() {
        let index = index_of(&["7.3.0", "7.3.0~rc7"]);
        assert_eq!(pick(&index, None).unwrap(), "7.3.0+deb13-amd64");
    }

    #[test]
    fn a_release_with_a_missing_package_is_skipped() {
        let index = without(index_of(&["7.3.4", "7.3.8"]), "source-7.3 7.3.8");
        assert_eq!(pick(&index, None).unwrap(), "7.3.4+deb13-amd64");
    }

    #[test]
    fn a_bundle_takes_only_its_own_version() {
        let index = index_of(&["7.3.4", "7.3.8"]);
        let present = pick(&index, Some("7.3.4-1~bpo13+1"));
        assert_eq!(present.unwrap(), "7.3.4+deb13-amd64");
        let absent = pick(&index, Some("7.3.6-1~bpo13+1"));
        assert_eq!(absent.unwrap_err(), "Linux 7.3.6-1~bpo13+1");
    }

    #[test]
    fn the_signed_image_stands_in_for_the_unsigned_one() {
        let index = without(index_of(&["7.3.8"]), "unsigned");
        assert_eq!(pick(&index, None).unwrap(), "7.3.8+deb13-amd64");
    }

    #[test]
    fn the_error_names_the_missing_series_or_package() {
        let other_series = index_of(&["7.4.1", "7.30.2"]);
        assert_eq!(pick(&other_series, None).unwrap_err(), "Linux 7.3");
        let incomplete = without(index_of(&["7.3.4", "7.3.8"]), "kbuild");
        assert_eq!(
            pick(&incomplete, None).unwrap_err(),
            "linux-kbuild-7.3.8+deb13 7.3.8-1~bpo13+1"
        );
    }
}
