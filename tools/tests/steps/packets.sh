# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The shell functions (steps) for the tests in tools/tests/src/packets.rs. prelude.sh runs before
# each step.

# Each run is in an empty network namespace, where there is no tap0, and lo is not a tap.
fail_on_missing_and_wrong_tap() {
	local interface
	# Runs that a tap joins authenticate each other by this secret, the join key. Without the
	# variable, --tap would make a key in the user's own configuration.
	export FERRY_JOIN_KEY=the-key-of-this-test
	for interface in tap0 lo; do
		expect_failure unshare --map-current-user --net build/ferry run --device roce --tap $interface -- true
	done
}
