// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Reads the environment variables with which the user chooses where Debian's packages come from.

use anyhow::{Result, ensure};
use std::env;

/// Names a mirror of Debian's archive.
pub(crate) const MIRROR_VARIABLE: &str = "FERRY_MIRROR";
/// Names an archive of dated snapshots, which is used if the mirror no longer has the kernel.
pub(crate) const SNAPSHOT_VARIABLE: &str = "FERRY_SNAPSHOT";

/// Returns the value of the environment variable `name`, unless it is unset or blank.
pub(crate) fn variable(name: &str) -> Option<String> {
    let value = env::var(name).ok()?;
    match value.trim() {
        "" => None,
        trimmed => Some(trimmed.into()),
    }
}

/// Removes `USER:PASSWORD@` from `url`, so that the password reaches neither the cache nor a
/// message. apt gets the password from an `auth.conf` that `scripts/host-settings` writes.
fn without_login(url: &str) -> String {
    match (url.split_once("://"), url.rsplit_once('@')) {
        (Some((scheme, _)), Some((_, host_and_path))) => format!("{scheme}://{host_and_path}"),
        _ => url.into(),
    }
}

/// Returns the URL in the environment variable `name` without its login, if the variable is set.
pub(crate) fn url_in(name: &str) -> Result<Option<String>> {
    let Some(value) = variable(name) else {
        return Ok(None);
    };
    let url = without_login(&value);
    // The URL becomes one word in a line of apt's sources.list.
    ensure!(
        url.starts_with("http") && !url.contains(char::is_whitespace),
        "{name} is '{url}', which is not an http or https URL"
    );
    Ok(Some(url))
}

/// Returns the URL of the mirror that the user has named, if any.
pub(crate) fn chosen() -> Result<Option<String>> {
    url_in(MIRROR_VARIABLE)
}
