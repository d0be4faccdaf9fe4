# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The shell functions (steps) for the tests in tools/tests/src/command.rs. prelude.sh runs before
# each step. A function named guest_... runs in each guest.
#
# $FERRY_RANK is the guest's number. ferry-rsh runs a command in another guest.

guest_shows_arguments_input_and_directory() {
	printf '[%s]' "$@"
	wc -c >count
	pwd >&2
}

# Each line takes two writes, and must still reach the host in one piece. guest1 fails, with the
# arbitrary status 7.
guest_prints_lines_in_pieces() {
	local device
	device=$(ls /sys/class/infiniband)
	for _ in $(seq 200); do
		printf '%s ' "$FERRY_RANK/$FERRY_GUESTS"
		echo "$device $HOSTNAME"
	done
	# The guests reach each other, and have no route to anything else.
	ferry-rsh "guest$(((FERRY_RANK + 1) % 3))" true
	ip route | expect_failure grep default
	if [ "$FERRY_RANK" = 1 ]; then
		exit 7
	fi
}

guest_waits_for_the_restart() {
	until dmesg | grep -q restarted; do
		sleep 0.2
	done
	ibv_devinfo
}

# The run's status is 9 if the guest has compiled the program, and the program has found a device.
pipe_a_script_into_a_run() {
	cat <<-'END' | build/ferry run --timeout 300
		gcc -x c -o /tmp/a - -libverbs <<<"#include <infiniband/verbs.h>
		int main() { return ibv_get_device_list(0)[0] ? 9 : 1; }" && /tmp/a
	END
}

# list_pci_devices LINE: asks the monitor of a QEMU whose arguments are LINE, as `ferry device` has
# printed it.
list_pci_devices() {
	local quoted_arguments=$1
	printf 'info pci\nquit\n' | build/ferry toolchain --writable /tmp /tmp -- sh -c \
		"timeout 60 qemu-system-x86_64 -S -nodefaults -display none -monitor stdio $quoted_arguments"
}
