# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The variables and functions that all of the guests' test scripts have.
#
# The tool peer_is_reset in tools/tests/verbs/efa_errors.c makes sh source this file in another
# guest, to call rebind. So this file must have no syntax that only bash can parse, such as arrays.
#
# `verbs` is the test program in tools/tests/verbs. `ferry ctl` inspects the emulated device, or
# injects a fault into it. A case is a test that run.sh runs.

# A guest does not cache the files of the checkout, which it mounts from the host. So the verbs
# program is copied, and not read from the host at each start.
if [ ! -e /usr/local/bin/verbs ]; then
	cp build/tests/verbs /usr/local/bin
fi
# $VERBS names another build of that program. That build finds its libraries relative to its own
# directory, so it is not copied.
if [ -n "${VERBS-}" ]; then
	ln -sf "$PWD/$VERBS" /usr/local/bin/verbs
fi

# A case makes this file if it kills the emulated device (`ferry ctl kill`), so that run.sh does not
# ask the device for its objects.
# shellcheck disable=SC2034
DEVICE_GONE=/tmp/device-gone

# The module that drives the device: ferry, or efa for the kernel's C driver.
DRIVER=ferry
if [ -d /sys/module/efa ]; then
	DRIVER=efa
fi
DRIVER_DIR=/sys/bus/pci/drivers/$DRIVER

# The device's PCI address. 1D0F is the vendor of EFA, and 1AF4:10F0 is the RoCE device.
PCI_ADDRESS=$(grep -lE 'PCI_ID=(1D0F:|1AF4:10F0)' /sys/bus/pci/devices/*/uevent || true)
PCI_ADDRESS=${PCI_ADDRESS%/*}
PCI_ADDRESS=${PCI_ADDRESS##*/}

# The kind of RDMA device.
# shellcheck disable=SC2034
if grep -qs 0x10f0 "/sys/bus/pci/devices/$PCI_ADDRESS/device"; then
	DEVICE=roce
elif [ -d /sys/module/rdma_rxe ]; then
	DEVICE=rxe
else
	DEVICE=efa
fi

# No one writes to this pipe. Reading it with a timeout sleeps without starting a program.
SILENT_PIPE=/tmp/silent
if [ ! -p $SILENT_PIPE ]; then
	mkfifo $SILENT_PIPE
fi

# Checks

die() {
	echo "$*" >&2
	exit 1
}

is_stress() { [ -n "${STRESS-}" ]; }

# quick_or_stress QUICK STRESS: prints STRESS if $STRESS is set, and else QUICK. The runner sets
# that variable for some suites of `make stress`.
quick_or_stress() {
	local quick=$1 stress=$2
	if is_stress; then
		echo "$stress"
	else
		echo "$quick"
	fi
}

# eventually COMMAND...: repeats the command until it succeeds. Fails after $WAIT_SECONDS, or a
# minute.
eventually() {
	local first_try now
	IFS=. read -r first_try _ </proc/uptime
	until "$@"; do
		IFS=. read -r now _ </proc/uptime
		if [ $((now - first_try)) -ge "${WAIT_SECONDS:-60}" ]; then
			return 1
		fi
		read -r -t 0.1 _ <>$SILENT_PIPE || true
	done
}

# expect_equal DESCRIPTION ACTUAL EXPECTED
expect_equal() {
	local description=$1 actual=$2 expected=$3
	[ "$actual" = "$expected" ] || die "$description is '$actual', not '$expected'"
}

# expect_no_output COMMAND...: the command must succeed, and print nothing.
expect_no_output() {
	local output
	output=$("$@")
	expect_equal "the output of $*" "$output" ""
}

# The emulated device

# counter GUEST NAME: prints a counter of the device itself, and not the driver's copy.
counter() {
	local guest=$1 name=$2 line
	line=$(ferry ctl counters --guest "$guest" "$name") || return
	echo "${line##* }"
}

# under_fault FAULT COMMAND...: arms a fault, which the device must inject while the command runs.
# The fault is not cleared afterwards.
under_fault() {
	local armed_fault=$1 injected_before
	shift
	injected_before=$(counter 0 injected_faults)
	ferry ctl fault "$armed_fault"
	"$@"
	[ "$(counter 0 injected_faults)" -gt "$injected_before" ] || die "$armed_fault was not injected"
}

# The driver

is_bound() { [ -e "$DRIVER_DIR/$PCI_ADDRESS" ]; }
bind() { echo "$PCI_ADDRESS" >"$DRIVER_DIR/bind"; }
unbind() { echo "$PCI_ADDRESS" >"$DRIVER_DIR/unbind"; }

unbind_if_bound() {
	if is_bound; then
		unbind
	fi
}

rebind() {
	unbind_if_bound
	bind
}

# Prints how often the driver has reset the device and registered it again.
restart_count() { dmesg | grep -c 'restarted the device' || true; }

# has_restarted_since COUNT
has_restarted_since() {
	local earlier_count=$1
	[ "$(restart_count)" -gt "$earlier_count" ]
}

# expect_restart_after COMMAND...: the driver must restart the device by itself.
expect_restart_after() {
	local restarts_before
	restarts_before=$(restart_count)
	"$@"
	eventually has_restarted_since "$restarts_before" || die "no restart after $*"
}

# Tools: the programs within the verbs program that are not tests by themselves

# tool_is_ready NAME
tool_is_ready() {
	local name=$1 first_line
	read -r first_line <"/tmp/$name" || return 1
	[ "$first_line" = ready ]
}

# start_tool NAME ARGUMENT...: starts a tool in the background, and waits until it prints "ready".
# Its process is $TOOL_PID, and its output is in /tmp/NAME.
start_tool() {
	local name=$1
	: >"/tmp/$name"
	verbs "$@" >>"/tmp/$name" &
	TOOL_PID=$!
	eventually tool_is_ready "$name"
}

# stop_tool PID: asks a tool to end. It must then exit with status 0.
stop_tool() {
	local pid=$1
	kill "$pid"
	wait "$pid"
}

# kill_and_wait PID
kill_and_wait() {
	local pid=$1
	kill -KILL "$pid"
	wait "$pid" || true
}

# The kernel client: the module ferry_kverbs_test, from tools/tests/kernel

# client_parameter NAME: prints one of the parameters through which the module reports.
client_parameter() {
	local name=$1
	echo "$(<"/sys/module/ferry_kverbs_test/parameters/$name")"
}

# kernel_client CASE [PARAMETER...]: the module runs the case as it loads, and loads only if it
# passes.
kernel_client() {
	local name=$1
	shift
	if ! modprobe ferry_kverbs_test "case=$name" "$@"; then
		dmesg | tail -n 8
		return 1
	fi
	rmmod ferry_kverbs_test
}

# The kernel load is the module's endless case "load". The minimum of 50 completions is arbitrary.
kernel_load_has_begun() { [ "$(client_parameter completed)" -gt 50 ]; }
# The parameter "result" is 1 while the load runs, and then 0 or a negative errno.
kernel_load_has_stopped() { [ "$(client_parameter result)" != 1 ]; }

# Starts endless traffic from the kernel client. Only ferry.ko has kernel verbs, so under the C
# driver this does nothing.
start_kernel_load() {
	if [ "$DRIVER" = ferry ]; then
		modprobe ferry_kverbs_test case=load
		eventually kernel_load_has_begun
	fi
}

# The device has gone, and each WR of the kernel client must have completed.
expect_kernel_load_flushed() {
	if [ "$DRIVER" = ferry ]; then
		eventually kernel_load_has_stopped
		expect_equal "the kernel client's result" "$(client_parameter result)" 0
		rmmod ferry_kverbs_test
	fi
}

# The tool prints "ready" a second time once it has seen the device go.
traffic_has_seen_the_removal() { [ "$(grep -c ready /tmp/traffic_until_fatal)" = 2 ]; }

# remove_under_load COMMAND...: the command takes the device away from a kernel client, a process
# with traffic, and processes that come and go.
remove_under_load() {
	local traffic forker
	start_kernel_load
	start_tool traffic_until_fatal
	traffic=$TOOL_PID
	start_tool fork_and_kill
	forker=$TOOL_PID
	sleep 1
	"$@"
	eventually traffic_has_seen_the_removal
	expect_kernel_load_flushed
	kill_and_wait "$forker"
	stop_tool "$traffic"
}
