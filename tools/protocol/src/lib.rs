// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What the processes of a run share: their messages, and the streams and sockets that carry them.
//!
//! A *run* is one `ferry run` or `ferry up`, with its QEMU guests. Three kinds of process take
//! part, all of which run the one `ferry` binary:
//!
//! - the *launcher*, the `ferry` command on the host, which starts and supervises the others;
//! - the *device server*, `ferry device`, which emulates the RDMA NICs of all guests;
//! - each guest's *agent*, which sets the guest up and runs commands in it.
//!
//! | Module      | Messages between                                               |
//! |-------------|----------------------------------------------------------------|
//! | [`wire`]    | the launcher and an agent                                      |
//! | [`control`] | the launcher, `ferry ctl` or `ferry on`, and the device server |
//! | [`check`]   | the device server and an agent, when `--check` is used         |
//!
//! This crate depends on none of the crates that implement those processes: `ferry`, `ferry-server`
//! and `ferry-guest`.

/// Prints a line that begins with `ferry: ` to standard error. Unlike `eprintln!`, this macro does
/// not panic if standard error is closed.
#[macro_export]
macro_rules! print_notice {
    ($($argument:tt)*) => {{
        let line = format!("ferry: {}\n", format_args!($($argument)*));
        let _ = $crate::stdio::Stream::Err.write(line.as_bytes());
    }};
}

pub mod channel;
pub mod check;
pub mod client;
pub mod control;
pub mod credits;
mod modules;
pub mod run_dir;
pub mod stdio;
pub mod terminal;
pub mod wire;

pub use modules::module_files;
pub use stdio::Stream;
pub use wire::{PATH, SHELL};

/// The exit status when Ferry or a guest's kernel fails, as opposed to the user's command.
pub const FAILED: u8 = 125;

/// Returns the exit status by which a shell reports that `signal` has killed a command.
pub fn signal_status(signal: i32) -> u8 {
    (128 + signal) as u8
}
