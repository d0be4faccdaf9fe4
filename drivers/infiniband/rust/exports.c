// SPDX-License-Identifier: GPL-2.0
/*
 * Exports the rdma crate to the drivers in the kernel's tree.
 *
 * Most of the crate is generic, and so is compiled into each driver. From there it may call any
 * function of the crate and any C helper. So Kbuild.module writes an EXPORT_SYMBOL_GPL() for
 * each of their global symbols to exports_generated.h.
 */

#include <linux/export.h>
#include <linux/module.h>

#include "exports_generated.h"

MODULE_DESCRIPTION("Rust abstractions for RDMA drivers");
MODULE_LICENSE("GPL");
