#!/bin/sh
# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# Measures the latency of sends over SRD with perftest. `make demo` runs this script in two guests
# (QEMU machines), each with its number in FERRY_RANK: guest0 is the server, and guest1 is the
# client and prints the results.
set -eu

# -c picks the transport and -x the GID index. -F allows a CPU whose frequency varies.
send_latency() {
	ib_send_lat -c SRD -x 0 -F "$@"
}

if [ "$FERRY_RANK" = 0 ]; then
	send_latency >/dev/null
else
	driver=$(readlink /sys/class/infiniband/efa_0/device/driver)
	echo "driver: $(basename "$driver")"
	ibv_devinfo
	# Wait until the server listens on perftest's TCP port. ferry-rsh runs a command in a guest.
	ferry-rsh guest0 'until ss -Hltn sport 18515 | grep -q .; do sleep 0.1; done'
	send_latency guest0
fi
