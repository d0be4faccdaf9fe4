// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The user's terminal, while an interactive shell in a guest is using it.

use crate::wire::Terminal;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use std::io::stdin;

/// Returns the type and size of the terminal on standard input, or `None` if standard input is not
/// a terminal.
pub fn current() -> Option<Terminal> {
    let size = tcgetwinsize(stdin()).ok()?;
    let name = std::env::var_os("TERM").unwrap_or("dumb".into());
    Some(Terminal {
        name,
        rows: size.ws_row,
        columns: size.ws_col,
    })
}

/// Keeps the terminal in raw mode until dropped, so that every key, Ctrl-C too, reaches the guest.
pub struct RawMode {
    /// The settings to restore. `None` if standard input is no terminal.
    saved: Option<Termios>,
}

impl RawMode {
    pub fn enter() -> Self {
        let saved = tcgetattr(stdin()).ok();
        if let Some(mut settings) = saved.clone() {
            settings.make_raw();
            let _ = tcsetattr(stdin(), OptionalActions::Now, &settings);
        }
        Self { saved }
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        if let Some(saved) = &self.saved {
            let _ = tcsetattr(stdin(), OptionalActions::Now, saved);
        }
    }
}
