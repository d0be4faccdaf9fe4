# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The fault cases that end a boot: they judge all cases before them, and case_dead_device kills the
# device.
#
# Each function case_NAME is a test, which run.sh runs on guest0 with the functions of lib.sh.
# `counter N NAME` reads a counter of guest N's emulated device. `ferry ctl kill` makes the emulated
# device vanish, as if its host process had died.
#
# `remove_under_load COMMAND...` has the command take the device away from a kernel client and from
# processes that use it.

# shellcheck source=nvme.sh
. tools/tests/guest/nvme.sh

# kmemleak reports an object only if it is five seconds old, and unreferenced in two scans.
case_no_memory_was_leaked() {
	sleep 5
	echo scan >/sys/kernel/debug/kmemleak
	echo scan >/sys/kernel/debug/kmemleak
	expect_no_output cat /sys/kernel/debug/kmemleak
}

# has_written_a_megabyte_since BYTES: the data that fio writes counts in rdma_read_bytes, since
# NVMe's target fetches it by RDMA reads.
has_written_a_megabyte_since() {
	local earlier_bytes=$1
	(($(counter 0 rdma_read_bytes) > earlier_bytes + (1 << 20)))
}

# On the RoCE device, NVMe is among the users that lose their device.
kill_device_under_nvme() {
	local fio
	# export_disk takes USE_SRQ, so the target uses an SRQ. 192.0.2.1 is this guest's own
	# address.
	export_disk 1
	connect_disk 192.0.2.1
	verify_disk 2M --loops 100000 &
	fio=$!
	eventually has_written_a_megabyte_since "$(counter 0 rdma_read_bytes)"

	remove_under_load ferry ctl kill
	# If the driver has unregistered the device while NVMe still had queues on it, NVMe has
	# deleted its controller by itself. Otherwise the controller keeps reconnecting, and holds
	# fio's I/O.
	nvme disconnect -n ferry
	eventually test ! -e $DISK
	if wait "$fio"; then
		die "fio saw no error"
	fi
	rmmod "$DRIVER"
	# The target goes only after the device, for the reason given in roce_faults.sh, in
	# case_link_is_cut_under_nvme.
	withdraw_disk
}

# The device is killed under load. Its users get errors, and the driver can be unloaded.
case_dead_device() {
	expect_equal "the number of DMA faults in all cases so far" "$(counter 0 dma_faults)" 0
	# This tells run.sh not to ask the device for its objects afterwards.
	touch "$DEVICE_GONE"
	if [ "$DEVICE" = roce ]; then
		kill_device_under_nvme
	else
		remove_under_load ferry ctl kill
		rmmod "$DRIVER"
	fi
}
