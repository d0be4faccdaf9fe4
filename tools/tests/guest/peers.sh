# SPDX-License-Identifier: GPL-2.0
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
# and the driver must show the same figure as the device.
moves() {
	local least=$1 near=$2 far=$3 before_near before_far
	shift 3
	before_near=$(counter 0 "$near") before_far=$(counter 1 "$far")
	"$@"
	(($(counter 0 "$near") - before_near >= least)) || die "guest0's $near did not move"
	(($(counter 1 "$far") - before_far >= least)) || die "guest1's $far did not move"
	expect "$near in sysfs" "$(cat /sys/class/infiniband/*/ports/1/hw_counters/"$near")" "$(counter 0 "$near")"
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
