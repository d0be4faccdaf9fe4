// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What a QP is waiting for, as a device reports it so that `ferry run` can explain a program that
//! hangs.

use crate::check::QpAddress;

pub(crate) enum QpWait {
    Send(PendingSend),
    /// The QP has no send WR outstanding, and has `count` receive WRs posted.
    Receives {
        qp_num: u32,
        count: u32,
    },
}

/// A QP's oldest send WR that has not completed.
pub(crate) struct PendingSend {
    pub(crate) qp_num: u32,
    /// The kind of WR, with its article: "a send", "a read".
    pub(crate) operation: &'static str,
    pub(crate) peer: QpAddress,
    pub(crate) retries: u64,
    /// Why the WR is being retried. The words "the peer" and "the peer's QP" in this text are
    /// replaced with the peer's name.
    pub(crate) cause: Option<String>,
}
