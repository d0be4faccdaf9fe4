# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
# Kernel clients.

case_sample_between_guests() {
	local written
	written=$(counter 1 rdma_write_recv_bytes)
	ferry-rsh guest1 'cd samples/kernel && sh run.sh' </dev/null &
	(cd samples/kernel && sh run.sh)
	wait $!
	(($(counter 1 rdma_write_recv_bytes) > written))
}

case_ud() { kernel_client ud; }
case_errors() { kernel_client errors; }
case_chain() { kernel_client chain; }
case_packed() { kernel_client packed; }
case_drain() { kernel_client drain; }
