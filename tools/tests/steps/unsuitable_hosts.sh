# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The shell functions (steps) for the tests in tools/tests/src/hosts/unsuitable.rs. They run in a
# sandbox, beside a checkout named "ferry". prelude.sh runs before each step.

# An x86-64 kernel cannot be made to report arm64, so this replaces uname.
pretend_to_be_arm64() {
	printf '#!/bin/sh\n/bin/uname "$@" | sed s/x86_64/aarch64/g\n' >bin/uname
	chmod +x bin/uname
	PATH=$PWD/bin:$PATH
}

hide_apt() {
	ln -s /usr/bin/* bin
	rm -f bin/apt* bin/dpkg* bin/mmdebstrap
	PATH=$PWD/bin
}

shrink_home() { mount -t tmpfs -o size=64m tmpfs home; }

pretend_to_have_256_mib() {
	# 262144 kB is 256 MiB, and there is no swap.
	sed -E -e 's/^(Mem[A-Za-z]*: *)[0-9]+/\1262144/' -e 's/^(Swap[A-Za-z]*: *)[0-9]+/\10/' \
		/proc/meminfo >meminfo
	mount --bind meminfo /proc/meminfo
}

change_nothing() { :; }

# make_demo_and_list_new_files RESTRICTION: RESTRICTION is the name of a function of this file that
# changes the host. The status is make's.
make_demo_and_list_new_files() {
	local restriction=$1 files_before status=0
	mkdir bin home
	# Setup finds room enough here, however full the host's disk is.
	mount -t tmpfs -o size=16g tmpfs home
	export HOME=$PWD/home
	# Nothing listens on this port, so no download can succeed.
	export FERRY_MIRROR=http://127.0.0.1:9/debian FERRY_SNAPSHOT=http://127.0.0.1:9/snapshot
	"$restriction"

	files_before=$(find ferry home)
	make --no-print-directory -C ferry demo || status=$?
	diff <(echo "$files_before") <(find ferry home) || true
	exit $status
}
