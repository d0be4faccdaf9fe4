// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The messages between the launcher, the guests and the server, and the streams and sockets that
//! carry those. It knows none of the three.

/// Prints a line of Ferry's own to standard error. The line is lost quietly if that is closed.
#[macro_export]
macro_rules! print_notice {
    ($($words:tt)*) => {
        drop($crate::stdio::Stream::Err.write(format!("ferry: {}\n", format_args!($($words)*)).as_bytes()))
    };
}

pub mod channel;
pub mod check;
pub mod client;
pub mod control;
mod modules;
pub mod run_dir;
pub mod stdio;
pub mod terminal;
pub mod wire;

pub use modules::module_files;
pub use stdio::Stream;
pub use wire::{PATH, SHELL};

/// The status when Ferry or a guest's kernel fails, as opposed to the user's command.
pub const FAILED: u8 = 125;
