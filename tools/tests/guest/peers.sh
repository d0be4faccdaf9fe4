# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# Functions that run a program between two guests. guest1 has the server, and guest0 the client.
#
# ferry-rsh runs a command in another guest. Its input is /dev/null, so that it does not consume the
# caller's input. `counter N NAME`, of lib.sh, reads a counter of guest N's emulated device.

# The TCP ports on which the programs exchange their QPs' addresses. libibverbs' examples use the
# same port as perftest.
# shellcheck disable=SC2034
PERFTEST_PORT=18515 FI_PINGPONG_PORT=47592 UCX_PORT=13337

# listening_on PORT: prints a command for start_server that finds a TCP listener.
listening_on() {
	local port=$1
	echo "ss -Hltn sport $port"
}

# start_server PROBE COMMAND...: starts a server on guest1, and waits until the shell command PROBE
# prints something there. $SERVER_PID is the ferry-rsh that runs the server.
start_server() {
	local probe=$1
	shift
	ferry-rsh guest1 "$@" </dev/null &
	SERVER_PID=$!
	ferry-rsh guest1 "timeout 60 sh -c 'until $probe | grep -q .; do sleep 0.1; done'" </dev/null
}

# start_endless_server PROBE COMMAND-LINE: like start_server, for one that needs
# kill_endless_server.
start_endless_server() {
	local probe=$1 command_line=$2
	start_server "$probe" "echo \$\$ >/tmp/server; exec $command_line"
}

kill_endless_server() {
	# shellcheck disable=SC2016 # guest1 expands it
	ferry-rsh guest1 'kill $(cat /tmp/server)' </dev/null
}

# server_and_client PORT COMMAND...: runs the command as the server, and then here with the server's
# name as its last argument. Both must succeed.
server_and_client() {
	local port=$1
	shift
	start_server "$(listening_on "$port")" "$@"
	"$@" guest1
	wait "$SERVER_PID"
}

# sysfs_matches_device COUNTER: whether guest0's driver shows the value that its device has.
sysfs_matches_device() {
	local name=$1
	[ "$(cat /sys/class/infiniband/*/ports/1/hw_counters/"$name")" = "$(counter 0 "$name")" ]
}

# expect_counters_grow MINIMUM COUNTER0 COUNTER1 COMMAND...: the command must add at least MINIMUM
# to COUNTER0 of guest0's device and to COUNTER1 of guest1's, which shows that it has used the
# devices. guest0's driver must then show the same value as its device.
#
# If one guest has Soft-RoCE, $NIC_GUEST is the number of the other, which alone has an emulated
# device. Only that guest's counter is then checked.
expect_counters_grow() {
	local minimum=$1 names=("$2" "$3") guests=${NIC_GUEST:-0 1} before=() guest
	shift 3
	for guest in $guests; do
		before[guest]=$(counter "$guest" "${names[guest]}")
	done
	"$@"
	for guest in $guests; do
		(($(counter "$guest" "${names[guest]}") - before[guest] >= minimum)) ||
			die "guest$guest's ${names[guest]} has grown by less than $minimum"
	done
	if [ "$guests" != 1 ]; then
		eventually sysfs_matches_device "${names[0]}" || die "sysfs has another ${names[0]}"
	fi
}

# expect_sends COUNT COMMAND...: the command must send so many messages from guest0 to guest1.
expect_sends() {
	local count=$1
	shift
	expect_counters_grow "$count" send_wrs recv_wrs "$@"
}

# expect_bytes_both_ways BYTES COMMAND...: each guest's device must receive so much.
expect_bytes_both_ways() {
	local bytes=$1
	shift
	expect_counters_grow "$bytes" rx_bytes rx_bytes "$@"
}

# on_both_guests SCRIPT: runs shell code in each guest. In that code, $HOST is the last part of the
# guest's IP address, 1 or 2.
on_both_guests() {
	local script=$1
	HOST=1 sh -ec "$script"
	ferry-rsh guest1 "set -e; HOST=2; $script" </dev/null
}

# pingpong COUNT PROGRAM OPTION...: runs one of libibverbs' examples. They print a line about wrong
# data and still succeed, so the client's output is searched for that line.
pingpong() {
	local count=$1
	shift
	expect_sends "$count" server_and_client $PERFTEST_PORT "$@" -n "$count" | tee /tmp/out
	expect_equal "reports of invalid data" "$(grep -c 'invalid data' /tmp/out || true)" 0
}

# run_sample TEXT PROGRAM: runs a sample, which finds its own peer. On guest0 it must print TEXT.
run_sample() {
	local text=$1 program=$2 peer
	ferry-rsh guest1 "$program" </dev/null &
	peer=$!
	"$program" | grep "$text"
	wait $peer
}

# run_mpi PROGRAM [OPTION...]: runs a program of tools/tests/mpi with four ranks. It must print that
# all is verified, and nothing else.
run_mpi() {
	local program=$1 output
	shift
	output=$(mpirun -n 4 "$@" "$program" 2>&1) || die "$output"
	expect_equal "the output" "$output" "${program##*/} verified"
}
