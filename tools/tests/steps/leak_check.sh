# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The shell functions (steps) for the tests in tools/tests/src/leak_check.rs. prelude.sh runs before
# each step. A function named guest_... runs in each guest.
#
# The leak check is that of tools/tests/guest/run.sh, which fails a test case that leaves RDMA
# objects behind.

# print_status_of CASE SECONDS: runs a case of tools/tests/guest/leaks.sh, and prints its exit
# status. The leak check waits up to SECONDS for the case's objects to go.
print_status_of() {
	local name=$1 seconds=$2 status=0
	WAIT_SECONDS=$seconds tools/tests/guest/run.sh "tools/tests/guest/leaks.sh:$name" >&2 || status=$?
	echo $status
}

guest_tries_the_leak_check() {
	local program replacement
	print_status_of leaves_nothing 60

	# Each program that the check relies on is replaced by one that fails, and then by one that
	# succeeds and prints nothing. The check must fail each time.
	mkdir /tmp/bin
	for program in rdma ferry; do
		for replacement in false true; do
			ln -s /usr/bin/$replacement /tmp/bin/$program
			PATH=/tmp/bin:$PATH print_status_of leaves_nothing 1
			rm /tmp/bin/$program
		done
	done

	print_status_of leaves_objects 10
}
