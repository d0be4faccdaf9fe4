#!/bin/sh
# SPDX-License-Identifier: GPL-2.0
# Runs ferry_client between two guests, and succeeds only if the data verified:
#
#	build/ferry run --guests 2 --share samples/kernel -- sh run.sh
set -eu

parameters=/sys/module/ferry_client/parameters
qpn=/tmp/ferry_client.qpn
peer=guest$((1 - FERRY_RANK))

modprobe ferry_client
trap 'rm -f $qpn; rmmod ferry_client' EXIT

# A module's parameters cannot be read while "run" is being written, so the peer reads a copy.
cat $parameters/qpn >$qpn
tries=0
until ferry-rsh "$peer" test -s $qpn; do
	tries=$((tries + 1))
	if [ "$tries" -ge 100 ]; then
		echo "$peer has not loaded ferry_client" >&2
		exit 1
	fi
	sleep 0.2
done
ferry-rsh "$peer" cat /sys/class/infiniband/efa_0/ports/1/gids/0 >$parameters/peer_gid
ferry-rsh "$peer" cat $qpn >$parameters/peer_qpn

status=0
echo 1 >$parameters/run || status=1
dmesg | grep 'ferry_client: ' | tail -n 2
exit $status
