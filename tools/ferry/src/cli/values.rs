// SPDX-License-Identifier: GPL-2.0

//! Reads the values of options.

use clap::{ValueEnum, builder::RangedU64ValueParser};
use ferry_device::Profile;
use std::path::{Path, PathBuf};

const MIN_MEMORY_MIB: u64 = 128;

#[derive(Clone, PartialEq)]
pub(crate) enum Kernel {
    Debian,
    Fast,
    Debug,
    /// One that the user has built.
    Tree(PathBuf),
}

/// How `value` is written on the command line.
pub(crate) fn name(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}

pub(super) fn count(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

pub(super) fn mebibytes(text: &str) -> Result<u64, String> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let shift = match text[digits.len()..].to_uppercase().as_str() {
        "" | "M" | "MB" | "MIB" => Some(0),
        "G" | "GB" | "GIB" => Some(10),
        _ => None,
    };
    match digits.parse::<u32>().ok().zip(shift).map(|(number, shift)| u64::from(number) << shift) {
        Some(size) if size >= MIN_MEMORY_MIB => Ok(size),
        Some(_) => Err(format!("a guest needs at least {MIN_MEMORY_MIB}M")),
        None => Err("expected a size such as 512M or 4G".into()),
    }
}

pub(super) fn directory(text: &str) -> Result<PathBuf, String> {
    match Path::new(text).canonicalize().map_err(|why| why.to_string())? {
        path if !path.is_dir() => Err("not a directory".into()),
        path if path.parent().is_none() => Err("it would hide the guests' own files".into()),
        path => Ok(path),
    }
}

pub(super) fn root(text: &str) -> Result<PathBuf, String> {
    let found = Path::new(text).metadata().map_err(|why| why.to_string())?;
    match found.is_dir() || found.is_file() {
        true => Path::new(text).canonicalize().map_err(|why| why.to_string()),
        false => Err("expected a directory or a tar archive in a file".into()),
    }
}

pub(super) fn package(text: &str) -> Result<String, String> {
    let plain = |letter: char| letter.is_ascii_lowercase() || letter.is_ascii_digit();
    // To apt, a minus at the end asks for removal.
    let valid = text.starts_with(plain)
        && !text.ends_with('-')
        && text.chars().all(|letter| plain(letter) || "+-.".contains(letter));
    valid.then(|| text.into()).ok_or("expected the name of one Debian package".into())
}

/// A directory that has one of the names is `./debug`, as with a program.
pub(super) fn kernel(text: &str) -> Result<Kernel, String> {
    match text.to_lowercase().as_str() {
        "debian" => Ok(Kernel::Debian),
        "fast" => Ok(Kernel::Fast),
        "debug" => Ok(Kernel::Debug),
        _ => directory(text).map(Kernel::Tree).map_err(|why| {
            format!("expected debian, fast, debug or a built kernel's directory: {why}")
        }),
    }
}

pub(super) fn profile(text: &str) -> Result<Profile, String> {
    let known = Profile::ALL.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
    let names = Profile::ALL.map(|(name, _)| name);
    known.map(|(_, profile)| profile).ok_or(format!("expected one of {}", names.join(", ")))
}

/// By the kernel's rules. It would also replace a `%d` by a number.
pub(super) fn interface(text: &str) -> Result<String, String> {
    let is_plain = |letter: char| letter.is_ascii_graphic() && !"/:%".contains(letter);
    let valid = (1..16).contains(&text.len()) && text.chars().all(is_plain);
    valid.then(|| text.into()).ok_or("expected the name of a network interface".into())
}
