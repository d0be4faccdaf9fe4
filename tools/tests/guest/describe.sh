#!/bin/bash
# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
#
# Prints all by which a program or a monitoring tool could tell EFA's two drivers apart.
# tools/tests/src/comparison.rs compares the two outputs line by line.
#
# The drivers are ferry.ko and the kernel's C driver.
set -eu -o pipefail

# describe_file PATH TYPE MODE: prints its arguments, and the contents of a regular file, on one
# line.
describe_file() {
	local path=$1 type=$2 mode=$3 contents=
	# keep_alive_rcvd grows with time, so its value is left out.
	if [ "$type" = f ] && [[ $path != */keep_alive_rcvd ]]; then
		contents=$({ cat "$path" 2>&1 || true; } | tr '\n' ' ')
	fi
	echo "$path $type $mode $contents"
}

ibv_devinfo -v
# This prints the errnos of many calls, most of them invalid.
build/tests/verbs parity
rdma -d dev
rdma -d link
rdma statistic | tr ' ' '\n'

# sysfs is read after the calls above, so that the counters of their errors are compared too.
cd /sys/class
find -H infiniband/efa_0 infiniband_verbs/uverbs0 -printf '%p %y %m\n' | sort |
	while read -r path type mode; do
		describe_file "$path" "$type" "$mode"
	done
echo "driver $(basename "$(readlink infiniband/efa_0/device/driver)")"
