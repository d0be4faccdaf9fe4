#!/bin/bash
# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
#
# The command of two runs that tools/tests/bridge.sh joins, but whose join keys differ. guest1 tries
# to run a command in guest0, and prints the status and the message that it gets.
#
# A run is one `ferry run`, and its join key is the secret by which it authenticates other runs.
# ferry-rsh runs a command in another guest. $EXCHANGE is a host directory that both guests mount.
set -eu
if [ "$FERRY_RANK" = 0 ]; then
	until [ -e "$EXCHANGE/done" ]; do
		sleep 0.5
	done
	if [ -e /tmp/entered ]; then
		echo "guest1 has run a command in guest0"
	fi
	exit 0
fi

trap 'touch "$EXCHANGE/done"' EXIT
while :; do
	status=0
	message=$(ferry-rsh guest0 touch /tmp/entered 2>&1 </dev/null) || status=$?
	# The other run may still be booting.
	if [[ $message != *"cannot reach"* ]]; then
		break
	fi
	sleep 0.5
done
echo "status $status: $message"
