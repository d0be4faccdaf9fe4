# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# Cases for the verbs of kernel clients, on both devices. Most are cases of the module in
# tools/tests/kernel.
#
# Each function case_NAME is a test, which run.sh runs on guest0 with the functions of lib.sh.
# `counter N NAME` reads a counter of guest N's emulated device.
#
# `kernel_client NAME` loads that module, which runs its case NAME, and fails unless the case
# passes. ferry-rsh runs a command in another guest.

# samples/kernel writes from guest0 to guest1.
case_sample_between_guests() {
	local written_before peer
	written_before=$(counter 1 rdma_write_recv_bytes)
	ferry-rsh guest1 env -C samples/kernel sh run.sh </dev/null &
	peer=$!
	env -C samples/kernel sh run.sh
	wait $peer
	(($(counter 1 rdma_write_recv_bytes) > written_before))
}

case_ud() { kernel_client ud; }
case_errors() { kernel_client errors; }
case_chain() { kernel_client chain; }
case_packed() { kernel_client packed; }
case_drain() { kernel_client drain; }
