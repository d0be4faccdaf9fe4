// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Chooses the *join key*: the secret with which the guests' agents sign `ferry-rsh` requests.
//!
//! With `--tap`, anything on the host's network can reach the guests. The key lets in only the
//! guests of those runs that the user means to join.
//!
//! `ferry-rsh` runs a command in another guest, through the *agent*, Ferry's process there. Runs
//! are *joined* when `--tap` puts their guests on one Ethernet.

use crate::cli::ClusterOptions;
use anyhow::{Context, Result, ensure};
use rustix::rand::{GetRandomFlags, getrandom};
use std::{env, fs, io::Write, path::Path};
use tempfile::NamedTempFile;

/// The environment variable with the key of joined runs. It takes precedence over [`KEY_FILE`].
const KEY_VARIABLE: &str = "FERRY_JOIN_KEY";
/// The file with the key of joined runs, below the user's configuration directory.
const KEY_FILE: &str = "ferry/join-key";
/// Anyone who has seen one request can try keys offline, so a short key protects nothing.
const MIN_KEY_LEN: usize = 16;

/// Returns 128 random bits as 32 hexadecimal digits.
fn random_key() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom(&mut bytes, GetRandomFlags::empty())?;
    Ok(format!("{:032x}", u128::from_ne_bytes(bytes)))
}

/// Writes a new key that only the user can read. If two runs race, the first one's key stays.
fn create_key_file(path: &Path) -> Result<()> {
    let dir = path.parent().context("it has no directory")?;
    fs::create_dir_all(dir)?;
    let mut file = NamedTempFile::new_in(dir)?;
    writeln!(file, "{}", random_key()?)?;
    match file.persist_noclobber(path) {
        Err(error) if !path.exists() => Err(error.into()),
        _ => Ok(()),
    }
}

/// Strips what an editor may add to a key, a byte order mark and white space, and checks its
/// length.
fn parse(text: &str) -> Result<String> {
    let key = text.trim_start_matches('\u{feff}').trim();
    ensure!(
        key.len() >= MIN_KEY_LEN,
        "the key must have at least {MIN_KEY_LEN} characters"
    );
    Ok(key.into())
}

fn read_or_create(path: &Path) -> Result<String> {
    if !path.exists() {
        create_key_file(path)?;
    }
    parse(&fs::read_to_string(path)?)
}

/// Returns the user's key for a run with `--tap`, and a random key for any other run.
pub(super) fn choose(cluster: &ClusterOptions) -> Result<String> {
    if cluster.tap.is_none() {
        return random_key();
    }
    if let Some(text) = env::var_os(KEY_VARIABLE) {
        return parse(&text.to_string_lossy()).context(KEY_VARIABLE);
    }
    let dir = dirs::config_dir().with_context(|| format!("--tap needs HOME or {KEY_VARIABLE}"))?;
    let path = dir.join(KEY_FILE);
    read_or_create(&path)
        .with_context(|| format!("--tap needs a key in {KEY_VARIABLE} or {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::fs::PermissionsExt;

    #[test]
    fn the_key_file_is_created_once_and_is_private() -> Result<()> {
        let dir = tempfile::tempdir()?;
        let path = dir.path().join(KEY_FILE);
        let key = read_or_create(&path)?;
        assert_eq!(read_or_create(&path)?, key);
        assert_ne!(read_or_create(&dir.path().join("another"))?, key);
        assert_eq!(fs::metadata(&path)?.permissions().mode() & 0o777, 0o600);
        Ok(())
    }

    #[test]
    fn a_key_is_trimmed_and_must_be_long_enough() {
        // The key has exactly `MIN_KEY_LEN` characters.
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
