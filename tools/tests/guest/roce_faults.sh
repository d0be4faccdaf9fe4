# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash disable=SC2154 # lib.sh sets $started
# What the driver must survive on the RoCE device alone, on the debug kernel.

# shellcheck source=nvme.sh
. tools/tests/guest/nvme.sh

is_listening() { rdma resource show cm_id | grep -q LISTEN; }

# A server and a client that make so many connections at once, and use them.
connections() {
	local server
	ucmatose -c "$1" -C 2 &
	server=$!
	eventually is_listening
	ucmatose -c "$1" -C 2 -s 192.0.2.1
	wait $server
}

flap_addresses() {
	for _ in $(seq "$(rounds 10 100)"); do
		printf 'address %s dev eth0\n' {add,del}\ {198.51.100.1/24,2001:db8::1/64}
	done | ip -batch -
}

case_connection_storm_and_churn() {
	local flapper churner
	flap_addresses &
	flapper=$!
	verbs multicast_churn &
	churner=$!
	for _ in $(seq "$(rounds 1 10)"); do
		connections 6
	done
	wait $flapper
	wait $churner
}

case_refused_gids() {
	under_fault admin-fail,op=set-gid,count=2 flap_addresses
	verbs gids_follow_the_addresses
}

case_netdev_is_deleted() {
	local virtio driver=/sys/bus/virtio/drivers/virtio_net
	virtio=$(basename "$(readlink /sys/class/net/eth0/device)")
	for _ in $(seq "$(rounds 1 10)"); do
		start leave_work_behind
		echo "$virtio" >$driver/unbind
		expect "active ports" "$(rdma link | grep ACTIVE || true)" ""
		slay "$started"
		echo "$virtio" >$driver/bind
		echo 0 >/proc/sys/net/ipv6/conf/eth0/accept_dad
		ip address add 192.0.2.1/24 dev eth0
		ip link set eth0 mtu 9000 up
		rebind
		eventually verbs try_once
	done
	connections 1
}

controller_is() { [ "$(cat /sys/class/nvme/nvme0/state)" = "$1" ]; }

case_link_is_cut_under_nvme() {
	local fio host
	export_disk 0
	connect_disk 192.0.2.1
	for _ in $(seq "$(rounds 1 10)"); do
		# Keep-alives are too few to get this far, so it is cut in the middle of fio's work.
		ferry ctl fault link-down,nth=40
		verify_disk 2M &
		fio=$!
		eventually controller_is connecting
		ferry ctl fault link-up
		wait $fio
	done
	ferry ctl fault link-down
	disconnect_disk &
	host=$!
	# Left alone, the host waits a minute or more for the target.
	if [ -n "${STRESS-}" ]; then wait $host; else sleep 2; fi
	ferry ctl fault link-up
	[ -n "${STRESS-}" ] || wait $host
	# Closing a port that still listens can make lockdep object to nvmet's own order of locks. The
	# core's pool of CQs goes with the device too.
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

case_failed_paging_commands() {
	local op
	start steady_traffic
	under_fault admin-delay,ms=2500,op=unmap-pages verbs survive_paging_once
	finish "$started"
	for op in map-pages resolve-fault unmap-pages; do
		ferry ctl fault "admin-fail,op=$op"
		# The program may get an error, but must not be left waiting.
		verbs survive_paging_once
		rebind
	done
	verbs paging_on_each_transport
}

refaults() { awk '/^workingset_refault_file/ { print $2 }' /proc/vmstat; }

case_paging_races_under_memory_pressure() {
	local disk hog before
	truncate -s 256M /dev/shm/zeros
	modprobe loop
	disk=$(losetup --find --show /dev/shm/zeros)
	# Huge pages take most memory away, and the disk's cache does not fit in the rest.
	awk '/^MemAvailable/ { print int($2 / 2048) - 80 }' /proc/meminfo >/proc/sys/vm/nr_hugepages
	before=$(refaults)
	# The cache lasts only while the disk is open.
	exec 3<"$disk"
	while :; do
		cat "$disk" >/dev/null
		echo 1 >/proc/sys/vm/compact_memory
	done &
	hog=$!
	verbs paging_races
	verbs read_reclaimed_file
	slay $hog
	echo 0 >/proc/sys/vm/nr_hugepages
	losetup --detach "$disk"
	rm /dev/shm/zeros
	(($(refaults) > before)) || die "nothing was reclaimed"
}
