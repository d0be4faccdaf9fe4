# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The shell functions (steps) for the tests in tools/tests/src/confinement.rs. prelude.sh runs
# before each step. A function named guest_... runs in each guest. $SCRATCH is the test's temporary
# directory.
#
# A share is a host directory that the guests mount (`--share`). The bundle is the self-contained
# build of Ferry that `make bundle` makes.

# Starts in a writable share, beside the read-only ../fixed. Prints "refused" five times.
guest_tests_the_guards_of_shares() {
	local change
	# Links and renames between directories work, which Landlock's first ABI would refuse.
	mkdir from to
	cp ../fixed/file from
	ln from/file to/linked
	python3 -Sc 'import os; os.rename("from/file", "to/moved")'

	chmod u+s to/moved || echo refused
	# The guest's root user can make its own mount writable, so it is the host that has to
	# refuse.
	mount -o remount,rw ../fixed
	for change in "touch new" "rm file" "chmod 777 file" "truncate -s 0 file"; do
		# shellcheck disable=SC2086
		env -C ../fixed $change || echo refused
	done
}

use_shares() {
	mkdir "$SCRATCH/writable" "$SCRATCH/fixed"
	echo text >"$SCRATCH/fixed/file"
	build/ferry run --timeout 600 --cpus 1 --share "$SCRATCH/writable" --share "$SCRATCH/fixed:ro" -- \
		bash -ec "$(as_script guest_tests_the_guards_of_shares)" </dev/null
	cat "$SCRATCH"/writable/to/{linked,moved} "$SCRATCH"/fixed/*
}

guest_changes_another_users_files() {
	cat ../fixed/file >>../of-root/file
	echo guest >>file
	cp file roots/new
	mkdir directory
	chmod 2750 directory
	chown 0:0 file directory
}

# run_as_root_in_another_users_home BUNDLE: prints two files, and then the owners of four. The
# directories "roots" and "of-root" belong to the root user.
run_as_root_in_another_users_home() {
	local bundle=$1
	# This name is awkward for QEMU's options and for the loader's search path.
	home="$SCRATCH/a, b:c"
	trap 'rm -rf "$home"' EXIT
	mkdir -p "$home"/{share/roots,of-root,fixed}
	cp -al "$bundle" "$home/bundle"
	echo host | tee "$home"/{share,of-root,fixed}/file >/dev/null
	# The other user's ids are arbitrary.
	chown 1234:5678 "$home" "$home/share" "$home"/*/file
	chmod go= "$home" "$home/share" "$home"/*/file

	cd "$home/share" || exit
	# These are the capabilities of Docker's root user that concern files and users.
	setpriv --bounding-set -all,+chown,+dac_override,+fowner,+kill,+setgid,+setuid \
		../bundle/bin/ferry run --timeout 600 --cpus 1 --share . --share ../of-root --share ../fixed:ro -- \
		bash -ec "$(as_script guest_changes_another_users_files)" </dev/null
	# A directory, unlike a file, may get the set-group-id bit.
	[ -g directory ]
	cat ../of-root/file roots/new
	stat -c '%n %u:%g' file roots roots/new directory
}
