# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
# What the guests' test scripts share.

# The shared directory has no cache, so running it from there would read it anew each time.
[ -e /usr/local/bin/verbs ] || cp build/tests/verbs /usr/local/bin
# Another build finds its libraries from its own place.
[ -z "${VERBS-}" ] || ln -sf "$PWD/$VERBS" /usr/local/bin/verbs
# A case makes this file if it ends the device's process.
# shellcheck disable=SC2034
DEVICE_GONE=/tmp/device-gone
DRIVER=$([ -d /sys/module/efa ] && echo efa || echo ferry)
DRIVER_DIR=/sys/bus/pci/drivers/$DRIVER
DEVICE=efa
[ ! -d /sys/module/rdma_rxe ] || DEVICE=rxe
ADDRESS=$(grep -lE 'PCI_ID=(1D0F:|1AF4:10F0)' /sys/bus/pci/devices/*/uevent || true)
ADDRESS=${ADDRESS%/*}
ADDRESS=${ADDRESS##*/}
# shellcheck disable=SC2034
! grep -qs 0x10f0 "/sys/bus/pci/devices/$ADDRESS/device" || DEVICE=roce

die() {
	echo "$*" >&2
	exit 1
}

# rounds QUICK THOROUGH
rounds() {
	if [ -n "${STRESS-}" ]; then echo "$2"; else echo "$1"; fi
}

# Like sleep, without starting a program.
[ -p /tmp/silent ] || mkfifo /tmp/silent
pause() { read -r -t "$1" _ <>/tmp/silent || true; }

# Repeats a command until it succeeds, for a minute or for $PATIENCE seconds.
eventually() {
	IFS=. read -r since _ </proc/uptime
	until "$@"; do
		IFS=. read -r uptime _ </proc/uptime
		[ $((uptime - since)) -lt "${PATIENCE:-60}" ] || return 1
		pause 0.1
	done
}

# expect WHAT ACTUAL EXPECTED
expect() {
	[ "$2" = "$3" ] || die "$1 is '$2', not '$3'"
}

# expect_silence COMMAND...: it must succeed, and print nothing.
expect_silence() {
	output=$("$@")
	expect "the output of $*" "$output" ""
}

# counter GUEST NAME: the device's own figure.
counter() {
	line=$(ferry ctl counters --guest "$1" "$2") || return
	echo "${line##* }"
}

# under_fault FAULT COMMAND...: the fault must strike while the command runs. It is not cleared.
under_fault() {
	injected=$1 struck=$(counter 0 injected_faults)
	shift
	ferry ctl fault "$injected"
	"$@"
	[ "$(counter 0 injected_faults)" -gt "$struck" ] || die "$injected did not strike"
}

is_bound() { [ -e "$DRIVER_DIR/$ADDRESS" ]; }
unbind() { echo "$ADDRESS" >"$DRIVER_DIR/unbind"; }
bind() { echo "$ADDRESS" >"$DRIVER_DIR/bind"; }

rebind() {
	! is_bound || unbind
	bind
}

restarts() { dmesg | grep -c 'restarted the device' || true; }
has_restarted() { (($(restarts) > $1)); }

# restarted_by COMMAND...: the driver must register the device again by itself afterwards.
restarted_by() {
	restarts_before=$(restarts)
	"$@"
	eventually has_restarted "$restarts_before" || die "no restart after $*"
}

is_ready() { read -r line <"$1" && [ "$line" = ready ]; }

# start NAME ARGUMENT...: starts a tool of the verbs program, and waits until it is under way.
# Its process is $started, and its output is in /tmp/NAME.
start() {
	: >"/tmp/$1"
	verbs "$@" >>"/tmp/$1" &
	# shellcheck disable=SC2034
	started=$!
	eventually is_ready "/tmp/$1"
}

# Ends a process that must then exit with status 0.
finish() {
	kill "$1"
	wait "$1"
}

slay() {
	kill -KILL "$@"
	wait "$@" || true
}

client_parameter() { echo "$(<"/sys/module/ferry_kverbs_test/parameters/$1")"; }

# kernel_client CASE [PARAMETER...]
kernel_client() {
	name=$1
	shift
	modprobe ferry_kverbs_test "case=$name" "$@" || { dmesg | tail -n 8; return 1; }
	rmmod ferry_kverbs_test
}

client_has_run() { [ "$(client_parameter completed)" -gt 50 ]; }
client_has_stopped() { [ "$(client_parameter result)" != 1 ]; }

# Only ferry.ko has kernel verbs, so under the C driver these two do nothing.
start_kernel_load() {
	[ "$DRIVER" = ferry ] || return 0
	modprobe ferry_kverbs_test case=load
	eventually client_has_run
}

expect_kernel_load_flushed() {
	[ "$DRIVER" = ferry ] || return 0
	eventually client_has_stopped
	expect "the kernel client's result" "$(client_parameter result)" 0
	rmmod ferry_kverbs_test
}

is_ready_again() { [ "$(grep -c ready /tmp/traffic_until_fatal)" = 2 ]; }

# remove_under_load COMMAND...
remove_under_load() {
	start_kernel_load
	start traffic_until_fatal
	traffic=$started
	start fork_and_kill
	forker=$started
	sleep 1
	"$@"
	eventually is_ready_again
	expect_kernel_load_flushed
	slay "$forker"
	finish "$traffic"
}
