# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# Cases for the kernel verbs that only the RoCE device has. Each is a case of the module in
# tools/tests/kernel.
#
# Each function case_NAME is a test, which run.sh runs on guest0 with the functions of lib.sh.
#
# `kernel_client NAME` loads that module, which runs its case NAME, and fails unless the case
# passes.

case_fast_registration() { kernel_client registration; }
case_atomics() { kernel_client atomics; }
case_unsignalled() { kernel_client unsignalled; }
case_srq() { kernel_client srq; }
case_modify_port() { kernel_client port; }
case_masked_atomics() { kernel_client masked_atomics; }
case_query_ah() { kernel_client query_ah; }
case_user_mr() { kernel_client user_mr; }
