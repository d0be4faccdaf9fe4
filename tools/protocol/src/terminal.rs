// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The user's terminal, while it is a guest's.

use crate::wire::Terminal;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use std::io::stdin;

/// `None` unless standard input is a terminal.
pub fn describe() -> Option<Terminal> {
    let size = tcgetwinsize(stdin()).ok()?;
    let name = std::env::var_os("TERM").unwrap_or("dumb".into());
    Some(Terminal {
        name,
        rows: size.ws_row,
        columns: size.ws_col,
    })
}

/// Passes every key on, until it is dropped.
pub struct Raw(Option<Termios>);

impl Raw {
    pub fn enter() -> Self {
        let before = tcgetattr(stdin()).ok();
        if let Some(mut raw) = before.clone() {
            raw.make_raw();
            let _ = tcsetattr(stdin(), OptionalActions::Now, &raw);
        }
        Self(before)
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        if let Some(before) = &self.0 {
            let _ = tcsetattr(stdin(), OptionalActions::Now, before);
        }
    }
}
