# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The fault cases that only the RoCE device has. See faults.sh for those of both devices.
#
# Each function case_NAME is a test, which run.sh runs on guest0 with the functions of lib.sh.
# `verbs NAME` runs a test or a helper program (a tool) of tools/tests/verbs. `ferry ctl` inspects
# the emulated device, or injects a fault into it. `quick_or_stress A B` gives B under
# `make stress`, and else A. 192.0.2.1 is this guest's own address.
#
# `under_fault FAULT COMMAND...` arms a fault, which the device must inject while the command runs.
# start_tool runs a tool in the background, and sets $TOOL_PID. bind, unbind and rebind act on the
# driver and its PCI device.

# shellcheck source=nvme.sh
. tools/tests/guest/nvme.sh

has_cm_listener() { rdma resource show cm_id | grep -q LISTEN; }

# make_connections COUNT: a server and a client make so many connections at once, and use them.
make_connections() {
	local count=$1 server
	ucmatose -c "$count" -C 2 &
	server=$!
	eventually has_cm_listener
	ucmatose -c "$count" -C 2 -s 192.0.2.1
	wait $server
}

# Each change of an address changes the GID table.
add_and_delete_addresses() {
	for _ in $(seq "$(quick_or_stress 10 100)"); do
		printf 'address add %s dev eth0\n' 198.51.100.1/24 2001:db8::1/64
		printf 'address del %s dev eth0\n' 198.51.100.1/24 2001:db8::1/64
	done | ip -batch -
}

# Connections are made while addresses and multicast groups come and go.
case_connection_storm_and_churn() {
	local addresses groups
	add_and_delete_addresses &
	addresses=$!
	verbs multicast_churn &
	groups=$!
	for _ in $(seq "$(quick_or_stress 1 10)"); do
		make_connections 6
	done
	wait $addresses
	wait $groups
}

case_refused_gids() {
	under_fault admin-fail,op=set-gid,count=2 add_and_delete_addresses
	verbs gids_follow_the_addresses
}

# The port's network interface goes away under a process that has WRs posted, and comes back.
case_netdev_is_deleted() {
	local virtio_device virtio_net=/sys/bus/virtio/drivers/virtio_net
	virtio_device=$(basename "$(readlink /sys/class/net/eth0/device)")
	for _ in $(seq "$(quick_or_stress 1 10)"); do
		start_tool leave_work_behind
		echo "$virtio_device" >$virtio_net/unbind
		expect_equal "the list of active ports" "$(rdma link | grep ACTIVE || true)" ""
		kill_and_wait "$TOOL_PID"

		echo "$virtio_device" >$virtio_net/bind
		# This configures the new interface as the guest's init does.
		echo 0 >/proc/sys/net/ipv6/conf/eth0/accept_dad
		ip address add 192.0.2.1/24 dev eth0
		ip link set eth0 mtu 9000 up
		rebind
		eventually verbs try_once
	done
	make_connections 1
}

nvme_is_reconnecting() { [ "$(cat /sys/class/nvme/nvme0/state)" = connecting ]; }

# The NVMe host and its target are both in this guest. No data is lost across a link that goes down,
# and the NVMe host can disconnect while the link is down.
case_link_is_cut_under_nvme() {
	local fio disconnect
	# export_disk takes USE_SRQ, so the target uses no SRQ.
	export_disk 0
	connect_disk 192.0.2.1
	for _ in $(seq "$(quick_or_stress 1 10)"); do
		# The link goes down at the 40th send WR. NVMe's keep-alives are too few to reach
		# that count, so this happens during fio's work.
		ferry ctl fault link-down,nth=40
		verify_disk 2M &
		fio=$!
		eventually nvme_is_reconnecting
		ferry ctl fault link-up
		wait $fio
	done

	ferry ctl fault link-down
	disconnect_disk &
	disconnect=$!
	if is_stress; then
		# Without a link, the NVMe host waits a minute or more for the target.
		wait $disconnect
		ferry ctl fault link-up
	else
		sleep 2
		ferry ctl fault link-up
		wait $disconnect
	fi

	# Removing a port of the NVMe target while it still listens can make lockdep object to
	# nvmet's own order of locks. The unbind stops the listener first. It also frees ib_core's
	# pool of CQs, which run.sh would take for a leak.
	unbind
	withdraw_disk
	bind
}

case_cq_resize() {
	verbs cq_resize_keeps_completions
	verbs cq_resize_under_traffic
}

case_event_count_wraps() { verbs more_events_than_16_bits_count; }

case_paging_races() {
	verbs paging_races
	verbs owner_ends_before_its_file
}

# map-pages, resolve-fault and unmap-pages are the admin (control queue) commands with which the
# driver keeps an on-demand MR's pages up to date.
case_failed_paging_commands() {
	local command
	start_tool steady_traffic
	# The driver's timeout for a command is 1500 ms here, so this answer is late.
	under_fault admin-delay,ms=2000,op=unmap-pages verbs survive_paging_once
	stop_tool "$TOOL_PID"
	for command in map-pages resolve-fault unmap-pages; do
		ferry ctl fault "admin-fail,op=$command"
		# The program may get an error, but must not be left waiting.
		verbs survive_paging_once
		rebind
	done
	verbs paging_on_each_transport
}

# A refused unmap-pages makes the driver reset the device at once, before it has reported the device
# as dead.
case_sudden_reset_under_load() {
	expect_restart_after remove_under_load verbs reset_takes_the_port_down
	verbs paging_on_each_transport
}

# Prints how many pages of files have been read again after they were reclaimed.
refault_count() { awk '/^workingset_refault_file/ { print $2 }' /proc/vmstat; }

# reclaim_for_ever DISK
reclaim_for_ever() {
	local disk=$1
	while :; do
		cat "$disk" >/dev/null
		echo 1 >/proc/sys/vm/compact_memory
	done
}

case_paging_races_under_memory_pressure() {
	local disk reclaimer refaults_before
	truncate -s 256M /dev/shm/zeros
	modprobe loop
	disk=$(losetup --find --show /dev/shm/zeros)
	# Huge pages of 2048 KiB take all memory but 160 MiB (80 such pages), in which the disk's
	# page cache does not fit.
	awk '/^MemAvailable/ { print int($2 / 2048) - 80 }' /proc/meminfo >/proc/sys/vm/nr_hugepages
	refaults_before=$(refault_count)
	# The kernel drops a disk's page cache at its last close, so this keeps the disk open.
	exec 3<"$disk"
	reclaim_for_ever "$disk" &
	reclaimer=$!

	verbs paging_races
	verbs read_reclaimed_file

	kill_and_wait $reclaimer
	echo 0 >/proc/sys/vm/nr_hugepages
	losetup --detach "$disk"
	rm /dev/shm/zeros
	(($(refault_count) > refaults_before)) || die "nothing was reclaimed"
}
