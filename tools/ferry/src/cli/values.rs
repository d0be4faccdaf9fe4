// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The parsers of option values. Each error says what was expected; clap adds the option's name.

use clap::builder::{PossibleValue, PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use ferry_device::Profile;
use ferry_protocol::wire::{Device, Share};
use ferry_setup::Kernel;
use std::{
    convert::Infallible,
    env,
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    time::Duration,
};

const MIN_MEMORY_MIB: u64 = 128;
const MAX_CLUSTER_NAME_LEN: usize = 40;

/// The guests' directories that no `--share` may be mounted on or above, since the guests' programs
/// do not run without them.
const ESSENTIAL_DIRS: [&str; 14] = [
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
/// The kernel's own file systems, inside which no share may be mounted.
const KERNEL_DIRS: [&str; 2] = ["/proc", "/sys"];

/// The name and the value from `--env`. `None` stands for a bare `KEY` that is unset on the host.
pub(crate) type Variable = Option<(OsString, OsString)>;

/// The format of a `--report` file.
#[derive(Clone, Copy)]
pub(crate) enum ReportFormat {
    Json,
    Junit,
}

/// The value of `--report`.
#[derive(Clone)]
pub(crate) struct ReportFile {
    pub(crate) path: PathBuf,
    pub(crate) format: ReportFormat,
}

/// The server that `ferry-wait` waits for.
#[derive(Clone)]
pub(crate) struct GuestPort {
    pub(crate) host: String,
    pub(crate) port: u16,
}

/// Returns a parser for a number from 1 to `max`.
pub(super) fn count(max: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=max as u64)
}

/// Returns the parser of `--device`. [`Device`] cannot derive one, since its crate does not use
/// clap.
pub(super) fn device() -> impl TypedValueParser<Value = Device> {
    const DEVICES: [(Device, &str); 4] = [
        (Device::Efa, "The emulated EFA"),
        (Device::Roce, "The emulated RoCE adapter"),
        (Device::Rxe, "The kernel's Soft-RoCE"),
        (Device::Siw, "The kernel's Soft-iWARP, for comparison"),
    ];
    let names = DEVICES.map(|(device, help)| PossibleValue::new(device.name()).help(help));
    PossibleValuesParser::new(names).try_map(|name| {
        let mut devices = DEVICES.into_iter().map(|(device, _help)| device);
        devices
            .find(|device| device.name().eq_ignore_ascii_case(&name))
            .ok_or("no such device")
    })
}

/// Parses a guest's memory size, such as `512M` or `1.5 GiB`, into MiB. A bare number is in MiB.
pub(super) fn mebibytes(text: &str) -> Result<u64, String> {
    const EXPECTED: &str = "expected a size such as 512M or 1.5G";

    let text = text.trim();
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit = text[number.len()..].to_uppercase();
    let mib_per_unit = match unit.as_str() {
        "" | "M" | "MB" | "MI" | "MIB" => 1.0,
        "G" | "GB" | "GI" | "GIB" => 1024.0,
        _ => return Err(EXPECTED.into()),
    };
    let number: f64 = number.trim_end().parse().map_err(|_| EXPECTED)?;
    let mib = (number * mib_per_unit).ceil();
    if !(0.0..=f64::from(u32::MAX)).contains(&mib) {
        return Err(EXPECTED.into());
    }
    if (mib as u64) < MIN_MEMORY_MIB {
        return Err(format!("a guest needs at least {MIN_MEMORY_MIB}M"));
    }
    Ok(mib as u64)
}

/// Parses a time such as `90s` or `1h30m`. A bare number is in seconds.
pub(super) fn duration(text: &str) -> Result<Duration, String> {
    // humantime would read a capital `M` as months, so the text is put in lower case.
    let text = text.trim().to_lowercase();
    let duration = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&text).ok(),
    };
    match duration {
        Some(duration) if !duration.is_zero() && duration.as_secs() <= u32::MAX.into() => {
            Ok(duration)
        }
        _ => Err("expected seconds, or a time such as 90s, 5m or 1h30m".into()),
    }
}

/// Normalises a value of `--set` to lower case, with no spaces around `=`.
/// `ferry_device::Config::new` validates it later.
pub(super) fn setting(text: &str) -> Result<String, Infallible> {
    let parts: Vec<&str> = text.split('=').map(str::trim).collect();
    Ok(parts.join("=").to_lowercase())
}

/// Parses `guest1` or `1` into the guest's number.
pub(super) fn guest(text: &str) -> Result<usize, String> {
    let name = text.trim().to_lowercase();
    let number = name.strip_prefix("guest").unwrap_or(&name);
    number
        .parse()
        .map_err(|_| format!("expected a guest such as guest1 or 1, not '{text}'"))
}

/// Parses `[GUEST:]PORT`. GUEST is a guest's number or any host name, and defaults to this guest.
pub(super) fn guest_port(text: &str) -> Result<GuestPort, String> {
    let (host, port) = text.rsplit_once(':').unwrap_or(("localhost", text));
    let host = match guest(host) {
        Ok(number) => format!("guest{number}"),
        Err(_) => host.into(),
    };
    match port.parse() {
        Ok(port) if port > 0 => Ok(GuestPort { host, port }),
        _ => Err("expected a guest and its port, such as guest0:18515".into()),
    }
}

/// Accepts a name that can be a part of a socket's path.
pub(super) fn cluster_name(text: &str) -> Result<String, String> {
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
    if text.is_empty() || text.len() > MAX_CLUSTER_NAME_LEN || !text.chars().all(is_allowed) {
        return Err(format!(
            "expected up to {MAX_CLUSTER_NAME_LEN} letters, digits, dots and dashes"
        ));
    }
    Ok(text.into())
}

/// Parses `KEY=VALUE`, or a bare `KEY`, whose value comes from this process's environment.
pub(super) fn variable(text: OsString) -> Result<Variable, &'static str> {
    let mut parts = text.as_bytes().splitn(2, |&byte| byte == b'=');
    let key = parts.next().unwrap_or_default();
    if key.is_empty() || !key.iter().all(u8::is_ascii_graphic) {
        return Err("expected KEY=VALUE or KEY, with no blank in KEY");
    }
    let key = OsStr::from_bytes(key);
    let value = match parts.next() {
        Some(value) => Some(OsStr::from_bytes(value).into()),
        None => env::var_os(key),
    };
    Ok(value.map(|value| (key.into(), value)))
}

/// Parses the path of a report, whose extension gives the format.
pub(super) fn report(text: &str) -> Result<ReportFile, String> {
    let format = match text.to_lowercase().rsplit_once('.') {
        Some((_, "json")) => ReportFormat::Json,
        Some((_, "xml")) => ReportFormat::Junit,
        _ => return Err("expected a name that ends in .json, or in .xml for JUnit".into()),
    };
    let path = text.into();
    Ok(ReportFile { path, format })
}

/// Parses `DIR`, `DIR:ro` or `DIR:rw`. If the whole text is an existing path, a `:ro` or `:rw` at
/// its end counts as a part of `DIR`.
pub(super) fn share(text: OsString) -> Result<Share, String> {
    let mut dir = text.as_bytes();
    let mut read_only = false;
    if !Path::new(&text).exists() {
        // Both `:ro` and `:rw` are 3 bytes long.
        if let Some((prefix, suffix)) = dir.split_last_chunk::<3>() {
            read_only = suffix.eq_ignore_ascii_case(b":ro");
            if read_only || suffix.eq_ignore_ascii_case(b":rw") {
                dir = prefix;
            }
        }
    }
    let path = existing_directory(OsStr::from_bytes(dir).as_ref())?;

    let covered = ESSENTIAL_DIRS
        .into_iter()
        .find(|dir| Path::new(dir).starts_with(&path));
    let entered = KERNEL_DIRS.into_iter().find(|dir| path.starts_with(dir));
    match covered.or(entered) {
        Some(dir) => Err(format!("it would hide the guests' own {dir}")),
        None => Ok(Share { path, read_only }),
    }
}

/// Parses the path of an existing directory other than `/`, and makes it absolute.
pub(super) fn directory(text: &str) -> Result<PathBuf, String> {
    existing_directory(text.as_ref())
}

fn existing_directory(path: &Path) -> Result<PathBuf, String> {
    let path = path.canonicalize().map_err(|error| error.to_string())?;
    if !path.is_dir() {
        return Err("not a directory".into());
    }
    if path.parent().is_none() {
        return Err("it would hide the guests' own files".into());
    }
    Ok(path)
}

/// Parses the path of `--root`, and makes it absolute.
pub(super) fn root(text: &str) -> Result<PathBuf, String> {
    let path = Path::new(text);
    let metadata = path.metadata().map_err(|error| error.to_string())?;
    if !metadata.is_dir() && !metadata.is_file() {
        return Err("expected a directory or a tar archive in a file".into());
    }
    path.canonicalize().map_err(|error| error.to_string())
}

/// Accepts the name of a Debian package, and nothing that apt would read as an option or a pattern.
pub(super) fn package(text: &str) -> Result<String, String> {
    let is_alphanumeric = |letter: char| letter.is_ascii_lowercase() || letter.is_ascii_digit();
    let is_allowed = |letter: char| is_alphanumeric(letter) || "+-.".contains(letter);
    // To apt, a minus at the end asks for removal.
    if !text.starts_with(is_alphanumeric) || text.ends_with('-') || !text.chars().all(is_allowed) {
        return Err("expected the name of one Debian package".into());
    }
    Ok(text.into())
}

/// Parses a kernel's name, or else the path of a build tree. A tree called `debug` is `./debug`.
pub(super) fn kernel(text: &str) -> Result<Kernel, String> {
    match text.to_lowercase().as_str() {
        "debian" => Ok(Kernel::Debian),
        "fast" => Ok(Kernel::Fast),
        "debug" => Ok(Kernel::Debug),
        _ => directory(text).map(Kernel::Tree).map_err(|error| {
            format!("expected debian, fast, debug or a built kernel's directory: {error}")
        }),
    }
}

/// Parses the name of a generation of EFA.
pub(super) fn profile(text: &str) -> Result<Profile, String> {
    for (name, profile) in Profile::ALL {
        if name.eq_ignore_ascii_case(text.trim()) {
            return Ok(profile);
        }
    }
    let names = Profile::ALL.map(|(name, _)| name);
    Err(format!("expected one of {}", names.join(", ")))
}

/// Accepts what the kernel accepts as an interface's name, except for `%`: the kernel would replace
/// a `%d` with a number.
pub(super) fn interface(text: &str) -> Result<String, String> {
    let is_allowed = |letter: char| letter.is_ascii_graphic() && !"/:%".contains(letter);
    if text.is_empty() || text.len() >= libc::IFNAMSIZ || !text.chars().all(is_allowed) {
        return Err("expected the name of a network interface".into());
    }
    Ok(text.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_sizes_take_units_and_fractions() {
        for (text, mib) in [
            ("1.5G", 1536),
            ("1.5 GiB", 1536),
            ("512", 512),
            ("2gb", 2048),
            ("1Gi", 1024),
            ("128.5m", 129),
        ] {
            assert_eq!(mebibytes(text), Ok(mib), "{text}");
        }
        for text in ["", "G", "-1G", "1,5G", "nan", "inf", "1e30G", "0.1G", "1X"] {
            assert!(mebibytes(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations_take_units_and_fractions() {
        for (text, seconds) in [
            ("20", 20.0),
            ("0.5", 0.5),
            ("1m", 60.0),
            ("1M", 60.0),
            ("1.5m", 90.0),
            (" 2 min ", 120.0),
            ("1h30m", 5400.0),
        ] {
            let expected = Duration::from_secs_f64(seconds);
            assert_eq!(duration(text), Ok(expected), "{text}");
        }
        for text in [
            "", "0", "0s", "-1", "inf", "nan", "soon", "1e30", "999years",
        ] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn variables_keep_their_values_unchanged() {
        let set = |key: &str, value: &str| Ok(Some((key.into(), value.into())));
        assert_eq!(variable("A= b=c\n".into()), set("A", " b=c\n"));
        assert_eq!(variable("A=".into()), set("A", ""));
        // Cargo sets this variable for its tests.
        let inherited = variable("CARGO_PKG_NAME".into());
        assert_eq!(inherited, set("CARGO_PKG_NAME", "ferry"));
        assert_eq!(variable("NO_SUCH_VARIABLE".into()), Ok(None));
        assert!(variable("=b".into()).is_err());
        assert!(variable("A = b".into()).is_err());
    }
}
