#!/bin/bash
# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# Prints "NAME MILLISECONDS" for programs with their usual counts. Only the client's time is taken.
set -eu
[ "$FERRY_RANK" = 0 ] || exit 0
# shellcheck source=lib.sh
. tools/tests/guest/lib.sh
# shellcheck source=roce_peers.sh
. tools/tests/guest/roce_peers.sh
exec 3>&1 >/dev/null

# timed NAME COMMAND...
timed() {
	local start=${EPOCHREALTIME/./}
	"${@:2}"
	echo "$1 $(((${EPOCHREALTIME/./} - start) / 1000))" >&3
}

# client PORT COMMAND...
client() {
	serve "ss -Hltn sport $1" "${@:2}" "</dev/ptmx"
	timed "$2" "${@:2}" guest1 </dev/ptmx
	wait "$server"
}

if [ "$DEVICE" = efa ]; then
	client 18515 ibv_ud_pingpong -g 0
	for test in send_lat send_bw write_bw read_lat read_bw; do
		client 18515 "ib_$test" -c SRD -x 0 -F
	done
	client 18515 ib_write_lat -c SRD -x 0 -F -I 0
	client 47592 fi_pingpong -p efa -f efa -e rdm -c -I 1000 -S 4096
	timed open_mpi mpi build/tests/collectives -x FI_EFA_ENABLE_SHM_TRANSFER=0
	exit
fi
for transport in rc uc ud srq; do
	client 18515 "ibv_${transport}_pingpong" -g $IPV4
done
for test in {send,write,read,atomic}_{lat,bw}; do
	client 18515 "ib_$test" -x $IPV4 -F
done
serve "$CM_LISTENS" rping -s -a 192.0.2.2 -V -C 1000
timed rping rping -c -a 192.0.2.2 -V -C 1000
wait "$server"
client 13337 ucx_perftest -x rc_verbs -d ferry_0:1 -t am_lat -w 10 -n 1000
timed open_mpi mpi build/tests/collectives
ferry-rsh guest1 ". tools/tests/guest/nvme.sh; export_disk 0 192.0.2.2"
connect_disk 192.0.2.2
timed nvme verify_disk 8M
disconnect_disk
ferry-rsh guest1 ". tools/tests/guest/nvme.sh; withdraw_disk"
