// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Makes what a run needs: the guests' root, their kernel and modules, and `libferry`.
//!
//! A checkout makes those parts when they are first asked for, and keeps them in the cache. A bundle
//! has the default ones ready, so that a run from it needs no privilege, network or cache.

#[macro_use]
extern crate ferry_protocol;

pub mod analyzer;
mod archive;
pub mod boot;
pub mod bundle;
pub mod cleaning;
pub mod doctor;
mod dpkg;
mod entry;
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
mod root_image;
mod roots;
mod sandbox;
mod setup;
mod step;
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
