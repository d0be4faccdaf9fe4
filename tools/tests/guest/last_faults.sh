# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
# The cases that end a boot of the debug kernel.

# shellcheck source=nvme.sh
. tools/tests/guest/nvme.sh

# An object must have been unreferenced in two scans to be reported.
case_no_memory_was_leaked() {
	sleep 5
	echo scan >/sys/kernel/debug/kmemleak
	echo scan >/sys/kernel/debug/kmemleak
	expect_silence cat /sys/kernel/debug/kmemleak
}

has_written() { (($(counter 0 rdma_read_bytes) > $1 + (1 << 20))); }

case_dead_device() {
	local fio
	expect "DMA faults in all cases so far" "$(counter 0 dma_faults)" 0
	touch "$DEVICE_GONE"
	if [ "$DEVICE" = roce ]; then
		export_disk 1
		connect_disk 192.0.2.1
		verify_disk 2M --loops 100000 &
		fio=$!
		eventually has_written "$(counter 0 rdma_read_bytes)"
	fi
	remove_under_load ferry ctl kill
	if [ "$DEVICE" = roce ]; then
		disconnect_disk
		! wait "$fio" || die "fio saw no error"
	fi
	rmmod "$DRIVER"
	# Only now, as in link_is_cut_under_nvme.
	[ "$DEVICE" != roce ] || withdraw_disk
}
