#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# bench.sh PART RUNS: prints lines of a figure's name and a value. guest0 does all the talking.
set -eu -o pipefail
[ "$FERRY_RANK" = 0 ] || exit 0
runs=$(seq "$2")
device=$(ls /sys/class/infiniband)
cp build/bench/verbs /tmp

case $device in
efa*) flags=(-c SRD -x 0) ;;
siw*) flags=(-R) ;;
*) flags=(-x 1) ;;
esac

# perftest FIELDS PROGRAM ARGUMENT...: prints fields of the line of results.
perftest() {
	local fields=$1
	shift
	set -- "$@" "${flags[@]}" -F
	ferry-rsh guest1 "$@" </dev/null >/dev/null 2>&1 &
	# With rdma_cm there may be no socket to look for, so the client tries until it is heard.
	for _ in $(seq 50); do
		sleep 0.3
		"$@" guest1 >/tmp/out 2>&1 && break
	done
	wait $!
	awk "\$1 ~ /^[0-9]+\$/ { $fields; found = 1 } END { exit !found }" /tmp/out
}

# write_rate NAME COUNT
write_rate() { perftest "print \"$1\", \$5 * 1e6" ib_write_bw -s 64 -n "$2"; }

# bandwidth COUNT
bandwidth() {
	local verb
	for verb in write read; do perftest "print \"$verb\", \$4" "ib_${verb}_bw" -s 1048576 -n "$1"; done
}

part_bandwidth() {
	for _ in $runs; do
		case $device in rxe*) bandwidth 100 ;; *) bandwidth 500 ;; esac
	done
}

part_transfer() {
	for _ in $runs; do
		# shellcheck disable=SC2016
		perftest 'print "latency", $5; print "p99", $8' ib_send_lat -s 64 -n 1000
		case $device in
		rxe* | siw*) write_rate rate 10000 ;;
		*)
			write_rate rate 100000
			bandwidth 2000
			;;
		esac
	done
}

# take_turns WORK: with short turns, whatever the host does hits both drivers.
take_turns() {
	local driver
	for driver in efa ferry; do
		echo "$address" >"/sys/bus/pci/devices/$address/driver/unbind"
		echo "$address" >"/sys/bus/pci/drivers/$driver/bind"
		/tmp/verbs control "$1" | sed "s|^|$driver/|"
	done
}

part_control() {
	address=$(basename "$(readlink "/sys/class/infiniband/$device/device")")
	modprobe ferry
	for _ in $runs; do
		# These are quick, and vary most.
		for work in {pd,cq,qp,ah,context,mr4k,mr2m}{,,} mr1g bytes; do
			take_turns "$work"
		done
	done
}

part_scale() { for _ in $runs; do /tmp/verbs scale; done; }
part_provider() { for _ in $runs; do /tmp/verbs provider; done; }
part_idle() { /tmp/verbs hold 100; }

part_crowd() {
	for _ in $runs; do write_rate none 200000; done
	coproc /tmp/verbs hold 2000
	read -r -u "${COPROC[0]}"
	for _ in $runs; do write_rate many 200000; done
}

part_nvme() {
	ferry-rsh guest1 ". tools/tests/guest/nvme.sh; export_disk 0" </dev/null >&2
	modprobe nvme_rdma
	nvme connect -t rdma -a 192.0.2.2 -s 4420 -n ferry --hostnqn nqn.2014-08.org.example:guest >&2
	until [ -b /dev/nvme0n1 ]; do sleep 0.1; done
	for _ in $runs; do
		fio --name=reads --filename=/dev/nvme0n1 --direct=1 --rw=randread --bs=4k --iodepth=32 \
			--ioengine=libaio --time_based --runtime=2 --minimal | awk -F';' '{ print "reads", $8 }'
	done
	nvme disconnect -n ferry >&2
}

"part_$1"
