// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Proves to another guest which user has made a request.
//!
//! Only the agents have the run's key. A client hands its request and the server's challenge to
//! its own guest's agent. The agent asks the kernel who the client is, and signs all three.

use crate::job::User;
use anyhow::{Context, Result};
use ferry_protocol::{channel, wire::ToJob};
use hmac::{Hmac, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;
use std::{
    fs::{self, Permissions},
    os::unix::{
        fs::PermissionsExt,
        net::{UnixListener, UnixStream},
    },
    sync::Arc,
    thread,
};

const SOCKET: &str = "/run/ferry-credential";

/// Random bytes from the server, which keep a recorded request from being used again.
pub(super) type Challenge = [u8; 16];

/// Who has made a request, and an agent's signature.
#[derive(Serialize, Deserialize)]
pub(super) struct Credential {
    user: User,
    signature: [u8; 32],
}

fn mac(key: &str, challenge: &Challenge, request: &ToJob, user: &User) -> Result<Hmac<Sha256>> {
    let message = postcard::to_stdvec(&(challenge, request, user))?;
    Ok(Hmac::new_from_slice(key.as_bytes())?.chain_update(message))
}

impl Credential {
    fn sign(key: &str, challenge: &Challenge, request: &ToJob, user: User) -> Result<Self> {
        let signature = mac(key, challenge, request, &user)?
            .finalize()
            .into_bytes()
            .into();
        Ok(Self { user, signature })
    }

    /// Returns the user, if an agent with `key` has signed this very challenge and request.
    pub(super) fn verify(self, key: &str, challenge: &Challenge, request: &ToJob) -> Result<User> {
        mac(key, challenge, request, &self.user)?.verify_slice(&self.signature)?;
        Ok(self.user)
    }

    /// Has this guest's agent vouch for the calling process.
    pub(super) fn obtain(challenge: &Challenge, request: &ToJob) -> Result<Self> {
        let mut agent = UnixStream::connect(SOCKET).context("cannot reach this guest's agent")?;
        channel::send(&agent, &(challenge, request))?;
        channel::receive(&mut agent).context("this guest's agent gave no credential")
    }
}

fn issue(mut client: UnixStream, key: &str) -> Result<()> {
    let user = User::of_peer(&client)?;
    let (challenge, request): (Challenge, ToJob) =
        channel::receive(&mut client).context("there is no request")?;
    Ok(channel::send(
        &client,
        &Credential::sign(key, &challenge, &request, user)?,
    )?)
}

/// Starts the thread that gives credentials to this guest's users.
pub(super) fn listen(key: Arc<str>) -> Result<()> {
    let listener = UnixListener::bind(SOCKET)?;
    fs::set_permissions(SOCKET, Permissions::from_mode(0o666))?;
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
        let user = User {
            uid: 7,
            gid: 8,
            groups: vec![9],
        };
        let request = ToJob::AwaitPort(1);
        let signed = || Credential::sign("key", &[1; 16], &request, user.clone());

        assert_eq!(signed()?.verify("key", &[1; 16], &request)?, user);
        assert!(signed()?.verify("other key", &[1; 16], &request).is_err());
        assert!(signed()?.verify("key", &[2; 16], &request).is_err());
        assert!(
            signed()?
                .verify("key", &[1; 16], &ToJob::AwaitPort(2))
                .is_err()
        );
        let as_root = Credential {
            user: User {
                uid: 0,
                ..user.clone()
            },
            ..signed()?
        };
        assert!(as_root.verify("key", &[1; 16], &request).is_err());
        Ok(())
    }
}
