// SPDX-License-Identifier: GPL-2.0
/*
 * Outside the tree, this takes the place of rust/helpers/helpers.c: it makes inline functions and
 * macros into functions that Rust can call. The bindings are generated from this file.
 */

#include "bindings.h"

#define __rust_helper

#include "helpers/bar_window.c"
#include "helpers/bus_master.c"
#include "helpers/periodic.c"
#include "helpers/rdma.c"
#include "helpers/shared_pages.c"
#include "helpers/system.c"
