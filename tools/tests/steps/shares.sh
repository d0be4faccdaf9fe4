# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The shell functions (steps) for the tests in tools/tests/src/shares.rs. prelude.sh runs before
# each step. A function named guest_... runs in each guest. $SCRATCH is the test's temporary
# directory.
#
# A share is a host directory that the guests mount (`--share`).

# guest_leaves_a_file_mapped CODE: the argument is the text of store_and_sleep.py, which makes
# /tmp/stored once it has written to its mapping.
guest_leaves_a_file_mapped() {
	local code=$1
	python3 -Sc "$code" &
	until [ -e /tmp/stored ]; do
		sleep 0.1
	done
}

# Runs in a mount namespace, and prints the status of the run.
mount_and_copy() {
	mount -t tmpfs -o size=64k small "$SCRATCH"
	build/ferry run --timeout 900 --share "$SCRATCH" -- cp /usr/bin/bash . </dev/null || echo $?
}

copy_to_a_small_disk() {
	# The user keeps their id. As user 0, ferry would take the real superuser's directory in /tmp.
	unshare --map-current-user --keep-caps --mount bash -ec "$(as_script mount_and_copy)"
}
