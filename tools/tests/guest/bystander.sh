#!/bin/bash
# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
#
# bystander.sh FAULT...: prints for each whether another program's traffic and verbs work after it.
set -eu
# shellcheck source=lib.sh
. tools/tests/guest/lib.sh

# Only probe and unbind send these commands, so the bystander is a program that starts afterwards.
around_probe() {
	local works=1
	rebind 2>/dev/null || true
	verbs send_write_and_read 2>/dev/null || works=0
	echo "$1 traffic=$works verbs=$works"
}

for fault; do
	case $fault in
	*-feature | *-eq) under_fault "$fault" around_probe "$fault" ;;
	*) verbs bystander "$fault" ;;
	esac
	rebind
done
