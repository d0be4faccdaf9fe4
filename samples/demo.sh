#!/bin/sh
# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# What `make demo` runs in both guests: guest0 serves, and guest1 measures and prints.
set -eu

if [ "$FERRY_RANK" = 0 ]; then
	ib_send_lat -c SRD -x 0 -F >/dev/null
else
	echo "driver: $(basename "$(readlink /sys/class/infiniband/efa_0/device/driver)")"
	ibv_devinfo
	# Wait until the server listens on perftest's port.
	ferry-rsh guest0 'until ss -Hltn sport 18515 | grep -q .; do sleep 0.1; done'
	ib_send_lat -c SRD -x 0 -F guest0
fi
