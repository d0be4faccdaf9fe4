#!/bin/bash
# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
#
# bench.sh PART RUNS: prints lines of a figure's name and a value. guest0 does all the talking.
set -eu -o pipefail
[ "$FERRY_RANK" = 0 ] || exit 0
[ "$1" != nothing ] || exit 0
runs=$(seq "$2")
devices=(/sys/class/infiniband/*)
device=${devices[0]##*/}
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
write_rate() { perftest "print \"$1\", \$5 * 1e6" ib_write_bw -s 64 -N -n "$2"; }

# small COUNT: the latency, and the rate of so many writes.
small() {
	# shellcheck disable=SC2016
	perftest 'print "latency", $5; print "p99", $8' ib_send_lat -s 64 -n 1000
	write_rate rate "$1"
}

# bandwidth SUFFIX ARGUMENT...
bandwidth() {
	local verb
	for verb in write read; do
		perftest "print \"$verb$1\", \$4" "ib_${verb}_bw" -N -s 1048576 "${@:2}"
	done
}

part_small() { for _ in $runs; do small 10000; done; }

part_bandwidth() {
	for _ in $runs; do
		case $device in rxe*) bandwidth '' -n 50 ;; *) bandwidth '' -n 500 ;; esac
	done
}

part_transfer() {
	for _ in $runs; do
		small 500000
		bandwidth '' -n 10000
		# Each QP has its own MiB, and with one request at a time they take turns.
		bandwidth /far -q 128 -t 1 -n 200
	done
}

part_trapped() {
	for _ in $runs; do
		case $device in efa*) small 20000 ;; *) small 500000 ;; esac
		bandwidth '' -n 10000
	done
}

part_floor() {
	ferry-rsh guest1 "$PWD/build/bench/verbs floor 1" </dev/null &
	/tmp/verbs floor 0
	wait $!
}

# One NIC has each driver, so that they can take short turns and whatever the host does hits both.
part_control() {
	local nics=(/sys/bus/pci/drivers/efa/0*) drivers=(efa ferry) work place name
	modprobe ferry
	nics=("${nics[@]##*/}")
	for _ in $runs; do
		drivers=("${drivers[1]}" "${drivers[0]}")
		for place in 0 1; do
			echo "${nics[place]}" >"/sys/bus/pci/devices/${nics[place]}/driver/unbind"
			echo "${nics[place]}" >"/sys/bus/pci/drivers/${drivers[place]}/bind"
		done
		for work in {pd,cq,qp,ah,context,mr4k,mr2m,mr1g}{,,} bytes; do
			for place in 0 1; do
				name=$(ls "/sys/bus/pci/devices/${nics[place]}/infiniband")
				DEVICE=$name /tmp/verbs control "$work" | sed "s|^|${drivers[place]}/|"
			done
		done
	done
}

part_neighbours() { for _ in $runs; do /tmp/verbs neighbours; done; }

# Every guest holds QPs, which the device has to watch.
part_guests() {
	local rank
	for rank in $(seq "$((FERRY_GUESTS - 1))"); do
		read -r < <(ferry-rsh "guest$rank" "sleep inf | $PWD/build/bench/verbs hold 10" </dev/null)
	done
	for _ in $runs; do small 500000; done
	/tmp/verbs hold 10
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

# milliseconds NAME COMMAND...
milliseconds() {
	local start=${EPOCHREALTIME/./}
	"${@:2}"
	echo "$1 $(((${EPOCHREALTIME/./} - start) / 1000))"
}

# The same work in the shared checkout and in the guest's own memory.
part_share() {
	local -A places=([shared]=$PWD/build/bench/files [tmpfs]=/tmp/files)
	local place
	for place in "${places[@]}"; do
		mkdir -p "$place"
		cp tools/tests/verbs/*.[ch] "$place"
	done
	for _ in $runs; do
		for place in shared tmpfs; do
			cd "${places[$place]}"
			milliseconds $place/compile gcc -D_GNU_SOURCE -c harness.c endpoint.c connection.c states.c
			milliseconds $place/write dd if=/dev/zero of=large bs=128k count=2048 status=none
			milliseconds $place/read dd if=large of=/dev/null bs=128k status=none
			rm large
		done
	done
	rm -r "${places[@]}"
}

"part_$1"
