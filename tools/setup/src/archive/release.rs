// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Picks a release of Debian's kernel from an index of packages.

use crate::dpkg::field;
use serde::{Deserialize, Serialize};

const FLAVOUR: &str = "-amd64";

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

/// All but the symbols, which are four times the size of the rest.
const NEEDED: [Part; 7] = {
    use Part::*;
    [Base, Image, Modules, Headers, CommonHeaders, Kbuild, Source]
};

#[derive(Debug, PartialEq)]
pub(crate) struct Package<'a> {
    pub(crate) name: &'a str,
    pub(crate) version: &'a str,
    pub(crate) file: &'a str,
    pub(crate) size: u64,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Release {
    /// Such as 7.3.
    pub(crate) series: String,
    /// As `uname -r` has it, without the flavour.
    pub(crate) abi: String,
    /// Of its packages.
    pub(crate) version: String,
}

fn packages(index: &str) -> impl Iterator<Item = Package<'_>> {
    index.split("\n\n").filter_map(|paragraph| {
        Some(Package {
            name: field(paragraph, "Package")?,
            version: field(paragraph, "Version")?,
            file: field(paragraph, "Filename")?,
            size: field(paragraph, "Size")
                .and_then(|size| size.parse().ok())
                .unwrap_or(0),
        })
    })
}

fn numbers(version: &str) -> Vec<u64> {
    version
        .split(|it: char| !it.is_ascii_digit())
        .filter_map(|run| run.parse().ok())
        .collect()
}

impl Release {
    /// As `uname -r` has it.
    pub(crate) fn name(&self) -> String {
        format!("{}{FLAVOUR}", self.abi)
    }

    /// The packages that have the part. Any one of them will do.
    pub(crate) fn names(&self, part: Part) -> Vec<String> {
        let Self { series, abi, .. } = self;
        let name = self.name();
        vec![match part {
            Part::Image => {
                return vec![
                    format!("linux-binary-unsigned-{name}"),
                    format!("linux-binary-{name}"),
                ];
            }
            Part::Base => format!("linux-base-{name}"),
            Part::Modules => format!("linux-modules-{name}"),
            Part::Headers => format!("linux-headers-{name}"),
            Part::CommonHeaders => format!("linux-headers-{abi}-common"),
            Part::Kbuild => format!("linux-kbuild-{abi}"),
            Part::Source => format!("linux-source-{series}"),
            Part::Symbols => format!("linux-image-{name}-dbg"),
        }]
    }

    /// The error names the package.
    pub(crate) fn find<'a>(&self, index: &'a str, part: Part) -> Result<Package<'a>, String> {
        let names = self.names(part);
        let named = |name| packages(index).find(|it| it.name == name && it.version == self.version);
        names
            .iter()
            .find_map(named)
            .ok_or_else(|| format!("{} {}", names[0], self.version))
    }

    /// The newest release that is whole, and its packages. With a `version`, only that one will do.
    /// The error says what is lacking.
    pub(crate) fn newest<'a>(
        index: &'a str,
        series: &str,
        version: Option<&str>,
    ) -> Result<(Self, Vec<Package<'a>>), String> {
        let release = |package: Package<'_>| {
            let abi = package
                .name
                .strip_prefix("linux-headers-")?
                .strip_suffix("-common")?;
            let rest = abi.strip_prefix(series)?;
            (!rest.starts_with(|it: char| it.is_ascii_digit())).then(|| Self {
                series: series.into(),
                abi: abi.into(),
                version: package.version.into(),
            })
        };
        let mut releases = Vec::from_iter(packages(index).filter_map(release));
        releases.retain(|release| version.is_none_or(|version| release.version == version));
        releases.sort_by_key(|release| numbers(&release.version));
        let mut lacking = None;
        for release in releases.into_iter().rev() {
            match NEEDED
                .iter()
                .map(|&part| release.find(index, part))
                .collect()
            {
                Ok(found) => return Ok((release, found)),
                Err(package) => drop(lacking.get_or_insert(package)),
            }
        }
        Err(lacking.unwrap_or_else(|| format!("Linux {}", version.unwrap_or(series))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn index(releases: &[&str], without: &str) -> String {
        let mut text = String::new();
        for number in releases {
            let series = number.rsplit_once('.').unwrap().0.into();
            let (abi, version) = (format!("{number}+deb13"), format!("{number}-1~bpo13+1"));
            let release = Release {
                series,
                abi,
                version,
            };
            for name in NEEDED.iter().flat_map(|&part| release.names(part)) {
                if !format!("{name} {}", release.version).contains(without) {
                    text += &format!("Package: {name}\nVersion: {}\n", release.version);
                    text += "Filename: a.deb\nSize: 5\n\n";
                }
            }
        }
        text
    }

    fn newest(releases: &[&str], without: &str) -> Result<String, String> {
        Release::newest(&index(releases, without), "7.3", None).map(|(release, _)| release.name())
    }

    #[test]
    fn the_newest_of_the_series_is_chosen_by_number() {
        let releases = ["7.3.9", "7.3.10", "7.3.4", "7.4.1", "7.30.2"];
        assert_eq!(newest(&releases, "none").unwrap(), "7.3.10+deb13-amd64");
    }

    #[test]
    fn a_release_that_is_not_whole_is_passed_over() {
        assert_eq!(
            newest(&["7.3.4", "7.3.8"], "source-7.3 7.3.8").unwrap(),
            "7.3.4+deb13-amd64"
        );
    }

    #[test]
    fn a_bundle_takes_only_its_own_version() {
        let index = index(&["7.3.4", "7.3.8"], "none");
        let find = |version| Release::newest(&index, "7.3", Some(version)).map(|(it, _)| it.name());
        assert_eq!(find("7.3.4-1~bpo13+1").unwrap(), "7.3.4+deb13-amd64");
        assert_eq!(
            find("7.3.6-1~bpo13+1").unwrap_err(),
            "Linux 7.3.6-1~bpo13+1"
        );
    }

    #[test]
    fn the_signed_image_will_do() {
        assert_eq!(newest(&["7.3.8"], "unsigned").unwrap(), "7.3.8+deb13-amd64");
    }

    #[test]
    fn what_is_lacking_is_named() {
        assert_eq!(
            newest(&["7.4.1", "7.30.2"], "none").unwrap_err(),
            "Linux 7.3"
        );
        assert_eq!(
            newest(&["7.3.4", "7.3.8"], "kbuild").unwrap_err(),
            "linux-kbuild-7.3.8+deb13 7.3.8-1~bpo13+1"
        );
    }
}
