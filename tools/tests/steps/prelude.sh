# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# Runs before each step of a test: a function of another file in this directory.
#
# tools/tests/src/support/shell.rs joins this file and the step's, and has bash call the function.
# On the host a step starts in the checkout, and $SCRATCH names a temporary directory. A function
# whose name starts with guest_ runs in each guest of a `ferry run`.

# The first command that fails ends the step, and is printed.
set -eu -o errtrace
trap '((BASH_SUBSHELL > 0)) || echo "this failed: $BASH_COMMAND" >&2' ERR

# The ferry command, for the steps on the host that change their directory.
# shellcheck disable=SC2034
FERRY=$PWD/build/ferry

# expect_failure COMMAND...: unlike `! COMMAND`, this ends the step if the command succeeds.
expect_failure() {
	if "$@"; then
		echo "this should have failed: $*" >&2
		return 1
	fi
}

# expect_status STATUS COMMAND...: fails unless the command exits with STATUS.
expect_status() {
	local expected=$1 actual=0
	shift
	"$@" || actual=$?
	[ "$actual" = "$expected" ]
}

# as_script FUNCTION [HELPER...]: prints a script for another bash, in a guest or a sandbox, that
# calls the function with its arguments. The helpers are functions that FUNCTION uses.
as_script() {
	local function=$1
	declare -f "$@"
	echo "$function \"\$@\""
}
