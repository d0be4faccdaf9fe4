#!/bin/bash
# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
#
# Prints "NAME MILLISECONDS" for programs between two guests, each with its usual number of
# iterations. Only the client's time is taken. tools/tests/src/check.rs compares the times with and
# without --check.
#
# `ferry run --check` looks for mistakes in the use of verbs, which costs time. guest0 is the
# client, and guest1, 192.0.2.2, the server.
set -eu
if [ "$FERRY_RANK" != 0 ]; then
	exit 0
fi
# shellcheck source=lib.sh
. tools/tests/guest/lib.sh
# shellcheck source=roce_peers.sh
. tools/tests/guest/roce_peers.sh

# The times go to descriptor 3, and the programs' own output nowhere.
exec 3>&1 >/dev/null

# timed NAME COMMAND...
timed() {
	local name=$1 start_us=${EPOCHREALTIME/./} end_us
	shift
	"$@"
	end_us=${EPOCHREALTIME/./}
	echo "$name $(((end_us - start_us) / 1000))" >&3
}

# time_client PORT PROGRAM OPTION...: the input is a terminal, without which ucx_perftest starts
# MPI.
time_client() {
	local port=$1 program=$2
	shift
	start_server "$(listening_on "$port")" "$@" "</dev/ptmx"
	timed "$program" "$@" guest1 </dev/ptmx
	wait "$SERVER_PID"
}

time_efa() {
	local program
	time_client "$PERFTEST_PORT" ibv_ud_pingpong -g 0
	for program in ib_send_lat ib_send_bw ib_write_bw ib_read_lat ib_read_bw; do
		time_client "$PERFTEST_PORT" $program -c SRD -x 0 -F
	done
	time_client "$PERFTEST_PORT" ib_write_lat -c SRD -x 0 -F -I 0
	time_client "$FI_PINGPONG_PORT" fi_pingpong -p efa -f efa -e rdm -c -I 1000 -S 4096
	timed open_mpi run_mpi build/tests/collectives -x FI_EFA_ENABLE_SHM_TRANSFER=0
}

time_roce() {
	local program
	for program in ibv_{rc,uc,ud,srq}_pingpong; do
		time_client "$PERFTEST_PORT" "$program" -g $GID_IPV4
	done
	for program in ib_{send,write,read,atomic}_{lat,bw}; do
		time_client "$PERFTEST_PORT" "$program" -x $GID_IPV4 -F
	done

	start_server "$CM_LISTENER" rping -s -a 192.0.2.2 -V -C 1000
	timed rping rping -c -a 192.0.2.2 -V -C 1000
	wait "$SERVER_PID"

	time_client "$UCX_PORT" ucx_perftest -x rc_verbs -d ferry_0:1 -t am_lat -w 10 -n 1000
	timed open_mpi run_mpi build/tests/collectives

	# export_disk takes USE_SRQ and ADDRESS.
	ferry-rsh guest1 ". tools/tests/guest/nvme.sh; export_disk 0 192.0.2.2"
	connect_disk 192.0.2.2
	timed nvme verify_disk 8M
	disconnect_disk
	ferry-rsh guest1 ". tools/tests/guest/nvme.sh; withdraw_disk"
}

# lib.sh sets $DEVICE to efa or roce.
"time_$DEVICE"
