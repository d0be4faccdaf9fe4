#!/bin/bash
# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# Prints all that a program or a monitoring tool can tell a driver by.
set -eu -o pipefail

ibv_devinfo -v
build/tests/verbs parity
rdma -d dev
rdma -d link
rdma statistic | tr ' ' '\n'
# The values are read after the calls above, so the error counters are compared too.
cd /sys/class
find -H infiniband/efa_0 infiniband_verbs/uverbs0 -printf '%p %y %m\n' | sort | while read -r path kind mode; do
	value=
	[ "$kind" != f ] || value=$({ cat "$path" 2>&1 || true; } | tr '\n' ' ')
	# This one counts seconds.
	[[ $path != */keep_alive_rcvd ]] || value=
	echo "$path $kind $mode $value"
done
echo "driver $(basename "$(readlink infiniband/efa_0/device/driver)")"
