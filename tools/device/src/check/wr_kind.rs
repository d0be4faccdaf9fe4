// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The kinds of send WR that the checker (`ferry run --check`) tracks. The emulated EFA and the
//! RoCE device have different opcodes for them.

/// What a send WR does.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum WrKind {
    Send,
    Write,
    Read,
    Atomic,
}

impl WrKind {
    /// Returns whether the WR reads its local buffers. A WR of the other kinds writes to them.
    pub(super) fn sends_data(self) -> bool {
        matches!(self, Self::Send | Self::Write)
    }
}
