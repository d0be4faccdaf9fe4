// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What a QP is waiting for.

use crate::check::QpAddress;

pub(crate) enum Wait {
    /// Its oldest request that has not ended. `cause` speaks of "the peer".
    Request {
        qp: u32,
        operation: &'static str,
        peer: QpAddress,
        retries: u64,
        cause: Option<String>,
    },
    /// It has so many receives posted.
    Message { qp: u32, receives: u32 },
}
