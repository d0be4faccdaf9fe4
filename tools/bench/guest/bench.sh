#!/bin/bash
# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
#
# Usage: bench.sh PART RUNS
#
# The guests' side of `make bench`. It calls the function part_PART, which usually takes RUNS
# samples of each of its figures and prints each as a line "FIGURE VALUE". A "figure" is a quantity
# that is measured, such as a latency. Only guest0, whose FERRY_RANK is 0, runs the part. It starts
# what it needs on the other guests through ferry-rsh, a remote shell.
set -eu -o pipefail
part=$1
run_count=$2

# The part "nothing" only lets the guests boot.
# `ferry run` sets FERRY_RANK to the guest's number, and FERRY_GUESTS to the number of guests.
if [ "$FERRY_RANK" != 0 ] || [ "$part" = nothing ]; then
	exit 0
fi

# The program of tools/bench/guest/*.c. The current directory is the host's checkout, which the
# guests mount. guest0 runs a local copy, so that the speed of that mount does not affect the
# figures. `verbs hold COUNT` creates COUNT idle QPs, prints "ready", and keeps them until its input
# ends.
shared_verbs=$PWD/build/bench/verbs
verbs=/tmp/verbs
cp "$shared_verbs" $verbs

devices=(/sys/class/infiniband/*)
device=${devices[0]##*/}
case $device in
efa*) device_options=(--connection SRD --gid-index 0) ;;
siw*) device_options=(--rdma_cm) ;;
# On RoCE, GID 1 is that of the interface's IPv4 address.
*) device_options=(--gid-index 1) ;;
esac

# repeat COMMAND...: runs COMMAND once for each sample.
repeat() {
	for _ in $(seq "$run_count"); do
		"$@"
	done
}

# perftest PROGRAM OPTION...: runs a program of perftest, with its server on guest1. The line of
# results is left in the array `results`, whose first column is the size of a message.
perftest() {
	local command=("$@" "${device_options[@]}" --CPU-freq)
	ferry-rsh guest1 "${command[@]}" </dev/null >/dev/null 2>&1 &
	local server=$!
	# With the RDMA CM there is no socket to wait for, so the client tries until the server
	# listens, at most 50 times.
	for _ in $(seq 50); do
		sleep 0.3
		if "${command[@]}" guest1 >/tmp/perftest.out 2>&1; then
			break
		fi
	done
	wait $server

	local line
	line=$(grep -E '^\s*[0-9]+\s' /tmp/perftest.out)
	read -r -a results <<<"$line"
}

# Prints the median and the 99th percentile of the latency of 64-byte sends, in microseconds.
send_latency() {
	perftest ib_send_lat --size 64 --iters 1000
	# These are perftest's columns t_typical and 99% percentile.
	echo "latency ${results[4]}"
	echo "p99 ${results[7]}"
}

# write_rate FIGURE COUNT: prints the rate per second of COUNT RDMA writes of 64 bytes.
write_rate() {
	local figure=$1
	local count=$2
	perftest ib_write_bw --size 64 --noPeak --iters "$count"
	# This is perftest's column MsgRate, whose unit is a million messages per second.
	echo "$figure ${results[4]}e6"
}

# small_messages COUNT: prints the latency of sends, and the rate of COUNT writes.
small_messages() {
	local count=$1
	send_latency
	write_rate rate "$count"
}

# bandwidth SUFFIX OPTION...: prints the MiB/s of 1 MiB RDMA writes and reads, as the figures
# writeSUFFIX and readSUFFIX.
bandwidth() {
	local suffix=$1
	local operation
	shift
	for operation in write read; do
		perftest "ib_${operation}_bw" --noPeak --size $((1 << 20)) "$@"
		# This is perftest's column BW average.
		echo "$operation$suffix ${results[3]}"
	done
}

# The slower a device is, the fewer iterations each of the following parts gives it.

# This part is for rxe and siw. part_bandwidth is for rxe, and for Ferry's RoCE device when it sends
# real packets (`ferry run --link packets`).
part_small_messages() {
	repeat small_messages 10000
}

part_bandwidth() {
	case $device in
	rxe*) repeat bandwidth '' --iters 50 ;;
	*) repeat bandwidth '' --iters 500 ;;
	esac
}

# For Ferry's own devices. The figures whose names end in /far are for data that is not in the CPU's
# cache.
part_transfers() {
	for _ in $(seq "$run_count"); do
		small_messages 500000
		bandwidth '' --iters 10000
		# Each QP has its own buffer. With one WR at a time the QPs take turns, so the data
		# is never in the CPU's cache.
		bandwidth /far --qp 128 --tx-depth 1 --iters 200
	done
}

# For `ferry run --doorbell trap`, with which QEMU traps each doorbell write and forwards it to the
# emulated device. By default the device polls the queues instead.
part_trapped_doorbells() {
	for _ in $(seq "$run_count"); do
		# On EFA every post traps, so EFA gets fewer writes. On RoCE only a post to an empty
		# queue traps.
		case $device in
		efa*) small_messages 20000 ;;
		*) small_messages 500000 ;;
		esac
		bandwidth '' --iters 10000
	done
}

# Measures the lowest possible latency between two guests, through shared memory. The argument of
# `verbs floor` is the guest's number, as in FERRY_RANK.
part_floor() {
	ferry-rsh guest1 "$shared_verbs floor 1" </dev/null &
	local peer=$!
	$verbs floor 0
	wait $peer
}

# rebind NIC DRIVER: binds the PCI device with the address NIC to DRIVER.
rebind() {
	local nic=$1
	local driver=$2
	echo "$nic" >"/sys/bus/pci/devices/$nic/driver/unbind"
	echo "$nic" >"/sys/bus/pci/drivers/$driver/bind"
}

# Compares ferry.ko with efa, the kernel's C driver. Each driver has one of the guest's two NICs,
# and they are measured alternately, so that any load on the host slows both alike. In each of the
# RUNS rounds they swap NICs.
part_control() {
	local nic_paths=(/sys/bus/pci/drivers/efa/0*)
	local nics=("${nic_paths[@]##*/}")
	local drivers=(efa ferry)
	local workloads=()
	local workload index ib_device

	# The times vary much, so each round takes three samples of each workload of control.c. The
	# workload "bytes" measures memory, and needs only one.
	for workload in pd cq qp ah context mr4k mr2m mr1g; do
		workloads+=("$workload" "$workload" "$workload")
	done
	workloads+=(bytes)

	modprobe ferry
	for _ in $(seq "$run_count"); do
		drivers=("${drivers[1]}" "${drivers[0]}")
		for index in 0 1; do
			rebind "${nics[index]}" "${drivers[index]}"
		done
		for workload in "${workloads[@]}"; do
			for index in 0 1; do
				ib_device=$(ls "/sys/bus/pci/devices/${nics[index]}/infiniband")
				DEVICE=$ib_device $verbs control "$workload" | sed "s|^|${drivers[index]}/|"
			done
		done
	done
}

# Measures the latency between two NICs while two others are busy. See neighbours.c.
part_neighbours() {
	repeat $verbs neighbours
}

# Measures transfers between guest0 and guest1, while every guest but guest0 holds idle QPs, which
# the device has to poll.
part_many_guests() {
	local rank
	for rank in $(seq $((FERRY_GUESTS - 1))); do
		# This waits for the line "ready". sleep keeps the program's input open, and so its
		# QPs.
		read -r < <(ferry-rsh "guest$rank" "sleep inf | $shared_verbs hold 10" </dev/null)
	done
	repeat small_messages 500000
	# Once `verbs hold` has printed "ready", tools/bench/src/idle.rs measures the CPU time and
	# memory of the idle run on the host.
	$verbs hold 10
}

# Measures how costs grow with the number of QPs and MRs. See control.c.
part_scale() {
	repeat $verbs scale
}

# Measures on-demand paging against a pinned MR. See odp.c.
part_odp() {
	repeat $verbs odp
}

# Holds 100 idle QPs, while tools/bench/src/idle.rs measures the CPU time and memory of the host's
# process that emulates the device.
part_idle() {
	$verbs hold 100
}

# Prints the rate of writes as the figure "none", and then beside 2000 idle QPs as "many".
part_beside_idle_qps() {
	repeat write_rate none 200000
	coproc $verbs hold 2000
	# This waits for the line "ready".
	read -r -u "${COPROC[0]}"
	repeat write_rate many 200000
}

# Prints the rate of random 4 KiB reads from the NVMe disk.
nvme_read_rate() {
	# In fio's terse output, the eighth field is the IOPS of reads.
	fio --name=reads --filename=/dev/nvme0n1 --direct=1 --rw=randread --bs=4k --iodepth=32 \
		--ioengine=libaio --time_based --runtime=2 --minimal | awk -F';' '{ print "reads", $8 }'
}

part_nvme() {
	# Ferry gives guest1 this address on the guests' Ethernet.
	local guest1_address=192.0.2.2
	# guest1 becomes the NVMe-oF target. The 0 tells export_disk to use no SRQ. The target has
	# the NQN "ferry", and listens on NVMe-oF's standard port, 4420.
	ferry-rsh guest1 ". tools/tests/guest/nvme.sh; export_disk 0" </dev/null >&2
	modprobe nvme_rdma
	nvme connect --transport rdma --traddr $guest1_address --trsvcid 4420 --nqn ferry \
		--hostnqn nqn.2014-08.org.example:guest >&2
	until [ -b /dev/nvme0n1 ]; do
		sleep 0.1
	done
	repeat nvme_read_rate
	nvme disconnect --nqn ferry >&2
}

# time_in_ms FIGURE COMMAND...: prints the milliseconds that COMMAND takes.
time_in_ms() {
	local figure=$1
	shift
	# Without its decimal point, EPOCHREALTIME is in microseconds.
	local start=${EPOCHREALTIME/./}
	"$@"
	local end=${EPOCHREALTIME/./}
	echo "$figure $(((end - start) / 1000))"
}

# Does the same work in the checkout, which is shared with the host, and in the guest's own memory.
part_share() {
	local -A dirs=([shared]=$PWD/build/bench/files [tmpfs]=/tmp/files)
	local dir kind
	for dir in "${dirs[@]}"; do
		mkdir -p "$dir"
		cp tools/bench/guest/*.[ch] "$dir"
	done
	for _ in $(seq "$run_count"); do
		for kind in shared tmpfs; do
			cd "${dirs[$kind]}"
			time_in_ms $kind/compile gcc -D_GNU_SOURCE -c common.c control.c neighbours.c odp.c
			# The file has 256 MiB.
			time_in_ms $kind/write dd if=/dev/zero of=large bs=128k count=2048 status=none
			time_in_ms $kind/read dd if=large of=/dev/null bs=128k status=none
			rm large
		done
	done
	rm -r "${dirs[@]}"
}

"part_$part"
