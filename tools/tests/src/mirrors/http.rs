// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! An HTTP server on the loopback interface, which stands in for Debian's mirrors.

use percent_encoding::percent_decode_str;
use std::{fs, path::PathBuf, thread};
use tiny_http::{Header, Response, ResponseBox, Server};

/// The user and password that the server knows, as a URL has them.
pub(super) const LOGIN: &str = "me:secret";
/// [`LOGIN`] as the value of an `Authorization` header.
const AUTHORIZATION: &str = "Basic bWU6c2VjcmV0";

pub(super) struct Request {
    /// The URL's path, decoded, and without the leading slash.
    pub(super) path: String,
    /// Whether the request has the user and the password of `LOGIN`.
    pub(super) has_login: bool,
}

pub(super) enum Reply {
    /// The file's contents, or status 404 if there is no such file.
    File(PathBuf),
    Redirect(String),
    Unauthorized,
    NotFound,
}

impl From<&tiny_http::Request> for Request {
    fn from(request: &tiny_http::Request) -> Self {
        let path = percent_decode_str(request.url().trim_start_matches('/'));
        let is_login =
            |header: &Header| header.field.equiv("Authorization") && header.value == AUTHORIZATION;
        Self {
            path: path.decode_utf8_lossy().into_owned(),
            has_login: request.headers().iter().any(is_login),
        }
    }
}

impl Reply {
    fn into_response(self) -> ResponseBox {
        match self {
            Self::File(path) => match fs::read(path) {
                // The threshold makes each reply have a `Content-Length`, and never come in chunks.
                Ok(contents) => Response::from_data(contents)
                    .with_chunked_threshold(usize::MAX)
                    .boxed(),
                Err(_) => Self::NotFound.into_response(),
            },
            Self::Redirect(url) => {
                let location = Header::from_bytes("Location", url).expect("a URL is not ASCII");
                Response::empty(302).with_header(location).boxed()
            }
            Self::Unauthorized => Response::empty(401).boxed(),
            Self::NotFound => Response::empty(404).boxed(),
        }
    }
}

/// Answers requests by `route` for as long as the tests run. Returns the server's `HOST:PORT`.
pub(super) fn serve(route: impl Fn(&Request) -> Reply + Send + 'static) -> String {
    let server = Server::http("127.0.0.1:0").expect("cannot listen");
    let address = server.server_addr().to_string();
    thread::spawn(move || {
        for request in server.incoming_requests() {
            let reply = route(&Request::from(&request));
            // A client may close its connection early.
            let _ = request.respond(reply.into_response());
        }
    });
    address
}
