#!/bin/sh
# SPDX-License-Identifier: GPL-2.0
# Runs the ferry_client module between two guests, and succeeds only if its data was right:
#
#	build/ferry run --guests 2 --share samples/kernel -- sh run.sh
#
# Both guests (QEMU machines) run this script, each with its number, 0 or 1, in FERRY_RANK. Each
# loads the module, tells the module the other guest's GID and QP number, and starts the exchange.
# ferry-rsh runs a command on the other guest. The guests already have the module, which the
# checkout's top-level Kbuild builds from ferry_client.c.
set -eu

parameters=/sys/module/ferry_client/parameters
qpn_file=/tmp/ferry_client.qpn
peer=guest$((1 - FERRY_RANK))

# Waits until the other guest has loaded the module and written its QP number, for about 20 s.
wait_for_peer() {
	tries=0
	until ferry-rsh "$peer" test -s $qpn_file; do
		tries=$((tries + 1))
		if [ "$tries" -ge 100 ]; then
			echo "$peer has not loaded ferry_client" >&2
			exit 1
		fi
		sleep 0.2
	done
}

modprobe ferry_client
trap 'rm -f $qpn_file; rmmod ferry_client' EXIT

# A module's parameters cannot be read while "run" is being written, so the peer reads a copy.
cat $parameters/qpn >$qpn_file
wait_for_peer
ferry-rsh "$peer" cat /sys/class/infiniband/efa_0/ports/1/gids/0 >$parameters/peer_gid
ferry-rsh "$peer" cat $qpn_file >$parameters/peer_qpn

# The write returns when the exchange is over, and fails if the exchange did.
if echo 1 >$parameters/run; then
	status=0
else
	status=1
fi
dmesg | grep 'ferry_client: ' | tail -n 2
exit $status
