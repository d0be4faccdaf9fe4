#!/bin/bash
# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
#
# The command of two runs of one guest each, which tools/tests/bridge.sh joins. guest0 runs programs
# between them, and guest1 prints one of its counters at the end.
#
# A run is one `ferry run`. $FERRY_RANK is the guest's number. ferry-rsh runs a command in another
# guest. `counter N NAME` reads a counter of guest N's emulated device.
set -eu -o pipefail
if [ "$FERRY_RANK" = 1 ]; then
	# guest0 makes this file when it ends.
	until [ -e /tmp/done ]; do
		sleep 0.5
	done
	exec ferry ctl counters --guest 1 rdma_read_bytes
fi
# shellcheck source=lib.sh
. tools/tests/guest/lib.sh
# shellcheck source=roce_peers.sh
. tools/tests/guest/roce_peers.sh

# The other run may still be booting.
until ferry-rsh guest1 true </dev/null 2>/dev/null; do
	sleep 0.5
done
trap 'ferry-rsh guest1 touch /tmp/done </dev/null || true' EXIT

# shellcheck disable=SC2016 # guest1 expands them
ferry-rsh guest1 'echo $(hostname) is $FERRY_RANK of $FERRY_GUESTS' </dev/null
ibv_devinfo | grep -o 'active_mtu.*' | tr -s '\t' ' '
# This runs the rping server on guest1, 192.0.2.2, and then its client here, with -c added.
cm_server_and_client -c -- rping -s -a 192.0.2.2 -V -C 10 -S 10000 >&2

# The MPI program moves far more than the 1 MiB that is required here.
received_before=$(counter 0 rx_frame_bytes)
mpirun -n 4 build/tests/collectives </dev/null
(($(counter 0 rx_frame_bytes) - received_before > 1 << 20)) || die "MPI did not use the device"
