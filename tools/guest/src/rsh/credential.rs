// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Proves to another guest which user has made a `ferry-rsh` request.
//!
//! Each guest has an *agent*, Ferry's process that runs commands in it. In the guests, only the
//! agents know the run's secret, the *join key*, which is `key` in this file. A client passes its
//! request and the server's challenge to its own guest's agent. That agent asks the kernel who the
//! client is, and signs the challenge, the request and the user with HMAC-SHA256.

use crate::{files, job::User};
use anyhow::{Context, Result};
use ferry_protocol::{channel, wire::ToJob};
use hmac::{Hmac, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;
use std::{os::unix::net::UnixStream, sync::Arc, thread};

/// Where a guest's agent issues credentials.
const SOCKET: &str = "/run/ferry-credential";

/// Random bytes from the server, which keep a recorded request from being replayed.
pub(super) type Challenge = [u8; 16];

/// The user who has made a request, with an agent's signature.
#[derive(Serialize, Deserialize)]
pub(super) struct Credential {
    user: User,
    signature: [u8; 32],
}

fn hmac(key: &str, challenge: &Challenge, request: &ToJob, user: &User) -> Result<Hmac<Sha256>> {
    let message = postcard::to_stdvec(&(challenge, request, user))?;
    Ok(Hmac::new_from_slice(key.as_bytes())?.chain_update(message))
}

impl Credential {
    fn sign(key: &str, challenge: &Challenge, request: &ToJob, user: User) -> Result<Self> {
        let digest = hmac(key, challenge, request, &user)?.finalize();
        let signature = digest.into_bytes().into();
        Ok(Self { user, signature })
    }

    /// Returns the user, if an agent with `key` has signed exactly this challenge and request.
    pub(super) fn verify(self, key: &str, challenge: &Challenge, request: &ToJob) -> Result<User> {
        hmac(key, challenge, request, &self.user)?.verify_slice(&self.signature)?;
        Ok(self.user)
    }

    /// Asks this guest's agent for a credential that names the calling process's user.
    pub(super) fn request(challenge: &Challenge, request: &ToJob) -> Result<Self> {
        let mut agent = UnixStream::connect(SOCKET).context("cannot reach this guest's agent")?;
        channel::send(&agent, &(challenge, request))?;
        channel::receive(&mut agent).context("this guest's agent gave no credential")
    }
}

/// Answers one [`Credential::request`].
fn issue(mut client: UnixStream, key: &str) -> Result<()> {
    let user = User::of_peer(&client)?;
    let (challenge, request): (Challenge, ToJob) =
        channel::receive(&mut client).context("there is no request")?;
    let credential = Credential::sign(key, &challenge, &request, user)?;
    channel::send(&client, &credential)?;
    Ok(())
}

/// Starts the agent's thread that issues credentials to this guest's users.
pub(super) fn listen(key: Arc<str>) -> Result<()> {
    let listener = files::listen_for_all_users(SOCKET)?;
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let key = key.clone();
            thread::spawn(move || issue(client, &key));
        }
    });
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signature_covers_the_key_the_challenge_the_request_and_the_user() -> Result<()> {
        // The ids, the challenges and the ports are arbitrary.
        let user = User {
            uid: 7,
            gid: 8,
            groups: vec![9],
        };
        let challenge = [1; 16];
        let request = ToJob::AwaitPort(1);
        let signed = || Credential::sign("key", &challenge, &request, user.clone());
        assert_eq!(signed()?.verify("key", &challenge, &request)?, user);

        assert!(signed()?.verify("other key", &challenge, &request).is_err());

        let other_challenge = [2; 16];
        assert!(signed()?.verify("key", &other_challenge, &request).is_err());

        let other_request = ToJob::AwaitPort(2);
        assert!(signed()?.verify("key", &challenge, &other_request).is_err());

        let mut as_root = signed()?;
        as_root.user.uid = 0;
        assert!(as_root.verify("key", &challenge, &request).is_err());
        Ok(())
    }
}
