#!/bin/bash
# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck disable=SC2016 # guest1 expands them
#
# The command of two runs that a bridge joins, each of one guest. guest0 does the talking.
set -eu -o pipefail
if [ "$FERRY_RANK" = 1 ]; then
	until [ -e /tmp/done ]; do sleep 0.5; done
	exec ferry ctl counters --guest 1 rdma_read_bytes
fi
# shellcheck source=lib.sh
. tools/tests/guest/lib.sh
# shellcheck source=roce_peers.sh
. tools/tests/guest/roce_peers.sh

until ferry-rsh guest1 true </dev/null 2>/dev/null; do sleep 0.5; done
trap 'ferry-rsh guest1 touch /tmp/done </dev/null || true' EXIT
ferry-rsh guest1 'echo $(hostname) is $FERRY_RANK of $FERRY_GUESTS' </dev/null
ibv_devinfo | grep -o 'active_mtu.*' | tr -s '\t' ' '
by_cm -c -- rping -s -a 192.0.2.2 -V -C 10 -S 10000 >&2
received=$(counter 0 rx_frame_bytes)
mpirun -n 4 build/tests/collectives </dev/null
(($(counter 0 rx_frame_bytes) - received > 1 << 20)) || die "MPI did not use the device"
