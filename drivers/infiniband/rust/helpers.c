// SPDX-License-Identifier: GPL-2.0
/*
 * Wraps inline functions and macros in functions that Rust can call, as rust/helpers/helpers.c does
 * for the kernel crate. The crate's bindings are generated from this file, and Rust knows each
 * helper by its name without "rust_helper_".
 */

#include "bindings.h"

/* The kernel's own helpers carry this marker. It is empty here, so these are plain functions. */
#define __rust_helper

#include "helpers/bar_window.c"
#include "helpers/bus_master.c"
#include "helpers/periodic.c"
#include "helpers/rdma.c"
#include "helpers/shared_pages.c"
#include "helpers/system.c"
