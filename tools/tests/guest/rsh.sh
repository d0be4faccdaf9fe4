# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# Cases for ferry-rsh between two guests: a command runs with its caller's ids, and no more
# privilege.
#
# Each function case_NAME is a test, which run.sh runs on guest0 with the functions of lib.sh.
# ferry-rsh runs a command in another guest. The users' and groups' ids are arbitrary.

as_user() { setpriv --reuid 1234 --regid 5678 --groups 7,8 "$@"; }

case_command_runs_as_its_caller() {
	local guest ids
	for guest in guest0 guest1; do
		ids=$(as_user ferry-rsh $guest 'id -u; id -g; id -G; grep CapEff /proc/self/status' | xargs)
		expect_equal "the ids on $guest" "$ids" "1234 5678 5678 7 8 CapEff: 0000000000000000"
	done
	expect_equal "root's id" "$(ferry-rsh guest1 id -u)" 0
}

# In a user namespace the caller believes that it is the root user.
case_a_user_namespace_does_not_make_root() {
	expect_equal "the id" "$(as_user unshare --map-root-user ferry-rsh guest1 id -u)" 1234
}

case_any_user_can_reopen_its_streams() {
	expect_equal "the output" "$(as_user ferry-rsh guest1 'echo text >/dev/stdout')" text
}
