// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Where Debian's packages come from, as the user's variables say.

use anyhow::{Result, ensure};
use std::env;

pub(crate) const MIRROR_VARIABLE: &str = "FERRY_MIRROR";
pub(crate) const SNAPSHOT_VARIABLE: &str = "FERRY_SNAPSHOT";

pub(crate) fn variable(name: &str) -> Option<String> {
    env::var(name)
        .ok()
        .map(|text| text.trim().to_owned())
        .filter(|text| !text.is_empty())
}

/// apt gets a mirror's password from `scripts/host-settings`, so neither the cache nor a message
/// has it.
fn without_login(url: &str) -> String {
    match (url.split_once("://"), url.rsplit_once('@')) {
        (Some((scheme, _)), Some((_, place))) => format!("{scheme}://{place}"),
        _ => url.into(),
    }
}

/// The URL in the variable `name`, if that is set.
pub(crate) fn url_in(name: &str) -> Result<Option<String>> {
    let Some(url) = variable(name) else {
        return Ok(None);
    };
    let url = without_login(&url);
    let is_plain = url.starts_with("http") && !url.contains(char::is_whitespace);
    ensure!(
        is_plain,
        "{name} is '{url}', which is not an http or https URL"
    );
    Ok(Some(url))
}

/// The mirror that the user has named.
pub(crate) fn chosen() -> Result<Option<String>> {
    url_in(MIRROR_VARIABLE)
}
