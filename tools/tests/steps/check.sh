# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The shell functions (steps) for the tests in tools/tests/src/check.rs. prelude.sh runs before each
# step. A function named guest_... runs in each guest.
#
# The checker (`ferry run --check`) reports mistakes in the use of verbs as findings. Each round, or
# execution of the command under --repeat, has the next $FERRY_SEED.

guest_runs_both_builds_of_the_sample() {
	build/samples/reused_buffer
	gcc -O0 -o /tmp/slow samples/reused_buffer.c -libverbs
	# The checker must not depend on the program's environment.
	env -i /tmp/slow
}

guest_makes_a_mistake_by_seed() {
	# Each round has a finding in the program `known`, whose findings the test suppresses. Round
	# 0 has no other.
	cp build/samples/reused_buffer /tmp/known
	/tmp/known || true
	case $FERRY_SEED in
	1) build/samples/reused_buffer ;;
	2)
		build/samples/reused_buffer || true
		# The status is arbitrary. tools/tests/src/check.rs expects it to take precedence
		# over the finding.
		exit 3
		;;
	3)
		# A mistake of a kind that the run does not check for.
		cp build/tests/verbs /tmp
		# The seed modulo 100 picks variant 13 of tools/tests/verbs/mistakes.c, whose
		# mistake is of the kind region-in-use.
		FERRY_SEED=13 /tmp/verbs mistake 100 | grep region-in-use
		;;
	esac
}
