# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
# Programs that run between two guests.

# serve READY COMMAND...: starts a server on guest1, and waits until READY prints something there.
# Its process is $server.
serve() {
	local ready=$1
	shift
	ferry-rsh guest1 "$@" </dev/null &
	server=$!
	ferry-rsh guest1 "timeout 60 sh -c 'until $ready | grep -q .; do sleep 0.1; done'" </dev/null
}

# pair PORT COMMAND...: runs a server on guest1 and its client here. Both must succeed.
pair() {
	serve "ss -Hltn sport $1" "${@:2}"
	"${@:2}" guest1
	wait "$server"
}

# moves LEAST NEAR FAR COMMAND...: the command must add so much to a counter of each guest's device,
# and the driver must show the same figure as the device. Beside rxe, $NIC_GUEST alone has one.
moves() {
	local least=$1 names=("$2" "$3") guests=${NIC_GUEST:-0 1} before=() guest
	shift 3
	for guest in $guests; do before[guest]=$(counter "$guest" "${names[guest]}"); done
	"$@"
	for guest in $guests; do
		(($(counter "$guest" "${names[guest]}") - before[guest] >= least)) ||
			die "guest$guest's ${names[guest]} did not move"
	done
	[ "$guests" = 1 ] || eventually sysfs_agrees "${names[0]}" || die "sysfs has another ${names[0]}"
}

sysfs_agrees() { [ "$(cat /sys/class/infiniband/*/ports/1/hw_counters/"$1")" = "$(counter 0 "$1")" ]; }

# on_both SCRIPT: runs it in each guest, where $HOST is the end of its address.
on_both() {
	HOST=1 sh -ec "$1"
	ferry-rsh guest1 "set -e; HOST=2; $1" </dev/null
}

# pingpong COUNT PROGRAM OPTION...: one of libibverbs' examples, which only print of wrong data.
pingpong() {
	moves "$1" send_wrs recv_wrs pair 18515 "${@:2}" -n "$1" | tee /tmp/out
	expect "reports of invalid data" "$(grep -c 'invalid data' /tmp/out || true)" 0
}

# both_run WORDS PROGRAM: a sample that finds its own peer. It must print the words here.
both_run() {
	ferry-rsh guest1 "$2" </dev/null &
	"$2" | grep "$1"
	wait $!
}

# mpi PROGRAM [OPTION...]: one of tools/tests/mpi with four ranks. It must say that all is well, and
# nothing else.
mpi() {
	local said
	said=$(mpirun -n 4 "${@:2}" "$1" 2>&1) || die "$said"
	expect "what it said" "$said" "${1##*/} verified"
}

one_sided() { moves $((2 << 20)) rx_bytes rx_bytes mpi "$@"; }
