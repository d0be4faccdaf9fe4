# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The shell functions (steps) for the tests in tools/tests/src/cluster.rs. prelude.sh runs before
# each step. $SCRATCH is the test's temporary directory.
#
# A cluster is the guests that `ferry up` leaves running, and `on N` runs a command in guest N.
# Status 125 means that Ferry has refused or failed, and 255 that the guest went down.
#
# `expect_status STATUS COMMAND...` fails unless the command exits with STATUS.
# shellcheck disable=SC2016 # the guests expand what is in single quotes

# Each step has a cluster of its own.
CLUSTER=test$$
up() { "$FERRY" up --name $CLUSTER "$@"; }
on() { timeout 300 "$FERRY" on --name $CLUSTER "$@"; }
down() { "$FERRY" down --name $CLUSTER; }

enter_scratch() {
	trap down EXIT
	# `ferry on` sends its input to the guest, and would use up that of the test runner.
	exec </dev/null
	cd "$SCRATCH" || exit
}

nanoseconds() { date +%s%N; }

# Prints the nanoseconds of the quickest of 20 commands, since other tests may keep the host busy at
# times.
best_command_time() {
	local start
	for _ in $(seq 20); do
		start=$(nanoseconds)
		on 0 -- true
		echo $(($(nanoseconds) - start))
	done >command-times
	sort -n command-times | head -n 1
}

# expect_rebuilt_program NAME STATUS: the guests see a program as soon as the host has replaced it.
expect_rebuilt_program() {
	local name=$1 status=$2
	# The program is a copy of the guests' /bin/true or /bin/false.
	"$FERRY" exec -- sh -c "cat /bin/$name >program; chmod +x program"
	expect_status "$status" on guest1 -- ./program
}

# A `ferry on` whose output no one reads holds up no other, and its command ends with it.
expect_unread_output_to_block_nothing() {
	local client
	mkfifo unread
	# This keeps the pipe open, and never reads it.
	exec 5<>unread
	"$FERRY" on --name $CLUSTER 0 -- yes >unread &
	client=$!
	until on 0 -- pidof yes; do :; done
	on 0 -- seq 100000 | tail -n 1 | grep -qx 100000
	kill $client
	while on 0 -- pidof yes; do :; done
}

edit_and_run() {
	local start boot_time
	enter_scratch
	mkdir below
	start=$(nanoseconds)
	# cat ends only once the pipe is closed, so the cluster must not keep its output open.
	up --guests 2 --cpus 1 --share . --env A=up 2>&1 | cat
	boot_time=$(($(nanoseconds) - start))
	# A second `ferry up` under the same name is refused.
	expect_status 125 up
	best_command_time >best-time
	# A command in a running cluster must take less than a tenth of a boot.
	(($(<best-time) < boot_time / 10))

	# A command starts in the caller's directory.
	cd below || exit
	expect_rebuilt_program true 0
	expect_rebuilt_program false 1
	expect_rebuilt_program true 0
	# The command gets the variables of both `up` and `on`, and all of a long input.
	[ "$(seq 300000 | on 1 --env B=on -- sh -c 'echo $A $B $FERRY_RANK $(wc -l)')" = "up on 1 300000" ]
	# There is no guest 2.
	expect_status 125 on 2 -- true
	expect_unread_output_to_block_nothing

	# One guest powers off, and then the other's kernel warns, which ends the cluster.
	expect_status 255 on 1 -- sh -c 'echo o >/proc/sysrq-trigger; sleep 100'
	expect_status 125 on 1 -- true
	expect_status 125 on 0 -- modprobe ferry_misbehave how=warn
	expect_status 125 on 0 -- true
}

# Prints /tmp/ferry-UID/PID-SUFFIX/cluster-NAME, which exists while the cluster is up.
cluster_socket() { compgen -G "/tmp/ferry-$UID/*/cluster-$CLUSTER"; }

down_and_idle() {
	local pid
	enter_scratch
	expect_status 125 up --trace /no/such/dir/trace

	up
	# This is the PID in the socket's path. compgen exits with 1 once no such directory is left.
	pid=$(cluster_socket | cut -d/ -f4 | cut -d- -f1)
	down
	expect_status 1 compgen -G "/tmp/ferry-$UID/$pid-*"

	# A cluster is not idle while a command runs, however long that takes.
	up --idle 5s
	on 0 -- sleep 6
	cluster_socket >/dev/null
	while cluster_socket >/dev/null; do
		sleep 0.2
	done
}

# record_on_a_full_disk OPTION...: once the disk is full, each later command has to report that the
# recording is incomplete. The last OPTION is --trace or --pcap.
record_on_a_full_disk() {
	local complaint='recording is incomplete: No space left on device'
	# The file's last page is already allocated, so the traffic must add more than a page to the
	# recording.
	local traffic='ping -qfc 20 -s 1000 guest1; for _ in $(seq 60); do ibv_devinfo; done'
	set -o pipefail
	enter_scratch
	mount -t tmpfs -o size=256k small "$SCRATCH"
	up --guests 2 --cpus 1 "$@" "$SCRATCH/recording"
	on 0 -- true

	cat /dev/zero >"$SCRATCH/filler" || true
	expect_status 125 on 0 -- sh -c "$traffic" 2>&1 | grep "$complaint"
	# A command's own failure takes precedence over the status 125.
	expect_status 3 on 1 -- sh -c 'exit 3'
	expect_status 125 down 2>&1 | grep "$complaint"
}
