// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Reads the values of options.

use clap::{
    ValueEnum,
    builder::{PossibleValue, PossibleValuesParser, RangedU64ValueParser, TypedValueParser},
};
use ferry_device::Profile;
use ferry_protocol::wire::{Device, Share};
use ferry_setup::Kernel;
use std::{
    convert::Infallible,
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    time::Duration,
};

const MIN_MEMORY_MIB: u64 = 128;
/// What no shared directory may hide, since the guests' programs do not run without it.
const NEEDED: [&str; 14] = [
    "/usr/bin",
    "/usr/sbin",
    "/usr/lib/x86_64-linux-gnu/libibverbs",
    "/usr/lib/modules",
    "/usr/lib64",
    "/bin",
    "/sbin",
    "/lib/x86_64-linux-gnu",
    "/lib64",
    "/etc/libibverbs.d",
    "/etc/alternatives",
    "/dev/infiniband",
    "/dev/pts",
    "/run/ferry",
];

/// A name and its value; `None` for a name alone that is not set here.
pub(crate) type Variable = Option<(OsString, OsString)>;

/// Of a report.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Format {
    Json,
    Junit,
}

/// How `value` is written on the command line.
pub(crate) fn name(value: &impl ValueEnum) -> String {
    value
        .to_possible_value()
        .map(|value| value.get_name().into())
        .unwrap_or_default()
}

pub(super) fn count(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

pub(super) fn device() -> impl TypedValueParser<Value = Device> {
    const DEVICES: [(Device, &str); 4] = [
        (Device::Efa, "The emulated EFA"),
        (Device::Roce, "The emulated RoCE adapter"),
        (Device::Rxe, "The kernel's Soft-RoCE"),
        (Device::Siw, "The kernel's Soft-iWARP, for comparison"),
    ];
    let values = DEVICES.map(|(device, help)| PossibleValue::new(device.name()).help(help));
    PossibleValuesParser::new(values).try_map(|word| {
        let mut devices = DEVICES.into_iter().map(|(device, _)| device);
        devices
            .find(|device| device.name().eq_ignore_ascii_case(&word))
            .ok_or("no such device")
    })
}

pub(super) fn mebibytes(text: &str) -> Result<u64, String> {
    let text = text.trim();
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit = match text[number.len()..].to_uppercase().as_str() {
        "" | "M" | "MB" | "MI" | "MIB" => Some(1.0),
        "G" | "GB" | "GI" | "GIB" => Some(1024.0),
        _ => None,
    };
    let size = number
        .trim_end()
        .parse::<f64>()
        .ok()
        .zip(unit)
        .map(|(it, unit)| (it * unit).ceil());
    match size
        .filter(|size| (0.0..=f64::from(u32::MAX)).contains(size))
        .map(|size| size as u64)
    {
        Some(size) if size >= MIN_MEMORY_MIB => Ok(size),
        Some(_) => Err(format!("a guest needs at least {MIN_MEMORY_MIB}M")),
        None => Err("expected a size such as 512M or 1.5G".into()),
    }
}

/// A bare number is seconds, and `M` is minutes too.
pub(super) fn duration(text: &str) -> Result<Duration, String> {
    let text = text.trim().to_lowercase();
    let time = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&text).ok(),
    };
    time.filter(|time| !time.is_zero() && time.as_secs() <= u32::MAX.into())
        .ok_or("expected seconds, or a time such as 90s, 5m or 1h30m".into())
}

pub(super) fn setting(text: &str) -> Result<String, Infallible> {
    Ok(text
        .split('=')
        .map(str::trim)
        .collect::<Vec<_>>()
        .join("=")
        .to_lowercase())
}

/// `guest1`, or `1`.
pub(super) fn guest(text: &str) -> Result<usize, String> {
    let lower = text.trim().to_lowercase();
    let number = lower.strip_prefix("guest").unwrap_or(&lower).parse();
    number.map_err(|_| format!("expected a guest such as guest1 or 1, not '{text}'"))
}

pub(super) fn guest_port(text: &str) -> Result<(String, u16), String> {
    let (host, port) = text.rsplit_once(':').unwrap_or(("localhost", text));
    let host = guest(host).map_or(host.into(), |number| format!("guest{number}"));
    let port = port.parse().ok().filter(|&port| port > 0);
    Ok((
        host,
        port.ok_or("expected a guest and its port, such as guest0:18515")?,
    ))
}

pub(super) fn cluster_name(text: &str) -> Result<String, String> {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
    let valid = (1..=40).contains(&text.len()) && text.chars().all(is_plain);
    valid
        .then(|| text.into())
        .ok_or("expected up to 40 letters, digits, dots and dashes".into())
}

pub(super) fn variable(text: OsString) -> Result<Variable, &'static str> {
    let mut parts = text
        .as_bytes()
        .splitn(2, |&byte| byte == b'=')
        .map(OsStr::from_bytes);
    let is_name = |key: &&OsStr| !key.is_empty() && key.as_bytes().iter().all(u8::is_ascii_graphic);
    let key = parts
        .next()
        .filter(is_name)
        .ok_or("expected KEY=VALUE or KEY, with no blank in KEY")?;
    let value = parts
        .next()
        .map(OsString::from)
        .or_else(|| std::env::var_os(key));
    Ok(value.map(|value| (key.into(), value)))
}

pub(super) fn report(text: &str) -> Result<(PathBuf, Format), String> {
    match text.to_lowercase().rsplit_once('.') {
        Some((_, "json")) => Ok((text.into(), Format::Json)),
        Some((_, "xml")) => Ok((text.into(), Format::Junit)),
        _ => Err("expected a name that ends in .json, or in .xml for JUnit".into()),
    }
}

/// A directory whose own name ends in `:ro` is taken as it is.
pub(super) fn share(text: OsString) -> Result<Share, String> {
    let split = text
        .as_bytes()
        .split_last_chunk::<3>()
        .filter(|_| !Path::new(&text).exists());
    let (dir, read_only) = match split {
        Some((dir, mode)) if mode.eq_ignore_ascii_case(b":ro") => (dir, true),
        Some((dir, mode)) if mode.eq_ignore_ascii_case(b":rw") => (dir, false),
        _ => (text.as_bytes(), false),
    };
    let path = existing_directory(OsStr::from_bytes(dir).as_ref())?;
    let is_kernels = ["/proc", "/sys"]
        .into_iter()
        .find(|dir| path.starts_with(dir));
    match NEEDED
        .into_iter()
        .find(|dir| Path::new(dir).starts_with(&path))
        .or(is_kernels)
    {
        Some(dir) => Err(format!("it would hide the guests' own {dir}")),
        None => Ok(Share { path, read_only }),
    }
}

pub(super) fn directory(text: &str) -> Result<PathBuf, String> {
    existing_directory(text.as_ref())
}

fn existing_directory(path: &Path) -> Result<PathBuf, String> {
    match path.canonicalize().map_err(|why| why.to_string())? {
        path if !path.is_dir() => Err("not a directory".into()),
        path if path.parent().is_none() => Err("it would hide the guests' own files".into()),
        path => Ok(path),
    }
}

pub(super) fn root(text: &str) -> Result<PathBuf, String> {
    let found = Path::new(text).metadata().map_err(|why| why.to_string())?;
    match found.is_dir() || found.is_file() {
        true => Path::new(text)
            .canonicalize()
            .map_err(|why| why.to_string()),
        false => Err("expected a directory or a tar archive in a file".into()),
    }
}

pub(super) fn package(text: &str) -> Result<String, String> {
    let plain = |letter: char| letter.is_ascii_lowercase() || letter.is_ascii_digit();
    // To apt, a minus at the end asks for removal.
    let valid = text.starts_with(plain)
        && !text.ends_with('-')
        && text
            .chars()
            .all(|letter| plain(letter) || "+-.".contains(letter));
    valid
        .then(|| text.into())
        .ok_or("expected the name of one Debian package".into())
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
    let known = Profile::ALL
        .into_iter()
        .find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
    let names = Profile::ALL.map(|(name, _)| name);
    known
        .map(|(_, profile)| profile)
        .ok_or(format!("expected one of {}", names.join(", ")))
}

/// By the kernel's rules. It would also replace a `%d` by a number.
pub(super) fn interface(text: &str) -> Result<String, String> {
    let is_plain = |letter: char| letter.is_ascii_graphic() && !"/:%".contains(letter);
    let valid = (1..16).contains(&text.len()) && text.chars().all(is_plain);
    valid
        .then(|| text.into())
        .ok_or("expected the name of a network interface".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_and_times_as_people_type_them() {
        for (text, size) in [
            ("1.5G", 1536),
            ("1.5 GiB", 1536),
            ("512", 512),
            ("2gb", 2048),
            ("1Gi", 1024),
            ("128.5m", 129),
        ] {
            assert_eq!(mebibytes(text), Ok(size), "{text}");
        }
        for text in ["", "G", "-1G", "1,5G", "nan", "inf", "1e30G", "0.1G", "1X"] {
            assert!(mebibytes(text).is_err(), "{text}");
        }
        for (text, seconds) in [
            ("20", 20.0),
            ("0.5", 0.5),
            ("1m", 60.0),
            ("1M", 60.0),
            ("1.5m", 90.0),
            (" 2 min ", 120.0),
            ("1h30m", 5400.0),
        ] {
            assert_eq!(
                duration(text),
                Ok(Duration::from_secs_f64(seconds)),
                "{text}"
            );
        }
        for text in [
            "", "0", "0s", "-1", "inf", "nan", "soon", "1e30", "999years",
        ] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn variables_keep_their_values() {
        let pair = |key: &str, value: &str| Ok(Some((key.into(), value.into())));
        assert_eq!(variable("A= b=c\n".into()), pair("A", " b=c\n"));
        assert_eq!(variable("A=".into()), pair("A", ""));
        assert_eq!(
            variable("CARGO_PKG_NAME".into()),
            pair("CARGO_PKG_NAME", "ferry")
        );
        assert_eq!(variable("NO_SUCH_VARIABLE".into()), Ok(None));
        assert!(variable("=b".into()).is_err() && variable("A = b".into()).is_err());
    }
}
