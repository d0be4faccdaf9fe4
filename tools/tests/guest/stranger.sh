#!/bin/bash
# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
#
# The command of two runs on one bridge whose keys differ. guest1 tries to get into guest0.
set -eu
if [ "$FERRY_RANK" = 0 ]; then
	until [ -e "$EXCHANGE/done" ]; do sleep 0.5; done
	[ ! -e /tmp/entered ] || echo "guest1 has run a command in guest0"
	exit
fi

trap 'touch "$EXCHANGE/done"' EXIT
while words=$(ferry-rsh guest0 touch /tmp/entered 2>&1 </dev/null) || status=$?; do
	[[ $words = *"cannot reach"* ]] || break
	status=0
	sleep 0.5
done
echo "status ${status:-0}: $words"
