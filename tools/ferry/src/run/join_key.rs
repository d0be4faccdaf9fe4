// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The secret by which guests know that a `ferry-rsh` request comes from one of them.

use crate::cli::ClusterOptions;
use anyhow::{Context, Result, ensure};
use rustix::rand::{GetRandomFlags, getrandom};
use std::{fs, io::Write, path::Path};
use tempfile::NamedTempFile;

/// Holds the key of joined runs, in place of the file.
const VARIABLE: &str = "FERRY_JOIN_KEY";
/// Holds the key of joined runs, under the user's configuration directory.
const FILE: &str = "ferry/join-key";
/// Anyone who has seen one request can try keys offline, so a short one protects nothing.
const MIN_LENGTH: usize = 16;

fn random() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom(&mut bytes, GetRandomFlags::empty())?;
    Ok(format!("{:032x}", u128::from_ne_bytes(bytes)))
}

/// Writes a new key that only the user can read. Of two runs that race, the first one's stays.
fn create(path: &Path) -> Result<()> {
    let dir = path.parent().context("it has no directory")?;
    fs::create_dir_all(dir)?;
    let mut file = NamedTempFile::new_in(dir)?;
    writeln!(file, "{}", random()?)?;
    match file.persist_noclobber(path) {
        Err(_) if path.exists() => Ok(()),
        result => Ok(result.map(drop)?),
    }
}

/// Takes a key as editors save it: a byte order mark and surrounding white space are no part of it.
fn parse(text: &str) -> Result<String> {
    let key = text.trim_start_matches('\u{feff}').trim();
    ensure!(
        key.len() >= MIN_LENGTH,
        "the key must have at least {MIN_LENGTH} characters"
    );
    Ok(key.into())
}

fn from_file(path: &Path) -> Result<String> {
    if !path.exists() {
        create(path)?;
    }
    parse(&fs::read_to_string(path)?)
}

/// A run on its own has a random key. Runs that a tap may join have the user's.
pub(super) fn choose(cluster: &ClusterOptions) -> Result<String> {
    if cluster.tap.is_none() {
        return random();
    }
    if let Some(text) = std::env::var_os(VARIABLE) {
        return parse(&text.to_string_lossy()).context(VARIABLE);
    }
    let dir = dirs::config_dir().with_context(|| format!("--tap needs HOME or {VARIABLE}"))?;
    let path = dir.join(FILE);
    from_file(&path)
        .with_context(|| format!("--tap needs a key in {VARIABLE} or {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::fs::PermissionsExt;

    #[test]
    fn the_file_is_made_once_and_is_private() -> Result<()> {
        let dir = tempfile::tempdir()?;
        let path = dir.path().join(FILE);
        let key = from_file(&path)?;
        assert_eq!(from_file(&path)?, key);
        assert_ne!(from_file(&dir.path().join("another"))?, key);
        assert_eq!(fs::metadata(&path)?.permissions().mode() & 0o777, 0o600);
        Ok(())
    }

    #[test]
    fn keys_as_people_save_them() {
        let key = "0123456789abcdef";
        for text in [
            key.into(),
            format!("\u{feff}{key}\r\n"),
            format!("\n {key} \n\n"),
        ] {
            assert_eq!(parse(&text).ok().as_deref(), Some(key));
        }
        assert!(parse("").is_err());
        assert!(parse(&key[1..]).is_err());
    }
}
