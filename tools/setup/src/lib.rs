// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Builds and finds the files that `ferry run` needs: the guests' root file system, their kernel
//! and its modules, and `libferry`, the libibverbs provider of Ferry's RoCE device.
//!
//! The `ferry` program runs from one of two places:
//!
//! - A *checkout* of the source builds each of those parts when it is first asked for, and keeps it
//!   in the *cache*, which is `~/.cache/ferry` by default.
//! - A *bundle* is a directory that has the default parts ready, so a run from it needs no
//!   privilege, network or cache. It builds other parts as a checkout does.
//!
//! Those parts are compiled in the *toolchain*, a Debian root file system in the cache. The host's
//! compilers are used only for the modules of a `--kernel DIR` that other compilers than the
//! toolchain's have built. Commands enter the toolchain, or any other root file system, through a
//! *sandbox*, which runs them on the host with that directory as their `/`.

#[macro_use]
extern crate ferry_protocol;

pub mod analyzer;
mod archive;
pub mod boot;
pub mod bundle;
mod cache_entry;
pub mod cleaning;
pub mod doctor;
mod dpkg;
pub mod exec;
pub mod gdb;
mod guest_files;
mod host_tools;
mod kernel;
mod libibverbs;
mod lock_file;
mod manifest;
mod mirror;
mod modules;
pub mod prepare;
mod provider;
mod root_file;
mod root_image;
mod roots;
mod sandbox;
mod setup;
mod subprocess;
pub mod test_kernel;
mod toolchain;
pub mod user_module;
mod user_root;
pub mod versions;

pub use guest_files::{GuestFiles, GuestRoot, RootChoice};
pub use host_tools::HostTools;
pub use kernel::{Config, Kernel};
pub use roots::Suite;
pub use sandbox::enter_sandbox;
pub use setup::Setup;
